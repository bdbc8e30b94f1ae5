//! Takes credentials out of what is captured. A sandbox knows its own token and its presigned URLs,
//! and a prompt often quotes them: the output of `env` is enough.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use http::{HeaderName, HeaderValue};
use regex::bytes::Regex;

use crate::credential::{ScrubStream, Scrubber};
use crate::domain::Place;
use crate::session::SessionSnapshot;
use crate::vault::Vault;

const MASK: u8 = b'*';
/// A header or a parameter whose name has one of these holds a credential.
const SENSITIVE: [&str; 10] = [
    "auth",
    "cookie",
    "credential",
    "jwt",
    "key",
    "passw",
    "secret",
    "session-token",
    "sig",
    "token",
];

/// In each, the first group is masked. Its characters include no `\` or `"`, so JSON stays valid.
/// They search the text in lower case, which is several times faster than ignoring case.
static CREDENTIALS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    [
        // Postern's own tokens, whichever session they are of.
        r"ps[ta](?:_|%5f)([0-9a-f]{8,64})",
        // What makes a URL presigned. It may be in JSON, in XML or in another URL.
        r"(?:x-amz-(?:signature|credential|security-token)|x-goog-(?:signature|credential)|x-postern-bound|(?:[?&;]|u0026|%26|%3f)(?:sig|signature|jwt|hmac|token|verify))(?:=|%3d|\\+u003d)([a-z0-9%._~+/=-]+)",
        // The tokens of a login that does not go through Postern, in a form and in JSON.
        r"(?:access_token|refresh_token|id_token|client_secret)=([a-z0-9%._~+/=-]{16,})",
        r#"(?-u)"(?:access_?token|refresh_?token|id_?token|client_?secret|secretaccesskey|sessiontoken)\\*"\s*:\s*\\*"([a-z0-9%._~+/=-]{16,})"#,
    ]
    .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
});

