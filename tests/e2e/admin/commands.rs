use super::start;
use crate::support::*;

async fn run(postern: &Postern, words: &str) -> Output {
    postern.cli(&Vec::from_iter(words.split(' '))).await
}

async fn json_of(postern: &Postern, words: &str) -> Value {
    serde_json::from_str(&run(postern, &format!("{words} --json")).await.ok()).unwrap()
}

#[test]
fn a_state_folder_does_not_send_a_command_to_another_machine() {
    in_world(async |world| {
        let postern = world.postern("").await;
        let planted = json!({ "admin": "203.0.113.5:80" }).to_string();
        std::fs::write(postern.dir.join("state/listeners.json"), planted).unwrap();
        let output = run(&postern, "session list").await;
        assert!(output.code == 2 && output.stderr.contains("not this machine"), "{output:?}");
    });
}

#[test]
fn a_shell_gets_a_working_session_and_can_manage_it() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        run(&postern, "pool set acme --budget 5 --period month").await.ok();
        let script = r#"eval "$("$0" session create --id run-1 --pool acme --label team=red \
            --ca-bundle "$1")" && curl -sS https://open.test/"#;
        let mut shell = world.command("sh");
        shell.args(["-c", script, POSTERN]).arg(postern.ca_path());
        assert_eq!(shell.env("POSTERN_CONFIG", postern.config_path()).ok().await, "ok");

        let gateway = run(&postern, "session env run-1 --way gateway --format dotenv").await.ok();
        assert!(gateway.contains("\nANTHROPIC_BASE_URL=http://10.200.0.1:3128/gateway/anthropic"));
        let rotated = json_of(&postern, "session rotate run-1 --grace 0s").await;
        assert!(!gateway.contains(rotated["token"].as_str().unwrap()));
        assert_eq!(
            json_of(&postern, "session update run-1 --budget 2").await["budget_usd"],
            "2.00"
        );
        let listing = run(&postern, "session list --label team=red").await.ok();
        let row = Vec::from_iter(listing.lines().nth(1).unwrap().split_whitespace());
        assert_eq!(row, ["run-1", "default", "active", "-", "1", "0", "0.00", "2.00"]);
        assert_eq!(json_of(&postern, "pool list").await[0]["period"], "month");

        assert_eq!(run(&postern, "session show nobody").await.code, 1);
        assert_eq!(run(&postern, "session end").await.code, 2);
        // A mistake in the config must not stand in the way of an ending.
        postern.write_config("[profile.default]\nalow = 1");
        assert_eq!(run(&postern, "session end --pool acme").await.ok(), "ended 1\n");
        assert!(run(&postern, "session show run-1").await.ok().contains("ended"));
    });
}

#[test]
fn usage_adds_up_in_each_form_and_hostile_text_stays_text() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let hostile = "=HYPERLINK(\"x\"),\u{1b}[2J\n";
        let plain = postern.session(json!({ "profile": "default", "id": "a" })).await;
        let labelled = json!({ "profile": "default", "id": "b", "labels": { "team": hostile } });
        let labelled = postern.session(labelled).await;
        for session in [&plain, &plain, &labelled] {
            postern.ask_model(session, "test-model").await.expect(200);
        }
        eventually("three entries", async || postern.ledger().await.len() == 3).await;

        let rows = json_of(&postern, "usage --by label:team,model --since 1h").await;
        assert_eq!((&rows[0]["label:team"], &rows[0]["cost_usd"]), (&Value::Null, &json!("0.02")));
        assert_eq!((&rows[1]["label:team"], &rows[1]["calls"]), (&json!(hostile), &json!(1)));
        assert_eq!(json_of(&postern, "usage --until 2020-01-01").await, json!([]));
        assert_eq!(
            run(&postern, "usage --by label:team --session b --csv").await.ok(),
            "label:team,calls,estimated,input,cache_read,cache_write,output,cost_usd\n\
             \"'=HYPERLINK(\"\"x\"\"),\\u{1b}[2J\\n\",1,0,7,0,0,1000,0.01\n"
        );
        let table = run(&postern, "usage --by day,label:team").await.ok();
        assert!(!table.contains('\u{1b}') && table.trim_end().ends_with("3000    0.03"), "{table}");
    });
}

