//! Secrets that are given with a session.

use super::*;

const SERVICE: &str = "secret = 'session:user'\n";
const ALICE: &str = "canary-alice-Zq7wK2mVd9XbR4tL";
const BOB: &str = "canary-bob-c8NfJ3hYp6GsA1uE";

fn given(id: &str, value: &str) -> Value {
    json!({ "profile": "default", "id": id, "secrets": { "user": value } })
}

pub async fn send(node: &Postern, session: &Session) -> Reply {
    let key = [("authorization", &*session.bearer("api"))];
    let call = request("GET https://api.test/", &key, "");
    node.client(Way::Connect).session(session).send(call).await
}

#[test]
fn a_session_uses_its_own_secret_until_it_is_replaced_or_removed() {
    in_world(async |world| {
        let mut rig = Rig::start(world, SERVICE, &[]).await;
        let refused = rig.send_as(&rig.session, "").await.expect(403);
        assert!(!refused.expect_refusal("no_credential").text().contains("try again"));

        rig.session = rig.postern.session(given("a", &format!(" {ALICE}\n"))).await;
        let other = rig.postern.session(given("b", BOB)).await;
        assert_eq!(rig.key().await.unwrap(), ALICE);
        assert_eq!(rig.key_of(&other).await.unwrap(), BOB);
        rig.postern.restart().await;
        assert_eq!(rig.key().await.unwrap(), ALICE);

        let patch = async |value: Value| {
            let body = json!({ "secrets": { "user": value } });
            rig.postern.admin("PATCH", "/v1/sessions/a", body).await.expect(200).json()
        };
        assert_eq!(patch(json!("canary-second-5oTiB0xDw")).await["secrets"], json!(["user"]));
        assert_eq!(rig.key().await.unwrap(), "canary-second-5oTiB0xDw");
        rig.assert_scrubbed(ALICE).await;
        assert_eq!(patch(Value::Null).await["secrets"], json!([]));
        rig.send_as(&rig.session, "").await.expect_refusal("no_credential");

        let events = rig.postern.read("/v1/events?session=a&type=session.secrets_changed").await;
        let changes: Vec<_> = events["events"].as_array().unwrap().iter().collect();
        assert_eq!(changes.len(), 3);
        assert_eq!(changes[2]["data"], json!({ "set": [], "removed": ["user"] }));
        for path in ["events", "sessions", "sessions/b/env", "secrets", "audit"] {
            let shown = rig.postern.admin("GET", &format!("/v1/{path}"), Value::Null).await;
            assert!(!shown.expect(200).text().contains("canary"), "{path}");
        }
        rig.assert_hidden(&["canary"]).await;
    });
}

#[test]
fn a_secret_that_no_request_could_use_is_refused_without_being_quoted() {
    in_world(async |world| {
        let rig = Rig::start(world, SERVICE, &[]).await;
        for (secrets, cause) in [
            (json!({ "usr": ALICE }), "no service in the config reads session:usr"),
            (json!({ "user": " " }), "it is empty"),
            (json!({ "user": format!("{ALICE}\nx") }), "one line"),
            (json!({ "user": ALICE.repeat(1000) }), "16384 bytes"),
            (json!({ "user": [ALICE] }), "as text"),
            (json!(ALICE), "an object"),
        ] {
            let body = json!({ "profile": "default", "secrets": secrets });
            let text = rig.postern.admin("POST", "/v1/sessions", body).await.expect(400).text();
            assert!(text.contains(cause) && !text.contains("canary"), "{text}");
        }
        for (value, status) in [(ALICE, 201), (ALICE, 200), (BOB, 409)] {
            rig.postern.admin("POST", "/v1/sessions", given("a", value)).await.expect(status);
        }
    });
}

