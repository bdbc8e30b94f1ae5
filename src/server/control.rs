//! The admin and metrics listeners. They stay up through a drain, unless another process has them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use axum::Router;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::HeaderValue;
use http::header::CONNECTION;
use http_body::Body;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::listeners::Listeners;
use super::runs::{RECENT_LINES, local_user};
use super::{Node, state};
use crate::admin::{self, Control, SharedTokens};
use crate::domain::{Actor, ReloadTrigger, Secret, Time};
use crate::ingress::Stop;
use crate::sandbox::firewall::FirewallStatus;
use crate::scheduler::{self, abortable};
use crate::session::PendingConnections;
use crate::socket::{self, Socket};

/// For each listener. One more aborts the oldest.
const MAX_CONNECTIONS: usize = 8192;
/// For a handshake, and for the head of the next request.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const LAST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

impl Control for Node {
    fn reload(&self, actor: Actor) -> BoxFuture<'_, Result<(), String>> {
        Node::reload(self, actor, ReloadTrigger::Api)
            .map(|outcome| outcome.map_err(|error| format!("{error:#}")))
            .boxed()
    }

    fn reload_error(&self) -> Option<String> {
        self.reload_error.lock().clone()
    }

    fn is_ready(&self) -> bool {
        let sessions = &self.proxy().sessions;
        (self.replaced.is_triggered() || !self.shared.stop.is_triggered())
            && sessions.check_lease(Time::now()).is_ok()
            // Only at the start: without the API server, a node still serves those who have tokens.
            && sessions.has_watched_all()
            && FirewallStatus::current_problem().is_none()
    }

    fn listeners(&self) -> BTreeMap<String, SocketAddr> {
        self.addresses.clone()
    }
}

pub async fn serve(
    node: &Arc<Node>,
    listeners: &mut Listeners,
    runs_token: Option<Secret>,
) -> anyhow::Result<()> {
    let proxy = node.proxy();
    let config = &proxy.sessions.config().clone().config;
    if let Some(listener) = listeners.tcp.remove("admin") {
        let (vault, folder) = (&proxy.vault, &config.state_dir);
        let (tokens, audit_file) = match runs_token {
            Some(full) => {
                let (read_only, owner) = (state::random_key(), Some(local_user()));
                (SharedTokens { full, read_only, owner }, Some(folder.join(RECENT_LINES)))
            }
            None => {
                let [full, read_only] =
                    ["admin.token", "admin-read.token"].map(|it| folder.join(it));
                let full = state::key(vault, config.admin_token.as_ref(), &full).await?;
                let read_only =
                    state::key(vault, config.admin_read_token.as_ref(), &read_only).await?;
                (SharedTokens { full, read_only, owner: None }, config.audit.clone())
            }
        };
        let router = admin::router(proxy.clone(), tokens, node.clone(), audit_file);
        accept(node, listener, router, node.admin_tls.clone())?;
    }
    if let Some(listener) = listeners.tcp.remove("metrics") {
        accept(node, listener, admin::metrics_router(proxy.clone(), node.clone()), Arc::default())?;
    }
    Ok(())
}

fn accept(
    node: &Node,
    listener: std::net::TcpListener,
    router: Router,
    tls: Arc<ArcSwapOption<ServerConfig>>,
) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    socket::tune((&listener).into())?;
    let (listener, pending) =
        (TcpListener::from_std(listener)?, PendingConnections::new(MAX_CONNECTIONS));
    let (replaced, connections) = (node.replaced.clone(), node.undrained.clone());
    tokio::spawn(async move {
        loop {
            let accepted = tokio::select! {
                biased;
                () = replaced.triggered() => return,
                accepted = listener.accept() => accepted,
            };
            let Ok((stream, from)) = accepted else {
                tokio::time::sleep(super::workers::ACCEPT_BACKOFF).await;
                continue;
            };
            let (router, tls) = (router.clone(), tls.load_full());
            let (pending, replaced) = (pending.clone(), replaced.clone());
            connections.spawn(abortable(async move {
                let _slot = pending.enter(from.ip(), scheduler::current());
                let mut socket = Socket::new(stream);
                if let Some(config) = tls {
                    let handshake = timeout(READ_TIMEOUT, socket::tls::accept(socket, config));
                    let Ok(Ok(secured)) = handshake.await else { return };
                    socket = secured;
                }
                serve_connection(socket, from, router, &replaced).await;
            }));
        }
    });
    Ok(())
}

/// After an upgrade, each client is made to connect again, and so reaches the new process.
async fn serve_connection(socket: Socket, from: SocketAddr, router: Router, replaced: &Stop) {
    let (router, is_streaming) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(from);
        router.call(request).map_ok(|mut response| {
            is_streaming.store(response.body().size_hint().exact().is_none(), Relaxed);
            if replaced.is_triggered() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        })
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
    let mut connection = pin!(server.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        _ = &mut connection => return,
        () = replaced.triggered() => {}
    }
    // Closing at once would fail a request that is on its way. A followed stream has no end to wait for.
    while timeout(LAST_REQUEST_TIMEOUT, &mut connection).await.is_err()
        && !is_streaming.load(Relaxed)
    {
        connection.as_mut().graceful_shutdown();
    }
}
