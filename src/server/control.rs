//! The admin and metrics listeners. They stay up through a drain.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use axum::Router;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::listeners::Listeners;
use super::{Node, state};
use crate::admin::{self, Control, SharedTokens};
use crate::domain::{Actor, ReloadTrigger, Time};
use crate::sandbox::firewall::FirewallStatus;
use crate::scheduler::{self, abortable};
use crate::session::PendingConnections;
use crate::socket::{self, Socket};

/// For each listener. One more aborts the oldest.
const MAX_CONNECTIONS: usize = 8192;
/// For a handshake, and for the head of the next request.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

impl Control for Node {
    fn reload(&self, actor: Actor) -> BoxFuture<'_, Result<(), String>> {
        Node::reload(self, actor, ReloadTrigger::Api)
            .map(|outcome| outcome.map_err(|error| format!("{error:#}")))
            .boxed()
    }

    fn is_ready(&self) -> bool {
        !self.shared.stop.is_triggered()
            && self.proxy().sessions.check_lease(Time::now()).is_ok()
            && FirewallStatus::current_problem().is_none()
    }

    fn listeners(&self) -> BTreeMap<String, SocketAddr> {
        self.addresses.clone()
    }
}

pub async fn serve(
    node: &Arc<Node>,
    listeners: &mut Listeners,
    owner: Option<Actor>,
) -> anyhow::Result<()> {
    let proxy = node.proxy();
    let config = &proxy.sessions.config().clone().config;
    if let Some(listener) = listeners.tcp.remove("admin") {
        let (vault, folder) = (&proxy.vault, &config.state_dir);
        let full =
            state::key(vault, config.admin_token.as_ref(), &folder.join("admin.token")).await?;
        let read_only =
            state::key(vault, config.admin_read_token.as_ref(), &folder.join("admin-read.token"))
                .await?;
        let router =
            admin::router(proxy.clone(), SharedTokens { full, read_only, owner }, node.clone());
        accept(listener, router, node.admin_tls.clone())?;
    }
    if let Some(listener) = listeners.tcp.remove("metrics") {
        accept(listener, admin::metrics_router(proxy.clone(), node.clone()), Arc::default())?;
    }
    Ok(())
}

fn accept(
    listener: std::net::TcpListener,
    router: Router,
    tls: Arc<ArcSwapOption<ServerConfig>>,
) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    socket::tune((&listener).into())?;
    let (listener, pending) =
        (TcpListener::from_std(listener)?, PendingConnections::new(MAX_CONNECTIONS));
    tokio::spawn(async move {
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                tokio::time::sleep(super::workers::ACCEPT_BACKOFF).await;
                continue;
            };
            let (service, tls, pending) =
                (TowerToHyperService::new(router.clone()), tls.load_full(), pending.clone());
            tokio::spawn(abortable(async move {
                let _slot = pending.enter(from.ip(), scheduler::current());
                let mut socket = Socket::new(stream);
                if let Some(config) = tls {
                    let handshake = timeout(READ_TIMEOUT, socket::tls::accept(socket, config));
                    let Ok(Ok(secured)) = handshake.await else { return };
                    socket = secured;
                }
                let service = service_fn(|mut request| {
                    request.extensions_mut().insert(from);
                    service.call(request)
                });
                let mut server = http1::Builder::new();
                server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
                let _ = server.serve_connection(TokioIo::new(socket), service).await;
            }));
        }
    });
    Ok(())
}
