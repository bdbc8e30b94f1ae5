//! Chunked bodies whose lines end in a bare LF. curl, Python and browsers read them, and hyper does not.

/// Follows one body, and puts a CR before each LF that ends a line without one. All else, errors
/// included, is left to hyper.
#[derive(Default)]
pub struct ChunkLines {
    line: ChunkLine,
    /// That of the chunk, and then what is left of its data.
    size: u64,
    follows_cr: bool,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum ChunkLine {
    #[default]
    Size,
    Extension,
    Data,
    Trailers,
}

impl ChunkLines {
    /// Gives what to pass on in place of `input`, or `None` if that is `input` itself.
    pub fn repair(&mut self, input: &[u8]) -> Option<Vec<u8>> {
        let (mut repaired, mut copied, mut at) = (Vec::new(), 0, 0);
        while let Some(&byte) = input.get(at) {
            if self.line == ChunkLine::Data && self.size > 0 {
                let count = self.size.min((input.len() - at) as u64);
                (at, self.size) = (at + count as usize, self.size - count);
                continue;
            }
            if byte == b'\n' && !self.follows_cr {
                repaired.extend_from_slice(&input[copied..at]);
                repaired.push(b'\r');
                copied = at;
            }
            self.line = match (self.line, byte, char::from(byte).to_digit(16)) {
                (ChunkLine::Size, _, Some(digit)) => {
                    self.size = self.size.saturating_mul(16).saturating_add(digit.into());
                    ChunkLine::Size
                }
                (ChunkLine::Size | ChunkLine::Extension, b'\n', _) if self.size == 0 => {
                    ChunkLine::Trailers
                }
                (ChunkLine::Size | ChunkLine::Extension, b'\n', _) => ChunkLine::Data,
                (ChunkLine::Size, ..) => ChunkLine::Extension,
                (ChunkLine::Data, b'\n', _) => ChunkLine::Size,
                (line, ..) => line,
            };
            (at, self.follows_cr) = (at + 1, byte == b'\r');
        }
        (!repaired.is_empty()).then(|| [&repaired, &input[copied..]].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_repaired_and_data_is_not_at_any_cut() {
        let sent = "3;a=b\n\n\n\r\nA\r\n012345678\n\r\n0\nSum: 1\n\n";
        let expected = "3;a=b\r\n\n\n\r\r\nA\r\n012345678\n\r\n0\r\nSum: 1\r\n\r\n";
        for size in 1..=sent.len() {
            let mut lines = ChunkLines::default();
            let parts =
                sent.as_bytes().chunks(size).map(|it| lines.repair(it).unwrap_or(it.into()));
            assert_eq!(Vec::from_iter(parts.flatten()), expected.as_bytes(), "{size}");
        }
        assert_eq!(ChunkLines::default().repair(expected.as_bytes()), None);
    }
}
