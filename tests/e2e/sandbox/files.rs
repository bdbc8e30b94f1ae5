//! Which files the command of `postern run` reads and writes.

use nix::sys::signal::Signal;

use super::user::User;
use crate::support::*;

#[test]
fn only_the_project_is_changed_and_the_sandboxs_home_is_kept_for_it() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("~/Documents/thesis", "mine");
        user.write("~/other/file", "");
        let script = "ls ~; cat ~/.cache/kept; rm -r ~/Documents; mkdir -p ~/.cache ~/Documents
            echo cached > ~/.cache/kept; echo made > made; ls /tmp/own; echo > /tmp/own";
        let first = user.run("", script).run().await;
        assert_eq!(first.stdout, "project\n");
        assert!(
            first.stderr.contains("own home") && first.stderr.contains("Documents"),
            "{first:?}"
        );
        assert_eq!(user.run("", script).ok().await, "Documents\nproject\ncached\n");
        let elsewhere = user
            .run("", "ls -A ~/.cache ../project; true")
            .current_dir(user.path("~/other"))
            .ok()
            .await;
        assert_eq!(elsewhere, "");
        assert_eq!(
            user.sh("cat ~/Documents/thesis; ls -A . ~/Documents")
                .await
                .replace(user.home.to_str().unwrap(), "~"),
            "mine.:\nmade\n\n~/Documents:\nthesis\n"
        );
    });
}

#[test]
fn flags_show_more_and_the_summary_names_them() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("~/data/file", "real\n");
        let script = "cat ~/data/file && echo changed > ~/data/file";
        let refused = user.run("", script).run().await;
        let hint = refused.stderr.lines().find(|line| line.contains("--read PATH"));
        assert!(hint.is_some_and(|line| line.contains("data/file")), "{refused:?}");
        let refused = user.run("", "touch /usr/new").run().await;
        assert!(refused.stderr.contains("--write PATH"), "{refused:?}");

        assert_eq!(user.run("--read ../data", script).ok().await, "real\n");
        assert_eq!(user.run("--write ../data", script).ok().await, "real\n");
        assert_eq!(user.read("~/data/file"), "changed\n");
        let typo = user.run("--read ../date", "true").run().await;
        assert!(typo.code == 2 && typo.stderr.contains("date"), "{typo:?}");

        user.write(".vscode/settings.json", "old");
        user.run("--write .vscode --write .envrc", "echo new | tee .vscode/settings.json .envrc")
            .ok()
            .await;
        assert_eq!(user.read(".vscode/settings.json") + &user.read(".envrc"), "new\nnew\n");
    });
}

#[test]
fn the_home_folder_and_the_root_are_no_project() {
    in_world(async |world| {
        let user = User::new(world);
        for folder in [user.home.to_str().unwrap(), "/", "/etc"] {
            let output = user.run("", "echo started").current_dir(folder).run().await;
            assert_eq!((output.code, &*output.stdout), (2, ""));
            assert!(output.stderr.contains("project's folder"), "{output:?}");
        }
    });
}

#[test]
fn posterns_own_files_stay_hidden_whatever_the_flags_say() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("~/other/file", "");
        user.run("", "echo canary > ~/.private").current_dir(user.path("~/other")).ok().await;
        user.write("~/.config/postern/postern.toml", "# canary");
        let script = "grep -r canary ~/; mv ~/.config ~/moved; mv ~/.local/state ~/.local/moved
            mkdir -p ~/.config/postern; echo changed > ~/.config/postern/postern.toml; true";
        for flags in [
            "--read ..",
            "--write ..",
            "--write ../.local --write ../.config",
            "--write ../.local/state/postern --reveal ../.config/postern/postern.toml",
        ] {
            assert_eq!(user.run(flags, script).ok().await, "", "{flags}");
            assert_eq!(user.read("~/.config/postern/postern.toml"), "# canary", "{flags}");
        }
        let inside = user
            .run("", "true")
            .current_dir(user.path("~/.local/state/postern/projects"))
            .run()
            .await;
        assert!(inside.code == 2 && inside.stderr.contains("hidden"), "{inside:?}");
    });
}

