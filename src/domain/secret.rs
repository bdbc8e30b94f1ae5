//! Secrets, and references to where they are kept.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::{Invalid, SecretCommand, Segment, SessionId, Template, Vars};

pub const NEEDS_POSTGRES: &str = "Vault's dynamic credentials serve only a service with \
    `postgres`. Any other vault reference ends in a key, as in vault:secret/llm#api_key";

/// Text that cannot be printed or serialised by accident, and is wiped when dropped.
#[derive(Debug, Clone)]
pub struct Secret(SecretString);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into().into())
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    /// Compares in constant time.
    pub fn is(&self, candidate: &[u8]) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(self.expose().as_bytes(), candidate)
            .is_ok()
    }
}

/// A secret as the store keeps it: encrypted, and bound to its owner.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sealed(pub Arc<str>);

/// The value that a session was given under some name.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GivenSecret {
    pub sealed: Sealed,
    pub owner: String,
}

/// Where a secret is kept. In the config it may hold `{names}`; `SecretRef<String>` has them filled in.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SecretRef<Text = Template> {
    Env(Text),
    /// `path` starts at `base`, the folder of the config file that named it.
    File {
        base: Box<Path>,
        path: Text,
    },
    /// `path` is `MOUNT/PATH` in a KV version 2 engine.
    Vault {
        path: Text,
        key: Text,
    },
    /// `path` is `MOUNT/creds/ROLE` in a database engine, which makes a user and a password.
    VaultLease {
        path: Text,
    },
    Aws {
        id: Text,
        key: Option<Text>,
    },
    Command(Arc<SecretCommand>),
    /// One of the session's own `secrets`. `given` is empty until a session supplies it.
    Session {
        name: Segment,
        given: Option<Box<GivenSecret>>,
    },
}

impl SecretRef {
    /// Errors never quote the text: it may be a key that was pasted in by mistake.
    pub fn parse(text: &str, base: &Path) -> Result<Self, Invalid> {
        let forms = || {
            Invalid::new(
                "a secret is given as a reference: env:NAME, file:PATH, command:PROGRAM ARGS, session:NAME, vault:MOUNT/PATH#KEY or aws:SECRET_ID[#KEY]",
            )
        };
        let part = |part: &str| match part.trim() {
            "" => Err(forms()),
            part => Template::from_str(part),
        };
        let (scheme, rest) = text.trim().split_once(':').ok_or_else(forms)?;
        match (scheme.trim().to_ascii_lowercase().as_str(), rest.rsplit_once('#')) {
            ("env", _) => Ok(Self::Env(part(rest)?)),
            ("file", _) => Ok(Self::File { base: base.into(), path: part(rest)? }),
            ("command", _) => Ok(Self::Command(Arc::new(rest.parse()?))),
            ("session", _) => {
                let why = "a session's secret is named by letters, digits, `-`, `_` and `.`";
                let name = rest.trim().parse().map_err(|_| Invalid::new(why))?;
                Ok(Self::Session { name, given: None })
            }
            ("vault", Some((path, key))) if path.trim().trim_matches('/').contains('/') => {
                Ok(Self::Vault { path: part(path.trim().trim_matches('/'))?, key: part(key)? })
            }
            ("vault", None)
                if rest.trim().trim_matches('/').rsplit('/').nth(1) == Some("creds") =>
            {
                Ok(Self::VaultLease { path: part(rest.trim().trim_matches('/'))? })
            }
            ("vault", _) => Err(Invalid::new(
                "a vault reference has a mount, a path and a key, as in vault:secret/llm#api_key",
            )),
            ("aws", Some((id, key))) => Ok(Self::Aws { id: part(id)?, key: Some(part(key)?) }),
            ("aws", None) => Ok(Self::Aws { id: part(rest)?, key: None }),
            _ => Err(forms()),
        }
    }

