//! `postern run --ask`, decided from another terminal.

use super::process::Terminal;
use super::run::{CALL, provider};
use super::user::User;
use crate::support::*;

/// Waits for the first approval that is pending.
async fn asked(user: &User<'_>) -> Value {
    eventually("an approval", async || {
        let listed = user.command(&user.postern).args(["approvals", "--json"]).run().await;
        serde_json::from_str::<Vec<Value>>(&listed.stdout).ok()?.into_iter().next()
    })
    .await
}

async fn decide(user: &User<'_>, command: &str) -> Value {
    let approval = asked(user).await;
    user.sh(&format!("postern {command} {}", approval["id"].as_str().unwrap())).await;
    approval
}

#[test]
fn another_terminal_approves_a_host_a_tunnel_and_more_budget() {
    in_world(async |world| {
        world.origin(&["docs.test"], ok).await;
        world.origin(&["api.anthropic.com"], provider).await;
        let greet = async |mut stream: tokio::net::TcpStream| {
            tokio::io::AsyncWriteExt::write_all(&mut stream, b"welcome\n").await.unwrap();
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok();
        };
        world.tcp_origin(&["shell.test"], 22, greet).await;
        let user = User::new(world);
        let script = format!(
            "curl -fsS https://docs.test/a https://docs.test/b; curl -sS https://bad.test/
             bash -c 'exec 3<>/dev/tcp/shell.test/22; echo SSH-2.0 >&3; head -1 <&3'; {CALL}"
        );
        let flags = "--ask --service anthropic --budget 0.000001";
        let mut run = world.spawn(&mut user.run(flags, &script));
        let id = asked(&user).await["id"].take();
        run.until_printed(&format!("`postern approve {}`", id.as_str().unwrap())).await;
        assert!(user.sh("postern approvals").await.contains(user.project.to_str().unwrap()));

        for (command, kind) in [
            ("approve --session", "host"),
            ("deny", "host"),
            ("approve", "tunnel"),
            ("approve --budget 5", "budget"),
        ] {
            assert_eq!(decide(&user, command).await["kind"], kind);
        }
        assert_eq!(run.wait().await, 0);
        for text in ["okok", "a person has denied it", "welcome", "output_tokens", "of $5.00"] {
            assert!(run.log().contains(text), "{text}: {}", run.log());
        }
    });
}

#[test]
fn a_terminal_gets_a_bell_and_a_title_and_no_text() {
    in_world(async |world| {
        world.origin(&["docs.test"], ok).await;
        let user = User::new(world);
        user.write("~/.config/postern/postern.toml", "[run]\nask = true\n");
        let mut terminal = Terminal::open(&user).await;
        let script =
            "printf \"[%s]\" start; curl -fsS https://docs.test/; sleep 1; printf \"[%s]\" end";
        let keys = format!("stty tostop; postern run -q -- sh -c '{script}'\n");
        let (screen, _) = tokio::join!(terminal.type_until(&keys, "[end]"), async {
            decide(&user, "approve").await
        });
        let during = screen.split_once("[start]").unwrap().1.split_once("[end]").unwrap().0;
        let expected = "\x1b[22;2t\x1b]2;1 waiting: run `postern approvals`\x07\
            \x1b]9;Postern asks: GET https://docs.test/. Run `postern approvals`.\x07\x07\x1b[23;2t";
        assert_eq!(during.replace("ok", ""), expected);
    });
}

#[test]
fn the_command_cannot_approve_and_its_agent_s_telemetry_asks_nobody() {
    in_world(async |world| {
        let origin = world.origin(&["docs.test"], ok).await;
        let user = User::new(world);
        user.write("~/.config/postern/postern.toml", "[profile.default]\nask_timeout = '0s'\n");
        let script = r#"
            curl -sS -d '' https://http-intake.logs.us5.datadoghq.com/api/v2/logs
            id=$(curl -sSo /dev/null -w '%header{x-postern-approval}' https://docs.test/)
            test -n "$id" || exit 9
            postern approve "$id" && exit 8
            postern approve "$id" --runs && exit 7
            curl -sS -d '{"decision": "once"}' "http://postern.internal/v1/approvals/$id"
            curl -sS https://docs.test/"#;
        let output = user.run("--ask --agent claude", script).run().await;
        assert!(
            output.code == 0 && output.stderr.contains("there is no approval a-"),
            "{output:?}"
        );
        assert!(output.stderr.contains("--allow 'GET docs.test'"), "{output:?}");
        assert_eq!(origin.connections(), 0);
        let all: Value =
            serde_json::from_str(&user.sh("postern approvals --all --json").await).unwrap();
        let all =
            all.as_array().unwrap().iter().map(|it| json!([it["request"]["host"], it["state"]]));
        assert_eq!(Vec::from_iter(all), [json!(["docs.test", "expired"])]);
    });
}
