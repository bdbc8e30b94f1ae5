//! Request and response heads that bend the rules.

use super::*;

#[test]
fn a_target_with_bytes_that_a_browser_would_escape_is_forwarded() {
    in_world(async |world| {
        world.origin(&HOSTS, |seen| respond(200, &[], format!("{}\n", seen.target()))).await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        let sent = ["/search?q=stars:>100", "/?q=\"a\"<b", "/<`a`>?`", "/plain"];
        let seen = "/search?q=stars:%3E100\n/?q=%22a%22%3Cb\n/%3C%60a%60%3E?`\n/plain\n";
        for (host, version) in HOSTS.into_iter().flat_map(|it| [(it, "--http1.1"), (it, "--http2")])
        {
            let mut curl = scene.sandbox.command("curl");
            curl.args(["-sSg", version]).args(sent.map(|target| format!("https://{host}{target}")));
            assert_eq!(curl.ok().await, seen, "{version}");
        }
        // Pipelined, on the proxy listener, and not UTF-8.
        let get = |target: &[u8], end: &[u8]| {
            [b"GET http://open.test", target, b" HTTP/1.1\r\nHost: open.test\r\n", end].concat()
        };
        let both = [get(b"/?a=<", b"\r\n"), get(b"/?caf\xe9", b"Connection: close\r\n\r\n")];
        let proxy = scene.sandbox.connect(scene.postern.address("proxy")).await.unwrap();
        let responses = raw(proxy, both.concat()).await;
        assert!(
            responses.contains("/?a=%3C\n") && responses.ends_with("/?caf%E9\n"),
            "{responses}"
        );
    });
}

#[test]
fn only_the_target_is_escaped_when_a_request_arrives_byte_by_byte() {
    in_world(async |world| {
        let origin = world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        let mut proxy = scene.sandbox.connect(scene.postern.address("proxy")).await.unwrap();
        proxy.set_nodelay(true).unwrap();
        let text = "|PUT http://open.test/< HTTP/1.1|X: <a>|Content-Length: 3||<b>";
        for byte in text.replace('|', "\r\n").bytes() {
            proxy.write_u8(byte).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        assert!(read_head(&mut proxy).await.contains(" 200 "));
        let seen = origin.last();
        assert_eq!(
            (seen.target(), seen.header("x"), &seen.body[..]),
            ("/%3C", Some("<a>"), &b"<b>"[..])
        );
    });
}

/// As Go's client does, this one puts each path in HPACK's table, and refers to old entries.
#[test]
fn escaped_paths_do_not_upset_the_http2_header_table() {
    in_world(async |world| {
        let origin = world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        let client = scene.client(Way::Transparent).http2(true);
        let mut stream = client.stream("https://open.test/").await.unwrap();
        let frame = |kind: u8, flags: u8, id: u32, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, flags], &id.to_be_bytes()[..], payload].concat()
        };
        let preface = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"")].concat();
        stream.write_all(&preface).await.unwrap();
        let path = format!("/?{}", ">".repeat(40));
        // 50 entries of 79 bytes, and the authority's, fill the client's table of 4,096.
        for number in 0..50u8 {
            // The authority is behind the paths of all requests but the first.
            let authority =
                if number == 0 { b"\x41\x09open.test".into() } else { vec![0x80 + 62 + number] };
            let block =
                [&[0x82, 0x87, 0x44, path.len() as u8], path.as_bytes(), &authority].concat();
            stream.write_all(&frame(1, 5, 1 + 2 * u32::from(number), &block)).await.unwrap();
            if number == 0 {
                soon("Postern's SETTINGS", stream.read_u8()).await.unwrap();
                stream.write_all(&frame(4, 1, 0, b"")).await.unwrap();
            }
        }
        stream.flush().await.unwrap();
        eventually("every request", async || origin.seen().len() == 50).await;
        assert!(origin.seen().iter().all(|seen| seen.target() == path.replace('>', "%3E")));
    });
}

