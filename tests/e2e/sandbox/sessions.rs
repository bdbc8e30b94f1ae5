//! A run is a session, which the usual commands work on with no daemon.

use nix::sys::signal::Signal;

use super::run::{CALL, provider};
use super::user::User;
use crate::support::*;

async fn sessions(user: &User<'_>, state: &str) -> Vec<Value> {
    serde_json::from_str(&user.sh(&format!("postern session list --json --state {state}")).await)
        .unwrap()
}

#[test]
fn another_terminal_lists_follows_funds_and_ends_a_run() {
    in_world(async |world| {
        world.origin(&["api.anthropic.com"], provider).await;
        let user = User::new(world);
        let script = format!("until test -e stop; do {CALL}; echo; sleep 0.1; done");
        let mut run = world.spawn(&mut user.run("--service anthropic --budget 0.0001", &script));
        run.until_printed("budget_exhausted").await;
        let id = sessions(&user, "active").await[0]["id"].as_str().unwrap().to_owned();
        let listed = user.sh("postern session list").await;
        assert!(
            listed.contains(user.project.to_str().unwrap()) && listed.contains("0.0001"),
            "{listed}"
        );

        let mut other = world.spawn(&mut user.run("--service anthropic", &script));
        let mut tail = world.spawn(user.command(&user.postern).args(["tail", "--session", &id]));
        tail.until_printed("budget_exhausted").await;
        user.sh(&format!("postern session update {id} --budget 50")).await;
        run.until_printed("output_tokens").await;
        tail.until_printed("allow").await;
        assert!(tail.log().lines().all(|line| line.contains(&id)));

        user.sh(&format!("postern session end {id}")).await;
        run.until_printed("no_session").await;
        user.write("stop", "");
        assert_eq!((run.wait().await, other.wait().await), (0, 0));
        assert!(run.log().contains("ended from outside") && !other.log().contains("no_session"));
        assert_eq!(sessions(&user, "ended").await.len(), 2);

        let (name, events) = (
            user.sh("id -un 2>/dev/null || true").await,
            user.sh(&format!("postern events --session {id}")).await,
        );
        for act in ["created", "changed", "ended"] {
            assert!(events.contains(&format!("session.{act} by user {}", name.trim())), "{events}");
        }
        assert!(events.contains("budget.threshold by session"), "{events}");
    });
}

#[test]
fn a_run_sends_no_webhook_says_so_and_hides_its_secret() {
    in_world(async |world| {
        let (receiver, user) = (world.origin(&["hooks.test"], ok).await, User::new(world));
        let webhook = |variable| {
            format!("[[webhook]]\nurl = 'https://hooks.test/'\nsecret = 'env:{variable}'")
        };
        user.write("~/.config/postern/postern.toml", &webhook("MINE"));
        user.write("own.toml", &webhook("THEIRS"));
        let script = r#"curl -s https://hooks.test/ >/dev/null; sleep 2; echo "[$MINE$THEIRS]""#;
        let key = "0123456789abcdef".repeat(2);
        let output = user
            .run("--config own.toml", script)
            .envs([("MINE", &key), ("THEIRS", &key)])
            .run()
            .await;
        assert!(
            output.stdout == "[]\n" && output.stderr.contains("not to a run: webhook"),
            "{output:?}"
        );
        assert!(user.sh("postern events").await.contains("session.host_refused"));
        assert_eq!(receiver.connections(), 0);
    });
}

#[test]
fn the_owner_of_a_run_grants_it_anything_from_another_terminal() {
    in_world(async |world| {
        world.origin(&["forgot.test"], |_: &Seen| respond(200, &[], "reached")).await;
        world.origin(&["api.anthropic.com"], provider).await;
        let user = User::new(world);
        let script = format!(
            "until curl -s https://forgot.test/ | grep reached; do echo waiting; sleep 0.1; done
            until {CALL} | grep output_tokens; do sleep 0.1; done
            until curl -s https://forgot.test/ | grep not_allowed; do sleep 0.1; done"
        );
        let mut run = world.spawn(&mut user.run("--service anthropic.listModels", &script));
        run.until_printed("waiting").await;
        let id = sessions(&user, "active").await[0]["id"].as_str().unwrap().to_owned();
        let made = user.sh(&format!("postern session grant {id} --allow forgot.test --json")).await;
        let made: Value = made.parse().unwrap();
        assert_eq!(
            (&made["under"], &made["created_by"]["kind"]),
            (&json!("owner"), &json!("user"))
        );
        run.until_printed("reached").await;

        for (glob, why) in [("github", "--service github"), ("anthropic.mesages", "no operation")] {
            let said =
                user.sh(&format!("! postern session grant {id} --service {glob} 2>&1")).await;
            assert!(said.contains(why), "{said}");
        }
        user.sh(&format!("postern session grant {id} --service anthropic.messages --uses 1")).await;
        run.until_printed("output_tokens").await;
        user.sh(&format!("postern session revoke {id} {}", made["id"])).await;
        assert_eq!(run.wait().await, 0);
    });
}

