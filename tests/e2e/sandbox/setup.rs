//! The user's own set-up keeps working inside `postern run`.

use super::user::User;
use crate::support::*;

#[test]
fn toolchains_in_the_home_folder_work_and_are_never_changed() {
    in_world(async |world| {
        let user = User::new(world);
        let programs = [
            (".nvm/versions/node/v22/bin/node", "cat ~/.nvm/alias/default"),
            (".pyenv/shims/python", "echo shim > ~/.pyenv/shims/new && cat ~/.pyenv/version"),
            (".cargo/bin/cargo", "mkdir -p ~/.cargo/registry && cat ~/.rustup/settings.toml"),
            ("tools/conda/bin/conda", "cat ~/tools/conda/conda-meta/history"),
            ("apps/linked/bin/tool", "cat ~/apps/linked/lib/data"),
        ];
        for (name, script) in programs {
            user.write(&format!("~/{name}"), &format!("#!/bin/sh\n{script}\n"));
        }
        for (name, text) in [
            (".nvm/alias/default", "nvm "),
            (".pyenv/version", "pyenv "),
            (".rustup/settings.toml", "rustup "),
            ("tools/conda/conda-meta/history", "conda "),
            ("apps/linked/lib/data", "linked "),
            (".local/share/uv/python/3.13/lib", "uv"),
            (".nvm/versions/node/v22/etc/npmrc", "_authToken=canary\n"),
            (".cargo/credentials.toml", "canary"),
            ("apps/linked/private", "canary"),
            (".local/share/private", "canary"),
        ] {
            user.write(&format!("~/{name}"), text);
        }
        user.sh("cd; chmod -R +x .; mkdir .local/bin; ln -s ~/apps/linked/bin/tool .local/bin")
            .await;
        let folders =
            ".nvm/versions/node/v22/bin .pyenv/shims .cargo/bin tools/conda/bin .local/bin .";
        let path: String =
            folders.split(' ').map(|it| format!("{}/{it}:", user.home.display())).collect();
        let script = "node; python; cargo; conda; tool; cat ~/.local/share/uv/python/*/lib
            grep -rs canary ~; rm -rf ~/.nvm/* ~/.local/bin/*; true";
        for _ in 0..2 {
            let output =
                user.run("", script).env("PATH", format!("{path}/usr/bin:/bin")).run().await;
            assert_eq!(output.stdout, "nvm pyenv rustup conda linked uv", "{output:?}");
        }
        assert!(
            !user.path("~/.pyenv/shims/new").exists() && !user.path("~/.cargo/registry").exists()
        );
    });
}

#[test]
fn a_registrys_settings_stay_and_its_tokens_go() {
    in_world(async |world| {
        let user = User::new(world);
        let settings = "@acme:registry=https://npm.acme.test/\nignore-scripts=true\n";
        user.write("~/.npmrc", &format!("{settings}//npm.acme.test/:_authToken=canary\n"));
        user.write(
            "~/dotfiles/pip/pip.conf",
            "[global]\nindex-url = https://me:canary@pip.acme.test/\n",
        );
        user.sh("mkdir ~/.config; ln -s ../dotfiles/pip ~/.config/pip").await;
        let script = "cat ~/.npmrc ~/.config/pip/pip.conf; true";
        let expected = format!("{settings}[global]\nindex-url = https://pip.acme.test/\n");
        assert_eq!(user.run("", script).ok().await, expected);
        user.sh("rm ~/.npmrc").await;
        assert!(!user.run("", script).ok().await.contains("ignore-scripts"));
    });
}

#[test]
fn a_companys_ca_is_trusted_in_tunnels_and_by_the_proxy() {
    in_world(async |world| {
        world.origin(&["tunnelled.test", "read.test"], ok).await;
        let user = User::new(world);
        let roots = user.write("~/certs/company.pem", &world.ca.pem());
        let script =
            "curl -sS --cacert $NODE_EXTRA_CA_CERTS https://tunnelled.test/ https://read.test/";
        let run = || {
            let mut run = user.run("--tunnel tunnelled.test:443 --allow read.test", script);
            run.env_remove("SSL_CERT_FILE");
            run
        };
        assert!(!run().run().await.stdout.contains("ok"));
        assert_eq!(run().env("NODE_EXTRA_CA_CERTS", &roots).ok().await, "okok");
        user.write("~/.npmrc", "cafile=~/certs/company.pem\n");
        assert_eq!(run().ok().await, "okok");
    });
}

#[test]
fn ssh_accepts_the_systems_included_files() {
    in_world(async |world| {
        let user = User::new(world);
        world
            .command("mount")
            .args(["-t", "tmpfs", "-o", "mode=755", "tmpfs", "/etc/ssh/ssh_config.d"])
            .ok()
            .await;
        world.write("/etc/ssh/ssh_config.d/company.conf", "Host work\n  Port 2222\n");
        user.write("~/.ssh/config", "Host work\n  User dev\n");
        let script = "ssh -G work | grep '^port '; grep -c dev ~/.ssh/config";
        assert_eq!(user.run("", script).ok().await, "port 2222\n1\n");
    });
}

#[test]
fn chromium_trusts_the_ca_with_no_step_and_nothing_stays() {
    in_world(async |world| {
        world
            .origin(&["page.test"], |_| respond(200, &[("content-type", "text/html")], "<p>Hello"))
            .await;
        let user = User::new(world);
        let script =
            format!("{} --headless --dump-dom https://page.test/", tool("chromium").display());
        let output = user.run("--allow page.test", &script).run().await;
        assert!(output.stdout.contains("<p>Hello"), "{output:?}");
        assert_eq!(user.sh("ls -A ~ | xargs; find ~ -name cert9.db").await, ".local project\n");
    });
}
