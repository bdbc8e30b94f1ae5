//! From the labels of a container or a pod to the settings of its session.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Invalid, Segment, Time, Usd, excerpt};

pub const PROFILE_LABEL: &str = "postern.profile";
pub const BUDGET_LABEL: &str = "postern.budget";
pub const POOL_LABEL: &str = "postern.pool";

/// How far a node's watch had come. Nodes see the same changes, each at its own pace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportVersion {
    pub number: u64,
    pub at: Time,
}

impl ReportVersion {
    /// Not for ever, since the numbers of a restored or rebuilt cluster start lower.
    const PRECEDENCE: Duration = Duration::from_secs(60);

    pub fn overrules(self, other: Self) -> bool {
        self.number > other.number && other.at < self.at + Self::PRECEDENCE
    }
}

/// What the sandboxes of one network or namespace may name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LabelRules {
    pub profiles: Vec<String>,
    /// The first is the default, so that no sandbox escapes a pool by naming none.
    pub pools: Vec<Segment>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LabelSettings {
    pub profile: String,
    pub budget: Option<Usd>,
    pub pool: Option<Segment>,
}

impl LabelRules {
    /// `None` for a sandbox that names no profile, and so gets no session.
    pub fn settings(
        &self,
        labels: &BTreeMap<String, String>,
    ) -> Result<Option<LabelSettings>, Invalid> {
        let Some(profile) = labels.get(PROFILE_LABEL) else { return Ok(None) };
        let profile = listed(PROFILE_LABEL, profile, "profiles", &self.profiles)?;
        let pool = labels.get(POOL_LABEL).map(|it| listed(POOL_LABEL, it, "pools", &self.pools));
        let budget = labels.get(BUDGET_LABEL).map(|it| it.parse::<Usd>()).transpose();
        Ok(Some(LabelSettings {
            profile,
            budget: budget
                .map_err(|why| Invalid(format!("{BUDGET_LABEL}: {}", excerpt(&why.0, 200))))?,
            pool: pool.transpose()?.or_else(|| self.pools.first().cloned()),
        }))
    }
}

fn listed<T: Clone + ToString>(
    label: &str,
    value: &str,
    key: &str,
    allowed: &[T],
) -> Result<T, Invalid> {
    allowed.iter().find(|it| it.to_string() == value).cloned().ok_or_else(|| {
        let allowed = Vec::from_iter(allowed.iter().map(T::to_string)).join(", ");
        Invalid(format!("{label}={} is not among its `{key}`: [{allowed}]", excerpt(value, 80)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(labels: &[(&str, &str)]) -> Result<Option<LabelSettings>, Invalid> {
        let pools = ["team", "nightly"].map(|it| it.parse().unwrap()).into();
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        LabelRules { profiles: vec!["default".into()], pools }.settings(&labels.collect())
    }

    #[test]
    fn labels_name_only_what_is_listed_and_escape_no_pool() {
        let profile = (PROFILE_LABEL, "default");
        assert_eq!(settings(&[(POOL_LABEL, "team")]), Ok(None));
        assert_eq!(settings(&[profile]).unwrap().unwrap().pool.unwrap().as_str(), "team");
        let all = settings(&[profile, (POOL_LABEL, "nightly"), (BUDGET_LABEL, "2.5")]);
        let all = all.unwrap().unwrap();
        assert_eq!((all.pool.unwrap().as_str(), all.budget), ("nightly", "2.50".parse().ok()));
        for wrong in [
            (PROFILE_LABEL, "admin"),
            (POOL_LABEL, "other"),
            (POOL_LABEL, ""),
            (BUDGET_LABEL, "-1"),
        ] {
            assert!(settings(&[profile, wrong]).unwrap_err().0.starts_with(wrong.0));
        }
    }
}
