//! `postern run` and `postern demo`: the network, the keys and the summary.

use super::user::{KEY, User};
use crate::support::*;

pub const CALL: &str = r#"curl -sS https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" \
    -d '{"model": "claude-sonnet-4-5", "max_tokens": 1000, "messages": []}'"#;

pub fn provider(seen: &Seen) -> http::Response<Body> {
    let usage = json!({ "input_tokens": 10, "output_tokens": seen.json()["max_tokens"] });
    let response =
        json!({ "model": "claude-sonnet-4-5", "usage": usage, "key": seen.header("x-api-key") });
    respond(200, &[("content-type", "application/json")], response.to_string())
}

#[track_caller]
fn assert_row(summary: &str, words: &[&str]) {
    assert!(summary.lines().any(|line| words.iter().all(|word| line.contains(word))), "{summary}");
}

#[test]
fn the_command_gets_a_placeholder_and_the_provider_the_key() {
    in_world(async |world| {
        let origin = world.origin(&["api.anthropic.com"], provider).await;
        let user = User::new(world);
        let script = format!("echo $ANTHROPIC_API_KEY; {CALL}");
        let output = user.run("--service anthropic --budget 5", &script).run().await;
        assert_eq!(origin.last().header("x-api-key"), Some(KEY), "{output:?}");
        assert!(output.stdout.starts_with("sk-ant-") && !output.stdout.contains(KEY));
        assert_row(&output.stderr, &["Spent $0.01503 of $5"]);
        assert_row(&output.stderr, &["reached", "api.anthropic.com", "1×"]);
    });
}

#[test]
fn the_budget_holds() {
    in_world(async |world| {
        world.origin(&["api.anthropic.com"], provider).await;
        let script = format!("for call in 1 2 3 4; do {CALL}; done");
        let output = User::new(world).run("--service anthropic --budget 0.02", &script).run().await;
        assert!(output.stdout.contains("budget_exhausted"), "{output:?}");
        assert_row(&output.stderr, &["Spent $0.01"]);
        assert_row(&output.stderr, &["refused", "api.anthropic.com", "--budget"]);
    });
}

#[test]
fn a_missing_key_is_reported_before_the_command_starts() {
    in_world(async |world| {
        let user = User::new(world);
        let output = user.run("--service openai", "echo started").run().await;
        assert_eq!((output.code, &*output.stdout), (2, ""));
        assert!(
            output.stderr.contains("OPENAI_API_KEY") && output.stderr.contains("--secret openai=")
        );

        for pasted in ["sk-pasted-by-mistake", "openai=sk-pasted-by-mistake"] {
            let output =
                user.run(&format!("--service openai --secret {pasted}"), "true").run().await;
            assert!(output.code == 2 && !output.stderr.contains("by-mistake"), "{output:?}");
        }
    });
}

#[test]
fn each_refusal_comes_with_the_flag_that_allows_it() {
    in_world(async |world| {
        let origin =
            world.origin(&["other.test", "api.anthropic.com", "registry.npmjs.org"], ok).await;
        let user = User::new(world);
        let files = r#"https://api.anthropic.com/v1/files -H "x-api-key: $ANTHROPIC_API_KEY""#;
        let by_address = format!("http://{}/", origin.address);
        let hostile = r#"-gd x "https://other.test/'\$(false)'/*/{a}?b""#;
        for target in
            ["https://other.test/", "https://registry.npmjs.org/a", &by_address, files, hostile]
        {
            let script = format!("curl -fs {target}");
            let refused = user.run("--service anthropic", &script).run().await;
            assert_eq!(refused.code, 22, "{refused:?}");
            assert_eq!(refused.stderr.matches("refused").count(), 1, "{refused:?}");
            let row = refused.stderr.lines().find(|line| line.contains("refused")).unwrap();
            let flag = &row[row.find("--").expect(row)..];
            let pasted = format!("postern run --service anthropic {flag} -- sh -c \"$0\"");
            assert_eq!(user.command("sh").args(["-c", &pasted, &script]).ok().await, "ok");
        }
        assert_eq!(origin.seen().len(), 5);
    });
}

