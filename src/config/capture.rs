//! `[captures]`: how much of what is captured is kept, and for how long.

use super::value::Table;
use crate::domain::CaptureSettings;

/// The most that Postern reads of a model call.
const MAX_BODY: usize = crate::meter::MAX_REQUEST;

pub fn read(table: &Table<'_>) -> CaptureSettings {
    let default = CaptureSettings::default();
    let size = |key| table.read(key, |value| value.size(1)).map(|bytes| bytes as u64);
    let max_body = table.read("max_body", |value| match value.size(1)? {
        bytes @ ..=MAX_BODY => Some(bytes),
        _ => value.expected(format!("a size of at most {} MiB", MAX_BODY >> 20)),
    });
    CaptureSettings {
        max_body: max_body.unwrap_or(default.max_body),
        max_session_size: size("max_session_size").unwrap_or(default.max_session_size),
        max_size: size("max_size").unwrap_or(default.max_size),
        retention: table.duration_or("retention", default.retention),
    }
}
