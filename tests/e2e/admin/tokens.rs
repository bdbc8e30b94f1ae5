//! Named tokens: their life, and what a scope holds them to. `roles.rs` has each role's calls.

use http_body_util::BodyExt;

use super::start;
use crate::support::*;

const NONE: Value = Value::Null;

pub async fn issue(postern: &Postern, new: Value) -> String {
    let issued = postern.admin("POST", "/v1/tokens", new).await.expect(201).json();
    issued["token"].as_str().unwrap().into()
}

fn signed(node: &Node, token: &str, method: &str, path: &str, body: Value) -> http::Request<Body> {
    let line = format!("{method} http://{}{path}", node.address("admin"));
    let bearer = format!("Bearer {token}");
    let headers = [("authorization", &*bearer)];
    let body = if body.is_null() { String::new() } else { body.to_string() };
    request(&line, if token.is_empty() { &[] } else { &headers }, body)
}

pub async fn call(postern: &Postern, token: &str, method: &str, path: &str, body: Value) -> Reply {
    postern.client(Way::Transparent).send(signed(postern, token, method, path, body)).await
}

async fn follow(postern: &Postern, token: &str, path: &str) -> hyper::body::Incoming {
    let call = signed(postern, token, "GET", path, NONE);
    let response = postern.client(Way::Transparent).open(call).await.unwrap();
    assert_eq!(response.status(), 200);
    response.into_body()
}

#[test]
fn the_manuals_commands_work_and_no_token_is_stored() {
    in_world(async |world| {
        let (_office, mut postern) = start(world).await;
        let manual = include_str!("../../../docs/tokens.md");
        let script = manual.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
        let folder = std::path::Path::new(POSTERN).parent().unwrap();
        let script = format!("PATH={}:$PATH\n{script}", folder.display());
        let mut shell = world.command("sh");
        shell.env("POSTERN_CONFIG", postern.config_path()).args(["-ec", &script]);
        let printed = shell.ok().await;
        assert!(printed.contains("tenant=acme") && printed.contains("revoked alice"), "{printed}");
        assert!(!printed.contains("psa_"), "{printed}");

        let read = |name| std::fs::read_to_string(world.dir.join(name)).unwrap().trim().to_owned();
        let (alice, acme) = (read("alice.token"), read("acme.token"));
        postern.kill().await;
        for file in glob::glob(&format!("{}/**/*", postern.dir.display())).unwrap().flatten() {
            let content = std::fs::read(&file).unwrap_or_default();
            assert!(!String::from_utf8_lossy(&content).contains(&acme[4..36]), "{file:?}");
        }
        postern.start().await;
        call(&postern, &alice, "GET", "/v1/whoami", NONE).await.expect(401);
        let own = call(&postern, &acme, "GET", "/v1/whoami", NONE).await.expect(200).json();
        assert_eq!([&own["actor"]["name"], &own["pool"]], ["acme-ci", "acme"]);
        assert_eq!(postern.cli(&["token", "revoke", "alice"]).await.code, 1);
    });
}

