//! Which passwords are masked in a connection's results.

use std::sync::Arc;

use crate::credential::{ScrubStream, Scrubber};
use crate::domain::Secret;
use crate::vault::CredentialHandle;

/// A shorter password is likely a word that the data has too. Masking that would damage the data,
/// and tell the sandbox which word it is.
const MIN_MASKED: usize = 12;

pub fn scrubber(mut passwords: Vec<Secret>) -> Arc<Scrubber> {
    passwords.retain(|password| password.expose().len() >= MIN_MASKED);
    Arc::new(Scrubber::new(&passwords))
}

/// A connection outlasts a rotation, and `pg_stat_activity` can show it the new password.
pub struct Rotations<'a> {
    credential: &'a CredentialHandle,
    seen: Arc<Scrubber>,
}

impl<'a> Rotations<'a> {
    /// `seen` is the scrubber that the credential had at the login.
    pub fn since(seen: Arc<Scrubber>, credential: &'a CredentialHandle) -> Self {
        Self { credential, seen }
    }

    pub fn apply_to(&mut self, scrub: &mut ScrubStream) {
        let latest = self.credential.last_scrubber();
        if let Some(latest) = latest.filter(|it| !Arc::ptr_eq(it, &self.seen)) {
            self.seen = latest;
            scrub.replace(scrubber(self.credential.known_values()));
        }
    }
}
