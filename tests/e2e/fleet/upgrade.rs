//! What an earlier Postern stored opens whole. `tests/fixtures/baddc35` says how it was written.

use std::fs;

use aws_lc_rs::digest::{SHA256, digest};

use super::cost;
use crate::support::*;

const NETWORK: &str = "network = 'test'";

fn fixture(name: &str) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/baddc35");
    fs::read_to_string(format!("{folder}/{name}")).unwrap()
}

#[test]
fn a_state_folder_from_baddc35_opens_whole() {
    in_world(async |world| {
        let config = format!("{}[fleet]\n{NETWORK}", fixture("postern.toml"));
        let mut postern = world.stopped_postern(&config);
        let state = postern.dir.join("state");
        for name in ["admin.token", "ca.crt", "ca.key", "token.key"] {
            world.write(state.join(name), fixture(&format!("state/{name}")));
        }
        let database = rusqlite::Connection::open(state.join("postern.db")).unwrap();
        database.execute_batch(&fixture("state/postern.db.sql")).unwrap();
        drop(database);
        postern.start().await;

        // Every client below trusts this file alone, so each handshake tests the stored key.
        assert_eq!(postern.ca_pem(), fixture("state/ca.crt"));
        assert_eq!(postern.admin_token(), fixture("state/admin.token").trim());
        assert_whole(world, &postern, "state.json").await;
    });
}

#[test]
fn a_postgresql_dump_from_baddc35_opens_whole() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        world.write("token.key", fixture("state/token.key"));
        let url = fs::read_to_string(world.dir.join("database.url")).unwrap();
        let mut psql = world.command("psql");
        psql.args(["--set=ON_ERROR_STOP=1", url.trim()]);
        psql.run_with_input(fixture("postgres.sql").as_bytes()).await.ok();

        let config = [&fixture("postern.toml"), Database::FLEET, NETWORK].concat();
        assert_whole(world, &world.postern(&config).await, "postgres.json").await;
    });
}

#[test]
fn a_node_waits_for_a_long_migration_by_another() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        let url = fs::read_to_string(world.dir.join("database.url")).unwrap();
        let mut psql = world.command("psql");
        let lock = "SELECT pg_advisory_lock(31647739056321134)";
        psql.args([url.trim(), "-c", lock, "-c", "\\warn locked", "-c", "SELECT pg_sleep(7)"]);
        let mut migrating = world.spawn(&mut psql);
        migrating.until_printed("locked").await;
        let postern = world.postern(Database::FLEET).await;
        assert!(postern.log().contains("another node may be migrating"));
    });
}

