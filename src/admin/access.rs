//! Who may call the API, and what a browser may do with the responses.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use http::{HeaderMap, HeaderValue, header};

use super::caller::Caller;
use super::permission::Permission;
use super::routes::Route;
use super::{Admin, Api, Problem};
use crate::domain::{Actor, Role, Secret, TokenScope};

/// No markup can be made from text, and nothing is loaded from, or sent to, another origin.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

pub struct AdminTokens {
    pub full: Secret,
    pub read_only: Secret,
}

impl AdminTokens {
    fn caller(&self, token: &[u8]) -> Option<Caller> {
        let (name, role) = match token {
            token if self.full.is(token) => ("admin.token", Role::Admin),
            token if self.read_only.is(token) => ("admin-read.token", Role::Viewer),
            _ => return None,
        };
        let actor = Actor::Token { name: name.into() };
        Some(Caller { actor, role, scope: TokenScope::default() })
    }
}

pub async fn authenticate(api: Api, mut request: Request, next: Next) -> Result<Response, Problem> {
    let caller = bearer(request.headers()).and_then(|token| api.tokens.caller(token));
    request.extensions_mut().insert(caller.ok_or_else(Problem::unauthorized)?);
    Ok(next.run(request).await)
}

/// Adds a route behind the check of its permission.
pub fn guarded(router: Router<Arc<Admin>>, mut route: Route) -> Router<Arc<Admin>> {
    let (handler, guard) = (route.handler, from_fn_with_state(route.permission, authorize));
    let (path, method, _) = route.operation();
    let method = method.try_into().expect("axum knows the methods of `Route::operation`");
    router.route(path, handler(method).route_layer(guard))
}

async fn authorize(
    State(permission): State<Permission>,
    caller: Caller,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    permission.check(&caller)?;
    Ok(next.run(request).await)
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = token.trim();
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty()).then_some(token.as_bytes())
}

pub async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}
