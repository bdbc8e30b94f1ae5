//! The request path, through each way in.

mod api;
mod compat;
mod dns;
mod guards;
mod issuers;
mod lifecycle;
mod limits;
mod manual;
mod places;
mod saving;
mod scrub;
mod semantics;
mod sessions;
mod socks;
mod streams;
mod swap;
mod tunnels;
mod upgrades;
mod upstreams;
mod watched;
mod websockets;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

/// It has characters that percent- and JSON-escaping change.
const SECRET: &str = "sk-live/Canary+9f3aB7c1D2e4F6a8=";

/// The profile comes last, so that a test can add keys to it.
const CONFIG: &str = r#"
[service.api]
hosts = ["api.test"]
secret = "env:API_KEY"
credential = ["Authorization: Bearer {}", "X-Api-Key: {}", "?key={}"]

[profile.default]
services = ["api"]
"#;

type TlsStream = tokio_rustls::server::TlsStream<tokio::net::TcpStream>;

const INTERCEPTING: [Way; 2] = [Way::Transparent, Way::Connect];
const EVERY_WAY: [Way; 3] = [Way::Transparent, Way::Connect, Way::Gateway("api")];

/// A Postern, and a sandbox with a session.
struct Scene {
    postern: Postern,
    sandbox: Sandbox,
    session: Session,
}

impl Scene {
    async fn new(world: &World, more_config: &str) -> Self {
        let env = [("API_KEY", SECRET), ("POSTERN_LOG", "trace")];
        let postern = world.postern_with(&format!("{CONFIG}{more_config}"), &env).await;
        let sandbox = world.sandbox().await;
        let session = postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        Self { postern, sandbox, session }
    }

    fn client(&self, way: Way) -> Client {
        self.sandbox.client(way).session(&self.session)
    }

    /// A client for each of these ways, in both versions of HTTP.
    fn clients(&self, ways: &[Way]) -> Vec<Client> {
        ways.iter().flat_map(|way| [false, true].map(|h2| self.client(*way).http2(h2))).collect()
    }

    /// A request that carries the placeholder.
    fn keyed(&self, line: &str, body: impl Into<bytes::Bytes>) -> http::Request<Body> {
        request(line, &[("authorization", &self.session.bearer("api"))], body)
    }

    async fn reload(&self, more_config: &str) {
        self.postern.reload(&format!("{CONFIG}{more_config}")).await.expect(200);
    }

    async fn admin(&self, method: &str, suffix: &str, body: Value) -> Reply {
        self.postern.admin(method, &format!("/v1/sessions/{}{suffix}", self.session.id), body).await
    }
}

/// Sends bytes as they are, and gives all that comes back until the connection ends.
async fn raw(mut stream: impl Io, bytes: impl AsRef<[u8]>) -> String {
    stream.write_all(bytes.as_ref()).await.unwrap();
    stream.flush().await.unwrap();
    let mut answer = Vec::new();
    soon("the connection's end", stream.read_to_end(&mut answer)).await.ok();
    String::from_utf8_lossy(&answer).into()
}

async fn read_head(stream: &mut impl Io) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(soon("a head", stream.read_u8()).await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

async fn next_chunk(body: &mut hyper::body::Incoming) -> hyper::Result<Option<bytes::Bytes>> {
    let frame = soon("a piece of the body", http_body_util::BodyExt::frame(body)).await;
    Ok(frame.transpose()?.and_then(|frame| frame.into_data().ok()))
}

/// An origin whose answers send one piece and then stay open.
async fn endless(world: &World, names: &[&str]) -> Origin {
    let answer = |_| async {
        let (sender, body) = channel();
        tokio::spawn(async move {
            sender.send("first\n").await;
            sender.closed().await;
        });
        http::Response::new(body)
    };
    world.streaming_origin(names, answer).await
}

async fn open_stream(client: &Client, request: http::Request<Body>) -> hyper::body::Incoming {
    let mut body = client.open(request).await.unwrap().into_body();
    assert_eq!(next_chunk(&mut body).await.unwrap().unwrap(), "first\n");
    body
}
