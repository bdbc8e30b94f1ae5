//! Takes the secrets out of a settings file, and leaves its settings.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::cli::sandbox::run::environment::{Mask, masked};
use crate::sandbox::confine::redact::{is_secret_name, without_keys};

/// Keys that name a file of CAs. The sandbox's own bundle takes its place, and holds those CAs.
const CA_KEYS: [&str; 5] = ["cafile", "cert", "ssl_verify", "httpscafilepath", "cainfo"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Shell,
    Git,
    /// A setting a line: INI, properties, simple YAML and the like.
    Lines,
    Toml,
    Json,
    Maven,
    Plain,
}

impl Format {
    pub fn of(path: &Path) -> Self {
        match path.extension().and_then(OsStr::to_str) {
            Some("json" | "jsonc") => Self::Json,
            Some("toml") => Self::Toml,
            Some("md") => Self::Plain,
            _ => Self::Lines,
        }
    }
}

pub struct Redactor<'a> {
    pub masks: &'a [Mask],
    /// The sandbox's.
    pub variables: &'a BTreeMap<OsString, OsString>,
}

impl Redactor<'_> {
    /// `None` if nothing is left, or if the file cannot be understood well enough to be safe.
    pub fn redact(&self, text: &str, format: Format) -> Option<String> {
        let text = masked(text, self.masks).unwrap_or_else(|| text.into());
        let text = match format {
            Format::Shell => self.shell(&text),
            Format::Lines => self.lines(&text),
            Format::Json => match serde_json::from_str::<Value>(&text) {
                Ok(value) => self.tree(value).map_or(text, |it| format!("{it:#}\n")),
                Err(_) => self
                    .tree(serde_json::from_str(&without_comments(&text)).ok()?)
                    .map_or_else(|| without_comments(&text), |it| format!("{it:#}\n")),
            },
            // Written again in any case, as a comment may hold a key.
            Format::Toml => {
                let value = serde_json::to_value(text.parse::<toml::Table>().ok()?).ok()?;
                toml::to_string(&self.tree(value.clone()).unwrap_or(value)).ok()?
            }
            Format::Maven => maven(&text)?,
            Format::Git | Format::Plain => text,
        };
        Some(without_keys(&text, |word| self.is_placeholder(word))).filter(|it| !it.is_empty())
    }

    fn is_placeholder(&self, text: &str) -> bool {
        self.masks.iter().any(|mask| !mask.stand_in.is_empty() && text.ends_with(&mask.stand_in))
    }

    /// A placeholder, or a reference to a variable that the sandbox has.
    fn is_harmless(&self, value: &str) -> bool {
        let value = value.trim().trim_matches(['"', '\'', ',']);
        let name = value.rsplit_once('$').map(|(_, name)| name.trim_matches(['{', '}']));
        self.is_placeholder(value)
            || name.is_some_and(|it| self.variables.contains_key(OsStr::new(it)))
    }

    /// Only an assignment is replaced, so that the script around it still parses.
    fn shell(&self, text: &str) -> String {
        let is_name_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let (mut kept, mut rest) = (String::new(), text);
        while let Some(start) = rest.find(is_name_part) {
            kept += &rest[..start];
            rest = &rest[start..];
            let (name, after) =
                rest.split_at(rest.find(|c| !is_name_part(c)).unwrap_or(rest.len()));
            let line = || kept.rsplit('\n').next().unwrap_or_default().trim_start();
            let is_set = || line().starts_with("set -") || line().starts_with("setenv ");
            let value =
                after.strip_prefix('=').or_else(|| after.strip_prefix(' ').filter(|_| is_set()));
            if let Some(value) = value.filter(|_| is_secret_name(name) && !kept.ends_with('$')) {
                let (value, following) = value.split_at(shell_word_length(value));
                // A computed value is no secret, but it would overwrite a placeholder.
                let is_computed = value.trim_start_matches('"').starts_with(['$', '`', '('])
                    && !self.variables.contains_key(OsStr::new(name));
                if !is_computed && !self.is_placeholder(value.trim_matches(['"', '\''])) {
                    kept.extend(["POSTERN_WITHHELD", &after[..1]]);
                    rest = following;
                    continue;
                }
            }
            kept += name;
            rest = after;
        }
        kept + rest
    }

    /// Comments go too, as does any line that is no setting.
    fn lines(&self, text: &str) -> String {
        let mut kept = String::new();
        // A more deeply indented line goes on from the one before.
        let mut dropped_at: Option<usize> = None;
        for line in text.split_inclusive('\n') {
            let content = line.trim();
            // YAML lets a list stand at its key's indent. Its items are still below that key.
            let is_item = content.starts_with("- ") || content == "-";
            let indent = line.len() - line.trim_start().len() + usize::from(is_item);
            if content.is_empty()
                || content.starts_with(['#', ';'])
                || dropped_at.is_some_and(|at| indent > at)
            {
                continue;
            }
            let is_kept = match setting_in(content) {
                Some((key, value)) => !is_dropped(key, value) || self.is_harmless(value),
                None => indent > 0 || content.starts_with('[') || content.ends_with(':'),
            };
            dropped_at = (!is_kept).then_some(indent);
            kept.extend(is_kept.then_some(line));
        }
        kept
    }

    /// `None` if it holds no secret.
    fn tree(&self, mut value: Value) -> Option<Value> {
        let before = value.clone();
        self.prune(&mut value);
        (value != before).then_some(value)
    }

    fn prune(&self, value: &mut Value) {
        match value {
            Value::Object(fields) => {
                // As in `env_key = "OPENAI_API_KEY"`, which only names a variable.
                let is_name = |key: &str, text: &str| {
                    key.contains("env")
                        && text
                            .bytes()
                            .all(|b| b.is_ascii_uppercase() || b"_0123456789".contains(&b))
                };
                fields.retain(|key, value| {
                    value.as_str().is_none_or(|text| {
                        !is_dropped(key, text) || self.is_harmless(text) || is_name(key, text)
                    })
                });
                fields.values_mut().for_each(|value| self.prune(value));
            }
            // A program's arguments: `--token X`, `--token=X` and `Authorization: X`.
            Value::Array(items) => {
                let mut follows_flag = false;
                for item in items {
                    let Value::String(text) = item else {
                        self.prune(item);
                        continue;
                    };
                    let name = text.split(['=', ':']).next().unwrap_or_default().to_owned();
                    let is_named = is_secret_name(&name) && !name.contains(['(', '/', ' ']);
                    let is_secret = std::mem::replace(
                        &mut follows_flag,
                        is_named && name.starts_with('-') && name == *text,
                    );
                    if (is_secret || is_named && name != *text) && !self.is_harmless(text) {
                        text.truncate(if is_secret { 0 } else { name.len() + 1 });
                    }
                }
            }
            _ => {}
        }
    }
}

