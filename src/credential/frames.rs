//! The scrub for what a WebSocket server sends. A secret may span the frames of one message.

use std::collections::VecDeque;
use std::io;

use bytes::{Bytes, BytesMut};

use super::ScrubStream;
use crate::framing::websocket::{Chunk, Frames};

/// The most frames that are buffered while the scrubber waits to see whether a partial match
/// completes.
const MAX_WAITING: usize = 8192;

/// An empty frame with a reserved opcode.
const INVALID_FRAME: [u8; 2] = [0x83, 0];

/// Every frame keeps its header, as masking a secret keeps its length.
#[derive(Default)]
pub struct ScrubFrames {
    scrub: ScrubStream,
    frames: Frames,
    /// The payload bytes that have gone into the scrub, and come out of it.
    fed: u64,
    passed: u64,
    /// Headers and control frames, each with the count of payload bytes before it.
    waiting: VecDeque<(u64, Bytes)>,
    has_failed: bool,
}

impl ScrubFrames {
    pub fn new(scrub: ScrubStream) -> Self {
        Self { scrub, ..Self::default() }
    }

    /// At most how many bytes the buffered frames take. A control frame has up to 127.
    pub fn memory(&self) -> usize {
        self.waiting.capacity() * size_of::<(u64, Bytes)>() + self.waiting.len() * 128
    }

    /// Returns what can be passed on.
    ///
    /// A frame that cannot be read could hide a secret. Another invalid one takes its place, so that
    /// the client closes with a protocol error as it would have, and nothing after it is passed on.
    pub fn push(&mut self, input: Bytes) -> io::Result<Bytes> {
        if self.has_failed {
            return Ok(Bytes::new());
        }
        let mut output = BytesMut::with_capacity(input.len());
        self.frames.feed(input);
        while !self.has_failed
            && let Some(chunk) = self.frames.next_chunk().transpose()
        {
            let payload = match chunk {
                Err(_) => {
                    (self.has_failed, self.frames) = (true, Frames::default());
                    self.queue(&[&INVALID_FRAME])?;
                    self.scrub.push(Bytes::new(), true)
                }
                Ok(Chunk::Control { header, payload }) => {
                    let masked = self.scrub.masked(&payload);
                    self.queue(&[&header, masked.as_deref().unwrap_or(&payload)])?;
                    Bytes::new()
                }
                Ok(Chunk::Data { header, payload, is_last }) => {
                    if !header.is_empty() {
                        self.queue(&[&header])?;
                    }
                    self.fed += payload.len() as u64;
                    self.scrub.push(payload, is_last)
                }
            };
            self.pass(payload, &mut output);
        }
        Ok(output.freeze())
    }

    /// It makes a copy, as a slice would keep the whole chunk that it came in.
    fn queue(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        if self.waiting.len() >= MAX_WAITING {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.waiting.push_back((self.fed, parts.concat().into()));
        Ok(())
    }

    fn pass(&mut self, mut payload: Bytes, output: &mut BytesMut) {
        let reach = self.passed + payload.len() as u64;
        while let Some((before, frame)) = self.waiting.pop_front_if(|(before, _)| *before <= reach)
        {
            output.extend_from_slice(&payload.split_to((before - self.passed) as usize));
            output.extend_from_slice(&frame);
            self.passed = before;
        }
        output.extend_from_slice(&payload);
        self.passed = reach;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::credential::Scrubber;
    use crate::domain::Secret;

    fn frames(all: &[(u8, &str)]) -> Vec<u8> {
        all.iter()
            .flat_map(|(first, text)| [&[*first, text.len() as u8], text.as_bytes()].concat())
            .collect()
    }

    fn scrubbed(input: &[u8], cut: usize) -> io::Result<Vec<u8>> {
        let mut scrub = ScrubStream::default();
        scrub.add(Arc::new(Scrubber::new(&[Secret::new("sk-secret")])));
        let mut frames = ScrubFrames::new(scrub);
        let chunks = input.chunks(cut).map(|chunk| frames.push(Bytes::copy_from_slice(chunk)));
        Ok(chunks.collect::<io::Result<Vec<_>>>()?.concat())
    }

    #[test]
    fn a_secret_is_masked_across_fragments_and_in_control_frames() {
        let input = frames(&[
            (0x01, "a sk-s"),
            (0x89, "sk-secret"),
            (0, ""),
            (0x80, "ecret sk-"),
            (0x81, "sk"),
        ]);
        let wanted = frames(&[
            (0x01, "a ****"),
            (0x89, "*********"),
            (0, ""),
            (0x80, "***** sk-"),
            (0x81, "sk"),
        ]);
        for cut in 1..=input.len() {
            assert_eq!(scrubbed(&input, cut).unwrap(), wanted, "cut at {cut}");
        }
    }

    #[test]
    fn an_empty_last_fragment_lets_the_tail_go() {
        let input = frames(&[(0x01, "sk-"), (0x80, "")]);
        assert_eq!(scrubbed(&input, 1).unwrap(), input);
    }

    #[test]
    fn an_unreadable_frame_is_replaced_and_ends_what_is_passed_on() {
        let (before, after) = (frames(&[(0x81, "a"), (0x01, "sk")]), frames(&[(0x80, "b")]));
        for unreadable in [&[0xc0, 1, 0][..], &[0x80, 0x81, 1, 2, 3, 4, 0], &[0x81, 0], &[0x09, 0]]
        {
            for cut in [1, 99] {
                let passed = scrubbed(&[&before, unreadable, &after].concat(), cut).unwrap();
                assert_eq!(passed, [&before[..], &INVALID_FRAME].concat());
            }
        }
    }
}
