//! SOCKS5 on the proxy listener.

use std::net::Ipv4Addr;

use tokio::net::TcpStream;

use super::*;

async fn hello(mut stream: TcpStream) {
    stream.write_all(b"hello").await.unwrap();
    stream.read_u8().await.ok();
}

async fn failure(client: &Client, url: &str) -> String {
    client.stream(url).await.err().expect("it was not refused").to_string()
}

#[test]
fn a_key_is_swapped_and_scrubbed_by_name_and_by_address() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], echo).await;
        let other = world.origin(&["other.test"], ok).await;
        let scene = Scene::new(world, "").await;
        for by_name in scene.clients(&[Way::Socks]) {
            let at = |address: std::net::IpAddr| by_name.clone().at(address);
            // Postern dials the name, so another server's address gets nothing.
            let by_address = [origin.address.into(), origin.address6.into(), other.address.into()];
            for client in by_address.map(at).iter().chain([&by_name]) {
                let reply =
                    client.send(scene.keyed("GET https://api.test/a", "")).await.expect(200);
                assert!(!reply.text().contains("Canary"));
                assert_eq!(
                    origin.last().header("authorization").unwrap(),
                    format!("Bearer {SECRET}")
                );
            }
        }
        assert_eq!((origin.seen().len(), other.connections()), (8, 0));
        let line = json!({ "via": "socks", "session": scene.session.id, "host": "api.test" });
        assert_eq!(scene.postern.audited(line).await["decision"], "allow");
        assert!(!scene.postern.log().contains(&scene.session.token));
    });
}

