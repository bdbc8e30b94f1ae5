//! The memory of an HTTP/2 connection, downstream or upstream.
//!
//! Stream windows are wide while the session has memory, and narrow while it is short. Each stream
//! always has some window, so one that is not read never stalls another. Only a peer that goes on
//! filling memory when the session is past its limit is no longer read.
//!
//! A stream moves at most one window a round trip, so an upstream that serves a few large downloads
//! gets a larger window still.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::RecvStream;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::receive::{Packed, ReaderHandle, StreamReader};
use crate::framing::http2::{FrameCounter, FrameCounts};
use crate::resources::{self, Allocation, Fill, NODE, ResourceKind, ResourceQuota, SMALL_BUFFER};
use crate::scheduler::{self, Owner};
use crate::socket::{Coalescing, delegate_to_vectored_write, poll_read_up_to};

/// h2's read and write buffers and its HPACK tables.
const CONNECTION: usize = 64 << 10;
const BLOCKED_WRITE: usize = 64 << 10;
/// The entries in h2's tables, which never shrink: for a frame, and for a stream with its response.
const FRAME_ENTRY: usize = 320;
const STREAM_ENTRY: usize = 1 << 10;
/// The largest response head that is not counted with its request.
const SMALL_HEAD: usize = 4 << 10;
/// That a client may have open on one connection.
pub const MAX_CLIENT_STREAMS: u32 = 256;
/// One byte of HPACK can become a whole field. The limit on a head's size caps what that comes to.
const FIELD_EXPANSION: usize = 128;
const MAX_DECODED_HEAD: usize = 512 << 10;
/// Unread frames are packed once they may take this much.
const PACK_AT: usize = 2 * SMALL_BUFFER;
/// After reading this much, the streams' readers get to run.
const YIELD_AT: usize = 256 << 10;
/// One read can hold a frame for every ten bytes, so this is about as much as may be unpacked.
const READ_PAST_LIMIT: usize = 1 << 10;
/// Enough for 2 Gbit/s at 30 ms.
pub(super) const DOWNLOAD_WINDOW: u32 = 8 << 20;
/// A response is a download once its reader has taken this much.
const DOWNLOAD_FROM: usize = 256 << 10;
/// A connection gets that window with this many streams at most, and loses it past twice as many.
const FEW_STREAMS: usize = 4;
/// A peer may take frequent SETTINGS for a flood, so a window that has shrunk stays so this long.
const NARROW_FOR: Duration = Duration::from_secs(1);
const PAUSE_INTERVAL: Duration = Duration::from_millis(100);
/// A client that is not read cannot be seen to leave, so its connection is then closed.
const MAX_CLIENT_PAUSE: Duration = Duration::from_secs(20);

pub struct Flow {
    is_to_client: bool,
    wide_window: u32,
    pub(super) queued_chunks: AtomicUsize,
    state: Mutex<FlowState>,
}

struct FlowState {
    readers: Vec<ReaderHandle>,
    counter: FrameCounter,
    /// What has been read since the readers' frames were last packed.
    unpacked: FrameCounts,
    /// What was then packed for them.
    unread: usize,
    most_frames: usize,
    most_streams: usize,
    /// Requests that came while the client was not reading. Their responses wait in h2.
    blocked_requests: usize,
    memory: Allocation,
    /// Of an upstream connection: its descriptor, and the session that is using it.
    descriptor: Allocation,
    user: Option<(Owner, Arc<ResourceQuota>)>,
    /// Its place in the queue for its user's time.
    ticket: Option<u64>,
    /// The stream window that was last announced, and when it last shrank.
    window: u32,
    shrunk: Option<Instant>,
    serves_downloads: bool,
    /// What it may hold for as long as the session is past its limit.
    ceiling: Option<usize>,
    /// When it stopped reading, and the timer to look again.
    pause: Option<(Instant, Pin<Box<Sleep>>)>,
}

/// The socket that h2 is given.
pub struct FlowSocket(Coalescing, Arc<Flow>);

impl Flow {
    pub fn to_client(wide_window: u32) -> Arc<Self> {
        Self::new(wide_window, true)
    }

    pub(super) fn to_server(wide_window: u32) -> Arc<Self> {
        Self::new(wide_window, false)
    }

