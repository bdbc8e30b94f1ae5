//! What is refused, tried through every way in.

use super::*;

/// A request, its headers, and the code that refuses it.
type Guard<'a> = (&'a str, &'a [(&'a str, &'a str)], &'a str);

const RULES: &str = r#"
allow = ["open.test", "GET read.test/ok/**", "*.wild.test", "inside.test"]
deny = ["denied.wild.test", "api.test/admin/**"]
"#;

#[test]
fn one_table_of_guards_holds_on_every_way() {
    in_world(async |world| {
        let names = ["api.test", "open.test", "read.test", "other.test", "denied.wild.test"];
        let origin = world.origin(&names, ok).await;
        world.dns.set("inside.test", &["127.0.0.1".parse().unwrap()]);
        let scene = Scene::new(world, RULES).await;
        let neighbour = scene.postern.session(json!({ "profile": "default" })).await;
        let (own, theirs) = (scene.session.bearer("api"), neighbour.bearer("api"));
        let by_address = format!("GET https://{}/", origin.address);
        let table: [Guard<'_>; 19] = [
            ("GET https://other.test/", &[], "not_allowed"),
            ("GET https://DENIED.wild.test./", &[], "denied"),
            ("GET https://open.test:9999/", &[], "not_allowed"),
            (&by_address, &[], "not_allowed"),
            ("POST https://read.test/ok/a", &[], "not_allowed"),
            ("GET https://read.test/no", &[], "not_allowed"),
            ("GET https://read.test/ok/../no", &[], "bad_request"),
            ("GET https://read.test/ok/%2e%2e/no", &[], "bad_request"),
            ("GET https://read.test/ok/a", &[("x-http-method-override", "delete")], "not_allowed"),
            ("GET https://inside.test/", &[], "private_address"),
            ("GET https://open.test/", &[("authorization", &own)], "not_allowed"),
            ("GET http://api.test/", &[("authorization", &own)], "not_allowed"),
            ("GET https://api.test/admin/keys", &[("authorization", &own)], "denied"),
            ("GET https://api.test/a/../admin/keys", &[("authorization", &own)], "bad_request"),
            ("GET https://api.test/", &[("authorization", &theirs)], "foreign_credential"),
            ("GET https://api.test/", &[("x-api-key", "sk-an-outsiders")], "foreign_credential"),
            ("GET https://api.test/", &[("x_api_key", "sk-an-outsiders")], "foreign_credential"),
            ("GET https://api.test/?key=sk-an-outsiders", &[], "foreign_credential"),
            (
                "GET https://api.test/",
                &[("authorization", &own), ("x-api-key", "sk-an-outsiders")],
                "foreign_credential",
            ),
        ];
        for (line, headers, code) in table {
            let at_gateway = line.contains("https://api.test/");
            let ways = if at_gateway { &EVERY_WAY[..] } else { &INTERCEPTING };
            for client in scene.clients(&[ways, &[Way::Socks]].concat()) {
                let reply = client.send(request(line, headers, "")).await;
                assert_eq!(reply.refusal(), Some(code), "{line} {headers:?}: {reply:?}");
                let body = reply.json();
                assert_eq!(body["code"], code);
                scene
                    .postern
                    .audited(json!({ "request_id": body["request_id"], "code": code }))
                    .await;
            }
        }
        assert_eq!(origin.connections(), 0);
        for client in scene.clients(&INTERCEPTING) {
            client.get("https://read.test/ok/a").await.expect(200);
            client.get("https://OPEN.test./").await.expect(200);
            assert_eq!(origin.last().host(), "open.test");
        }
    });
}

#[test]
fn nothing_is_allowed_without_a_session_or_a_rule() {
    in_world(async |world| {
        let origin = world.origin(&["open.test", "api.test"], ok).await;
        let scene = Scene::new(world, "allow = []").await;
        let reply = scene.client(Way::Transparent).get("https://open.test/").await.expect(403);
        assert!(reply.text().contains("no rule allows GET https://open.test/"));

        let unknown = world.sandbox().await;
        for (way, status) in EVERY_WAY.into_iter().zip([403, 407, 401]) {
            let reply = unknown.client(way).get("https://api.test/").await;
            reply.expect(status).expect_refusal("no_session");
        }
        assert_eq!(origin.connections(), 0);
    });
}

