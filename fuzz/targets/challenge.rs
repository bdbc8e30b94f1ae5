//! The parameters of a `WWW-Authenticate` header.

#![no_main]

use postern::framing::challenge::parameter;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    if let Some(found) = parameter(&text, "Bearer", "scope") {
        assert!(found.len() < text.len());
    }
    let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
    let header = format!(r#"Basic scope="{quoted}", Bearer realm="{quoted}", scope="own""#);
    assert_eq!(parameter(&header, "Bearer", "scope").as_deref(), Some("own"));
    assert_eq!(parameter(&header, "Bearer", "realm").as_deref(), Some(&*text));
});
