//! A credential in a path, and in a field of a form or of JSON.

#![no_main]

use postern::domain::PathPlace;
use postern::policy::CredentialField;

const NEW: &str = "the/real+key&=\"0123456789";

fn path(path: &str) {
    let place: PathPlace = "/a/bot{}/".parse().unwrap();
    let Some(span) = place.find(path) else { return assert!(place.redacted(path).is_none()) };
    let Some(redacted) = place.redacted(path) else { return };
    assert!(redacted.starts_with(&path[..span.start]) && redacted.ends_with(&path[span.end..]));
    assert_eq!(place.redacted(&redacted).as_ref(), Some(&redacted), "replay sees the same path");
}

fn body(label: &str, body: &[u8]) {
    let request = http::Request::post("/").header("content-type", label);
    let head = request.body(()).unwrap().into_parts().0;
    let field: CredentialField = "token".parse().unwrap();
    let Ok(Some(value)) = field.find(&head, body) else { return };
    let Ok(swapped) = value.replace(body, NEW) else { return };
    let json = |body| serde_json::from_slice::<serde_json::Value>(body).ok();
    if let Some(mut expected) = json(body) {
        expected["token"] = NEW.into();
        assert_eq!(json(&swapped), Some(expected), "only the field changes");
    }
    let holders = |body| {
        let pairs = form_urlencoded::parse(body);
        pairs.filter(|(name, value)| name != "token" && value.contains("the/real")).count()
    };
    assert!(holders(&swapped) <= holders(body), "no other field of a form gets the secret");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    path(&String::from_utf8_lossy(bytes));
    body("application/json", bytes);
    body("application/x-www-form-urlencoded", bytes);
});
