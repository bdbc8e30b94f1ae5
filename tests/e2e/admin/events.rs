//! Events, by the API and by `postern events`.

use nix::sys::signal::Signal;

use super::start;
use crate::support::*;

fn column(events: &[Value], pointer: &str) -> Value {
    events.iter().map(|event| event.pointer(pointer).cloned().unwrap_or_default()).collect()
}

/// The acts go to one node, and the other shows them.
async fn acts_become_events(world: &World, one: &Postern, other: &Postern) {
    let mut follower = world.spawn(other.command().args(["events", "--follow", "--json"]));
    let call = async |method, path, body| one.admin(method, path, body).await;
    for budget in [5, 5, 99_999] {
        call("PUT", "/v1/pools/acme", json!({ "budget_usd": budget })).await.expect(200);
    }
    let new = json!({ "profile": "default", "id": "a", "pool": "acme", "labels": { "team": "\u{1b}[2J x=1" } });
    let session = one.session(new.clone()).await;
    one.session(new).await;
    one.read("/v1/sessions/a/env").await;
    call("PATCH", "/v1/sessions/a", json!({ "budget_usd": 2 })).await.expect(200);
    call("PATCH", "/v1/sessions/a", json!({ "profile": "missing" })).await.expect(400);
    let rotated = call("POST", "/v1/sessions/a/rotate", Value::Null).await.expect(200).json();
    assert!(one.cli(&["pool", "delete", "acme"]).await.stderr.contains("has active sessions"));
    for _ in 0..2 {
        call("DELETE", "/v1/sessions/a", Value::Null).await.expect(200);
    }
    assert_eq!(one.cli(&["pool", "delete", "acme"]).await.ok(), "deleted acme\n");
    call("DELETE", "/v1/pools/acme", Value::Null).await.expect(404);
    one.session(json!({ "profile": "default", "id": "b", "max_lifetime": "1s" })).await;
    other.wait_for_events("type=session.expired", 1).await;

    let events = other.events("limit=3&type=pool.*,session.*").await;
    let types = "pool.created pool.changed session.created session.credentials_read \
        session.credentials_read session.changed session.token_rotated session.ended pool.deleted \
        session.created session.expired";
    assert_eq!(column(&events, "/type"), Value::from_iter(types.split(' ')));
    let admin = json!({ "kind": "token", "name": "admin.token" });
    assert!(events[..10].iter().all(|event| event["actor"] == admin), "{events:?}");
    assert_eq!(events[10]["actor"], json!({ "kind": "system" }));
    let budgets = |event: &Value| {
        json!([event["data"]["old"]["budget_usd"], event["data"]["new"]["budget_usd"]])
    };
    assert_eq!(budgets(&events[1]), json!(["5.00", "99999.00"]));
    assert_eq!(budgets(&events[5]), json!([null, "2.00"]));
    assert_eq!(other.events("pool=acme").await, events[..9]);
    assert_eq!(other.events("session=b").await, events[9..]);

    follower.until_printed("session.expired").await;
    let followed = follower.log();
    let lines = followed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(Vec::from_iter(lines), other.events("").await);
    for secret in
        [&*session.token, rotated["token"].as_str().unwrap(), session.placeholder("anthropic")]
    {
        assert!(!followed.contains(secret));
    }
    let text = other.cli(&["events", "--pool", "acme"]).await.ok();
    assert!(
        text.contains("pool.changed by token admin.token  pool=acme budget_usd=5.00->99999.00\n"),
        "{text}"
    );
    assert!(text.contains(r#"labels.team="\u001b[2J x=1""#), "{text}");
    assert_eq!(other.cli(&["events", "-n", "2"]).await.ok().lines().count(), 2);
}

#[test]
fn each_act_is_one_event_with_its_actor() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        acts_become_events(world, &postern, &postern).await;
    });
}

#[test]
fn another_node_shows_each_act_too() {
    in_world(async |world| {
        let (_office, _database) = (Office::new(world).await, Database::new(world).await);
        let [one, other] = world.fleet(&[Office::CONFIG, Database::FLEET].concat()).await;
        acts_become_events(world, &one, &other).await;
    });
}

