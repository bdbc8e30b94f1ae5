//! Sessions that a watcher reports. tests/recipes/docker has them with real containers.

use super::*;

fn running(id: &str, sandbox: &Sandbox) -> Value {
    json!({ "id": id, "source": [sandbox.address], "profile": "default" })
}

/// Gives the refusals.
async fn report(postern: &Postern, running: &[Value], stopped: &[&str]) -> Value {
    let body = json!({ "running": running, "stopped": stopped });
    postern.admin("PUT", "/v1/watchers/test", body).await.expect(200).json()["refused"].take()
}

async fn session(postern: &Postern, id: &str) -> Value {
    postern.admin("GET", &format!("/v1/sessions/{id}"), Value::Null).await.expect(200).json()
}

async fn start(world: &World, more_config: &str) -> Postern {
    let config = CONFIG.replace("credential =", "env = \"KEY\"\ncredential =") + more_config;
    world.postern_with(&config, &[("API_KEY", SECRET)]).await
}

#[test]
fn a_watched_sandbox_keeps_one_session_wherever_it_starts_again() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let mut postern = start(world, "idle_timeout = \"1s\"").await;
        let (first, second) = (world.sandbox().await, world.sandbox().await);
        let variables: Value =
            postern.cli(&["env", "--format", "json"]).await.ok().parse().unwrap();
        assert!(variables["POSTERN_TOKEN"].is_null());
        let key = format!("Bearer {}", variables["KEY"].as_str().unwrap());
        let get = async |from: &Sandbox| {
            let call = request("GET https://api.test/", &[("authorization", &key)], "");
            from.client(Way::Transparent).send(call).await
        };
        assert_eq!(report(&postern, &[running("a", &first)], &[]).await, json!({}));
        get(&first).await.expect(200);
        assert_eq!(origin.seen()[0].header("authorization"), Some(&*format!("Bearer {SECRET}")));
        assert!(session(&postern, "a").await["expires_at"].is_null());
        postern.admin("PATCH", "/v1/sessions/a", json!({ "budget_usd": 1 })).await.expect(200);

        report(&postern, &[], &["a"]).await;
        get(&first).await.expect_refusal("no_session");
        let both = [running("b", &first), running("a", &second)];
        assert_eq!(report(&postern, &both, &[]).await, json!({}));
        let swapped = [running("a", &first), running("b", &second)];
        assert_eq!(report(&postern, &swapped, &[]).await, json!({}));
        get(&first).await.expect(200);
        eventually("both requests", async || {
            session(&postern, "a").await["usage"]["requests"] == 2
        })
        .await;
        assert_eq!(session(&postern, "a").await["budget_usd"], "1.00");

        report(&postern, &[running("b", &second)], &["a"]).await;
        postern.restart().await;
        report(&postern, &[], &[]).await;
        for id in ["a", "b"] {
            assert_eq!(session(&postern, id).await["state"], "ended");
        }
        let refused = report(&postern, &[running("a", &first)], &[]).await;
        assert_eq!(refused, json!({ "a": "session a was ended" }));
    });
}

#[test]
fn a_watcher_takes_no_other_session_and_extends_no_lifetime() {
    in_world(async |world| {
        let postern = start(world, "max_lifetime = \"2s\"\n[profile.other]").await;
        let (taken, free) = (world.sandbox().await, world.sandbox().await);
        postern.session_for(&taken, json!({ "id": "theirs", "profile": "other" })).await;
        let refused =
            report(&postern, &[running("theirs", &free), running("a", &taken)], &[]).await;
        assert_eq!(refused.as_object().unwrap().len(), 2, "{refused}");
        report(&postern, &[], &["theirs"]).await;
        assert_eq!(report(&postern, &[running("a", &free)], &[]).await, json!({}));
        assert_eq!(session(&postern, "theirs").await["state"], "active");

        eventually("its end", async || session(&postern, "a").await["state"] == "expired").await;
        let refused = report(&postern, &[running("a", &free)], &[]).await;
        assert!(refused["a"].as_str().unwrap().contains("max_lifetime"));

        let narrow = json!({ "name": "narrow", "role": "orchestrator", "profiles": ["default"] });
        let token = postern.admin("POST", "/v1/tokens", narrow).await.json()["token"].take();
        let line = format!("PUT http://{}/v1/watchers/test", postern.address("admin"));
        let bearer = format!("Bearer {}", token.as_str().unwrap());
        let call = request(&line, &[("authorization", &bearer)], r#"{"running":[],"stopped":[]}"#);
        postern.client(Way::Transparent).send(call).await.expect(403);
    });
}
