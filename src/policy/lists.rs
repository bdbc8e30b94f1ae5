//! The built-in `@lists` of rules.

use std::collections::BTreeMap;
use std::sync::LazyLock;

/// The rules of each `@name`.
pub fn lists() -> &'static BTreeMap<String, Vec<String>> {
    static LISTS: LazyLock<BTreeMap<String, Vec<String>>> = LazyLock::new(|| {
        toml::from_str(include_str!("lists.toml")).expect("the lists are valid TOML")
    });
    &LISTS
}
