//! The thread that takes batches of lines from the queue to the sink and to followers, and the one
//! that journals open requests.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, Thread};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};

use super::open::{OpenRequests, SCAN_EVERY};
use super::queue::AuditQueue;
use super::sink::{AuditSink, Sink};
use crate::domain::Time;

const INTERVAL: Duration = Duration::from_millis(50);
/// One write is about this long, so that a slow pipe is told apart from a blocked one.
const CHUNK: usize = 64 << 10;
/// How much of the latest log a new follower can look back on.
const RECENT_BYTES: usize = 4 << 20;
/// A follower that falls this many batches behind misses some.
const FOLLOWER_BACKLOG: usize = 256;

pub struct AuditWriter {
    shared: Arc<WriterState>,
    thread: Thread,
}

struct WriterState {
    queue: Arc<AuditQueue>,
    open: Arc<OpenRequests>,
    feed: Mutex<Feed>,
    written_round: AtomicU64,
    progress: Notify,
    reopen: AtomicBool,
    closed: AtomicBool,
}

struct Feed {
    /// Each batch with the time that it was written.
    recent: VecDeque<(Bytes, Time)>,
    recent_bytes: usize,
    dropped_bytes: u64,
    held_since: Option<Time>,
    followers: broadcast::Sender<Bytes>,
}

pub struct RecentLines {
    /// Oldest first.
    pub batches: Vec<Bytes>,
    /// How many bytes this process wrote before them.
    pub start: u64,
    /// Set if there may be earlier lines. All that were written here after it are held.
    pub held_since: Option<Time>,
}

impl AuditWriter {
    pub fn start(
        sink: AuditSink,
        queue: Arc<AuditQueue>,
        open: Arc<OpenRequests>,
    ) -> io::Result<Self> {
        let sink = Sink::open(sink)?;
        let followers = broadcast::Sender::new(FOLLOWER_BACKLOG);
        let shared = Arc::new(WriterState {
            queue,
            open,
            feed: Mutex::new(Feed {
                recent: VecDeque::new(),
                recent_bytes: 0,
                dropped_bytes: 0,
                held_since: None,
                followers,
            }),
            written_round: AtomicU64::new(0),
            progress: Notify::new(),
            reopen: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let theirs = shared.clone();
        thread::Builder::new().name("journal".into()).spawn(move || theirs.journal())?;
        let theirs = shared.clone();
        let handle = thread::Builder::new().name("audit".into()).spawn(move || theirs.run(sink))?;
        Ok(Self { shared, thread: handle.thread().clone() })
    }

    pub fn wake(&self) {
        self.thread.unpark();
    }

    pub fn reopen(&self) {
        self.shared.reopen.store(true, SeqCst);
        self.wake();
    }

    pub fn follow(&self) -> (RecentLines, broadcast::Receiver<Bytes>) {
        let feed = self.shared.feed.lock();
        let batches = feed.recent.iter().map(|(batch, _)| batch.clone()).collect();
        (
            RecentLines { batches, start: feed.dropped_bytes, held_since: feed.held_since },
            feed.followers.subscribe(),
        )
    }

    pub fn note_earlier_lines(&self) {
        self.shared.feed.lock().held_since.get_or_insert_with(Time::now);
    }

    pub async fn flush(&self, limit: Duration) -> bool {
        let round = self.shared.queue.flush();
        self.wait_until(|| self.shared.written_round.load(SeqCst) >= round, limit).await
    }

    /// False if the writer's work has not made `condition` true within `limit`.
    pub async fn wait_until(&self, condition: impl Fn() -> bool, limit: Duration) -> bool {
        let waiting = async {
            loop {
                let progress = self.shared.progress.notified();
                if condition() {
                    return;
                }
                self.wake();
                progress.await;
            }
        };
        tokio::time::timeout(limit, waiting).await.is_ok()
    }
}

impl Drop for AuditWriter {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.wake();
    }
}

impl WriterState {
    /// It has its own thread, since a write to the sink can block for any time.
    fn journal(&self) {
        while !self.closed.load(SeqCst) {
            self.open.journal_those_that_last();
            self.open.journal.flush();
            self.open.journal.compact_if_large();
            thread::sleep(SCAN_EVERY);
        }
    }

    fn run(&self, mut sink: Sink) {
        loop {
            let last = self.closed.load(SeqCst);
            if last {
                self.queue.flush();
            }
            // Taken first, so that each one's line is in this batch or an earlier one.
            let finished = self.open.take_finished();
            let (round, batch) = self.queue.drain();
            if !batch.is_empty() {
                let batch = Bytes::from(batch);
                self.feed.lock().publish(&batch);
                if !self.write(&mut sink, &batch) {
                    return;
                }
            } else if self.reopen.swap(false, SeqCst)
                && let Err(error) = sink.follow_path(true)
            {
                tracing::error!("{error}");
            }
            self.open.journal.mark_written(&finished);
            self.open.journal.flush();
            self.written_round.store(round, SeqCst);
            self.progress.notify_waiters();
            if last {
                return;
            }
            thread::park_timeout(INTERVAL);
        }
    }

    /// Retries until the whole batch is written. Meanwhile the queue holds requests back. False if it
    /// gave up, because the process is ending.
    fn write(&self, sink: &mut Sink, batch: &[u8]) -> bool {
        let (mut done, mut failing) = (0, false);
        let mut check_path = true;
        self.queue.set_writing(true);
        while done < batch.len() {
            match self.write_chunk(sink, batch, &mut done, check_path) {
                Ok(()) => {
                    check_path = false;
                    self.queue.set_writing(true);
                    self.progress.notify_waiters();
                }
                Err(_) if self.closed.load(SeqCst) => return false,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    thread::sleep(Duration::from_millis(1));
                }
                Err(error) => {
                    if !failing {
                        tracing::error!("cannot write the audit log; refusing requests: {error}");
                    }
                    (failing, check_path) = (true, true);
                    thread::sleep(INTERVAL);
                }
            }
        }
        self.queue.set_writing(false);
        if failing {
            tracing::info!("the audit log is being written again");
        }
        true
    }

    fn write_chunk(
        &self,
        sink: &mut Sink,
        batch: &[u8],
        done: &mut usize,
        check_path: bool,
    ) -> io::Result<()> {
        if check_path && sink.follow_path(self.reopen.swap(false, SeqCst))? {
            // A line that a full disk truncated is written again, whole, in the new file.
            *done = memchr::memrchr(b'\n', &batch[..*done]).map_or(0, |end| end + 1);
        }
        let rest = &batch[*done..];
        let past_chunk = rest.get(CHUNK..).and_then(|tail| memchr::memchr(b'\n', tail));
        *done += sink.write(&rest[..past_chunk.map_or(rest.len(), |end| CHUNK + end + 1)])?;
        Ok(())
    }
}

impl Feed {
    fn publish(&mut self, batch: &Bytes) {
        self.recent_bytes += batch.len();
        self.recent.push_back((batch.clone(), Time::now()));
        while self.recent_bytes > RECENT_BYTES
            && let Some((oldest, written)) = self.recent.pop_front()
        {
            self.recent_bytes -= oldest.len();
            self.dropped_bytes += oldest.len() as u64;
            self.held_since = Some(written);
        }
        // An error only says that nobody is following.
        let _ = self.followers.send(batch.clone());
    }
}
