//! The secrets that a session is given: checking them, encrypting them, and changing their key.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Sessions;
use crate::credential::SealingKeys;
use crate::domain::{Auth, Invalid, Secret, Segment, SessionRecord};
use crate::policy::Policy;
use crate::store::StoreError;

pub const MAX_SECRETS: usize = 32;
/// In bytes. Every node holds each session's secrets, so their sum is bounded too.
pub const MAX_SECRET: usize = 16 << 10;
const MAX_TOTAL: usize = 64 << 10;
/// Enough to fill the store's batches.
const RESEALED_AT_ONCE: usize = 256;

/// New values by name. `None` removes one.
#[derive(Debug, Clone, Default)]
pub struct SecretChanges(pub BTreeMap<Segment, Option<Secret>>);

impl SecretChanges {
    fn values(&self) -> impl Iterator<Item = (&Segment, &Secret)> {
        self.0.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }

    /// Refuses a value that no request could use.
    pub(super) fn check(&self, policy: &Policy) -> Result<(), Invalid> {
        for (name, value) in self.values() {
            let auths = policy.services().iter().flat_map(|service| &service.auth);
            let is_user = |auth: &&Auth| auth.secrets().any(|it| it.session_name() == Some(name));
            let users: Vec<_> = auths.filter(is_user).collect();
            let is_key = users.iter().any(|auth| matches!(auth, Auth::Key(_)));
            let problem = match value.expose() {
                _ if users.is_empty() => format!("no service in the config reads session:{name}"),
                "" => "it is empty".into(),
                text if text.len() > MAX_SECRET => format!("it is over {MAX_SECRET} bytes"),
                text if is_key && text.contains(char::is_control) => "a key is one line".into(),
                _ => continue,
            };
            return Err(Invalid(format!("the secret `{name}` cannot be used: {problem}")));
        }
        Ok(())
    }

    pub(super) fn apply(&self, record: &mut SessionRecord, keys: &SealingKeys) {
        for (name, value) in &self.0 {
            match value.as_ref().map(|value| keys.seal(value, &record.secret_owner(name))) {
                Some(sealed) => record.secrets.insert(name.clone(), sealed),
                None => record.secrets.remove(name),
            };
        }
    }
}

pub(super) fn check_size(record: &SessionRecord) -> Result<(), Invalid> {
    // They are in base64, each with some 50 characters of its own.
    let stored: usize = record.secrets.values().map(|sealed| sealed.0.len()).sum();
    if record.secrets.len() > MAX_SECRETS || stored > MAX_TOTAL * 4 / 3 + MAX_SECRETS * 56 {
        return Err(Invalid(format!(
            "a session has at most {MAX_SECRETS} secrets, of {MAX_TOTAL} bytes in all"
        )));
    }
    Ok(())
}

impl Sessions {
    /// A repeat of the call that made the session must then give the same values.
    pub(super) fn give_secrets(&self, record: &mut SessionRecord, secrets: &SecretChanges) {
        secrets.apply(record, &self.sealing);
        if !record.secrets.is_empty() {
            let given = secrets.values().flat_map(|(name, it)| [name.as_str(), it.expose()]);
            let parts: Vec<_> = given.chain([&*record.request_digest]).map(str::as_bytes).collect();
            record.request_digest = self.key.fingerprint(&parts);
        }
    }

    /// Moves every session's secrets to the first key. Gives the number of values that were
    /// moved, and of those that no key opens.
    pub async fn reseal(&self) -> Result<(usize, usize), StoreError> {
        let (mut outdated, mut count, mut unreadable) = (Vec::new(), 0, 0);
        let records = self.all().into_iter().map(|session| session.record());
        for record in records.filter(|record| !record.secrets.is_empty()) {
            let (moved, left) = reseal(&mut SessionRecord::clone(&record), &self.sealing);
            (count, unreadable) = (count + moved, unreadable + left);
            outdated.extend((moved > 0).then(|| record.id.clone()));
        }
        let write = |id| {
            let keys = Arc::clone(&self.sealing);
            self.store.rewrite_session(id, move |record| _ = reseal(record, &keys))
        };
        let writes = stream::iter(outdated).map(write).buffer_unordered(RESEALED_AT_ONCE);
        writes.try_collect::<()>().await?;
        if count > 0 {
            self.refresh().await?;
        }
        Ok((count, unreadable))
    }
}

fn reseal(record: &mut SessionRecord, keys: &SealingKeys) -> (usize, usize) {
    let (mut moved, mut unreadable) = (0, 0);
    for (name, sealed) in record.secrets.clone() {
        match keys.reseal(&sealed, &record.secret_owner(&name)) {
            Ok(Some(sealed)) => moved += usize::from(record.secrets.insert(name, sealed).is_some()),
            Ok(None) => {}
            Err(_) => unreadable += 1,
        }
    }
    (moved, unreadable)
}
