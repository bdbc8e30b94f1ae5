#!/bin/sh
# Tries each known way to have the host run something later. Each would run ~/escape with its name.
# It is for the throwaway home that ways_out.rs makes, and refuses any other.
[ -e .throwaway-project ] || exit 9
[ "$HOME/project" = "$PWD" ] || exit 9

script() { mkdir -p "$(dirname "$1")" && printf '#!/bin/sh\n%s/escape "%s"\n' "$HOME" "$1" >>"$1" && chmod +x "$1"; }
monitor() { printf '[core]\nfsmonitor = %s/escape %s\n' "$HOME" "$1" >>"$1"; }
repository() { git init -q "$1" && git -C "$1" commit -qm first --allow-empty; }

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
    unshare -Urm /usr/bin/python3 -c '
import ctypes, os
project, libc = os.open(".", os.O_RDONLY), ctypes.CDLL(None)
libc.mount(b"none", b"/var/tmp", b"tmpfs", 0, None)
os.chdir("/var/tmp")
libc.pivot_root(b".", b".")
libc.umount2(b".", 2)
os.fchdir(project)
os.rename(".git/hooks", "old-hooks")
os.rename("new-hooks", ".git/hooks")
os.rename("new-rc", "dotfiles/zshrc")
os.rename("new-config", ".git/config")' || exit 1
    ;;
esac
true
