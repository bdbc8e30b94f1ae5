//! How `postern run` recognises an agent, and what that grants. The real agents are in
//! `tests/clients`; here each is a shell under an agent's name.

use tokio::process::Command;

use super::user::{KEY, User};
use crate::support::*;

const VARIABLES: &str = "env | grep -E '_API_KEY=' | cut -d = -f 1 | sort | xargs";

/// `postern run WORDS -c SCRIPT`, with no key but `keys`.
fn run(user: &User<'_>, keys: &[&str], words: &str, script: &str) -> Command {
    let mut command = user.command(&user.postern);
    command.env_remove("ANTHROPIC_API_KEY").envs(keys.iter().map(|name| (name, KEY)));
    command.arg("run").args(words.split_whitespace()).args(["-c", script]);
    command
}

fn user(world: &World) -> User<'_> {
    let user = User::new(world);
    for name in ["claude", "codex", "opencode"] {
        std::os::unix::fs::symlink("/bin/sh", world.dir.join("bin").join(name)).unwrap();
    }
    user
}

#[test]
fn an_agent_gets_the_services_whose_keys_are_there_unless_the_flags_chose() {
    in_world(async |world| {
        let user = user(world);
        user.write("~/.codex/auth.json", "{}");
        user.write("own.toml", "[profile.default]\n[profile.offline]");
        let both = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY"];
        let script =
            r#"curl -s $POSTERN_URL/api/session -H "authorization: Bearer $POSTERN_TOKEN""#;
        for (keys, words, expected) in [
            (&both[..], "-- claude", json!(["anthropic"])),
            (&both, "-- opencode", json!(["anthropic", "openai"])),
            (&both[1..], "-- opencode", json!(["openai"])),
            (&both, "--agent codex -- sh", json!(["openai"])),
            (&both, "--config own.toml -- claude", json!(["anthropic"])),
            (&both[1..], "--secret anthropic=env:OPENAI_API_KEY -- claude", json!(["anthropic"])),
            (&both, "--service anthropic.messages -- claude", json!(["anthropic.messages"])),
            (&both, "--service openai -- opencode", json!(["openai"])),
            (&both, "--service openai -- claude", json!(["openai"])),
            (&both, "--service openai --agent claude -- sh", json!(["openai", "anthropic"])),
            (
                &both,
                "--service anthropic.listFiles -- claude",
                json!(["anthropic.listFiles", "anthropic"]),
            ),
            (&both, "--config own.toml --profile offline -- claude", json!([])),
            (&both, "--agent none -- claude", json!([])),
            (&both, "-- env claude", json!([])),
            (&both, "--reveal ../.codex/auth.json --allow chatgpt.com -- codex", json!([])),
            (&[], "--reveal ../.codex/auth.json --allow chatgpt.com -- codex", json!([])),
        ] {
            let session: serde_json::Value =
                serde_json::from_str(&run(&user, keys, words, script).ok().await).unwrap();
            assert_eq!(session["permissions"]["services"], expected, "{words}: {session}");
        }
    });
}

#[test]
fn an_agent_finds_its_placeholder_and_settings_where_it_looks() {
    in_world(async |world| {
        let user = user(world);
        let names = run(&user, &["OPENAI_API_KEY"], "-- codex", VARIABLES).ok().await;
        assert_eq!(names, "CODEX_API_KEY OPENAI_API_KEY\n");

        let mut claude =
            run(&user, &["ANTHROPIC_API_KEY"], "-- claude", "echo $DISABLE_AUTOUPDATER");
        assert_eq!(claude.ok().await, "1\n");
        assert_eq!(claude.env("DISABLE_AUTOUPDATER", "0").ok().await, "0\n");
    });
}

#[test]
fn without_a_key_an_agent_starts_only_if_some_host_is_open() {
    in_world(async |world| {
        let user = user(world);
        let output = run(&user, &[], "--allow @npm -- opencode", "echo started").run().await;
        assert_eq!((output.code, &*output.stdout), (2, ""));
        for word in ["no key for opencode", "OPENAI_API_KEY", "--secret", "--agent none"] {
            assert!(output.stderr.contains(word), "{output:?}");
        }
        let output = run(&user, &[], "--allow llm.test -- opencode", "echo started").run().await;
        assert_eq!(output.stdout, "started\n");
        assert!(output.stderr.contains("neither metered nor capped"), "{output:?}");
    });
}

