//! `postern upgrade`.

use std::cell::Cell;
use std::os::unix::fs::symlink;

use nix::sys::signal::{SIGKILL, SIGTERM, kill};

use super::tunnels::{greet, greeted};
use super::*;

const OPEN: &str = "allow = [\"open.test\", \"endless.test\"]";

fn endless_request() -> http::Request<Body> {
    request("GET https://endless.test/", &[], "")
}

#[test]
fn upgrades_under_load_fail_nothing_and_lose_no_record() {
    in_world(async |world| {
        world.origin(&["open.test", "api.test"], ok).await;
        let mut scene = Scene::new(world, OPEN).await;
        let (is_done, sent) = (Cell::new(false), Cell::new(0));
        let load = scene.clients(&EVERY_WAY).into_iter().map(async |client| {
            while !is_done.get() {
                client.send(scene.keyed("GET https://api.test/", "")).await.expect(200);
                scene.admin("GET", "", Value::Null).await.expect(200);
                sent.set(sent.get() + 1);
            }
        });
        let upgrades = async {
            let mut said = Vec::new();
            for _ in 0..3 {
                said.push(scene.postern.upgrade().await);
                let before = sent.get();
                eventually("more requests", async || sent.get() > before + 12).await;
            }
            is_done.set(true);
            said
        };
        let (_, mut said) = tokio::join!(futures_util::future::join_all(load), upgrades);
        said.dedup();
        assert_eq!(said.len(), 3, "{said:?}");
        assert_eq!(scene.postern.process().wait().await, 0);
        eventually("every request's line and count", async || {
            let counted = scene.postern.usage(&scene.session).await["requests"] == sent.get();
            counted && scene.postern.audit().len() == sent.get()
        })
        .await;
    });
}

#[test]
fn the_old_process_cuts_the_streams_whose_session_or_rule_has_gone() {
    in_world(async |world| {
        endless(world, &["endless.test", "open.test"]).await;
        let mut scene = Scene::new(world, OPEN).await;
        let other = scene.postern.session(json!({ "profile": "default" })).await;
        let others = scene.postern.client(Way::Connect).session(&other);
        let mut of_session = open_stream(&scene.client(Way::Transparent), endless_request()).await;
        let mut of_rule = open_stream(&others, request("GET https://open.test/", &[], "")).await;
        scene.postern.upgrade().await;

        scene.postern.cli(&["session", "end", &scene.session.id]).await.ok();
        assert!(next_chunk(&mut of_session).await.is_err());
        assert!(scene.postern.process().is_running());
        scene.reload("allow = [\"endless.test\"]").await;
        assert!(next_chunk(&mut of_rule).await.is_err());
        assert_eq!(scene.postern.process().wait().await, 0);
        scene.postern.audited(json!({ "host": "open.test", "error": "revoked" })).await;
    });
}

#[test]
fn the_old_process_stops_at_its_timeout_or_when_it_cannot_follow_the_policy() {
    in_world(async |world| {
        endless(world, &["endless.test"]).await;
        for (timeout, is_config_broken) in [("1s", false), ("1h", true)] {
            let config = format!(
                "drain_timeout = \"1s\"\nupgrade_timeout = \"{timeout}\"\n[profile.default]\n{OPEN}"
            );
            let mut postern = world.postern(&config).await;
            let session = postern.session(json!({ "profile": "default" })).await;
            let client = postern.client(Way::Connect).session(&session);
            let mut stream = open_stream(&client, endless_request()).await;
            postern.upgrade().await;
            if is_config_broken {
                postern.write_config("key_of_a_later_version = 1");
            }
            assert!(next_chunk(&mut stream).await.is_err());
            assert_eq!(postern.process().wait().await, 0);
            drop(open_stream(&client, endless_request()).await);
        }
    });
}

#[test]
fn an_address_that_the_old_process_gave_still_names_its_tunnel() {
    in_world(async |world| {
        world.tcp_origin(&["db.test"], 5432, |stream| greet(stream, "hello")).await;
        let scene = Scene::new(world, "tunnel = [\"db.test:5432\"]").await;
        let client = scene.client(Way::Transparent).at(scene.sandbox.resolve("db.test").await[0]);
        let mut open = Vec::new();
        for _ in 0..2 {
            open.push(greeted(&client, "tcp://any.test:5432", "hello").await);
            scene.postern.upgrade().await;
        }
        open.push(greeted(&client, "tcp://any.test:5432", "hello").await);
        for mut stream in open {
            stream.write_all(b"query").await.and(stream.shutdown().await).unwrap();
            assert_eq!(raw(stream, "").await, "query");
        }
    });
}

