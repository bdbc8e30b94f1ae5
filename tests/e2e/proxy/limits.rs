//! Each session has its share, and no more.

mod descriptors;
mod memory;
mod reports;

use super::*;

#[test]
fn a_session_at_its_connection_limit_reads_why_and_others_go_on() {
    in_world(async |world| {
        endless(world, &["api.test"]).await;
        let scene = Scene::new(world, "max_connections = 2").await;
        let client = scene.client(Way::Transparent);
        let call = || request("GET https://api.test/", &[], "");
        let open = [open_stream(&client, call()).await, open_stream(&client, call()).await];
        for client in scene.clients(&EVERY_WAY) {
            let reply = client.send(call()).await.expect(429);
            assert!(reply.text().contains("max_connections"), "{reply:?}");
        }
        let neighbour = scene.postern.session(json!({ "profile": "default" })).await;
        let _theirs =
            open_stream(&scene.postern.client(Way::Connect).session(&neighbour), call()).await;
        drop(open);
        eventually("a free seat", async || client.open(call()).await.unwrap().status() == 200)
            .await;
    });
}

#[test]
fn streams_and_the_request_rate_are_limited() {
    in_world(async |world| {
        endless(world, &["api.test"]).await;
        let scene = Scene::new(world, "max_connections = 1").await;
        let mut connection =
            scene.client(Way::Transparent).http2(true).connect("https://api.test/").await.unwrap();
        let mut open = async |count: usize| {
            let mut answers = Vec::new();
            for _ in 0..count {
                answers.push(
                    connection.open(request("GET https://api.test/", &[], "")).await.unwrap(),
                );
            }
            answers
        };
        let answers = open(5).await;
        assert_eq!(
            answers.iter().map(|it| it.status().as_u16()).collect::<Vec<_>>(),
            [200, 200, 200, 200, 429]
        );

        scene.reload("requests_per_second = 1").await;
        let answers = open(20).await;
        assert_eq!(answers[0].status(), 200);
        assert!(answers.iter().any(|it| it.status() == 429 && it.headers()["retry-after"] == "1"));
    });
}

#[test]
fn a_huge_head_is_refused() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let scene = Scene::new(world, "").await;
        let client = scene.client(Way::Transparent);
        client
            .send(request("GET https://api.test/", &[("cookie", &"a".repeat(60_000))], ""))
            .await
            .expect(200);
        for headers in [format!("X: {}\r\n", "a".repeat(1 << 20)), "X: a\r\n".repeat(3000)] {
            let stream = client.stream("https://api.test/").await.unwrap();
            let answer =
                raw(stream, format!("GET / HTTP/1.1\r\nHost: api.test\r\n{headers}\r\n")).await;
            assert!(answer.starts_with("HTTP/1.1 431"), "{answer}");
        }
        assert_eq!(origin.seen().len(), 1);
        scene.postern.audited(json!({ "code": "too_large" })).await;
    });
}

#[test]
fn a_compression_bomb_in_an_inspected_body_is_refused() {
    in_world(async |world| {
        let origin = world.origin(&["mcp.test"], ok).await;
        let scene = Scene::new(world, "allow = [\"mcp.test\"]\nmcp_tools = [\"search\"]").await;
        // One JSON string of 10 GB, so that its size is the only thing wrong with the body.
        let frame = |text: &[u8]| zstd::encode_all(text, 3).unwrap();
        let string = frame(&[b'a'; 1 << 20]).repeat(10_000);
        let bomb = [frame(b"{\"a\":\""), string, frame(b"\"}")].concat();
        let headers = [("content-type", "application/json"), ("content-encoding", "zstd")];
        let reply = scene
            .client(Way::Transparent)
            .send(request("POST https://mcp.test/", &headers, bomb))
            .await;
        reply.expect_refusal("too_large");
        assert_eq!(origin.connections(), 0);
    });
}

/// A Postern that logs little, the session under test, and a neighbour's client.
struct Crowd {
    postern: Postern,
    neighbour: Client,
    resident_at_start: usize,
}

impl Crowd {
    /// `settings` are the config's first lines, and `profile` continues the profile. `runner` is a
    /// command that runs Postern.
    async fn start(world: &World, settings: &str, profile: &str, runner: &[&str]) -> Self {
        world.origin(&["open.test"], ok).await;
        let config = format!(
            r#"{settings}
            workers = 2
            service.anthropic = {{ preset = "anthropic", secret = "env:KEY" }}
            price.m = {{ input = 1, output = 10 }}
            [profile.default]
            services = ["anthropic"]
            allow = ["open.test", "files.test"]
            {profile}"#
        );
        let mut postern = world.stopped_postern(&config);
        if let [program, arguments @ ..] = runner {
            postern.serve = world.command(program);
            postern.serve.args(arguments).args([POSTERN, "serve", "--config"]);
            let path = postern.config_path();
            postern.serve.arg(path);
        }
        postern.serve.env("KEY", SECRET);
        postern.start().await;
        let sandbox = world.sandbox().await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let neighbour = sandbox.client(Way::Transparent);
        let mut crowd = Self { postern, neighbour, resident_at_start: 0 };
        crowd.assert_neighbour_is_served().await;
        crowd.resident_at_start = crowd.status("VmRSS:");
        crowd
    }

    /// A new session, and its client.
    async fn join(&self, world: &World) -> (Session, Client) {
        let sandbox = world.sandbox().await;
        let session = self.postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        (session, sandbox.client(Way::Transparent))
    }

    async fn assert_neighbour_is_served(&self) {
        for http2 in [false, true] {
            let client = self.neighbour.clone().http2(http2);
            soon("the neighbour's response", client.get("https://open.test/")).await.expect(200);
        }
    }

    #[track_caller]
    fn assert_peak_is_within_twice(&mut self, mebibytes: usize) {
        let growth = (self.status("VmHWM:") - self.resident_at_start) >> 10;
        println!("the peak was {growth} MiB above the start, with a limit of {mebibytes} MiB");
        assert!(growth <= 2 * mebibytes);
    }

    /// Waits until the memory that is counted has stopped changing.
    async fn settle(&self) {
        let used = async || self.postern.metric("postern_memory_used_bytes", &[]).await;
        eventually("the memory to stop growing", async || {
            let before = used().await;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            before == used().await
        })
        .await;
    }

    /// In KiB.
    fn status(&mut self, name: &str) -> usize {
        let status = format!("/proc/{}/status", self.postern.process().id());
        let status = std::fs::read_to_string(status).unwrap();
        status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

/// An HTTP/2 connection on which a stream that is not read stalls no other.
async fn multiplexed(client: &Client, url: &str) -> h2::client::SendRequest<bytes::Bytes> {
    try_multiplexed(client, url).await.unwrap()
}

async fn try_multiplexed(
    client: &Client,
    url: &str,
) -> anyhow::Result<h2::client::SendRequest<bytes::Bytes>> {
    let stream = client.clone().http2(true).stream(url).await?;
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(16 << 10).initial_connection_window_size(1 << 30);
    builder.data_frame_budget(1 << 30);
    let (sender, connection) = builder.handshake(stream).await?;
    tokio::spawn(connection);
    Ok(sender)
}

fn head_only(line: &str, headers: &[(&str, &str)]) -> http::Request<()> {
    request(line, headers, "").map(drop)
}
