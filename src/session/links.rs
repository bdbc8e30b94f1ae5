//! One session for each sandbox's link, however many addresses in `sources` it sends from.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::Sessions;
use crate::sandbox::firewall::SandboxLinks;
use crate::store::{StoreError, Stored};

/// The first address that was seen on each link, by the link's index and the address's profile.
#[derive(Default)]
pub(super) struct FirstAddresses {
    by_link: HashMap<(u32, Arc<str>), IpAddr>,
    /// How many there were after links that have gone were last forgotten.
    kept: usize,
}

impl Sessions {
    /// The address whose session serves `source`, which has none of its own.
    pub(super) fn first_on_link(&self, source: IpAddr) -> IpAddr {
        let policy = self.policy();
        let key = policy.profile_for_source(source).and_then(|profile| {
            Some((SandboxLinks::read()?.index_of(source)?, profile.name.clone()))
        });
        let Some(key) = key.filter(|_| !self.index.read().barred.contains(&source)) else {
            return source;
        };
        let firsts = &mut *self.first_addresses.lock();
        if firsts.by_link.len() > 2 * firsts.kept + 1024 {
            firsts.by_link.retain(|(index, _), _| SandboxLinks::exists(*index));
            firsts.kept = firsts.by_link.len();
        }
        let first = firsts.by_link.entry(key.clone()).or_insert(source);
        // A session from the API is honoured from its own addresses alone.
        let is_taken = self.at(*first).is_some_and(|caller| !caller.session.record().implicit);
        if is_taken || policy.profile_for_source(*first).is_none_or(|now| now.name != key.1) {
            *first = source;
        }
        *first
    }

    /// So that a restart gives no link a second session, even if its first is over.
    pub(super) async fn recall_links(&self) -> Result<(), StoreError> {
        let has_sources = self.policy().profiles().any(|profile| !profile.sources.is_empty());
        let Some(links) = SandboxLinks::read().filter(|_| has_sources) else { return Ok(()) };
        // The oldest come first, so the latest on each link stays.
        for Stored { record, .. } in self.store.last_at_each_source(self.network.clone()).await? {
            if let ([source], true) = (&record.sources[..], record.implicit)
                && let Some(index) = links.index_of(*source)
            {
                let key = (index, record.profile.as_str().into());
                self.first_addresses.lock().by_link.insert(key, *source);
            }
        }
        Ok(())
    }
}