/// A credential, a program or keyring that has one, a proxy that is out of reach, or a file of CAs.
fn is_dropped(key: &str, value: &str) -> bool {
    let lower = key.to_ascii_lowercase();
    is_secret_name(key)
        || ["key", "apikeyhelper", "cli_auth_credentials_store", "proxy_servers"].contains(&&*lower)
        || ["proxy", "http_proxy", "https_proxy", "https-proxy", "httpproxy", "httpsproxy"]
            .contains(&&*lower)
        || ca_file(key, value).is_some()
}

fn ca_file<'a>(key: &str, value: &'a str) -> Option<&'a str> {
    let value = value.trim().trim_matches(['"', '\'']);
    (CA_KEYS.contains(&&*key.to_ascii_lowercase()) && value.starts_with(['/', '~']))
        .then_some(value)
}

pub fn ca_files_in(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| setting_in(line.trim()).and_then(|(key, it)| ca_file(key, it)))
}

fn setting_in(line: &str) -> Option<(&str, &str)> {
    let line = line.trim_start_matches("- ");
    let end = line.find(['=', ' ', '\t']).or_else(|| line.ends_with(':').then_some(line.len()));
    let (key, value) = line.split_at(end.or_else(|| line.contains("://").then_some(0))?);
    Some((key.trim_matches(['"', '\'', ':']), value.trim_start_matches([' ', '\t', '=', ':'])))
}

/// Of the value at the start of the text.
fn shell_word_length(text: &str) -> usize {
    let closing = match text.as_bytes() {
        [b'$', b'(', ..] | [b'(', ..] => b')',
        [quote @ (b'"' | b'\'' | b'`'), ..] => *quote,
        _ => {
            return text
                .find(|c: char| c.is_whitespace() || ";'\")".contains(c))
                .unwrap_or(text.len());
        }
    };
    let (mut depth, mut is_escaped) = (0, false);
    for (at, byte) in text.bytes().enumerate().skip(if text.starts_with('$') { 2 } else { 1 }) {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' if closing != b'\'' => is_escaped = true,
            b'(' if closing == b')' || closing == b'"' && text[..at].ends_with('$') => depth += 1,
            b')' if depth > 0 => depth -= 1,
            _ if byte == closing && depth == 0 => return at + 1,
            _ => {}
        }
    }
    text.len()
}

