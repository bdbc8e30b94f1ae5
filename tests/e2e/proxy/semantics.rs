//! What RFC 9110, 9112 and 9113 ask of an intermediary.

use std::io::Write;
use std::time::Duration;

use bytes::Bytes;
use flate2::write::GzEncoder;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::mpsc;

use super::*;

/// A client that decides for itself what it sends and when it reads.
async fn bare_http2(scene: &Scene, window: u32) -> h2::client::SendRequest<Bytes> {
    let stream = scene.client(Way::Transparent).http2(true).stream("https://api.test/").await;
    let handshake =
        h2::client::Builder::new().initial_window_size(window).handshake(stream.unwrap());
    let (sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    sender
}

fn head(line: &str, headers: &[(&str, &str)]) -> Request<()> {
    request(line, headers, "").map(drop)
}

/// An HTTP/1.1 origin that gives every request the same bytes.
async fn replying(world: &World, name: &str, answer: impl Into<Bytes>) {
    let answer = answer.into();
    let serve = move |mut stream: TlsStream| {
        let answer = answer.clone();
        async move {
            read_head(&mut stream).await;
            stream.write_all(&answer).await.and(stream.shutdown().await).ok();
        }
    };
    world.tls_origin(&[name], 443, serve).await;
}

#[test]
fn a_trace_takes_no_secret() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let scene = Scene::new(world, "").await;
        for client in scene.clients(&EVERY_WAY) {
            client.send(scene.keyed("TRACE https://api.test/", "")).await.expect(400);
        }
        assert!(origin.seen().is_empty());
    });
}

#[test]
fn the_corporate_proxys_login_is_masked_in_what_that_proxy_echoes() {
    in_world(async |world| {
        let mirror = |mut stream: tokio::net::TcpStream| async move {
            let head = read_head(&mut stream).await;
            let answer = format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{head}");
            stream.write_all(answer.as_bytes()).await.unwrap();
        };
        world.tcp_origin(&["proxy.test"], 8080, mirror).await;
        world.write("login", "user:password");
        let config = "allow = [\"open.test\"]\n[upstream]\nproxy = \"http://proxy.test:8080\"\n\
            proxy_credentials = \"file:../login\"\nproxy_resolves = true";
        let scene = Scene::new(world, config).await;
        let client = scene.client(Way::Transparent);
        let echo = client.send(request("TRACE http://open.test/", &[], ""));
        let echo = echo.await.expect(200).text();
        assert!(echo.contains("Basic *****************"), "{echo}");
    });
}

