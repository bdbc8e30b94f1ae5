//! The configs of `postern run`, and what it offers a CI job.

use std::fs;
use std::io::Write;

use super::run::{CALL, provider};
use super::user::User;
use crate::support::*;

const OWN: &str = "~/.config/postern/postern.toml";
const FETCH: &str =
    "for host in a b c; do curl -fs https://$host.test/ >/dev/null && printf $host; done; true";

#[test]
fn the_users_config_counts_and_a_projects_only_as_it_was_trusted() {
    in_world(async |world| {
        world.origin(&["a.test", "b.test", "c.test"], ok).await;
        let user = User::new(world);
        user.write(OWN, "deny = ['c.test']\n[profile.default]\nallow = ['a.test']");
        user.write("postern.toml", "include = ['rules/*.toml']\n[run]\nprofile = 'default'");
        user.write("rules/one.toml", "[profile.default]\nallow = ['b.test', 'c.test']");
        let untrusted = user.run("", FETCH).run().await;
        assert!(
            untrusted.stdout == "a" && untrusted.stderr.contains("postern trust"),
            "{untrusted:?}"
        );

        user.sh("postern trust").await;
        let tamper =
            "; echo >> rules/one.toml; echo > rules/new.toml; postern trust --revoke; true";
        assert_eq!(user.run("", &format!("{FETCH}{tamper}")).ok().await, "ab");
        assert_eq!(user.run("", FETCH).ok().await, "ab");
        for name in ["rules/one.toml", "rules/two.toml", "postern.toml"] {
            user.sh(&format!("echo '# changed' >> {name}")).await;
            let changed = user.run("", FETCH).run().await;
            assert!(changed.code == 2 && changed.stderr.contains("has changed"), "{changed:?}");
            user.sh("postern trust").await;
        }
        user.sh("cp -r . ~/copy; postern trust --revoke").await;
        for folder in ["~/copy", "."] {
            assert_eq!(user.run("", FETCH).current_dir(user.path(folder)).ok().await, "a");
        }
    });
}

#[test]
fn every_flag_has_a_key() {
    in_world(async |world| {
        let user = User::new(world);
        let (help, schema) =
            (user.sh("postern run --help").await, user.sh("postern check --schema").await);
        let schema: Value = serde_json::from_str(&schema).unwrap();
        let keys = schema["properties"]["run"]["properties"].as_object().unwrap();
        let flags = help.lines().filter(|line| line.len() - line.trim_start().len() <= 6);
        let flags: Vec<_> =
            flags.filter_map(|line| line.split_once(" --")?.1.split(' ').next()).collect();
        assert!(flags.contains(&"timeout"), "{help}");
        for flag in flags.into_iter().filter(|flag| !["config", "help", "budget"].contains(flag)) {
            let name = flag.replace('-', "_");
            assert!(keys.keys().any(|key| *key == name || *key == format!("{name}s")), "{flag}");
        }

        world.origin(&["a.test"], ok).await;
        user.write("~/data/file", "read ");
        user.write(
            OWN,
            "[run]\nallow = ['a.test']\nread = ['~/data']\nenv = ['A_TOKEN']\nquiet = true
            budget_usd = 2\nsummary = '~/summary.json'",
        );
        let output = user
            .run("--budget 3", "cat ~/data/file; curl -s https://a.test/; echo $A_TOKEN")
            .env("A_TOKEN", " passed")
            .run()
            .await;
        assert_eq!((&*output.stdout, &*output.stderr), ("read okpassed\n", ""));
        let summary: Value = serde_json::from_str(&user.read("~/summary.json")).unwrap();
        assert_eq!(summary["budget_usd"], "3.00", "{summary}");
    });
}

