//! Secrets that a program prints, under `postern serve`.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::*;

/// A script that counts its runs in the file `runs`.
fn script(world: &World, body: &str) -> PathBuf {
    let text = format!("#!/bin/sh\ncd {}\necho >> runs\n{body}", world.dir.display());
    let path = world.write("get-key", text);
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    path
}

fn runs(world: &World) -> usize {
    std::fs::read(world.dir.join("runs")).unwrap().len()
}

#[test]
fn a_command_runs_once_for_all_sessions_and_again_after_a_reload() {
    in_world(async |world| {
        let path =
            script(world, "echo canary-in-errors >&2; sleep 600 & cat key; echo; echo notes");
        world.write("key", "canary-first-Zq7wK2mVd9Xb");
        let service = format!(
            "secret = 'command:{} canary-argument'\n[vault]\nrefresh = '50ms'",
            path.display()
        );
        let rig = Rig::start(world, &service, &[]).await;
        for key in futures_util::future::join_all((0..20).map(|_| rig.key())).await {
            assert_eq!(key.unwrap(), "canary-first-Zq7wK2mVd9Xb");
        }
        world.write("key", "canary-second-c8NfJ3hYp6Gs");
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        let other = rig.postern.session(json!({ "profile": "default" })).await;
        assert_eq!(rig.key_of(&other).await.unwrap(), "canary-first-Zq7wK2mVd9Xb");
        for path in ["events", "sessions", "secrets", "audit"] {
            let shown = rig.postern.admin("GET", &format!("/v1/{path}"), Value::Null).await;
            assert!(!shown.expect(200).text().contains("canary"), "{path}");
        }
        assert_eq!(runs(world), 1);

        rig.postern.admin("POST", "/v1/reload", Value::Null).await.expect(200);
        rig.until_key(Some("canary-second-c8NfJ3hYp6Gs")).await;
        rig.assert_scrubbed("canary-first-Zq7wK2mVd9Xb").await;
        rig.assert_hidden(&["canary"]).await;
    });
}

#[test]
fn a_reload_runs_a_command_at_once_however_long_its_output_lasts() {
    in_world(async |world| {
        let path = script(world, "echo key-$(wc -l < runs)");
        let service = format!("secret = 'command:--expires-in 24h {}'", path.display());
        let rig = Rig::start(world, &service, &[]).await;
        assert_eq!(rig.key().await.unwrap(), "key-1");
        rig.postern.admin("POST", "/v1/reload", Value::Null).await.expect(200);
        rig.until_key(Some("key-2")).await;
    });
}

#[test]
fn a_commands_token_is_renewed_and_never_outlasts_its_expiry() {
    in_world(async |world| {
        let print = r#"[ -e broken ] && exit 3; echo "{\"token\": \"canary-$(wc -l < runs)\", \"expires_in\": 4}""#;
        let service = format!("secret = 'command:{}'", script(world, print).display());
        let rig = Rig::start(world, &service, &[]).await;
        assert_eq!(rig.key().await.unwrap(), "canary-1");
        rig.until_key(Some("canary-2")).await;
        world.write("broken", "");
        rig.until_key(None).await;
        rig.until_logged("it failed (exit status: 3)").await;
        assert!(runs(world) <= 5, "each request ran it");
        rig.assert_hidden(&["canary"]).await;
    });
}

#[test]
fn the_cli_runs_a_named_configs_command_despite_a_mistake_in_the_file() {
    in_world(async |world| {
        let path = script(world, "echo an-admin-token-Zq7wK2mVd9XbR4tLc8Nf");
        let text = format!("admin_token = 'command:{}'\n[broken", path.display());
        let config = world.write("named.toml", text);
        let mut list = world.command(POSTERN);
        list.args(["session", "list", "--config"]).arg(config);
        let failed = list.env("POSTERN_ADMIN_URL", "http://127.0.0.1:1").run().await;
        assert!(failed.stderr.contains("cannot reach") && runs(world) == 1, "{failed:?}");
    });
}

#[test]
fn googles_access_token_is_printed_anew_before_it_expires() {
    in_world(async |world| {
        let path = script(world, "echo ya29.canary-$(wc -l < runs)");
        let command = format!("command:--expires-in 4s {}", path.display());
        let service = format!("google = true\nproject = 'acme'\nsecret = '{command}'");
        let rig = Rig::start(world, &service, &[]).await;
        assert_eq!(rig.key().await.unwrap(), "ya29.canary-1");
        rig.until_key(Some("ya29.canary-2")).await;
    });
}

#[test]
fn an_identity_token_is_printed_anew_for_each_exchange() {
    in_world(async |world| {
        let exchange = |seen: &Seen| {
            let asked: Value = serde_json::from_slice(&seen.body).unwrap();
            let token = format!("for-{}", asked["subject_token"].as_str().unwrap());
            respond(200, &[], json!({"access_token": token, "expires_in": 4}).to_string())
        };
        let _server = world.origin(&["auth.openai.com"], exchange).await;
        let service = format!(
            "provider = 'openai'\nsecret = 'command:{}'\n\
             workload_identity = {{ identity_provider_id = 'a', service_account_id = 'b' }}",
            script(world, "echo identity-$(wc -l < runs)").display()
        );
        let rig = Rig::start(world, &service, &[]).await;
        assert_eq!(rig.key().await.unwrap(), "for-identity-1");
        rig.until_key(Some("for-identity-2")).await;
    });
}

#[test]
fn a_command_that_hangs_or_floods_is_killed_with_its_children() {
    in_world(async |world| {
        let path = script(world, "sleep 600 & echo $! > child; echo canary; \"$@\"");
        let command =
            |rest: &str| format!("secret = 'command:--timeout 1s {} {rest}'", path.display());
        let rig = Rig::start(world, &command("wait"), &[]).await;
        for (rest, cause) in [("wait", "within its --timeout of 1s"), ("yes", "over 64 KiB")] {
            rig.postern.reload(&config(&command(rest))).await.expect(200);
            assert_eq!(rig.key().await, None);
            rig.until_logged(cause).await;
            let child = std::fs::read_to_string(world.dir.join("child")).unwrap();
            let program = format!("/proc/{}/cmdline", child.trim());
            let is_gone = async || std::fs::read(&program).unwrap_or_default().is_empty();
            eventually("the child's end", is_gone).await;
        }
        rig.assert_hidden(&["canary"]).await;
    });
}
