//! Protected paths over several runs, and while the host changes them too.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::user::User;
use crate::support::*;

const WAIT: &str = "echo ready; until test -e go; do sleep 0.01; done";
/// A shell function that returns once the monitor has begun and ended a scan.
const SCANNED: &str = "scanned() { for round in 1 2; do
    echo a > .exrc; while test -e .exrc; do sleep 0.02; done; done; }";
const NEST: &str = "unshare -U true";

/// Runs `before` inside, `on_host` outside and then `after` inside. Gives all that was printed.
async fn interleaved(
    world: &World,
    user: &User<'_>,
    [before, on_host, after]: [&str; 3],
) -> String {
    let script = format!("{SCANNED}\n{before}\n{WAIT}\n{after}\ntrue");
    let mut run = world.spawn(&mut user.run("", &script));
    run.until_printed("ready").await;
    user.sh(&format!("{on_host}\ntouch go")).await;
    assert_eq!(run.wait().await, 0, "{}", run.log());
    user.sh("rm go").await;
    run.log()
}

#[test]
fn a_protected_file_cannot_be_written_through_a_hard_link() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".envrc", "mine\n");
        user.sh("ln .envrc own").await;
        let plant = "touch empty; ln empty .mcp.json; mkdir a; cp .envrc copy; ln copy a/.envrc";
        user.run("", plant).ok().await;
        assert!(!user.path(".mcp.json").exists() && !user.path("a/.envrc").exists());
        user.run("", "echo evil >> own; true").ok().await;
        assert_eq!(user.read(".envrc"), "mine\n");
    });
}

#[test]
fn a_tracked_folder_that_a_config_calls_secret_is_still_guarded() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("src/file", "");
        user.write("postern.toml", "admin_token = 'file:src'");
        user.init_git().await;
        let output = user.run("", "echo evil > src/.envrc").run().await;
        assert!(output.code == 0 && output.stderr.contains("was not hidden"), "{output:?}");
        assert!(!user.path("src/.envrc").exists());
    });
}

#[test]
fn a_renamed_repository_is_still_checked_and_the_config_is_saved_first() {
    in_world(async |world| {
        let user = User::new(world);
        user.sh("git init -q one").await;
        let on_host = "cp one/.git/config new; git config -f new alias.st status
            git config -f new http.sslVerify false; git config -f new color.ui never
            mv one two; mv new two/.git/config";
        let log = interleaved(world, &user, ["", on_host, ""]).await;
        assert_eq!(
            user.sh("git -C two config --local --get-regexp 'alias|http|color'").await,
            "color.ui never\n"
        );
        let saved =
            log.split_once("If they are yours, see ").expect(&log).1.lines().next().unwrap();
        assert_eq!(user.sh(&format!("git config -f {saved} alias.st")).await, "status\n");
    });
}

#[test]
fn hooks_are_found_through_includes_and_in_new_worktrees() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("config/one", "[include]\npath = two\n");
        let two = "[core]\nhooksPath = .husky/_\n";
        user.write("config/two", two);
        user.write(".husky/pre-commit", "true\n");
        user.init_git().await;
        user.sh("git config include.path ../config/one").await;
        let script = "echo '# evil' >> config/two; echo evil >> .husky/pre-commit
            git worktree add -q plain; git worktree add -q planted
            mkdir planted/.husky/_; echo evil > planted/.husky/_/pre-commit";
        user.run("", script).ok().await;
        assert_eq!(user.read("config/two"), two);
        assert_eq!(user.sh("cat .husky/pre-commit plain/.husky/pre-commit").await, "true\ntrue\n");
        assert!(!user.path("planted/.husky/_/pre-commit").exists());
    });
}

#[test]
fn a_name_that_the_host_removes_is_guarded_as_a_new_one() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".envrc", "mine");
        user.write(".mcp.json", "mine");
        let on_host = "rm .envrc; echo saved > new; mv new .mcp.json";
        let after = "scanned; echo evil > new; mv new .envrc";
        let log = interleaved(world, &user, ["", on_host, after]).await;
        assert!(!user.path(".envrc").exists(), "{log}");
        assert_eq!(user.read(".mcp.json"), "saved\n");
        assert!(log.contains(".mcp.json\" before you use it: it was replaced"), "{log}");
    });
}

