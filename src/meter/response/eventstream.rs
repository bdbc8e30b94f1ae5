//! Amazon's binary event streams: two lengths and a checksum, headers, JSON, and a checksum.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::Documents;
use crate::framing::{Event, Events, Framing};
use crate::meter::quote::BYTES_PER_TOKEN;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// A larger frame holds content, not usage, and is passed over.
const MAX_FRAME: usize = 64 << 10;

pub struct EventStreamReader {
    events: Events,
    /// The bytes of larger frames that do not add up to a token yet.
    skipped: u64,
}

/// Invoke wraps each of the model's own events in one of these.
#[derive(Deserialize)]
struct Wrapped<'a> {
    #[serde(borrow)]
    bytes: Cow<'a, str>,
}

impl EventStreamReader {
    pub fn new(framing: Framing) -> Self {
        Self { events: Events::new(framing, MAX_FRAME), skipped: 0 }
    }

    pub fn push(&mut self, chunk: &[u8], documents: &mut Documents) {
        self.events.push(chunk, |event| match event {
            Event::Whole(frame) => read(frame, documents),
            Event::Part(part) => self.skipped += part.len() as u64,
        });
        documents.output.text += self.skipped / BYTES_PER_TOKEN;
        self.skipped %= BYTES_PER_TOKEN;
    }
}

/// A whole stream as server-sent events. `None` if `content_type` is not that of Amazon's.
pub fn as_text(content_type: &[u8], stream: &[u8]) -> Option<Vec<u8>> {
    let is_amazons = |it: &Framing| matches!(it, Framing::Prefixed { has_flag: false, .. });
    let (framing, mut text) = (Framing::binary(content_type).filter(is_amazons)?, Vec::new());
    Events::new(framing, stream.len()).push(stream, |event| {
        if let Event::Whole(frame) = event
            && let Some((_, document)) = split(frame)
        {
            text.extend([b"data: ", &document[..], b"\n\n"].concat());
        }
    });
    Some(text)
}

fn read(frame: &[u8], documents: &mut Documents) {
    let Some((headers, document)) = split(frame) else { return };
    // The header `:message-type` says so.
    documents.output.has_failed |= memchr::memmem::find(headers, b"exception").is_some();
    documents.whole(&document);
}

/// A frame's headers, and the model's event.
fn split(frame: &[u8]) -> Option<(&[u8], Cow<'_, [u8]>)> {
    let &[_, _, _, _, a, b, c, d] = frame.first_chunk()?;
    let start = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_add(PRELUDE);
    let payload = frame.get(start..frame.len() - CHECKSUM)?;
    let wrapped = serde_json::from_slice::<Wrapped<'_>>(payload).ok();
    let event = wrapped.and_then(|wrapped| STANDARD.decode(&*wrapped.bytes).ok());
    Some((&frame[PRELUDE..start], event.map_or(payload.into(), Cow::Owned)))
}
