//! The two directions of a WebSocket whose client's messages are each read before they go on.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::{AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::mpsc;

use super::admission::Admission;
use super::body;
use super::counter::ByteCounter;
use super::record::RequestRecord;
use crate::framing::websocket::{self as frames, Chunk, Frames};
use crate::resources::Buffer;
use crate::socket::{self, Socket};
use crate::telemetry::Interruption::{self, Cancelled, UpstreamFailed};

/// What ended the connection. `None` is the server's clean end.
pub type Ending = Option<Interruption>;

pub struct ClientMessages<'a> {
    upgrade: &'a Admission,
    from: ReadHalf<Socket>,
    to: WriteHalf<Socket>,
    frames: Frames,
    /// Counts the latest message.
    buffer: Buffer,
    replies: mpsc::Sender<Bytes>,
}

pub struct ServerMessages<'a, S> {
    upgrade: &'a Admission,
    from: ReadHalf<Socket>,
    to: WriteHalf<Socket>,
    frames: Frames,
    scrub: S,
    /// It goes on once all of its parts have been given.
    chunk: Bytes,
    replies: mpsc::Receiver<Bytes>,
    /// For the latest chunk.
    pub waited: Duration,
}

pub fn split<S>(
    upgrade: &Admission,
    client: Socket,
    upstream: Socket,
    scrub: S,
) -> (ClientMessages<'_>, ServerMessages<'_, S>) {
    let (from_client, to_client) = tokio::io::split(client);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let (sender, receiver) = mpsc::channel(1);
    let outbound = ClientMessages {
        upgrade,
        from: from_client,
        to: to_upstream,
        frames: Frames::from_client(),
        buffer: Buffer::new(&upgrade.counter.session.quota),
        replies: sender,
    };
    let inbound = ServerMessages {
        upgrade,
        from: from_upstream,
        to: to_client,
        frames: Frames::default(),
        scrub,
        chunk: Bytes::new(),
        replies: receiver,
        waited: Duration::ZERO,
    };
    (outbound, inbound)
}

/// The record of one message. Its bytes are counted with the upgrade request.
pub fn record(upgrade: &Admission) -> Box<RequestRecord> {
    let (mut record, caller) = upgrade.related();
    let RequestRecord { subject, rule, operation, .. } = &*upgrade.record;
    record.subject = subject.clone();
    (record.rule, record.operation) = (rule.clone(), operation.clone());
    record.session = Some((upgrade.snapshot.clone(), ByteCounter::new(&caller.session)));
    record
}

impl ClientMessages<'_> {
    /// A whole message of up to `limit` bytes. Control frames go on meanwhile.
    pub async fn next(&mut self, limit: usize) -> Result<Option<Bytes>, Ending> {
        let (counter, mut message) = (&self.upgrade.counter, Vec::new());
        self.buffer = Buffer::new(&counter.session.quota);
        loop {
            let (payload, is_last) = match self.frames.next_chunk().map_err(|_| Cancelled)? {
                Some(Chunk::Data { payload, is_last, .. }) => (payload, is_last),
                Some(Chunk::Control { header, payload }) => {
                    write(&mut self.to, &[header, payload].concat(), UpstreamFailed).await?;
                    continue;
                }
                None => {
                    let chunk = socket::next_chunk(&mut self.from).await.map_err(|_| Cancelled)?;
                    let Some(chunk) = chunk else { return Ok(None) };
                    counter.sent(chunk.len());
                    self.frames.feed(chunk);
                    continue;
                }
            };
            let fits = match message.len() + payload.len() {
                // Framing it again makes a copy.
                length if length <= limit => self.buffer.reserve(length, length).await,
                _ => Err(body::too_large(limit)),
            };
            if let Err(refusal) = fits {
                record(self.upgrade).refused(refusal);
                return Err(Some(Cancelled));
            }
            message.extend_from_slice(&payload);
            if is_last {
                self.buffer.stop_growing();
                return Ok(Some(message.into()));
            }
        }
    }

    /// Of the latest message.
    pub fn is_binary(&self) -> bool {
        self.frames.is_binary()
    }

    pub async fn send(&mut self, message: Bytes, is_binary: bool) -> Result<(), Ending> {
        let frame = frames::message(message, is_binary, true).map_err(|_| UpstreamFailed)?;
        write(&mut self.to, &frame, UpstreamFailed).await
    }

    /// Sends text to the client, between two of the server's messages.
    pub async fn reply(&mut self, message: Bytes) -> Result<(), Ending> {
        self.replies.send(message).await.map_err(|_| Some(UpstreamFailed))
    }

    pub async fn shut_down(mut self) {
        // The server may have closed already.
        let _ = self.to.shutdown().await;
    }
}

impl<S: FnMut(Bytes) -> io::Result<Bytes>> ServerMessages<'_, S> {
    pub async fn pass_all(mut self) -> Result<(), Ending> {
        loop {
            self.next_part().await?;
        }
    }

    /// A part of a message that is about to go on, and whether it is the last.
    pub async fn next_part(&mut self) -> Result<(Bytes, bool), Ending> {
        loop {
            while let Some(part) = self.frames.next_chunk().map_err(|_| UpstreamFailed)? {
                if let Chunk::Data { payload, is_last, .. } = part {
                    return Ok((payload, is_last));
                }
            }
            if !self.chunk.is_empty() {
                self.upgrade.counter.received(self.chunk.len());
                write(&mut self.to, &std::mem::take(&mut self.chunk), Cancelled).await?;
            }
            let waiting_since = Instant::now();
            let chunk = tokio::select! {
                Some(reply) = self.replies.recv(), if self.frames.is_between_messages() => {
                    let frame = frames::message(reply, false, false).map_err(|_| Cancelled)?;
                    write(&mut self.to, &frame, Cancelled).await?;
                    continue;
                }
                chunk = socket::next_chunk(&mut self.from) => chunk.map_err(|_| UpstreamFailed)?,
            };
            let Some(chunk) = chunk else {
                let _ = self.to.shutdown().await;
                return Err(None);
            };
            self.waited = waiting_since.elapsed();
            self.chunk = (self.scrub)(chunk).map_err(|_| UpstreamFailed)?;
            self.frames.feed(self.chunk.clone());
        }
    }
}

async fn write(
    to: &mut (impl AsyncWrite + Unpin),
    bytes: &[u8],
    cause: Interruption,
) -> Result<(), Ending> {
    socket::write_chunk(to, bytes).await.map_err(|_| Some(cause))
}
