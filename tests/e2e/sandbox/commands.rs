//! Secrets that a program prints, under `postern run`.

use super::process::Terminal;
use super::user::User;
use crate::policy::manual::{SECRETS, blocks};
use crate::support::*;

const CANARY: &str = "canary-Zq7wK2mVd9XbR4tLc8NfJ3hY";
const OWN: &str = "~/.config/postern/postern.toml";
/// Calls the service, and then shows all that the sandbox can find of the key.
const SEARCH: &str = r#"curl -fsS https://api.test/ -H "Authorization: Bearer $API_KEY"
    env; grep -rsh 'cana[r]y' ~ /tmp /proc/[0-9]*/environ; pass show api; true"#;

fn config(command: &str) -> String {
    format!("[service.api]\nhosts = 'api.test'\nenv = 'API_KEY'\nsecret = \"command:{command}\"\n")
}

async fn set_up_pass(user: &User<'_>, passphrase: &str) {
    user.sh(&format!(
        "gpg -q --batch --pinentry-mode loopback --passphrase '{passphrase}' \
             --quick-generate-key dev@example.com future-default default never
         pass init dev@example.com
         printf '{CANARY}\\nlogin: dev\\n' | pass insert --multiline api
         gpgconf --kill gpg-agent"
    ))
    .await;
    user.write(OWN, &config("pass show api"));
}

#[test]
fn a_key_from_pass_reaches_its_service_and_nothing_else() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], echo).await;
        let user = User::new(world);
        set_up_pass(&user, "").await;
        let mut run = user.run("--service api --audit audit.jsonl", SEARCH);
        // What unlocks the other password managers.
        for name in ["BW_SESSION", "BW_CLIENTSECRET", "OP_SESSION_my", "OP_SERVICE_ACCOUNT_TOKEN"] {
            run.env(name, format!("unlocks-all-{name}"));
        }
        let done = run.run().await;
        assert!(!done.stdout.contains("unlocks-all"), "{done:?}");
        assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {CANARY}"));
        assert!(done.code == 0 && !format!("{done:?}").contains(CANARY), "{done:?}");
        let kept = user.sh("postern events --runs; grep -rla canary ~ || true").await;
        assert!(kept.contains("session.") && !kept.contains("canary"), "{kept}");
        assert!(!kept.contains(&*user.home.join(".local").to_string_lossy()), "{kept}");
        assert!(user.read("audit.jsonl").contains("api.test"));
        assert!(!user.read("audit.jsonl").contains(CANARY));
    });
}

#[test]
fn the_manuals_command_takes_a_key_from_pass() {
    in_world(async |world| {
        let origin = world.origin(&["api.anthropic.com"], echo).await;
        let user = User::new(world);
        set_up_pass(&user, "").await;
        let agent =
            "curl -fsS https://api.anthropic.com/v1/models -H \"x-api-key: $ANTHROPIC_API_KEY\"";
        user.write("agent", &format!("#!/bin/sh\n{agent}"));
        user.sh(&format!("chmod +x agent; pass mv api llm/anthropic; rm {OWN}")).await;
        let shown = user.sh(blocks(SECRETS, "sh")[0]).await;
        assert_eq!(origin.last().header("x-api-key"), Some(CANARY));
        assert!(shown.contains("/v1/models") && !shown.contains(CANARY), "{shown}");
    });
}