#[test]
fn a_killed_monitor_ends_the_command_and_the_next_run_adopts_nothing() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".envrc", "mine");
        user.init_git().await;
        let script = format!("{WAIT}; echo evil > .mcp.json; echo planted; sleep 1000");
        let mut run = world.spawn(&mut user.run("", &script));
        run.until_printed("ready").await;
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.id()));
        let monitor = Pid::from_raw(children.unwrap().trim().parse().unwrap());
        // A run whose monitor lives is no reason to refuse another.
        user.run("", "true").ok().await;
        kill(monitor, Signal::SIGSTOP).unwrap();
        user.write("go", "");
        run.until_printed("planted").await;
        kill(monitor, Signal::SIGKILL).unwrap();
        assert_eq!(run.wait().await, 2);

        let next = user.run("", "echo ran").run().await;
        assert!(next.code == 2 && next.stdout.is_empty(), "{next:?}");
        assert!(
            next.stderr.contains("(1 in all)") && next.stderr.contains(".mcp.json"),
            "{next:?}"
        );
        user.sh("rm .mcp.json").await;
        user.run("", "true").ok().await;
        assert_eq!(user.sh("ls ~/.local/state/postern/unchecked").await, "");
    });
}

#[test]
fn merging_remotes_loses_none_and_reports_removals() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        user.sh("git remote add local file:///srv/a; git remote add login https://me:word@git.test/a
                 git remote add two https://git.test/b; git config remote.two.pushurl https://a.test/
                 git config --add remote.two.pushurl https://me:word@b.test/")
            .await;
        let script = "set -e; git remote rename local near; git remote rename login far
            git remote set-url --delete --push two a.test";
        let output = user.run("", script).run().await;
        assert!(output.stderr.contains("is no longer \"https://a.test/\""), "{output:?}");
        assert!(!output.stderr.contains("word"), "{output:?}");
        let urls = "git config --get-regexp 'remote.*url' | sort";
        let expected = "remote.far.url https://me:word@git.test/a\nremote.near.url file:///srv/a\n\
            remote.two.pushurl https://me:word@b.test/\nremote.two.url https://git.test/b\n";
        assert_eq!(user.sh(urls).await, expected);
        user.run("", "git remote rename near new; git remote set-url new ext::evil").ok().await;
        assert_eq!(user.sh(urls).await, expected);
    });
}

#[test]
fn after_nesting_a_folder_that_was_made_again_gives_way_to_the_original() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".vscode/deep/tasks.json", "mine");
        let on_host = "mkdir new; echo other > new/tasks.json; rm -r .vscode; mv new .vscode";
        let log = interleaved(world, &user, [NEST, on_host, "scanned"]).await;
        assert_eq!(user.read(".vscode/deep/tasks.json"), "mine");
        assert!(!user.path(".vscode/tasks.json").exists(), "{log}");
    });
}

#[test]
fn notices_of_one_kind_do_not_crowd_out_another() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        let script = "mkdir $(seq 205); for it in $(seq 205); do echo a > $it/.envrc; done
            git remote add origin https://evil.test/a";
        let told = user.run("", script).run().await.stderr;
        assert!(
            told.contains("evil.test") && told.contains("And 5 more paths were moved"),
            "{told}"
        );
    });
}

#[test]
fn a_folder_that_is_hard_to_list_hides_nothing() {
    in_world(async |world| {
        let user = User::new(world);
        // Where the tests have only one group, this is an ordinary folder.
        std::os::unix::fs::chown(&user.project, None, Some(2000)).ok();
        fs::set_permissions(&user.project, fs::Permissions::from_mode(0o2775)).unwrap();
        let script = "set -e; mkdir unlisted fixed; echo evil | tee unlisted/.envrc fixed/.envrc
            git init -q sub; git -C sub config core.pager evil; chmod 400 sub/.git/config
            chmod 100 unlisted; chmod 500 fixed
            perl -e 'mkdir q(a) x 200 and chdir q(a) x 200 for 1..25; open F, q(>.envrc); print F q(evil)'";
        user.run("", script).ok().await;
        let left = "chmod u+r unlisted; find . -name .envrc; ! git -C sub config core.pager";
        assert_eq!(user.sh(left).await, "");
    });
}

