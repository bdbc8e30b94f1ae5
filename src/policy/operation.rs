//! The named things that a service can be asked to do.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::path::Path;
use super::rule::split_target;
use super::{
    CredentialField, Facts, Globs, JsonPointer, Methods, PathPattern, RuleSet, Site, scope,
};
use crate::domain::{Dialect, Invalid, Template};

#[derive(Debug)]
pub struct Operation {
    pub name: Arc<str>,
    pub cost: Cost,
    /// Whether Postern may add an output limit to a model call.
    pub takes_output_limit: bool,
    /// Its body is a prompt, whose URLs the provider may fetch though no model runs.
    pub counts_tokens: bool,
    /// Whether the bare name of the service grants it.
    pub everyday: bool,
    /// Never empty. `/api/proxy` calls the first.
    pub endpoints: Vec<Endpoint>,
    /// Where its responses send the client next. These are allowed with it, and get no secret.
    pub signed_urls: RuleSet,
    /// Makes it a GraphQL endpoint, on which only these mutations run.
    pub mutations: Option<Globs>,
    /// It can reach repositories that its path does not name.
    pub any_repo: bool,
    pub moves: Option<Moves>,
    /// The fields of its response that are masked. They include `issues`.
    pub masks: Arc<[JsonPointer]>,
    /// The fields in which its response carries a token, which the sandbox gets a placeholder for.
    pub issues: Arc<[JsonPointer]>,
    /// The fields of its body in which the credential travels. `/api/proxy` fills the first.
    pub credential_fields: Vec<CredentialField>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    Free,
    Metered(Dialect),
    /// It costs money that Postern cannot count, so it is refused under a budget.
    Unmetered,
}

/// The git ref that an operation moves.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Moves {
    /// The request does not say which.
    AnyRef,
    /// `prefix`, then the value of a name in the path or else of a field in the JSON body.
    Ref { prefix: String, name: String },
}

/// `[METHODS] [host]/path`
#[derive(Debug)]
pub struct Endpoint {
    pub methods: Methods,
    /// Without one, all of the service's.
    pub site: Option<Site>,
    /// Without one, any path in any spelling.
    pub path: Option<PathPattern>,
}

impl Cost {
    /// Whether it costs money that cannot be read from its responses.
    pub fn is_unknown(self, websocket: bool) -> bool {
        match self {
            Self::Free => false,
            Self::Metered(dialect) => websocket && dialect != Dialect::OpenaiResponses,
            Self::Unmetered => true,
        }
    }
}

impl Operation {
    /// A free, everyday operation.
    pub fn new(name: &str, endpoints: Vec<Endpoint>) -> Self {
        Self {
            name: name.into(),
            cost: Cost::Free,
            takes_output_limit: true,
            counts_tokens: false,
            everyday: true,
            endpoints,
            signed_urls: RuleSet::default(),
            mutations: None,
            any_repo: false,
            moves: None,
            masks: Arc::default(),
            issues: Arc::default(),
            credential_fields: Vec::new(),
        }
    }

    /// `mergePull.graphql` is the GraphQL form of `mergePull`, and is granted along with it.
    pub fn graphql_form_of(&self) -> Option<&str> {
        self.name.strip_suffix(".graphql").filter(|_| self.mutations.is_some())
    }

    /// Whether a request that a server may take for `other` can go under this one, with no secret
    /// left unmasked and no token left in its body.
    pub(super) fn protects_as(&self, other: &Self) -> bool {
        other.masks.iter().all(|mask| self.masks.contains(mask))
            && other.credential_fields.iter().all(|field| self.credential_fields.contains(field))
    }

    /// Whether it has a cost or a limit, which a grant of a wider operation must not bypass.
    pub(super) fn is_guarded(&self) -> bool {
        self.cost != Cost::Free
            || self.counts_tokens
            || self.mutations.is_some()
            || self.any_repo
            || self.moves.is_some()
            || self.endpoints.iter().any(|it| it.names_repo() || scope::names_repository(it))
    }
}

impl Endpoint {
    pub const EVERYTHING: Self = Self { methods: Methods::ANY, site: None, path: None };

    pub fn pattern(&self) -> &str {
        self.path.as_ref().map_or("/**", PathPattern::as_str)
    }

    pub fn names_repo(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.captures("owner") && path.captures("repo"))
    }

    /// Whether its pattern matches any path below a prefix.
    pub(super) fn is_open(&self) -> bool {
        self.path.as_ref().is_none_or(|path| path.as_str().contains("**"))
    }

    pub(super) fn might_match(&self, facts: &Facts, folded: &Path<'_>) -> bool {
        self.methods.might_contain(&facts.method)
            && self.site.as_ref().is_none_or(|site| site.host.matches(&facts.origin.host))
            && self.path.as_ref().is_none_or(|pattern| pattern.might_match(folded))
    }

    /// For a request that it might match.
    pub(super) fn surely_matches(&self, facts: &Facts, path: &Path<'_>) -> bool {
        self.methods.contains(&facts.method)
            && self.path.as_ref().is_none_or(|pattern| pattern.matches(path))
    }
}

impl FromStr for Endpoint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (methods, target) = Methods::split_off(text)?;
        let (site, path) = match target.find('/') {
            Some(0) => (None, target),
            Some(_) => split_target(target).map(|(site, path)| (Some(site), path))?,
            None => {
                return Err(Invalid::new(
                    "an operation has a method and a path, as in \"GET /v3/contacts/{id}\"",
                ));
            }
        };
        Ok(Self { methods, site, path: (path != "/**").then(|| path.parse()).transpose()? })
    }
}

impl FromStr for Moves {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let template: Template = text.trim().parse()?;
        match template.as_str().strip_suffix('}').and_then(|rest| rest.split_once('{')) {
            _ if template.as_str() == "*" => Ok(Self::AnyRef),
            Some((prefix, name)) if template.names().count() == 1 => {
                Ok(Self::Ref { prefix: prefix.to_owned(), name: name.to_owned() })
            }
            _ => Err(Invalid::new("write the ref as in \"refs/heads/{branch}\", or \"*\" for any")),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.endpoints.first().map_or(Ok(()), |endpoint| endpoint.fmt(f))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_any() {
            write!(f, "{} ", self.methods)?;
        }
        f.write_str(self.pattern())
    }
}