#[test]
fn a_failed_upgrade_says_why_and_changes_nothing() {
    in_world(async |world| {
        world.origin(&["open.test"], ok).await;
        let config = format!("[profile.default]\n{OPEN}");
        let mut postern = world.stopped_postern(&config);
        assert_eq!(postern.cli(&["upgrade"]).await.code, 1);
        let installed = world.dir.join("postern");
        let install = |program: &std::path::Path| {
            std::fs::remove_file(&installed).ok();
            symlink(program, &installed).unwrap();
        };
        install(POSTERN.as_ref());
        postern.serve = world.command(&installed);
        let path = postern.config_path();
        postern.serve.arg("serve").env("POSTERN_CONFIG", path);
        postern.start().await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let fails = async |cause: &str| {
            let output = postern.cli(&["upgrade"]).await;
            assert!(output.code == 2 && output.stderr.contains(cause), "{output:?}");
            let client = postern.client(Way::Connect).session(&session);
            client.get("https://open.test/").await.expect(200);
        };

        install(&tool("false"));
        fails("ended at once").await;
        install(&tool("true"));
        fails("the new process ended").await;
        install(POSTERN.as_ref());
        postern.write_config(&format!("admin_token = \"env:UNSET\"\n{config}"));
        fails("UNSET").await;
        let fleet = "[fleet]\nstore = 'env:URL'\ntoken_key = 'env:KEY'";
        postern.write_config(&format!("{config}\n{fleet}\n[ca]\ncert = 'env:A'\nkey = 'env:B'"));
        fails("`store` has changed").await;

        // A key that only a start reads is applied.
        postern.write_config(&format!("listen.metrics = \"127.0.0.1:9999\"\n{config}"));
        postern.upgrade().await;
        assert_eq!(postern.process().wait().await, 0);
        postern.client(Way::Transparent).get("http://127.0.0.1:9999/readyz").await.expect(200);
        assert!(world.host.connect(postern.address("metrics")).await.is_err());
    });
}

#[test]
fn clients_of_the_admin_api_move_to_the_new_process() {
    in_world(async |world| {
        let mut postern = world.postern("[profile.default]").await;
        let head = |path: &str| {
            let token = postern.admin_token();
            format!(
                "GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n"
            )
        };
        let mut open = Vec::new();
        for path in ["/v1/whoami", "/v1/audit?follow=true"] {
            let mut stream = world.host.connect(postern.address("admin")).await.unwrap();
            stream.write_all(head(path).as_bytes()).await.unwrap();
            assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
            open.push(stream);
        }
        postern.upgrade().await;
        assert_eq!(postern.process().wait().await, 0);
        postern.admin("GET", "/v1/whoami", Value::Null).await.expect(200);
    });
}

#[test]
fn an_old_process_that_cannot_read_the_store_cuts_its_streams_within_the_lease() {
    in_world(async |world| {
        endless(world, &["endless.test"]).await;
        let scene = Scene::new(world, &format!("{OPEN}\n[fleet]\nlease = \"2s\"")).await;
        let mut stream = open_stream(&scene.client(Way::Connect), endless_request()).await;
        scene.postern.upgrade().await;
        let store = rusqlite::Connection::open(scene.postern.dir.join("state/postern.db")).unwrap();
        store.execute_batch("UPDATE postern SET format = 99, oldest_writer = 99").unwrap();
        assert!(next_chunk(&mut stream).await.is_err());
    });
}

#[test]
fn what_the_old_process_had_open_at_a_kill_is_recorded_by_the_new_one() {
    in_world(async |world| {
        endless(world, &["endless.test"]).await;
        let mut scene = Scene::new(world, OPEN).await;
        let _stream = open_stream(&scene.client(Way::Connect), endless_request()).await;
        let journals = scene.postern.dir.join("state/open-requests");
        eventually("the journal", async || std::fs::read_dir(&journals).is_ok()).await;
        scene.postern.upgrade().await;
        scene.postern.kill().await;
        scene.postern.audited(json!({ "host": "endless.test", "error": "crashed" })).await;
        assert_eq!(scene.postern.audit().len(), 1);
    });
}

#[test]
fn only_after_a_crash_of_the_new_process_does_the_old_one_skip_its_drain() {
    in_world(async |world| {
        endless(world, &["endless.test"]).await;
        for signal in [SIGKILL, SIGTERM] {
            let config = format!("drain_timeout = \"1h\"\n[profile.default]\n{OPEN}");
            let mut postern = world.postern(&config).await;
            let session = postern.session(json!({ "profile": "default" })).await;
            let client = postern.client(Way::Connect).session(&session);
            let stream = open_stream(&client, endless_request()).await;
            kill(postern.upgrade().await, signal).unwrap();
            let is_closed = async || world.host.connect(postern.address("admin")).await.is_err();
            eventually("the new process's end", is_closed).await;
            assert!(postern.process().is_running());
            postern.process().signal(SIGTERM);
            if signal == SIGTERM {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                assert!(postern.process().is_running());
                drop(stream);
            }
            assert_eq!(postern.process().wait().await, 0);
        }
    });
}

#[test]
fn a_dns_query_that_the_old_process_took_is_answered() {
    in_world(async |world| {
        world.origin(&["open.test"], ok).await;
        let scene = Scene::new(world, OPEN).await;
        world.dns.set_silent(true);
        let upgrade = async {
            eventually("the query", async || !world.dns.queries().is_empty()).await;
            scene.postern.upgrade().await;
            world.dns.set_silent(false);
        };
        // The sandbox asks only once. The resolver's silence may end in a failure, but not in none.
        let (_, ()) = tokio::join!(scene.sandbox.resolve("open.test"), upgrade);
        assert_eq!(scene.sandbox.resolve("open.test").await.len(), 1);
    });
}
