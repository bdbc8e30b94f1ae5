//! The escaping of a request's target. The first byte says how the rest is split.

#![no_main]

use http::uri::PathAndQuery;
use percent_encoding::percent_decode;
use postern::framing::target::TargetEscaper;
use postern_fuzz::chunks;

/// The most that the `http` crate takes.
const MAX_TARGET: usize = 65_534;

fn escaped<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut escaper = TargetEscaper::default();
    parts.into_iter().flat_map(|part| escaper.escape(part).unwrap_or(part.into())).collect()
}

/// The segments of the path and the query, as a server decodes them.
fn meaning(target: &[u8]) -> Vec<(Vec<u8>, Option<&u8>)> {
    let parts = target.split_inclusive(|byte| b"/?&=#".contains(byte));
    let end = |byte: &&u8| b"/?&=#".contains(byte);
    parts.map(|part| (percent_decode(part).collect(), part.last().filter(end))).collect()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, rest @ ..] = data else { return };
    let target = [b"/", rest].concat();
    let parses = |target: &[u8]| PathAndQuery::try_from(target).is_ok();
    let (pieces, whole) = (chunks(*seed, &target), escaped([&target[..]]));
    let split = escaped(pieces.iter().map(|it| &it[..]));
    // A fragment is dropped unread.
    if parses(&target) && !target.contains(&b'#') {
        assert_eq!(whole, target, "what is valid is unchanged");
    }
    // A cut inside a character escapes it.
    assert!(whole == split || !target.is_ascii(), "the cuts make no difference");
    let is_text = target.iter().all(|byte| *byte != b' ' && !byte.is_ascii_control());
    for sent in [whole, split] {
        assert_eq!(meaning(&sent), meaning(&target));
        assert!(parses(&sent) || !is_text || sent.len() > MAX_TARGET);
        assert_eq!(escaped([&sent[..]]), sent, "nothing is escaped twice");
    }
});
