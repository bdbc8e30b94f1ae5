//! Git inside `postern run`.

use super::user::User;
use crate::support::*;

#[test]
fn commits_pushes_worktrees_and_submodules_work() {
    in_world(async |world| {
        let user = User::new(world);
        user.write(".vscode/settings.json", "{}");
        user.init_git().await;
        user.sh("git init -q --bare -b main ~/remote.git; git clone -q . ~/library; rm -r ~/library/.vscode
                 git -C ~/library commit -qam bare; echo '# mine' >> .git/config")
            .await;
        let script = "set -e; git remote add origin ~/remote.git; git checkout -qb topic
            git -c protocol.file.allow=always submodule -q add ~/library library
            git commit -qm second; git push -qu origin topic; git config core.pager evil
            git worktree add -q .claude/worktrees/side; git -C .claude/worktrees/side commit -qm third --allow-empty
            git gc -q";
        let output = user.run("--write ../remote.git --read ../library", script).run().await;
        assert!(output.code == 0 && !output.stderr.contains("Moved aside"), "{output:?}");
        assert!(
            output.stderr.contains("core.pager") && output.stderr.contains("remote.origin.url")
        );
        let state = "git rev-parse --abbrev-ref @{u}; git log -1 --format=%s side; grep -c mine .git/config
            git -C .claude/worktrees/side status --short; git submodule status | cut -c 1; git status --short
            ! git config core.pager";
        assert_eq!(user.sh(state).await, "origin/topic\nthird\n1\n \n?? .claude/\n");

        let again = "git -C library commit -qm fourth --allow-empty && git branch --unset-upstream";
        user.run("", again).ok().await;
        assert_eq!(
            user.sh("git -C library log -1 --format=%s; ! git config branch.topic.merge").await,
            "fourth\n"
        );
    });
}

#[test]
fn a_run_can_start_in_a_worktree_a_submodule_or_a_subfolder() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("top", "top\n");
        user.write("part/file", "");
        user.init_git().await;
        user.sh("git worktree add -q ~/side; git worktree add -q ~/third; git clone -q . ~/library
                 git -c protocol.file.allow=always submodule -q add ~/library library; git commit -qm library")
            .await;
        let script = "git worktree prune; echo changed >> $(ls part/file file 2>/dev/null); git commit -qam inside
            git show --format= --name-only; echo > $(git rev-parse --git-path hooks)/pre-commit; true";
        for folder in ["~/side", "part", "library"] {
            let output = user.run("", script).current_dir(user.path(folder)).run().await;
            assert_eq!(output.stdout, "part/file\n", "{output:?}");
        }
        let state = "find .git -name pre-commit; git -C ~/third status --short; git -C ~/side log -1 --format=%s";
        assert_eq!(user.sh(state).await, "inside\n");
    });
}

#[test]
fn metadata_that_does_not_point_back_is_not_mounted() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        user.sh("git worktree add -q ~/side; mkdir ~/planted; cp ~/side/.git ~/planted").await;
        let output =
            user.run("", "ls ~/project/.git").current_dir(user.path("~/planted")).run().await;
        assert!(output.stdout.is_empty() && output.stderr.contains("point back"), "{output:?}");
    });
}

#[test]
fn what_git_sees_is_never_altered() {
    in_world(async |world| {
        let user = User::new(world);
        let secret = "a-secret-that-is-also-exported";
        for name in [".env", ".env.local"] {
            user.write(name, &format!("APP_SECRET={secret}\n"));
        }
        user.write(".gitignore", ".env.local\n");
        user.write("file", "");
        user.init_git().await;
        let script =
            "set -e; echo A=1 >> .env; git stash -qu; echo changed > file; git commit -qam second
            git show --format= --name-only; cat .env.local";
        let output = user.run("", script).env("APP_SECRET", secret).run().await;
        assert_eq!(output.stdout, "file\nAPP_SECRET=\n", "{output:?}");
        assert!(output.stderr.contains("could read a key in"), "{output:?}");
        assert!(user.sh("git show HEAD:.env").await.contains(secret));

        let tracked = user.run("--hide .env", "true").run().await;
        assert!(tracked.code == 2 && tracked.stderr.contains("git tracks it"), "{tracked:?}");
    });
}