#[test]
fn the_target_the_sni_and_the_host_must_agree() {
    in_world(async |world| {
        let api = world.origin(&["api.test"], ok).await;
        let open = world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, RULES).await;
        for client in scene.clients(&INTERCEPTING) {
            let fronted = client.clone().server_name("open.test");
            fronted
                .send(scene.keyed("GET https://api.test/", ""))
                .await
                .expect_refusal("host_mismatch");
            let mut connection = client.connect("https://open.test/").await.unwrap();
            connection.get("https://open.test/").await.expect(200);
            connection.send(scene.keyed("GET https://api.test/", "")).await.expect(421);
            connection.get("https://open.test:8443/").await.expect(421);
            connection
                .send(request("GET https://open.test/", &[("host", "api.test")], ""))
                .await
                .expect(421);
        }
        assert_eq!(api.connections(), 0);

        let elsewhere = scene.client(Way::Transparent).at(open.address);
        elsewhere.send(scene.keyed("GET https://api.test/elsewhere", "")).await.expect(200);
        assert_eq!(api.last().target(), "/elsewhere");
        assert!(open.seen().iter().all(|seen| seen.header("authorization").is_none()));
    });
}

#[test]
fn a_request_that_could_be_read_two_ways_is_refused() {
    in_world(async |world| {
        let origin = world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, RULES).await;
        let smuggled = "GET /smuggled HTTP/1.1\r\nHost: open.test\r\n\r\n";
        for way in INTERCEPTING {
            for headers in [
                "Host: open.test\r\nContent-Length: 0\r\nContent-Length: 44",
                "Host: open.test\r\nTransfer-Encoding: gzip, chunked",
                "Host: open.test\r\nTransfer-Encoding: identity",
                "Host: open.test\r\nContent-Length : 44",
                "Host: open.test\r\nX: a\r\n b",
                "Host: open.test\r\nHost: other.test\r\nConnection: close",
                "Host: open.test\x01\r\nConnection: close",
                "Host: user@open.test\r\nConnection: close",
                "Connection: close",
            ] {
                let stream = scene.client(way).stream("https://open.test/").await.unwrap();
                let answer =
                    raw(stream, format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n{smuggled}")).await;
                assert!(answer.starts_with("HTTP/1.1 400"), "{headers}: {answer}");
                assert_eq!(answer.matches("HTTP/1.1 ").count(), 1, "{headers}: {answer}");
            }
            let stream = scene.client(way).stream("https://open.test/").await.unwrap();
            let nested =
                "CONNECT open.test:443 HTTP/1.1\r\nHost: open.test\r\nConnection: close\r\n\r\n";
            assert!(raw(stream, nested).await.starts_with("HTTP/1.1 400"));
        }
        assert_eq!(origin.connections(), 0);
        scene.postern.audited(json!({ "session": scene.session.id, "code": "bad_request" })).await;
    });
}

#[test]
fn private_addresses_need_a_rule_and_posterns_own_are_never_dialled() {
    in_world(async |world| {
        let listener = world.host.listen(([127, 0, 0, 1], 8080));
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                read_head(&mut stream).await;
                stream
                    .write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
                    .await
                    .unwrap();
            }
        });
        for (name, address) in [("corp.test", "127.0.0.1"), ("mapped.test", "::ffff:127.0.0.1")] {
            world.dns.set(name, &[address.parse().unwrap()]);
        }
        let config = r#"allow = ["corp.test:8080", "corp.test:15000", "mapped.test:8080", "pinned.test"]
            [upstream]
            private_hosts = ["corp.test"]
            connect_to = { "pinned.test:80" = "127.0.0.1:8080" }"#;
        let scene = Scene::new(world, config).await;
        for client in INTERCEPTING.map(|way| scene.client(way)) {
            client.get("http://corp.test:8080/").await.expect(204);
            client.get("http://pinned.test/").await.expect(204);
            client.get("http://mapped.test:8080/").await.expect_refusal("private_address");
            client
                .get("http://corp.test:15000/openapi.json")
                .await
                .expect_refusal("private_address");
        }
    });
}

#[test]
fn a_refusal_on_a_providers_host_has_its_error_shape() {
    in_world(async |world| {
        let more = "[service.claude]\npreset = \"anthropic\"\nsecret = \"env:API_KEY\"";
        let scene = Scene::new(world, more).await;
        let reply = scene.client(Way::Transparent).get("https://api.anthropic.com/v1/models").await;
        assert_eq!(reply.header("x-should-retry"), Some("false"));
        let body = reply.expect(403).json();
        assert_eq!(body["error"]["type"], "permission_error");
        assert!(body["error"]["message"].as_str().unwrap().contains("claude.listModels"), "{body}");
    });
}
