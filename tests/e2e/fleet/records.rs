//! The audit lines of what was open when Postern was killed.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// Each entry of the ledger has one line, with the same cost.
pub async fn assert_each_charge_has_one_line(node: &Postern) {
    let ledger = node.ledger().await;
    let has_line = |lines: &[Value], entry: &Value| {
        let same = |line: &Value| ["request_id", "cost_usd"].iter().all(|it| line[it] == entry[it]);
        lines.iter().any(same)
    };
    let lines = eventually("a line for each charge", async || {
        Some(node.audit()).filter(|lines| ledger.iter().all(|entry| has_line(lines, entry)))
    });
    let lines = lines.await;
    let ids = HashSet::<&Value>::from_iter(lines.iter().map(|line| &line["request_id"]));
    assert_eq!(ids.len(), lines.len());
}

async fn killed_with_all_kinds_open(world: &World, more: &str) {
    let office = Office::new(world).await;
    let silent = |request: http::Request<hyper::body::Incoming>| async {
        if request.uri().path() == "/socket" {
            return accept_websocket(request, async |_socket| std::future::pending().await);
        }
        std::future::pending().await
    };
    world.streaming_origin(&["slow.test"], silent).await;
    let _database = world.internet.listen((world.addresses(&["db.test"]).v4, 5432));
    let rules = "allow = [\"open.test\", \"slow.test\"]\ntunnel = [\"db.test:5432\"]";
    let config = Office::CONFIG.replace("allow = [\"open.test\"]", rules) + more;
    let mut postern = world.postern(&config).await;
    let session = postern.session(json!({ "profile": "default" })).await;
    let (client, proxy) =
        (postern.client(Way::Connect).session(&session), postern.address("proxy"));
    postern.ask_model(&session, "test-model").await.expect(200);
    postern.audited(json!({ "status": 200 })).await;

    let _socket = client.websocket("https://slow.test/socket", &[]).await.unwrap();
    let (login, key) = (format!("Proxy-Authorization: Bearer {}", session.token), &session.token);
    let mut unfinished = Vec::new();
    for start in [
        format!("CONNECT db.test:5432 HTTP/1.1\r\n{login}\r\n\r\n\0\0\0\x08hello"),
        format!(
            "PUT http://slow.test/upload HTTP/1.1\r\nHost: slow.test\r\n{login}\r\n\
             Content-Length: 9999999\r\n\r\nhalf"
        ),
        format!(
            "POST /gateway/anthropic/v1/messages HTTP/1.1\r\nHost: {proxy}\r\nx-api-key: {key}\r\n\
             Content-Type: application/json\r\nContent-Length: 99\r\n\r\n{{"
        ),
    ] {
        let mut stream = world.host.connect(proxy).await.unwrap();
        stream.write_all(start.as_bytes()).await.unwrap();
        unfinished.push(stream);
    }
    tokio::time::sleep(Duration::from_secs(4)).await;
    // These are killed as soon as they have been charged for.
    office.stall();
    let gateway = postern.client(Way::Transparent);
    let calls = (0..4).map(|_| gateway.try_send(Office::call(proxy, &session, "test-model")));
    tokio::join!(join_all(calls), async {
        eventually("the calls", async || office.calls().len() == 5).await;
        postern.kill().await;
    });
    postern.start().await;

    let crashed = |mut fields: Value| {
        (fields["error"], fields["session"]) = (json!("crashed"), json!(session.id));
        fields
    };
    for fields in [
        json!({ "path": "/socket", "websocket": true, "decision": "allow" }),
        json!({ "kind": "tunnel", "host": "db.test", "decision": "allow" }),
        json!({ "path": "/upload", "method": "PUT", "bytes_sent": 4 }),
        json!({ "path": "/v1/messages", "decision": "deny", "cost_usd": null }),
        json!({ "model": "test-model", "cost_usd": "0.02", "estimated": true }),
    ] {
        postern.audited(crashed(fields)).await;
    }
    eventually("the charges", async || postern.ledger().await.len() == 5).await;
    assert_each_charge_has_one_line(&postern).await;
    postern.kill().await;
    postern.start().await;
    assert_eq!(postern.stop().await, 0);
    assert_eq!(postern.audit().len(), 9);
}

#[test]
fn what_was_open_at_a_kill_has_one_line_after_the_restart() {
    in_world(async |world| killed_with_all_kinds_open(world, "").await);
}

#[test]
fn a_fleets_node_records_what_it_had_open_too() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        killed_with_all_kinds_open(world, Database::FLEET).await;
    });
}

#[test]
fn a_blocked_audit_pipe_does_not_lose_what_is_open_at_a_kill() {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;
    in_world(async |world| {
        let pipe = world.dir.join("pipe");
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut options = std::fs::File::options();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let mut full = options.open(&pipe).unwrap();
        while full.write(&[b'\n'; 4096]).is_ok() {}
        let _silent = world.internet.listen((world.addresses(&["slow.test"]).v4, 80));
        let mut postern =
            world.postern("audit = '../pipe'\nprofile.default.allow = 'slow.test'").await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let login = format!("Proxy-Authorization: Bearer {}", session.token);
        let mut unfinished = Vec::new();
        // The line of the refusal blocks the writer.
        for host in ["slow.test", "refused.test"] {
            let start = format!(
                "PUT http://{host}/upload HTTP/1.1\r\nHost: {host}\r\n{login}\r\n\
                 Content-Length: 99\r\n\r\nhalf"
            );
            let mut stream = world.host.connect(postern.address("proxy")).await.unwrap();
            stream.write_all(start.as_bytes()).await.unwrap();
            unfinished.push(stream);
        }
        tokio::time::sleep(Duration::from_secs(3)).await;
        postern.kill().await;
        std::fs::remove_file(&pipe).unwrap();
        postern.start().await;
        let is_upload = |line: &str| line.contains("slow.test") && line.contains("crashed");
        let log = || std::fs::read_to_string(&pipe).unwrap_or_default();
        eventually("the upload's line", async || log().lines().any(is_upload)).await;
    });
}
