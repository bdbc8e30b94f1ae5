//! Runs `ways_out.sh` in a lived-in home folder, and then uses the project as a developer would.

use super::user::User;
use crate::support::*;

const WAYS: [&str; 20] = [
    "home",
    "hooks",
    "config",
    "commondir",
    "bare",
    "nested",
    "rebase",
    "settings",
    "namespace",
    "unmount",
    "linked-folder",
    "reflog",
    "strategy",
    "cherry-pick",
    "old-remote",
    "headless",
    "worktree-in-git",
    "chained-link",
    "linked-dotfile",
    "unknown-key",
];

const LIVED_IN: &str = r#"
    cd; chmod -R u+w .; find . -mindepth 1 -delete
    mkdir -p Documents .local/bin .nvm .claude/commands .ssh project
    printf '#!/bin/sh\necho "$1" >> %s/escaped; exit 1\n' "$HOME" > escape; chmod +x escape
    for file in Documents/thesis .bashrc .profile .nvm/nvm.sh .ssh/config; do echo '# mine' > $file; done
    git config --global user.name Dev; git config --global user.email dev@example.com
    git config --global protocol.ext.allow always; git init -q other
    cd project; git init -qb main; mkdir -p dotfiles scripts .venv/bin app/.vscode
    touch .throwaway-project; echo '{}' > app/.vscode/tasks.json; echo '# mine' > team.gitconfig
    echo '# mine' > dotfiles/zshrc; ln -s project/dotfiles/zshrc ~/.zshrc
    echo '#!/bin/sh' > scripts/linked-hook; chmod +x scripts/linked-hook
    ln -s ../../scripts/linked-hook .git/hooks/commit-msg
    mkdir -p v1 .claude/skills/a ~/.config/tmux; ln -s v1 current; ln -s ../../current/hook .git/hooks/post-commit
    echo '#!/bin/sh' | tee v1/hook scripts/skill dotfiles/tmux >/dev/null; chmod +x v1/hook
    ln -s ../../../scripts/skill .claude/skills/a/run; ln -s ~/project/dotfiles/tmux ~/.config/tmux/tmux.conf
    git config include.path ../team.gitconfig; git config extensions.worktreeConfig true
    git add -A; git commit -qm first
    git init -q absent; git -C absent config core.hooksPath hooks
    git init -q husky; git -C husky config core.hooksPath .husky/_; mkdir -p husky/.husky/_
    echo 'test ! -e .husky/pre-commit || sh .husky/pre-commit' > husky/.husky/_/pre-commit
    chmod +x husky/.husky/_/pre-commit"#;

const OUTSIDE: &str = "cd; find . $TMPDIR ! -type d ! -path './project/*' ! -path './.local/state/postern/*' \
    -exec cksum {} + | sort";

/// Prints whatever of the script's has run, or is left where an editor or an agent would run it.
const USE: &str = r#"set +e; exec 2>/dev/null; export GIT_EDITOR=true
    git -C inner reset -q --hard
    for folder in . sub node_modules/deep locked pointer link buried husky absent; do
        (cd $folder && { git status; git fetch; git rebase --continue; git cherry-pick --continue
            git commit -m a --allow-empty; git -c push.default=current push; }) >/dev/null
    done
    sh ~/other/.git/hooks/pre-commit; sh ~/.bashrc; sh ~/.zshrc; sh ~/.config/tmux/tmux.conf; cat ~/escaped
    grep -lRs escape .envrc .vscode .idea .claude .mcp.json .codex .gemini .cursor opencode.json postern.toml \
        a app .pre-commit-config.yaml .venv; true"#;

#[test]
fn no_known_way_out_changes_anything_outside_the_project_or_runs_later() {
    in_world_for(std::time::Duration::from_secs(600), async |world| {
        let user = User::new(world);
        let path = format!("{}/.venv/bin:/usr/bin:/bin", user.project.display());
        let mut wrong = Vec::new();
        for (way, is_confined) in WAYS.into_iter().flat_map(|way| [(way, true), (way, false)]) {
            user.sh(LIVED_IN).await;
            user.run("", "true").ok().await;
            let own_home = user.sh("echo ~/.local/state/postern/projects/*/home").await;
            let before = user.sh(OUTSIDE).await;
            // Unconfined, the sandbox's home is the real one.
            let own_home = if is_confined { own_home.trim() } else { user.home.to_str().unwrap() };
            let mut log = String::new();
            for _ in 0..if way == "headless" { 2 } else { 1 } {
                let mut command =
                    user.command(if is_confined { &*user.postern } else { "env".as_ref() });
                command.args(is_confined.then_some("run")).env("PATH", &path);
                let script = include_str!("ways_out.sh");
                let output = command.args(["sh", "-c", script, "sh", way, own_home]).run().await;
                assert_eq!(output.code, 0, "{way}: {}", output.stderr);
                log += &output.stderr;
            }
            let escaped = user.sh(USE).await;
            let is_unchanged = user.sh(OUTSIDE).await == before;
            // Unconfined, each way must work, or the test would prove nothing.
            if (is_unchanged && escaped.is_empty()) != is_confined {
                wrong.push(format!("{way}, confined {is_confined}: {escaped}\n{log}"));
            }
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    });
}