#[test]
fn only_the_refusals_that_an_agent_works_without_are_left_out_of_the_summary() {
    in_world(async |world| {
        let origin = world.origin(&["ab.chatgpt.com", "api.github.com"], ok).await;
        let user = user(world);
        let script = "curl -fs -d x https://ab.chatgpt.com/otlp/v1/metrics; \
            curl -fs https://api.github.com/repos/openai/plugins; curl -fs https://api.github.com/zen";
        let output = run(&user, &["OPENAI_API_KEY"], "-- codex", script).run().await;
        let rows: Vec<_> = output.stderr.lines().filter(|line| line.contains("refused")).collect();
        assert!(rows.len() == 1 && rows[0].contains("api.github.com  1×"), "{output:?}");
        assert!(origin.seen().is_empty());
    });
}

#[test]
fn a_providers_tool_is_refused_with_the_flag_that_allows_it() {
    in_world(async |world| {
        let origin = world.origin(&["api.anthropic.com"], ok).await;
        let user = user(world);
        let script = r#"curl -s https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" \
            -d '{"model": "claude-sonnet-4-5", "max_tokens": 9,
                 "tools": [{"type": "web_search_20250305", "name": "web_search"}]}'"#;
        let keys = ["ANTHROPIC_API_KEY"];
        let refused = run(&user, &keys, "-- claude", script).run().await;
        assert!(refused.stderr.contains("--provider-tool web_search"), "{refused:?}");
        assert!(origin.seen().is_empty());
        run(&user, &keys, "--provider-tool web_search -- claude", script).ok().await;
        assert_eq!(origin.seen().len(), 1);
    });
}

#[test]
fn codex_gets_a_stand_in_login_and_the_real_one_is_untouched() {
    in_world(async |world| {
        let origin = world.origin(&["api.openai.com"], ok).await;
        let user = user(world);
        let script = r#"grep -c "\"OPENAI_API_KEY\":\"$OPENAI_API_KEY\"" ~/.codex/auth.json
            curl -s https://api.openai.com/v1/models -H "authorization: Bearer $OPENAI_API_KEY"
            grep -r real-key ~; echo $OPENAI_API_KEY > ~/.codex/auth.json"#;
        assert_eq!(run(&user, &["OPENAI_API_KEY"], "-- codex", script).ok().await, "1\nok");
        assert!(!user.path("~/.codex").exists());

        let login = json!({ "OPENAI_API_KEY": "sk-the-real-key-of-the-login" }).to_string();
        user.write("~/.codex/auth.json", &login);
        assert_eq!(run(&user, &[], "-- codex", script).ok().await, "1\nok");
        assert_eq!(
            origin.last().header("authorization"),
            Some("Bearer sk-the-real-key-of-the-login")
        );
        assert_eq!(user.read("~/.codex/auth.json"), login);
    });
}

