//! The admin API and its console, and the metrics listener.

mod access;
pub mod audit;
mod console;
pub mod credentials;
mod history;
mod input;
mod metrics;
pub mod node;
mod openapi;
pub mod pools;
mod prices;
mod problem;
mod process;
pub mod sessions;
pub mod usage;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::routing::{get, post};
use axum::{Router, middleware};
use futures_util::future::BoxFuture;

pub use access::AdminTokens;
pub use metrics::metrics_router;
pub use problem::{Failure, Problem};

use crate::exchange::ProxyState;
use history::History;

/// What only the server that runs the listeners can know or do.
pub trait Control: Send + Sync {
    /// Done once the new config is in force. The error lists its mistakes.
    fn reload(&self) -> BoxFuture<'_, Result<(), String>>;
    fn is_ready(&self) -> bool;
    fn listeners(&self) -> BTreeMap<String, SocketAddr>;
}

struct Admin {
    proxy: Arc<ProxyState>,
    control: Arc<dyn Control>,
    history: Arc<History>,
}

type Api = axum::extract::State<Arc<Admin>>;
type ApiResult<T> = Result<axum::Json<T>, Problem>;

/// Must be called on a runtime, where it starts to keep the console's history.
pub fn router(proxy: Arc<ProxyState>, tokens: AdminTokens, control: Arc<dyn Control>) -> Router {
    let history = History::start(proxy.telemetry.clone());
    let api = Router::new()
        .route(
            "/v1/sessions",
            get(sessions::list).post(credentials::create).delete(sessions::end_all),
        )
        .route(
            "/v1/sessions/{id}",
            get(sessions::show).patch(sessions::update).delete(sessions::end),
        )
        .route("/v1/sessions/{id}/env", get(credentials::show))
        .route("/v1/sessions/{id}/rotate", post(credentials::rotate))
        .route("/v1/sessions/{id}/keepalive", post(sessions::keepalive))
        .route("/v1/pools", get(pools::list))
        .route("/v1/pools/{name}", get(pools::show).put(pools::put))
        .route("/v1/usage", get(usage::ledger))
        .route("/v1/usage/report", get(usage::report))
        .route("/v1/prices", get(prices::show))
        .route("/v1/audit", get(audit::follow))
        .route("/v1/status", get(node::status))
        .route("/v1/history", get(history::samples))
        .route("/v1/refused", get(node::refused))
        .route("/v1/secrets", get(node::secrets))
        .route("/v1/reload", post(node::reload))
        .method_not_allowed_fallback(async || Problem::wrong_method())
        .fallback(async || Problem::not_found("there is no such call: see /openapi.json"))
        .layer(middleware::from_fn_with_state(Arc::new(tokens), access::check))
        .with_state(Arc::new(Admin { proxy, control, history }));
    (api.merge(console::router()))
        .route("/openapi.json", get(openapi::document))
        .layer(middleware::map_response(access::harden))
}
