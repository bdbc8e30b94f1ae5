//! `[[webhook]]`, and how long events are kept.

use super::value::{Table, Value};
use super::{keys, suggest};
use crate::domain::{Event, EventRetention, Invalid, Webhook, sha256_hex};
use crate::policy::glob;

const MAX_WEBHOOKS: usize = 32;

pub fn retention(top: &Table<'_>) -> EventRetention {
    let default = EventRetention::default();
    EventRetention {
        age: top.duration_or("event_retention", default.age),
        count: top
            .read("max_events", |value| value.count(100..=1_000_000_000))
            .unwrap_or(default.count),
    }
}

pub fn webhooks(top: &Table<'_>) -> Vec<Webhook> {
    let mut names = Vec::new();
    top.list("webhook", |value| {
        let webhook = webhook(&value.table(keys::WEBHOOK))?;
        if names.contains(&webhook.name) {
            let help = "give each a `name` of its own".to_owned();
            return value.error_with(format!("two webhooks are called `{}`", webhook.name), help);
        } else if names.len() == MAX_WEBHOOKS {
            return value.error(format!("a config has at most {MAX_WEBHOOKS} webhooks"));
        }
        names.push(webhook.name.clone());
        Some(webhook)
    })
}

fn webhook(table: &Table<'_>) -> Option<Webhook> {
    let may_be_clear = table.read("in_clear", Value::flag).unwrap_or(false);
    let url = table.need("url").and_then(|value| match value.url()? {
        (url, origin) if may_be_clear || origin.is_confidential() => Some((url, origin)),
        _ => value.error_with(
            "events would cross the network in the clear",
            "use https://, or add in_clear = true if something else encrypts them".to_owned(),
        ),
    });
    let secrets = table.need("secret").and_then(|value| match value.items().len() {
        1 | 2 => Some(value.list(Value::own_secret)),
        _ => value.expected("a reference, or two while one replaces the other"),
    });
    let types = table.read("events", |value| match value.list(Value::string) {
        globs if globs.is_empty() => value.expected("globs of event types, such as [\"budget.*\"]"),
        globs => value.accept(event_types(&globs)),
    });
    let (name, (url, origin)) = (table.read("name", Value::parsed), url?);
    let name = name.or_else(|| {
        let host =
            origin.host.to_string().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let digest = sha256_hex(url.to_string());
        format!("{:.64}-{digest:.8}", host.trim_start_matches('-'))
            .trim_start_matches('-')
            .parse()
            .ok()
    });
    Some(Webhook { name: name?, url, secrets: secrets?, types: types.unwrap_or_default() })
}

/// The types of events that globs select. A glob that matches none is a mistake.
pub fn event_types(globs: &[String]) -> Result<Vec<&'static str>, Invalid> {
    let is_known = |glob: &str| Event::types().any(|name| glob::matches(glob, name));
    if let Some(unknown) = globs.iter().find(|glob| !is_known(glob)) {
        let help = suggest(unknown, Event::types()).map(|help| format!(": {help}"));
        return Err(Invalid(format!(
            "no type of event matches {unknown:?}{}",
            help.unwrap_or_default()
        )));
    }
    // An empty list also takes the types that only a newer node of the fleet knows.
    let is_all = globs.iter().any(|glob| glob == "*");
    let is_wanted = |name: &&str| !is_all && globs.iter().any(|glob| glob::matches(glob, name));
    Ok(Event::types().filter(is_wanted).collect())
}
