//! An outside API, and which of its operations a request is.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::SmallVec;

use super::path::{Ambiguity, Path};
use super::{
    BodyCheck, Cost, CredentialField, Endpoint, Facts, Operation, RegistryLimits, Site, s3,
};
use crate::domain::{
    Auth, Authenticator, Authority, Bucket, ErrorShape, KeyShape, Origin, PathPlace, Place,
    Postgres, Template,
};

#[derive(Debug, Clone)]
pub struct Service {
    pub name: Arc<str>,
    /// Its place in [`super::Policy::services`].
    pub index: usize,
    pub sites: Vec<Site>,
    pub kind: ServiceKind,
    pub auth: Option<Auth>,
    pub authenticator: Authenticator,
    /// In a request's head. The first header or query key is the one that Postern adds.
    pub places: Vec<Place>,
    pub shape: KeyShape,
    pub fixed_placeholder: Option<String>,
    /// Whether a sandbox may send it credentials that Postern did not give out.
    pub allows_foreign: bool,
    /// Whether its operations are granted only to requests that carry its placeholder.
    pub requires_placeholder: bool,
    pub body_check: Option<BodyCheck>,
    /// Whether any of its operations has `issues`.
    pub issues_tokens: bool,
    /// The sandbox's variables that hold the placeholder.
    pub env: Vec<String>,
    /// A variable, and the path to put after `/gateway/NAME` in its value.
    pub base_url_env: Vec<(String, String)>,
    pub base: Origin,
    /// Empty, or with a slash at its start and none at its end.
    pub base_path: String,
    /// The end of `base_path` that the preset's own paths start with, such as `/v1`.
    pub base_overlap: String,
    /// Headers that a call through `/api/proxy` needs, as no SDK is there to add them.
    pub call_headers: http::HeaderMap,
    pub error_shape: ErrorShape,
    /// Its id in the price table.
    pub provider: Option<String>,
    /// It has that id from its preset, and is not at the preset's hosts.
    pub is_other_host: bool,
    pub preset: Option<String>,
    pub operations: Vec<Arc<Operation>>,
    pub router: Router,
}

/// How a service's requests map to its operations, and what limits them.
#[derive(Debug, Clone)]
pub enum ServiceKind {
    /// By method and path.
    Http,
    /// By S3's own rules. A session is limited to its key prefixes.
    S3(Bucket),
    /// A container registry, by method and path. A session is limited to its repositories.
    Registry(RegistryLimits),
    /// It takes no HTTP. Its one operation is a login.
    Postgres(Postgres),
}

impl ServiceKind {
    pub fn bucket(&self) -> Option<&Bucket> {
        if let Self::S3(bucket) = self { Some(bucket) } else { None }
    }

    pub fn registry(&self) -> Option<&RegistryLimits> {
        if let Self::Registry(limits) = self { Some(limits) } else { None }
    }

    pub fn postgres(&self) -> Option<&Postgres> {
        if let Self::Postgres(postgres) = self { Some(postgres) } else { None }
    }

    pub fn prefixes(&self) -> &[Template] {
        self.bucket().map_or(&[], |bucket| &bucket.prefixes)
    }

    /// Whether its bodies are stored objects, which no operation's pattern describes.
    pub fn is_storage(&self) -> bool {
        self.bucket().is_some()
    }

    /// The variable that points an SDK at the service, where its default endpoint would not.
    pub fn endpoint_variable(&self) -> Option<(&'static str, String)> {
        let url = self.bucket()?.endpoint.to_string();
        (!url.ends_with(".amazonaws.com")).then_some(("AWS_ENDPOINT_URL_S3", url))
    }
}

/// The endpoints of a service's operations, the most specific first.
#[derive(Debug, Clone)]
pub struct Router {
    routes: Vec<OperationRoute>,
    reads_paths: bool,
    has_credential_fields: bool,
}

#[derive(Debug, Clone)]
struct OperationRoute {
    operation: usize,
    endpoint: usize,
    /// Routes of one rank stand side by side, as the operations on one GraphQL endpoint do.
    rank: (usize, bool, bool, bool, bool),
    is_open: bool,
    is_guarded: bool,
}

impl Router {
    pub fn new(operations: &[Arc<Operation>]) -> Self {
        let mut routes = Vec::new();
        for (index, operation) in operations.iter().enumerate() {
            for (place, endpoint) in operation.endpoints.iter().enumerate() {
                let (is_open, is_guarded) = (endpoint.is_open(), operation.is_guarded());
                let literal = endpoint.path.as_ref().map_or(0, |path| path.literal_len());
                let is_metered = matches!(operation.cost, Cost::Metered(_));
                let rank =
                    (literal, !is_open, is_metered, operation.cost != Cost::Free, is_guarded);
                routes.push(OperationRoute {
                    operation: index,
                    endpoint: place,
                    rank,
                    is_open,
                    is_guarded,
                });
            }
        }
        routes.sort_by_key(|route| (Reverse(route.rank), !operations[route.operation].everyday));
        let mut endpoints = operations.iter().flat_map(|operation| &operation.endpoints);
        let has_credential_fields = operations.iter().any(|it| !it.credential_fields.is_empty());
        Self {
            routes,
            has_credential_fields,
            reads_paths: endpoints.any(|endpoint| endpoint.path.is_some()),
        }
    }
}