#[test]
fn an_allowed_address_or_target_does_not_open_another_name() {
    in_world(async |world| {
        let origin = world.origin(&["open.test", "also.test", "other.test"], ok).await;
        let scene = Scene::new(world, r#"allow = ["open.test", "also.test"]"#).await;
        let (by_name, by_address) =
            (scene.client(Way::Socks), scene.client(Way::Socks).at(origin.address));
        for url in ["https://other.test/", "http://other.test/"] {
            assert_eq!(by_address.get(url).await.refusal(), Some("not_allowed"));
        }
        let fronted = || request("GET https://open.test/", &[("host", "also.test")], "");
        for client in [by_address.clone(), by_name.clone(), by_name.server_name("also.test")] {
            assert_eq!(client.send(fronted()).await.refusal(), Some("host_mismatch"));
        }
        assert_eq!(origin.connections(), 0);
        by_address.get("http://open.test/").await.expect(200);
    });
}

#[test]
fn tunnels_are_named_by_the_target_or_the_sni_and_end_with_the_session() {
    in_world(async |world| {
        let database = world.tcp_origin(&["db.test"], 5432, hello).await;
        let pinned = world.origin(&["pinned.test"], ok).await;
        world.dns.set("inside.test", &[Ipv4Addr::LOCALHOST.into()]);
        let rules = r#"tunnel = ["db.test:5432", "db.test:1", "inside.test:1", "pinned.test:443"]"#;
        let scene = Scene::new(world, rules).await;
        let client = scene.client(Way::Socks);
        for client in [client.clone(), client.clone().at(pinned.address)] {
            client.trusting(&world.ca.pem()).get("https://pinned.test/").await.expect(200);
        }
        assert_eq!(failure(&client, "tcp://db.test:1").await, "SOCKS5 was refused: [5, 4]");
        assert_eq!(failure(&client, "tcp://inside.test:1").await, "SOCKS5 was refused: [5, 2]");

        let unnamed = client.clone().at(database.address).stream("tcp://db.test:5432").await;
        assert!(raw(unnamed.unwrap(), "\0").await.contains("(not_allowed)"));
        let mut stream = client.stream("tcp://db.test:5432").await.unwrap();
        soon("the greeting", stream.read_exact(&mut [0; 5])).await.unwrap();
        scene.admin("DELETE", "", Value::Null).await;
        assert!(soon("the abort", stream.read_u8()).await.is_err());
        scene.postern.audited(json!({ "via": "socks", "port": 5432, "error": "revoked" })).await;
        assert_eq!(database.connections(), 1);
    });
}

#[test]
fn inside_tls_the_token_decides_and_else_the_source() {
    in_world(async |world| {
        let origin = world.origin(&["open.test"], ok).await;
        let identity = world.ca.issue(&[&World::HOST.to_string()]);
        world.write("proxy.crt", identity.cert);
        world.write("proxy.key", identity.key);
        let config = r#"allow = ["open.test"]
            [listen]
            proxy_tls = { cert = "file:../proxy.crt", key = "file:../proxy.key" }"#;
        let scene = Scene::new(world, config).await;
        let (ca, url) = (world.ca.pem(), "https://open.test/");
        scene.sandbox.client(Way::Socks).proxy_tls(&ca).get(url).await.expect(200);

        let outside = scene.postern.client(Way::Socks).proxy_tls(&ca);
        let session = scene.postern.session(json!({ "profile": "default" })).await;
        outside.clone().session(&session).get(url).await.expect(200);
        scene
            .postern
            .audited(json!({ "via": "socks", "session": session.id, "status": 200 }))
            .await;

        assert_eq!(failure(&outside, url).await, "SOCKS5 was refused: [5, 255]");
        let forged = format!("pst_{}_{}", "0".repeat(64), session.id);
        for token in [forged, "password".into(), scene.session.token.clone()] {
            let client = outside.clone().session(&Session { token, ..session.clone() });
            assert_eq!(failure(&client, url).await, "SOCKS5 was refused: [1, 1]");
        }
        scene.postern.audited(json!({ "via": "socks", "code": "no_session" })).await;
        assert_eq!(origin.seen().len(), 2);
    });
}

#[test]
fn a_handshake_may_come_at_once_and_a_bad_or_slow_one_is_closed() {
    in_world(async |world| {
        world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, r#"allow = ["open.test"]"#).await;
        let client = scene.client(Way::Socks);
        let send = async |bytes: &str| raw(client.proxy().await.unwrap(), bytes).await;
        let get = "GET / HTTP/1.1\r\nhost: open.test\r\nconnection: close\r\n\r\n";
        let reply = send(&format!("\x05\x01\0\x05\x01\0\x03\x09open.test\0\x50{get}")).await;
        assert!(reply.starts_with("\x05\0\x05\0\0\x01\0\0\0\0\0\0HTTP/1.1 200"), "{reply:?}");

        let udp = send("\x05\x01\0\x05\x03\0\x01\0\0\0\0\0\0").await;
        assert_eq!(udp, "\x05\0\x05\x07\0\x01\0\0\0\0\0\0");
        assert_eq!(send("\x05\x01\x01").await, "\x05\u{fffd}");
        assert_eq!(send("\x05\x01\x02\x01\x7fpart of a name").await, "\x05\x02");
        scene.postern.audited(json!({ "message": "the SOCKS5 handshake stalled" })).await;
    });
}

#[test]
fn a_connection_counts_against_its_sessions_limit() {
    in_world(async |world| {
        let scene = Scene::new(world, "max_connections = 1").await;
        let (client, url) = (scene.client(Way::Socks), "tcp://open.test:80");
        let _first = client.stream(url).await.unwrap();
        assert_eq!(failure(&client, url).await, "SOCKS5 was refused: [5, 1]");
        let line = json!({ "via": "socks", "session": scene.session.id, "code": "rate_limited" });
        scene.postern.audited(line).await;
    });
}

#[test]
fn a_refused_connect_leaves_its_session_to_no_later_request() {
    in_world(async |world| {
        world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, "allow = [\"open.test\"]\ntunnel = [\"open.test:1\"]").await;
        let session = scene.postern.session(json!({ "profile": "default" })).await;
        let stream = scene.postern.client(Way::Connect).proxy().await.unwrap();
        let requests = format!(
            "CONNECT open.test:1 HTTP/1.1\r\nproxy-authorization: Bearer {}\r\n\r\n\
             GET http://open.test/ HTTP/1.1\r\nhost: open.test\r\nconnection: close\r\n\r\n",
            session.token
        );
        let replies = raw(stream, requests).await;
        assert!(
            replies.starts_with("HTTP/1.1 502") && replies.contains("HTTP/1.1 407"),
            "{replies}"
        );
    });
}