#[test]
fn a_name_has_one_token_at_a_time() {
    in_world(async |world| {
        let postern = world.postern("").await;
        let new = json!({ "name": "ci", "role": "viewer" });
        let racing = (0..8).map(|_| postern.admin("POST", "/v1/tokens", new.clone()));
        let mut replies = futures_util::future::join_all(racing).await;
        replies.sort_by_key(|reply| reply.status);
        assert_eq!([replies[0].status, replies[1].status, replies[7].status], [201, 409, 409]);
        let first = replies[0].json()["token"].as_str().unwrap().to_owned();
        let reserved = json!({ "name": "admin.token", "role": "viewer" });
        postern.admin("POST", "/v1/tokens", reserved).await.expect(409);

        postern.admin("DELETE", "/v1/tokens/ci", NONE).await.expect(200);
        let second = issue(&postern, json!({ "name": "ci", "role": "admin" })).await;
        call(&postern, &first, "GET", "/v1/whoami", NONE).await.expect(401);
        call(&postern, &second, "GET", "/v1/whoami", NONE).await.expect(200);

        let brief =
            issue(&postern, json!({ "name": "brief", "role": "viewer", "expires_in": 3 })).await;
        let stream = follow(&postern, &brief, "/v1/audit?follow=true").await;
        soon("the stream's end", stream.collect()).await.unwrap();
        call(&postern, &brief, "GET", "/v1/whoami", NONE).await.expect(401);
        assert!(postern.cli(&["token", "list"]).await.ok().contains("expired"));
        issue(&postern, json!({ "name": "brief", "role": "viewer" })).await;

        let page = postern.read("/v1/tokens?limit=1").await;
        assert_eq!([&page["tokens"][0]["name"], &page["next"]], ["brief", "brief"]);
        let page = postern.read("/v1/tokens?limit=1&after=brief").await;
        assert_eq!((&page["tokens"][0]["name"], &page["next"]), (&json!("ci"), &NONE));
    });
}

