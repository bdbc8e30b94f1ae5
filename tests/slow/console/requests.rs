//! Refusals, their fixes, approvals and the list of requests.

use futures_util::{StreamExt, stream};

use super::*;

on_both!(
    a_refused_request_has_its_reason_fix_rule_and_id_and_can_be_granted,
    each_reason_at_a_host_has_its_own_fix_and_leaves_once_fixed,
    a_sessions_decisions_outlast_later_requests_a_rotation_and_a_restart,
    the_token_of_an_ended_session_is_refused_under_its_name,
    a_paused_list_can_be_filtered,
    an_approver_decides_and_the_events_say_who,
);

async fn a_refused_request_has_its_reason_fix_rule_and_id_and_can_be_granted(
    console: &mut Console<'_>,
) {
    console.write_config("deny = ['open.test/secret']");
    let session = console.session("job", json!({})).await;
    // The reload cuts a request that is open at that moment.
    let client = console.node.client(Way::Connect).session(&session);
    let is_denied = async || {
        let reply = client.try_send(request("GET http://open.test/secret", &[], "")).await;
        reply.is_ok_and(|reply| reply.status == 403)
    };
    eventually("the deny rule", is_denied).await;
    console.node.fetch(&session, "http://closed.test/docs").await.expect(403);
    let line = console.node.audited(json!({ "host": "closed.test" })).await;
    let id = line["request_id"].as_str().unwrap();
    // A sandbox knows its request's id, and must not be able to take over the link.
    console.node.fetch(&session, &format!("http://open.test/{id}")).await.expect(200);
    console.node.audited(json!({ "path": format!("/{id}") })).await;

    console.go(&format!("requests?request={id}")).await;
    let message = line["message"].as_str().unwrap();
    for text in [id, &message[1..], "not_allowed", "Add \"GET closed.test/docs\" to allow"] {
        console.until_shown("#request", text).await;
    }
    console.click("#grant").await;
    console.click("#ask-confirm").await;
    console.until_shown("#request", "Granted").await;
    console.node.fetch(&session, "http://closed.test/docs").await.expect(200);
    console.press(ESCAPE).await;

    console.until_count("#request", 0).await;
    console.type_in("#search", "SECRET").await;
    console.until_gone(".entries", "closed.test").await;
    console.click("a.entry").await;
    console.until_shown("#request dl", "postern.toml:").await;
    console.until_shown("#request dl", "open.test/secret").await;
    assert_eq!(console.count("#grant").await, 0);

    console.go("sessions/job").await;
    console.until_shown("#grants", "allow GET closed.test/docs").await;
    console.click("#grants li button").await;
    console.click("#ask-confirm").await;
    console.until_shown("#grants", "only what its profile allows").await;
    console.node.fetch(&session, "http://closed.test/docs").await.expect(403);
}

async fn each_reason_at_a_host_has_its_own_fix_and_leaves_once_fixed(console: &mut Console<'_>) {
    let (reader, writer) =
        (console.session("reader", json!({})).await, console.session("writer", json!({})).await);
    console.node.fetch(&reader, "http://closed.test/docs").await.expect(403);
    let client = console.node.client(Way::Connect).session(&writer);
    client.send(request("POST http://closed.test/upload", &[], "")).await.expect(403);
    console.until_count("#refused tbody tr", 2).await;
    let row = |id| format!("#refused tr:has([href='#/sessions/{id}'])");
    assert!(console.text(&row("writer")).await.contains("\"POST closed.test/upload\""));
    let entry = console.text(&format!("{} code", row("reader"))).await;
    assert_eq!(entry, "\"GET closed.test/docs\"");

    // Pasted where the row says, the entry loads and works.
    let config = std::fs::read_to_string(console.node.config_path()).unwrap();
    console
        .node
        .write_config(&config.replace("[\"open.test\"]", &format!("[\"open.test\", {entry}]")));
    console.until_count("#refused tbody tr", 1).await;
    assert!(console.text("#refused").await.contains("writer"));
    console.node.fetch(&reader, "http://closed.test/docs").await.expect(200);

    let grant = json!({ "allow": "POST closed.test/upload" });
    console.api().admin("POST", "/v1/sessions/writer/grants", grant).await.expect(201);
    console.until_count("#refused tbody tr", 0).await;
}

