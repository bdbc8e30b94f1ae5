//! Reads WebSocket frames as they pass, without buffering a data frame's payload.

use std::io::{self, Cursor};

use bytes::Bytes;
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};

const MAX_CONTROL_PAYLOAD: u64 = 125;

#[derive(Default)]
pub struct Frames {
    /// A client masks its frames, and a server must not.
    allows_mask: bool,
    input: Bytes,
    /// The data frame that is being read.
    header: FrameHeader,
    read: u64,
    remaining: u64,
    in_message: bool,
    is_binary: bool,
}

pub enum Chunk {
    /// A whole frame, as it came.
    Control { header: Bytes, payload: Bytes },
    /// A part of a message, unmasked. `header` is empty unless a frame starts here.
    Data { header: Bytes, payload: Bytes, is_last: bool },
}

impl Frames {
    pub fn from_client() -> Self {
        Self { allows_mask: true, ..Self::default() }
    }

    pub fn feed(&mut self, chunk: Bytes) {
        self.input =
            if self.input.is_empty() { chunk } else { [&self.input[..], &chunk].concat().into() };
    }

    /// Whether another message could be put in here.
    pub fn is_between_messages(&self) -> bool {
        !self.in_message && self.input.is_empty()
    }

    /// Of the latest message.
    pub fn is_binary(&self) -> bool {
        self.is_binary
    }

    pub fn next_chunk(&mut self) -> io::Result<Option<Chunk>> {
        let mut raw_header = Bytes::new();
        if self.remaining == 0 {
            let mut cursor = Cursor::new(&self.input[..]);
            let parsed = FrameHeader::parse(&mut cursor).map_err(io::Error::other)?;
            let (Some((header, length)), start) = (parsed, cursor.position() as usize) else {
                return Ok(None);
            };
            let is_valid = match header.opcode {
                OpCode::Control(_) => header.is_final && length <= MAX_CONTROL_PAYLOAD,
                OpCode::Data(data) => (data == Data::Continue) == self.in_message,
            };
            let is_extended = header.rsv1 || header.rsv2 || header.rsv3;
            if !is_valid || is_extended || (header.mask.is_some() && !self.allows_mask) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            if let OpCode::Control(_) = header.opcode {
                return Ok((start + length as usize <= self.input.len()).then(|| {
                    let header = self.input.split_to(start);
                    Chunk::Control { header, payload: self.input.split_to(length as usize) }
                }));
            }
            if !self.in_message {
                self.is_binary = header.opcode == OpCode::Data(Data::Binary);
            }
            raw_header = self.input.split_to(start);
            (self.header, self.read, self.remaining, self.in_message) = (header, 0, length, true);
        } else if self.input.is_empty() {
            return Ok(None);
        }
        let mut payload = self.input.split_to(self.remaining.min(self.input.len() as u64) as usize);
        if let Some(mask) = self.header.mask {
            let mask = mask.iter().cycle().skip((self.read % 4) as usize);
            payload = payload.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect();
        }
        self.read += payload.len() as u64;
        self.remaining -= payload.len() as u64;
        self.in_message = !self.header.is_final || self.remaining > 0;
        Ok(Some(Chunk::Data { header: raw_header, payload, is_last: !self.in_message }))
    }
}

/// A message in one frame. What goes to a server is masked.
pub fn message(payload: Bytes, is_binary: bool, to_server: bool) -> io::Result<Vec<u8>> {
    let kind = if is_binary { Data::Binary } else { Data::Text };
    let mut frame = Frame::message(payload, OpCode::Data(kind), true);
    frame.header_mut().mask = to_server.then(crate::domain::random_bytes);
    let mut bytes = Vec::with_capacity(frame.len());
    frame.format(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
