//! One node on SQLite: killed, with a full disk, and with an audit log that nobody reads.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{cost, crash_rounds};
use crate::support::*;

/// What Postern has acknowledged.
#[derive(Default)]
struct Acknowledged {
    made: Vec<Session>,
    ended: HashSet<String>,
}

/// Makes, uses and ends sessions until Postern is gone.
async fn churn(
    node: &Node,
    [client, proxy]: &[Client; 2],
    acknowledged: &Mutex<Acknowledged>,
) -> anyhow::Result<()> {
    let bearer = format!("Bearer {}", node.admin_token());
    let admin = async |method: &str, path: &str, body: &'static str| {
        let line = format!("{method} http://{}/v1/sessions{path}", node.address("admin"));
        client.try_send(request(&line, &[("authorization", &bearer)], body)).await
    };
    for round in 0.. {
        let new = r#"{"profile": "default", "budget_usd": "0.03"}"#;
        let json = admin("POST", "", new).await?.expect(201).json();
        let text = |key: &str| json[key].as_str().unwrap().to_owned();
        let session = Session { id: text("id"), token: text("token"), json: json.clone() };
        acknowledged.lock().made.push(session.clone());
        let call = || client.try_send(Office::call(node.address("proxy"), &session, "test-model"));
        for reply in join_all((0..4).map(|_| call())).await {
            assert!(matches!(reply?.status, 200 | 402));
        }
        let closed = request("GET http://closed.test/", &[], "");
        proxy.clone().session(&session).try_send(closed).await?.expect_refusal("not_allowed");
        if round % 2 == 0 {
            admin("DELETE", &format!("/{}", session.id), "").await?.expect(200);
            acknowledged.lock().ended.insert(session.id);
        }
    }
    Ok(())
}

#[test]
fn kill_9_loses_no_acknowledged_change_and_leaves_no_call_uncharged() {
    let rounds = crash_rounds();
    in_world_for(Duration::from_secs(60) * rounds, async |world| {
        let office = Office::new(world).await;
        let mut postern = world.postern(Office::CONFIG).await;
        let (node, clients) =
            (postern.clone(), [Way::Transparent, Way::Connect].map(|it| postern.client(it)));
        let mut sessions = 0;
        for round in 0..rounds {
            let (acknowledged, before) = (Mutex::default(), office.calls().len());
            tokio::join!(join_all((0..6).map(|_| churn(&node, &clients, &acknowledged))), async {
                eventually("traffic", async || office.calls().len() > before + 20).await;
                // Each round dies at another point of the work.
                tokio::time::sleep(Duration::from_millis(u64::from(round) * 37 % 200)).await;
                postern.kill().await;
            });
            postern.start().await;

            let Acknowledged { made, ended } = acknowledged.into_inner();
            for session in &made {
                let events = postern.events(&format!("session={}", session.id)).await;
                let count = |kind: &str| events.iter().filter(|it| it["type"] == kind).count();
                let shown = postern.read(&format!("/v1/sessions/{}", session.id)).await;
                assert_eq!(shown["held_usd"], "0.00");
                let active = shown["state"] == "active";
                assert_eq!(
                    (count("session.created"), count("session.ended")),
                    (1, usize::from(!active))
                );
                assert!(!(active && ended.contains(&session.id)), "an ending was forgotten");
                assert_eq!(postern.fetch(session, "http://open.test/").await.status == 200, active);
            }
            sessions += made.len();
        }

        let events = postern.events("limit=1000").await;
        assert!(events.iter().zip(1..).all(|(event, id)| event["id"] == id));
        super::records::assert_each_charge_has_one_line(&postern).await;
        let (ledger, calls) = (postern.ledger().await, office.calls());
        let mut charged = HashMap::<&Value, Vec<Value>>::new();
        ledger
            .iter()
            .for_each(|entry| charged.entry(&entry["session"]).or_default().push(entry.clone()));
        let mut used = HashMap::<&Value, u64>::new();
        calls.iter().for_each(|it| {
            *used.entry(&it["metadata"]["user_id"]).or_default() += Office::tokens(it)
        });
        for (session, tokens) in used {
            let nanos = cost(&charged[session]).nanos() as u64;
            let is_half = |it: &&Value| it["session"] == *session && it["data"]["percent"] == 50;
            assert_eq!(events.iter().filter(is_half).count(), usize::from(nanos >= 15_000_000));
            assert!(
                (tokens * 10_000..=30_000_000).contains(&nanos),
                "{session}: {nanos} for {tokens}"
            );
        }
        let requests: HashSet<_> = ledger.iter().map(|entry| &entry["request_id"]).collect();
        assert_eq!(requests.len(), ledger.len());
        assert_eq!(office.closed.connections(), 0);
        let search =
            world.command("grep").args(["-rlF", Office::KEY, "logs"]).arg(&postern.dir).run().await;
        assert_eq!(search.code, 1, "{search:?}");
        let estimated = ledger.iter().filter(|entry| entry["estimated"] == true).count();
        println!(
            "{rounds} kills, {sessions} sessions, {} calls, {estimated} charged as estimates",
            calls.len()
        );
    });
}

