//! `/gateway/SERVICE/PATH`: a base URL for SDKs, whose key is the session's token.

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Response, Uri};

use super::peer::{PROXY_LOGIN, Peer, keep_token, token_in};
use super::target;
use crate::credential::{TOKEN_PREFIX, TokenKey, sigv4, swap};
use crate::domain::{Refusal, Via};
use crate::exchange::{self, BEARER, Destination, DownstreamBody};
use crate::policy::Service;
use crate::session::Caller;
use crate::upstream::RequestBody;

pub const PREFIX: &str = "/gateway/";

pub async fn respond(peer: &Peer, mut head: Parts, body: RequestBody) -> Response<DownstreamBody> {
    let mut record = peer.record(Via::Gateway);
    let path = head.uri.path().strip_prefix(PREFIX).unwrap_or_default();
    let name = path.split('/').next().unwrap_or_default();
    let service = peer.proxy().sessions.config().config.policy.service(name).cloned();
    let own_path = PREFIX.len() + name.len();
    let service = service.ok_or_else(|| exchange::no_service(name)).and_then(|service| {
        let target = head.uri.path_and_query().map_or("", |target| target.as_str());
        head.uri = Uri::try_from(service.under_base(target.get(own_path..).unwrap_or_default()))
            .map_err(|_| Refusal::bad_request("the URL is too long"))?;
        Ok(service)
    });
    let places = service.iter().flat_map(|service| &service.places);
    let mut token = token_in(&head, places.chain([&*BEARER, &*PROXY_LOGIN]));
    if service.as_ref().is_ok_and(|service| service.authenticator.signs()) {
        sigv4::claimed_keys(&head, |key| keep_token(&mut token, key));
    }
    let caller = peer.caller(&mut record, token.as_deref(), false).await;
    match service.and_then(|service| rewrite(&service, caller.as_ref().ok(), &mut head)) {
        Ok(to) => exchange::handle(peer.proxy(), record, caller, to, head, body).await,
        Err(refusal) => {
            // Under a mistyped service, nothing says where in the path its client puts the token.
            if let Some(token) = head.uri.path().find(TOKEN_PREFIX) {
                head.uri = head.uri.path()[..token].parse().unwrap_or_default();
            }
            record.describe(peer.proxy(), &target::own_origin(), &head);
            Box::pin(exchange::reject(peer.proxy(), record, caller, refusal)).await
        }
    }
}

/// Gives it the credential that the sandbox would have sent to the service itself.
fn rewrite(
    service: &std::sync::Arc<Service>,
    caller: Option<&Caller>,
    head: &mut Parts,
) -> Result<Destination, Refusal> {
    if let Some(snapshot) = caller.and_then(|caller| caller.session.snapshot()) {
        // The token must never leave Postern.
        let is_token = |credential: &[u8]| snapshot.generation_of(credential).is_some();
        if let Some(service) = snapshot.permissions.policy.service(&service.name) {
            swap::replace(
                head,
                &service.places,
                is_token,
                &snapshot.credential(service).placeholder,
            )?;
        }
        let mut is_left = false;
        swap::credentials(head, &BEARER, |it| {
            is_left |= str::from_utf8(it).ok().and_then(TokenKey::claimed_id).is_some()
        });
        if is_left {
            head.headers.remove(AUTHORIZATION);
        }
    }
    let to = target::destination(service.base.clone(), b"")?;
    Ok(Destination { service: Some(service.name.clone()), ..to })
}
