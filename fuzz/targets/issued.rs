//! Placeholders for issued tokens. The first byte says how the rest, a response, is cut.

#![no_main]

use bytes::Bytes;
use postern::credential::{IssuedKey, ScrubStream};
use postern_fuzz::chunks;
use serde_json::Value;

/// The masked text, and the text with placeholders.
fn relayed(key: &IssuedKey, chunks: Vec<Bytes>) -> (Vec<u8>, Vec<u8>) {
    let mut scrub = ScrubStream::default();
    scrub.add_fields(["/**/token".parse().unwrap()].into());
    scrub.capture(["/token".parse().unwrap()].into());
    let mut masked: Vec<u8> = chunks.into_iter().flat_map(|it| scrub.push(it, false)).collect();
    masked.extend(scrub.push(Bytes::new(), true));
    let text = key.with_placeholders(&masked, &scrub.take_captured());
    (masked, text)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, text @ ..] = data else { return };
    let key = IssuedKey::new(&[7; 32]);
    assert!(key.token(text).is_none(), "no placeholder can be made up");

    let (masked, whole) = relayed(&key, vec![Bytes::copy_from_slice(text)]);
    let (also_masked, cut) = relayed(&key, chunks(*seed, text));
    assert_eq!((&masked, whole.len()), (&also_masked, cut.len()));

    let Ok(sent) = serde_json::from_slice::<Value>(text) else { return };
    let [mut passed, masked] =
        [cut, masked].map(|it| serde_json::from_slice::<Value>(&it).expect("JSON stays JSON"));
    if passed.get("token") != masked.get("token") {
        let token = key.token(passed["token"].as_str().unwrap().as_bytes()).unwrap();
        assert_eq!(sent["token"], token.expose());
        passed["token"] = masked["token"].clone();
    }
    assert_eq!(passed, masked, "only the token's field gets a placeholder");
});