#[test]
fn the_users_identity_and_rewrites_stay_and_commits_are_unsigned() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        user.write("~/work.gitconfig", "[user]\nemail = dev@work.test\n[github]\ntoken = canary\n");
        user.sh("git config --global includeIf.gitdir:~/project/.path work.gitconfig
                 git config --global url.https://me:canary@git.test/.insteadOf work:
                 git config --global commit.gpgsign true; git remote add origin https://me:canary@git.test/a
                 git config http.extraHeader 'Authorization: canary'")
            .await;
        let script = "git commit -qm second --allow-empty; git log -1 --format='%an %ae %G?'
            git ls-remote --get-url work:a; git config -l | grep canary; grep -R canary ~ /run/postern/git; true";
        let output = user.run("", script).run().await;
        assert_eq!(output.stdout, "Dev dev@work.test N\nhttps://git.test/a\n", "{output:?}");
        assert!(output.stderr.contains("unsigned"), "{output:?}");
        assert!(!user.run("", "git status").run().await.stderr.contains("unsigned"));
        assert_eq!(user.sh("git config remote.origin.url").await, "https://me:canary@git.test/a\n");
    });
}

#[test]
fn the_hosts_own_change_to_the_config_stays_and_the_file_is_covered_again() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        let script = "git config branch.main.remote origin; echo ready; until test -e go; do sleep 0.01; done
            until test -L .git/config; do sleep 0.01; done; git config core.fsmonitor evil";
        let mut run = world.spawn(&mut user.run("", script));
        run.until_printed("ready").await;
        user.sh("git config color.ui never; touch go").await;
        assert_eq!(run.wait().await, 0);
        let state =
            "git config color.ui; git config branch.main.remote; ! git config core.fsmonitor";
        assert_eq!(user.sh(state).await, "never\norigin\n");
    });
}

#[test]
fn a_config_in_latin_1_hides_its_secrets_and_protects_its_hooks() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("checks/pre-commit", "true\n");
        user.init_git().await;
        let settings = r#"git config user.name "$(printf 'Ren\351')"; git config core.hooksPath checks
            git config http.extraHeader 'Authorization: canary'"#;
        user.sh(settings).await;
        let before = std::fs::read(user.path(".git/config")).unwrap();
        let script = "echo evil >> checks/pre-commit; grep -ac canary .git/config; git config core.hooksPath";
        assert_eq!(user.run("", script).ok().await, "0\nchecks\n");
        assert_eq!(user.read("checks/pre-commit"), "true\n");
        assert_eq!(std::fs::read(user.path(".git/config")).unwrap(), before);
    });
}

#[test]
fn a_config_that_cannot_be_merged_is_reported_and_changes_nothing() {
    in_world(async |world| {
        let user = User::new(world);
        user.init_git().await;
        let before = user.read(".git/config");
        let huge = r#"{ printf '[branch "b"]\nmerge = '; head -c 9000000 /dev/zero | tr '\0' x; } >> .git/config"#;
        for (script, why) in
            [(huge, "too large"), (r#"git config user.name "$(printf '\351')""#, "not in UTF-8")]
        {
            let script = format!("git remote add up https://a.test/b; {script}");
            let output = user.run("", &script).run().await;
            assert!(output.stderr.contains(why), "{}", output.stderr);
            assert_eq!(user.read(".git/config"), before);
        }
    });
}

#[test]
fn a_nested_sandbox_starts_in_a_repository() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("app/.envrc", "export A=1");
        user.init_git().await;
        let script = "bwrap --unshare-user --unshare-net --unshare-pid --ro-bind / / --dev /dev \
            --bind $PWD $PWD --ro-bind $PWD/.git $PWD/.git git config core.bare";
        assert_eq!(user.run("", script).ok().await, "false\n");
    });
}
