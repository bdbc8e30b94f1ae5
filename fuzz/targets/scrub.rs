//! The scrub, and the masking of issued fields. The first byte says how the rest is cut.

#![no_main]

use bytes::Bytes;
use percent_encoding::percent_decode;
use postern::credential::ScrubStream;
use postern_fuzz::{LONG_SECRET, SECRET, chunks, contains, scrub};
use serde_json::Value;

/// Any run of this length holds a whole block.
const LONG_RUN: usize = 24;

fn scrubbed(mut stream: ScrubStream, chunks: Vec<Bytes>) -> Vec<u8> {
    let mut text: Vec<u8> = chunks.into_iter().flat_map(|it| stream.push(it, false)).collect();
    text.extend(stream.push(Bytes::new(), true));
    text
}

fn has_token(value: &Value) -> bool {
    let is_clear = |it: &Value| it.as_str().is_some_and(|text| text.contains(|c| c != '*'));
    match value {
        Value::Object(fields) => {
            fields.get("token").is_some_and(is_clear) || fields.values().any(has_token)
        }
        Value::Array(items) => items.iter().any(has_token),
        _ => false,
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, text @ ..] = data else { return };
    for input in [vec![Bytes::copy_from_slice(text)], chunks(*seed, text)] {
        let passed = scrubbed(scrub(), input.clone());
        assert_eq!(passed.len(), text.len());
        assert!(passed.iter().zip(text).all(|(new, old)| new == old || *new == b'*'));
        assert!(!contains(&passed, SECRET));
        let decoded = Vec::from_iter(percent_decode(&passed));
        assert!(!contains(&decoded, SECRET));
        assert!(!serde_json::from_slice::<String>(&passed).is_ok_and(|it| it.contains(SECRET)));
        for start in "sk-".len()..=LONG_SECRET.len() - LONG_RUN {
            assert!(!contains(&decoded, &LONG_SECRET[start..start + LONG_RUN]));
        }

        let mut fields = ScrubStream::default();
        fields.add_fields(["/**/token".parse().unwrap()].into());
        let passed = scrubbed(fields, input);
        if serde_json::from_slice::<Value>(text).is_ok() {
            let value = serde_json::from_slice(&passed).expect("JSON stays JSON");
            // No server escapes the letters of its own keys.
            assert!(!has_token(&value) || contains(text, "\\u00"));
        }
    }
});
