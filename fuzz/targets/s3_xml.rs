//! The list of objects to delete, against a real XML parser.

#![no_main]

use std::sync::LazyLock;

use http::request::Parts;
use postern::domain::{Bucket, Origin};
use postern::policy::s3;
use postern_fuzz::post;

static REQUEST: LazyLock<(Bucket, Parts)> = LazyLock::new(|| {
    let endpoint = Origin::of_url(&"https://s3.test".parse().unwrap()).unwrap();
    let name = "files".into();
    let bucket = Bucket { name, endpoint, path_style: true, prefixes: vec![], kms_keys: vec![] };
    (bucket, post("/files?delete"))
});

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let (bucket, head) = &*REQUEST;
    let Ok(access) = s3::read(bucket, &bucket.endpoint, head, body, true) else { return };
    let access = access.expect("a whole body gets an answer");
    if s3::check(&access, &["own/".into()], false).is_err() {
        return;
    }
    let Ok(document) = roxmltree::Document::parse(str::from_utf8(body).unwrap()) else { return };
    for key in
        document.descendants().filter(|node| node.tag_name().name().eq_ignore_ascii_case("key"))
    {
        let key: String =
            key.descendants().filter(|it| it.is_text()).flat_map(|it| it.text()).collect();
        assert!(key.starts_with("own/") && key.split('/').all(|part| part != ".."), "{key:?}");
    }
});