#[test]
fn a_sloppy_response_head_is_relayed_less_what_cannot_be_represented() {
    in_world(async |world| {
        let cookies =
            (0..1500).map(|number| format!("Set-Cookie: c{number}=1|")).collect::<String>();
        let chunked = "Transfer-Encoding: chunked|";
        let cases = [
            "HTTP/1.1 200 OK|Bad Name: 1|X-Probe: a b|Content-Length: 2||ok".into(),
            "HTTP/1.1 200 OK|X-Probe: a|\t b|Content-Length : 2||ok".into(),
            "HTTP/1.1 200 OK|no colon|X-Bell: \x07|X-Probe: a b||ok".into(),
            "http/1.1  200  OK\nX-Probe: a b\nContent-Length: 2\n\nok".into(),
            "HTTP/1.1 200|Transfer-Encoding: identity|X-Probe: a b|Content-Length: 2||ok, more"
                .into(),
            format!("HTTP/1.1 103 Hints||HTTP/1.0 200 OK|X-Probe: a b|{chunked}|2|ok|0||"),
            format!("HTTP/1.1 200 OK|X-Probe: a b|{chunked}{chunked}|2|ok|0||"),
            format!("HTTP/1.1 200 OK|X-Probe: a b|{chunked}|2\nok\n0\n\n"),
            "HTTP/1.1 200 OK|X-Probe: a b|Transfer-Encoding:| chunked||2|ok|0||".into(),
            format!("HTTP/1.1 200 OK|{cookies}X-Probe: a b|Content-Length: 2||ok"),
        ];
        let count = cases.len();
        scripted(world, move |head| {
            let case: &String = &cases[target(head)[1..].parse::<usize>().unwrap()];
            case.replace('|', "\r\n")
        })
        .await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        for (host, version) in HOSTS.into_iter().flat_map(|it| [(it, "--http1.1"), (it, "--http2")])
        {
            for case in 0..count {
                let mut curl = scene.sandbox.command("curl");
                let text =
                    curl.args(["-sSi", version, &format!("https://{host}/{case}")]).ok().await;
                let text = text.to_lowercase();
                assert!(
                    text.contains("x-probe: a b\r\n") && text.ends_with("\r\n\r\nok"),
                    "{text}"
                );
                let cookies = if case == count - 1 { 1500 } else { 0 };
                assert_eq!(text.matches("set-cookie").count(), cookies);
            }
        }
    });
}

#[test]
fn a_request_may_have_many_headers_and_gets_their_usual_case() {
    in_world(async |world| {
        scripted(world, |head| format!("HTTP/1.1 200 OK\r\n\r\n{head}")).await;
        let scene = Scene::new(world, ALLOW_OPEN).await;
        let names: Vec<_> = (0..300).map(|number| format!("x-field-{number}")).collect();
        let headers: Vec<_> = names.iter().map(|name| (&**name, "1")).collect();
        for client in scene.clients(&[Way::Transparent]) {
            let reply =
                client.send(request("GET https://open.test/", &headers, "")).await.expect(200);
            // An HTTP/2 client would have spoken HTTP/1 to this server, in this case.
            let is_http2 = reply.version == http::Version::HTTP_2;
            let spelling = if is_http2 { "X-Field-" } else { "x-field-" };
            assert_eq!(reply.text().matches(spelling).count(), 300);
        }
    });
}

#[test]
fn an_ambiguous_response_is_refused_with_its_cause_and_a_tunnel_gets_it() {
    const CASES: [(&str, &str); 4] = [
        ("HTTP/1.1 200 OK|Content-Length: 2|Content-Length: 3||oka", "`Content-Length` is not one"),
        ("HTTP/1.1 200 OK|Content-Length: two||ok", "`Content-Length` is not one number"),
        ("HTTP/1.1 200 OK|Transfer-Encoding: gzip, chunked||2|ok|0||", "transfer coding"),
        ("ICY 200 OK||ok", "not HTTP/1.0 or HTTP/1.1"),
    ];
    in_world(async |world| {
        let case = |number: usize| CASES[number].0.replace('|', "\r\n");
        scripted(world, move |head| case(target(head)[1..].parse().unwrap())).await;
        let scene = Scene::new(world, "").await;
        for (number, (_, cause)) in CASES.iter().enumerate() {
            scene.reload(ALLOW_OPEN).await;
            let client = scene.client(Way::Transparent);
            let reply = client.get(&format!("https://open.test/{number}")).await.expect(502);
            scene.reload(&format!("{ALLOW_OPEN}{}", tunnel_rule(&fix_of(&reply, cause)))).await;
            let stream =
                client.trusting(&world.ca.pem()).stream("https://open.test/").await.unwrap();
            assert_eq!(raw(stream, format!("GET /{number} HTTP/1.0\r\n\r\n")).await, case(number));
        }
    });
}

#[test]
fn a_request_that_cannot_be_parsed_is_told_why() {
    in_world(async |world| {
        let scene = Scene::new(world, ALLOW_OPEN).await;
        let long = format!("X: {}", "a".repeat(200 << 10));
        for (fields, status, cause) in [
            ("Content-Length: 1\r\nContent-Length: 2", 400, "`Content-Length` is not one number"),
            ("Bad Name: 1", 400, "invalid HTTP header"),
            (&long, 431, "its head is too long"),
        ] {
            let stream = scene.client(Way::Connect).stream("https://open.test/").await.unwrap();
            let text =
                raw(stream, format!("POST / HTTP/1.1\r\nHost: open.test\r\n{fields}\r\n\r\n"))
                    .await;
            let (head, body) = text.split_once("\r\n\r\n").unwrap();
            assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{text}");
            assert!(head.contains(&format!("content-length: {}", body.len())), "{text}");
            let body: Value = serde_json::from_str(body).unwrap();
            assert!(body["message"].as_str().unwrap().contains(cause), "{text}");
            scene
                .postern
                .audited(json!({ "request_id": body["request_id"], "status": status }))
                .await;
        }
    });
}
