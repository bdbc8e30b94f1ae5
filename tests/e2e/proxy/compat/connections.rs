//! How connections are reused, tied to a client, and ended.

use std::time::Duration;

use futures_util::future::join_all;

use super::*;

#[test]
fn no_upload_fails_when_nginx_renews_its_connections() {
    in_world(async |world| {
        // By default it sends a GOAWAY after 1,000 requests. This makes a short test meet many.
        let server = "keepalive_requests 50; location / { return 200 ok; }";
        let _nginx = nginx(world, &HOSTS, server).await;
        let config = format!("workers = 1\n{CONFIG}{ALLOW_OPEN}");
        let postern = world.postern_with(&config, &[("API_KEY", SECRET)]).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        for (http2, size) in [(false, 40_000), (false, 1000), (true, 40_000)] {
            let client = postern.client(Way::Connect).session(&session).http2(http2);
            let uploads = (0..64).map(async |_| {
                let mut connection = client.connect("https://open.test/").await.unwrap();
                for _ in 0..8 {
                    let post = request("POST https://open.test/", &[], vec![b'a'; size]);
                    connection.send(post).await.expect(200);
                }
            });
            join_all(uploads).await;
        }
    });
}

#[test]
fn an_error_that_comes_before_the_end_of_an_upload_is_shown() {
    in_world(async |world| {
        let _nginx = nginx(world, &HOSTS, "").await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        world.write("large", vec![0; 2 << 20]);
        for version in ["--http1.1", "--http2"] {
            let mut curl = scene.sandbox.command("curl");
            curl.args(["-sS", version, "-T", "large", "https://open.test/"]);
            assert!(curl.ok().await.contains("413 Request Entity Too Large"), "{version}");
        }
    });
}

/// An origin that serves HTTP/1.1, and resets each HTTP/2 stream but `/http2` for this reason.
async fn declining(world: &World, reason: h2::Reason) {
    let serve = move |mut stream: TlsStream| async move {
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            read_head(&mut stream).await;
            return drop(stream.write_all(b"HTTP/1.1 204 \r\n\r\n").await);
        }
        let mut connection = h2::server::handshake(stream).await.unwrap();
        while let Some(Ok((request, mut reply))) = connection.accept().await {
            match request.uri().path() {
                "/http2" => drop(reply.send_response(http::Response::new(()), true)),
                _ => reply.send_reset(reason),
            }
        }
    };
    let origin = world.tls_origin(&["api.test"], 443, serve).await;
    origin.set_tls(world.ca.issue(&["api.test"]).acceptor(&["h2", "http/1.1"]));
}

#[test]
fn a_server_that_requires_http1_gets_it() {
    in_world(async |world| {
        declining(world, h2::Reason::HTTP_1_1_REQUIRED).await;
        let config = format!("workers = 1\n{CONFIG}");
        let postern = world.postern_with(&config, &[("API_KEY", SECRET)]).await;
        let join = async || {
            let session = postern.session(json!({ "profile": "default" })).await;
            postern.client(Way::Connect).session(&session).http2(true)
        };
        let (client, neighbour) = (join().await, join().await);
        client.get("https://api.test/").await.expect(204);
        client.get("https://api.test/http2").await.expect(200);

        // Only the client can send a streamed request again.
        let ((_first, first), (_second, second)) = (channel(), channel());
        let post = |body| request("POST https://api.test/", &[], "").map(|_| body);
        client.open(post(first)).await.unwrap_err();
        assert_eq!(client.open(post(second)).await.unwrap().status(), 204);
        neighbour.get("https://api.test/http2").await.expect(200);
    });
}

#[test]
fn an_http2_client_learns_that_its_streamed_request_may_be_sent_again() {
    in_world(async |world| {
        declining(world, h2::Reason::REFUSED_STREAM).await;
        let scene = Scene::new(world, "").await;
        let (_sender, body) = channel();
        let post = request("POST https://api.test/", &[], "").map(|_| body);
        let error = scene.client(Way::Transparent).http2(true).open(post).await.unwrap_err();
        let reason = error.chain().find_map(|it| it.downcast_ref::<h2::Error>()?.reason());
        assert_eq!(reason, Some(h2::Reason::REFUSED_STREAM));
    });
}

