//! `[kubernetes]`: the cluster whose labelled pods get sessions.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use http::Uri;

use super::{Invalid, LabelRules, SecretRef, Segment};

const WATCHER_PREFIX: &str = "kubernetes.";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KubernetesSettings {
    pub namespaces: BTreeMap<Namespace, LabelRules>,
    /// Empty, or a domain and a slash.
    pub label_prefix: String,
    pub outage_grace: Duration,
    /// Without one, the cluster that Postern runs in.
    pub api: Option<Uri>,
    pub ca_file: PathBuf,
    pub token: SecretRef<String>,
}

/// It holds the name of its watcher, as each namespace is watched by itself.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Namespace(Segment);

impl Namespace {
    pub fn of_watcher(watcher: &Segment) -> Option<Self> {
        watcher.as_str().starts_with(WATCHER_PREFIX).then(|| Self(watcher.clone()))
    }

    pub fn watcher(&self) -> &Segment {
        &self.0
    }

    pub fn name(&self) -> &str {
        &self.0.as_str()[WATCHER_PREFIX.len()..]
    }
}

impl FromStr for Namespace {
    type Err = Invalid;

    fn from_str(name: &str) -> Result<Self, Invalid> {
        if !is_dns_label(name) {
            return Err(Invalid::new(
                "a namespace's name has up to 63 small letters, digits and inner hyphens",
            ));
        }
        format!("{WATCHER_PREFIX}{name}").parse().map(Self)
    }
}

pub fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.trim_matches('-') == text
        && text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