#[test]
fn the_summary_and_the_log_advise_keys_that_a_run_reads() {
    in_world(async |world| {
        world.origin(&["other.test", "api.anthropic.com"], provider).await;
        let user = User::new(world);
        let config = "~/.config/postern/postern.toml";
        user.write(config, "[profile.default]\nmodels = ['other']");
        let script = format!("curl -sS https://other.test/ -d {{}}; {CALL}");
        let told = user.run("--service anthropic --audit log", &script).run().await.stderr;
        assert_row(&told, &["refused", "to `models` in [profile.default]"]);
        let log = user.read("log");
        assert!(log.contains("to `allow` in [run] (the flag --allow)"), "{log}");

        let advised = "run.allow = ['POST other.test']\nprofile.default.models = ['claude-*']";
        user.write(config, advised);
        let told = user.run("--service anthropic", &script).ok().await;
        assert_eq!(told.matches("output_tokens").count(), 2, "{told}");
    });
}

#[test]
fn a_service_is_advised_only_for_a_request_that_needs_its_key() {
    in_world(async |world| {
        let origin = world.origin(&["api.github.com"], ok).await;
        let user = User::new(world);
        let repo = "https://api.github.com/repos/a/b";
        let merge =
            r#"-d '{"query":"mutation{mergePullRequest{id}}"}' https://api.github.com/graphql"#;
        for (flags, target, advice) in [
            ("", repo, "--allow 'GET api.github.com/repos/a/b'"),
            ("--service github.fetch", repo, "--allow 'GET api.github.com/repos/a/b'"),
            ("", &format!("-d x {repo}/issues"), "--service github.createIssue"),
            ("", "-d x https://api.anthropic.com/v1/messages", "--service anthropic"),
            ("--service github", merge, "add \"github.mergePull\" with --service"),
        ] {
            let mut command = user.run(flags, &format!("curl -s {target}"));
            command.env("GH_TOKEN", "ghp_TheRealTokenThatNoSandboxMaySee0123");
            assert_row(&command.run().await.stderr, &["refused", advice]);
        }
        assert_eq!(origin.connections(), 0);
    });
}

#[test]
fn any_port_can_be_refused_or_tunnelled() {
    in_world(async |world| {
        let greet = |mut stream| async move {
            tokio::io::AsyncWriteExt::write_all(&mut stream, b"hello\n").await.unwrap();
        };
        world.tcp_origin(&["db.test"], 45432, greet).await;
        let user = User::new(world);
        let read = "bash -c 'head -1 </dev/tcp/db.test/45432'";
        assert_eq!(user.run("--tunnel db.test:45432", read).ok().await, "hello\n");
        let refused = user.run("", "curl -s https://db.test:45432/").run().await;
        assert_row(&refused.stderr, &["refused", "--allow 'GET db.test:45432'"]);

        let ssh = "bash -c 'exec <>/dev/tcp/git.test/22; echo SSH-2.0-client >&0; cat'";
        let refused = user.run("", ssh).run().await;
        assert!(refused.stdout.contains("HOST:22"), "{refused:?}");
        assert_row(&refused.stderr, &["refused", "--tunnel git.test:22"]);
        user.write("pinned.crt", &world.ca.pem());
        let pinned = "curl -s --cacert pinned.crt https://db.test/";
        assert_row(
            &user.run("--allow db.test", pinned).run().await.stderr,
            &["--tunnel db.test:443"],
        );
    });
}

#[test]
fn observing_lets_through_lists_and_records() {
    in_world(async |world| {
        world.origin(&["other.test"], ok).await;
        let user = User::new(world);
        let script = "curl -s https://other.test/; echo forged >> seen.jsonl";
        let output = user.run("--observe --audit seen.jsonl", script).run().await;
        assert_eq!(output.stdout, "ok");
        assert_row(&output.stderr, &["observed", "--allow 'GET,HEAD other.test'"]);
        let audit = user.read("seen.jsonl");
        assert!(audit.contains("other.test") && !audit.contains("forged"), "{audit}");
    });
}