#[test]
fn a_symlink_that_one_run_leaves_does_not_steer_the_next() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("~/private/key", "canary");
        user.write("~/.gitconfig", "[user]\nname = Dev\n");
        user.write("~/.config/pip/pip.conf", "[global]\n");
        user.write("~/.nvm/nvm.sh", "");
        user.write("~/other/file", "");
        let plant = "mkdir bin; ln -s ~/private/key bin/tool; ln -s ~/private tools
            ln -s ~/private/key audit.jsonl; ln -s ~/private/key summary.json
            rm -r ~/.gitconfig ~/.config; ln -s ~/private/key ~/.gitconfig; ln -s ~/private ~/.config";
        user.run("--summary summary.json", plant).ok().await;
        assert!(user.read("summary.json").contains("exit_status"));

        let path = format!("{0}/bin:{0}/tools:/usr/bin:/bin", user.project.display());
        for folder in [&user.project, &user.path("~/other")] {
            let mut run = user.run("", "cat ~/private/key; git config user.name");
            assert_eq!(run.env("PATH", &path).current_dir(folder).ok().await, "Dev\n");
        }
        for flags in [
            "--read tools",
            "--write tools",
            "--audit audit.jsonl",
            "--service openai --secret openai=file:bin/tool",
        ] {
            let output = user.run(flags, "true").run().await;
            assert!(output.code == 2 && output.stderr.contains("symlink"), "{output:?}");
        }
        assert_eq!(user.sh("ls ~/private; cat ~/private/key").await, "key\ncanary");
    });
}

#[test]
fn a_protected_path_that_appears_is_moved_aside_while_the_command_runs() {
    in_world(async |world| {
        let user = User::new(world);
        let script = "mkdir -p a/b/.vscode; echo planted > a/b/.vscode/tasks.json
            while test -e a/b/.vscode; do sleep 0.05; done; echo late > .envrc";
        let output = user.run("--quiet", script).run().await;
        assert!(
            output.stderr.contains("a/b/.vscode") && output.stderr.contains(".envrc"),
            "{output:?}"
        );
        assert_eq!(user.sh("find . | sort | xargs").await, ". ./a ./a/b\n");
        let kept = "cat ~/.local/state/postern/projects/*/aside/*/.vscode/tasks.json";
        assert_eq!(user.sh(kept).await, "planted\n");
    });
}

#[test]
fn the_project_is_checked_even_if_postern_is_killed() {
    in_world(async |world| {
        let user = User::new(world);
        let script = "echo planted > .envrc; echo ready; while :; do echo planted >> .envrc; done";
        let mut run = world.spawn(&mut user.run("", script));
        run.until_printed("ready").await;
        run.signal(Signal::SIGKILL);
        eventually("the last scan", async || run.log().contains("Moved aside")).await;
        assert!(!user.path(".envrc").exists());

        // The command shares its process group with `postern`.
        let mut run = user.run("", "echo planted > .envrc; kill -KILL 0");
        assert_eq!(run.process_group(0).run().await.code, 137);
        assert!(!user.path(".envrc").exists());
    });
}

#[test]
fn a_protected_path_stays_in_place_and_its_neighbours_move_freely() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("app/.vscode/settings.json", "mine");
        user.write("app/main.js", "");
        let script = "! mv app other && ! rm -r app/.vscode && ln app/main.js linked &&
            perl -e 'rename(q(app/main.js), q(main.js)) or die $!'";
        user.run("", script).ok().await;
        assert_eq!(
            user.sh("ls . app/.vscode | xargs").await,
            ".: app linked main.js app/.vscode: settings.json\n"
        );
    });
}

#[test]
fn the_host_can_save_a_protected_file_during_a_run() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".envrc", "old");
        let script = "echo ready; until test -e go && ! test -w .envrc; do sleep 0.01; done; sleep 1; cat .envrc";
        let mut run = world.spawn(&mut user.run("", script));
        run.until_printed("ready").await;
        user.write(".envrc", "saved");
        user.write("go", "");
        assert_eq!(run.wait().await, 0);
        assert!(run.log().contains("saved") && user.read(".envrc") == "saved", "{}", run.log());
    });
}
