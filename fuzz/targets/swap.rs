//! The swap. The input is a target, and then a header on each line.

#![no_main]

use http::request::Parts;
use postern::credential::swap;
use postern::domain::Place;
use postern::domain::form::may_be_read_as;

const OLD: &[u8] = b"postern-0123456789abcdef";
const NEW: &str = "the/real+key=0123456789";

fn credentials(head: &Parts, places: &[Place]) -> Vec<Vec<u8>> {
    let mut found = Vec::new();
    places.iter().for_each(|place| swap::credentials(head, place, |it| found.push(it.to_vec())));
    found
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.lines();
    let mut request = http::Request::get(format!("/{}", lines.next().unwrap_or_default()));
    for (name, value) in lines.filter_map(|line| line.split_once(": ")) {
        request = request.header(name, value);
    }
    let Ok((before, ())) = request.body(()).map(http::Request::into_parts) else { return };
    let places = ["Authorization: Bearer {}", "Key: <{}>", "?key={}"].map(|it| it.parse().unwrap());
    let mut after = before.clone();
    let Ok(swapped) = swap::replace(&mut after, &places, |it| it == OLD, NEW) else { return };

    // After a `;`, or under a name that only some servers read as `key`, a placeholder is seen and
    // stays text.
    let query = before.uri.query().unwrap_or_default();
    let is_loose = |name: &str| may_be_read_as(name, "key") && !name.eq_ignore_ascii_case("key");
    let mut names = form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name);
    if !query.contains(';') && !names.any(|name| is_loose(&name)) {
        assert!(
            swapped || !credentials(&before, &places).iter().any(|it| it == OLD),
            "what is seen is swapped"
        );
        assert!(!credentials(&after, &places).iter().any(|it| it == OLD));
    }
    assert_eq!(after.uri.path(), before.uri.path());
    for ((name, old), (_, new)) in before.headers.iter().zip(&after.headers) {
        assert!(
            old == new || (swapped && (name == "authorization" || name == "key")),
            "only declared places change"
        );
    }
    let pairs = |head: &Parts| {
        Vec::from_iter(head.uri.query().unwrap_or("").split(['&', ';']).map(str::to_owned))
    };
    assert_eq!(pairs(&before).len(), pairs(&after).len());
    for (old, new) in pairs(&before).iter().zip(pairs(&after)).filter(|(old, new)| *old != new) {
        let name = percent_encoding::percent_decode_str(new.split('=').next().unwrap())
            .decode_utf8_lossy();
        assert!(name.eq_ignore_ascii_case("key"), "{old} became {new}");
    }
});
