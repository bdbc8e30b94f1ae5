//! One number bounds what a session can make the node hold.

use bytes::Bytes;
use futures_util::future::{join_all, select_all};
use h2::RecvStream;
use h2::client::{ResponseFuture, SendRequest};
use http_body_util::BodyExt;

use super::*;

const MESSAGES: &str = "POST https://api.anthropic.com/v1/messages";
/// A call whose prompt is 20 MiB of one letter.
const BROTLI_CALL: &str = "cfffff7f00046a73a95fb65a3ed58521cc3659b00c840d38113f5a47da70211b3c64665d28d7cd1eea9dbc88c244fc5dae1bb995ddc4416be006b157288c27b8dfddff8b481601000190eceb1229510e0b20fffd8f0c";
const LIMIT_32: &str = "max_memory = \"32 MiB\"";

/// Each response is as many chunks of 64 KiB as its path says.
async fn files(world: &World) -> Origin {
    static CHUNK: [u8; 64 << 10] = [b'a'; 64 << 10];
    let answer = async |request: http::Request<hyper::body::Incoming>| {
        let (sender, body) = channel();
        let chunks: usize = request.uri().path()[1..].parse().unwrap();
        tokio::spawn(async move {
            for _ in 0..chunks {
                if !sender.send(&CHUNK[..]).await {
                    return;
                }
            }
        });
        http::Response::new(body)
    };
    world.streaming_origin(&["files.test"], answer).await
}

async fn provider(world: &World) {
    let answer = async |request: http::Request<hyper::body::Incoming>| {
        let mut body = request.into_body();
        while let Some(Ok(_)) = body.frame().await {}
        let usage = json!({ "usage": { "input_tokens": 1, "output_tokens": 1 } });
        respond(200, &[("content-type", "application/json")], usage.to_string())
    };
    world.streaming_origin(&["api.anthropic.com"], answer).await;
}

async fn send(sender: &SendRequest<Bytes>, head: http::Request<()>, body: Bytes) -> ResponseFuture {
    let mut sender = sender.clone().ready().await.unwrap();
    let (response, mut stream) = sender.send_request(head, false).unwrap();
    stream.send_data(body, true).unwrap();
    response
}

/// Starts 256 downloads on each of `connections`.
async fn start_downloads(
    client: &Client,
    connections: usize,
    chunks: usize,
) -> Vec<ResponseFuture> {
    let (line, mut responses) = (format!("GET https://files.test/{chunks}"), Vec::new());
    for _ in 0..connections {
        // A session that is past its limit gets no new connection.
        let Ok(sender) = try_multiplexed(client, "https://files.test/").await else { break };
        for _ in 0..256 {
            let sent = sender.clone().send_request(head_only(&line, &[]), true);
            responses.extend(sent.map(|(response, _)| response));
        }
    }
    responses
}

/// Gives the bodies of those that were not refused.
async fn download(client: &Client, connections: usize, chunks: usize) -> Vec<RecvStream> {
    let responses = start_downloads(client, connections, chunks).await;
    let responses = join_all(responses).await.into_iter().flatten();
    responses.filter(|it| it.status() == 200).map(http::Response::into_body).collect()
}

async fn length_of(mut body: RecvStream) -> usize {
    let mut length = 0;
    while let Some(chunk) = body.data().await.transpose().unwrap() {
        length += chunk.len();
        body.flow_control().release_capacity(chunk.len()).unwrap();
    }
    length
}

#[test]
fn downloads_that_are_never_read_stay_within_the_limit() {
    for protocol in ["h2", "http/1.1"] {
        in_world(async |world| {
            files(world).await.set_tls(world.ca.issue(&["files.test"]).acceptor(&[protocol]));
            let patient = "upstream.connect_timeout = \"2m\"";
            let mut crowd = Crowd::start(world, patient, "", &[]).await;
            let unread = download(&crowd.join(world).await.1, 8, 256).await;
            assert!(unread.len() > 1000, "{}", unread.len());
            crowd.settle().await;
            crowd.assert_neighbour_is_served().await;
            crowd.assert_peak_is_within_twice(256);
            assert_eq!(crowd.postern.metric("postern_sessions_short_of_memory", &[]).await, 1.0);
            drop(unread);
            eventually("the memory to be given back", async || {
                crowd.postern.metric("postern_memory_largest_session_bytes", &[]).await < 8e6
            })
            .await;
        });
    }
}

