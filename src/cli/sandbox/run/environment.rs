//! The command's environment: the caller's, less its credentials, plus the session's.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::domain::Secret;
use crate::sandbox::confine::JAVA_TRUST_STORE;
use crate::sandbox::confine::redact::{is_secret_name, without_logins};

/// Shorter text turns up by chance.
const SHORTEST_MASKED: usize = 8;
/// A shorter word with no digit, such as `postgres`, is also a user's name or part of a path.
const SHORTEST_PLAIN_WORD: usize = 12;

/// They lead to the host's network or sockets, which the command cannot reach.
const DEAD_ENDS: [&str; 10] = [
    "ALL_PROXY",
    "DBUS_SESSION_BUS_ADDRESS",
    "DOCKER_HOST",
    "GIT_ASKPASS",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "POSTERN_CONFIG",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
];

/// A credential, and what the command finds wherever that was written.
pub struct Mask {
    pub secret: Secret,
    pub stand_in: String,
}

pub struct Prepared {
    pub variables: BTreeMap<OsString, OsString>,
    /// Names that only looked like credentials.
    pub withheld: Vec<String>,
    pub masks: Vec<Mask>,
}

pub fn prepare(
    caller: BTreeMap<OsString, OsString>,
    session: BTreeMap<String, String>,
    mut masks: Vec<Mask>,
    secret_names: &[String],
    passed: &[OsString],
) -> Prepared {
    let (mut variables, mut withheld) = (BTreeMap::new(), Vec::new());
    let keys = masks.len();
    for (name, value) in caller {
        let shown = name.to_string_lossy().into_owned();
        let is_key = |mask: &&Mask| mask.secret.is(value.as_bytes().trim_ascii());
        let is_passed = passed.contains(&name);
        if let Some(mask) = masks[..keys].iter().find(is_key) {
            variables.insert(name, OsString::from(&mask.stand_in));
        } else if secret_names.contains(&shown) || looks_secret(&shown, &value) && !is_passed {
            let value = value.to_string_lossy();
            if value.len() >= SHORTEST_PLAIN_WORD || value.contains(|c: char| c.is_ascii_digit()) {
                masks.push(Mask { secret: Secret::new(value), stand_in: "".into() });
            }
            if !secret_names.contains(&shown) && !session.contains_key(&shown) {
                withheld.push(shown);
            }
        } else if is_passed || !DEAD_ENDS.contains(&&*shown.to_uppercase()) {
            variables.insert(name, value);
        }
    }
    // A withheld credential may be a common word, so it is not cut out: the whole variable goes.
    variables.retain(|name, value| {
        let text = value.to_string_lossy();
        let is_leak = !passed.contains(name)
            && !text.starts_with('/')
            && masked(&text, &masks[keys..]).is_some();
        withheld.extend(is_leak.then(|| name.to_string_lossy().into_owned()));
        if let Some(swapped) = masked(&text, &masks[..keys]) {
            *value = swapped.into();
        }
        !is_leak
    });
    // The rest of a URL stays, or a client would turn from a private registry to the public one.
    for (name, value) in variables.iter_mut().filter(|(name, _)| !passed.contains(name)) {
        let text = value.to_string_lossy();
        let kept = without_logins(&text, |word| masks[..keys].iter().any(|it| it.stand_in == word));
        if kept != text {
            withheld.push(format!("the login in {}", name.display()));
            *value = kept.into();
        }
    }
    add_session(&mut variables, session);
    Prepared { variables, withheld, masks }
}

fn looks_secret(name: &str, value: &OsStr) -> bool {
    let is_path = value.as_bytes().starts_with(b"/") && std::path::Path::new(value).exists();
    is_secret_name(name) && !value.is_empty() && !is_path
}

/// Settings in variables override every config file, also a repository's own.
pub fn turn_signing_off(variables: &mut BTreeMap<OsString, OsString>) {
    let keys = ["commit.gpgsign", "tag.gpgsign", "push.gpgsign"];
    let mut settings = BTreeMap::from([("GIT_CONFIG_COUNT".to_owned(), keys.len().to_string())]);
    for (number, key) in keys.into_iter().enumerate() {
        settings.insert(format!("GIT_CONFIG_KEY_{number}"), key.into());
        settings.insert(format!("GIT_CONFIG_VALUE_{number}"), "false".into());
    }
    add_after_callers(variables, settings);
}

