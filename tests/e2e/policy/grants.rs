//! Grants through the API and the commands, on one node and on several.

use std::net::IpAddr;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::forge::{Forge, TOKEN};
use crate::support::*;

const MANUAL: &str = include_str!("../../../docs/grants.md");
const CONFIG: &str = r#"
    [profile.default]
    allow = ["open.test"]
    deny = ["no.customer.test"]
    grantable = { allow = ["**.customer.test", "open.test"] }
"#;
const URL: &str = "https://a.customer.test/";

fn grants_of(session: &Session) -> String {
    format!("/v1/sessions/{}/grants", session.id)
}

/// Gives the grant's id.
async fn grant(postern: &Postern, session: &Session, body: Value) -> String {
    let made = postern.admin("POST", &grants_of(session), body).await.expect(201).json();
    made["id"].as_str().unwrap().to_owned()
}

async fn revoke(postern: &Postern, session: &Session, grant: &str) -> Reply {
    postern.admin("DELETE", &format!("{}/{grant}", grants_of(session)), Value::Null).await
}

async fn uses_left(postern: &Postern, session: &Session) -> Value {
    let listed = postern.read(&grants_of(session)).await;
    listed["grants"].as_array().unwrap().iter().map(|it| it["uses_left"].clone()).collect()
}

