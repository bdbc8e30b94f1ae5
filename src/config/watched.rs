//! What the labels of containers and pods may name.

use super::value::{Table, Value};
use crate::domain::LabelRules;
use crate::policy::Policy;

pub fn label_rules(table: &Table<'_>, policy: &Policy) -> LabelRules {
    let profile = |value: Value<'_>| match value.text()? {
        name if policy.profile(name).is_some() => Some(name.to_owned()),
        name => value.unknown("profile", name, policy.profiles().map(|it| &*it.name)),
    };
    LabelRules {
        profiles: table.need("profiles").map(|value| value.list(profile)).unwrap_or_default(),
        pools: table.list("pools", Value::parsed),
    }
}