#[test]
fn a_command_can_ask_at_the_terminal_only_before_the_sandbox_starts() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let user = User::new(world);
        set_up_pass(&user, "open sesame").await;
        user.write("call", "curl -fsS https://api.test/ -H \"Authorization: Bearer $API_KEY\"");
        let mut terminal = Terminal::open(&user).await;
        let run = "postern run -q --service api -- sh -c 'sh call; read it; echo got-$it'";
        // pinentry, which gpg's agent starts.
        terminal.type_until(&format!("TERM=xterm {run}; echo status-$?\n"), "Passphrase").await;
        terminal.type_until("open sesame\r", "ok").await;
        terminal.type_until("typed\n", "got-typed").await;
        assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {CANARY}"));

        // A prompt of the program's own, as Bitwarden's is.
        let ask = "[ -t 0 ] || { touch ~/alone; exit 1; }; printf Master >&2; read it; echo $it";
        user.write("~/ask", ask);
        user.write(OWN, &config("--expires-in 4s sh ~/ask"));
        terminal.type_until(&format!("{run} | cat\n"), "Master").await;
        terminal.type_until("from-the-keyboard\n", "ok").await;
        assert_eq!(origin.last().header("authorization").unwrap(), "Bearer from-the-keyboard");
        eventually("the renewal", async || user.path("~/alone").exists()).await;
        terminal.type_until("again\n", "got-again").await;

        terminal.type_until(&format!("{run}; echo status-$?\n"), "Master").await;
        terminal.type_until("\x03", "status-2").await;
    });
}

#[test]
fn github_falls_back_on_the_login_of_gh() {
    in_world(async |world| {
        let origin = world.origin(&["api.github.com"], echo).await;
        let user = User::new(world);
        let script = "gh api user; gh auth token; env; grep -rsh 'cana[r]y' ~; true";
        let missing = user.run("--service github", script).run().await;
        assert!(missing.code == 2 && missing.stderr.contains("gh auth login"), "{missing:?}");

        let login = format!("github.com:\n  oauth_token: {CANARY}\n  user: dev\n");
        user.write("~/.config/gh/hosts.yml", &login);
        let done = user.run("--service github", script).run().await;
        assert_eq!(origin.last().header("authorization").unwrap(), format!("token {CANARY}"));
        assert!(done.stdout.contains("ghp_") && !format!("{done:?}").contains(CANARY), "{done:?}");

        user.run("--service github", script).env("GITHUB_TOKEN", "of-the-variable").ok().await;
        assert_eq!(origin.last().header("authorization").unwrap(), "token of-the-variable");
    });
}

#[test]
fn no_project_chooses_or_changes_a_command() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let user = User::new(world);
        let touch = "sh -c 'touch ~/ran; echo key'";
        let in_project = format!("admin_token = \"command:{touch}\"\n{}", config(touch));
        user.write("postern.toml", &format!("{in_project}[profile.p]\nservices = 'api'"));
        for line in ["trust", "serve", "check", "run --profile p -- true"] {
            let refused = user.command(&user.postern).args(line.split(' ')).run().await;
            assert!(
                refused.code != 0 && refused.stderr.contains("cannot run a command"),
                "{refused:?}"
            );
        }
        user.sh("postern doctor || postern session list || true; rm postern.toml").await;

        user.sh("mkdir bin ~/bin ~/earlier
                 printf '#!/bin/sh\\ntouch ~/ran; echo key\\n' > bin/get; chmod +x bin/get
                 cp bin/get bin/cat; cp bin/get ~/earlier; ln -s $PWD/bin/get ~/bin/linked
                 ln -s /bin/sh bin/shell; echo \"#!$PWD/bin/shell\" > ~/bin/script; chmod +x ~/bin/script
                 cd ~/earlier; postern run -- true")
            .await;
        let path = format!("{}:/usr/bin:/bin", user.path("bin").display());
        let run = |command: &str| {
            user.write(OWN, &config(command));
            let mut run = user.run("--service api", "true");
            run.env("PATH", &path).env("BASH_ENV", user.path("bin/get"));
            run
        };
        for command in [
            "get",
            "~/bin/linked",
            "~/bin/script",
            "sh ~/project/bin/get",
            "sh -c 'sh <$HOME/project/bin/get'",
            "~/earlier/get",
        ] {
            let refused = run(command).run().await;
            assert!(
                refused.code == 2 && refused.stderr.contains("a sandbox can write"),
                "{refused:?}"
            );
        }
        run("bash -c 'test $PWD = / && echo key | cat'").ok().await;
        user.sh("cd ~/.config/postern; postern check").await;
        assert!(!user.path("~/ran").exists());

        user.write("named.toml", &config(touch));
        user.run("--config named.toml --service api", "true").ok().await;
        assert!(user.path("~/ran").exists());
    });
}