/// Its responses go on until they are cut.
async fn endless_origin(world: &World, names: &[&str]) -> Origin {
    let endless = async |_| {
        let (sender, body) = channel();
        tokio::spawn(async move {
            while sender.send("tick").await {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        });
        http::Response::new(body)
    };
    world.streaming_origin(names, endless).await
}

async fn open(postern: &Postern, session: &Session, host: &str) -> Incoming {
    let client = postern.client(Way::Connect).session(session);
    let response = client.open(request(&format!("GET https://{host}/"), &[], "")).await.unwrap();
    assert_eq!(response.status(), 200, "{host}");
    response.into_body()
}

async fn assert_cut(stream: Incoming) {
    assert!(soon("the stream's end", stream.collect()).await.is_err());
}

/// For longer than it takes every node to sweep.
async fn assert_flows(stream: &mut Incoming) {
    let start = std::time::Instant::now();
    while start.elapsed().as_millis() < 1200 {
        soon("a chunk", stream.frame()).await.unwrap().unwrap();
    }
}

#[test]
fn a_grant_opens_one_host_to_one_session_until_it_is_revoked() {
    in_world(async |world| {
        let origin = world.origin(&["a.customer.test", "no.customer.test"], ok).await;
        let (postern, sandbox) = (world.postern(CONFIG).await, world.sandbox().await);
        let session = postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let other = postern.session(json!({ "profile": "default" })).await;
        let client = sandbox.client(Way::Transparent);
        client.get(URL).await.expect_refusal("not_allowed");
        assert_eq!(world.dns.queries(), [""; 0]);
        let fix = postern.audited(json!({ "kind": "request" })).await["fix"].take();
        let command = fix.as_str().unwrap().split_once("postern session grant").unwrap().1;
        let script = format!("{POSTERN} session grant {command} --json");
        let mut shell = world.command("sh");
        let made = shell.args(["-c", &script]).env("POSTERN_CONFIG", postern.config_path()).ok();
        let id = made.await.parse::<Value>().unwrap()["id"].as_str().unwrap().to_owned();

        assert_eq!(sandbox.resolve("a.customer.test").await, [IpAddr::from(origin.address)]);
        client.get(URL).await.expect(200);
        sandbox.client(Way::Connect).get(URL).await.expect(200);
        postern.fetch(&other, URL).await.expect_refusal("not_allowed");
        let line = postern.audited(json!({ "decision": "allow" })).await;
        assert_eq!(line["rule"], format!("grant {id} GET a.customer.test"));
        assert_eq!(line["grants"][0]["id"], id);
        let explain = ["explain", URL, "--grant", "allow=GET a.customer.test"];
        postern.cli(&explain).await.ok();
        assert_eq!(postern.cli(&explain[..2]).await.code, 1);
        assert!(postern.cli(&["session", "grants", &session.id]).await.ok().contains(&id));

        postern.cli(&["session", "revoke", &session.id, &id]).await.ok();
        client.get(URL).await.expect_refusal("not_allowed");
        revoke(&postern, &session, &id).await.expect(404);
        let events = postern.read("/v1/events?type=grant.*").await["events"].take();
        let events = events.as_array().unwrap();
        let types = Vec::from_iter(events.iter().map(|it| &it["type"]));
        assert_eq!(types, ["grant.added", "grant.revoked"]);
        assert!(events.iter().all(|it| it["data"]["id"] == id && it["actor"]["kind"] == "token"));

        grant(&postern, &session, json!({ "allow": "**.customer.test" })).await;
        client.get("https://no.customer.test/").await.expect_refusal("denied");
        world.dns.set("inner.customer.test", &[World::HOST.into()]);
        let by_name = sandbox.client(Way::Connect);
        by_name.get("https://inner.customer.test/").await.expect_refusal("private_address");
    });
}

#[test]
fn a_call_is_checked_and_is_safe_to_repeat() {
    in_world(async |world| {
        let postern = world.postern(CONFIG).await;
        let new = |allow: Value| json!({ "profile": "default", "id": "s", "allow": allow });
        let create = async |allow| postern.admin("POST", "/v1/sessions", new(allow)).await;
        create(json!(["a.customer.test", "other.test"])).await.expect(403);
        create(json!(["GET"])).await.expect(400);
        create(json!(vec!["a.customer.test"; 257])).await.expect(400);
        let full = Value::from_iter((1..256).map(|n| format!("h{n}.customer.test")));
        let session = postern.session(new(full.clone())).await;
        create(full).await.expect(200);
        create(json!([])).await.expect(409);

        let named = json!({ "id": "g", "allow": "a.customer.test", "uses": 1, "expires_in": "1h" });
        for (body, status) in [
            (json!({}), 400),
            (json!({ "allow": "a.customer.test", "repo": "a/b" }), 400),
            (json!({ "allow": "a.customer.test", "uses": 0 }), 400),
            (json!({ "allow": "a.customer.test", "expires_in": "0s" }), 400),
            (json!({ "allow": "a.customer.test\u{1b}[2J" }), 400),
            (json!({ "service": "nothing" }), 400),
            (json!({ "allow": "*" }), 403),
            (json!({ "repo": "acme/app" }), 403),
            (json!({ "push": "main" }), 403),
            (named.clone(), 201),
            (named, 200),
            (json!({ "id": "g", "allow": "a.customer.test", "uses": 2 }), 409),
            (json!({ "allow": "one-too-many.customer.test" }), 409),
        ] {
            postern.admin("POST", &grants_of(&session), body).await.expect(status);
        }
        let good = json!({ "allow": "a.customer.test" });
        postern.admin("POST", "/v1/sessions/none/grants", good.clone()).await.expect(404);

        let fresh = postern.session(json!({ "profile": "default" })).await;
        let half = ["session", "grant", &fresh.id, "--allow", "a.customer.test", "--push", "main"];
        assert!(postern.cli(&half).await.stderr.contains("`grantable.push`"));
        assert_eq!(uses_left(&postern, &fresh).await, json!([]));
        postern.admin("DELETE", &format!("/v1/sessions/{}", fresh.id), Value::Null).await;
        postern.admin("POST", &grants_of(&fresh), good).await.expect(409);
    });
}

#[test]
fn a_stream_is_cut_when_its_grant_is_revoked_or_expires_or_the_ceiling_falls() {
    in_world(async |world| {
        let hosts = ["a", "b", "c", "d"].map(|it| format!("{it}.customer.test"));
        let [revoked, expiring, counted, lowered] = hosts.each_ref().map(String::as_str);
        endless_origin(world, &[revoked, expiring, counted, lowered, "open.test"]).await;
        let postern = world.postern(CONFIG).await;
        let session = postern.session(json!({ "profile": "default", "allow": [lowered] })).await;
        let mut unaffected = open(&postern, &session, "open.test").await;

        let id = grant(&postern, &session, json!({ "allow": revoked })).await;
        let stream = open(&postern, &session, revoked).await;
        // The stream has taken no use of this one.
        grant(&postern, &session, json!({ "allow": revoked, "uses": 5 })).await;
        revoke(&postern, &session, &id).await.expect(200);
        assert_cut(stream).await;
        postern.audited(json!({ "host": revoked, "error": "revoked" })).await;

        grant(&postern, &session, json!({ "allow": expiring, "expires_in": "4s" })).await;
        assert_cut(open(&postern, &session, expiring).await).await;
        postern.fetch(&session, &format!("https://{expiring}/")).await.expect(403);

        let id = grant(&postern, &session, json!({ "allow": counted, "uses": 1 })).await;
        let mut last_use = open(&postern, &session, counted).await;
        postern.fetch(&session, &format!("https://{counted}/")).await.expect(403);
        postern.reload(CONFIG).await.expect(200);
        assert_flows(&mut last_use).await;
        revoke(&postern, &session, &id).await.expect(200);
        assert_cut(last_use).await;

        let stream = open(&postern, &session, lowered).await;
        postern.reload(&CONFIG.replace("**.customer", "a.customer")).await.expect(200);
        assert_cut(stream).await;
        postern.fetch(&session, &format!("https://{lowered}/")).await.expect(403);
        assert_flows(&mut unaffected).await;
    });
}

#[test]
fn only_a_request_that_needs_a_use_and_is_sent_takes_one() {
    in_world(async |world| {
        let office = Office::new(world).await;
        world.origin(&["a.customer.test"], ok).await;
        world.dns.set("inner.customer.test", &[World::HOST.into()]);
        let config = format!(
            "{}[profile.p]\nallow = 'open.test'\ndeny = 'no.customer.test'\n\
             grantable = {{ allow = '*', services = 'anthropic' }}",
            Office::CONFIG
        );
        let postern = world.postern(&config).await;
        let session = postern.session(json!({ "profile": "p", "budget_usd": 0 })).await;
        grant(&postern, &session, json!({ "allow": "*", "uses": 1 })).await;
        grant(&postern, &session, json!({ "service": "anthropic.messages", "uses": 1 })).await;
        for (host, status) in [
            ("open.test", 200),
            ("no.customer.test", 403),
            ("inner.customer.test", 403),
            ("missing.customer.test", 502),
        ] {
            postern.fetch(&session, &format!("https://{host}/")).await.expect(status);
        }
        postern.ask_model(&session, "test-model").await.expect_refusal("budget_exhausted");
        assert_eq!(uses_left(&postern, &session).await, json!([1, 1]));

        postern.cli(&["session", "update", &session.id, "--budget", "1"]).await.ok();
        for status in [200, 403] {
            postern.fetch(&session, URL).await.expect(status);
            postern.ask_model(&session, "test-model").await.expect(status);
        }
        assert_eq!(uses_left(&postern, &session).await, json!([0, 0]));
        assert_eq!((office.calls().len(), postern.ledger().await.len()), (1, 1));
    });
}

#[test]
fn a_count_holds_across_nodes_under_concurrency() {
    in_world(async |world| {
        let origin = world.origin(&["a.customer.test"], ok).await;
        endless_origin(world, &["b.customer.test"]).await;
        let _database = Database::new(world).await;
        let nodes: [_; 2] = world.fleet(&[CONFIG, Database::FLEET].concat()).await;
        let session = nodes[0].session(json!({ "profile": "default" })).await;
        grant(&nodes[0], &session, json!({ "allow": "a.customer.test", "uses": 7 })).await;
        let id = grant(&nodes[0], &session, json!({ "allow": "b.customer.test" })).await;
        let client = nodes[1].client(Way::Connect).session(&session);
        let stream = eventually("the grants on the other node", async || {
            let response = client.open(request("GET https://b.customer.test/", &[], "")).await;
            response.ok().filter(|it| it.status() == 200)
        })
        .await;

        let replies = join_all((0..40).map(|n| nodes[n % 2].fetch(&session, URL))).await;
        let count = |status| replies.iter().filter(|reply| reply.status == status).count();
        assert_eq!((count(200), count(403), origin.seen().len()), (7, 33, 7));
        revoke(&nodes[0], &session, &id).await.expect(200);
        assert_cut(stream.into_body()).await;
    });
}

#[test]
fn kill_9_loses_no_grant_and_gives_no_use_twice() {
    in_world(async |world| {
        let origin = world.origin(&["a.customer.test"], ok).await;
        let mut postern = world.postern(CONFIG).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session);
        const USES: usize = 12;
        for round in 1..=4 {
            let before = origin.seen().len();
            grant(&postern, &session, json!({ "allow": "a.customer.test", "uses": USES })).await;
            let load = (0..USES).map(|_| client.try_send(request(&format!("GET {URL}"), &[], "")));
            let kill = async {
                eventually("requests", async || origin.seen().len() >= before + round - 1).await;
                postern.kill().await;
            };
            tokio::join!(join_all(load), kill);
            postern.start().await;
            let left = uses_left(&postern, &session).await[round - 1].as_u64().unwrap() as usize;
            for _ in 0..left {
                client.get(URL).await.expect(200);
            }
            client.get(URL).await.expect_refusal("not_allowed");
            assert!(origin.seen().len() - before <= USES);
        }
        let events = postern.read("/v1/events?type=grant.added").await;
        assert_eq!(events["events"].as_array().unwrap().len(), 4);
    });
}