#[test]
fn tail_shows_earlier_and_new_decisions_that_match() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let watched = postern.session(json!({ "profile": "default", "id": "a" })).await;
        let other = postern.session(json!({ "profile": "default", "id": "ab" })).await;
        postern.fetch(&watched, "http://closed.test/before").await;
        let mut tail = world.spawn(postern.command().args(["tail", "--session", "a"]));
        tail.until_printed("deny    a GET closed.test/before  403 not_allowed").await;

        postern.fetch(&other, "http://open.test/other").await;
        postern.ask_model(&watched, "evil\u{1b}[2J").await;
        tail.until_printed("evil\\u{1b}[2J").await;
        assert!(
            !tail.log().contains(['\u{1b}']) && !tail.log().contains("other"),
            "{}",
            tail.log()
        );

        let line = json_of(&postern, "tail --no-follow --host *.TEST --decision allow").await;
        assert_eq!(line["path"], "/other");
        let refused = postern.read("/v1/refused").await;
        assert_eq!(refused["hosts"][0]["allow"], "GET closed.test/before");
    });
}

#[test]
fn the_ca_is_rotated_under_a_running_sandbox() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let old = run(&postern, "ca").await.ok();
        assert_eq!(old, postern.ca_pem());
        run(&postern, "ca rotate").await.ok();
        let new = run(&postern, "ca").await.ok();
        assert_ne!(new, old);
        for trusted in [old, new] {
            let client = postern.client(Way::Connect).session(&session).trusting(&trusted);
            client.get("https://open.test/").await.expect(200);
        }
    });
}

#[test]
fn doctor_finds_what_is_wrong() {
    in_world(async |world| {
        let (_office, mut postern) = start(world).await;
        let level = async |postern: &Postern, check: &str| {
            let output = run(postern, "doctor --json").await;
            let findings: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
            assert!(!output.stdout.contains(Office::KEY));
            assert_eq!(output.code == 1, findings.iter().any(|it| it["level"] == "fail"));
            findings.into_iter().rfind(|it| it["check"] == check).unwrap()["level"].clone()
        };
        assert_eq!(level(&postern, "firewall").await, "warn");
        world.sandbox().await;
        assert_eq!(level(&postern, "firewall").await, "ok");
        assert_eq!(level(&postern, "secret").await, "ok");
        std::fs::remove_file(world.dir.join("anthropic.key")).unwrap();
        assert_eq!(level(&postern, "secret").await, "fail");

        postern.write_config("listen.transparent = '0.0.0.0:15002'");
        postern.restart().await;
        assert_eq!(level(&postern, "firewall").await, "fail");
        postern.stop().await;
        assert_eq!(level(&postern, "server").await, "fail");
    });
}

#[test]
fn each_command_has_a_man_page() {
    let folder = tempfile::tempdir().unwrap();
    let pages = folder.path().join("man/man1");
    assert!(std::process::Command::new(POSTERN).arg("man").arg(&pages).status().unwrap().success());
    let page = |name| std::fs::read_to_string(pages.join(name)).unwrap();
    assert!(page("postern.1").contains(r"postern\-run(1)"));
    assert!(page("postern-session-create.1").contains(r"\-\-budget"));
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let output = std::process::Command::new(POSTERN).args(["completions", shell]).output();
        assert!(
            String::from_utf8(output.unwrap().stdout).unwrap().contains("keepalive"),
            "{shell}"
        );
    }
}

#[test]
fn the_manuals_examples_work() {
    in_world(async |world| {
        let (_office, postern) = start(world).await;
        let blocks = include_str!("../../../docs/sessions.md").split("```sh\n").skip(1);
        let script: String = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
        let mut shell = world.command("sh");
        shell.args(["-ec", &format!("postern() {{ \"$0\" \"$@\"; }}\n{script}"), POSTERN]);
        shell.current_dir(&postern.dir).ok().await;
        assert_eq!(postern.read("/v1/sessions/run-7").await["state"], "ended");
        assert_eq!(postern.read("/v1/sessions/run-8").await["state"], "active");

        let fleet = include_str!("../../../docs/fleet.md").split("```toml\n").nth(1).unwrap();
        world.write("postern.toml", fleet.split("```").next().unwrap());
        world.cli(&["check"]).await.ok();
    });
}