#[test]
fn localhost_is_the_commands_own() {
    in_world(async |world| {
        let on_host = world.host.listen(([0, 0, 0, 0], 8443));
        let user = User::new(world);
        let identity = world.ca.issue(&["localhost"]);
        user.write("server.pem", &(identity.cert + &identity.key));
        let script = "curl -s http://localhost:8443/; echo $?
            openssl s_server -www -quiet -cert server.pem -accept 8443 &
            curl -fsS --retry 30 --retry-delay 1 --retry-connrefused -o /dev/null https://localhost:8443/";
        assert_eq!(user.run("--allow other.test:8443", script).ok().await, "7\n");
        assert!(on_host.into_std().unwrap().accept().is_err());
    });
}

#[test]
fn nothing_else_leaves() {
    in_world(async |world| {
        let address = world.addresses(&["other.test"]).v4;
        let server = world.internet.udp((address, 443));
        let user = User::new(world);
        let script = format!(
            "getent hosts secret.other.test
             bash -c 'echo inside >/dev/udp/{address}/443'
             grep -c : /proc/net/dev; grep CapEff /proc/self/status"
        );
        let output = user.run("", &script).ok().await;
        assert!(output.ends_with("\n1\nCapEff:\t0000000000000000\n"), "{output}");
        assert!(world.dns.queries().is_empty());
        user.command("bash")
            .args(["-c", &format!("echo outside >/dev/udp/{address}/443")])
            .ok()
            .await;
        let mut packet = [0; 7];
        server.recv(&mut packet).await.unwrap();
        assert_eq!(&packet, b"outside");
    });
}

#[test]
fn a_config_counts_only_when_it_is_asked_for() {
    in_world(async |world| {
        world.origin(&["a.test", "b.test"], ok).await;
        let user = User::new(world);
        let config = user.write("postern.toml", "[profile.default]\nallow = ['a.test']");
        let script = "curl -fs https://a.test/; curl -fs https://b.test/; true";
        assert_eq!(user.run("", script).ok().await, "");
        assert_eq!(user.run("--profile default", script).ok().await, "ok");
        assert_eq!(user.run("--config postern.toml --allow b.test", script).ok().await, "okok");

        assert_ne!(user.run("--config postern.toml", "echo >> postern.toml").run().await.code, 0);
        assert!(std::fs::read_to_string(config).unwrap().ends_with("']"));
    });
}

#[test]
fn without_user_namespaces_it_says_how_to_turn_them_on() {
    in_world(async |world| {
        let user = User::new(world);
        // The limit is set in a user namespace of the test's own, and binds only that.
        let script = "echo 0 > /proc/sys/user/max_user_namespaces && postern run -- echo started";
        let output =
            user.command("unshare").args(["--map-root-user", "sh", "-c", script]).run().await;
        assert_eq!((output.code, &*output.stdout), (2, ""));
        assert!(output.stderr.contains("sysctl user.max_user_namespaces="), "{output:?}");
    });
}

#[test]
fn the_demo_shows_all_five_things() {
    in_world(async |world| {
        let user = User::new(world);
        let output =
            user.command(&user.postern).arg("demo").env_remove("SSL_CERT_FILE").run().await;
        let (summary, tour) = (output.stderr.clone(), output.ok());
        assert_row(&tour, &["provider gets", "Bearer sk-REAL-"]);
        assert_row(&tour, &["sandbox sends", "Bearer postern-"]);
        assert_row(&tour, &["sandbox reads", "200 OK", "Hello"]);
        assert_row(&tour, &["sandbox reads", "403", "files.elsewhere.example"]);
        assert_row(&tour, &["provider answers", "you_sent", "sk-REAL-"]);
        assert_row(&tour, &["sandbox reads", "you_sent"]);
        assert_row(&tour, &["call", "402", "budget"]);
        assert!(!tour.lines().any(|line| line.contains("  sandbox ") && line.contains("REAL")));
        assert_row(&summary, &["Spent $0.04", "of $0.05"]);
        assert!(world.dns.queries().is_empty());
        assert_eq!(std::fs::read_dir(world.dir.join("tmp")).unwrap().count(), 0);
    });
}