/// Each block of the manual in a language.
fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    let fenced = MANUAL.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn the_manuals_commands_give_real_git_one_repository_one_push_and_one_merge() {
    in_world(async |world| {
        let forge = Forge::start(world).await;
        let config = blocks("toml").next().unwrap();
        let postern = world.postern_with(config, &[("GITHUB_TOKEN", TOKEN)]).await;
        postern.cli(&["check", "--strict"]).await.ok();
        let ca = postern.ca_path();
        let sh = async |script: &str| {
            let script = format!("postern() {{ {POSTERN} \"$@\"; }}\n{script}");
            let mut shell = world.command("sh");
            shell.args(["-ec", &script]).env("POSTERN_CONFIG", postern.config_path()).run().await
        };
        let mut commands = blocks("sh");
        sh(commands.next().unwrap()).await.ok();
        let env = ["session", "env", "run-7", "--ca-bundle", ca.to_str().unwrap()];
        let exports = postern.cli(&env).await.ok();
        let agent = async |script: &str| sh(&format!("{exports}\n{script}")).await;
        let other = agent("git clone -q https://github.com/other/app.git other").await;
        assert!(other.stderr.contains("\"other/app\" is not allowed"), "{other:?}");
        agent("git clone -q https://github.com/acme/app.git").await.ok();

        let push =
            "cd app; git -c user.name=A -c user.email=a@example.com commit -qm A --allow-empty
            git push -q origin HEAD:refs/heads/release/1.2";
        let merge = "curl -s -o /dev/null -w '%header{x-postern-refusal}' -X PUT -d {} \
            -H \"Authorization: Bearer $GH_TOKEN\" https://api.github.com/repos/acme/app/pulls/1/merge";
        for is_granted in [false, true, false] {
            if is_granted {
                sh(commands.next().unwrap()).await.ok();
            }
            assert_eq!(agent(push).await.code == 0, is_granted);
            assert_eq!(agent(merge).await.ok().is_empty(), is_granted);
        }
        assert!(forge.refs().await.contains("refs/heads/release/1.2"));
        assert_eq!(forge.api.seen().len(), 1);
    });
}