/// An operation that a request might be.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub service: &'a Arc<Service>,
    pub index: usize,
    pub operation: &'a Arc<Operation>,
    pub endpoint: &'a Endpoint,
    /// Whether every server would read the path this way. If not, it can only be refused.
    pub is_sure: bool,
}

impl Service {
    pub fn operation(&self, name: &str) -> Option<&Arc<Operation>> {
        self.operations.iter().find(|operation| &*operation.name == name)
    }

    pub(super) fn index_of(&self, operation: &str) -> Option<usize> {
        self.operations.iter().position(|other| &*other.name == operation)
    }

    /// Where git could use its credential: the hosts of operations that fetch or push.
    pub fn git_hosts(&self) -> Vec<Authority> {
        let endpoints = self.operations.iter().flat_map(|operation| &operation.endpoints);
        let for_git = endpoints.filter(|endpoint| {
            endpoint.path.as_ref().is_none_or(|path| {
                path.as_str().ends_with("/info/refs")
                    || path.as_str().ends_with("**")
                        && endpoint.methods.is_any()
                        && self.preset.is_none()
            })
        });
        let sites = for_git.flat_map(|endpoint| {
            endpoint.site.as_ref().map_or(&self.sites[..], std::slice::from_ref)
        });
        BTreeSet::from_iter(sites.filter_map(Site::authority)).into_iter().collect()
    }

    /// The target under `base_url` for one that came to the gateway. An SDK adds `/v1` whether or
    /// not `base_url` ends in it.
    pub fn under_base(&self, target: &str) -> String {
        let repeated = target.strip_prefix(&self.base_overlap).filter(|it| it.starts_with('/'));
        let slash = if self.base_path.is_empty() && !target.starts_with('/') { "/" } else { "" };
        format!("{}{slash}{}", self.base_path, repeated.unwrap_or(target))
    }

    pub fn path_places(&self) -> impl Iterator<Item = &PathPlace> {
        self.places
            .iter()
            .filter_map(|it| if let Place::Path(place) = it { Some(place) } else { None })
    }

    pub(super) fn has_credential_fields(&self) -> bool {
        self.router.has_credential_fields
    }

    /// The fields that hold the credential in the body of an operation that a request might be.
    pub fn credential_fields<'a>(self: &'a Arc<Self>, facts: &Facts) -> &'a [CredentialField] {
        let fields = |found: Candidate<'a>| {
            Some(&found.operation.credential_fields[..]).filter(|it| !it.is_empty())
        };
        let found = self.serves(&facts.origin).then(|| self.route(facts, fields).ok()?);
        found.flatten().unwrap_or_default()
    }

    /// Whether the operation is where a container registry's clients log in.
    pub fn is_token_endpoint(&self, operation: &Operation) -> bool {
        self.kind.registry().is_some() && !operation.issues.is_empty()
    }

    pub fn serves(&self, origin: &Origin) -> bool {
        self.sites.iter().any(|site| site.matches(&origin.host, origin.port))
    }

    /// The operation that a request surely is, whoever holds it.
    pub fn operation_of<'a>(self: &'a Arc<Self>, facts: &Facts) -> Option<&'a Arc<Operation>> {
        if !self.serves(&facts.origin) {
            return None;
        }
        let first = self.route(facts, Some).ok()??;
        first.is_sure.then_some(first.operation)
    }

    /// Calls `visit` with each candidate operation, the most specific first, until it returns `Some`.
    ///
    /// `/contacts/{id}` does not stand in for `/contacts/export`. `/contacts/**` does, unless
    /// that operation is guarded, or masks more.
    pub(super) fn route<'a, T>(
        self: &'a Arc<Self>,
        facts: &Facts,
        mut visit: impl FnMut(Candidate<'a>) -> Option<T>,
    ) -> Result<Option<T>, Ambiguity> {
        let candidate = |index: usize, endpoint: usize| {
            let operation = &self.operations[index];
            let endpoint = &operation.endpoints[endpoint];
            Candidate { service: self, index, operation, endpoint, is_sure: true }
        };
        if let ServiceKind::S3(bucket) = &self.kind {
            let name = s3::operation(bucket, facts);
            let index = self.operations.iter().position(|op| Some(&*op.name) == name);
            return Ok(index.and_then(|index| visit(candidate(index, 0))));
        }
        let path = Path::read(if self.router.reads_paths { facts.target.path() } else { "/" })?;
        let folded = path.folded();
        let (mut best, mut is_guarded) = (None, false);
        let mut narrower = SmallVec::<[&Operation; 4]>::new();
        for route in &self.router.routes {
            let is_wider = best.is_some_and(|rank| rank != route.rank);
            if is_wider && (is_guarded || !route.is_open) {
                continue;
            }
            let found = candidate(route.operation, route.endpoint);
            if !found.endpoint.might_match(facts, &folded) {
                continue;
            }
            let protects = !is_wider || narrower.iter().all(|it| found.operation.protects_as(it));
            narrower.push(found.operation);
            if !protects {
                continue;
            }
            best.get_or_insert(route.rank);
            is_guarded |= route.is_guarded;
            let is_sure = found.endpoint.surely_matches(facts, &path);
            if let Some(result) = visit(Candidate { is_sure, ..found }) {
                return Ok(Some(result));
            }
        }
        Ok(None)
    }
}