#[test]
fn curl_works_with_a_secret_that_the_command_line_never_held() {
    in_world(async |world| {
        let rig = Rig::start(world, &format!("{SERVICE}env = ['API_KEY']"), &[]).await;
        let script = r#"
            ca=$(dirname "$POSTERN_CONFIG")/state/ca.crt
            env=$(echo "$SECOND" | "$0" session create --id a --secret user=- --ca-bundle "$ca")
            "$0" session update a --secret user=env:FIRST
            (eval "$env"; echo "$env"; curl -fsS https://api.test/ -H "Authorization: Bearer $API_KEY")
            "$0" session update a --secret "user=$FIRST" 2>&1 || "$0" session update a --remove-secret user
        "#;
        let mut shell = world.command("sh");
        shell.args(["-ec", script, POSTERN]).env("POSTERN_CONFIG", rig.postern.config_path());
        let shown = shell.envs([("FIRST", ALICE), ("SECOND", BOB)]).ok().await;
        assert_eq!(rig.origin.last().header("authorization").unwrap(), format!("Bearer {ALICE}"));
        assert!(shown.contains("say where the value is") && !shown.contains("canary"), "{shown}");
        assert_eq!(rig.postern.read("/v1/sessions/a").await["secrets"], json!([]));
    });
}

#[test]
fn a_fleet_changes_its_secret_key_and_keeps_no_secret_of_a_session_that_is_over() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        let origin = world.origin(&["api.test"], echo).await;
        world.write("new.key", "fedcba9876543210".repeat(4));
        let fleet = |keys: &str| format!("{}{}{keys}", config(SERVICE), Database::FLEET);
        let mut nodes: [_; 2] = world.fleet(&fleet("")).await;
        let session = nodes[0].session(given("a", ALICE)).await;
        let (old, new) = ("'file:../token.key'", "'file:../new.key'");
        for keys in [format!("[{old}, {new}]"), format!("[{new}, {old}]"), new.to_owned()] {
            for turn in 0..nodes.len() {
                nodes[turn].write_config(&fleet(&format!("secret_key = {keys}")));
                nodes[turn].restart().await;
                for node in &nodes {
                    assert!(!send(node, &session).await.expect(200).text().contains(ALICE));
                    assert!(origin.last().header("authorization").unwrap().ends_with(ALICE));
                }
            }
        }
        nodes[1].write_config(&fleet(""));
        nodes[1].restart().await;
        send(&nodes[1], &session).await.expect_refusal("secret_unavailable");
        assert!(nodes[1].log().contains("no `secret_key` decrypts: 1"));

        let mut brief = given("b", BOB);
        brief["max_lifetime"] = json!("1s");
        nodes[0].session(brief).await;
        let dump = Database::dump(world).await;
        assert!(dump.contains(r#""secrets":{"user""#) && !dump.contains("canary"));
        nodes[0].admin("DELETE", "/v1/sessions/a", Value::Null).await.expect(200);
        let is_erased = async || !Database::dump(world).await.contains(r#""secrets":{"#);
        eventually("the secrets' erasure", is_erased).await;
    });
}

#[test]
fn a_new_session_gets_no_value_that_was_rotated_before_it_was_made() {
    in_world(async |world| {
        world.write("key", "value-0");
        let rig = Rig::start(world, "secret = 'file:../key'\n[vault]\nrefresh = '1h'", &[]).await;
        assert_eq!(rig.key().await.unwrap(), "value-0");
        for value in ["value-1", "value-2"] {
            world.write("key", value);
            let session = rig.postern.session(json!({ "profile": "default" })).await;
            assert_eq!(rig.key_of(&session).await.unwrap(), value);
        }
    });
}

#[test]
fn only_an_upgrade_that_succeeds_moves_secrets_to_a_new_key() {
    in_world(async |world| {
        let mut rig = Rig::start(world, SERVICE, &[]).await;
        rig.session = rig.postern.session(given("a", ALICE)).await;
        world.write("new.key", "fedcba9876543210".repeat(4));
        let rekeyed = format!("fleet.secret_key = 'file:../new.key'\n{}", config(SERVICE));
        rig.postern.write_config(&format!("admin_token = 'env:UNSET'\n{rekeyed}"));
        assert_eq!(rig.postern.cli(&["upgrade"]).await.code, 2);
        // This makes the old process read all changes.
        rig.postern.session(given("b", BOB)).await;
        assert_eq!(rig.key().await.unwrap(), ALICE);

        rig.postern.write_config(&rekeyed);
        rig.postern.upgrade().await;
        rig.until_logged("now under the first `secret_key`: 2").await;
        assert_eq!(rig.key().await.unwrap(), ALICE);
    });
}
