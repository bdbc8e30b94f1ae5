//! Content codings from a host with a secret.

use std::io::Write;

use flate2::write::{DeflateEncoder, GzEncoder};

use super::*;

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text).unwrap();
    gzip.finish().unwrap()
}

/// Text that compresses to about half.
fn filler(length: usize) -> Vec<u8> {
    let states =
        std::iter::successors(Some(1u64), |it| Some(it.wrapping_mul(0x5851_f42d_4c95_7f2d) + 1));
    states.map(|it| b'a' + (it >> 60) as u8).take(length).collect()
}

/// nginx, serving these files with the coding that their names end in.
async fn archives(world: &World, files: &[(&str, &[u8])]) -> Process {
    files.iter().for_each(|(name, bytes)| drop(world.write(format!("www/{name}"), bytes)));
    let server = format!(
        "root {}/www; location ~ gz$ {{ add_header Content-Encoding gzip; }}
         location ~ zst$ {{ add_header Content-Encoding zstd; }}",
        world.dir.display()
    );
    nginx(world, &HOSTS, &server).await.0
}

fn get(name: &str, headers: &[(&str, &str)]) -> http::Request<Body> {
    request(&format!("GET https://api.test/{name}"), headers, "")
}

#[test]
fn a_compressed_download_keeps_its_bytes_and_can_be_resumed() {
    in_world(async |world| {
        let text = filler(1 << 20);
        let (large, zstd) = (gzip(&text), zstd::encode_all(&text[..], 1).unwrap());
        let small = gzip(&[&text[..900], &SECRET.as_bytes()[..6]].concat());
        let files = [("a.tar.gz", &large[..]), ("a.zst", &zstd), ("small.gz", &small)];
        let _nginx = archives(world, &files).await;
        let scene = Scene::new(world, "").await;
        for client in scene.clients(&[Way::Transparent]) {
            for (name, bytes) in files {
                for headers in [&[][..], &[("accept-encoding", "gzip")]] {
                    let reply = client.send(get(name, headers)).await.expect(200);
                    assert!(reply.body == bytes && reply.header("content-encoding").is_some());
                }
                let (half, end) = (bytes.len() / 2, bytes.len());
                for (range, part) in [(format!("{half}-"), half..end), ("9-99".into(), 9..100)] {
                    let reply =
                        client.send(get(name, &[("range", &format!("bytes={range}"))])).await;
                    assert!(reply.expect(206).body == bytes[part], "{name} {range}");
                }
            }
        }
        let partial = world.write("a.tar.gz", &large[..300_000]);
        let mut curl = scene.sandbox.command("curl");
        curl.args(["-fsS", "-C", "-", "https://api.test/a.tar.gz", "-o"]).arg(&partial).ok().await;
        assert!(std::fs::read(partial).unwrap() == large);
        assert!(scene.postern.audit().iter().all(|line| line["error"].is_null()));
    });
}

#[test]
fn a_compressed_download_gives_no_secret_whole_or_in_ranges() {
    in_world(async |world| {
        let text = [&filler(1 << 20), SECRET.as_bytes(), &filler(1 << 20)].concat();
        let (late, zstd) = (gzip(&text), zstd::encode_all(&text[..], 1).unwrap());
        let early = gzip(format!("key {SECRET}").as_bytes());
        let files = [("late.gz", &late[..]), ("late.zst", &zstd), ("early.gz", &early)];
        let _nginx = archives(world, &files).await;
        let scene = Scene::new(world, "").await;
        for client in scene.clients(&[Way::Transparent]) {
            let masked = client.send(get("early.gz", &[])).await.expect(200);
            assert_eq!(masked.text(), format!("key {}", "*".repeat(SECRET.len())));
            let range = client.send(get("early.gz", &[("range", "bytes=1-")])).await.expect(502);
            assert!(fix_of(&range, "it holds one").contains("without `Range`"));

            for (name, bytes) in &files[..2] {
                let rest = format!("bytes={}-", bytes.len() / 4);
                for (headers, mut got) in [
                    (&[][..], Vec::new()),
                    (&[("range", &*rest)], bytes[..bytes.len() / 4].to_vec()),
                ] {
                    // A reset may overtake the head.
                    let Ok(response) = client.open(get(name, headers)).await else { continue };
                    let mut body = response.into_body();
                    while let Ok(chunk) = next_chunk(&mut body).await {
                        got.extend(chunk.expect("it ends in a failure"));
                    }
                    let mut text = Vec::new();
                    let _ = match name.ends_with("gz") {
                        true => {
                            std::io::copy(&mut flate2::read::GzDecoder::new(&got[..]), &mut text)
                        }
                        false => {
                            std::io::copy(&mut zstd::Decoder::new(&got[..]).unwrap(), &mut text)
                        }
                    };
                    assert!(bytes.starts_with(&got) && text.len() <= 1 << 20, "{}", text.len());
                }
            }
        }
    });
}

