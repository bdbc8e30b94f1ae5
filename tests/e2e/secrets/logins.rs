//! Refresh tokens and token exchange, against a stand-in that notes each token that it is sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::given::send;
use super::*;

const LOGIN: &str = r#"
    oauth2 = { grant = "refresh_token", token_url = "https://login.test/token", client_id = "app", account = "{tenant}" }
"#;

#[derive(Default)]
struct Provider {
    /// The tokens that it was sent, in order.
    seen: Vec<String>,
    /// The status and error of the next response.
    fails_once: Option<(u16, &'static str)>,
    lifetime: u64,
    is_stalled: bool,
    keeps_token: bool,
}

async fn provider(world: &World, lifetime: u64) -> Arc<Mutex<Provider>> {
    let provider = Arc::new(Mutex::new(Provider { lifetime, ..Provider::default() }));
    let shared = provider.clone();
    let handler = move |request: http::Request<hyper::body::Incoming>| {
        let provider = shared.clone();
        async move {
            let body = request.into_body().collect().await.unwrap().to_bytes();
            let form: HashMap<_, _> = form_urlencoded::parse(&body).into_owned().collect();
            let token = form.get("refresh_token").or(form.get("subject_token")).unwrap();
            provider.lock().seen.push(token.clone());
            while provider.lock().is_stalled {
                sleep(Duration::from_millis(20)).await;
            }
            let mut provider = provider.lock();
            if let Some((status, error)) = provider.fails_once.take() {
                let body = json!({ "error": error, "error_description": token });
                return respond(status, &[], body.to_string());
            }
            let number = provider.seen.len();
            let body = json!({
                "access_token": format!("canary-access-{number}"),
                "refresh_token": (!provider.keeps_token).then(|| format!("canary-refresh-{number}")),
                "expires_in": provider.lifetime,
            });
            respond(200, &[], body.to_string())
        }
    };
    world.streaming_origin(&["login.test"], handler).await;
    provider
}

async fn log_in(node: &Postern, token: &str) {
    let body = json!({ "refresh_token": token });
    node.admin("PUT", "/v1/logins/api/acme", body).await.expect(200);
}

async fn losses(node: &Postern) -> Vec<Value> {
    let events = node.read("/v1/events?type=login.lost").await;
    events["events"].as_array().unwrap().iter().map(|it| it["data"]["reason"].clone()).collect()
}

async fn until_login_is_required(node: &Postern, session: &Session) {
    let is_required = async || send(node, session).await.refusal() == Some("login_required");
    eventually("the refusal", is_required).await;
}

#[test]
fn two_hundred_requests_on_three_nodes_make_one_refresh_and_a_kill_repeats_none() {
    in_world_for(Duration::from_secs(240), async |world| {
        let (_database, provider) = (Database::new(world).await, provider(world, 3600).await);
        let origin = world.origin(&["api.test"], echo).await;
        let limits = "profile.default.requests_per_second = 10000\n";
        let mut nodes: [_; 3] =
            world.fleet(&[limits, &config(LOGIN), Database::FLEET].concat()).await;
        let session = json!({ "profile": "default", "vars": { "tenant": "acme" } });
        let session = nodes[0].session(session).await;
        let ending =
            json!({ "access_token": "canary-0", "refresh_token": "canary-a", "expires_in": 1 });
        nodes[0].admin("PUT", "/v1/logins/api/acme", ending).await.expect(200);
        sleep(Duration::from_secs(1)).await;

        provider.lock().is_stalled = true;
        let requests = join_all((0..200).map(|turn| send(&nodes[turn % 3], &session)));
        let (replies, ()) = tokio::join!(requests, async {
            eventually("the refresh", async || !provider.lock().seen.is_empty()).await;
            sleep(Duration::from_secs(2)).await;
            provider.lock().is_stalled = false;
        });
        assert!(replies.into_iter().all(|reply| !reply.expect(200).text().contains("canary")));
        assert_eq!(provider.lock().seen, ["canary-a"]);
        let is_new = |seen: &Seen| seen.header("authorization") == Some("Bearer canary-access-1");
        assert_eq!(origin.seen().iter().filter(|seen| is_new(seen)).count(), 200);

        // Only the node that is to be killed runs when the next refresh begins.
        for node in &mut nodes[1..] {
            assert_eq!(node.stop().await, 0);
        }
        provider.lock().is_stalled = true;
        log_in(&nodes[0], "canary-b").await;
        tokio::select! {
            reply = send(&nodes[0], &session) => panic!("{reply:?}"),
            () = eventually("the refresh", async || provider.lock().seen.len() == 2) => {}
        }
        nodes[0].kill().await;
        provider.lock().is_stalled = false;
        join_all(nodes.iter_mut().map(Postern::start)).await;
        join_all(nodes.iter().map(|node| until_login_is_required(node, &session))).await;
        assert_eq!(provider.lock().seen, ["canary-a", "canary-b"]);
        assert_eq!(losses(&nodes[1]).await, ["interrupted"]);

        log_in(&nodes[1], "canary-c").await;
        send(&nodes[1], &session).await.expect(200);
        let mut all = Database::dump(world).await;
        assert!(all.contains("api/acme"));
        for node in &nodes {
            all += &format!("{}{:?}{}", node.log(), node.audit(), node.read("/v1/logins").await);
        }
        assert!(!all.contains("canary"));
    });
}

#[test]
fn a_refresh_is_repeated_only_if_it_spent_nothing() {
    in_world_for(Duration::from_secs(240), async |world| {
        let (provider, rig) = (provider(world, 3600).await, Rig::start(world, LOGIN, &[]).await);
        let failures =
            [(429, ""), (503, "temporarily_unavailable"), (502, ""), (400, "invalid_grant")];
        for (turn, failure) in failures.into_iter().enumerate() {
            let token = format!("canary-first-{turn}");
            provider.lock().fails_once = Some(failure);
            log_in(&rig.postern, &token).await;
            match turn {
                0 | 1 => drop(eventually("a token", async || rig.key().await).await),
                _ => until_login_is_required(&rig.postern, &rig.session).await,
            }
            // Nor does a repeat of the call bring a spent token back.
            log_in(&rig.postern, &token).await;
            rig.send_as(&rig.session, "").await.expect(if turn < 2 { 200 } else { 403 });
            let uses = provider.lock().seen.iter().filter(|it| **it == token).count();
            assert_eq!(uses, if turn < 2 { 2 } else { 1 }, "{failure:?}");
        }
        assert_eq!(losses(&rig.postern).await, ["interrupted", "revoked"]);
        rig.assert_hidden(&["canary"]).await;
    });
}

#[test]
fn a_token_that_the_server_keeps_survives_an_unknown_outcome() {
    in_world(async |world| {
        let (provider, rig) = (provider(world, 4).await, Rig::start(world, LOGIN, &[]).await);
        provider.lock().keeps_token = true;
        log_in(&rig.postern, "canary-lasting").await;
        eventually("a token", async || rig.key().await).await;
        provider.lock().fails_once = Some((502, ""));
        eventually("more refreshes", async || provider.lock().seen.len() > 3).await;
        assert!(provider.lock().seen.iter().all(|token| token == "canary-lasting"));
        assert!(losses(&rig.postern).await.is_empty());
    });
}

#[test]
fn a_node_that_stops_in_a_refresh_stores_its_outcome_under_a_key_that_can_change() {
    in_world(async |world| {
        let (provider, mut rig) =
            (provider(world, 3600).await, Rig::start(world, LOGIN, &[]).await);
        // It is due before it ends, so it is refreshed with no request waiting.
        let login =
            json!({ "access_token": "canary-0", "refresh_token": "canary-a", "expires_in": 10 });
        rig.postern.admin("PUT", "/v1/logins/api/acme", login).await.expect(200);
        provider.lock().is_stalled = true;
        rig.until_key(Some("canary-0")).await;
        eventually("the refresh", async || provider.lock().seen.len() == 1).await;
        let (status, ()) = tokio::join!(rig.postern.stop(), async {
            sleep(Duration::from_secs(2)).await;
            provider.lock().is_stalled = false;
        });
        assert_eq!(status, 0);
        world.write("new.key", "fedcba9876543210");
        for keys in ["['file:../new.key', 'file:state/secret.key']", "'file:../new.key'"] {
            rig.postern.write_config(&config(&format!("{LOGIN}[fleet]\nsecret_key = {keys}")));
            rig.postern.restart().await;
            // It would still decrypt, and hide a login that was not moved.
            let _ = std::fs::remove_file(rig.postern.dir.join("state/secret.key"));
            assert_eq!(rig.key().await.unwrap(), "canary-access-1");
        }
        rig.assert_scrubbed("canary-refresh-1").await;
        assert_eq!(provider.lock().seen.len(), 1);
    });
}

#[test]
fn a_login_serves_only_its_own_account_and_server() {
    in_world(async |world| {
        let (provider, rig) = (provider(world, 3600).await, Rig::start(world, LOGIN, &[]).await);
        rig.send_as(&rig.session, "").await.expect(403).expect_refusal("login_required");
        log_in(&rig.postern, "canary-a").await;
        assert_eq!(rig.key().await.unwrap(), "canary-access-1");
        let other = json!({ "profile": "default", "vars": { "tenant": "globex" } });
        rig.send_as(&rig.postern.session(other).await, "").await.expect_refusal("login_required");

        rig.postern.reload(&config(&LOGIN.replace("/token", "/other"))).await.expect(200);
        rig.send_as(&rig.session, "").await.expect_refusal("login_required");
        rig.postern.reload(&config(LOGIN)).await.expect(200);
        assert_eq!(rig.key().await.unwrap(), "canary-access-1");
        rig.postern.cli(&["logout", "api", "--account", "acme"]).await.ok();
        rig.send_as(&rig.session, "").await.expect_refusal("login_required");
        assert_eq!(provider.lock().seen.len(), 1);
    });
}

#[test]
fn a_sessions_token_is_exchanged_until_the_session_ends() {
    in_world(async |world| {
        let service = r#"oauth2 = { grant = "token_exchange", token_url = "https://login.test/token", subject_token = "session:user" }"#;
        let (provider, mut rig) = (provider(world, 4).await, Rig::start(world, service, &[]).await);
        rig.send_as(&rig.session, "").await.expect_refusal("no_credential");
        let new = json!({ "profile": "default", "id": "a", "secrets": { "user": "canary-user" } });
        rig.session = rig.postern.session(new).await;
        provider.lock().fails_once = Some((400, "invalid_request"));
        rig.send_as(&rig.session, "").await.expect_refusal("login_required");

        let change = json!({ "secrets": { "user": "canary-newer" } });
        rig.postern.admin("PATCH", "/v1/sessions/a", change).await.expect(200);
        assert!(rig.key().await.unwrap().starts_with("canary-access-"));
        assert_eq!(provider.lock().seen.last().unwrap(), "canary-newer");
        rig.assert_scrubbed("canary-newer").await;

        rig.postern.admin("DELETE", "/v1/sessions/a", Value::Null).await.expect(200);
        sleep(Duration::from_secs(3)).await;
        let exchanges = provider.lock().seen.len();
        sleep(Duration::from_secs(5)).await;
        assert_eq!(provider.lock().seen.len(), exchanges);
        rig.assert_hidden(&["canary"]).await;
    });
}

#[test]
fn a_folders_config_and_server_get_a_login_only_if_they_are_trusted() {
    in_world(async |world| {
        let rig = Rig::start(world, LOGIN, &[]).await;
        let run = async |args: &str| {
            let mut command = world.command(POSTERN);
            command.current_dir(&rig.postern.dir).env("TOKEN", "canary-a");
            command.args(args.split(' ')).run().await
        };
        let log_in = "login api --account acme --refresh-token env:TOKEN";
        let assert_refused = async || {
            for args in [log_in, "logout api --account acme"] {
                let output = run(args).await;
                assert!(
                    output.code != 0 && output.stderr.contains("`postern trust`"),
                    "{output:?}"
                );
            }
        };
        assert_refused().await;
        assert_eq!(rig.postern.read("/v1/logins").await["logins"], json!([]));
        run("trust").await.ok();
        run(log_in).await.ok();
        rig.postern.write_config(&config(&LOGIN.replace("/token", "/other")));
        assert_refused().await;
        run("logout api --account acme --config postern.toml").await.ok();
        std::fs::remove_file(rig.postern.config_path()).unwrap();
        assert_refused().await;
    });
}

#[test]
fn an_unrecognised_error_never_resends_a_refresh_token() {
    in_world_for(Duration::from_secs(120), async |world| {
        let (provider, service) = (provider(world, 3600).await, format!("{LOGIN}secret = 'env:S'"));
        let rig = Rig::start(world, &service, &[("S", "canary-client")]).await;
        let uses = |token: &str| provider.lock().seen.iter().filter(|it| *it == token).count();
        for failure in [(200, "internal_error"), (400, "server_error"), (401, "invalid_token")] {
            provider.lock().fails_once = Some(failure);
            log_in(&rig.postern, failure.1).await;
            until_login_is_required(&rig.postern, &rig.session).await;
            assert_eq!(uses(failure.1), 1, "{failure:?}");
        }
        assert_eq!(losses(&rig.postern).await, ["interrupted"; 3]);

        // A server that does not read Basic is still asked again at once.
        provider.lock().fails_once = Some((401, "invalid_client"));
        log_in(&rig.postern, "canary-a").await;
        assert_eq!(rig.key().await.unwrap(), "canary-access-5");
        assert_eq!(uses("canary-a"), 2);
    });
}

#[test]
fn a_secret_that_is_replaced_or_removed_is_exchanged_no_more() {
    in_world(async |world| {
        let service = r#"oauth2 = { grant = "token_exchange", token_url = "https://login.test/token", subject_token = "session:user" }"#;
        let (provider, rig) = (provider(world, 2).await, Rig::start(world, service, &[]).await);
        let path = format!("/v1/sessions/{}", rig.session.id);
        let give = async |value: Option<&str>| {
            let change = json!({ "secrets": { "user": value } });
            rig.postern.admin("PATCH", &path, change).await.expect(200);
        };
        give(Some("canary-older")).await;
        for next in [Some("canary-newer"), None] {
            rig.key().await.unwrap();
            give(next).await;
            sleep(Duration::from_millis(500)).await;
            let exchanges = provider.lock().seen.len();
            sleep(Duration::from_millis(2500)).await;
            assert_eq!(provider.lock().seen.len(), exchanges, "{next:?}");
        }
        give(Some("canary-last")).await;
        rig.assert_scrubbed("canary-newer").await;
    });
}

#[test]
fn a_logins_token_is_masked_by_a_node_that_has_not_sent_it() {
    in_world(async |world| {
        let (_provider, rig) = (provider(world, 3600).await, Rig::start(world, LOGIN, &[]).await);
        let open = format!("profile.default.allow = ['api.test']\n{}", config(LOGIN));
        rig.postern.reload(&open).await.expect(200);
        // The second is due, so the node replaces it on the first reading.
        for (account, lifetime) in [("acme", 3600), ("globex", 1)] {
            let token = format!("canary-{account}-Zq7wK2mVd9XbR4tL");
            let login = json!({ "access_token": token, "refresh_token": "canary-a", "expires_in": lifetime });
            rig.postern.admin("PUT", &format!("/v1/logins/api/{account}"), login).await.expect(200);
            sleep(Duration::from_millis(600)).await;
            let session = json!({ "profile": "default", "vars": { "tenant": account } });
            let session = rig.postern.session(session).await;
            let call = request("POST https://api.test/", &[], token.clone());
            let reply = rig.postern.client(Way::Connect).session(&session).send(call).await;
            assert_eq!(reply.expect(200).json()["body"], "*".repeat(token.len()));
            assert_eq!(rig.origin.last().header("authorization"), None);
        }
    });
}

#[test]
fn an_account_is_any_value_of_a_var() {
    in_world(async |world| {
        let (_provider, rig) = (provider(world, 3600).await, Rig::start(world, LOGIN, &[]).await);
        for account in ["o'neil+ci@example.com", "auth0|5f7c"] {
            let session = json!({ "profile": "default", "vars": { "tenant": account } });
            let session = rig.postern.session(session).await;
            let args = ["login", "api", "--account", account, "--refresh-token", "env:TOKEN"];
            rig.postern.command().args(args).env("TOKEN", "canary-a").ok().await;
            assert!(rig.key_of(&session).await.unwrap().starts_with("canary-access-"));
            rig.postern.cli(&["logout", "api", "--account", account]).await.ok();
            rig.send_as(&session, "").await.expect_refusal("login_required");
        }
    });
}

#[test]
fn a_token_that_was_given_before_does_not_come_back() {
    in_world(async |world| {
        let (provider, rig) = (provider(world, 3600).await, Rig::start(world, LOGIN, &[]).await);
        let assert_refused = async |token: &str| {
            let body = json!({ "refresh_token": token });
            rig.postern.admin("PUT", "/v1/logins/api/acme", body).await.expect(409);
        };
        for token in ["canary-a", "canary-b", "canary-c"] {
            log_in(&rig.postern, token).await;
            rig.key().await.unwrap();
        }
        assert_refused("canary-a").await;
        assert_eq!(rig.key().await.unwrap(), "canary-access-3");
        rig.postern.reload(&config(&LOGIN.replace("/token", "/other"))).await.expect(200);
        assert_refused("canary-c").await;
        assert_eq!(provider.lock().seen.len(), 3);
    });
}

#[test]
fn a_login_still_opens_once_a_key_is_named() {
    in_world(async |world| {
        let mut rig = Rig::start(world, LOGIN, &[]).await;
        let login = json!({ "access_token": "canary-0" });
        rig.postern.admin("PUT", "/v1/logins/api/acme", login).await.expect(200);
        world.write("new.key", "fedcba9876543210");
        for more in ["", "secret_key = 'file:../new.key'"] {
            let fleet = format!("{LOGIN}[fleet]\ntoken_key = 'file:state/token.key'\n{more}");
            rig.postern.write_config(&config(&fleet));
            rig.postern.restart().await;
            assert_eq!(rig.key().await.unwrap(), "canary-0");
        }
    });
}

#[test]
fn a_discovered_url_is_private_only_if_the_config_allows_it() {
    in_world(async |world| {
        let metadata = json!({
            "issuer": "https://login.test",
            "token_endpoint": "https://inner.test/token",
            "device_authorization_endpoint": "https://inner.test/device",
        });
        world.origin(&["login.test"], move |_| respond(200, &[], metadata.to_string())).await;
        world.dns.set("inner.test", &[[127, 0, 0, 1].into()]);
        let service = r#"oauth2 = { grant = "refresh_token", issuer = "https://login.test", client_id = "app" }"#;
        let rig = Rig::start(world, service, &[]).await;
        let args = ["login", "api", "--refresh-token", "env:TOKEN"];
        rig.postern.command().args(args).env("TOKEN", "canary-a").ok().await;
        assert_eq!(rig.key().await, None);
        rig.until_logged("inner.test:443 is at a private address").await;
        for (hosts, is_refused) in [("[]", true), ("['login.test']", false)] {
            rig.postern
                .write_config(&config(&format!("{service}\n[upstream]\nprivate_hosts = {hosts}")));
            let error = rig.postern.cli(&["login", "api", "--device"]).await.stderr;
            assert!(error.contains("inner.test:443"), "{error}");
            assert_eq!(error.contains("a private address"), is_refused, "{error}");
        }
    });
}
