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

fn read(frame: &[u8], documents: &mut Documents) {
    let Some(&[_, _, _, _, a, b, c, d]) = frame.first_chunk() else { return };
    let start = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_add(PRELUDE);
    let Some(payload) = frame.get(start..frame.len() - CHECKSUM) else { return };
    // The header `:message-type` says so.
    documents.output.has_failed |=
        memchr::memmem::find(&frame[PRELUDE..start], b"exception").is_some();
    let wrapped = serde_json::from_slice::<Wrapped<'_>>(payload).ok();
    match wrapped.and_then(|wrapped| STANDARD.decode(&*wrapped.bytes).ok()) {
        Some(event) => documents.whole(&event),
        None => documents.whole(payload),
    }
}