#[test]
fn spend_and_refusals_are_reported_once_for_the_whole_fleet() {
    in_world(async |world| {
        let (_office, _database) = (Office::new(world).await, Database::new(world).await);
        let config =
            Office::CONFIG.replace("[profile.default]", "[profile.default]\nbudget_usd = 0.1");
        let mut nodes: [_; 2] = world.fleet(&(config + Database::FLEET)).await;
        nodes[0].admin("PUT", "/v1/pools/acme", json!({ "budget_usd": 0.16 })).await.expect(200);
        let session = nodes[0].session(json!({ "profile": "default", "pool": "acme" })).await;
        for call in 0..14 {
            let status = nodes[call % 2].ask_model(&session, "test-model").await.status;
            assert_eq!(status, if call < 10 { 200 } else { 402 });
        }
        let events = nodes[1].events("type=budget.threshold").await;
        assert_eq!(column(&events, "/data/percent"), json!([50, 80, 50, 100]));
        assert_eq!(
            column(&events, "/data/scope"),
            json!(["session", "session", "pool", "session"])
        );
        assert_eq!(column(&events, "/data/spent_usd"), json!(["0.05", "0.08", "0.08", "0.10"]));

        for node in &nodes {
            for host in 0..30 {
                node.fetch(&session, &format!("http://h{}.test/", host / 2)).await.expect(403);
            }
        }
        nodes[0].restart().await;
        for host in 0..60 {
            nodes[0].fetch(&session, &format!("http://h{host}.test/")).await.expect(403);
        }
        for node in &mut nodes {
            node.restart().await;
        }
        let events = nodes[1].events("type=session.host_refused").await;
        assert_eq!(
            column(&events, "/data/host"),
            Value::from_iter((0..20).map(|n| format!("h{n}.test")))
        );
        assert_eq!(
            events[0]["data"],
            json!({ "host": "h0.test", "port": 80, "code": "not_allowed" })
        );
    });
}

#[test]
fn each_way_to_change_the_policy_is_an_event() {
    in_world(async |world| {
        let config = |host: &str| format!("profile.default.allow = '{host}'");
        let mut postern = world.postern(&config("a.test")).await;
        postern.admin("POST", "/v1/reload", Value::Null).await.expect(200);
        postern.process().signal(Signal::SIGHUP);
        postern.wait_for_events("", 2).await;
        postern.write_config(&config("b.test"));
        postern.wait_for_events("", 3).await;
        postern.reload("profile.default.alow = 1").await.expect(400);
        postern.stop().await;
        postern.write_config(&config("c.test"));
        postern.start().await;
        postern.restart().await;

        let events = postern.events("type=policy.changed").await;
        assert_eq!(column(&events, "/data/trigger"), json!(["api", "signal", "file", "start"]));
        assert_eq!(column(&events, "/actor/kind"), json!(["token", "system", "system", "system"]));
        let (old, new) = (column(&events, "/data/old"), column(&events, "/data/new"));
        assert!(old[0] == new[1] && old[2] != new[2] && old[3] == new[2]);
        let sum = world.command("sha256sum").arg(postern.config_path()).ok().await;
        assert_eq!(new[3], sum[..64]);
    });
}

#[test]
fn a_flood_of_wrong_tokens_is_counted_in_a_few_events() {
    in_world(async |world| {
        let postern = world.postern("").await;
        let (client, url) = (
            postern.client(Way::Transparent),
            format!("http://{}/v1/pools", postern.address("admin")),
        );
        let mut connection = client.connect(&url).await.unwrap();
        connection.get(&url).await.expect(401);
        for _ in 0..300 {
            let guess = [("authorization", "Bearer a-guess")];
            connection.send(request(&format!("GET {url}"), &guess, "")).await.expect(401);
        }
        let events = eventually("all to be counted", async || {
            let events = postern.events("").await;
            let counted: u64 = events.iter().map(|it| it["data"]["count"].as_u64().unwrap()).sum();
            (counted == 300).then_some(events)
        });
        let events = events.await;
        assert!(events.len() <= 6 && !json!(events).to_string().contains("a-guess"), "{events:?}");
        assert_eq!(events[0]["type"], "admin.login_failed");
        assert_eq!(events[0]["data"]["address"], "127.0.0.1");
    });
}

