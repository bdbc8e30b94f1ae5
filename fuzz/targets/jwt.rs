//! A platform's JWT. The input is its header, its claims, a key set and its signature, split at `|`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use postern::config::Config;
use postern::credential::identity_token::{IdentityToken, MAX_KEYS, PublicKey};
use postern::domain::{JwtIssuer, Time};
use serde_json::Value;

static ISSUER: LazyLock<JwtIssuer> = LazyLock::new(|| {
    let text = r#"[[issuer]]
        platform = "vercel"
        url = "https://i.test"
        audience = "https://p.test/v"
        claims = { team_id = "t", project_id = "p" }"#;
    Config::from_toml(text, Path::new("postern.toml")).unwrap().issuers.remove(0)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = IdentityToken::parse(bytes);
    let parts = Vec::from_iter(bytes.splitn(4, |byte| *byte == b'|'));
    let [header, claims, keys, signature] = parts[..] else { return };
    let keys = PublicKey::all_in(keys).unwrap_or_default();
    assert!(keys.len() <= MAX_KEYS);
    let text =
        [header, claims, signature].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let Ok(token) = IdentityToken::parse(text.as_bytes()) else { return };
    assert!(!keys.iter().any(|key| token.is_signed_by(key)));
    if let Ok(id) = token.claimed_session(&ISSUER, Time::from_millis(1_000_000)) {
        let claims: Value = serde_json::from_slice(claims).unwrap();
        assert!(claims["iss"] == "https://i.test" && claims["exp"].as_f64().unwrap() > 940.0);
        assert!(claims["team_id"] == "t" && claims["project_id"] == "p");
        assert_eq!(id.as_str().strip_prefix("vercel-"), claims["sandbox_name"].as_str());
    }
});