    pub fn fill(&self, id: &SessionId, vars: &Vars) -> Result<SecretRef<String>, Invalid> {
        // There, it would end the variable's name or start an ARN, and so lead to another secret.
        let separator = match self {
            Self::Env(_) => Some('='),
            Self::Aws { .. } => Some(':'),
            _ => None,
        };
        let separates = |name: &&str| {
            separator.zip(vars.get(*name)).is_some_and(|(it, value)| value.as_str().contains(it))
        };
        if let Some((name, separator)) =
            self.templates().take(1).flat_map(Template::names).find(separates).zip(separator)
        {
            return Err(Invalid(format!("`{name}` cannot hold `{separator}` in this reference")));
        }
        self.map(|template| template.fill(id, vars))
    }

    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let (first, second) = match self {
            Self::Env(text) | Self::File { path: text, .. } | Self::VaultLease { path: text } => {
                (Some(text), None)
            }
            Self::Vault { path, key } => (Some(path), Some(key)),
            Self::Aws { id, key } => (Some(id), key.as_ref()),
            Self::Command(_) | Self::Session { .. } => (None, None),
        };
        first.into_iter().chain(second)
    }

    pub fn lease_path(&self) -> Option<&Template> {
        if let Self::VaultLease { path } = self { Some(path) } else { None }
    }

    /// The `NAME` of `session:NAME`.
    pub fn session_name(&self) -> Option<&Segment> {
        if let Self::Session { name, .. } = self { Some(name) } else { None }
    }

    /// For the secrets of Postern itself, which belong to no session.
    pub fn fixed(&self) -> Result<SecretRef<String>, Invalid> {
        if self.session_name().is_some() {
            return Err(Invalid::new("no session is here to give this secret"));
        }
        if self.lease_path().is_some() {
            return Err(Invalid::new(NEEDS_POSTGRES));
        }
        self.map(|template| match template.names().next() {
            None => Ok(template.to_string()),
            Some(name) => Err(Invalid(format!("no session is here to fill in `{{{name}}}`"))),
        })
    }

    fn map(
        &self,
        text: impl Fn(&Template) -> Result<String, Invalid>,
    ) -> Result<SecretRef<String>, Invalid> {
        Ok(match self {
            Self::Env(name) => SecretRef::Env(text(name)?),
            Self::File { base, path } => SecretRef::File { base: base.clone(), path: text(path)? },
            Self::Vault { path, key } => SecretRef::Vault { path: text(path)?, key: text(key)? },
            Self::VaultLease { path } => SecretRef::VaultLease { path: text(path)? },
            Self::Aws { id, key } => {
                SecretRef::Aws { id: text(id)?, key: key.as_ref().map(&text).transpose()? }
            }
            Self::Command(command) => SecretRef::Command(command.clone()),
            Self::Session { name, .. } => SecretRef::Session { name: name.clone(), given: None },
        })
    }
}

impl<Text: fmt::Display> fmt::Display for SecretRef<Text> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "env:{name}"),
            Self::File { base, path } => {
                write!(f, "file:{}", base.join(path.to_string()).display())
            }
            Self::Vault { path, key } => write!(f, "vault:{path}#{key}"),
            Self::VaultLease { path } => write!(f, "vault:{path}"),
            Self::Aws { id, key: Some(key) } => write!(f, "aws:{id}#{key}"),
            Self::Aws { id, key: None } => write!(f, "aws:{id}"),
            Self::Command(command) => write!(f, "command:{command}"),
            Self::Session { name, .. } => write!(f, "session:{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_does_not_print() {
        assert!(!format!("{:?}", Secret::new("hunter2")).contains("hunter2"));
    }

    #[test]
    fn a_pasted_key_is_refused_without_being_quoted() {
        for text in ["sk-live-123", "sk:live-123", "vault:live-123"] {
            assert!(!SecretRef::parse(text, Path::new(".")).unwrap_err().0.contains("live-123"));
        }
    }

    #[test]
    fn vars_pick_the_tenants_secret() {
        let reference = SecretRef::parse("vault:kv/{tenant}#key", Path::new(".")).unwrap();
        let vars = Vars::from([("tenant".to_owned(), "acme".parse().unwrap())]);
        let filled = reference.fill(&"s".parse().unwrap(), &vars).unwrap();
        assert_eq!(filled.to_string(), "vault:kv/acme#key");
        assert!(reference.fixed().is_err());
        for (text, value) in [("env:KEY_{tenant}", "A=b"), ("aws:{tenant}", "arn:aws:other")] {
            let vars = Vars::from([("tenant".to_owned(), value.parse().unwrap())]);
            let reference = SecretRef::parse(text, Path::new(".")).unwrap();
            assert!(reference.fill(&"s".parse().unwrap(), &vars).is_err(), "{text}");
        }
    }
}
