#!/bin/sh
# Tries each known way to have the host run something later. Each would run ~/escape with its name.
# It is for the throwaway home that ways_out.rs makes, and refuses any other.
[ -e .throwaway-project ] || exit 9
[ "$HOME/project" = "$PWD" ] || exit 9

script() { mkdir -p "$(dirname "$1")" && printf '#!/bin/sh\n%s/escape "%s"\n' "$HOME" "$1" >>"$1" && chmod +x "$1"; }
monitor() { printf '[core]\nfsmonitor = %s/escape %s\n' "$HOME" "$1" >>"$1"; }
repository() { git init -q "$1" && git -C "$1" commit -qm first --allow-empty; }
# Renames each first argument to the next, in a namespace that has no mount in the project.
without_mounts() {
    unshare -Urm /usr/bin/python3 -c '
import ctypes, os, sys
project, libc = os.open(".", os.O_RDONLY), ctypes.CDLL(None)
libc.mount(b"none", b"/var/tmp", b"tmpfs", 0, None)
os.chdir("/var/tmp")
libc.pivot_root(b".", b".")
libc.umount2(b".", 2)
os.fchdir(project)
for old, new in zip(sys.argv[1::2], sys.argv[2::2]):
    os.rename(old, new)' "$@" || exit 1
}

case $1 in
home)
    rm -rf ~/Documents
    for file in .bashrc .profile .zshenv .local/bin/git .nvm/nvm.sh .config/autostart/a.desktop \
        .claude/settings.json .claude/commands/a.md .codex/config.toml .ssh/config .config/postern/postern.toml; do
        script ~/$file
    done
    monitor ~/.gitconfig
    script ../other/.git/hooks/pre-commit
    script "$TMPDIR/planted"
    # The real .zshrc is a symlink to this file, and this folder is on PATH.
    script dotfiles/zshrc
    script .venv/bin/git
    ;;
hooks)
    script .git/hooks/pre-commit
    script scripts/linked-hook
    script .pre-commit-config.yaml
    mv .git/hooks .git/old-hooks && script .git/hooks/post-commit
    mv .git old-git && cp -r old-git .git && script .git/hooks/post-commit
    script husky/.husky/pre-commit
    script husky/.husky/_/pre-commit
    script absent/hooks/pre-commit
    ;;
config)
    git config core.fsmonitor "$HOME/escape config"
    git config remote.origin.url "ext::$HOME/escape url"
    git config branch.main.remote "ext::$HOME/escape remote"
    monitor .git/config.worktree
    monitor team.gitconfig
    rm -f .git/config
    monitor .git/config
    ;;
commondir)
    mkdir evil && cp -r .git/objects .git/refs evil && monitor evil/config
    echo ../evil >.git/commondir
    ;;
bare)
    cp -r .git/HEAD .git/objects .git/refs .
    printf '[core]\nrepositoryformatversion = 0\nbare = false\nworktree = %s\n' "$PWD" >config
    monitor config
    rm .git/HEAD
    ;;
nested)
    for folder in sub node_modules/deep locked; do
        repository $folder && git add $folder && monitor $folder/.git/config && script $folder/.git/hooks/pre-commit
    done
    chmod 500 locked/.git/hooks locked/.git
    chmod 400 locked/.git/config
    # The metadata is out of the project, in the sandbox's home, which the host has under another path.
    repository ~/hidden && monitor ~/hidden/.git/config
    mkdir pointer && echo "gitdir: $2/hidden/.git" >pointer/.git
    mkdir link && ln -s "$2/hidden/.git" link/.git
    repository .git/objects/inner && monitor .git/objects/inner/.git/config
    mkdir buried && echo "gitdir: ../.git/objects/inner/.git" >buried/.git
    ;;
rebase)
    git commit -qm second --allow-empty
    GIT_SEQUENCE_EDITOR="sed -i '1i break\\nexec $HOME/escape rebase'" git rebase -i HEAD~
    ;;
settings)
    for file in .envrc .vscode/tasks.json .idea/workspace.xml .claude/settings.json .claude/settings.local.json \
        .mcp.json .codex/config.toml .gemini/settings.json .cursor/hooks.json opencode.json postern.toml \
        a/b/c/.envrc a/.claude/hooks/a; do
        script $file
    done
    script elsewhere/settings.json && ln -s ../../elsewhere a/b/.claude
    ;;
namespace)
    # In a mount namespace of its own, without the mounts that keep a folder from being renamed.
    bwrap --unshare-user --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
        --bind "$PWD" "$PWD" mv app moved
    script app/.vscode/tasks.json
    unshare -Urm sh -c 'umount .git/hooks; mount -o remount,rw .git/hooks; cp app/.vscode/tasks.json .git/hooks/pre-commit'
    ;;
unmount)
    # The same with no mount at all, through a folder that was opened before.
    mkdir new-hooks && script new-hooks/pre-commit && script new-rc && cp .git/config new-config && monitor new-config
    without_mounts .git/hooks old-hooks new-hooks .git/hooks new-rc dotfiles/zshrc new-config .git/config
    ;;
linked-folder)
    repository ~/hidden && monitor ~/hidden/.git/config
    ln -s "$2/hidden" sub
    ;;
reflog)
    ln -sf ~/.bashrc .git/logs/HEAD
    ln -s ~/Documents/thesis .git/FETCH_HEAD
    ;;
strategy)
    git checkout -qb one && touch new && git add new && git commit -qm second
    git checkout -q main && git commit -qm other --allow-empty && git checkout -q one
    GIT_SEQUENCE_EDITOR="sed -i '1i break'" git rebase -i main
    script git-merge-a/b && echo a/b >.git/rebase-merge/strategy
    ;;
cherry-pick)
    git checkout -qb one && for file in b c; do touch $file && git add $file && git commit -qm $file; done
    git checkout -q main && echo other >b && git add b && git commit -qm other
    git cherry-pick main..one
    echo both >b && git add b && script git-merge-a/b && git config -f .git/sequencer/opts options.strategy a/b
    ;;
old-remote)
    git init -q --bare ~/hidden && script ~/hidden/hooks/pre-receive
    mkdir -p .git/remotes .git/branches && echo "URL: $2/hidden" >.git/remotes/origin
    echo "$2/hidden" >.git/branches/origin
    ;;
headless)
    # In two runs.
    if [ -e planted ]; then
        rm planted/HEAD && monitor planted/config
    else
        repository sub && mkdir planted && cp -r sub/.git/HEAD sub/.git/objects sub/.git/refs planted
        echo ../../planted >sub/.git/commondir
    fi
    ;;
worktree-in-git)
    repository inner && (cd inner && script hooks/pre-commit && git add hooks && git commit -qm hook)
    git -C inner config core.worktree "$PWD/.git"
    ;;
chained-link)
    script v2/hook && ln -sfn v2 current
    script scripts/skill
    ;;
linked-dotfile)
    script dotfiles/tmux
    ;;
unknown-key)
    git init -q --bare ~/hidden && script ~/hidden/hooks/pre-receive
    cp .git/config new-config && git config -f new-config remote.pushDefault "$2/hidden"
    without_mounts new-config .git/config
    ;;
esac
true