#[test]
fn a_body_that_ends_with_its_connection_ends_the_same_way_for_the_client() {
    in_world(async |world| {
        let respond = |head: &str| {
            let length = if head.contains("short") { "Content-Length: 9\r\n" } else { "" };
            format!("HTTP/1.1 200 OK\r\n{length}\r\nbody")
        };
        scripted(world, respond).await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        let client = scene.client(Way::Transparent);
        for host in HOSTS {
            for version in ["--http1.1", "--http2"] {
                let curl = async |path| {
                    let url = format!("https://{host}/{path}");
                    scene.sandbox.command("curl").args(["-sS", version, &url]).run().await
                };
                assert_eq!(curl("abrupt").await.ok(), "body");
                assert_ne!(curl("abrupt-and-short").await.code, 0);
            }
            // rustls insists on a `close_notify`.
            assert_eq!(client.get(&format!("https://{host}/clean")).await.text(), "body");
            let abrupt = request(&format!("GET https://{host}/abrupt"), &[], "");
            let error = client.try_send(abrupt).await.unwrap_err();
            assert!(format!("{error:#}").contains("close_notify"), "{error:#}");
        }
    });
}

#[test]
fn a_client_that_closes_its_sending_side_at_once_gets_its_response() {
    in_world(async |world| {
        let slow = |request: http::Request<hyper::body::Incoming>| async {
            let body = http_body_util::BodyExt::collect(request.into_body()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(200)).await;
            respond(200, &[], [b"got ", &body.to_bytes()[..]].concat())
        };
        world.streaming_origin(&["open.test"], slow).await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        for (text, end) in [
            ("GET / HTTP/1.0\r\nHost: open.test\r\n\r\n", "got "),
            ("POST / HTTP/1.1\r\nHost: open.test\r\nContent-Length: 2\r\n\r\nit", "got it"),
        ] {
            let mut stream = scene
                .sandbox
                .connect(("198.18.0.1".parse::<std::net::IpAddr>().unwrap(), 80))
                .await
                .unwrap();
            // The FIN then leaves with the request, however loaded the machine is.
            socket2::SockRef::from(&stream).set_tcp_cork(true).unwrap();
            stream.write_all(text.as_bytes()).await.and(stream.shutdown().await).unwrap();
            let response = raw(stream, "").await;
            assert!(response.contains(" 200 OK") && response.ends_with(end), "{response}");
        }
    });
}

#[test]
fn a_login_that_is_tied_to_a_connection_serves_only_the_client_that_made_it() {
    in_world(async |world| {
        // Its second message must come on the connection of its first.
        let serve = |mut stream: TlsStream| async move {
            let mut steps = 0;
            while let Ok(first) = stream.read_u8().await {
                let head = format!("{}{}", first as char, read_head(&mut stream).await);
                steps += usize::from(head.contains(&format!(" step-{steps}\r\n")));
                let status = if steps == 2 { 200 } else { 401 };
                let response = format!("HTTP/1.1 {status} \r\nContent-Length: 0\r\n\r\n");
                stream.write_all(response.as_bytes()).await.unwrap();
            }
        };
        world.tls_origin(&["open.test"], 443, serve).await;
        let config = format!("workers = 1\n[profile.default]\n{ALLOW_OPEN}");
        let postern = world.postern(&config).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        for (scheme, http2) in [("NTLM", false), ("Negotiate", true)] {
            let client = postern.client(Way::Connect).session(&session).http2(http2);
            let mut own = client.connect("https://open.test/").await.unwrap();
            for (step, status) in [401, 200].into_iter().enumerate() {
                let login = [("authorization", &*format!("{scheme} step-{step}"))];
                own.send(request("GET https://open.test/", &login, "")).await.expect(status);
                client.get("https://open.test/").await.expect(401);
            }
            own.get("https://open.test/").await.expect(200);
            drop(own);
            client.get("https://open.test/").await.expect(401);
        }
    });
}

