//! `[[issuer]]`.

use std::collections::BTreeMap;

use http::Uri;

use super::keys;
use super::value::{Table, Value};
use crate::domain::{Audience, JwtIssuer, Platform};

const VERCEL_SESSION: &str = "vercel-{sandbox_name}";
/// A sandbox's name is unique only within its project.
const VERCEL_PINS: [&str; 2] = ["team_id", "project_id"];

pub fn read(top: &Table<'_>) -> Vec<JwtIssuer> {
    let mut earlier: Vec<JwtIssuer> = Vec::new();
    top.list("issuer", |value| {
        let issuer = issuer(&value.table(keys::ISSUER))?;
        if earlier.iter().any(|other| other.session.overlaps(&issuer.session)) {
            return value.error_with(
                "this issuer could name the sessions of an earlier one",
                "give each a `session` with a prefix of its own".to_owned(),
            );
        }
        earlier.push(issuer.clone());
        Some(issuer)
    })
}

fn issuer(table: &Table<'_>) -> Option<JwtIssuer> {
    let platform = match table.need("platform")?.choice(keys::PLATFORMS)? {
        "vercel" => Platform::Vercel,
        _ => Platform::Daytona,
    };
    let is_vercel = platform == Platform::Vercel;
    let needed = |key| if is_vercel { table.get(key) } else { table.need(key) };
    let url = table.need("url").and_then(|value| https(value).and_then(|_| value.string()));
    let keys_url = match needed("keys_url") {
        Some(value) => https(value),
        None => (url.as_ref().filter(|_| is_vercel))
            .and_then(|url| format!("{}/.well-known/jwks", url.trim_end_matches('/')).parse().ok()),
    };
    let session = match needed("session") {
        Some(value) => value.parsed(),
        None => VERCEL_SESSION.parse().ok().filter(|_| is_vercel),
    };
    let audience = table.need("audience").and_then(|value| match value.parsed::<Audience>()? {
        audience if audience.has_path() && !is_vercel => {
            value.error("Daytona's audience is the proxy's URL, with no path")
        }
        audience => Some(audience),
    });
    let claims = table.need("claims").and_then(|value| claims(value, is_vercel));
    Some(JwtIssuer {
        platform,
        url: url?,
        keys_url: keys_url?,
        audience: audience?,
        claims: claims?,
        session: session?,
    })
}

fn https(value: Value<'_>) -> Option<Uri> {
    match value.url()? {
        (url, origin) if origin.tls => Some(url),
        _ => value.error("over plain HTTP, others could give Postern their own keys: use https://"),
    }
}

fn claims(value: Value<'_>, is_vercel: bool) -> Option<BTreeMap<String, Vec<String>>> {
    let pin = |entry: Value<'_>| match entry.items().len() {
        0 => entry.expected("a value, or a list of at least one"),
        _ => Some((entry.key.to_owned(), entry.list(Value::string))),
    };
    let claims: BTreeMap<_, _> = value.entries().into_iter().map(pin).collect::<Option<_>>()?;
    let help = match VERCEL_PINS.iter().find(|name| !claims.contains_key(**name)) {
        Some(name) if is_vercel => format!("add `{name}` to `claims`"),
        _ if claims.is_empty() => "add the claim that names your organization".to_owned(),
        _ => return Some(claims),
    };
    value.error_with("other people's sandboxes on this platform could name your sessions", help)
}