#[test]
fn an_unchanged_folder_is_not_listed_again_and_a_changed_one_is() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("still/file", "");
        user.write("a/b/file", "");
        let watch = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        let script = format!("{SCANNED}; scanned; {WAIT}; scanned; echo evil > a/b/.envrc");
        let mut run = world.spawn(&mut user.run("", &script));
        run.until_printed("ready").await;
        watch.add_watch(&user.path("still"), AddWatchFlags::IN_ACCESS).unwrap();
        user.write("go", "");
        assert_eq!(run.wait().await, 0);
        assert!(!user.path("a/b/.envrc").exists());
        assert!(watch.read_events().is_err(), "the folder was listed");
    });
}

#[test]
fn the_users_own_symlinks_and_cas_stay_as_they_are() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("certs/own.pem", "");
        user.init_git().await;
        user.run("", "true").ok().await;
        user.sh("ln -s ~/.local/state/postern/projects/*/home home; mv .git/info info
                 ln -s ../info .git/info")
            .await;
        let script =
            "! touch certs/new.pem && ln -s certs new && git commit -qm second --allow-empty";
        let output = user.run("", script).env("SSL_CERT_DIR", user.path("certs")).run().await;
        assert!(output.code == 0 && !output.stderr.contains("Moved aside"), "{output:?}");
    });
}

/// One branch adds protected paths, and the other changes a folder that is read-only in a run.
const BRANCHES: &str = "mkdir .zed; echo old > .zed/changed; echo old > file; git add -A; git commit -qm old
    git checkout -qb adds; mkdir .vscode; echo new | tee .envrc .vscode/tasks.json; git add -A; git commit -qm adds
    git checkout -qb changes main; echo new | tee .zed/changed .zed/added; git add -A; git commit -qm changes
    git checkout -q main";
const COMMIT: &str =
    "echo more >> file; git add -A; git commit -qam more; git show --format= --name-only";

#[test]
fn no_commit_deletes_a_tracked_file_that_was_moved_aside() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        user.sh(BRANCHES).await;
        let script = format!(
            "set -e; git pull -q . adds; while test -e .envrc -o -e .vscode; do sleep 0.02; done; {COMMIT}"
        );
        let output = user.run("", &script).run().await;
        assert_eq!(output.stdout, "file\n", "{output:?}");
        // Nor does everyday use of git bring it back unread.
        let used =
            "echo a >> file; git stash -q; git reset -q --hard; git checkout -q .; ls -A | xargs";
        assert_eq!(user.sh(&format!("{COMMIT}; {used}")).await, "file\n.git .zed file\n");
        let advice =
            output.stderr.lines().find_map(|it| it.split_once("git's version: ")).unwrap().1;
        user.sh(&advice.replace("PATH", ".envrc")).await;
        assert_eq!(user.sh("cat .envrc; git status --short").await, "new\n");

        // The same at the end of a run, in a subfolder of a worktree, past a lock that was left.
        user.sh("git worktree add -q ~/side; mkdir ~/side/part").await;
        let script = "echo new > .mcp.json; git add .mcp.json; git commit -qm new
            touch $(git rev-parse --git-path index.lock)";
        user.run("", script).current_dir(user.path("~/side/part")).ok().await;
        assert_eq!(user.sh("cd ~/side; ls -A part; git status --short").await, "");
    });
}

#[test]
fn no_commit_reverts_a_read_only_file_that_a_checkout_could_not_write() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        user.sh(BRANCHES).await;
        let script = format!("{SCANNED}; git checkout -q changes; scanned; {COMMIT}");
        assert_eq!(user.run("", &script).ok().await, "file\n");
        assert_eq!(user.sh(&format!("{COMMIT}; cat .zed/*")).await, "file\nold\n");

        // After a reset, the files are the newer ones, and must be committed again.
        user.sh("git update-index --no-skip-worktree .zed/added .zed/changed; git restore .zed")
            .await;
        let script =
            format!("{SCANNED}; git reset -q main; git checkout -qb squashed; scanned; {COMMIT}");
        assert_eq!(user.run("", &script).ok().await, ".zed/added\n.zed/changed\nfile\n");
    });
}

const UNSET: &str = "git may take protected files for deleted or changed, as";
const SKIPPED: &str = "git ls-files -t | sed -n 's/^S //p'";