    fn new(wide_window: u32, is_to_client: bool) -> Arc<Self> {
        let is_short = resources::is_short();
        let mut state = FlowState {
            readers: Vec::new(),
            counter: if is_to_client { FrameCounter::from_client() } else { Default::default() },
            unpacked: FrameCounts::default(),
            unread: 0,
            most_frames: 0,
            most_streams: 0,
            blocked_requests: 0,
            memory: Allocation::memory(),
            descriptor: Allocation::descriptors(),
            user: None,
            ticket: None,
            window: if is_short { SMALL_BUFFER as u32 } else { wide_window },
            shrunk: is_short.then(Instant::now),
            serves_downloads: false,
            ceiling: None,
            pause: None,
        };
        state.memory.set(CONNECTION);
        let queued_chunks = AtomicUsize::new(0);
        Arc::new(Self { is_to_client, wide_window, queued_chunks, state: state.into() })
    }

    pub fn wrap(self: &Arc<Self>, socket: &Coalescing) -> FlowSocket {
        FlowSocket(socket.clone(), self.clone())
    }

    /// The stream window to announce first.
    pub fn window(&self) -> u32 {
        self.state.lock().window
    }

    /// Calls `announce` if the stream window should change. That fails while the peer has yet to
    /// acknowledge the last change, and is then tried again next time.
    pub fn adjust_window(&self, announce: impl FnOnce(u32) -> Result<(), h2::Error>) {
        let state = &mut *self.state.lock();
        let has_room = || {
            let all = 2 * FEW_STREAMS * DOWNLOAD_WINDOW as usize;
            resources::current()
                .is_some_and(|it| it.has_space(ResourceKind::Memory, all, Fill::All))
        };
        let window = match resources::is_short() {
            true => SMALL_BUFFER as u32,
            false if state.serves_downloads && !self.is_to_client && has_room() => DOWNLOAD_WINDOW,
            false => self.wide_window,
        };
        let may_grow = || state.shrunk.is_none_or(|shrunk| shrunk.elapsed() >= NARROW_FOR);
        let shrinks = window < state.window;
        if (shrinks || (window > state.window && may_grow())) && announce(window).is_ok() {
            (state.window, state.shrunk) = (window, shrinks.then(Instant::now));
        }
    }

    pub fn reader(&self, stream: RecvStream) -> StreamReader {
        let (reader, handle) = StreamReader::new(stream);
        self.state.lock().readers.push(handle);
        reader
    }

    /// Notes how many streams are open.
    pub fn count_streams(&self, open: usize) {
        let most = &mut self.state.lock().most_streams;
        *most = open.max(*most);
    }

    pub(super) fn count_descriptor(&self, descriptor: Allocation) {
        self.state.lock().descriptor = descriptor;
    }

    pub(super) fn fits_in(&self, quota: &ResourceQuota) -> bool {
        let state = self.state.lock();
        state.descriptor.fits_in(quota) && state.memory.fits_in(quota)
    }

    /// Counts it against `quota`. An upstream connection's task then works for `owner`.
    pub fn move_to(&self, quota: &Arc<ResourceQuota>, owner: Option<Owner>) {
        let state = &mut *self.state.lock();
        state.memory.move_to(quota);
        state.descriptor.move_to(quota);
        (state.user, state.ticket) = (owner.map(|owner| (owner, quota.clone())), None);
    }

    /// Runs the connection until it ends or a write fails.
    pub async fn drive(&self, socket: Coalescing, connection: impl Future) {
        let mut connection = pin!(connection);
        let polling = poll_fn(|cx| {
            ready!(self.poll_readers_have_run(cx));
            self.state.lock().pack();
            let polled = connection.as_mut().poll(cx).map(drop);
            let (is_blocked, state) = (socket.is_blocked(), &mut *self.state.lock());
            state.most_streams = state.most_streams.max(self.queued_chunks.load(Relaxed));
            if !is_blocked || !self.is_to_client {
                state.blocked_requests = 0;
            }
            state.count_memory(is_blocked);
            if state.unpacked_size() >= PACK_AT {
                cx.waker().wake_by_ref();
            }
            polled
        });
        socket.clone().drive(polling).await;
    }

