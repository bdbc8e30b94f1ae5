//! Encrypting the secrets that the store keeps.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use zeroize::Zeroizing;

use crate::domain::{Invalid, Sealed, Secret, random_bytes};

/// The keys of `[fleet] secret_key`. The first encrypts, and any of them decrypts.
pub struct SealingKeys {
    current: SealingKey,
    others: Vec<SealingKey>,
}

struct SealingKey {
    /// Stands before each value that the key has encrypted.
    prefix: String,
    cipher: Cipher,
}

/// AES-256-GCM with a random nonce, which follows the tag.
pub(super) struct Cipher(LessSafeKey);

impl Cipher {
    pub fn new(key: &[u8]) -> Self {
        Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("SHA-256 gives 32 bytes")))
    }

    pub fn encrypt(&self, secret: &Secret, owner: &str) -> Vec<u8> {
        let nonce = random_bytes::<NONCE_LEN>();
        let mut text = Vec::with_capacity(secret.expose().len() + AES_256_GCM.tag_len());
        text.extend_from_slice(secret.expose().as_bytes());
        (self.0)
            .seal_in_place_append_tag(Nonce::from(&nonce), Aad::from(owner), &mut text)
            .expect("a secret is far below the cipher's limit");
        text.extend(nonce);
        text
    }

    pub fn decrypt(&self, bytes: Vec<u8>, owner: &str) -> Option<Secret> {
        let mut bytes = Zeroizing::new(bytes);
        let (text, nonce) = bytes.split_last_chunk_mut::<NONCE_LEN>()?;
        let plain = self.0.open_in_place(Nonce::from(&*nonce), Aad::from(owner), text);
        str::from_utf8(plain.ok()?).ok().map(Secret::new)
    }
}

impl SealingKey {
    fn new(key: &Secret) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes());
        let derive = |purpose: &str| hmac::sign(&key, purpose.as_bytes());
        Self {
            prefix: format!("{}.", hex::encode(&derive("stored secrets: key id").as_ref()[..6])),
            cipher: Cipher::new(derive("stored secrets: key").as_ref()),
        }
    }
}

impl SealingKeys {
    pub fn new(current: &Secret, others: &[Secret]) -> Self {
        let others = others.iter().map(SealingKey::new).collect();
        Self { current: SealingKey::new(current), others }
    }

    /// The value opens only for the same `owner`, so it is of no use in another row.
    pub fn seal(&self, secret: &Secret, owner: &str) -> Sealed {
        let SealingKey { prefix, cipher } = &self.current;
        Sealed(format!("{prefix}{}", STANDARD_NO_PAD.encode(cipher.encrypt(secret, owner))).into())
    }

    pub fn open(&self, sealed: &Sealed, owner: &str) -> Result<Secret, Invalid> {
        let mut keys = std::iter::once(&self.current).chain(&self.others);
        let found = keys.find_map(|key| Some((key, sealed.0.strip_prefix(&key.prefix)?)));
        let (key, text) = found.ok_or_else(|| {
            Invalid::new("it is encrypted with a key that is not in this node's `secret_key`")
        })?;
        let decrypt = || key.cipher.decrypt(STANDARD_NO_PAD.decode(text).ok()?, owner);
        decrypt().ok_or_else(|| Invalid::new("its stored value is damaged, or is another's"))
    }

    /// The same value under the first key, if it is under another.
    pub fn reseal(&self, sealed: &Sealed, owner: &str) -> Result<Option<Sealed>, Invalid> {
        if sealed.0.starts_with(&self.current.prefix) {
            return Ok(None);
        }
        Ok(Some(self.seal(&self.open(sealed, owner)?, owner)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(current: &str, others: &[&str]) -> SealingKeys {
        let others: Vec<_> = others.iter().copied().map(Secret::new).collect();
        SealingKeys::new(&Secret::new(current), &others)
    }

    #[test]
    fn a_value_opens_only_whole_for_its_owner_and_with_its_key() {
        let (old, secret) = (keys("old", &[]), Secret::new("hunter2"));
        let sealed = old.seal(&secret, "a");
        assert_ne!(sealed, old.seal(&secret, "a"));
        assert_eq!(old.open(&sealed, "a").unwrap().expose(), "hunter2");
        assert!(old.open(&sealed, "b").is_err());
        assert!(keys("new", &[]).open(&sealed, "a").unwrap_err().0.contains("`secret_key`"));
        for at in 0..sealed.0.len() {
            let (before, after) = (&sealed.0[..at], &sealed.0[at + 1..]);
            let other = if &sealed.0[at..=at] == "A" { 'Q' } else { 'A' };
            for damaged in [before.to_owned(), format!("{before}{other}{after}")] {
                assert!(old.open(&Sealed(damaged.into()), "a").is_err());
            }
        }
    }

    #[test]
    fn resealing_moves_a_value_to_the_first_key() {
        let sealed = keys("old", &[]).seal(&Secret::new("hunter2"), "a");
        let both = keys("new", &["old"]);
        let moved = both.reseal(&sealed, "a").unwrap().unwrap();
        assert_eq!(both.reseal(&moved, "a"), Ok(None));
        assert_eq!(keys("new", &[]).open(&moved, "a").unwrap().expose(), "hunter2");
    }
}