#[test]
fn an_upload_that_moves_outlasts_the_answer_timeout() {
    in_world(async |world| {
        world.origin(&["api.test"], |seen| respond(200, &[], seen.body.clone())).await;
        let scene = Scene::new(world, "[upstream]\nanswer_timeout = \"2s\"").await;
        let uploads = scene.clients(&[Way::Transparent]).into_iter().map(async |client| {
            let (sender, body) = channel();
            tokio::spawn(async move {
                for _ in 0..30 {
                    sender.send("a").await;
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            });
            client.send(scene.keyed("PUT https://api.test/", "").map(|_| body)).await.expect(200)
        });
        for reply in futures_util::future::join_all(uploads).await {
            assert_eq!(reply.body.len(), 30);
        }
    });
}

#[test]
fn a_server_that_accepts_early_still_gets_the_whole_upload() {
    const LENGTH: usize = 8 << 20;
    in_world(async |world| {
        let (got, mut lengths) = mpsc::unbounded_channel();
        let accept = move |request: Request<Incoming>| {
            let (got, text) = (got.clone(), request.uri().path()[1..].to_owned());
            tokio::spawn(async move {
                let (mut body, mut length) = (request.into_body(), 0);
                // Slowly, so that the upload's end has to wait in Postern's buffers.
                while !http_body::Body::is_end_stream(&body)
                    && let Some(Ok(frame)) = body.frame().await
                {
                    length += frame.data_ref().map_or(0, Bytes::len);
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                got.send(length).unwrap();
            });
            async { respond(202, &[], text) }
        };
        world.streaming_origin(&["api.test"], accept).await;
        let scene = Scene::new(world, "").await;
        for client in scene.clients(&[Way::Transparent]) {
            for text in ["", "accepted"] {
                let put = scene.keyed(&format!("PUT https://api.test/{text}"), vec![0; LENGTH]);
                assert_eq!(client.send(put).await.expect(202).text(), text);
                assert_eq!(soon("the upload's end", lengths.recv()).await, Some(LENGTH));
            }
            // A client that waits for the response before it sends more gets that too.
            let (sender, body) = channel();
            sender.send("a").await;
            client.send(scene.keyed("PUT https://api.test/", "").map(|_| body)).await.expect(202);
            drop(sender);
            soon("the upload's end", lengths.recv()).await;
        }
    });
}

#[test]
fn trailers_carry_checksums_out_and_nothing_of_one_hop_back() {
    in_world(async |world| {
        let list = |request: Request<Incoming>| async move {
            let body = request.into_body().collect().await.unwrap();
            respond(200, &[], format!("{:?}", body.trailers().unwrap()))
        };
        world.streaming_origin(&["api.test"], list).await;
        let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\
            keep-alive: 5\r\nx-postern-refusal: denied\r\nx-kept: 1\r\n\r\n";
        replying(world, "open.test", chunked).await;
        let scene = Scene::new(world, "allow = [\"open.test\"]").await;
        let client = scene.client(Way::Transparent).http2(true);

        let (sender, body) = channel();
        let names =
            ["authorization", "x-api-key", "x-http-method-override", "x-amz-checksum-crc32"];
        let trailers = names.map(|name| (name.parse().unwrap(), "1".parse().unwrap()));
        tokio::spawn(sender.trailers(HeaderMap::from_iter(trailers)));
        let listed = client.send(scene.keyed("PUT https://api.test/", "").map(|_| body)).await;
        assert_eq!(listed.text(), r#"{"x-amz-checksum-crc32": "1"}"#);

        let trailers = client.get("https://open.test/").await.expect(200).trailers;
        assert_eq!(format!("{trailers:?}"), r#"{"x-kept": "1"}"#);
    });
}

#[test]
fn http2_gets_its_100_and_a_refused_head_no_body() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let scene = Scene::new(world, "deny = [\"api.test/no\"]").await;
        let mut sender = bare_http2(&scene, 65_535).await;
        let put = head("PUT https://api.test/", &[("expect", "100-continue")]);
        let (mut answer, mut body) = sender.send_request(put, false).unwrap();
        let interim = std::future::poll_fn(|cx| answer.poll_informational(cx));
        assert_eq!(soon("the 100", interim).await.unwrap().unwrap().status(), 100);
        body.send_data("body".into(), true).unwrap();
        assert_eq!(answer.await.unwrap().status(), 200);

        let (answer, _) = sender.send_request(head("HEAD https://api.test/no", &[]), true).unwrap();
        let answer = answer.await.unwrap();
        assert!(answer.status() == 403 && answer.body().is_end_stream());
    });
}

#[test]
fn a_repeated_length_is_sent_on_once() {
    in_world(async |world| {
        replying(world, "open.test", "HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nok").await;
        let scene = Scene::new(world, "allow = [\"open.test\"]").await;
        for client in scene.clients(&[Way::Transparent]) {
            let reply = client.get("https://open.test/").await.expect(200);
            assert_eq!((reply.header("content-length"), &*reply.text()), (Some("2"), "ok"));
        }
    });
}

#[test]
fn a_decoded_response_loses_what_described_its_coding() {
    in_world(async |world| {
        let answer = |seen: &Seen| {
            let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            gzip.write_all(b"text").unwrap();
            let (status, field) = match seen.target() {
                "/range" => (206, ("content-range", "bytes 0-23/24")),
                _ => (200, ("content-digest", "sha-256=:AAAA:")),
            };
            respond(status, &[("content-encoding", "gzip"), field], gzip.finish().unwrap())
        };
        world.origin(&["api.test"], answer).await;
        let scene = Scene::new(world, "").await;
        let client = scene.client(Way::Transparent);
        let get = request("GET https://api.test/", &[("accept-encoding", "gzip")], "");
        let reply = client.send(get).await.expect(200);
        assert_eq!((reply.header("content-digest"), &*reply.text()), (None, "text"));
        client.get("https://api.test/range").await.expect(502);
    });
}

#[test]
fn decoders_with_large_windows_count_against_the_sessions_memory() {
    in_world(async |world| {
        let answer = |_| async {
            let (sender, body) = channel();
            tokio::spawn(async move { sender.closed().await });
            respond(200, &[("content-encoding", "br"), ("content-type", "text/event-stream")], "")
                .map(|_| body)
        };
        world.streaming_origin(&["api.test"], answer).await;
        let scene = Scene::new(world, "").await;
        let mut sender = bare_http2(&scene, 65_535).await;
        let mut answers = Vec::new();
        for _ in 0..17 {
            let (answer, _) =
                sender.send_request(head("GET https://api.test/", &[]), true).unwrap();
            answers.push(answer.await.unwrap());
        }
        let statuses: Vec<_> = answers.iter().map(|answer| answer.status().as_u16()).collect();
        // The last response takes the session past its limit, so the next request is refused.
        assert_eq!(statuses, [[200; 16].as_slice(), &[429]].concat());
    });
}

#[test]
fn a_response_that_is_queued_for_its_client_is_still_an_open_request() {
    in_world(async |world| {
        world.origin(&["api.test"], |_| respond(200, &[], vec![0; 8 << 10])).await;
        let scene = Scene::new(world, "max_connections = 1").await;
        let mut sender = bare_http2(&scene, 1).await;
        let mut get = async |number| {
            let get = head(&format!("GET https://api.test/{number}"), &[]);
            sender.send_request(get, true).unwrap().0.await.unwrap()
        };
        let mut unread = Vec::new();
        for number in 0..4 {
            unread.push(get(number).await);
            scene.postern.audited(json!({ "path": format!("/{number}"), "status": 200 })).await;
        }
        assert_eq!(get(4).await.status(), 429);
        drop(unread);
        eventually("room", async || get(5).await.status() == 200).await;
    });
}

#[test]
fn a_large_head_that_is_queued_for_its_client_is_still_an_open_request() {
    in_world(async |world| {
        let large = "~".repeat(100 << 10);
        replying(world, "api.test", format!("HTTP/1.1 204 \r\nlarge: {large}\r\n\r\n")).await;
        let scene = Scene::new(world, "max_connections = 1").await;
        let stream = scene.client(Way::Transparent).http2(true).stream("https://api.test/").await;
        let (_open, silence) = tokio::io::duplex(1);
        let deaf = tokio::io::join(silence, stream.unwrap());
        let (mut sender, connection) = h2::client::handshake(deaf).await.unwrap();
        tokio::spawn(connection);
        let mut unread = Vec::new();
        // The kernel's buffers take the first few.
        for number in 0..200 {
            let get = head(&format!("GET https://api.test/{number}"), &[]);
            unread.push(sender.send_request(get, true).unwrap());
            if scene.postern.audited(json!({ "path": format!("/{number}") })).await["status"] == 429
            {
                return;
            }
        }
        panic!("every head was queued");
    });
}

#[test]
fn a_drain_waits_for_an_http2_client_that_has_paused() {
    in_world(async |world| {
        world.origin(&["api.test"], |_| respond(200, &[], "slowly")).await;
        let mut scene = Scene::new(world, "").await;
        let mut sender = bare_http2(&scene, 1).await;
        let (answer, _) = sender.send_request(head("GET https://api.test/", &[]), true).unwrap();
        let (mut body, mut text) = (answer.await.unwrap().into_body(), Vec::new());
        // This connection has no stream and ignores the GOAWAY, so the drain closes it as late as it
        // closes any connection to which it owes nothing. The paused one must outlast it.
        let client = scene.client(Way::Transparent).http2(true);
        let mut silent = client.stream("https://api.test/").await.unwrap();
        silent.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
        soon("Postern's SETTINGS", silent.read_u8()).await.unwrap();
        scene.postern.process().signal(nix::sys::signal::Signal::SIGTERM);
        soon("the silent connection's end", silent.read_to_end(&mut Vec::new())).await.ok();
        while let Some(chunk) = body.data().await {
            text.extend(chunk.unwrap());
            body.flow_control().release_capacity(1).unwrap();
        }
        assert_eq!(text, b"slowly");
    });
}

#[test]
fn a_grpc_status_does_not_wait_for_the_clients_stream() {
    in_world(async |world| {
        let fail = |request: Request<Incoming>| async {
            tokio::spawn(request.into_body().collect());
            respond(200, &[("content-type", "application/grpc"), ("grpc-status", "7")], "")
        };
        world.streaming_origin(&["api.test"], fail).await;
        let scene = Scene::new(world, "").await;
        let mut sender = bare_http2(&scene, 65_535).await;
        let (answer, mut upload) =
            sender.send_request(head("POST https://api.test/", &[]), false).unwrap();
        tokio::spawn(async move {
            while upload.send_data("more".into(), false).is_ok() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        assert_eq!(soon("the status", answer).await.unwrap().headers()["grpc-status"], "7");
    });
}

#[test]
fn an_upstreams_clean_looking_reset_reaches_the_client_as_an_error() {
    in_world(async |world| {
        let serve = |stream: TlsStream| async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((request, mut reply))) = connection.accept().await {
                let mut body = reply.send_response(http::Response::new(()), false).unwrap();
                body.send_data("half".into(), false).unwrap();
                tokio::spawn(async move {
                    request.into_body().data().await;
                    body.send_reset(h2::Reason::NO_ERROR);
                });
            }
        };
        let origin = world.tls_origin(&["api.test"], 443, serve).await;
        origin.set_tls(world.ca.issue(&["api.test"]).acceptor(&["h2"]));
        let scene = Scene::new(world, "").await;
        let mut sender = bare_http2(&scene, 65_535).await;
        let (answer, mut upload) =
            sender.send_request(head("PUT https://api.test/", &[]), false).unwrap();
        let mut body = answer.await.unwrap().into_body();
        assert_eq!(body.data().await.unwrap().unwrap(), "half");
        upload.send_data("now".into(), false).unwrap();
        let failure = body.data().await.unwrap().unwrap_err();
        assert_eq!(failure.reason(), Some(h2::Reason::INTERNAL_ERROR));
    });
}
