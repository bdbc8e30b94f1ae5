//! One session for each sandbox's link, however many addresses in `sources` it sends from.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::Sessions;
use crate::sandbox::firewall::SandboxLinks;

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

    /// So that a restart gives no link a second session.
    pub(super) fn recall_links(&self) {
        let Some(links) = SandboxLinks::read() else { return };
        let records = self.all().into_iter().map(|session| session.record());
        for record in records.filter(|it| it.implicit && it.network == self.network) {
            if let [source] = record.sources[..]
                && let Some(index) = links.index_of(source)
            {
                let key = (index, record.profile.as_str().into());
                self.first_addresses.lock().by_link.insert(key, source);
            }
        }
    }
}