#[test]
fn what_a_decoder_skips_gives_no_secret_either() {
    in_world(async |world| {
        let line = format!("\nkey {SECRET}\n").into_bytes();
        let mut named =
            flate2::GzBuilder::new().comment(&line[..]).write(Vec::new(), Default::default());
        named.write_all(b"ok").unwrap();
        let skippable = [&b"\x50\x2a\x4d\x18"[..], &(line.len() as u32).to_le_bytes(), &line];
        let zstd = |text: &[u8]| zstd::encode_all(text, 1).unwrap();
        let block = zstd(&[&line[..], &filler(5000)].concat());
        let files = [
            ("trailing.gz", &[gzip(b"ok"), line.clone()].concat()[..]),
            ("comment.gz", &named.finish().unwrap()),
            ("skippable.zst", &[skippable.concat(), zstd(b"ok")].concat()),
            ("cut.zst", &block[..block.len() - 1]),
        ];
        let _nginx = archives(world, &files).await;
        let scene = Scene::new(world, "").await;
        let client = scene.client(Way::Transparent);
        for (name, bytes) in &files[..3] {
            let mut pieces = Vec::new();
            for start in (0..bytes.len()).step_by(5) {
                let range = format!("bytes={start}-{}", start + 4);
                pieces.extend(client.send(get(name, &[("range", &range)])).await.expect(206).body);
            }
            let masked = "*".repeat(SECRET.len());
            let expected = String::from_utf8_lossy(bytes).replace(SECRET, &masked);
            assert_eq!(String::from_utf8_lossy(&pieces), expected);
            assert_eq!(client.send(get(name, &[])).await.body, pieces);
        }
        assert!(client.try_send(get("cut.zst", &[])).await.is_err());
    });
}

#[test]
fn the_bytes_before_a_range_have_a_record_and_are_counted() {
    in_world(async |world| {
        let large = gzip(&filler(1 << 20));
        let _nginx = archives(world, &[("a.gz", &large)]).await;
        let scene = Scene::new(world, "").await;
        let last = get("a.gz", &[("range", "bytes=-1")]);
        scene.client(Way::Transparent).send(last).await.expect(206);
        for (status, bytes) in [(200, large.len() - 1), (206, 1)] {
            let line = json!({ "status": status, "bytes_received": bytes, "error": null });
            scene.postern.audited(line).await;
        }
    });
}

#[test]
fn sloppy_codings_are_read_as_clients_read_them() {
    in_world(async |world| {
        let text = format!("key {SECRET}.").into_bytes();
        let mut deflate = DeflateEncoder::new(Vec::new(), Default::default());
        deflate.write_all(&text).unwrap();
        let cases: [(&str, Bytes); 7] = [
            ("gzip, gzip", gzip(&[gzip(&text), b"\n".into(), text.clone()].concat()).into()),
            ("gzip", [gzip(&text), b"\r\n\0".into()].concat().into()),
            ("deflate", deflate.finish().unwrap().into()),
            ("gzip, gzip", gzip(&gzip(&text)).into()),
            ("UTF-8", text.clone().into()),
            ("none", text.clone().into()),
            ("gzip", text.into()),
        ];
        let count = cases.len();
        world
            .origin(&["api.test"], move |seen| {
                let (coding, body) = &cases[seen.target()[1..].parse::<usize>().unwrap()];
                respond(200, &[("content-encoding", coding)], body.clone())
            })
            .await;
        let scene = Scene::new(world, "").await;
        for case in 0..count {
            let reply = scene.client(Way::Transparent).send(get(&case.to_string(), &[])).await;
            assert_eq!(reply.text(), format!("key {}.", "*".repeat(SECRET.len())), "{case}");
        }
    });
}