/// The pieces of text in the events of a model's stream.
static DELTAS: LazyLock<Regex> = LazyLock::new(|| {
    let keys =
        "text|content|delta|partial_json|arguments|input|thinking|reasoning|reasoning_content";
    Regex::new(&format!(r#"(?-u)"(?:{keys})"\s*:\s*"((?:[^"\\]|\\.)*)"#))
        .expect("the pattern is valid")
});

pub struct Masker {
    snapshot: Arc<SessionSnapshot>,
    /// Finds the session's token and its services' secrets, also in part and in base64.
    scrub: ScrubStream,
}

impl Masker {
    pub fn new(snapshot: &Arc<SessionSnapshot>, vault: &Arc<Vault>) -> Self {
        let mut scrub = ScrubStream::default();
        scrub.add(Arc::new(Scrubber::new(&snapshot.token_proofs())));
        for credential in snapshot.placeholders() {
            let known = snapshot.slot(vault, &credential).last_scrubber();
            known.into_iter().for_each(|scrubber| scrub.add(scrubber));
        }
        Self { snapshot: snapshot.clone(), scrub }
    }

    pub fn is_for(&self, snapshot: &Arc<SessionSnapshot>) -> bool {
        Arc::ptr_eq(&self.snapshot, snapshot)
    }

    pub fn header(&self, name: &HeaderName, value: &HeaderValue) -> String {
        let is_declared =
            |place: &Place| matches!(place, Place::Header { name: it, .. } if it == name);
        // Providers count their rate limits in tokens.
        let is_count = name.as_str().contains("tokens") || name == "www-authenticate";
        if (is_sensitive(name.as_str()) && !is_count)
            || self.snapshot.places().iter().any(is_declared)
        {
            return "***".into();
        }
        self.text(String::from_utf8_lossy(value.as_bytes()).into())
    }

    pub fn url(&self, url: String) -> String {
        let Some((path, query)) = url.split_once('?') else { return self.text(url) };
        let is_declared = |name: &str| {
            let is_it = |place: &Place| matches!(place, Place::Query { key } if key == name);
            self.snapshot.places().iter().any(is_it)
        };
        let pairs = query.split('&').map(|pair| {
            let (name, _) = form_urlencoded::parse(pair.as_bytes()).next().unwrap_or_default();
            match pair.split_once('=') {
                Some((written, _)) if is_sensitive(&name) || is_declared(&name) => {
                    format!("{written}=***")
                }
                _ => pair.to_owned(),
            }
        });
        self.text(format!("{path}?{}", Vec::from_iter(pairs).join("&")))
    }

    pub fn text(&self, text: String) -> String {
        let mut bytes = text.into_bytes();
        mask(&self.scrub, &mut bytes);
        into_text(bytes)
    }

    pub fn body(&self, text: String) -> String {
        let mut bytes = text.into_bytes();
        mask_body(&self.scrub, &mut bytes);
        into_text(bytes)
    }
}

fn is_sensitive(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SENSITIVE.iter().any(|word| name.contains(word))
}

fn into_text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
}

/// A model that repeats a token streams it a few characters an event, so the events' texts are
/// also searched as one.
fn mask_body(scrub: &ScrubStream, body: &mut [u8]) {
    // One line of JSON is no stream.
    if body.trim_ascii().contains(&b'\n') || !body.starts_with(b"{") {
        let pieces = Vec::from_iter(groups(&DELTAS, body));
        let mut joined =
            Vec::from_iter(pieces.iter().flat_map(|piece| &body[piece.clone()]).copied());
        mask(scrub, &mut joined);
        let mut rest = &joined[..];
        for piece in pieces {
            let part;
            (part, rest) = rest.split_at(piece.len());
            body[piece].copy_from_slice(part);
        }
    }
    mask(scrub, body);
}

fn mask(scrub: &ScrubStream, text: &mut [u8]) {
    // The patterns search a copy, as one mask would hide what the next needs to match.
    let lower = text.to_ascii_lowercase();
    if let Some(masked) = scrub.masked(text) {
        text.copy_from_slice(&masked);
    }
    for pattern in CREDENTIALS.iter().filter(|pattern| pattern.is_match(&lower)) {
        groups(pattern, &lower).for_each(|part| text[part].fill(MASK));
    }
}

fn groups<'a>(pattern: &'a Regex, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
    pattern.captures_iter(text).filter_map(|found| Some(found.get(1)?.range()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const HEX: &str = "3f9a1c7e5b2d48609f8e7d6c5b4a39281706f5e4d3c2b1a0ffeeddccbbaa9988";

    fn masked(text: &str) -> String {
        let mut bytes = text.as_bytes().to_vec();
        mask_body(&ScrubStream::default(), &mut bytes);
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn a_credential_is_masked_however_it_is_quoted() {
        let texts = [
            "HTTPS_PROXY=http://x:pst_<>_run-1@proxy:15001",
            "psa_<>_name",
            "https://b.s3.test/k?X-Amz-Expires=9&X-Amz-Signature=<>",
            r"https://b.test/k?sv=1\u0026sig\u003d<>\u0026se=2",
            "<a href='https://b.test/k?a=1&amp;Signature=<>'>",
            "https://a.test/?next=https%3A%2F%2Fb.test%2Fk%3FX-Goog-Signature%3D<>",
            "refresh_token=<>&grant_type=refresh_token",
            r#"{"access_token": "<>"}"#,
        ];
        for text in texts.map(|text| text.replace("<>", HEX)) {
            let once = json!({ "text": text }).to_string();
            for text in [json!({ "arguments": once }).to_string(), once, text] {
                let masked = masked(&text);
                assert!(!masked.contains(&HEX[..8]) && !masked.contains(&HEX[56..]), "{masked}");
                let is_json = |text: &str| serde_json::from_str::<Value>(text).is_ok();
                assert_eq!(is_json(&masked), is_json(&text), "{masked}");
            }
        }
    }

    #[test]
    fn a_token_that_a_model_streams_in_pieces_is_masked() {
        let said = format!("it is pst_{HEX}_run-1, I think");
        for (size, prefix) in (1..20).zip(["data: ", ""].into_iter().cycle()) {
            let event =
                |piece: &[u8]| json!({ "delta": { "text": str::from_utf8(piece).unwrap() } });
            let events =
                said.as_bytes().chunks(size).map(|it| format!("{prefix}{}\n\n", event(it)));
            let stream = masked(&events.collect::<String>());
            let texts = stream.split_terminator("\n\n").map(|event| {
                let event: Value = serde_json::from_str(&event[prefix.len()..]).unwrap();
                event["delta"]["text"].as_str().unwrap().to_owned()
            });
            assert_eq!(texts.collect::<String>(), said.replace(HEX, &"*".repeat(64)));
        }
    }

    #[test]
    fn ordinary_text_is_kept() {
        let text = r#"{"text":"let token = next(); sig = sign(x); \"access_token\": \"TODO\"","max_tokens":9}"#;
        assert_eq!(masked(text), text);
    }
}