/// A folder on a disk of its own, and a function that fills the disk and gives the filler's path.
async fn small_disk(world: &World) -> impl Fn() -> PathBuf {
    let folder = world.dir.join("disk");
    fs::create_dir(&folder).unwrap();
    world
        .command("mount")
        .args(["-t", "tmpfs", "-o", "size=8m,mode=700", "disk"])
        .arg(&folder)
        .ok()
        .await;
    move || {
        let filler = folder.join("filler");
        fs::write(&filler, vec![0; 9 << 20]).unwrap_err();
        filler
    }
}

#[test]
fn with_a_full_disk_nothing_is_spent_and_a_running_call_is_charged_later() {
    in_world(async |world| {
        let (office, fill) = (Office::new(world).await, small_disk(world).await);
        let mut postern = world.stopped_postern(Office::CONFIG);
        std::os::unix::fs::symlink("../disk", postern.dir.join("state")).unwrap();
        postern.start().await;
        let session = postern.session(json!({ "profile": "default" })).await;

        office.stall();
        let (running, filler) = tokio::join!(postern.ask_model(&session, "test-model"), async {
            eventually("the call", async || office.calls().len() == 1).await;
            let filler = fill();
            office.answer(100);
            filler
        });
        running.expect(200);
        postern.ask_model(&session, "test-model").await.expect_refusal("store_unavailable");
        postern.admin("POST", "/v1/sessions", json!({ "profile": "default" })).await.expect(503);
        postern.fetch(&session, "http://open.test/").await.expect(200);
        assert_eq!(office.calls().len(), 1);

        fs::remove_file(filler).unwrap();
        eventually("recovery", async || {
            postern.ask_model(&session, "test-model").await.status == 200
        })
        .await;
        eventually("both charges", async || cost(&postern.ledger().await).to_string() == "0.02")
            .await;
    });
}

/// Sends requests until they are refused, calls `mend`, and gives the number that went through.
async fn through_an_audit_fault(office: &Office, postern: &Postern, mend: impl FnOnce()) -> usize {
    let session = postern.session(json!({ "profile": "default" })).await;
    let url = format!("http://open.test/{}", "long/".repeat(400));
    let refusal = async || {
        let replies = join_all((0..10).map(|_| postern.fetch(&session, &url))).await;
        replies.into_iter().find(|reply| reply.status != 200)
    };
    eventually("a refusal", refusal).await.expect_refusal("overloaded");
    let before = office.open.seen().len();
    postern.fetch(&session, &url).await.expect_refusal("overloaded");
    assert_eq!(
        (office.open.seen().len(), postern.metric("postern_audit_up", &[]).await),
        (before, 0.0)
    );

    mend();
    eventually("recovery", async || postern.fetch(&session, &url).await.status == 200).await;
    office.open.seen().len()
}

fn allowed(path: &Path) -> impl Iterator<Item = Value> + use<> {
    let lines = BufReader::new(File::open(path).unwrap()).lines();
    let lines = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    lines.filter(|line| line["decision"] == "allow")
}

#[test]
fn with_a_full_audit_disk_nothing_passes_unrecorded() {
    in_world(async |world| {
        let (office, fill) = (Office::new(world).await, small_disk(world).await);
        let mut postern =
            world.postern(&format!("audit = '../disk/audit'{}", Office::CONFIG)).await;
        let filler = fill();
        let passed =
            through_an_audit_fault(&office, &postern, || fs::remove_file(filler).unwrap()).await;
        assert_eq!(postern.stop().await, 0);
        assert_eq!(allowed(&world.dir.join("disk/audit")).count(), passed);
    });
}

#[test]
fn with_a_blocked_audit_pipe_nothing_passes_unrecorded() {
    in_world(async |world| {
        let (office, pipe) = (Office::new(world).await, world.dir.join("pipe"));
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut postern = world.postern(&format!("audit = '../pipe'{}", Office::CONFIG)).await;
        let mut reader = None;
        let read = || reader = Some(std::thread::spawn(move || allowed(&pipe).count()));
        let passed = through_an_audit_fault(&office, &postern, read).await;
        assert_eq!(postern.stop().await, 0);
        assert_eq!(reader.unwrap().join().unwrap(), passed);
    });
}
