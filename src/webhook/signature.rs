//! The symmetric signatures of Standard Webhooks 1.0.0.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use zeroize::Zeroizing;

use crate::domain::{Invalid, Secret};

/// The least that the specification allows, in bytes.
const MIN_KEY: usize = 24;

pub struct SigningKey(hmac::Key);

impl SigningKey {
    /// As in the reference libraries, the prefix may be left out.
    pub fn parse(secret: &Secret) -> Result<Self, Invalid> {
        let text = secret.expose().strip_prefix("whsec_").unwrap_or(secret.expose());
        match BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).map(Zeroizing::new) {
            Ok(key) if key.len() >= MIN_KEY => Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &key))),
            _ => Err(Invalid(format!(
                "it is not `whsec_` and at least {MIN_KEY} bytes in base64; \
                 `echo whsec_$(openssl rand -base64 32)` makes a good one"
            ))),
        }
    }
}

/// The value of `webhook-signature`.
pub fn sign(keys: &[SigningKey], id: &str, timestamp: i64, body: &str) -> String {
    let content = format!("{id}.{timestamp}.{body}");
    let tags = keys.iter().map(|key| hmac::sign(&key.0, content.as_bytes()));
    Vec::from_iter(tags.map(|tag| format!("v1,{}", BASE64_STANDARD.encode(tag)))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The vector that the specification's reference libraries are tested with.
    #[test]
    fn the_reference_vector_is_reproduced_and_a_weak_key_is_refused() {
        let key = |text: &str| SigningKey::parse(&Secret::new(text));
        let bare = "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
        let keys = [key(&format!("whsec_{bare}")).unwrap(), key(bare).unwrap()];
        let signed =
            sign(&keys, "msg_p5jXN8AQM9LWM0D4loKWxJek", 1_614_265_330, r#"{"test": 2432232314}"#);
        assert_eq!(signed, ["v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="; 2].join(" "));
        for weak in ["whsec_", &bare[4..], "a long phrase, which is not in base64 at all"] {
            assert!(key(weak).is_err(), "{weak}");
        }
    }
}
