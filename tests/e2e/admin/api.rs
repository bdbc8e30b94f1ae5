use super::start;
use crate::support::*;

const NONE: Value = Value::Null;

fn ids(page: &Value) -> Vec<&str> {
    page["sessions"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap()).collect()
}

#[test]
fn a_session_is_made_used_changed_rotated_and_ended() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let body =
            json!({ "profile": "default", "id": "a", "budget_usd": 1, "idle_timeout": "1h" });
        let made = postern.admin("POST", "/v1/sessions", body.clone()).await.expect(201).json();
        assert_eq!(
            postern.admin("POST", "/v1/sessions", body.clone()).await.expect(200).json(),
            made
        );
        assert_eq!(postern.read("/v1/sessions/a/env").await, made);
        assert_eq!(made["env"]["ANTHROPIC_API_KEY"], made["placeholders"]["anthropic"]);
        assert_eq!(made["ca_pem"], postern.ca_pem());
        let other = json!({ "profile": "strict", "id": "a" });
        postern.admin("POST", "/v1/sessions", other).await.expect(409);

        let session = postern.session(body.clone()).await;
        let proxy = format!("http://postern:{}@{}", session.token, postern.address("proxy"));
        assert_eq!(made["env"]["HTTPS_PROXY"], proxy);
        postern.ask_model(&session, "test-model").await.expect(200);
        postern.fetch(&session, "http://closed.test/").await.expect(403);
        let shown = eventually("both requests to count", async || {
            Some(postern.read("/v1/sessions/a").await).filter(|it| it["usage"]["requests"] == 2)
        });
        let shown = shown.await;
        assert_eq!(
            (&shown["usage"]["refused"], &shown["remaining_usd"]),
            (&json!(1), &json!("0.99"))
        );
        assert!(!shown.to_string().contains(&session.token));

        let kept = postern.admin("POST", "/v1/sessions/a/keepalive", NONE).await.expect(200).json();
        assert!(kept["expires_at"].as_str() > made["expires_at"].as_str());
        let rotated = postern.admin("POST", "/v1/sessions/a/rotate", NONE).await.expect(200).json();
        assert_ne!(rotated["token"], made["token"]);
        postern.fetch(&session, "http://open.test/").await.expect(200);
        postern.admin("POST", "/v1/sessions/a/rotate", json!({ "grace": 0 })).await.expect(200);
        postern.fetch(&session, "http://open.test/").await.expect_refusal("no_session");

        let change = json!({ "profile": "strict", "budget_usd": "2.50" });
        let changed = postern.admin("PATCH", "/v1/sessions/a", change).await.expect(200).json();
        assert_eq!(
            (&changed["profile"], &changed["budget_usd"]),
            (&json!("strict"), &json!("2.50"))
        );
        postern.admin("PATCH", "/v1/sessions/a", json!({ "budget_usd": 11 })).await.expect(400);

        for _ in 0..2 {
            let ended = postern.admin("DELETE", "/v1/sessions/a", NONE).await.expect(200).json();
            assert_eq!(
                (&ended["state"], &ended["usage"]["cost_usd"]),
                (&json!("ended"), &json!("0.01"))
            );
        }
        postern.admin("POST", "/v1/sessions", body).await.expect(409);
        postern.admin("GET", "/v1/sessions/a/env", NONE).await.expect(409);
        postern.admin("GET", "/v1/sessions/b", NONE).await.expect(404);
    });
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        for (field, value, named) in [
            ("budget", json!(1), "unknown field `budget`"),
            ("budget_usd", json!(-1), "budget_usd"),
            ("profile", json!("defualt"), "default, strict"),
            ("budget_usd", json!("9000000000.01"), "9 billion"),
            ("id", json!("../x"), "id"),
            ("source", json!("10.0.0.0/8"), "IP address"),
            ("source", json!([]), "no address"),
            ("vars", json!({ "tenant": "a/b" }), "vars.tenant"),
            ("idle_timeout", json!("soon"), "30m"),
            ("max_lifetime", json!(0), "zero"),
            ("pool", json!("none"), "PUT /v1/pools/none"),
            ("services", json!(["crm"]), "crm"),
        ] {
            let mut body = json!({ "profile": "default" });
            body[field] = value;
            let error = postern.admin("POST", "/v1/sessions", body).await.expect(400).json();
            assert!(error["error"]["message"].as_str().unwrap().contains(named), "{error}");
        }
        let good = json!({ "profile": "default" });
        postern.admin("POST", "/v1/sessions?ca_bundle=ca.crt", good.clone()).await.expect(400);
        postern.admin("POST", "/v1/sessions", json!(["default"])).await.expect(400);
        postern.admin("POST", "/v1/sessions", json!("x".repeat(300_000))).await.expect(413);
        assert!(ids(&postern.read("/v1/sessions").await).is_empty());

        postern.session(good).await;
        for query in
            ["", "?pol=x", "?pool=&profile=default", "?label=x", "?profile=x&profile=default"]
        {
            postern.admin("DELETE", &format!("/v1/sessions{query}"), NONE).await.expect(400);
        }
        assert_eq!(ids(&postern.read("/v1/sessions?state=active").await).len(), 1);

        let error = postern.reload("[profile.default]\nalow = []").await.expect(400).json();
        assert!(error["error"]["message"].as_str().unwrap().contains("alow"), "{error}");
        assert_eq!(postern.read("/v1/status").await["last_reload_ok"], false);
    });
}

