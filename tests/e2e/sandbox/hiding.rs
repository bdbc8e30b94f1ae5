//! What the command of `postern run` cannot see.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use super::user::{KEY, User};
use crate::support::*;

const CANARY: &str = "canary-of-the-caller";

#[test]
fn no_key_is_in_the_environment_or_in_proc() {
    in_world(async |world| {
        let user = User::new(world);
        let script = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/[0-9]*/root/run/canary";
        world.write("/run/canary", CANARY);
        let variables = [("COPY", KEY), ("OPENAI_API_KEY", CANARY), ("EDITOR", "ed")];
        let outside = user.command("sh").args(["-c", script]).envs(variables).run().await.stdout;
        assert!(outside.contains(KEY) && outside.contains(CANARY));

        for flags in ["--service anthropic", ""] {
            let inside = user.run(flags, script).envs(variables).run().await;
            assert!(inside.stdout.contains("EDITOR=ed"), "{inside:?}");
            assert!(!inside.stdout.contains(KEY) && !inside.stdout.contains(CANARY), "{inside:?}");
            assert!(inside.stderr.contains("OPENAI_API_KEY"), "{inside:?}");
        }
        let mut passing = user.run("--env OPENAI_API_KEY", "echo $OPENAI_API_KEY");
        assert_eq!(passing.envs(variables).ok().await.trim(), CANARY);
    });
}

#[test]
fn logins_and_secret_files_are_hidden_and_unharmed() {
    in_world(async |world| {
        let user = User::new(world);
        let logins = "~/.config/gh/hosts.yml ~/.git-credentials ~/.netrc ~/.aws/credentials ~/.npmrc \
            ~/.ssh/id_ed25519 ~/.claude/.credentials.json ~/.codex/auth.json ~/.m2/settings.xml \
            ~/.config/rclone/rclone.conf ~/.config/stripe/config.toml ~/.cargo/credentials.toml \
            ~/.config/chromium/Default/Cookies ~/.local/share/keyrings/login key.txt notes/private";
        let paths: Vec<_> =
            logins.split_whitespace().map(|name| user.write(name, CANARY)).collect();
        user.write("~/.cargo/bin/cargo", "");
        user.write(
            "~/.claude.json",
            &json!({ "primaryApiKey": CANARY, "theme": "dark" }).to_string(),
        );
        let flags = "--service openai --secret openai=file:key.txt --hide notes";
        let script = format!(
            "umount notes ~; unshare -Urm sh -c 'umount -l notes key.txt ~; grep -r canary ~ .'
             grep -r canary ~ /proc/1/cwd/ /run; cat ~/.claude.json
             for file in {logins}; do echo changed > $file; done; echo made > work"
        );
        assert_eq!(user.run(flags, &script).ok().await, r#"{"theme":"dark"}"#);
        assert!(paths.iter().all(|path| fs::read_to_string(path).unwrap() == CANARY));
        assert_eq!(user.read("work"), "made\n");

        let revealed =
            user.run("--reveal ../.npmrc", "cat ~/.npmrc ~/.aws/credentials; true").ok().await;
        assert_eq!(revealed, CANARY);
        let typo = user.run("--hide nodes", "echo started").run().await;
        assert!(typo.code == 2 && typo.stderr.contains("nodes"), "{typo:?}");
    });
}

#[test]
fn a_key_in_a_shells_settings_reads_as_the_placeholder() {
    in_world(async |world| {
        let user = User::new(world);
        let settings =
            format!("export ANTHROPIC_API_KEY={KEY} OTHER_TOKEN={CANARY}\nCOLOUR=green\n");
        user.write("~/.bashrc", &settings);
        let script = "given=$ANTHROPIC_API_KEY; . ~/.bashrc; grep canary ~/.bashrc
            test $given = $ANTHROPIC_API_KEY && echo $COLOUR; echo COLOUR=red >> ~/.bashrc";
        for _ in 0..2 {
            assert_eq!(user.run("--service anthropic", script).ok().await, "green\n");
        }
        assert_eq!(user.read("~/.bashrc"), settings);
    });
}

#[test]
fn other_variables_stay_whole() {
    in_world(async |world| {
        let user = User::new(world);
        let path = "/usr/lib/postgresql/15/bin:/usr/bin:/bin";
        let mut run = user.run("", "echo $PATH $PGUSER ${POSTGRES_PASSWORD-gone} ${URL-gone}");
        run.envs([("POSTGRES_PASSWORD", "postgres"), ("PGUSER", "postgres"), ("PATH", path)]);
        run.envs([("A_TOKEN", CANARY), ("URL", &format!("https://me:{CANARY}@a.test"))]);
        assert_eq!(run.ok().await, format!("{path} postgres gone gone\n"));
    });
}

#[test]
fn a_hidden_file_that_the_host_replaces_is_hidden_again() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("key.txt", "old");
        let script = "echo started; until test -e replaced; do sleep 0.01; done
            while grep -q canary key.txt; do sleep 0.01; done";
        let mut run = world.spawn(&mut user.run("--hide key.txt", script));
        run.until_printed("started").await;
        user.write("key.txt", CANARY);
        user.write("replaced", "");
        assert_eq!(run.wait().await, 0);
        assert_eq!(user.read("key.txt"), CANARY);
    });
}