/// `recorded` names the file that holds what the earlier Postern's API said of the same data.
async fn assert_whole(world: &World, postern: &Postern, recorded: &str) {
    let recorded: Value = serde_json::from_str(&fixture(recorded)).unwrap();
    let _office = Office::new(world).await;
    let session = |id: &str| {
        let json = recorded["credentials"][id].clone();
        Session { id: id.into(), token: json["token"].as_str().unwrap().into(), json }
    };

    // The ledger is as it was, and the open hold is charged in full once its node is known dead.
    let old = recorded["ledger"].as_array().unwrap();
    let charged = async || Some(postern.ledger().await).filter(|all| all.len() > old.len());
    let ledger = eventually("the open hold to be charged", charged).await;
    assert_eq!((old.len(), ledger.len()), (3, 4));
    for (entry, old) in ledger.iter().zip(old) {
        assert!(!old["lines"].as_array().unwrap().is_empty());
        assert_has(entry, old);
    }
    assert_has(&ledger[3], &json!({ "session": "crashed", "estimated": true, "cost_usd": "0.02" }));

    let mut sessions = recorded["sessions"].clone();
    assert_eq!(sessions["crashed"]["held_usd"], "0.02");
    sessions["crashed"]["held_usd"] = "0.00".into();
    sessions["crashed"]["remaining_usd"] = "0.98".into();
    sessions["crashed"]["usage"] = json!({ "cost_usd": "0.02" });
    for id in ["active", "addressed", "crashed", "ended"] {
        assert_has(&postern.read(&format!("/v1/sessions/{id}")).await, &sessions[id]);
    }
    let labelled = postern.read("/v1/sessions?label=team%3Dred").await;
    assert_eq!(labelled["sessions"].as_array().unwrap().len(), 2);

    // What a pool has spent in its period depends on today's date, so the period is then removed,
    // which shows the spend of all time.
    for (name, period, budget, spent) in
        [("monthly", "month", "50.00", "0.04"), ("daily", "day", "2.00", "0.01")]
    {
        let path = format!("/v1/pools/{name}");
        let settings = json!({ "period": period, "budget_usd": budget, "held_usd": "0.00" });
        assert_has(&postern.read(&path).await, &settings);
        let pool = postern.admin("PUT", &path, json!({ "budget_usd": budget })).await;
        assert_eq!(pool.expect(200).json()["spent_usd"], spent);
    }

    // A session is still known by its token or its source, its old placeholder is still swapped,
    // and its `vars` still choose the key.
    let (active, origin) = (session("active"), world.origin(&["api.test"], ok).await);
    let by_token = postern.client(Way::Connect).session(&active);
    let by_source = world.sandbox().await.client(Way::Transparent);
    for (id, tenant, client) in [("active", "acme", by_token), ("addressed", "globex", by_source)] {
        let env = postern.read(&format!("/v1/sessions/{id}/env")).await;
        assert_has(&env, &session(id).json);
        let shaped = digest(&SHA256, env["placeholders"]["anthropic"].as_str().unwrap().as_bytes());
        assert_eq!(recorded["anthropic_placeholder_sha256"][id], hex::encode(shaped));
        world.write(format!("keys/{tenant}"), format!("test-key-of-{tenant}"));
        let headers = [("authorization", &*session(id).bearer("api"))];
        client.send(request("GET https://api.test/", &headers, "")).await.expect(200);
        let sent = format!("Bearer test-key-of-{tenant}");
        assert_eq!(origin.last().header("authorization"), Some(&*sent));
    }

    postern.fetch(&session("ended"), "https://open.test/").await.expect_refusal("no_session");
    let reuse = json!({ "profile": "default", "id": "ended", "vars": { "tenant": "globex" } });
    postern.admin("POST", "/v1/sessions", reuse).await.expect(409);

    // New spend adds to the old.
    postern.ask_model(&active, "test-model").await.expect(200);
    eventually("the new charge", async || postern.usage(&active).await["cost_usd"] == "0.03").await;
    assert_eq!(cost(&postern.ledger().await).to_string(), "0.06");

    // What format 3 added works on the old data: entries have labels, and events count from 1.
    for entry in &ledger {
        assert_eq!(entry["labels"], sessions[entry["session"].as_str().unwrap()]["labels"]);
    }
    assert!(ledger.iter().any(|entry| entry["labels"]["team"] == "red"));
    let events = postern.events("").await;
    assert_has(&events[0], &json!({ "id": 1, "type": "pool.changed", "pool": "monthly" }));
    assert_eq!(events[0]["data"]["old"], json!({ "budget_usd": "50.00", "period": "month" }));
}

/// Objects may have gained fields since `expected` was recorded. Nothing else may differ.
#[track_caller]
fn assert_has(actual: &Value, expected: &Value) {
    fn has(actual: &Value, expected: &Value) -> bool {
        match (actual, expected) {
            (Value::Object(actual), Value::Object(expected)) => (expected.iter())
                .all(|(key, value)| actual.get(key).is_some_and(|actual| has(actual, value))),
            (Value::Array(actual), Value::Array(expected)) => {
                actual.len() == expected.len()
                    && actual.iter().zip(expected).all(|(a, e)| has(a, e))
            }
            _ => actual == expected,
        }
    }
    assert!(has(actual, expected), "{actual}\ndiffers from\n{expected}");
}