#[test]
fn a_cursor_that_cannot_be_followed_is_refused() {
    in_world(async |world| {
        let mut postern = world.postern("max_events = 100").await;
        for budget in 1..=130 {
            postern
                .admin("PUT", "/v1/pools/acme", json!({ "budget_usd": budget }))
                .await
                .expect(200);
        }
        postern.restart().await;
        let ask = async |query: &str| {
            postern.admin("GET", &format!("/v1/events?{query}"), Value::Null).await
        };
        eventually("the trim", async || ask("after=29").await.status == 410).await;
        let refusal = ask("after=5&follow=true").await.expect(410).json();
        assert_eq!(refusal["error"]["code"], "cursor_lost");
        assert!(postern.cli(&["events", "--after", "5"]).await.stderr.contains("go on after 30"));
        for query in ["after=30", ""] {
            assert_eq!(ask(query).await.expect(200).json()["events"][0]["id"], 31);
        }
        assert_eq!(
            ask("after=latest").await.json(),
            json!({ "events": [], "next": 130, "more": false })
        );
        assert_eq!(ask("type=budget.*").await.json()["next"], 130);
        ask("after=131").await.expect(410);
        assert!(
            ask("type=pool.chnaged")
                .await
                .expect(400)
                .text()
                .contains("did you mean `pool.changed`")
        );
    });
}

#[test]
fn the_ledger_is_exported_with_labels_that_stay_text() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let labels = json!({ "team": "=1+1", "note": "a;@b\u{1b}" });
        let session = postern.session(json!({ "profile": "default", "labels": labels })).await;
        postern.ask_model(&session, "test-model").await.expect(200);
        let entry = eventually("the charge", async || postern.ledger().await.pop()).await;
        assert_eq!(entry["labels"], labels);
        assert_eq!(
            serde_json::from_str::<Value>(&postern.cli(&["ledger"]).await.ok()).unwrap(),
            entry
        );
        assert_eq!(postern.cli(&["ledger", "--after", "1"]).await.ok(), "");

        let text =
            postern.cli(&["ledger", "--csv", "--label", "team", "--label", "note"]).await.ok();
        let mut csv = csv::Reader::from_reader(text.as_bytes());
        let row: std::collections::HashMap<String, String> =
            csv.deserialize().next().unwrap().unwrap();
        let cells = ["cost_usd", "label:team", "label:note"].map(|name| &*row[name]);
        assert_eq!(cells, ["0.01", "'=1+1", "a;'@b\\u{1b}"]);
    });
}

#[test]
fn an_audit_query_that_reaches_past_what_the_node_holds_says_so() {
    in_world(async |world| {
        let (_office, mut postern) = start(world).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let tail = async |postern: &Postern, host: &str, lines: &str| {
            let output = postern.cli(&["tail", "--no-follow", "--host", host, "-n", lines]).await;
            (output.stdout.lines().count(), output.stderr.contains("holds no lines from before"))
        };
        let refuse = async |postern: &Postern, host: &str| {
            postern.fetch(&session, &format!("http://{host}/")).await.expect(403);
            postern.audited(json!({ "host": host })).await;
        };
        refuse(&postern, "first.test").await;
        assert_eq!(tail(&postern, "first.test", "5").await, (1, false));

        let long = format!("http://open.test/{}", "x".repeat(6000));
        let mut connection =
            postern.client(Way::Connect).session(&session).connect(&long).await.unwrap();
        while postern.dir.join("audit.jsonl").metadata().unwrap().len() < 5 << 20 {
            connection.get(&long).await.expect(200);
        }
        refuse(&postern, "last.test").await;
        assert_eq!(tail(&postern, "first.test", "5").await, (0, true));
        assert_eq!(tail(&postern, "last.test", "1").await, (1, false));

        postern.restart().await;
        let gap = postern.read("/v1/audit").await;
        assert!(gap["gap"] == true && gap["before"].is_string(), "{gap}");
    });
}

#[test]
fn the_manual_lists_every_type() {
    let manual = include_str!("../../../docs/events.md");
    let missing =
        postern::domain::Event::types().filter(|name| !manual.contains(&format!("`{name}`")));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
    assert!(postern::domain::Event::types().any(|name| name == "pool.deleted"));
}
