//! A secret never comes back, and is written nowhere.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, Response};

use super::*;

fn encoded(coding: &str, text: &[u8]) -> Vec<u8> {
    match coding {
        "gzip" => {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(text).unwrap();
            gzip.finish().unwrap()
        }
        "zstd" => zstd::encode_all(text, 3).unwrap(),
        _ => text.to_vec(),
    }
}

fn spellings() -> [String; 4] {
    [
        SECRET.into(),
        SECRET.replace('/', "%2F").replace('+', "%2b").replace('=', "%3D"),
        SECRET.replace('/', "\\/").replace('=', "\\u003d"),
        BASE64_STANDARD.encode(format!("user:{SECRET}")),
    ]
}

/// Quotes the secret everywhere, three bytes at a time, in the coding that the path names.
async fn leaky(world: &World) -> Origin {
    let answer = |request: http::Request<_>| async move {
        let coding = request.uri().path()[1..].to_owned();
        let (sender, body) = channel();
        let answer = Response::builder().status(401).header("content-encoding", &coding);
        let answer = answer.header("x-seen", format!("key {SECRET}")).header("trailer", "x-last");
        tokio::spawn(async move {
            for chunk in encoded(&coding, spellings().join("\n").as_bytes()).chunks(3) {
                sender.send(chunk.to_vec()).await;
            }
            let last = ("x-last".parse().unwrap(), SECRET.parse().unwrap());
            sender.trailers(HeaderMap::from_iter([last])).await;
        });
        answer.body(body).unwrap()
    };
    world.streaming_origin(&["api.test"], answer).await
}

#[test]
fn the_secret_is_masked_however_it_is_spelled_split_or_compressed() {
    in_world(async |world| {
        leaky(world).await;
        let mut scene = Scene::new(world, "").await;
        let mask = "*".repeat(SECRET.len());
        for client in scene.clients(&EVERY_WAY) {
            for coding in ["identity", "gzip", "zstd"] {
                // No key is sent: the host may be giving back what it got earlier.
                let call =
                    request(&format!("GET https://api.test/{coding}"), &[("te", "trailers")], "");
                let reply = client.send(call).await.expect(401);
                assert_eq!(reply.header("x-seen"), Some(&*format!("key {mask}")));
                assert!(reply.trailers.get("x-last").is_none_or(|last| last == &mask));
                assert!(reply.version != http::Version::HTTP_2 || reply.trailers.len() == 1);
                let text = reply.text();
                assert_eq!(text.lines().count(), 4);
                for (line, spelling) in text.lines().zip(spellings()) {
                    assert_eq!(line.len(), spelling.len());
                    assert!(line.contains(&mask), "{coding}: {line}");
                }
            }
            let unknown = client.send(scene.keyed("GET https://api.test/compress", "")).await;
            assert!(!unknown.expect(502).text().contains("Canary"));
        }

        let metrics = scene.postern.metrics().await;
        let session = scene.admin("GET", "", Value::Null).await.text();
        assert_eq!(scene.postern.stop().await, 0);
        let files = glob::glob(scene.postern.dir.join("**/*").to_str().unwrap()).unwrap().flatten();
        let files: Vec<_> = files.filter_map(|path| std::fs::read(path).ok()).collect();
        assert!(files.len() >= 5);
        for text in files.into_iter().chain([metrics, session, scene.postern.log()].map(Into::into))
        {
            let text = String::from_utf8_lossy(&text);
            assert!(!text.contains("Canary") && !text.contains(&scene.session.token));
        }
    });
}

#[test]
fn a_key_that_is_cut_unprefixed_or_wrapped_is_masked() {
    const KEY: &str = "sk-ant-api03-Zq7wK2mVd9XbR4tLc8NfJ3hYp6GsA1uE5oTiB0xD_4kPz8QeW1rYu7IaS3dFg9HjK5lZx2CvB6nM0-qT8wEr4tYu2iOAA";
    in_world(async |world| {
        let encoded = BASE64_STANDARD.encode(&KEY[..105]);
        let quotes = [&KEY[..100], &KEY[13..], &encoded[..76], &encoded[76..]].map(str::to_owned);
        let text = |[cut, bare, first, second]: [String; 4]| {
            format!(
                "keys start with sk-ant-api03-, unlike {cut}... or '{bare}':\n{first}\n{second}\n"
            )
        };
        let (body, header) = (text(quotes.clone()), quotes[0].clone());
        let answer = move |_: &Seen| respond(401, &[("x-seen", &header)], body.clone());
        world.origin(&["api.test"], answer).await;
        let config = format!("{CONFIG}sources = [\"10.200.0.0/16\"]");
        let _postern = world.postern_with(&config, &[("API_KEY", KEY)]).await;
        let reply = world.sandbox().await.client(Way::Transparent).get("https://api.test/").await;
        assert_eq!(reply.header("x-seen"), Some(&*"*".repeat(100)));
        assert_eq!(reply.text(), text(quotes.map(|quote| "*".repeat(quote.len()))));
    });
}

#[test]
fn an_innocent_response_is_unchanged_and_only_gzip_is_asked_for() {
    in_world(async |world| {
        let text = format!("{} and at the very end {}", &SECRET[..20], &SECRET[..20]).repeat(5000);
        let body = encoded("gzip", text.as_bytes());
        let answer = move |_: &Seen| respond(200, &[("content-encoding", "gzip")], body.clone());
        let origin = world.origin(&["api.test", "open.test"], answer).await;
        let scene = Scene::new(world, "allow = [\"open.test\"]").await;
        let client = scene.client(Way::Transparent);
        let accept = [("accept-encoding", "br, gzip, dcz")];
        let reply = client.send(request("GET https://api.test/", &accept, "")).await;
        assert_eq!((reply.header("content-encoding"), reply.text()), (None, text));
        assert_eq!(origin.last().header("accept-encoding"), Some("gzip"));

        let reply = client.send(request("GET https://open.test/", &accept, "")).await;
        assert_eq!(reply.header("content-encoding"), Some("gzip"));
        assert_eq!(origin.last().header("accept-encoding"), Some("br, gzip, dcz"));
    });
}

#[test]
fn the_status_line_and_header_names_are_covered() {
    in_world(async |world| {
        const KEY: &str = "Canary-9f3aB7c1D2e4F6a8";
        let serve = |mut stream: TlsStream| async move {
            read_head(&mut stream).await;
            let answer = format!("HTTP/1.1 401 {KEY}\r\nX-{KEY}: 1\r\nContent-Length: 0\r\n\r\n");
            stream.write_all(answer.as_bytes()).await.unwrap();
            stream.shutdown().await.unwrap();
        };
        world.tls_origin(&["api.test"], 443, serve).await;
        let config = format!("{CONFIG}sources = [\"10.200.0.0/16\"]");
        let _postern = world.postern_with(&config, &[("API_KEY", KEY)]).await;
        let client = world.sandbox().await.client(Way::Transparent);
        let stream = client.stream("https://api.test/").await.unwrap();
        let answer =
            raw(stream, "GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n").await;
        assert!(answer.starts_with("HTTP/1.1 401") && !answer.contains("anary"), "{answer}");
    });
}

#[test]
fn the_process_leaves_no_core_dump() {
    in_world(async |world| {
        let mut postern = world.postern("").await;
        let limits =
            std::fs::read_to_string(format!("/proc/{}/limits", postern.process().id())).unwrap();
        let core = limits.lines().find(|line| line.starts_with("Max core")).unwrap();
        assert_eq!(core.split_whitespace().collect::<Vec<_>>()[4..6], ["0", "0"]);
    });
}