    /// Until a request's task has taken its response, nothing can pack that stream's frames. So an
    /// upstream connection that has read much queues behind its session's other tasks.
    fn poll_readers_have_run(&self, cx: &Context<'_>) -> Poll<()> {
        let state = &mut *self.state.lock();
        let Some((owner, quota)) = &state.user else { return Poll::Ready(()) };
        resources::set_current(quota);
        if state.unpacked_size() < PACK_AT {
            return Poll::Ready(());
        }
        scheduler::poll_slice_of(*owner, &mut state.ticket, cx)
    }

    /// Gives the most that may be read at once.
    fn poll_may_read(&self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let (state, is_short) = (&mut *self.state.lock(), resources::is_short());
        // `drive` has the task polled again.
        if state.unpacked_size() >= if is_short { PACK_AT } else { YIELD_AT } {
            return Poll::Pending;
        }
        let held = state.unread + state.memory.amount();
        if !is_short || !resources::current().is_some_and(|quota| quota.is_exceeded()) {
            state.ceiling = None;
        } else if state.ceiling.is_none() {
            state.ceiling = Some(held + PACK_AT);
        }
        // A peer that keeps to the narrow window stays under this.
        let windows = state.readers.len() * SMALL_BUFFER;
        if state.ceiling.is_none_or(|ceiling| held <= ceiling + windows) {
            state.pause = None;
            return Poll::Ready(Ok(if state.ceiling.is_some() {
                READ_PAST_LIMIT
            } else {
                usize::MAX
            }));
        }
        let (since, timer) = state.pause.get_or_insert_with(|| {
            NODE.count_wait(ResourceKind::Memory);
            (Instant::now(), Box::pin(sleep(PAUSE_INTERVAL)))
        });
        if self.is_to_client && since.elapsed() > MAX_CLIENT_PAUSE {
            return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
        }
        while timer.as_mut().poll(cx).is_ready() {
            timer.as_mut().reset(Instant::now() + PAUSE_INTERVAL);
        }
        Poll::Pending
    }
}

impl FlowState {
    /// What the readers have left since the last poll will stay a while.
    fn pack(&mut self) {
        if self.unpacked_size() < PACK_AT && self.pause.is_none() {
            return;
        }
        let (mut unread, mut has_download) = (0, false);
        self.readers.retain(|reader| {
            let Some(Packed { size, taken }) = reader.pack() else { return false };
            (unread, has_download) = (unread + size, has_download || taken >= DOWNLOAD_FROM);
            true
        });
        self.unread = unread;
        self.serves_downloads = match self.serves_downloads {
            true => self.readers.len() <= 2 * FEW_STREAMS,
            false => self.readers.len() <= FEW_STREAMS && has_download,
        };
        let requests = self.blocked_requests + std::mem::take(&mut self.unpacked).field_blocks;
        self.blocked_requests = requests.min(MAX_CLIENT_STREAMS as usize);
    }

    fn count_memory(&mut self, is_blocked: bool) {
        self.most_frames = self.most_frames.max(self.unpacked.frames);
        let unfinished_head = self.counter.unfinished_block().saturating_mul(FIELD_EXPANSION);
        self.memory.set(
            CONNECTION
                + usize::from(is_blocked) * BLOCKED_WRITE
                + self.unpacked.bytes / PACK_AT * PACK_AT
                + self.most_frames * FRAME_ENTRY
                + self.most_streams * STREAM_ENTRY
                + self.blocked_requests * SMALL_HEAD
                + unfinished_head.min(MAX_DECODED_HEAD),
        );
    }

    fn unpacked_size(&self) -> usize {
        let FrameCounts { bytes, frames, field_bytes, .. } = self.unpacked;
        // Most fields expand far less than they could.
        bytes + frames * FRAME_ENTRY + field_bytes * (FIELD_EXPANSION / 8)
    }
}

impl AsyncRead for FlowSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (Self(socket, flow), before) = (self.get_mut(), buf.filled().len());
        let most = ready!(flow.poll_may_read(cx))?;
        ready!(poll_read_up_to(most, socket, cx, buf))?;
        let state = &mut *flow.state.lock();
        state.counter.count(&buf.filled()[before..], &mut state.unpacked);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for FlowSocket {
    delegate_to_vectored_write!(0);

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, bufs)
    }
}
