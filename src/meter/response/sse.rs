//! Server-sent events. Only `data` lines matter, and none is ever gathered.

use super::Documents;

const DATA: &[u8] = b"data:";

#[derive(Default)]
pub struct Lines {
    line: LineState,
    /// The last chunk ended in a CR, so an LF that follows belongs to it.
    after_cr: bool,
}

#[derive(Clone, Copy)]
enum LineState {
    /// It has matched this much of `data:`, and holds nothing else.
    Starting(usize),
    Data,
    Other,
}

impl Default for LineState {
    fn default() -> Self {
        Self::Starting(0)
    }
}

impl Lines {
    pub fn push(&mut self, mut chunk: &[u8], documents: &mut Documents) {
        while !chunk.is_empty() {
            if std::mem::take(&mut self.after_cr) && chunk[0] == b'\n' {
                chunk = &chunk[1..];
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', chunk);
            let (text, rest) = chunk.split_at(end.unwrap_or(chunk.len()));
            let data = self.data_in(text);
            let is_whole_event = documents.length == 0
                && (rest.starts_with(b"\n\n") || rest.starts_with(b"\r\n\r\n"));
            match data {
                [] => {}
                _ if is_whole_event => documents.whole(data),
                _ => documents.more(data),
            }
            let Some((line_end, rest)) = rest.split_first() else { return };
            if let LineState::Starting(0) = std::mem::take(&mut self.line) {
                documents.end();
            }
            (self.after_cr, chunk) = (*line_end == b'\r', rest);
        }
    }

    /// The part of `text`, which continues the current line, that is data.
    fn data_in<'a>(&mut self, text: &'a [u8]) -> &'a [u8] {
        match self.line {
            LineState::Data => text,
            LineState::Other => &[],
            LineState::Starting(matched) => {
                let wanted = &DATA[matched..];
                let data = text.strip_prefix(wanted);
                self.line = match data {
                    Some(_) => LineState::Data,
                    None if wanted.starts_with(text) => LineState::Starting(matched + text.len()),
                    None => LineState::Other,
                };
                data.unwrap_or_default()
            }
        }
    }
}
