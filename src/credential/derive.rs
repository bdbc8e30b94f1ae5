//! Tokens and placeholders, derived from a session's seed so that none is ever stored.

use aws_lc_rs::{constant_time, hmac};

use super::IssuedKey;
use crate::domain::{KeyShape, Secret, Segment, SessionId, SessionRecord, random_bytes};

pub const TOKEN_PREFIX: &str = "pst_";
const ADMIN_PREFIX: &str = "psa_";
/// The length in hex digits of each half of a token: its proof and its seal.
const HALF: usize = 32;
const SESSION_SEAL: &[u8] = b"seal";
const ADMIN_SEAL: &[u8] = b"admin seal";
const ALPHABET: &[u8; 62] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";

/// The key that every node of a fleet shares.
pub struct TokenKey(hmac::Key);

impl TokenKey {
    pub fn new(key: &Secret) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes()))
    }

    /// `pst_PROOFSEAL_ID`. The proof needs the session's seed. The seal needs only this key, so a
    /// node can drop a made-up token without asking the store.
    pub fn token(&self, session: &SessionRecord, generation: u32) -> Secret {
        let proof = self.for_session(session, "token", &generation.to_be_bytes());
        let proof = hex::encode(&proof[..HALF / 2]);
        let seal = self.seal(SESSION_SEAL, &proof, session.id.as_str());
        Secret::new(format!("{TOKEN_PREFIX}{proof}{seal}_{}", session.id))
    }

    /// The session that a text claims to be the token of. Nothing is verified.
    pub fn claimed_id(token: &str) -> Option<&str> {
        token.strip_prefix(TOKEN_PREFIX)?.get(2 * HALF..)?.strip_prefix('_')
    }

    /// The id in a token that this key made, for some session at some time.
    pub fn sealed_id(&self, token: &str) -> Option<SessionId> {
        self.unseal(SESSION_SEAL, token.strip_prefix(TOKEN_PREFIX)?)
    }

    /// `psa_PROOFSEAL_NAME`, for the admin API. Its proof is random, so it is made only once.
    pub fn admin_token(&self, name: &Segment) -> Secret {
        let proof = hex::encode(random_bytes::<{ HALF / 2 }>());
        let seal = self.seal(ADMIN_SEAL, &proof, name.as_str());
        Secret::new(format!("{ADMIN_PREFIX}{proof}{seal}_{name}"))
    }

    /// The name in an admin token that this key made.
    pub fn sealed_admin_name(&self, token: &str) -> Option<Segment> {
        self.unseal(ADMIN_SEAL, token.strip_prefix(ADMIN_PREFIX)?)
    }

    fn unseal(&self, purpose: &[u8], text: &str) -> Option<Segment> {
        let (proof, rest) = text.split_at_checked(HALF)?;
        let (seal, rest) = rest.split_at_checked(HALF)?;
        let id = rest.strip_prefix('_')?;
        let expected = self.seal(purpose, proof, id);
        constant_time::verify_slices_are_equal(expected.as_bytes(), seal.as_bytes()).ok()?;
        id.parse().ok()
    }

    pub fn placeholder(&self, session: &SessionRecord, service: &str, shape: &KeyShape) -> String {
        match session.watcher {
            Some(_) => Self::common_placeholder(service, shape),
            None => self.fill(&self.for_session(session, "placeholder", service.as_bytes()), shape),
        }
    }

    /// That of every watched session, whose sandbox gets its variables before the session exists.
    /// Anyone can work it out: the address selects the session, and this only marks a place.
    pub fn common_placeholder(service: &str, shape: &KeyShape) -> String {
        Self::new(&Secret::new("common placeholder")).fill(service.as_bytes(), shape)
    }

    fn fill(&self, stem: &[u8], shape: &KeyShape) -> String {
        let bytes = (0u32..).flat_map(|block| self.mac(&[stem, &block.to_be_bytes()]));
        shape.fill(bytes.map(|byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])))
    }

    /// Encrypts the tokens that one service issues to one session.
    pub fn issued_key(&self, session: &SessionRecord, service: &str) -> IssuedKey {
        IssuedKey::new(&self.for_session(session, "issued", service.as_bytes()))
    }

    /// Ties the presigned URLs of one service to one session.
    pub fn binding(&self, session: &SessionRecord, service: &str) -> [u8; 32] {
        self.for_session(session, "presign", service.as_bytes())
    }

    /// Ties the cancel key of one PostgreSQL backend to one session.
    pub fn cancel_mask(&self, session: &SessionRecord, backend: &[u8]) -> [u8; 32] {
        self.for_session(session, "cancel", backend)
    }

    /// Tells whether two calls gave the same secrets, and lets nobody test a guess without this key.
    pub fn fingerprint(&self, parts: &[&[u8]]) -> String {
        hex::encode(self.mac(&[&[b"fingerprint".as_slice()], parts].concat()))
    }

    fn seal(&self, purpose: &[u8], proof: &str, id: &str) -> String {
        hex::encode(&self.mac(&[purpose, proof.as_bytes(), id.as_bytes()])[..HALF / 2])
    }

    fn for_session(&self, session: &SessionRecord, purpose: &str, detail: &[u8]) -> [u8; 32] {
        self.mac(&[purpose.as_bytes(), session.id.as_str().as_bytes(), &session.seed.0, detail])
    }

    fn mac(&self, parts: &[&[u8]]) -> [u8; 32] {
        let mut context = hmac::Context::with_key(&self.0);
        for part in parts {
            context.update(&(part.len() as u64).to_be_bytes());
            context.update(part);
        }
        let mut tag = [0; 32];
        tag.copy_from_slice(context.sign().as_ref());
        tag
    }
}
