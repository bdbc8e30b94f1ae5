//! The server's side of SCRAM-SHA-256 (RFC 5802 and RFC 7677), by which a sandbox shows that it
//! has its placeholder.

use std::num::NonZeroU32;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::{hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};

use crate::domain::{Invalid, random_bytes};

/// The fewest that every client accepts.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).expect("it is not zero");

/// The keys of the passwords that are accepted. Making them takes about a millisecond each.
pub struct Verifier {
    salt: [u8; 16],
    /// For each password, the stored key and the server's key.
    keys: Vec<(Vec<u8>, hmac::Tag)>,
}

/// An exchange that waits for the client's proof.
pub struct Challenge<'a> {
    verifier: &'a Verifier,
    /// The server's first message.
    pub message: String,
    client_first: String,
    /// What the client's last message must start with: the channel binding and the nonce.
    expected: String,
}

/// The list for an AuthenticationSASL message.
pub fn mechanisms(binding: Option<&[u8]>) -> String {
    let plus = binding.map(|_| format!("{SCRAM_SHA_256_PLUS}\0")).unwrap_or_default();
    format!("{plus}{SCRAM_SHA_256}\0\0")
}

impl Verifier {
    /// The passwords are ASCII, which SASLprep leaves as it is.
    pub fn new<'a>(passwords: impl IntoIterator<Item = &'a String>) -> Self {
        let salt = random_bytes();
        let keys = passwords.into_iter().map(|password| {
            let (algorithm, mut salted) = (pbkdf2::PBKDF2_HMAC_SHA256, [0; 32]);
            pbkdf2::derive(algorithm, ITERATIONS, &salt, password.as_bytes(), &mut salted);
            let stored = digest(&SHA256, mac(&salted, "Client Key").as_ref());
            (stored.as_ref().to_vec(), mac(&salted, "Server Key"))
        });
        Self { keys: keys.collect(), salt }
    }

    /// Answers a client's first message. `binding` is that of its connection, if it has one.
    pub fn challenge(
        &self,
        mechanism: &[u8],
        first: &[u8],
        binding: Option<&[u8]>,
    ) -> Result<Challenge<'_>, Invalid> {
        let text = str::from_utf8(first).map_err(|_| malformed())?;
        let (flag, client_first) = text.split_once(",,").ok_or_else(malformed)?;
        let bound = match (str::from_utf8(mechanism), flag, binding) {
            (Ok(SCRAM_SHA_256_PLUS), "p=tls-server-end-point", Some(binding)) => binding,
            (Ok(SCRAM_SHA_256), "n", _) | (Ok(SCRAM_SHA_256), "y", None) => &[],
            _ => return Err(Invalid::new("the SCRAM mechanism is not one that was offered")),
        };
        let nonce = client_first.split(',').nth(1).and_then(|it| it.strip_prefix("r="));
        let nonce = nonce.filter(|_| client_first.starts_with("n=")).ok_or_else(malformed)?;
        let nonce = format!("{nonce}{}", STANDARD.encode(random_bytes::<18>()));
        let bound = STANDARD.encode([flag.as_bytes(), b",,", bound].concat());
        Ok(Challenge {
            verifier: self,
            message: format!("r={nonce},s={},i={ITERATIONS}", STANDARD.encode(self.salt)),
            client_first: client_first.into(),
            expected: format!("c={bound},r={nonce}"),
        })
    }
}

impl Challenge<'_> {
    /// Gives the server's last message, or `None` if the password is wrong.
    pub fn verify(&self, last: &[u8]) -> Result<Option<String>, Invalid> {
        let parts = str::from_utf8(last).ok().and_then(|text| text.rsplit_once(",p="));
        let (unproven, proof) = parts.ok_or_else(malformed)?;
        let proof = STANDARD.decode(proof).ok().and_then(|it| <[u8; 32]>::try_from(it).ok());
        let proof = proof.ok_or_else(malformed)?;
        if !unproven.split(',').take(2).eq(self.expected.split(',')) {
            return Err(Invalid::new("the SCRAM channel binding or nonce does not match"));
        }
        let signed = format!("{},{},{unproven}", self.client_first, self.message);
        let proven = self.verifier.keys.iter().find(|(stored, _)| {
            let signature = mac(stored, &signed);
            let key = Vec::from_iter(proof.iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
            verify_slices_are_equal(digest(&SHA256, &key).as_ref(), stored).is_ok()
        });
        Ok(proven.map(|(_, key)| format!("v={}", STANDARD.encode(mac(key.as_ref(), &signed)))))
    }
}

fn mac(key: &[u8], text: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
}

fn malformed() -> Invalid {
    Invalid::new("the SCRAM message is malformed")
}

#[cfg(test)]
mod tests {
    use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

    use super::*;

    /// Whether the password was right, between a client that has `own` and a server that has `binding`.
    fn log_in(
        password: &str,
        mechanism: &str,
        own: ChannelBinding,
        binding: Option<&[u8]>,
    ) -> Result<bool, Invalid> {
        let verifier = Verifier::new(&["one".into(), "two".into()]);
        let mut client = ScramSha256::new(password.as_bytes(), own);
        let challenge = verifier.challenge(mechanism.as_bytes(), client.message(), binding)?;
        client.update(challenge.message.as_bytes()).unwrap();
        let last = challenge.verify(client.message())?;
        Ok(last.inspect(|last| client.finish(last.as_bytes()).unwrap()).is_some())
    }

    #[test]
    fn only_a_right_password_on_the_same_channel_passes() {
        let (plain, plus) = (SCRAM_SHA_256, SCRAM_SHA_256_PLUS);
        let bound = || ChannelBinding::tls_server_end_point(b"a".into());
        assert_eq!(log_in("one", plain, ChannelBinding::unrequested(), None), Ok(true));
        assert_eq!(log_in("two", plain, ChannelBinding::unsupported(), Some(b"a")), Ok(true));
        assert_eq!(log_in("one", plus, bound(), Some(b"a")), Ok(true));
        assert_eq!(log_in("three", plus, bound(), Some(b"a")), Ok(false));
        assert!(log_in("one", plus, bound(), Some(b"b")).is_err());
        assert!(log_in("one", plus, bound(), None).is_err());
        assert!(log_in("one", plain, ChannelBinding::unrequested(), Some(b"a")).is_err());
    }
}
