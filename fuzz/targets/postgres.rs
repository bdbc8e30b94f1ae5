//! A PostgreSQL client's start-up, its SCRAM messages, and the boundaries of a server's messages.

#![no_main]

use std::sync::LazyLock;

use postern::credential::scram::Verifier;
use postern::framing::postgres::{Boundaries, MAX_OPENING, Message, Opening, Startup};

static VERIFIER: LazyLock<Verifier> = LazyLock::new(|| Verifier::new(&["placeholder".into()]));

/// Reads what Postern would send on, as the server does.
fn check_startup(Startup { login, settings, .. }: &Startup) {
    let sent = Startup::bytes(login, settings);
    let texts = Vec::from_iter(sent[8..sent.len() - 2].split(|byte| *byte == 0));
    let (settings, fixed) = texts.split_at(texts.len() - 4);
    assert_eq!(fixed, ["user", &login.user, "database", &login.database].map(str::as_bytes));
    assert_eq!(settings.len() % 2, 0);
    for name in settings.iter().step_by(2) {
        let name = str::from_utf8(name).unwrap().to_lowercase().replace('-', "_");
        let chosen =
            ["", "user", "database", "options", "replication", "role", "session_authorization"];
        assert!(!chosen.contains(&name.trim()) && !name.starts_with("_pq_."), "{name}");
    }
}

fn check_opening(bytes: &[u8]) {
    match Opening::parse(bytes) {
        Ok(Some((opening, length))) => {
            assert!(length <= MAX_OPENING);
            (0..length).for_each(|cut| assert_eq!(Opening::parse(&bytes[..cut]), Ok(None)));
            match &opening {
                Opening::Startup(startup) => check_startup(startup),
                Opening::Cancel(Some(key)) => assert_eq!(key.request(), bytes[..length]),
                _ => {}
            }
            assert_eq!(Opening::parse(&bytes[..length]), Ok(Some((opening, length))));
        }
        Ok(None) => assert!(bytes.len() < MAX_OPENING),
        Err(_) => {}
    }
}

fn check_messages(mut bytes: &[u8]) {
    let (mut boundaries, mut challenge) = (Boundaries::default(), None);
    while let Ok(Some((message, length))) = Message::parse(bytes) {
        assert_eq!(message.bytes(), bytes[..length]);
        let (start, end) = bytes[..length].split_at(length / 2);
        assert!(!boundaries.ends_message(start) && boundaries.ends_message(end));
        if let Some((mechanism, first)) = message.as_sasl_start() {
            challenge = VERIFIER.challenge(mechanism, first, Some(b"binding")).ok();
        } else if let Some(challenge) = &challenge {
            assert!(!matches!(challenge.verify(&message.body), Ok(Some(_))), "a made-up proof");
        }
        bytes = &bytes[length..];
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_opening(bytes);
    // With a length that fits, which few mutations would keep.
    check_opening(&[&(bytes.len() as u32 + 4).to_be_bytes(), bytes].concat());
    check_messages(bytes);
});