async fn a_sessions_decisions_outlast_later_requests_a_rotation_and_a_restart(
    console: &mut Console<'_>,
) {
    let early = console.session("early", json!({})).await;
    console.node.fetch(&early, "http://open.test/long-ago").await.expect(200);
    console.node.audited(json!({ "path": "/long-ago" })).await;
    let log = console.node.dir.join("audit.jsonl");
    std::fs::rename(&log, log.with_added_extension("1")).unwrap();

    // With this label, the later lines are more than a node keeps in memory.
    let busy = console.session("busy", json!({ "labels": { "note": "x".repeat(400) } })).await;
    let client = console.node.client(Way::Connect).session(&busy);
    let hundreds = stream::iter(0..8).map(async |_| {
        let mut connection = client.connect("http://open.test/").await.unwrap();
        for _ in 0..1000 {
            connection.get("http://open.test/later").await.expect(200);
        }
    });
    hundreds.buffer_unordered(8).count().await;
    console.go("sessions/early").await;
    console.until_shown("#activity", "open.test/long-ago").await;
    console.node.restart().await;
    console.go("sessions/early").await;
    console.until_shown("#activity", "open.test/long-ago").await;
    console.until_shown("#activity", "Started with the profile default").await;
    assert!(!console.text("#activity").await.contains("later"));

    console.go("sessions/busy").await;
    console.until_count("a.entry", 50).await;
    console.click("#older").await;
    console.until_count("a.entry", 100).await;
}

async fn the_token_of_an_ended_session_is_refused_under_its_name(console: &mut Console<'_>) {
    let session = console.session("job", json!({})).await;
    console.go("sessions/job").await;
    console.click("#end").await;
    console.click("#ask-confirm").await;
    console.until_shown("h1", "ended").await;
    console.node.fetch(&session, "http://open.test/too-late").await.expect_refusal("no_session");
    console.node.ask_model(&session, "test-model").await.expect_refusal("no_session");
    console.until_shown("#activity", "open.test/too-late").await;
    console.until_shown("#activity", "the token is not that of an active session").await;
    console.until_count("a.entry .bad", 2).await;

    // Nobody can put lines under a session's name without its token.
    let token =
        format!("pst_{}{}", if &session.token[4..5] == "0" { 1 } else { 0 }, &session.token[5..]);
    console.node.fetch(&Session { token, ..session }, "http://open.test/forged").await;
    assert_eq!(console.node.audited(json!({ "path": "/forged" })).await["session"], Value::Null);
}

async fn a_paused_list_can_be_filtered(console: &mut Console<'_>) {
    let session = console.session("job", json!({})).await;
    console.go("requests").await;
    for url in ["http://closed.test/one", "http://open.test/two", "http://open.test/three"] {
        console.node.fetch(&session, url).await;
    }
    console.until_count("a.entry", 3).await;
    console.click("#pause").await;
    console.until_shown("#pause", "Resume").await;
    console.until_loaded().await;
    console.node.fetch(&session, "http://closed.test/while-paused").await;
    console.node.audited(json!({ "path": "/while-paused" })).await;

    console.choose("#decision", "deny").await;
    console.until_count("a.entry", 1).await;
    assert!(console.text(".entries").await.contains("closed.test/one"));
    console.click("#pause").await;
    console.until_shown("a.entry", "while-paused").await;
    assert_eq!(console.count("a.entry").await, 2);
}

async fn an_approver_decides_and_the_events_say_who(console: &mut Console<'_>) {
    console.world.origin(&["a.ask.test"], ok).await;
    let session = console.session("job", json!({})).await;
    for url in ["http://a.ask.test/x", "http://b.ask.test/y"] {
        console.api().fetch(&session, url).await.expect_refusal("approval_pending");
    }
    let token = console.api().cli(&["token", "create", "on-call", "--role", "approver"]).await.ok();
    console.sign_in(token.trim()).await;
    console.until_shown("#waiting", "2").await;
    console.go("approvals").await;
    console.until_shown(".approval", "GET a.ask.test:80/x").await;
    // A card takes no click just after it has appeared.
    tokio::time::sleep(std::time::Duration::from_millis(700)).await;
    console.click(".approval:last-of-type [data-decision=deny]").await;
    console.until_shown("#decided", "denied").await;
    console.click("[data-decision=once]").await;
    console.until_shown("#pending", "Nothing is waiting").await;
    console.node.fetch(&session, "http://a.ask.test/x").await.expect(200);
    console.until_shown("#decided", "used").await;

    for number in 0..60 {
        console.pool(&format!("p{number}"), 1.0).await;
    }
    console.go("events").await;
    console.until_shown("#events tbody tr", "p59").await;
    console.click("[rel=next]").await;
    console.until_shown("#events tbody tr", "p9").await;
    console.choose("#type", "grant.*,approval.*").await;
    console.until_gone("#events", "p9").await;
    console.until_shown("#events", "Approved once").await;
    assert!(console.text("#events").await.contains("on-call"));
}
