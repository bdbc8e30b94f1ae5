//! Connections that are relayed unread.

use tokio::net::TcpStream;

use super::*;

/// Speaks first, reads until the client has finished, and then answers.
pub async fn greet(mut stream: TcpStream, greeting: &'static str) {
    stream.write_all(greeting.as_bytes()).await.unwrap();
    let mut received = Vec::new();
    if stream.read_to_end(&mut received).await.is_ok() {
        stream.write_all(&received).await.ok();
    }
}

pub async fn greeted(client: &Client, url: &str, greeting: &str) -> Box<dyn Io> {
    let mut stream = client.stream(url).await.unwrap();
    let mut received = vec![0; greeting.len()];
    soon("the greeting", stream.read_exact(&mut received)).await.unwrap();
    assert_eq!(received, greeting.as_bytes());
    stream
}

#[test]
fn a_server_may_speak_first_and_either_side_may_close_first() {
    in_world(async |world| {
        world.tcp_origin(&["db.test"], 5432, |stream| greet(stream, "hello")).await;
        let scene = Scene::new(world, "tunnel = [\"db.test:5432\"]").await;
        for (way, via) in INTERCEPTING.into_iter().zip(["transparent", "connect"]) {
            let mut stream = greeted(&scene.client(way), "tcp://db.test:5432", "hello").await;
            stream.write_all(b"query").await.and(stream.shutdown().await).unwrap();
            assert_eq!(raw(stream, "").await, "query");
            let line =
                json!({ "via": via, "host": "db.test", "bytes_sent": 5, "bytes_received": 10 });
            scene.postern.audited(line).await;
        }
    });
}

#[test]
fn pinned_names_on_one_port_are_told_apart() {
    in_world(async |world| {
        let a = world.tcp_origin(&[], 5432, |stream| greet(stream, "a")).await.address;
        let b = world.tcp_origin(&[], 5432, |stream| greet(stream, "b")).await.address;
        let config = format!(
            r#"tunnel = ["a.test:5432", "b.test:5432"]
            [upstream.connect_to]
            "a.test:5432" = "{a}:5432"
            "b.test:5432" = "{b}:5432""#
        );
        let scene = Scene::new(world, &config).await;
        let at =
            [scene.sandbox.resolve("a.test").await[0], scene.sandbox.resolve("b.test").await[0]];
        for (address, greeting) in at.into_iter().zip(["a", "b"]) {
            greeted(&scene.client(Way::Transparent).at(address), "tcp://any.test:5432", greeting)
                .await;
        }
    });
}

#[test]
fn pinned_tls_passes_under_its_own_name_only() {
    in_world(async |world| {
        let origin = world.origin(&["pinned.test", "fronted.test"], ok).await;
        let scene = Scene::new(world, "tunnel = [\"pinned.test:443\"]").await;
        for client in scene.clients(&INTERCEPTING) {
            let client = client.trusting(&world.ca.pem());
            client.get("https://pinned.test/").await.expect(200);
            assert!(
                client.server_name("fronted.test").stream("https://pinned.test/").await.is_err()
            );
        }
        assert_eq!(origin.seen().len(), 4);
    });
}

#[test]
fn a_tunnel_needs_its_rule_for_as_long_as_it_lasts() {
    in_world(async |world| {
        let origin = world.tcp_origin(&["db.test"], 5432, |stream| greet(stream, "hello")).await;
        let scene = Scene::new(world, "tunnel = [\"db.test:5432\"]").await;
        let mut open = Vec::new();
        for way in INTERCEPTING {
            open.push(greeted(&scene.client(way), "tcp://db.test:5432", "hello").await);
        }
        scene.reload("allow = [\"db.test:5432\"]").await;
        for mut stream in open {
            assert!(soon("the cut", stream.read_u8()).await.is_err());
        }
        for way in INTERCEPTING {
            let stream = scene.client(way).stream("tcp://db.test:5432").await.unwrap();
            let answer = raw(stream, "SSH-2.0-client\r\n").await;
            assert!(answer.contains("no rule allows a connection to db.test:5432"), "{answer}");
        }
        let fix = "add \"db.test:5432\" to `tunnel` in [profile.default]";
        scene.postern.audited(json!({ "fix": fix })).await;
        assert_eq!(origin.connections(), 2);
        scene.postern.audited(json!({ "host": "db.test", "error": "revoked" })).await;
    });
}

#[test]
fn a_reset_before_any_word_is_passed_on_as_one() {
    in_world(async |world| {
        let reset = |stream: TcpStream| async move {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            stream.set_zero_linger().unwrap();
        };
        world.tcp_origin(&["db.test"], 5432, reset).await;
        let scene = Scene::new(world, "tunnel = [\"db.test:5432\"]").await;
        let mut stream = scene.client(Way::Transparent).stream("tcp://db.test:5432").await.unwrap();
        let ended = soon("the reset", stream.read_to_end(&mut Vec::new())).await;
        let line = scene.postern.audited(json!({ "host": "db.test", "via": "transparent" })).await;
        // On a slow machine the reset may come before the dial has been seen to succeed.
        assert!(ended.is_err() || line["code"] == "upstream_unreachable", "{line}");
    });
}

#[test]
fn no_record_before_the_client_hello_skips_the_check_of_its_name() {
    use tokio::io::AsyncWriteExt;

    in_world(async |world| {
        world.origin(&["pinned.test"], ok).await;
        let postern = world.postern("profile.default.tunnel = 'pinned.test:443'").await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let mut stream = postern
            .client(Way::Connect)
            .session(&session)
            .stream("tcp://pinned.test:443")
            .await
            .unwrap();
        stream.write_all(&[0x15, 3, 1, 0, 2, 1, 0x5a]).await.unwrap();
        postern.audited(json!({ "code": "host_mismatch", "bytes_sent": 0 })).await;
    });
}