fn add_session(variables: &mut BTreeMap<OsString, OsString>, session: BTreeMap<String, String>) {
    add_after_callers(variables, session);
    let java = variables.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    java.push(if java.is_empty() { "" } else { " " });
    java.push(format!("-Djavax.net.ssl.trustStore={JAVA_TRUST_STORE}"));
}

/// The caller's own settings for git stay, before the session's.
fn add_after_callers(
    variables: &mut BTreeMap<OsString, OsString>,
    session: BTreeMap<String, String>,
) {
    let count = variables.get(OsStr::new("GIT_CONFIG_COUNT"));
    let shift: u16 = count.and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0);
    let shifted = |number: &str| Some(number.parse::<usize>().ok()? + usize::from(shift));
    for (mut name, mut value) in session {
        if name == "GIT_CONFIG_COUNT" {
            value = shifted(&value).map_or(value, |count| count.to_string());
        } else if let Some((stem, number)) = name.rsplit_once('_')
            && let Some(number) = shifted(number).filter(|_| stem.starts_with("GIT_CONFIG_"))
        {
            name = format!("{stem}_{number}");
        }
        variables.insert(name.into(), value.into());
    }
}

/// `None` if the text holds none of the secrets.
pub fn masked(text: &str, masks: &[Mask]) -> Option<String> {
    let mut outcome: Option<String> = None;
    for Mask { secret, stand_in } in masks {
        let (text, secret) = (outcome.as_deref().unwrap_or(text), secret.expose().trim());
        if secret.len() >= SHORTEST_MASKED && text.contains(secret) {
            outcome = Some(text.replace(secret, stand_in));
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepared(caller: &[(&str, &str)], session: &[(&str, &str)]) -> (String, Vec<String>) {
        let caller = caller.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let session = session.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let key = Mask { secret: Secret::new("the-real-key"), stand_in: "placeholder".into() };
        let prepared =
            prepare(caller, session, vec![key], &["LOGIN".into()], &["KEPT_TOKEN".into()]);
        let line = |(name, value): (&OsString, &OsString)| {
            format!("{}={}", name.display(), value.display())
        };
        let lines = prepared.variables.iter().map(line).filter(|it| !it.starts_with("JAVA"));
        (lines.collect::<Vec<_>>().join(" "), prepared.withheld)
    }

    #[test]
    fn credentials_go_and_settings_stay() {
        let caller = [
            ("COPY", "the-real-key\n"),
            ("HEADER", "Bearer the-real-key"),
            ("KEPT_TOKEN", "meant-for-it"),
            ("LOGIN", "named-by-the-config"),
            ("MAX_THINKING_TOKENS", "9000"),
            ("NPM_TOKEN", "of-the-caller"),
            ("PATH", "/usr/lib/postgresql/15/bin"),
            ("PGPASSWORD", "postgres"),
            ("PGUSER", "postgres"),
            ("URL", "https://of-the-caller@example.com"),
            ("https_proxy", "http://proxy"),
        ];
        let (variables, withheld) = prepared(&caller, &[]);
        assert_eq!(
            variables,
            "COPY=placeholder HEADER=Bearer placeholder KEPT_TOKEN=meant-for-it \
             MAX_THINKING_TOKENS=9000 PATH=/usr/lib/postgresql/15/bin PGUSER=postgres"
        );
        assert_eq!(withheld, ["NPM_TOKEN", "PGPASSWORD", "URL"]);
    }

    #[test]
    fn a_url_loses_its_login_unless_the_variable_is_passed() {
        let caller = [
            ("KEPT_TOKEN", "postgres://u:word@db"),
            ("MIRROR", "https://u:the-real-key@a.test ssh://git@b.test"),
            ("PIP_INDEX_URL", "https://u:token@a.test/simple"),
        ];
        let (variables, withheld) = prepared(&caller, &[]);
        assert_eq!(
            variables,
            "KEPT_TOKEN=postgres://u:word@db MIRROR=https://u:placeholder@a.test ssh://git@b.test \
             PIP_INDEX_URL=https://a.test/simple"
        );
        assert_eq!(withheld, ["the login in PIP_INDEX_URL"]);
    }

    #[test]
    fn the_callers_git_settings_stay() {
        let [caller, session] =
            ["a", "b"].map(|key| [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", key)]);
        let (variables, _) = prepared(&caller, &session);
        assert_eq!(variables, "GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=a GIT_CONFIG_KEY_1=b");
    }
}