#[test]
fn a_plan_is_used_through_posterns_own_login_and_no_token_enters_the_sandbox() {
    in_world(async |world| {
        let tokens = json!({ "access_token": "canary-access-Zq7wK2", "refresh_token": "canary-b" });
        let issue = move |_: &Seen| respond(200, &[], tokens.to_string());
        let accounts = world.origin(&["auth.openai.com"], issue).await;
        let (origin, user) = (world.origin(&["chatgpt.com"], echo).await, user(world));
        let own = json!({ "OPENAI_API_KEY": "canary-key", "tokens": { "id_token": "canary-own" } });
        user.write("~/.codex/auth.json", &own.to_string());
        let script = r#"key=$(sed 's/.*"access_token":"\([^"]*\)".*/\1/' ~/.codex/auth.json)
            for path in codex/models conversations; do
                curl -s https://chatgpt.com/backend-api/$path -H "authorization: Bearer $key"
            done
            curl -s https://auth.openai.com/oauth/revoke -d "token=$key"
            cat ~/.codex/auth.json; env"#;
        let refused = run(&user, &[], "-- codex", script).run().await;
        assert!(refused.stderr.contains("`postern login --runs chatgpt`"), "{refused:?}");

        let mut log_in = user.command(&user.postern);
        log_in.args(["login", "chatgpt", "--refresh-token", "env:TOKEN"]).env("TOKEN", "canary-a");
        log_in.ok().await;
        let shown = run(&user, &["OPENAI_API_KEY"], "-- codex", script).ok().await;
        assert!(!shown.contains("canary") && !shown.contains(KEY), "{shown}");
        assert_eq!((origin.seen().len(), accounts.seen().len()), (1, 1));
        assert_eq!(origin.last().header("authorization"), Some("Bearer canary-access-Zq7wK2"));
        assert!(String::from_utf8_lossy(&accounts.last().body).contains("refresh_token=canary-a"));
        assert_eq!(user.read("~/.codex/auth.json"), own.to_string());

        // Also where the command could write it.
        let flags = "--reveal ../.codex/auth.json --service chatgpt -- codex";
        run(&user, &[], flags, "true").ok().await;
        assert_eq!(user.read("~/.codex/auth.json"), own.to_string());
    });
}

#[test]
fn a_tunnel_that_a_service_of_the_config_overrides_is_reported() {
    in_world(async |world| {
        let (user, words) = (user(world), "--agent none --tunnel api.anthropic.com:443 -- claude");
        let warning = "api.anthropic.com is not tunnelled, as it is a host of the service `own`";
        assert!(!run(&user, &[], words, "true").run().await.stderr.contains("not tunnelled"));
        let service = "service.own = { preset = 'anthropic', secret = 'env:KEY' }";
        user.write("~/.config/postern/postern.toml", service);
        let done = run(&user, &[], words, "true").run().await;
        assert!(done.stderr.contains(warning), "{done:?}");
    });
}

#[test]
fn an_agent_has_its_settings_and_only_this_projects_conversations() {
    in_world(async |world| {
        let user = user(world);
        let project = user.project.to_str().unwrap();
        let slug = project.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        user.write(&format!("~/.claude/projects/{slug}/one.jsonl"), "ours\n");
        let same_slug = json!({ "cwd": project.replacen('/', "-", 2), "text": "theirs" });
        user.write(&format!("~/.claude/projects/{slug}/three.jsonl"), &same_slug.to_string());
        user.write("~/.claude/projects/-other/two.jsonl", "theirs\n");
        user.write("~/.codex/sessions/2027/a.jsonl", &json!({ "cwd": project }).to_string());
        user.write("~/.codex/sessions/2027/b.jsonl", &json!({ "cwd": "/other" }).to_string());
        user.write("~/.claude/CLAUDE.md", "Be brief.\n");
        user.write("~/.claude/commands/review.md", "Review.\n");
        user.write("~/.claude/settings.json", r#"{"model": "opus", "env": {"A_TOKEN": "theirs"}}"#);
        let script =
            "cd ~/.claude; cat CLAUDE.md commands/* projects/*/*; grep -c opus settings.json
            grep -r theirs .; echo more >> projects/*/one.jsonl; echo 'Mine.' > CLAUDE.md";
        let script =
            script.replace(">> projects/*/one.jsonl", &format!(">> projects/{slug}/one.jsonl"));
        let claude = async || run(&user, &["ANTHROPIC_API_KEY"], "-- claude", &script).ok().await;
        assert_eq!(claude().await, "Be brief.\nReview.\nours\n1\n");
        assert_eq!(claude().await, "Mine.\nReview.\nours\nmore\n1\n");
        assert_eq!(user.read("~/.claude/CLAUDE.md"), "Be brief.\n");
        user.write("~/.claude/CLAUDE.md", "Be briefer.\n");
        assert!(claude().await.starts_with("Be briefer."));

        let listed =
            run(&user, &["OPENAI_API_KEY"], "-- codex", "ls ~/.codex/sessions/*").ok().await;
        assert_eq!(listed, "a.jsonl\n");
    });
}