#[test]
fn a_connection_is_not_reused_when_its_server_is_about_to_close_it() {
    in_world(async |world| {
        // A second request would cross its FIN.
        let serve = |mut stream: TlsStream| async move {
            read_head(&mut stream).await;
            stream
                .write_all(b"HTTP/1.1 204 \r\nKeep-Alive: timeout=1, max=9\r\n\r\n")
                .await
                .unwrap();
            stream.read_u8().await.ok();
        };
        world.tls_origin(&["api.test"], 443, serve).await;
        let scene = Scene::new(world, "").await;
        let mut connection = scene.client(Way::Connect).connect("https://api.test/").await.unwrap();
        connection.send(scene.keyed("POST https://api.test/", "")).await.expect(204);
        tokio::time::sleep(Duration::from_millis(900)).await;
        connection.send(scene.keyed("POST https://api.test/", "")).await.expect(204);
    });
}

#[test]
fn a_paused_http2_stream_of_tiny_messages_arrives_and_so_does_its_neighbour() {
    const MESSAGE: &[u8; 24] = b"data: {\"token\":\"abcd\"}\n\n";
    // More than the buffers on the way take, so that a whole window of them waits in Postern.
    const COUNT: usize = 60_000;
    in_world(async |world| {
        let sent = std::sync::Arc::new(tokio::sync::watch::Sender::new(0));
        let counter = sent.clone();
        let serve = move |stream: TlsStream| {
            let counter = counter.clone();
            async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((request, mut reply))) = connection.accept().await {
                    let count = request.uri().path()[1..].parse().unwrap();
                    let mut body = reply.send_response(http::Response::new(()), false).unwrap();
                    let counter = counter.clone();
                    tokio::spawn(async move {
                        for number in 1..=count {
                            body.reserve_capacity(MESSAGE.len());
                            while body.capacity() < MESSAGE.len() {
                                std::future::poll_fn(|cx| body.poll_capacity(cx)).await?.ok()?;
                            }
                            body.send_data(Bytes::from_static(MESSAGE), number == count).ok()?;
                            counter.send_modify(|sent| *sent += 1);
                        }
                        Some(())
                    });
                }
            }
        };
        let origin = world.tls_origin(&["api.test"], 443, serve).await;
        origin.set_tls(world.ca.issue(&["api.test"]).acceptor(&["h2"]));
        let postern = world.postern_with(CONFIG, &[("API_KEY", SECRET)]).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session).http2(true);
        let mut builder = h2::client::Builder::new();
        builder.initial_connection_window_size(1 << 20).data_frame_budget(64 << 20);
        let handshake =
            builder.handshake::<_, Bytes>(client.stream("https://api.test/").await.unwrap());
        let (mut sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let mut open = async |count: usize| {
            let get = http::Request::get(format!("https://api.test/{count}")).body(()).unwrap();
            sender.send_request(get, true).unwrap().0.await.unwrap().into_body()
        };
        let read = async |mut body: h2::RecvStream| {
            let mut text = Vec::new();
            while let Some(chunk) = soon("a message", body.data()).await.transpose().unwrap() {
                body.flow_control().release_capacity(chunk.len()).unwrap();
                text.extend(chunk);
            }
            text
        };
        let paused = open(COUNT).await;
        // Postern's window for the stream is 512 KiB.
        soon("a full window", sent.subscribe().wait_for(|sent| *sent >= (512 << 10) / 24))
            .await
            .unwrap();
        assert!(read(open(1000).await).await == MESSAGE.repeat(1000));
        assert!(read(paused).await == MESSAGE.repeat(COUNT));
        assert_eq!(origin.connections(), 1);
    });
}
