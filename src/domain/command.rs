//! A program that prints a secret.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::Invalid;

/// Long enough for a person to unlock a password manager.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST: Duration = Duration::from_secs(366 * 86_400);
const SHELL_OPERATORS: [&str; 9] = ["|", "||", "&", "&&", ";", "<", ">", "2>&1", "2>/dev/null"];

/// `[--timeout TIME] [--expires-in TIME] PROGRAM ARGS`
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SecretCommand {
    /// A name to look for on `PATH`, or a path that starts with `/` or `~/`.
    pub program: String,
    pub arguments: Vec<String>,
    pub timeout: Duration,
    /// How long its output is good for, unless that says so itself.
    pub expires_in: Option<Duration>,
}

/// Errors never quote the text, as an argument may be a secret.
impl FromStr for SecretCommand {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let words = shlex::split(text).filter(|_| !text.contains('\0'));
        let words = words.ok_or_else(|| Invalid::new("a quote in the command is not closed"))?;
        if words.iter().any(|word| SHELL_OPERATORS.contains(&word.as_str())) {
            return Err(Invalid::new("a command runs with no shell: put a pipeline in a script"));
        }
        if words.iter().any(|word| has_variable(word)) {
            return Err(Invalid::new(
                "a command takes no {vars}. If the braces are the program's own, put it in a script",
            ));
        }
        let (mut words, mut timeout, mut expires_in) = (words.into_iter(), None, None);
        let program = loop {
            let word = words.next().filter(|word| !word.is_empty()).ok_or_else(|| {
                Invalid::new("name the program, as in \"command:pass show llm/key\"")
            })?;
            let (name, value) =
                word.split_once('=').map_or((&*word, None), |it| (it.0, Some(it.1)));
            let option = match name {
                "--timeout" => &mut timeout,
                "--expires-in" => &mut expires_in,
                _ if name.starts_with('-') || value.is_some() && !name.contains('/') => {
                    return Err(Invalid::new(
                        "only --timeout and --expires-in go before the program. To set a variable, use `env`",
                    ));
                }
                _ => break word,
            };
            let value = value.map(str::to_owned).or_else(|| words.next()).unwrap_or_default();
            let time = humantime::parse_duration(&value).ok();
            *option = Some(time.filter(|it| !it.is_zero() && *it <= LONGEST).ok_or_else(|| {
                Invalid(format!("{name} takes a time with its unit, such as 90s or 50m"))
            })?);
        };
        if program.contains('/') && !program.starts_with('/') && !program.starts_with("~/") {
            return Err(Invalid::new(
                "a command runs outside the project: give a name on PATH, or a path from / or ~/",
            ));
        }
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { program, arguments: words.collect(), timeout, expires_in })
    }
}

/// Left as text, `{tenant}` would give every tenant the same secret.
fn has_variable(word: &str) -> bool {
    word.match_indices('{').any(|(at, _)| {
        let name = word[at + 1..].split_once('}').map_or("", |(name, _)| name);
        !name.is_empty()
            && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && !word[..at].ends_with(['$', '{', '%'])
    })
}

/// Leaves out the arguments, which may hold a secret.
impl fmt::Display for SecretCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.program, if self.arguments.is_empty() { "" } else { " …" })
    }
}

impl fmt::Debug for SecretCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_split_and_nothing_is_expanded() {
        let text =
            r#" --timeout=2m --expires-in 1h op read "op://My Vault/a#b" '$HOME' * --timeout"#;
        let command: SecretCommand = text.parse().unwrap();
        assert_eq!(command.arguments, ["read", "op://My Vault/a#b", "$HOME", "*", "--timeout"]);
        assert_eq!((command.timeout.as_secs(), command.expires_in.unwrap().as_secs()), (120, 3600));
        assert_eq!(format!("{command:?}"), "op …");
    }

    #[test]
    fn what_would_not_do_as_it_looks_is_refused_without_being_quoted() {
        for (text, cause) in [
            ("", "name the program"),
            ("--timeout 1s", "name the program"),
            ("--timeout canary", "with its unit"),
            ("--canary op", "before the program"),
            ("KEY=canary op", "use `env`"),
            ("op 'canary", "not closed"),
            ("pass canary | head", "no shell"),
            ("pass canary/{tenant}", "no {vars}"),
            ("./canary", "outside the project"),
        ] {
            let why = text.parse::<SecretCommand>().unwrap_err().0;
            assert!(why.contains(cause) && !why.contains("canary"), "{text}: {why}");
        }
    }
}