#[test]
fn the_state_of_a_server_is_hidden() {
    in_world(async |world| {
        let postern = world.postern("").await;
        let user = User::new(world);
        world.command("chmod").args(["-R", "a+rX"]).arg(&postern.dir).ok().await;
        let script = "cat state/ca.key state/admin.token; true";
        let mut outside = user.command("sh");
        let outside = outside.args(["-c", script]).current_dir(&postern.dir).ok().await;
        assert!(outside.contains("PRIVATE KEY") && outside.contains(&postern.admin_token()));
        assert_eq!(user.run("", script).current_dir(&postern.dir).ok().await, "");
    });
}

#[test]
fn a_servers_secrets_are_hidden_while_its_config_has_a_mistake() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("key.txt", CANARY);
        assert_eq!(user.run("", "cat key.txt").ok().await, CANARY);
        let config = "alow = 1\n[service.a]\nhosts = 'a.test'\nsecret = 'file:key.txt'";
        user.write("postern.toml", config);
        assert_eq!(user.run("", "cat key.txt").ok().await, "");
    });
}

#[test]
fn the_hosts_sockets_are_out_of_reach() {
    in_world(async |world| {
        let user = User::new(world);
        let places = [
            "/run/docker.sock",
            "/run/user/1000/bus",
            "tmp/agent.1",
            "home/an editor.sock",
            "home/project/app.sock",
        ];
        for place in places {
            let path = world.write(place, "");
            fs::remove_file(&path).unwrap();
            let listener = UnixListener::bind(&path).unwrap();
            user.own(&path);
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    assert_ne!(stream.read(&mut [0; 1024]).unwrap(), 0);
                    stream.write_all(b"HTTP/1.0 204 Reached\r\n\r\n").unwrap();
                }
            });
            let script = format!("curl -s --unix-socket '{}' http://localhost/", path.display());
            user.command("sh").args(["-c", &script]).ok().await;
            const NO_CONNECTION: i32 = 7;
            assert_eq!(user.run("", &script).run().await.code, NO_CONNECTION, "{place}");
        }
    });
}

#[test]
fn programs_and_a_current_folder_in_run_stay() {
    in_world(async |world| {
        let user = User::new(world);
        let work = world.write("/run/user/1000/work/file", "kept\n").with_file_name("");
        std::os::unix::fs::symlink("/usr", "/run/user/1000/shell").unwrap();
        let mut run = user.run("", "cat file; ls ..; command -v ls");
        let output = run.current_dir(work).env("PATH", "/run/user/1000/shell/bin:/bin").ok().await;
        assert_eq!(output, "kept\nshell\nwork\n/run/user/1000/shell/bin/ls\n");
    });
}

#[test]
fn root_is_confined_too() {
    in_world(async |world| {
        world.write("home/.netrc", CANARY);
        let project = world.write("project/file", "").with_file_name("");
        let script = "umount ~; cat ~/.netrc; ip link add out type veth; id -u; ip -o link | wc -l
            for path in /etc /usr /proc/sys/kernel/core_pattern /proc/sysrq-trigger /sys/kernel; do
                if test -w $path; then echo $path; fi
            done
            find /dev -type b
            bwrap --unshare-user --unshare-net --ro-bind / / echo nested";
        let mut run = world.command(POSTERN);
        run.args(["run", "--", "sh", "-c", script]).current_dir(project);
        assert_eq!(run.ok().await, "0\n1\nnested\n");
    });
}
