//! Asking for a host, and the three decisions.

use futures_util::future::join_all;

use super::*;

#[test]
fn curl_waits_behind_the_firewall_and_nothing_is_looked_up_before_the_approval() {
    in_world(async |world| {
        let origin = world.origin(&["docs.test"], ok).await;
        let postern = world.postern(&profile(&[ANY_HOST, LONG_WAIT])).await;
        let sandbox = world.sandbox().await;
        let session = postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let mut curl = sandbox.command("curl");
        curl.args(["-fsS", "https://docs.test/guide?key=canary"]);
        let (fetched, id) = tokio::join!(curl.ok(), async {
            let approval = postern.asked().await;
            assert_eq!(approval["summary"], "GET https://docs.test/guide (query of 10 bytes)");
            assert_eq!(
                (&approval["kind"], &approval["session"]),
                (&json!("host"), &json!(session.id))
            );
            assert!(!approval.to_string().contains("canary"));
            let id = id_of(&approval).to_owned();
            let listed = postern.cli(&["approvals"]).await.ok();
            assert!(listed.contains(&id) && listed.contains("docs.test/guide"), "{listed}");
            let shown = postern.cli(&["approvals", &id]).await.ok();
            assert!(shown.contains("allow GET,HEAD docs.test"), "{shown}");
            assert_eq!((world.dns.queries(), origin.connections()), (vec![], 0));
            assert!(postern.cli(&["approve", &id]).await.ok().starts_with("Approved once"));
            id
        });
        assert_eq!(fetched, "ok");
        assert_eq!(postern.state_of(&id).await, "used");
        postern.audited(json!({ "approval": id, "decision": "allow", "status": 200 })).await;

        let (again, ()) = tokio::join!(curl.run(), async {
            let second = postern.asked().await;
            assert_ne!(id_of(&second), id);
            postern.cli(&["deny", id_of(&second)]).await.ok();
        });
        assert!(again.stderr.contains("403"), "{again:?}");
        assert_eq!(origin.seen().len(), 1);
        assert_eq!(postern.cli(&["approvals"]).await.ok(), "Nothing waits for approval.\n");
        assert_eq!(postern.cli(&["approve", "a-none"]).await.code, 1);

        let events = postern.read("/v1/events?type=approval.*").await;
        let events = events["events"].as_array().unwrap().iter();
        let events = Vec::from_iter(events.map(|it| json!([it["type"], it["actor"]["kind"]])));
        let (opened, decided) = (["approval.opened", "session"], ["approval.decided", "token"]);
        let expected = json!([opened, decided, ["approval.used", "session"], opened, decided]);
        assert_eq!(json!(events), expected);
    });
}

#[test]
fn a_write_that_no_rule_names_exactly_is_approved_only_once() {
    in_world(async |world| {
        let (postern, session) = start(world, &[ANY_HOST, NO_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        for (line, status) in [
            ("POST https://api.test/", 400),
            ("DELETE https://api.test/a/0b9c1e07-b2d4-4586-a90c-13f9c1e07b2d", 400),
            ("get https://api.test/a", 400),
            ("POST https://api.test/a", 200),
        ] {
            let id = client.send(request(line, &[], "")).await.pending();
            postern.decide(&id, "session").await.expect(status);
        }
    });
}

#[test]
fn only_a_short_id_may_change_in_a_tool_call_that_was_approved() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let (postern, session) = start(world, &[ANY_HOST, NO_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        let call = async |id: &str| {
            let body = json!({ "id": id, "method": "tools/call", "params": { "name": "find" } });
            let json = [("content-type", "application/json")];
            client.send(request("POST https://api.test/mcp", &json, body.to_string())).await
        };
        let id = call("1").await.pending();
        postern.decide(&id, "once").await.expect(200);
        assert_ne!(call(&"x".repeat(200)).await.pending(), id);
        call("2").await.expect(200);
    });
}

#[test]
fn once_is_bound_to_the_method_the_url_and_the_body() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let (postern, session) = start(world, &[ANY_HOST, NO_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        let send = async |line, headers, body| client.send(request(line, headers, body)).await;
        const POST: &str = "POST https://api.test/a?x=1";
        let id = send(POST, &[], "one").await.expect(403).pending();
        assert_eq!(send(POST, &[("x-retry-count", "1")], "one").await.pending(), id);
        postern.decide(&id, "once").await.expect(200);

        for (line, headers, body) in [
            (POST, &[][..], "two"),
            ("PUT https://api.test/a?x=1", &[], "one"),
            ("POST https://api.test/a?x=2", &[], "one"),
            ("POST http://api.test/a?x=1", &[], "one"),
            (POST, &[("x-http-method-override", "DELETE")], "one"),
            (POST, &[("content-encoding", "gzip")], "one"),
        ] {
            assert_ne!(send(line, headers, body).await.pending(), id, "{line} {headers:?} {body}");
        }
        let other = postern.session(json!({ "profile": "default" })).await;
        postern
            .client(Way::Connect)
            .session(&other)
            .send(request(POST, &[], "one"))
            .await
            .pending();
        assert_eq!(origin.connections(), 0);

        send(POST, &[], "one").await.expect(200);
        assert_eq!(origin.last().body, "one");
        // A repeat of the decision gives no second use.
        assert_eq!(postern.decide(&id, "once").await.expect(200).json()["state"], "used");
        postern.decide(&id, "session").await.expect(409);
        assert_ne!(send(POST, &[], "one").await.pending(), id);
        assert_eq!(origin.seen().len(), 1);
    });
}