#[test]
fn many_such_sessions_stay_within_the_nodes_limit_and_a_neighbour_is_served() {
    in_world(async |world| {
        files(world).await;
        let mut crowd = Crowd::start(world, "max_memory = \"128 MiB\"", "", &[]).await;
        let mut unread = Vec::new();
        for _ in 0..10 {
            // Past a session's share its upstream is not read, so some heads never arrive.
            unread.push(start_downloads(&crowd.join(world).await.1, 2, 256).await);
            crowd.settle().await;
        }
        assert!(crowd.postern.metric("postern_memory_used_bytes", &[]).await > 96e6);
        crowd.assert_neighbour_is_served().await;
        crowd.assert_peak_is_within_twice(128);
    });
}

#[test]
fn a_session_that_is_short_of_memory_can_read_its_downloads_in_any_order() {
    in_world(async |world| {
        files(world).await;
        let mut crowd = Crowd::start(world, "", LIMIT_32, &[]).await;
        let bodies = download(&crowd.join(world).await.1, 1, 8).await;
        assert!(bodies.len() > 200, "{}", bodies.len());
        crowd.settle().await;
        for body in bodies.into_iter().rev() {
            assert_eq!(soon("a download", length_of(body)).await, 8 << 16);
        }
        crowd.assert_peak_is_within_twice(32);
    });
}

#[test]
fn small_bodies_that_decode_to_large_ones_wait_their_turn() {
    in_world(async |world| {
        provider(world).await;
        let mut crowd = Crowd::start(world, "", "", &[]).await;
        let (session, client) = crowd.join(world).await;
        let sender = multiplexed(&client, "https://api.anthropic.com/").await;
        let headers = [("x-api-key", session.placeholder("anthropic")), ("content-encoding", "br")];
        let (body, mut calls) = (Bytes::from(hex::decode(BROTLI_CALL).unwrap()), Vec::new());
        for _ in 0..200 {
            calls.push(send(&sender, head_only(MESSAGES, &headers), body.clone()).await);
        }
        for _ in 0..3 {
            crowd.assert_neighbour_is_served().await;
            let (response, _, others) = select_all(calls).await;
            assert_eq!(response.unwrap().status(), 200);
            calls = others;
        }
        crowd.assert_peak_is_within_twice(256);
    });
}

#[test]
fn prompts_that_do_not_fit_together_all_go_through_and_one_that_never_could_is_told_why() {
    in_world(async |world| {
        provider(world).await;
        let mut crowd = Crowd::start(world, "", LIMIT_32, &[]).await;
        let (session, client) = crowd.join(world).await;
        let key = [("x-api-key", session.placeholder("anthropic"))];
        let turn = json!({ "role": "user", "content": "a".repeat(3 << 20) });
        let prompt = json!({ "model": "m", "max_tokens": 5, "messages": [turn] });
        let prompt = Bytes::from(prompt.to_string());
        // Over HTTP/1 they announce their length. Here over HTTP/2 they do not.
        let sender = multiplexed(&client, "https://api.anthropic.com/").await;
        let call = async |number: usize| match number % 2 {
            0 => client.send(request(MESSAGES, &key, prompt.clone())).await.status,
            _ => {
                let response = send(&sender, head_only(MESSAGES, &key), prompt.clone()).await;
                response.await.unwrap().status().as_u16()
            }
        };
        assert_eq!(join_all((0..24).map(call)).await, [200; 24]);
        crowd.assert_peak_is_within_twice(32);
        let waits = crowd.postern.metric("postern_resource_waits_total", &[("resource", "memory")]);
        assert!(waits.await > 0.0);

        let reply = client.send(request(MESSAGES, &key, vec![b' '; 30 << 20])).await;
        assert!(reply.expect_refusal("too_large").text().contains("max_memory"));
    });
}