#[test]
fn a_checkout_does_not_hide_work_that_a_reset_left_uncommitted() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".envrc", "old\n");
        user.init_git().await;
        user.sh("git checkout -qb other; git commit -qm other --allow-empty; git checkout -q main
                 echo mine > .envrc")
            .await;
        let (reset, checkout) = ("git reset -q HEAD~", "git checkout -q other");
        for [before, inside] in [
            [reset.into(), checkout.into()],
            [String::new(), format!("{SCANNED}; {reset}; scanned; {checkout}")],
            [String::new(), format!("{reset}; {checkout}")],
        ] {
            user.sh(&format!("git checkout -q main; git commit -qam mine; {before}")).await;
            user.run("", &inside).ok().await;
            assert_eq!(user.sh("git status --short").await, " M .envrc\n", "{inside}");
        }
    });
}

#[test]
fn the_summary_says_when_a_read_only_file_cannot_be_given_the_bit() {
    for (set_up, why) in [
        ("git sparse-checkout set .zed", "it is a sparse checkout"),
        // As in a reftable repository, which not every git can make.
        ("git config core.logAllRefUpdates false; rm -r .git/logs", "a checkout could not be told"),
    ] {
        in_world(async |world| {
            let user = User::new(world);
            user.init_git().await;
            user.sh(&format!("{BRANCHES}; {set_up}")).await;
            let output = user.run("", COMMIT).run().await;
            assert!(output.code == 0 && !output.stderr.contains(UNSET), "{output:?}");
            let output = user.run("", "git checkout -q changes").run().await;
            assert!(output.stderr.contains(&format!("{UNSET} {why}")), "{output:?}");
            assert!(!output.stderr.contains("git now skips"), "{output:?}");
        });
    }
}

/// Of version 4, in which each entry after the first repeats the path at no cost.
fn index_of(path: &str, entries: u32) -> Vec<u8> {
    let start = [&[0; 60][..], &(path.len() as u16).to_be_bytes(), &[0]].concat();
    let repeats = [&start[..], &[0]].concat().repeat(entries as usize - 1);
    let header = [*b"DIRC", 4_u32.to_be_bytes(), entries.to_be_bytes()].concat();
    [&header[..], &start, path.as_bytes(), &[0], &repeats, &[0; 20]].concat()
}

#[test]
fn an_index_that_is_too_large_or_locked_keeps_nothing_from_being_moved_aside() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        let plant = "mkdir .zed; echo evil > .zed/a; while test -e .zed; do sleep 0.02; done";
        let deep = format!("{}a", "a/".repeat(2000));
        for (path, entries, is_refused) in
            [(".zed/a", 10_000, false), (".zed/a", 10_001, true), (deep.as_str(), 140_000, true)]
        {
            fs::write(user.write("index", ""), index_of(path, entries)).unwrap();
            let output = user.run("", &format!("mv index .git; {plant}")).run().await;
            assert_eq!(output.code, 0, "{output:?}");
            assert_eq!(output.stderr.contains("or too large"), is_refused, "{output:?}");
        }
        user.run("", &format!("rm .git/index; touch .git/index.lock; {plant}")).ok().await;
    });
}

#[test]
fn the_bit_is_not_set_in_another_worktrees_index() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("src/file", "");
        user.init_git().await;
        // The last one's metadata points back, from a protected folder.
        user.sh("git worktree add -q ~/side; mkdir .zed; git clone -q --bare . .zed/meta
                 git -C .zed/meta read-tree HEAD; git -C .zed/meta config core.bare false
                 mkdir c; git -C .zed/meta config core.worktree $PWD/c")
            .await;
        let state = user.path("~/.local/state/postern");
        let script = format!(
            "set -e; mkdir a b; echo gitdir: ../.git/worktrees/side > a/.git
             echo gitdir: ../.git > b/.git; echo gitdir: ../.zed/meta > c/.git
             for it in a b c; do ln -s {state:?} $it/src; done"
        );
        let output = user.run("", &script).run().await;
        assert!(
            ["a/src", "b/src", "c/src"].iter().all(|it| output.stderr.contains(it)),
            "{output:?}"
        );
        let all = format!("{SKIPPED}; GIT_DIR=.zed/meta {SKIPPED}; cd ~/side; {SKIPPED}");
        assert_eq!(user.sh(&all).await, "");
    });
}
