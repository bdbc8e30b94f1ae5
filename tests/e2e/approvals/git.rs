//! Unmodified git, and merges through GitHub's two APIs.

use super::*;
use crate::policy::forge::TOKEN;
use crate::policy::git::{ADD_5_MIB, Agent};

const CONFIG: &str = r#"
[service.github]
preset = "github"
secret = "env:TOKEN"

[profile.default]
services = ["github", "github.graphql"]
git = { repos = ["acme/*"], push = ["agent/**"] }
ask = { services = ["github.mergePull", "github.mergePull.graphql"], push = ["main"], repos = ["other/*"] }
"#;

async fn agent(world: &World, timeout: &str) -> Agent {
    Agent::with_config(world, &[CONFIG, timeout].concat()).await
}

#[test]
fn a_push_waits_and_goes_through_with_its_pack() {
    in_world(async |world| {
        let agent = agent(world, LONG_WAIT).await;
        for version in ["HTTP/1.1", "HTTP/2"] {
            let before = agent.forge.refs().await;
            let head = agent.sh(&format!("{ADD_5_MIB}; git rev-parse HEAD")).await.ok();
            let push = format!("git -c http.version={version} push -q origin HEAD:main");
            let (pushed, ()) = tokio::join!(agent.sh(&push), async {
                agent.postern.until_held(1).await;
                let approval = agent.postern.asked().await;
                let summary =
                    format!("push to main in acme/app at github.com ({before:.7}..{head:.7})");
                assert_eq!(approval["summary"], summary);
                assert_eq!(approval["request"]["refs"][0]["new"], head.trim());
                assert_eq!(agent.forge.refs().await, before);
                agent.postern.answer("once").await;
            });
            pushed.ok();
            assert_eq!(agent.forge.refs().await, format!("{} refs/heads/main\n", head.trim()));
        }
    });
}

#[test]
fn a_push_is_approved_for_its_refs_and_commits_alone() {
    in_world(async |world| {
        let agent = agent(world, NO_WAIT).await;
        let (postern, before) = (&agent.postern, agent.forge.refs().await);
        let asked = "remote: Postern: a person has been asked to approve this";
        agent.refused("git push origin HEAD:main", asked).await;
        let approved = postern.answer("once").await;

        agent.refused("git push origin :main", asked).await;
        let deletion = postern.asked().await;
        assert!(deletion["summary"].as_str().unwrap().starts_with("delete main in acme/app"));
        for other in ["git commit-tree -p HEAD -m Other HEAD^{tree}", "echo agent/x HEAD"] {
            agent.refused(&format!("git push origin $({other}):refs/heads/main"), asked).await;
        }
        agent.refused("git push origin HEAD:main HEAD:release", "is not allowed").await;
        assert_eq!(agent.forge.refs().await, before);
        assert_eq!(postern.state_of(id_of(&approved)).await, "approved");

        agent.sh("git push -q origin HEAD:main").await.ok();
        assert_ne!(agent.forge.refs().await, before);
        postern.decide(id_of(&deletion), "deny").await.expect(200);
        let again = "git commit -qm More --allow-empty; git push origin HEAD:main";
        agent.refused(again, "a person has denied it").await;
    });
}

#[test]
fn refs_that_are_allowed_do_not_push_the_one_that_is_not_out_of_the_summary() {
    in_world(async |world| {
        let agent = agent(world, NO_WAIT).await;
        let allowed = String::from_iter((1..=7).map(|n| format!(" HEAD:refs/heads/agent/{n}")));
        agent.refused(&format!("git push origin{allowed} HEAD:main"), "has been asked").await;
        let summary = agent.postern.asked().await["summary"].to_string();
        assert!(summary.starts_with("\"push to main, ") && summary.contains("3 more"), "{summary}");
    });
}

#[test]
fn git_is_told_of_a_repository_that_waits_and_gets_it_for_the_session() {
    in_world(async |world| {
        let agent = agent(world, NO_WAIT).await;
        let clone = "git clone -q https://github.com/other/app.git ../other";
        agent.refused(clone, "remote: Postern: a person has been asked").await;
        let approval = agent.postern.answer("session").await;
        assert_eq!(approval["grants"], json!([{ "repo": "other/app" }]));
        assert_eq!(approval["kind"], "repo");
        agent.sh(clone).await.ok();
    });
}

#[test]
fn one_merge_is_approved_and_passes_git_push_for_that_request_alone() {
    in_world(async |world| {
        let agent = agent(world, NO_WAIT).await;
        let (postern, api) = (&agent.postern, &agent.forge.api);
        let rest = |number| format!("gh api -X PUT repos/acme/app/pulls/{number}/merge");
        let graphql = |number| {
            let mutation = format!("mergePullRequest(input: {{pullRequestId: \"PR_{number}\"}})");
            format!("gh api graphql -f query='mutation {{ {mutation} {{ clientMutationId }} }}'")
        };
        let asked = "a person has been asked";
        for (first, second, summary) in [
            (
                rest(1),
                rest(2),
                "github.mergePull: PUT https://api.github.com/repos/acme/app/pulls/1/merge",
            ),
            (
                graphql(1),
                graphql(2),
                "github.mergePull.graphql, mergePullRequest: POST https://api.",
            ),
        ] {
            let sent = api.seen().len();
            agent.refused(&first, asked).await;
            let approval = postern.answer("once").await;
            assert!(approval["summary"].as_str().unwrap().starts_with(summary), "{approval}");
            assert_eq!(approval["kind"], "operation");
            agent.refused(&second, asked).await;
            postern.answer("deny").await;
            agent.sh(&first).await.ok();
            assert!(api.last().header("authorization").unwrap().ends_with(TOKEN));
            agent.refused(&first, "a person has").await;
            for approval in postern.pending().await {
                postern.decide(id_of(&approval), "deny").await.expect(200);
            }
            assert_eq!(api.seen().len(), sent + 1);
        }
        agent.refused("git push origin HEAD:main", asked).await;
    });
}