/// JSON as editors allow it: with comments, and commas before a closing bracket.
fn without_comments(text: &str) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(first) = rest.chars().next() {
        if let Some((comment, end)) =
            [("//", "\n"), ("/*", "*/")].into_iter().find(|it| rest.starts_with(it.0))
        {
            rest = rest[comment.len()..].split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        if "}]".contains(first) && kept.trim_end().ends_with(',') {
            kept.truncate(kept.trim_end().len() - 1);
        }
        let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let is_string = first == '"' && strings.next().is_some_and(|it| it.is_ok());
        let (token, after) =
            rest.split_at(if is_string { strings.byte_offset() } else { first.len_utf8() });
        kept += token;
        rest = after;
    }
    kept
}

/// Only the mirrors and repositories. Logins are under `servers`, `proxies` and `properties`.
fn maven(text: &str) -> Option<String> {
    let without = |text: &str, open: &str, close: &str| -> String {
        let mut pieces = text.split(open);
        let first = pieces.next();
        first.into_iter().chain(pieces.filter_map(|it| Some(it.split_once(close)?.1))).collect()
    };
    let text = without(&without(text, "<!--", "-->"), "<properties>", "</properties>");
    let element = |name: &&str| {
        let inner = text.split_once(&format!("<{name}>"))?.1.split_once(&format!("</{name}>"))?.0;
        Some(format!("<{name}>{inner}</{name}>\n"))
    };
    let kept: String =
        ["mirrors", "profiles", "activeProfiles"].iter().filter_map(element).collect();
    (!kept.is_empty()).then(|| format!("<settings>\n{kept}</settings>\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::Secret;

    #[test]
    fn settings_stay_and_secrets_go_in_every_format() {
        let masks = [Mask { secret: Secret::new("the-real-key"), stand_in: "placeholder".into() }];
        let variables = BTreeMap::from([("GIVEN_TOKEN".into(), "placeholder".into())]);
        let redactor = Redactor { masks: &masks, variables: &variables };
        for (format, text, expected) in [
            (
                Format::Shell,
                "if x; then export A=1 MY_TOKEN='se cret' B=2; fi\nalias f='g X_KEY=secret'\n",
                "if x; then export A=1 POSTERN_WITHHELD= B=2; fi\nalias f='g POSTERN_WITHHELD='\n",
            ),
            (
                Format::Shell,
                "A_KEY=the-real-key B_KEY=$(x) GIVEN_TOKEN=\"$(pass \"a\")\"\nset -gx C_KEY secret\n",
                "A_KEY=placeholder B_KEY=$(x) POSTERN_WITHHELD=\nset -gx POSTERN_WITHHELD \n",
            ),
            (
                Format::Lines,
                "@a:registry=https://r.test/\n//r.test/:_authToken=secret\n# old secret\nsecret\n\
                 //s.test/:_authToken=${GIVEN_TOKEN}\nignore-scripts = true\ncafile=/a.pem\n",
                "@a:registry=https://r.test/\n//s.test/:_authToken=${GIVEN_TOKEN}\nignore-scripts = true\n",
            ),
            (
                Format::Lines,
                "scopes:\n  a:\n    npmAuthToken: >\n      secret\n    url: https://u:secret@r.test\n\
                 api-key:\n  - a=secret\nmodel: b\n",
                "scopes:\n  a:\n    url: https://r.test\nmodel: b\n",
            ),
            (
                Format::Lines,
                "channels:\n- internal\n- token: secret\n- b\napi-key:\n- secret\n- a=secret\nmodel: b\n",
                "channels:\n- internal\n- b\nmodel: b\n",
            ),
            (
                Format::Toml,
                "# secret\n[a]\ntoken = 'secret'\nenv_key = 'A_KEY'\ntoken_limit = 5\n",
                "[a]\nenv_key = \"A_KEY\"\ntoken_limit = 5\n",
            ),
            (
                Format::Json,
                r#"{"env": {"A_TOKEN": "secret"}, /* secret */ "args": ["--api-key", "secret", "//a",],}"#,
                "{\n  \"args\": [\n    \"--api-key\",\n    \"\",\n    \"//a\"\n  ],\n  \"env\": {}\n}\n",
            ),
            (
                Format::Maven,
                "<settings><servers><password>secret</password></servers><mirrors>m</mirrors></settings>",
                "<settings>\n<mirrors>m</mirrors>\n</settings>\n",
            ),
        ] {
            assert_eq!(redactor.redact(text, format).unwrap(), expected);
        }
        assert_eq!(redactor.redact("not JSON, secret", Format::Json), None);
    }
}
