//! Signing an upload's chunks again. The first byte says how the rest is split.

#![no_main]

use std::sync::LazyLock;

use bytes::Bytes;
use postern::credential::sigv4::{AwsKeys, ChunkSigner, sign};
use postern::domain::Secret;
use postern_fuzz::{chunks, post};

const SIGNATURE: usize = 64;

/// Where each signature starts, by a plain reading that steps over each chunk's data.
fn signatures(body: &[u8]) -> Vec<usize> {
    let (mut starts, mut at, mut has_ended) = (Vec::new(), 0, false);
    while let Some(length) = body[at..].iter().position(|byte| *byte == b'\n') {
        let line = str::from_utf8(&body[at..at + length]).unwrap().trim_end();
        if !has_ended || line.starts_with("x-amz-trailer-signature:") {
            starts.push(at + line.len() - SIGNATURE);
        }
        at += length + 1;
        if !has_ended {
            let size = usize::from_str_radix(line.split(';').next().unwrap(), 16).unwrap();
            (at, has_ended) = if size == 0 { (at, true) } else { (at + size + 2, false) };
        }
    }
    starts
}

static SIGNER: LazyLock<ChunkSigner> = LazyLock::new(|| {
    let keys = AwsKeys {
        access_key_id: "AKIA".into(),
        secret_access_key: Secret::new("secret"),
        session_token: None,
        expires: None,
    };
    let mut head = post("/files/a");
    let payload = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER";
    head.headers.insert("host", "s3.test".parse().unwrap());
    head.headers.insert("x-amz-content-sha256", payload.parse().unwrap());
    sign(&mut head, None, &keys, "r", "s3").unwrap().unwrap()
});

fn signed(input: Vec<Bytes>) -> Option<Vec<u8>> {
    let (mut signer, mut body) = (SIGNER.clone(), Vec::new());
    for chunk in input {
        body.extend_from_slice(&signer.push(&chunk, false).ok()?);
    }
    body.extend_from_slice(&signer.push(b"", true).ok()?);
    for start in signatures(&body) {
        assert!(body[start..start + SIGNATURE].iter().all(u8::is_ascii_hexdigit));
    }
    Some(body)
}

fn blanked(mut body: Vec<u8>) -> Vec<u8> {
    for start in signatures(&body) {
        body[start..start + SIGNATURE].fill(b'0');
    }
    body
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, body @ ..] = data else { return };
    let whole = signed(vec![Bytes::copy_from_slice(body)]);
    assert!(whole == signed(chunks(*seed, body)), "the cuts make no difference");
    assert!(whole.is_none_or(|it| blanked(it) == blanked(body.to_vec())), "only signatures change");
});
