//! The HTTP/2 frames in a stream of bytes (RFC 9113, section 4.1).

pub(super) const FRAME_HEAD: usize = 9;
pub(super) const PREFACE: usize = 24;
pub(super) const HEADERS: u8 = 1;
pub(super) const SETTINGS: u8 = 4;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

/// `frame` holds at least a frame's head.
pub(super) fn payload_length(mut frame: &[u8]) -> usize {
    bytes::Buf::get_uint(&mut frame, 3) as usize
}

#[derive(Default)]
pub struct FrameCounter {
    header: [u8; FRAME_HEAD],
    filled: usize,
    /// What is left of a payload, or of the preface.
    to_skip: usize,
    /// Of a field block whose last frame has not begun.
    unfinished_block: usize,
}

#[derive(Default, Debug, PartialEq, Eq)]
pub struct FrameCounts {
    pub bytes: usize,
    pub frames: usize,
    pub field_blocks: usize,
    pub field_bytes: usize,
}

impl FrameCounter {
    pub fn from_client() -> Self {
        Self { to_skip: PREFACE, ..Self::default() }
    }

    pub fn unfinished_block(&self) -> usize {
        self.unfinished_block
    }

    /// A frame is counted as soon as its header is complete.
    pub fn count(&mut self, mut bytes: &[u8], counts: &mut FrameCounts) {
        counts.bytes += bytes.len();
        loop {
            let skipped = self.to_skip.min(bytes.len());
            let taken = (FRAME_HEAD - self.filled).min(bytes.len() - skipped);
            self.header[self.filled..][..taken].copy_from_slice(&bytes[skipped..][..taken]);
            (self.to_skip, self.filled) = (self.to_skip - skipped, self.filled + taken);
            bytes = &bytes[skipped + taken..];
            if self.filled < FRAME_HEAD {
                return;
            }
            let [_, _, _, kind, flags, ..] = self.header;
            (self.to_skip, self.filled) = (payload_length(&self.header), 0);
            counts.frames += 1;
            if matches!(kind, HEADERS | CONTINUATION) {
                counts.field_blocks += usize::from(kind == HEADERS);
                counts.field_bytes += self.to_skip;
                let so_far = self.unfinished_block.saturating_add(self.to_skip);
                self.unfinished_block = if flags & END_HEADERS == 0 { so_far } else { 0 };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_gives_the_same_counts() {
        let frame = |kind, flags, length| {
            [vec![0, 0, length, kind, flags, 0, 0, 0, 1], vec![HEADERS; length.into()]].concat()
        };
        let preface = vec![HEADERS; PREFACE];
        let input = [
            preface,
            frame(4, 0, 0),
            frame(1, 4, 7),
            frame(0, 0, 200),
            frame(1, 0, 3),
            frame(9, 0, 2),
        ]
        .concat();
        for cut in 1..=input.len() {
            let (mut counter, mut counts) = (FrameCounter::from_client(), FrameCounts::default());
            input.chunks(cut).for_each(|chunk| counter.count(chunk, &mut counts));
            let wanted =
                FrameCounts { bytes: input.len(), frames: 5, field_blocks: 2, field_bytes: 12 };
            assert_eq!((counts, counter.unfinished_block()), (wanted, 5));
        }
    }
}
