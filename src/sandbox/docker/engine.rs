//! Calling Docker's API, which Podman also serves.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use nix::sys::socket::SockProtocol;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::{UnixDatagram, UnixStream};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::domain::excerpt;
use crate::sandbox::netlink;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE: usize = 64 << 20;
/// In Docker's words and in Podman's.
const EVENTS: [&str; 9] =
    ["start", "die", "died", "destroy", "remove", "rename", "cleanup", "connect", "disconnect"];

pub struct Engine {
    socket: PathBuf,
    pub is_podman: bool,
    events: AbortOnDropHandle<()>,
}

impl Engine {
    /// `changed` is notified whenever a container comes or goes, and when the engine does.
    pub async fn connect(socket: &Path, changed: Arc<Notify>) -> Result<Self> {
        let filters = json!({ "type": ["container", "network"], "event": EVENTS }).to_string();
        let query = String::from_iter(form_urlencoded::byte_serialize(filters.as_bytes()));
        let target = format!("/events?filters={query}");
        let (head, mut body) = open(socket, Method::GET, &target, None).await?.into_parts();
        let is_podman = head.headers.contains_key("libpod-api-version");
        let follow = async move {
            let events = async {
                while let Some(Ok(_)) = body.frame().await {
                    changed.notify_one();
                }
            };
            tokio::select! {
                () = events => {}
                // Its events come a quarter of a second late.
                Ok(()) = follow_links(&changed), if is_podman => {}
            }
            changed.notify_one();
        };
        Ok(Self {
            socket: socket.into(),
            is_podman,
            events: AbortOnDropHandle::new(tokio::spawn(follow)),
        })
    }

    pub fn is_connected(&self) -> bool {
        !self.events.is_finished()
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T> {
        let body = read(open(&self.socket, Method::GET, target, None).await?.into_body()).await?;
        serde_json::from_slice(&body)
            .with_context(|| format!("cannot read the response to {target}"))
    }

    pub(super) async fn post(&self, target: &str, body: Option<Value>) -> Result<()> {
        open(&self.socket, Method::POST, target, body).await.map(drop)
    }
}

/// Notifies whenever one of the host's links changes. It returns only with an error.
async fn follow_links(changed: &Notify) -> std::io::Result<()> {
    let socket = netlink::subscribe(SockProtocol::NetlinkRoute, libc::RTNLGRP_LINK)?;
    // `recv` is the same for every family of socket.
    let socket = UnixDatagram::from_std(socket.into())?;
    loop {
        match socket.recv(&mut [0]).await {
            Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return Err(error),
            _ => changed.notify_one(),
        }
    }
}

async fn open(
    socket: &Path,
    method: Method,
    target: &str,
    body: Option<Value>,
) -> Result<Response<Incoming>> {
    let body = Full::new(Bytes::from(body.map(|json| json.to_string()).unwrap_or_default()));
    let request = (Request::builder().method(method).uri(target))
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, "application/json")
        .body(body)?;
    let send = async {
        let stream = TokioIo::new(UnixStream::connect(socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        anyhow::Ok(sender.send_request(request).await?)
    };
    let response = (timeout(TIMEOUT, send).await.unwrap_or_else(|late| Err(late.into())))
        .with_context(|| format!("cannot reach {}", socket.display()))?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let failure: Value =
        serde_json::from_slice(&read(response.into_body()).await?).unwrap_or_default();
    let message = excerpt(failure["message"].as_str().unwrap_or_default(), 300);
    bail!("{} responded with {status}: {message}", socket.display())
}

async fn read(body: Incoming) -> Result<Bytes> {
    let whole = timeout(TIMEOUT, Limited::new(body, MAX_RESPONSE).collect()).await?;
    Ok(whole.map_err(|error| anyhow!(error))?.to_bytes())
}