#[test]
fn a_service_can_be_granted_to_a_sandbox_that_has_started() {
    in_world(async |world| {
        let origin = world.origin(&["crm.test", "other.test"], ok).await;
        let config = "service.crm = { hosts = 'crm.test', secret = 'env:KEY', env = 'CRM_KEY' }
            service.own = { hosts = 'own.test', secret = 'env:KEY_{tenant}' }
            service.never = { hosts = 'never.test', secret = 'env:KEY' }
            profile.default.grantable = { services = ['crm', 'own'], allow = '*' }";
        let postern = world.postern_with(config, &[("KEY", "key-4kPz8QeW1rYu7IaS3dFg")]).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        assert_eq!(session.json["env"]["CRM_KEY"], session.placeholder("crm"));
        assert_eq!(session.json["placeholders"]["never"], Value::Null);
        let client = postern.client(Way::Connect).session(&session);
        let call = async |host: &str, key: &str| {
            client
                .send(request(&format!("GET https://{host}/"), &[("authorization", key)], ""))
                .await
        };
        call("crm.test", &session.bearer("crm")).await.expect_refusal("not_allowed");

        grant(&postern, &session, json!({ "service": "crm" })).await;
        grant(&postern, &session, json!({ "allow": "*" })).await;
        call("crm.test", "Bearer outsider").await.expect_refusal("foreign_credential");
        call("other.test", &session.bearer("crm")).await.expect_refusal("not_allowed");
        call("crm.test", &session.bearer("crm")).await.expect(200);
        assert_eq!(origin.seen().len(), 1);
        assert_eq!(origin.last().header("authorization"), Some("Bearer key-4kPz8QeW1rYu7IaS3dFg"));
        let lacking =
            postern.admin("POST", &grants_of(&session), json!({ "service": "own" })).await;
        assert!(lacking.expect(400).text().contains("no `tenant`"));
    });
}