#[test]
fn uploads_and_tiny_frames_wait_for_an_upstream_that_stalls() {
    in_world(async |world| {
        let (resume, resumed) = tokio::sync::watch::channel(false);
        let count_later = move |request: http::Request<hyper::body::Incoming>| {
            let mut resumed = resumed.clone();
            async move {
                resumed.wait_for(|resumed| *resumed).await.unwrap();
                let body = request.into_body().collect().await.unwrap().to_bytes();
                respond(200, &[("length", &body.len().to_string())], "")
            }
        };
        let origin = world.streaming_origin(&["files.test"], count_later).await;
        origin.set_tls(world.ca.issue(&["files.test"]).acceptor(&["http/1.1"]));
        let mut crowd = Crowd::start(world, "", LIMIT_32, &[]).await;
        let mut sender = multiplexed(&crowd.join(world).await.1, "https://files.test/").await;
        let put = || head_only("PUT https://files.test/", &[]);
        let (tiny, mut stream) = sender.send_request(put(), false).unwrap();
        (0..50_000).for_each(|sent| stream.send_data("a".into(), sent == 49_999).unwrap());
        let (body, mut uploads) = (Bytes::from(vec![0; 1 << 20]), vec![(tiny, 50_000)]);
        for _ in 0..100 {
            uploads.push((send(&sender, put(), body.clone()).await, body.len()));
        }
        eventually("all to start", async || origin.seen().len() == uploads.len()).await;
        crowd.settle().await;
        crowd.assert_neighbour_is_served().await;
        resume.send(true).unwrap();
        for (response, length) in uploads {
            let response = soon("an upload's end", response).await.unwrap();
            assert_eq!(response.headers()["length"], length.to_string());
        }
        crowd.assert_peak_is_within_twice(32);
    });
}

#[test]
fn large_heads_count_whether_or_not_they_end() {
    in_world(async |world| {
        let origin = endless(world, &["files.test"]).await;
        origin.set_tls(world.ca.issue(&["files.test"]).acceptor(&["http/1.1"]));
        let mut crowd = Crowd::start(world, "", "max_memory = \"16 MiB\"", &[]).await;
        let (cookie, mut open) = ("a".repeat(100_000), Vec::new());
        let (_, client) = crowd.join(world).await;
        for _ in 0..300 {
            let mut stream = client.stream("https://files.test/").await.unwrap();
            let head = format!("GET / HTTP/1.1\r\nHost: files.test\r\nCookie: {cookie}");
            stream.write_all(head.as_bytes()).await.and(stream.flush().await).ok();
            open.push(stream);
        }
        let refusal = crowd.postern.audited(json!({ "code": "rate_limited" })).await;
        assert!(refusal.to_string().contains("16 MiB of memory"), "{refusal}");
        crowd.assert_peak_is_within_twice(16);

        let (_, client) = crowd.join(world).await;
        let mut connection = client.http2(true).connect("https://files.test/").await.unwrap();
        let mut responses = Vec::new();
        for _ in 0..200 {
            let large = request("GET https://files.test/", &[("x", &cookie)], "");
            responses.push(connection.open(large).await.unwrap());
        }
        let served = responses.iter().filter(|response| response.status() == 200).count();
        assert!((10..110).contains(&served), "{served}");
        crowd.assert_neighbour_is_served().await;
    });
}

