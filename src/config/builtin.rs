//! The presets and the `@lists`, which are TOML files compiled into the binary.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use super::diagnostic::{Diagnostics, SourceFile};
use super::value::{self, Table, Tree, Value};
use super::{Config, Problems, keys};
use crate::policy::{Effect, Facts, Rule, RuleSet, RuleSource, Service, lists};

const PRESETS: &[(&str, &str)] = embed! { "presets":
    "anthropic"
    "azure-openai"
    "bedrock"
    "bedrock-api-key"
    "chatgpt"
    "copilot"
    "docker-hub"
    "gemini"
    "ghcr"
    "github"
    "hubspot"
    "linear"
    "openai"
    "openrouter"
    "registry"
    "s3"
    "slack"
    "vertex"
};

static SOURCES: LazyLock<Vec<Arc<SourceFile>>> = LazyLock::new(|| {
    let source =
        |(name, text): &(&str, &str)| SourceFile::new(Path::new(&format!("preset {name}")), text);
    PRESETS.iter().map(source).collect()
});

static TREES: LazyLock<Vec<Tree<'static>>> = LazyLock::new(|| {
    let report = Diagnostics::default();
    let trees = SOURCES.iter().map(|source| value::parse(source, &report)).collect();
    report.finish().expect("the presets are valid TOML");
    trees
});

pub fn preset_names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|(name, _)| *name)
}

/// The name and the table of the preset that a value names, over that of its own preset if any.
pub fn preset(value: Value<'_>) -> Option<(&'static str, Table<'_>)> {
    let typed = value.text()?;
    let Some(index) = preset_names().position(|name| name.eq_ignore_ascii_case(typed)) else {
        return value.unknown("preset", typed, preset_names());
    };
    let mut table = Value::root(&SOURCES[index], &TREES[index], value.report).table(keys::SERVICE);
    if let Some((_, below)) = table.read("preset", preset) {
        table.fall_back_on(below);
    }
    Some((PRESETS[index].0, table))
}

/// The `@name` of a list that would let a request through.
pub fn list_allowing(facts: &Facts) -> Option<&'static str> {
    static RULES: LazyLock<RuleSet> = LazyLock::new(|| {
        let rules = lists().iter().flat_map(|(name, texts)| {
            let source = RuleSource::new(format!("@{name}"), "", 0);
            texts.iter().map(move |text| Rule::parse(text, Effect::Allow, source.clone()))
        });
        RuleSet::new(rules.collect::<Result<_, _>>().expect("the lists hold valid rules"))
    });
    RULES.granting(facts, |_| true).ok()?.map(|rule| rule.source.text.as_str())
}

impl Config {
    /// A service made from a preset, with examples for the keys that the preset leaves open.
    pub fn sample_of_preset(name: &str) -> Result<Arc<Service>, Problems> {
        let open = match name {
            "s3" => "bucket = 'bucket'",
            "vertex" => "project = 'project'",
            "azure-openai" => "hosts = 'name.openai.azure.com'",
            "registry" => "hosts = 'registry.example'",
            _ => "",
        };
        let text = format!(
            "[service.sample]\npreset = {}\nregion = 'region'\n{open}",
            toml::Value::from(name)
        );
        let config = Self::from_toml(&text, Path::new("")).map_err(|mut problems| {
            problems.0.iter_mut().for_each(|problem| problem.span = None);
            problems
        })?;
        Ok(config.policy.services()[0].clone())
    }
}
