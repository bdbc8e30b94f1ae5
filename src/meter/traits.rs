//! The few facts that follow from how a model is named. They are listed in `traits.toml`.

use std::sync::LazyLock;

use serde::Deserialize;

pub static TRAITS: LazyLock<Traits> =
    LazyLock::new(|| toml::from_str(include_str!("traits.toml")).expect("the traits are valid"));

#[derive(Deserialize)]
pub struct Traits {
    pub searches: Trait,
    pub one_search_fee: Trait,
    pub embeds: Trait,
    pub one_price_everywhere: Trait,
}

#[derive(Deserialize)]
pub struct Trait(Vec<String>);

impl Trait {
    pub fn is_of(&self, model: &str) -> bool {
        let model = model.to_lowercase();
        self.0.iter().any(|part| model.contains(part))
    }
}
