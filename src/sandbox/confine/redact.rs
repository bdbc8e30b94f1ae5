//! Recognises credentials in settings, by the name that they stand under or by their own look.

use super::git_config::{GitConfig, GitSetting};

/// How well-known services' keys start.
const KEY_PREFIXES: [&str; 20] = [
    "AIza",
    "AKIA",
    "ASIA",
    "eyJ",
    "gho_",
    "ghp_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "hf_",
    "lin_api_",
    "npm_",
    "pypi-",
    "rk_live_",
    "sk-",
    "sk_live_",
    "sk_test_",
    "xoxb-",
    "xoxp-",
];
const SHORTEST_KEY: usize = 20;

/// For a variable, a key of a settings file or a header, in any style: `NPM_TOKEN`, `_authToken`,
/// `apiKey`, `X-Api-Key`.
pub fn is_secret_name(name: &str) -> bool {
    let mut words = String::new();
    let mut after_lower = false;
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && after_lower {
            words.push('_');
        }
        after_lower = letter.is_ascii_lowercase();
        words.push(if letter.is_ascii_alphanumeric() { letter.to_ascii_uppercase() } else { '_' });
    }
    let anywhere = ["TOKEN", "SECRET", "APIKEY", "PASSPHRASE", "AUTHORIZATION", "COOKIE"];
    let endings = [
        "_KEY",
        "_KEY_ID",
        "_PAT",
        "_PASS",
        "_AUTH",
        "_AUTH_IDENT",
        "AUTHTOKEN",
        "CLIENTSECRET",
        "PASSWORD",
        "PASSWD",
        "_PWD",
    ];
    // Each unlocks a whole password manager: Bitwarden, and 1Password.
    let starts = ["BW_SESSION", "OP_SESSION"];
    words.split('_').any(|word| anywhere.contains(&word))
        || starts.iter().any(|start| words.starts_with(start))
        || endings.iter().any(|ending| words.ends_with(ending))
}

/// The text without the logins in its URLs, and without any word that looks like a key. `is_kept`
/// spares a placeholder.
pub fn without_keys(text: &str, is_kept: impl Fn(&str) -> bool) -> String {
    let text = without_logins(text, &is_kept);
    let is_part = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let mut kept = String::with_capacity(text.len());
    for piece in text.split_inclusive(|c| !is_part(c)) {
        let word = piece.trim_end_matches(|c| !is_part(c));
        let is_key = word.len() >= SHORTEST_KEY
            && KEY_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
            && word.contains(|c: char| c.is_ascii_digit());
        kept += if is_key && !is_kept(word) { &piece[word.len()..] } else { piece };
    }
    kept
}

pub fn without_logins(text: &str, is_kept: impl Fn(&str) -> bool) -> String {
    let mut pieces = text.split("://");
    let mut kept = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find(|c: char| c.is_whitespace() || "/\"'<>".contains(c));
        let (authority, mut rest) = piece.split_at(end.unwrap_or(piece.len()));
        let is_web = kept.ends_with("http") || kept.ends_with("https");
        let authority = match authority.rsplit_once('@') {
            Some((login, _)) if login.rsplit(':').next().is_some_and(&is_kept) => authority,
            // Over HTTP a user name alone is often a token. `git@` in an ssh URL is not.
            Some((login, host)) if is_web || login.contains(':') => host,
            _ => authority,
        };
        // conda's channels carry a token as /t/TOKEN.
        if let Some(token) = rest.strip_prefix("/t/") {
            rest = token.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '-');
        }
        kept.extend(["://", authority, rest]);
    }
    kept
}

/// A git config less its logins, and the helpers and proxies that are out of the sandbox's reach.
pub fn without_secrets(config: &GitConfig) -> Vec<GitSetting> {
    let is_dropped = |it: &&GitSetting| {
        it.section == "credential"
            || ["extraheader", "cookiefile", "proxy", "smtppass", "pass"].contains(&&*it.name)
            || it.section != "alias" && (is_secret_name(&it.name) || it.name.ends_with("token"))
    };
    config.settings().filter(|it| !is_dropped(it)).map(setting_without_keys).collect()
}

pub fn setting_without_keys(setting: &GitSetting) -> GitSetting {
    let clean = |text: &Option<String>| text.as_ref().map(|text| without_keys(text, |_| false));
    GitSetting {
        subsection: clean(&setting.subsection),
        value: clean(&setting.value),
        ..setting.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_judged_in_any_style() {
        for name in
            ["NPM_TOKEN", "//host/:_authToken", "_auth", "apiKey", "X-Api-Key", "PGPASSWORD"]
        {
            assert!(is_secret_name(name), "{name}");
        }
        for name in
            ["MAX_THINKING_TOKENS", "registry", "KEYTIMEOUT", "GIT_AUTHOR_NAME", "signingkey"]
        {
            assert!(!is_secret_name(name), "{name}");
        }
    }

    #[test]
    fn logins_and_keys_go_and_the_rest_stays() {
        for (text, expected) in [
            ("url = https://me:p@ss@host/a@b x", "url = https://host/a@b x"),
            ("'https://token@host' ssh://git@host/a", "'https://host' ssh://git@host/a"),
            ("https://conda.test/t/ab-12/main", "https://conda.test/main"),
            ("run --with ghp_0123456789abcdefghij now", "run --with  now"),
            ("https://a:kept@host npm_config_fetch_retry_mintimeout", ""),
        ] {
            let expected = if expected.is_empty() { text } else { expected };
            assert_eq!(without_keys(text, |word| word == "kept"), expected);
        }
    }
}
