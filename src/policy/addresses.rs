//! A denial of addresses also holds for the names that resolve to them.

use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;

use super::{HostPattern, Profile, Rule};
use crate::domain::Host;

/// What may not be dialled for a profile's sessions. Two are equal if they are the same profile's, or
/// deny nothing, and only then can their sessions use one another's connections.
#[derive(Debug, Clone, Default)]
pub struct DeniedAddresses(Option<Arc<Profile>>);

impl DeniedAddresses {
    pub const NONE: &Self = &Self(None);

    pub(super) fn of(profile: &Arc<Profile>) -> Self {
        Self(profile.deny.iter().any(|set| set.has_whole_ranges()).then(|| profile.clone()))
    }

    pub fn contains(&self, address: SocketAddr) -> bool {
        let host = Host::Ip(address.ip().to_canonical());
        let mut rules = self.0.iter().flat_map(|it| &it.deny).flat_map(|set| set.at(&host));
        rules.any(|rule| is_whole_range(rule) && rule.site.ports.contains(address.port()))
    }
}

/// A connection carries many requests, so it cannot be refused for one method or path.
pub(super) fn is_whole_range(rule: &Rule) -> bool {
    matches!(rule.site.host, HostPattern::Range(_)) && rule.methods.is_any() && rule.path.is_none()
}

impl PartialEq for DeniedAddresses {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Eq for DeniedAddresses {}

impl Hash for DeniedAddresses {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ref().map(Arc::as_ptr).hash(state);
    }
}
