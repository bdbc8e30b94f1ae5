//! Which passwords are masked in a connection's results.

use std::sync::Arc;

use crate::credential::{ScrubStream, Scrubber};
use crate::domain::Secret;
use crate::exchange::admission::Admission;
use crate::session::{ServiceCredential, Session, SessionSnapshot};
use crate::vault::Vault;

/// A shorter password is likely a word that the data has too. Masking that would damage the data,
/// and tell the sandbox which word it is.
const MIN_MASKED: usize = 12;

/// `all` is the credential's own scrubber, for `passwords`.
pub fn without_short(all: &Arc<Scrubber>, mut passwords: Vec<Secret>) -> Arc<Scrubber> {
    if passwords.extract_if(.., |it| it.expose().len() < MIN_MASKED).count() == 0 {
        return all.clone();
    }
    let scrubber = Scrubber::new(&passwords);
    // Or each new connection would get its own allowance of timed guesses.
    scrubber.stop_sampling();
    Arc::new(scrubber)
}

/// A connection outlasts a rotation, and `pg_stat_activity` can show it the new password.
pub struct Rotations {
    session: Arc<Session>,
    vault: Arc<Vault>,
    /// The latest that has been seen, and the service's credential in it.
    snapshot: Arc<SessionSnapshot>,
    credential: Arc<ServiceCredential>,
    seen: Arc<Scrubber>,
    /// Stays in use, as a secret from another source knows nothing of the old one.
    at_login: Arc<Scrubber>,
}

impl Rotations {
    /// `seen` is the credential's scrubber at the login, and `at_login` is what was made of it.
    pub fn new(
        Admission { proxy, snapshot, counter, .. }: &Admission,
        credential: Arc<ServiceCredential>,
        seen: Arc<Scrubber>,
        at_login: Arc<Scrubber>,
    ) -> Self {
        let (session, vault) = (counter.session.clone(), proxy.vault.clone());
        Self { session, vault, snapshot: snapshot.clone(), credential, seen, at_login }
    }

    pub fn apply_to(&mut self, scrub: &mut ScrubStream) {
        if let Some(latest) = self.session.snapshot()
            && !Arc::ptr_eq(&latest, &self.snapshot)
            && let Some(service) = latest.permissions.policy.service(&self.credential.service.name)
        {
            (self.credential, self.snapshot) = (latest.credential(service), latest.clone());
        }
        let slot = self.snapshot.slot(&self.vault, &self.credential);
        if let Some(latest) = slot.last_scrubber().filter(|it| !Arc::ptr_eq(it, &self.seen)) {
            scrub.replace(self.at_login.clone());
            scrub.add(without_short(&latest, slot.known_values()));
            self.seen = latest;
        }
    }
}
