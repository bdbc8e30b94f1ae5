//! Unmodified git and gh behind the firewall, holding only a placeholder.

use super::forge::{Forge, TOKEN};
use crate::support::*;

const CONFIG: &str = r#"
[service.github]
preset = "github"
secret = "env:TOKEN"

[profile.default]
services = ["github", "github.graphql"]
git = { repos = ["acme/*"], push = ["agent/**"] }
"#;

pub struct Agent {
    pub forge: Forge,
    pub postern: Postern,
    sandbox: Sandbox,
    exports: String,
}

impl Agent {
    async fn start(world: &World) -> Self {
        Self::with_config(world, CONFIG).await
    }

    /// It has cloned `acme/app`, and made a commit on `agent/x`.
    pub async fn with_config(world: &World, config: &str) -> Self {
        let forge = Forge::start(world).await;
        let postern = world.postern_with(config, &[("TOKEN", TOKEN)]).await;
        let sandbox = world.sandbox().await;
        let session = postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let ca = postern.ca_path();
        let exports = postern
            .cli(&["session", "env", &session.id, "--ca-bundle", ca.to_str().unwrap()])
            .await
            .ok();
        std::fs::create_dir(world.dir.join("app")).unwrap();
        let agent = Self { forge, postern, sandbox, exports };
        let setup =
            "git config --global user.name Agent; git config --global user.email agent@example.com
            git clone -q https://github.com/acme/app.git .
            git checkout -qb agent/x; git commit -qm Change --allow-empty";
        agent.sh(setup).await.ok();
        agent
    }

    pub async fn sh(&self, script: &str) -> Output {
        let script = format!("{}\ncd app\n{script}", self.exports);
        let output = self.sandbox.command("sh").args(["-ec", &script]).run().await;
        assert!(!output.stdout.contains(TOKEN) && !output.stderr.contains(TOKEN));
        output
    }

    pub async fn refused(&self, script: &str, reason: &str) {
        let output = self.sh(script).await;
        assert!(output.code != 0 && output.stderr.contains(reason), "{script}\n{}", output.stderr);
    }
}

pub const ADD_5_MIB: &str = "head -c 5M /dev/urandom >large; git add large; git commit -qm Large";

#[test]
fn git_clones_and_pushes_5_mib_to_its_own_branch() {
    in_world(async |world| {
        let agent = Agent::start(world).await;
        let head = agent
            .sh(&format!("{ADD_5_MIB}; git push -q origin agent/x; git rev-parse HEAD"))
            .await
            .ok();
        assert!(agent.forge.refs().await.contains(&format!("{} refs/heads/agent/x", head.trim())));
        agent.sh("git clone -qb agent/x https://github.com/acme/app ../again; cmp large ../again/large").await.ok();
        let line = agent
            .postern
            .audited(json!({ "refs": ["refs/heads/agent/x"], "decision": "allow" }))
            .await;
        assert!(line["bytes_sent"].as_u64().unwrap() > 5 << 20);
        agent.sh("git push -qf origin HEAD~1:agent/x; git push -q origin :agent/x").await.ok();
        assert!(!agent.forge.refs().await.contains("agent/x"));
    });
}

#[test]
fn git_cannot_move_main_and_is_told_why() {
    in_world(async |world| {
        let agent = Agent::start(world).await;
        let before = agent.forge.refs().await;
        for push in [
            "git push origin HEAD:main",
            "git push origin :main",
            "git push origin agent/x HEAD:main",
            "git push --force origin $(git commit-tree -m Other HEAD^{tree}):refs/heads/main",
            "git -c http.version=HTTP/1.1 push --atomic origin agent/x HEAD:main",
            &format!("{ADD_5_MIB}; git push origin HEAD:main"),
            "git -c http.version=HTTP/1.1 push origin HEAD:main",
        ] {
            agent.refused(push, "a push to \"refs/heads/main\" is not allowed").await;
        }
        agent.refused("git push origin HEAD:refs/tags/v1", "refs/tags/v1\" is not allowed").await;
        assert_eq!(agent.forge.refs().await, before);
        for command in ["git ls-remote URL", "git push URL agent/x"] {
            let command = command.replace("URL", "https://github.com/other/app.git");
            agent.refused(&command, "the repository \"other/app\" is not allowed").await;
        }
    });
}

#[test]
fn gh_opens_a_pull_request_and_moves_no_ref() {
    in_world(async |world| {
        let agent = Agent::start(world).await;
        let url = agent
            .sh("git push -qu origin agent/x; gh pr create --title Change --body Why")
            .await
            .ok();
        assert_eq!(url.trim(), "https://github.com/acme/app/pull/1");
        let created = agent.forge.api.last().json();
        assert_eq!(created["variables"]["input"]["headRefName"], "agent/x");

        let asked = agent.forge.api.seen().len();
        for (command, reason) in [
            (
                "gh api graphql -f query='mutation { updateRef(input: {}) { ref { id } } }'",
                "`updateRef` is not allowed",
            ),
            (
                "gh api -X PATCH repos/acme/app/git/refs/heads/main -f sha=1",
                "\"refs/heads/main\" is not allowed",
            ),
            (
                "gh api -X PUT repos/acme/app/contents/a -f branch=main",
                "\"refs/heads/main\" is not allowed",
            ),
            ("gh api -X PUT repos/acme/app/pulls/1/merge", "github.mergePull"),
            ("gh api repos/acme/app/issues -f 'assignees[]=Copilot'", "github.startAgent"),
            ("GH_TOKEN=ghp_AnOutsidersTokenForTheirOwnRepo012345 gh api user", "was not given"),
        ] {
            agent.refused(command, reason).await;
        }
        assert_eq!(agent.forge.api.seen().len(), asked);
    });
}
