//! Which token a call has, and whether it still holds.
//!
//! A named token is looked up in the store at every call. No node keeps a copy that could be stale.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use http::{HeaderMap, header};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::caller::Caller;
use super::input::read_body;
use super::{Admin, Api, Problem};
use crate::domain::{Actor, AdminToken, Role, Secret, Segment, Time, TokenScope, sha256_hex};
use crate::store::StoreError;

/// What events call the two shared tokens.
pub const RESERVED_NAMES: [&str; 2] = ["admin.token", "admin-read.token"];
/// How often the token of an open stream is looked up again.
const RECHECK_EVERY: Duration = Duration::from_millis(250);

/// The two that come from the config or the state folder. They work while the store is down.
pub struct SharedTokens {
    pub full: Secret,
    pub read_only: Secret,
    /// The user in whose name they act, where a command serves the API of that user's runs.
    pub owner: Option<Actor>,
}

/// The named tokens that have streams open here. Dropping a sender ends them.
#[derive(Default)]
pub struct OpenStreams(Mutex<HashMap<Claim, watch::Sender<()>>>);

/// A named token that this fleet has made. It may have been revoked since.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Claim {
    name: Segment,
    digest: String,
}

pub async fn authenticate(api: Api, request: Request, next: Next) -> Result<Response, Problem> {
    let (mut head, mut body) = request.into_parts();
    let token = bearer(&head.headers).unwrap_or_default();
    let claim = api.claim(token);
    let caller = match (api.tokens.caller(token), &claim) {
        (None, Some(claim)) => {
            // Before the look-up, or a call that holds back its body would outlast a revocation.
            body = read_body(body).await?.into();
            api.look_up(claim).await?.map(Caller::from)
        }
        (shared, _) => shared,
    };
    let Some(caller) = caller else {
        return Err(Problem::unauthorized());
    };
    head.extensions.insert(caller);
    let response = next.run(Request::from_parts(head, body)).await;
    Ok(match claim {
        Some(claim) if response.body().size_hint().exact().is_none() => {
            let revoked = api.0.revocation(claim);
            response.map(|body| Body::from_stream(body.into_data_stream().take_until(revoked)))
        }
        _ => response,
    })
}

/// A token is 128 random bits, so a slow hash would add nothing.
pub fn digest(token: &str) -> String {
    sha256_hex(token)
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

impl SharedTokens {
    fn caller(&self, token: &str) -> Option<Caller> {
        let (name, role) = match token.as_bytes() {
            [] => return None,
            token if self.full.is(token) => (RESERVED_NAMES[0], Role::Admin),
            token if self.read_only.is(token) => (RESERVED_NAMES[1], Role::Viewer),
            _ => return None,
        };
        let actor = self.owner.clone().unwrap_or_else(|| Actor::Token { name: name.into() });
        Some(Caller { actor, role, scope: TokenScope::default(), expires_at: None })
    }
}

impl From<AdminToken> for Caller {
    fn from(AdminToken { name, role, scope, expires_at, .. }: AdminToken) -> Self {
        Self { actor: Actor::Token { name: name.to_string() }, role, scope, expires_at }
    }
}

impl Admin {
    fn claim(&self, token: &str) -> Option<Claim> {
        let name = self.proxy.sessions.token_key().sealed_admin_name(token)?;
        Some(Claim { name, digest: digest(token) })
    }

    async fn look_up(&self, claim: &Claim) -> Result<Option<AdminToken>, StoreError> {
        let stored = self.proxy.store.token(&claim.name).await?;
        let token = stored.filter(|it| it.digest == claim.digest).map(|it| it.token);
        Ok(token.filter(|token| !token.has_expired(Time::now())))
    }

    /// Done once the token is revoked, has expired, or cannot be checked.
    fn revocation(self: Arc<Self>, claim: Claim) -> impl Future<Output = ()> {
        let mut holds = (self.streams.0.lock().entry(claim))
            .or_insert_with_key(|claim| {
                tokio::spawn(self.clone().watch(claim.clone()));
                watch::Sender::new(())
            })
            .subscribe();
        async move { while holds.changed().await.is_ok() {} }
    }

    /// One for each token, however many streams it has.
    async fn watch(self: Arc<Self>, claim: Claim) {
        loop {
            tokio::time::sleep(RECHECK_EVERY).await;
            let holds = matches!(self.look_up(&claim).await, Ok(Some(_)));
            let mut streams = self.streams.0.lock();
            if !holds || streams.get(&claim).is_none_or(watch::Sender::is_closed) {
                streams.remove(&claim);
                return;
            }
        }
    }
}