#[test]
fn session_opens_a_host_for_reading_and_answers_all_that_wait() {
    in_world(async |world| {
        world.origin(&["docs.test", "other.test"], ok).await;
        let keys = ["ask = { allow = ['*.test'] }\ndeny = ['docs.test/secret']\n", LONG_WAIT];
        let (postern, session) = start(world, &keys).await;
        let urls = Vec::from_iter((0..20).map(|page| format!("https://docs.test/{page}")));
        let all = join_all(urls.iter().map(|url| postern.fetch(&session, url)));
        let (replies, ()) = tokio::join!(all, async {
            postern.until_held(20).await;
            let pending = postern.pending().await;
            assert_eq!(pending.len(), 8);
            postern.cli(&["approve", id_of(&pending[3]), "--session"]).await.ok();
        });
        assert!(replies.iter().all(|reply| reply.status == 200));
        assert_eq!(postern.pending().await, [] as [Value; 0]);
        let grants = postern.read(&format!("/v1/sessions/{}/grants", session.id)).await;
        assert_eq!(grants["grants"].as_array().unwrap().len(), 1);

        postern.fetch(&session, "https://docs.test/new").await.expect(200);
        postern.fetch(&session, "https://docs.test/secret").await.expect_refusal("denied");
        postern.fetch(&session, "https://above.example/").await.expect_refusal("not_allowed");
        let client = postern.client(Way::Connect).session(&session);
        for line in ["POST https://docs.test/1", "GET https://other.test/1"] {
            let (reply, _) =
                tokio::join!(client.send(request(line, &[], "")), postern.answer("deny"));
            reply.expect_refusal("not_allowed");
        }
    });
}

#[test]
fn a_denial_lasts_for_the_session_and_a_restart() {
    in_world(async |world| {
        let (mut postern, session) = start(world, &[ANY_HOST, NO_WAIT]).await;
        let first = postern.fetch(&session, "https://bad.test/1").await.pending();
        let second = postern.fetch(&session, "https://bad.test/2").await.pending();
        let denied = postern.decide(&first, "deny").await.expect(200).json();
        assert_eq!(denied["decided_by"]["kind"], "token");
        postern.kill().await;
        postern.start().await;
        assert_eq!(postern.state_of(&second).await, "denied");
        let reply =
            postern.fetch(&session, "https://bad.test/3").await.expect_refusal("not_allowed");
        assert!(reply.text().contains("a person has denied it"), "{reply:?}");
        assert_eq!(reply.json()["approval"], first);
        postern.decide(&first, "once").await.expect(409);
        assert_eq!(postern.pending().await.len(), 0);
    });
}

#[test]
fn pending_approvals_are_capped_paged_and_end_with_their_session() {
    in_world(async |world| {
        let (postern, session) = start(world, &[ANY_HOST, NO_WAIT]).await;
        let urls = Vec::from_iter((0..50).map(|host| format!("https://h{host}.test/")));
        let replies = join_all(urls.iter().map(|url| postern.fetch(&session, url))).await;
        let count = |code| replies.iter().filter(|reply| reply.refusal() == Some(code)).count();
        assert_eq!((count("approval_pending"), count("rate_limited")), (32, 18));
        assert_eq!(postern.metric("postern_approvals_pending", &[]).await, 32.0);

        let all = postern.pending().await;
        let first = postern.read("/v1/approvals?limit=20").await;
        let rest = postern.read(&format!("/v1/approvals?limit=20&after={}", first["next"])).await;
        assert_eq!(
            (&first["approvals"], &rest["approvals"]),
            (&json!(all[..20]), &json!(all[20..]))
        );
        assert_eq!(rest["next"], Value::Null);
        assert_eq!(postern.read("/v1/approvals?session=other").await["approvals"], json!([]));

        postern.decide(id_of(&all[0]), "once").await.expect(200);
        postern.admin("DELETE", &format!("/v1/sessions/{}", session.id), Value::Null).await;
        let expired = postern.read("/v1/approvals?state=expired").await;
        assert_eq!(expired["approvals"].as_array().unwrap().len(), 32);
        postern.decide(id_of(&all[1]), "once").await.expect(409);
    });
}

#[test]
fn a_token_that_is_held_to_a_pool_decides_only_its_own() {
    in_world(async |world| {
        let postern = world.postern(&profile(&[ANY_HOST, NO_WAIT])).await;
        let mut ids = Vec::new();
        for pool in ["own", "other"] {
            postern.admin("PUT", &format!("/v1/pools/{pool}"), json!({ "budget_usd": 1 })).await;
            let session = postern.session(json!({ "profile": "default", "pool": pool })).await;
            ids.push(postern.fetch(&session, "https://docs.test/").await.pending());
        }
        let token = json!({ "name": "alice", "role": "approver", "pool": "own" });
        let token = postern.admin("POST", "/v1/tokens", token).await.json();
        let as_alice = async |args: &[&str]| {
            let token = token["token"].as_str().unwrap();
            postern.command().env("POSTERN_ADMIN_TOKEN", token).args(args).run().await
        };
        let listed = as_alice(&["approvals"]).await.ok();
        assert!(listed.contains(&ids[0]) && !listed.contains(&ids[1]), "{listed}");
        assert_eq!(as_alice(&["deny", &ids[1]]).await.code, 1);
        let decided = as_alice(&["deny", &ids[0], "--json"]).await.ok();
        let decided: Value = serde_json::from_str(&decided).unwrap();
        assert_eq!(decided["decided_by"], json!({ "kind": "token", "name": "alice" }));
        assert_eq!(postern.state_of(&ids[1]).await, "pending");
    });
}