#[test]
fn a_small_call_that_would_parse_into_a_huge_tree_is_refused() {
    in_world(async |world| {
        let mut crowd = Crowd::start(world, "", LIMIT_32, &[]).await;
        let values = "{\"\":0},".repeat(500_000);
        let call = format!(r#"{{"service":"anthropic","method":"a","args":{{"a":[{values}0]}}}}"#);
        let call = request("POST https://postern.internal/api/proxy", &[], call);
        crowd.join(world).await.1.send(call).await.expect_refusal("too_large");
        crowd.assert_peak_is_within_twice(32);
    });
}

#[test]
fn what_was_found_in_a_body_counts_until_its_request_ends() {
    in_world(async |world| {
        endless(world, &["files.test"]).await;
        let crowd = Crowd::start(world, "", "max_memory = '8 MiB'\nmcp_tools = ['*']", &[]).await;
        let client = crowd.join(world).await.1.http2(true);
        let mut connection = client.connect("https://files.test/").await.unwrap();
        let call = |number| {
            let name = format!("{number:0>500}");
            json!({ "jsonrpc": "2.0", "method": "tools/call", "params": { "name": name } })
        };
        let (batch, mut open) = (Value::from_iter((0..1000).map(call)).to_string(), Vec::new());
        let largest =
            async || crowd.postern.metric("postern_memory_largest_session_bytes", &[]).await;
        for _ in 0..8 {
            let headers = [("content-type", "application/json")];
            let post = request("POST https://files.test/", &headers, batch.clone());
            open.push(connection.open(post).await.unwrap());
        }
        assert!(open.iter().all(|response| response.status() == 200));
        assert!(largest().await > 8.0 * 500_000.0);
    });
}

#[test]
fn a_request_that_was_sent_is_never_told_to_try_again_for_want_of_memory() {
    in_world(async |world| {
        let answer = async |request: http::Request<hyper::body::Incoming>| {
            let (sender, body) = channel();
            let coding = request.uri().path()[1..].to_owned();
            let start = match &*coding {
                "zstd" => zstd::encode_all(&b"a"[..], 1).unwrap(),
                _ => b"\x1f\x8b\x08\0\0\0\0\0\0\x03".into(),
            };
            tokio::spawn(async move {
                sender.send(start).await;
                sender.closed().await;
            });
            respond(200, &[("content-encoding", &coding)], "").map(|_| body)
        };
        world.streaming_origin(&["api.test"], answer).await;
        let scene = Scene::new(world, "max_memory = '8 MiB'").await;
        let client = scene.client(Way::Transparent);
        let post = |coding| request(&format!("POST https://api.test/{coding}"), &[], "");
        // Each gzip download takes about its window.
        let downloads = join_all((0..20).map(|_| client.open(post("gzip")))).await;
        assert!(downloads.iter().all(|it| it.as_ref().unwrap().status() == 200));
        let refusal = client.send(post("zstd")).await.expect_refusal("too_large");
        assert_eq!(refusal.header("x-should-retry"), Some("false"));
        drop(downloads);
        // A window of 8 MiB is past the limit, but within what a response may add.
        eventually("a response", async || client.open(post("zstd")).await.unwrap().status() == 200)
            .await;
    });
}

#[test]
fn unfinished_heads_without_a_token_do_not_shut_out_those_who_have_one() {
    in_world(async |world| {
        let crowd = Crowd::start(world, "max_memory = '64 MiB'", "", &[]).await;
        let session = crowd.postern.session(json!({ "profile": "default" })).await;
        let (stranger, proxy) = (world.sandbox().await, crowd.postern.address("proxy"));
        let (head, mut open) =
            (format!("GET / HTTP/1.1\r\nX: {}", "a".repeat(127 << 10)), Vec::new());
        for _ in 0..250 {
            open.push(stranger.connect(proxy).await.unwrap());
        }
        for stream in &mut open {
            stream.write_all(head.as_bytes()).await.ok();
        }
        crowd.settle().await;
        let args = json!({ "text": "a".repeat(3 << 20) });
        let call =
            json!({ "token": session.token, "service": "none", "method": "a", "args": args });
        for http2 in [true, false] {
            let client = crowd.postern.client(Way::Transparent).http2(http2);
            let call = request(&format!("POST http://{proxy}/api/proxy"), &[], call.to_string());
            let reply = soon("the response", client.send(call)).await;
            assert!(reply.text().contains("there is no service"), "{reply:?}");
        }
    });
}

#[test]
fn unfinished_bodies_on_one_connection_do_not_delay_a_body_that_has_its_token() {
    in_world(async |world| {
        let crowd = Crowd::start(world, "max_memory = '64 MiB'", "", &[]).await;
        let session = crowd.postern.session(json!({ "profile": "default" })).await;
        let url = format!("http://{}/api/proxy", crowd.postern.address("proxy"));
        let stranger = world.sandbox().await.connect(crowd.postern.address("proxy")).await;
        let (mut sender, connection) = h2::client::handshake(stranger.unwrap()).await.unwrap();
        let connection = tokio::spawn(connection);
        let mut open = Vec::new();
        for _ in 0..12 {
            sender = sender.ready().await.unwrap();
            let sent = sender.send_request(head_only(&format!("POST {url}"), &[]), false);
            let (response, mut body) = sent.unwrap();
            body.send_data(vec![b' '; 4_000_000].into(), false).unwrap();
            open.push((response, body));
        }
        let waits = [("resource", "memory")];
        eventually("the bodies to fill the memory", async || {
            crowd.postern.metric("postern_resource_waits_total", &waits).await > 0.0
        })
        .await;
        let args = json!({ "text": "a".repeat(3 << 20) });
        let call =
            json!({ "token": session.token, "service": "none", "method": "a", "args": args });
        let call = request(&format!("POST {url}"), &[], call.to_string());
        let reply = soon("the response", crowd.postern.client(Way::Transparent).send(call)).await;
        assert!(reply.text().contains("there is no service"), "{reply:?}");
        // They were aborted, and not waited out.
        soon("the stranger's connection to end", connection).await.unwrap().ok();
        assert!(
            crowd
                .postern
                .audit()
                .iter()
                .all(|line| line["message"] != "the request's body stalled")
        );
    });
}
