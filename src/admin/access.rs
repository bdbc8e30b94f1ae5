//! The check before each route, and what a browser may do with the responses.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use http::{HeaderValue, header};

use super::caller::Caller;
use super::input::check_query;
use super::permission::Permission;
use super::routes::Route;
use super::{Admin, Problem, console};

/// No markup can be made from text, and nothing is loaded from, or sent to, another origin.
static CONTENT_POLICY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "default-src 'none'; script-src 'self' '{}'; style-src 'self'; img-src 'self'; \
        connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
        require-trusted-types-for 'script'; trusted-types 'none'",
        console::import_map_hash()
    )
});

/// Adds a route behind the check of its permission.
pub fn guarded(router: Router<Arc<Admin>>, mut route: Route) -> Router<Arc<Admin>> {
    let (handler, permission, parameters) = (route.handler, route.permission, route.query_names());
    let guard = from_fn_with_state((permission, parameters.into()), authorize);
    let (path, method, _) = route.operation();
    let method = method.try_into().expect("axum knows the methods of `Route::operation`");
    router.route(path, handler(method).route_layer(guard))
}

async fn authorize(
    State((permission, parameters)): State<(Permission, Arc<[String]>)>,
    caller: Caller,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    permission.check(&caller)?;
    check_query(request.uri(), &parameters)?;
    Ok(next.run(request).await)
}

pub async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY.as_str()),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}