#[test]
fn sessions_are_filtered_paged_and_ended_by_pool() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let budget = json!({ "budget_usd": 5, "period": "day" });
        postern.admin("PUT", "/v1/pools/acme", budget).await.expect(200);
        for (id, pool, team) in
            [("a", json!("acme"), "x=y"), ("b", NONE, "x=y"), ("c", json!("acme"), "z")]
        {
            let labels = json!({ "team": team, "all": "1" });
            let new = json!({ "profile": "default", "id": id, "pool": pool, "labels": labels });
            let session = postern.session(new).await;
            if id == "c" {
                postern.ask_model(&session, "test-model").await.expect(200);
            }
        }
        let spent = async || postern.read("/v1/pools/acme").await["remaining_usd"] == "4.99";
        eventually("the pool's spend", spent).await;
        assert_eq!(postern.metric("postern_pool_remaining_usd", &[("pool", "acme")]).await, 4.99);

        let first = postern.read("/v1/sessions?limit=2").await;
        assert_eq!((ids(&first), &first["next"]), (vec!["a", "b"], &json!("b")));
        let last = postern.read("/v1/sessions?limit=1&after=b").await;
        assert_eq!((ids(&last), &last["next"]), (vec!["c"], &NONE));
        assert_eq!(
            ids(&postern.read("/v1/sessions?label=team%3Dx%3Dy&label=all=1").await),
            ["a", "b"]
        );
        assert_eq!(ids(&postern.read("/v1/sessions?order=spend&limit=1").await), ["c"]);

        let ended =
            postern.admin("DELETE", "/v1/sessions?pool=acme", NONE).await.expect(200).json();
        assert_eq!(ended, json!({ "ended": 2 }));
        assert_eq!(ids(&postern.read("/v1/sessions?state=active").await), ["b"]);
    });
}

#[test]
fn the_command_prints_the_document_that_is_served() {
    in_world(async |world| {
        let printed = world.cli(&["openapi"]).await.ok();
        let document: Value = printed.parse().unwrap();
        assert_eq!(world.postern("").await.read("/openapi.json").await, document);
        for reference in printed.split("\"#/components/schemas/").skip(1) {
            let name = reference.split('"').next().unwrap();
            assert!(document["components"]["schemas"][name].is_object(), "no schema {name}");
        }
    });
}

#[test]
fn with_tls_the_commands_verify_the_listener() {
    in_world(async |world| {
        let identity = world.ca.issue(&["127.0.0.1"]);
        world.write("admin.crt", identity.cert);
        world.write("admin.key", identity.key);
        let tls = r#"listen.admin_tls = { cert = "file:../admin.crt", key = "file:../admin.key" }"#;
        let postern = world.postern(tls).await;
        let untrusting = postern.cli(&["session", "list"]).await;
        assert!(
            untrusting.code == 2 && untrusting.stderr.contains("certificate"),
            "{untrusting:?}"
        );
        let mut trusting = postern.command();
        trusting.env("SSL_CERT_FILE", "test-ca.crt").args(["session", "list", "--json"]);
        assert_eq!(trusting.ok().await, "[]\n");
    });
}