#[test]
fn no_setting_is_accepted_and_then_ignored() {
    in_world(async |world| {
        world.origin(&["a.test"], ok).await;
        let user = User::new(world);
        let config = "audit = 'audit.jsonl'\nworkers = 2\n[profile.default]\nallow = ['a.test']\nidle_timeout = '1s'
            [profile.brief]\nmax_lifetime = '1s'";
        user.write("own.toml", config);
        let output =
            user.run("--config own.toml", "sleep 2.5; curl -s https://a.test/").run().await;
        assert_eq!(output.stdout, "ok");
        assert!(output.stderr.contains("not to a run: workers, idle_timeout"), "{output:?}");
        assert!(user.read("audit.jsonl").contains("a.test"));
        assert_eq!(
            user.run("--config own.toml --profile brief", "sleep 100").run().await.code,
            124
        );
    });
}

#[test]
fn a_timeout_and_a_spent_budget_have_their_own_status_and_the_summary_says_so() {
    in_world(async |world| {
        world.origin(&["api.anthropic.com"], provider).await;
        let user = User::new(world);
        let summary = || serde_json::from_str::<Value>(&user.read("out/summary.json")).unwrap();
        let flags = "--summary out/summary.json --service anthropic --budget 0.02 --timeout";
        for script in
            ["trap 'exit 0' TERM; sleep 100 & wait", "trap '' TERM; kill -STOP $$; sleep 100"]
        {
            assert_eq!(user.run(&format!("{flags} 1s"), script).run().await.code, 124);
            assert_eq!(summary()["outcome"], "timeout");
        }
        let flags = format!("{flags} 10m");
        let calls = format!("for call in 1 2 3 4; do {CALL}; done; true");
        assert_eq!(user.run(&flags, &calls).run().await.code, 123);
        assert_eq!(
            (&summary()["outcome"], &summary()["command_status"]),
            (&json!("budget_exhausted"), &json!(0))
        );

        assert_eq!(
            user.run(&flags, &format!("{CALL}; curl -s https://a.test/; exit 7")).run().await.code,
            7
        );
        let summary = summary();
        assert_eq!(
            (&summary["exit_status"], &summary["cost_usd"]),
            (&json!(7), &json!("0.01503")),
            "{summary}"
        );
        assert_eq!(summary["hosts"][1]["advice"], "--allow 'GET a.test'", "{summary}");
    });
}

#[test]
fn a_later_config_turns_a_switch_off_and_is_read_whole() {
    in_world(async |world| {
        world.origin(&["a.test"], ok).await;
        let user = User::new(world);
        user.write("~/.config/postern/postern.toml", "[run]\nobserve = true\nquiet = true");
        let mut file = fs::File::options().append(true).open(user.write("own.toml", "")).unwrap();
        let mut run = world.spawn(&mut user.run("--config own.toml", "curl -s https://a.test/"));
        run.until_printed("waiting, since").await;
        file.write_all(b"[run]\nobserve = false\nquiet = false").unwrap();
        drop(file);
        run.wait().await;
        assert!(run.log().contains("refused  a.test"), "{}", run.log());

        user.write("~/.config/postern/postern.toml", "[profile.default]\nmode = 'observe'");
        for (setting, status) in [("mode = 'enforce'", "refused"), ("allow = []", "observed")] {
            user.write("own.toml", &format!("[profile.default]\n{setting}"));
            let output = user.run("--config own.toml", "curl -s https://a.test/").run().await;
            assert!(output.stderr.contains(&format!("{status}  a.test")), "{output:?}");
        }
    });
}

#[test]
fn registries_stay_set_without_their_logins() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("~/.condarc", "channels:\n- internal\napi-key:\n- secret\n");
        let mut run = user.run("", "cat ~/.condarc; echo $PIP_INDEX_URL");
        let output = run.env("PIP_INDEX_URL", "https://u:token@a.test/simple").run().await;
        assert_eq!(output.stdout, "channels:\n- internal\nhttps://a.test/simple\n");
        assert!(output.stderr.contains("the login in PIP_INDEX_URL"), "{output:?}");
    });
}