#[test]
fn a_revoked_token_fails_on_every_node_at_once_and_its_streams_end() {
    in_world(async |world| {
        let (_office, database) = (Office::new(world).await, Database::new(world).await);
        let nodes: [_; 2] = world.fleet(&[Office::CONFIG, Database::FLEET].concat()).await;
        let token = issue(&nodes[0], json!({ "name": "ci", "role": "admin" })).await;
        let kept = issue(&nodes[0], json!({ "name": "kept", "role": "viewer" })).await;
        let mut streams = Vec::new();
        for node in [&nodes[0], &nodes[1], &nodes[1]] {
            streams.push(follow(node, &token, "/v1/audit?follow=true").await);
        }
        let mut lasting = follow(&nodes[1], &kept, "/v1/audit?follow=true").await;

        // A call that has begun, and holds back its body.
        let (sender, body) = channel();
        let slow = signed(&nodes[1], &token, "POST", "/v1/tokens", NONE).map(|_| body);
        let client = nodes[1].client(Way::Transparent);
        let (reply, ()) = tokio::join!(client.send(slow), async {
            sender.send(r#"{"name": "heir","#).await;
            call(&nodes[1], &token, "GET", "/v1/whoami", NONE).await.expect(200);
            nodes[0].admin("DELETE", "/v1/tokens/ci", NONE).await.expect(200);
            sender.send(r#""role": "admin"}"#).await;
            drop(sender);
        });
        reply.expect(401);
        for node in &nodes {
            call(node, &token, "GET", "/v1/sessions", NONE).await.expect(401);
        }
        for stream in streams {
            soon("the stream's end", stream.collect()).await.unwrap();
        }
        let session = nodes[1].session(json!({ "profile": "default" })).await;
        nodes[1].fetch(&session, "http://open.test/").await.expect(200);
        while soon("a line", lasting.frame())
            .await
            .unwrap()
            .unwrap()
            .into_data()
            .unwrap()
            .is_empty()
        {}

        // Without the store no named token can be checked, and a made-up one needs no store.
        database.crash().await;
        call(&nodes[1], &kept, "GET", "/v1/whoami", NONE).await.expect(503);
        soon("the stream's end", lasting.collect()).await.unwrap();
        call(&nodes[1], &format!("{kept}2"), "GET", "/v1/whoami", NONE).await.expect(401);
        nodes[1].read("/v1/status").await;
    });
}

const TENANTS: &str = r#"
    [service.crm]
    hosts = ["crm.test"]
    secret = "file:../{tenant}.key"

    [profile.tenant]
    services = ["crm"]
    grantable.allow = ["a.test"]

    [profile.strict]

    [profile.wide]
    allow = ["*"]
"#;

/// Gives an admin token of the pool `acme`.
async fn tenant(postern: &Postern) -> String {
    for pool in ["acme", "globex"] {
        let path = format!("/v1/pools/{pool}");
        postern.admin("PUT", &path, json!({ "budget_usd": 5 })).await.expect(200);
    }
    let new = json!({
        "name": "acme", "role": "admin", "pool": "acme", "profiles": ["tenant", "strict"],
        "vars": { "tenant": "acme" }, "expires_in": "2h",
    });
    issue(postern, new).await
}

#[test]
fn a_tenants_token_gets_no_session_outside_its_scope() {
    in_world(async |world| {
        let postern = world.postern(TENANTS).await;
        let token = tenant(&postern).await;
        let send = async |method, path, body| call(&postern, &token, method, path, body).await;
        for (field, value) in [
            ("profile", json!("wide")),
            ("profile", json!("unknown")),
            ("pool", json!("globex")),
            ("source", json!("10.200.0.9")),
            ("id", json!("ip-10.200.0.9")),
            ("vars", json!({ "tenant": "globex" })),
            ("vars", json!({ "tenant": "acme", "user": "root" })),
        ] {
            let mut body = json!({ "profile": "tenant" });
            body[field] = value;
            let refusal = send("POST", "/v1/sessions", body).await.expect(403).text();
            assert!(!refusal.contains("wide"), "{refusal}");
        }
        assert_eq!(postern.read("/v1/sessions").await["sessions"], json!([]));

        let new = json!({ "profile": "tenant", "id": "a" });
        send("POST", "/v1/sessions", new.clone()).await.expect(201);
        send("POST", "/v1/sessions", new).await.expect(200);
        let made = postern.read("/v1/sessions/a").await;
        assert_eq!([&made["pool"], &made["vars"]["tenant"]], ["acme", "acme"]);
        send("PATCH", "/v1/sessions/a", json!({ "profile": "wide" })).await.expect(403);
        send("PATCH", "/v1/sessions/a", json!({ "profile": "strict" })).await.expect(200);

        // These are in its pool, but it could not have made them.
        for new in [
            json!({ "profile": "wide", "pool": "acme" }),
            json!({ "profile": "tenant", "pool": "acme", "vars": { "tenant": "globex" } }),
            json!({ "profile": "tenant", "pool": "acme", "vars": { "tenant": "acme", "user": "a" } }),
        ] {
            let path = format!("/v1/sessions/{}", postern.session(new).await.id);
            for (method, tail, body, status) in [
                ("GET", "", NONE, 200),
                ("GET", "/env", NONE, 403),
                ("POST", "/rotate", NONE, 403),
                ("POST", "/grants", json!({ "allow": "a.test" }), 403),
                ("PATCH", "", json!({ "profile": "tenant" }), 403),
                ("DELETE", "", NONE, 200),
            ] {
                call(&postern, &token, method, &format!("{path}{tail}"), body).await.expect(status);
            }
        }

        // With a pool and no vars, it chooses none.
        let bare = issue(&postern, json!({ "name": "b", "role": "admin", "pool": "acme" })).await;
        let new = json!({ "profile": "tenant", "vars": { "tenant": "globex" } });
        call(&postern, &bare, "POST", "/v1/sessions", new).await.expect(403);
    });
}

#[test]
fn a_token_approves_nothing_for_a_profile_outside_its_own() {
    in_world(async |world| {
        let config = "[profile.own]\n[profile.other]\nask.allow = ['*']\nask_timeout = '0s'";
        let postern = world.postern(config).await;
        let new = json!({ "name": "a", "role": "approver", "profiles": ["own"] });
        let token = issue(&postern, new).await;
        let session = postern.session(json!({ "profile": "other" })).await;
        let held = postern.client(Way::Connect).session(&session).get("https://a.test/").await;
        let path = format!("/v1/approvals/{}", held.header("x-postern-approval").unwrap());
        for (decision, status) in [("once", 403), ("session", 403), ("deny", 200)] {
            let body = json!({ "decision": decision });
            call(&postern, &token, "POST", &path, body).await.expect(status);
        }
    });
}

#[test]
fn a_tenants_token_makes_no_wider_token() {
    in_world(async |world| {
        let postern = world.postern(TENANTS).await;
        let token = tenant(&postern).await;
        let narrow = json!({
            "name": "child", "role": "admin", "pool": "acme", "profiles": ["strict"],
            "vars": { "tenant": "acme" }, "expires_in": "1h",
        });
        for (field, value) in [
            ("pool", NONE),
            ("pool", json!("globex")),
            ("profiles", NONE),
            ("profiles", json!(["strict", "wide"])),
            ("vars", json!({})),
            ("vars", json!({ "tenant": "globex" })),
            ("vars", json!({ "tenant": "acme", "user": "root" })),
            ("expires_in", NONE),
            ("expires_in", json!("3h")),
        ] {
            let mut body = narrow.clone();
            body[field] = value;
            call(&postern, &token, "POST", "/v1/tokens", body).await.expect(403);
        }
        let child = call(&postern, &token, "POST", "/v1/tokens", narrow).await.expect(201).json();
        assert_eq!(child["created_by"]["name"], "acme");
        let child = child["token"].as_str().unwrap();
        call(&postern, child, "DELETE", "/v1/tokens/acme", NONE).await.expect(404);
        call(&postern, &token, "DELETE", "/v1/tokens/child", NONE).await.expect(200);
    });
}

#[test]
fn a_tenants_token_neither_takes_nor_learns_of_another_pools_session() {
    in_world(async |world| {
        let postern = world.postern(TENANTS).await;
        let token = tenant(&postern).await;
        let make = async |id, pool: Value, lifetime| {
            let new =
                json!({ "profile": "strict", "id": id, "pool": pool, "max_lifetime": lifetime });
            postern.session(new).await
        };
        make("own", json!("acme"), 2).await;
        make("poolless", NONE, 2).await;
        for (id, lifetime) in [("active", 600), ("ended", 600), ("expired", 2)] {
            make(id, json!("globex"), lifetime).await;
        }
        postern.admin("DELETE", "/v1/sessions/ended", NONE).await.expect(200);
        let has_expired = async || postern.read("/v1/sessions/expired").await["state"] == "expired";
        eventually("the expiry", has_expired).await;

        let create = async |id| {
            call(&postern, &token, "POST", "/v1/sessions", json!({ "profile": "strict", "id": id }))
                .await
        };
        for id in ["active", "ended", "expired", "poolless"] {
            let refusal = create(id).await.expect(409).json();
            assert_eq!(refusal["error"]["message"], format!("the id {id} is taken"));
        }
        assert_eq!(postern.read("/v1/sessions/expired").await["pool"], "globex");
        create("own").await.expect(201);
    });
}

#[test]
fn making_and_revoking_a_token_are_events_and_its_acts_bear_its_name() {
    in_world(async |world| {
        let postern = world.postern(TENANTS).await;
        let token = tenant(&postern).await;
        let stream = follow(&postern, &token, "/v1/events?follow=true&after=latest").await;
        postern.session(json!({ "profile": "strict", "pool": "globex" })).await;
        call(&postern, &token, "POST", "/v1/sessions", json!({ "profile": "strict" }))
            .await
            .expect(201);
        postern.admin("DELETE", "/v1/tokens/acme", NONE).await.expect(200);
        let followed = soon("the stream's end", stream.collect()).await.unwrap().to_bytes();
        assert!(!String::from_utf8_lossy(&followed).contains("globex"));

        let page = postern.read("/v1/events?pool=acme&type=token.*,session.*").await;
        let events = page["events"].as_array().unwrap().iter();
        assert_eq!(
            Vec::from_iter(events.map(|it| [&it["type"], &it["actor"]["name"]])),
            [
                ["token.created", "admin.token"],
                ["session.created", "acme"],
                ["token.revoked", "admin.token"]
            ]
        );
        assert!(!page.to_string().contains("psa_"));
    });
}