#[test]
fn a_secret_of_the_users_config_stays_hidden_when_a_project_overrides_it() {
    in_world(async |world| {
        let user = User::new(world);
        let own = "admin_token = 'env:FIRST'\n[service.anthropic]\npreset = 'anthropic'\nsecret = 'env:SECOND'";
        user.write("~/.config/postern/postern.toml", own);
        user.write("own.toml", "[service.anthropic]\npreset = 'anthropic'\nsecret = 'env:THIRD'");
        let values = [("FIRST", "one"), ("SECOND", "two"), ("THIRD", "three"), ("OTHER", "shown")];
        let mut run = user.run("--config own.toml", "echo $FIRST$SECOND$THIRD$OTHER");
        let output = run.envs(values).run().await;
        assert_eq!(output.stdout, "shown\n", "{output:?}");
    });
}

#[test]
fn usage_is_by_project_and_command_and_a_pool_caps_all_runs() {
    in_world(async |world| {
        world.origin(&["api.anthropic.com"], provider).await;
        let user = User::new(world);
        let flags = "--service anthropic --pool daily";
        let missing = user.run(flags, "true").run().await;
        assert!(
            missing.code == 2 && missing.stderr.contains("postern pool set daily"),
            "{missing:?}"
        );

        user.sh("postern pool set daily --budget 0.1 --period day; mkdir ~/other").await;
        user.run(flags, CALL).current_dir(user.path("~/other")).ok().await;
        let script = format!("for call in 1 2 3 4 5 6 7 8; do {CALL}; done");
        let runs = (0..4).map(async |_| user.run(flags, &script).run().await.code);
        assert_eq!(futures_util::future::join_all(runs).await, [123; 4]);

        let report = user.sh("postern usage --since 7d --by project,command --json").await;
        let report: Value = serde_json::from_str(&report).unwrap();
        let cost = |name: &str| {
            let is_it = |row: &&Value| {
                row["label:project"] == json!(user.path(name)) && row["label:command"] == "sh"
            };
            report.as_array().unwrap().iter().find(is_it).unwrap()["cost_usd"]
                .as_str()
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        assert_eq!(cost("~/other"), 0.01503);
        assert!((0.06..=0.1 - 0.01503).contains(&cost("~/project")), "{report}");
    });
}

#[test]
fn a_killed_run_is_ended_and_a_suspended_one_is_not() {
    in_world(async |world| {
        let (release, released) = tokio::sync::watch::channel(false);
        let (arrive, mut arrived) = tokio::sync::mpsc::unbounded_channel();
        let slow = move |_| {
            let (mut released, arrive) = (released.clone(), arrive.clone());
            async move {
                arrive.send(()).unwrap();
                released.wait_for(|it| *it).await.unwrap();
                let usage = json!({ "usage": { "input_tokens": 10, "output_tokens": 100 } });
                respond(200, &[("content-type", "application/json")], usage.to_string())
            }
        };
        world.streaming_origin(&["api.anthropic.com"], slow).await;
        let user = User::new(world);
        let flags = "--service anthropic --budget 5";
        let mut killed = world.spawn(&mut user.run(flags, CALL));
        soon("a call", arrived.recv()).await;
        // As at Ctrl-Z.
        let script =
            format!("{CALL} & until test -e stop; do sleep 0.05; done; kill -STOP $$; wait");
        let mut suspended = world.spawn(&mut user.run(flags, &script));
        soon("a call", arrived.recv()).await;
        user.write("stop", "");
        let status = format!("/proc/{}/status", suspended.id());
        suspended
            .until("it stops", async |_| {
                std::fs::read_to_string(&status).unwrap().contains("stopped")
            })
            .await;
        killed.kill().await;

        // This run outlasts the time after which a silent node is taken for dead.
        let _watcher = world.spawn(&mut user.run("", "sleep 170"));
        tokio::time::sleep(std::time::Duration::from_secs(18)).await;
        let is_charged = |ended: &[Value]| ended.len() == 1 && ended[0]["held_usd"] == "0.00";
        eventually("the killed run's charge", async || is_charged(&sessions(&user, "ended").await))
            .await;
        let active = sessions(&user, "active").await;
        assert!(active.iter().any(|it| it["held_usd"] != "0.00"), "{active:?}");
        release.send(true).unwrap();
        suspended.signal(Signal::SIGCONT);
        assert_eq!(suspended.wait().await, 0);
        assert!(suspended.log().contains("Spent $0.00153 "), "{}", suspended.log());
    });
}

#[test]
fn a_run_is_captured_on_request_and_cannot_read_its_capture() {
    in_world(async |world| {
        world.origin(&["api.anthropic.com"], provider).await;
        let user = User::new(world);
        user.run("--service anthropic --capture", CALL).ok().await;
        let id = sessions(&user, "ended").await[0]["id"].as_str().unwrap().to_owned();
        let har: Value =
            serde_json::from_str(&user.sh(&format!("postern session export {id}")).await).unwrap();
        assert_eq!(
            har["log"]["entries"][0]["request"]["url"],
            "https://api.anthropic.com/v1/messages"
        );

        let file = user.sh("find ~ -name captures.db").await;
        assert!(file.contains("runs/captures.db"), "{file}");
        user.run("--capture", &format!("! test -e {file}")).ok().await;
    });
}
