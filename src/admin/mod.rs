//! The admin API and its console, and the metrics listener.

mod access;
pub mod approvals;
pub mod audit;
mod authenticate;
mod caller;
mod captures;
mod console;
pub mod credentials;
mod decisions;
pub mod events;
mod failed_logins;
pub mod grants;
mod history;
mod input;
pub mod logins;
mod metrics;
pub mod node;
mod openapi;
mod permission;
pub mod pools;
mod prices;
mod problem;
mod process;
mod refused;
mod routes;
mod secrets;
pub mod sessions;
mod span;
pub mod tokens;
pub mod usage;
pub mod watchers;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use axum::routing::get;
use axum::{Json, Router, middleware};
use futures_util::future::BoxFuture;

pub use authenticate::SharedTokens;
pub use metrics::metrics_router;
pub use openapi::document;
pub use problem::{Failure, Problem};

use crate::domain::{Actor, Time};
use crate::exchange::ProxyState;
use authenticate::{OpenStreams, authenticate};
use failed_logins::FailedLogins;
use history::History;

/// What only the server that runs the listeners can know or do.
pub trait Control: Send + Sync {
    /// Done once the new config is in force. The error lists its mistakes.
    fn reload(&self, actor: Actor) -> BoxFuture<'_, Result<(), String>>;
    /// Why the last reload failed, if it did.
    fn reload_error(&self) -> Option<String>;
    fn is_ready(&self) -> bool;
    fn listeners(&self) -> BTreeMap<String, SocketAddr>;
}

/// Anyone may ask for it, so it is built only once.
static DOCUMENT: LazyLock<serde_json::Value> = LazyLock::new(document);

struct Admin {
    proxy: Arc<ProxyState>,
    control: Arc<dyn Control>,
    history: Arc<History>,
    tokens: SharedTokens,
    streams: OpenStreams,
    audit_file: Option<PathBuf>,
    started_at: Time,
}

type Api = axum::extract::State<Arc<Admin>>;
type ApiResult<T> = Result<axum::Json<T>, Problem>;

/// Must be called on a runtime, where it starts to keep the console's history.
pub fn router(
    proxy: Arc<ProxyState>,
    tokens: SharedTokens,
    control: Arc<dyn Control>,
    audit_file: Option<PathBuf>,
) -> Router {
    let logins = FailedLogins::start(proxy.store.clone());
    let history = History::start(proxy.telemetry.clone());
    let admin = Arc::new(Admin {
        proxy,
        control,
        history,
        tokens,
        streams: OpenStreams::default(),
        audit_file,
        started_at: Time::now(),
    });
    let api = (routes::all().into_iter().fold(Router::new(), access::guarded))
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .fallback(async || Problem::not_found("there is no such call: see /openapi.json"))
        .layer(middleware::from_fn_with_state(admin.clone(), authenticate))
        .layer(middleware::from_fn_with_state(logins, failed_logins::count))
        .with_state(admin);
    (api.merge(console::router()))
        .route("/openapi.json", get(async || Json(&*DOCUMENT)))
        .layer(middleware::map_response(access::harden))
}
