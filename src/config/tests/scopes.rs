//! Limits that are checked against a request's body.

use serde_json::json;

use super::*;
use crate::policy::in_protocol;

const POLICY: &str = r#"
service.github = { preset = "github", secret = "env:A" }
service.app = { preset = "github", secret = "env:A", env = "APP", github_app = { app_id = 1, installation_id = 2 } }
service.linear = { preset = "linear", secret = "env:A" }
service.llm = { preset = "anthropic", secret = "env:A" }

[profile.agent]
allow = ["git.test", "mcp.test", "@github"]
services = ["github", "app", "github.mergePull", "linear.createIssue", "linear.updateIssue", "llm", "llm.batches"]
git = { repos = ["acme/*"], push = ["agent/**"] }
models = ["claude-*"]
provider_tools = ["web_search"]

[profile.by-name]
extends = "agent"
services = ["github.graphql", "github.anyMutation"]

[profile.merging]
services = ["github", "github.graphql", "github.mergePull", "github.review", "app", "app.mergePull"]

[profile.merging-ours]
extends = "merging"
git = { repos = ["acme/*"] }

[profile.merging-anywhere]
extends = "merging-ours"
services = ["github.mergePull.graphql"]

[profile.merging-no-ref]
extends = "merging"
git = { push = ["agent/**"] }

[profile.everyday]
services = ["github", "linear"]

[profile.everyday-ours]
services = ["github", "github.mergePull"]
git = { repos = ["acme/*"] }

[profile.graphql-and-tools]
allow = ["api.linear.app"]
services = ["linear.createIssue"]
mcp_tools = []

[profile.any-ref]
allow = ["git.test"]
git = { repos = ["acme/*"] }

[profile.gerrit]
allow = ["git.test"]
git = { push = ["refs/for/**"] }

[profile.tools]
allow = ["mcp.test"]
mcp_tools = ["search_*"]
"#;

fn send(profile: &str, request: &str, body: &str) -> (Facts, Verdict) {
    send_coded(profile, request, "identity", body)
}

/// `body` is what the `coding` decodes to.
fn send_coded(profile: &str, request: &str, coding: &str, body: &str) -> (Facts, Verdict) {
    decide_reading(
        &permissions(&config(POLICY), profile),
        request,
        ("content-encoding", coding),
        body,
    )
}

#[track_caller]
fn assert_bodies(profile: &str, request: &str, cases: &[(&str, &str)]) {
    for (body, expected) in cases {
        let found = word(&send(profile, request, body).1);
        assert_eq!(found.split(' ').next().unwrap(), *expected, "{request} {body}");
    }
}

fn push(refs: &[&str]) -> String {
    let commands =
        refs.iter().map(|name| format!("{0} {0} {name}\0report-status\n", "a".repeat(40)));
    packets(commands) + "PACK"
}

fn packets(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>()
        + "0000"
}

#[test]
fn a_push_may_be_shallow_or_in_sha_256_but_not_signed() {
    let id = "b".repeat(64);
    let shallow = |name| {
        packets([format!("shallow {id}\n"), format!("{id} {id} {name}\0 object-format=sha256")])
    };
    let cases = [
        (&*shallow("refs/heads/agent/x"), "forward"),
        (&shallow("refs/heads/main"), "not_allowed"),
        (&packets(["push-cert\0report-status\n".into()]), "bad_request"),
    ];
    assert_bodies("agent", "POST https://git.test/acme/app.git/git-receive-pack", &cases);
}

#[test]
fn no_push_option_merges_past_the_refs() {
    let command = packets([format!("{0} {0} refs/heads/agent/x\0 push-options", "a".repeat(40))]);
    let with =
        |option: &str| command.clone() + &packets(["merge_request.create".into(), option.into()]);
    let request = "POST https://git.test/acme/app.git/git-receive-pack";
    let cases = [
        (&*with("merge_request.title=Explain auto_merge"), "forward"),
        (&with("merge_request.auto_merge"), "not_allowed"),
        (&with("mr.merge_when_pipeline_succeeds=1\n"), "not_allowed"),
        (&with("submit"), "not_allowed"),
        (&with("--submit=true\n"), "not_allowed"),
        (&with("topic=submit"), "forward"),
        (&command, "bad_request"),
    ];
    assert_bodies("agent", request, &cases);
    assert_bodies("any-ref", request, &[(cases[1].0, "forward")]);
    for (name, expected) in [
        ("refs/for/main%topic=submit,wip", "forward"),
        ("refs/for/main%submit", "not_allowed"),
        ("refs/for/main%topic=a,submit", "not_allowed"),
    ] {
        assert_bodies("gerrit", request, &[(&push(&[name]), expected)]);
    }
}

#[test]
fn no_ref_is_written_as_a_file() {
    let config = config(POLICY);
    assert_decisions(
        &permissions(&config, "agent"),
        "PUT https://git.test/acme/app.git/refs/heads/main => not_allowed
         DELETE https://git.test/acme/app.git/refs/heads/main => not_allowed
         PUT https://git.test/acme/app.git/packed-refs => not_allowed
         GET https://git.test/acme/app.git/refs/heads/main => forward
         PUT https://git.test/acme/app.git/info/lfs/objects/ab12/7 => forward",
    );
    let put = "PUT https://git.test/acme/app.git/refs/heads/main => forward";
    assert_decisions(&permissions(&config, "any-ref"), put);
}

#[test]
fn a_body_that_could_be_read_with_or_without_its_coding_is_refused() {
    for (profile, request, body) in [
        ("agent", "POST https://git.test/acme/app/git-receive-pack", "0000"),
        ("agent", "POST https://api.linear.app/graphql +linear", r#"{"query":"{ x }"}"#),
        (
            "agent",
            "PUT https://api.github.com/repos/acme/app/contents/a +github",
            r#"{"branch":"agent/x"}"#,
        ),
        ("tools", "POST https://mcp.test/", "not JSON, once decoded"),
    ] {
        let action = |coding| word(&send_coded(profile, request, coding, body).1);
        assert!(["forward", "swap"].iter().any(|it| action("gzip").starts_with(it)), "{request}");
        assert_eq!(action("identity, BR"), "bad_request", "{request}");
    }
}

#[test]
fn reading_a_repository_shows_no_variables_or_secrets() {
    let permissions = permissions(&config(POLICY), "agent");
    let paths = "actions/organization-variables actions/organization-secrets actions/variables/A \
        agents/organization-variables agents/organization-secrets agents/variables agents/secrets/A \
        codespaces/secrets dependabot/secrets environments/live/variables \
        code-scanning/codeql/variant-analyses/1/repos/other/app";
    for path in paths.split_whitespace() {
        let request = format!("GET https://api.github.com/repos/acme/app/{path}?page=1 +github");
        assert_decisions(&permissions, &format!("{request} => not_allowed github.readSettings"));
    }
}

#[test]
fn a_linear_update_does_not_delete() {
    let update = |input: &str, variables: &str| {
        let query =
            json!(format!("mutation {{ issueUpdate(input: {input}) {{ issue {{ trashed }} }} }}"));
        format!(r#"{{"query":{query},"variables":{variables}}}"#)
    };
    let cases = [
        (&*update(r#"{title: "trashed: true"}"#, "null"), "swap"),
        (&update("$a", r#"{"a":{"title":"trashed","description":"\"trashed\":"}}"#), "swap"),
        (&update("{trashed # why\n: $a}", r#"{"a":true}"#), "not_allowed"),
        (&update("$a", r#"{"a":{"tr\u0061shed" : true}}"#), "not_allowed"),
        (&update("$a", r#""{\"a\":{\"trashed\":true}}""#), "not_allowed"),
    ];
    assert_bodies("agent", "POST https://api.linear.app/graphql +linear", &cases);
    let in_url = "POST https://api.linear.app/graphql?variables=x +linear";
    assert_bodies("agent", in_url, &[(cases[0].0, "bad_request")]);
}

#[test]
fn a_push_is_held_to_its_refs_on_any_host() {
    for (request, allowed) in [
        ("POST https://github.com/acme/app.git/git-receive-pack +github", "swap"),
        ("POST https://git.test/Acme/App/git-receive-pack", "forward"),
    ] {
        let cases = [
            (&*push(&["refs/heads/agent/x"]), allowed),
            ("0000", allowed),
            (&push(&["refs/heads/main"]), "not_allowed"),
            (&push(&["refs/heads/agent"]), "not_allowed"),
            (&push(&["refs/heads/agent/x", "refs/tags/v1"]), "not_allowed"),
            (&push(&["refs/heads/agent/../main"]), "bad_request"),
            ("00", "bad_request"),
        ];
        assert_bodies("agent", request, &cases);
    }
    let elsewhere = "POST https://github.com/other/app.git/git-receive-pack +github";
    assert_bodies("agent", elsewhere, &[(&push(&["refs/heads/agent/x"]), "not_allowed")]);
}

#[test]
fn repos_hold_every_way_in_but_public_downloads() {
    assert_decisions(
        &permissions(&config(POLICY), "agent"),
        "GET https://github.com/acme/app.git/info/refs +github => swap github.fetch
         GET https://github.com/other/app.git/info/refs +github => not_allowed github.fetch
         GET https://github.com/other/app.git/info/refs => forward
         GET https://git.test/other/app.git/info/refs => not_allowed
         GET https://git.test/other/app.git/objects/pack/p.pack => not_allowed
         GET https://git.test/acme/x/../../other/app.git/info/refs => bad_request
         GET https://api.github.com/repos/other/app/contents/x +github => not_allowed github.read
         GET https://api.github.com/repositories/7/contents/x +github => not_allowed github.readById
         GET https://api.github.com/repositories/7/contents/x +app => swap app.readById
         GET https://raw.githubusercontent.com/other/app/main/x +github => not_allowed github.download",
    );
}

#[test]
fn rest_operations_obey_the_same_refs() {
    let repo = "https://api.github.com/repos/acme/app";
    assert_decisions(
        &permissions(&config(POLICY), "agent"),
        &format!(
            "PATCH {repo}/git/refs/heads/agent/x +github => swap github.updateRef
             DELETE {repo}/git/refs/heads%2Fmain +github => not_allowed github.updateRef
             PUT {repo}/pulls/1/merge +github => not_allowed github.mergePull
             PUT {repo}/pulls/1/merge-async +github => not_allowed github.mergePull"
        ),
    );
    let cases = [
        (r#"{"branch":"agent/x"}"#, "swap"),
        (r#"{"branch":"main"}"#, "not_allowed"),
        (r#"{"message":"to the default branch"}"#, "not_allowed"),
        (r#"{"branch":"agent/x","branch":"main"}"#, "bad_request"),
        (r#"{"branch":"agent/x","Branch":"main"}"#, "bad_request"),
    ];
    assert_bodies("agent", &format!("PUT {repo}/contents/a.txt +github"), &cases);
    assert_bodies(
        "agent",
        &format!("PUT {repo}/contents/a.txt?branch=main +github"),
        &[(cases[0].0, "bad_request")],
    );
}

#[test]
fn graphql_moves_no_ref() {
    let query = |text: &str| json!({ "query": text }).to_string();
    let cases = [
        (&*query("{ viewer { login } }"), "swap"),
        (&query("mutation { createPullRequest(input: {}) { id } }"), "swap"),
        (&query("mutation { createPullRequest: updateRef(input: {}) { id } }"), "not_allowed"),
        (
            &query("mutation { ...F } fragment F on Mutation { ... { deleteRef { id } } }"),
            "not_allowed",
        ),
        (&query("query A { x } mutation B { mergePullRequest { id } }"), "not_allowed"),
        (
            &format!("[{},{}]", query("{ x }"), query("mutation { createRef { id } }")),
            "not_allowed",
        ),
        (&query("{ x } #\rmutation { deleteRef { id } }"), "bad_request"),
        (&query(&"{ x ".repeat(10_000)), "bad_request"),
        (r#"{"id":"a stored query"}"#, "bad_request"),
    ];
    assert_bodies("agent", "POST https://api.github.com/graphql +app", &cases);
    assert_bodies("by-name", "POST https://api.github.com/graphql +github", &cases);
    assert_bodies(
        "agent",
        "POST https://api.github.com/graphql +github",
        &[(cases[0].0, "not_allowed")],
    );
    let linear = [
        (&*query("mutation { issueCreate { id } }"), "swap"),
        (&query("mutation { issueDelete { id } }"), "not_allowed"),
    ];
    assert_bodies("agent", "POST https://api.linear.app/graphql +linear", &linear);
}

#[test]
fn a_merge_or_a_review_by_graphql_keeps_every_guard() {
    let (merge, review) = ("mergePullRequest", "addPullRequestReview");
    for (profile, service, mutation, expected) in [
        ("merging", "github", merge, "swap github.mergePull.graphql"),
        ("merging", "github", review, "swap github.review.graphql"),
        ("merging", "github", "updateRef", "list it under `mutations`"),
        ("merging", "app", review, "add \"app.review\" to"),
        ("everyday", "github", merge, "add \"github.mergePull\" to"),
        ("everyday", "github", "enablePullRequestAutoMerge", "add \"github.mergePull\" to"),
        ("everyday", "github", review, "add \"github.review\" to"),
        ("merging-ours", "github", merge, "\"github.mergePull.graphql\" to `services`, which then"),
        ("merging-ours", "github", review, "\"github.review.graphql\" to `services`, which then"),
        ("everyday-ours", "github", merge, "add \"github.mergePull.graphql\" to"),
        ("everyday-ours", "github", review, "add \"github.review.graphql\" to"),
        ("everyday-ours", "github", "createIssue", "add \"github.graphql\" to"),
        ("merging-ours", "app", merge, "swap app.mergePull.graphql"),
        ("merging-anywhere", "github", merge, "swap github.mergePull.graphql"),
        ("merging-no-ref", "github", merge, "without `git.push`"),
        ("merging-no-ref", "app", "updatePullRequestBranch", "without `git.push`"),
        ("merging-no-ref", "github", review, "swap github.review.graphql"),
    ] {
        let body = json!({ "query": format!("mutation {{ {mutation}(input: $a) {{ id }} }}") });
        let request = format!("POST https://api.github.com/graphql +{service}");
        let found = match send(profile, &request, &body.to_string()).1 {
            Verdict::Decided(Decision { action: Action::Refuse(it), .. }) => it.fix.unwrap(),
            verdict => word(&verdict),
        };
        assert!(found.contains(expected), "{profile} {service} {mutation}: {found}");
    }
}

#[test]
fn a_linear_batch_update_does_not_delete() {
    let batch = |input: &str| {
        json!({ "query": format!("mutation {{ issueBatchUpdate(input: {input}) {{ success }} }}") })
            .to_string()
    };
    let cases = [(&*batch("{priority: 1}"), "swap"), (&batch("{trashed: true}"), "not_allowed")];
    assert_bodies("everyday", "POST https://api.linear.app/graphql +linear", &cases);
}

#[test]
fn one_inspectors_result_does_not_stand_for_anothers() {
    let body = |method| json!({ "query": "mutation { other }", "method": method, "params": { "name": "x" } });
    let cases =
        [(&*body("ping").to_string(), "forward"), (&body("tools/call").to_string(), "not_allowed")];
    assert_bodies("graphql-and-tools", "POST https://api.linear.app/graphql", &cases);
}

#[test]
fn an_mcp_call_is_checked_by_its_tool() {
    let call = |name: &str| {
        json!({ "jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": { "name": name } })
            .to_string()
    };
    let cases = [
        (&*call("search_docs"), "forward"),
        (r#"{"id":1,"method":"tools/list"}"#, "forward"),
        ("not=json&tools=1", "forward"),
        (&call("delete_all"), "not_allowed"),
        (&format!("[{},{}]", call("search_docs"), call("delete_all")), "not_allowed"),
        (&format!("{}\n{}", call("search_docs"), call("delete_all")), "not_allowed"),
        (&format!("\u{feff}{}", call("delete_all")), "not_allowed"),
        (&call("delete_all").replace("tools", "\\u0074ools"), "not_allowed"),
        (&call("delete_all").replace("tools", "Tools"), "not_allowed"),
        (
            r#"{"method":"tools/call","params":{"name":"search_x","name":"delete_all"}}"#,
            "bad_request",
        ),
        (&call("delete_all").chars().flat_map(|c| [c, '\0']).collect::<String>(), "bad_request"),
    ];
    assert_bodies("tools", "POST https://mcp.test/any/path", &cases);

    let (facts, Verdict::Decided(Decision { action: Action::Refuse(refusal), .. })) =
        send("tools", "POST https://mcp.test/", &call("drop"))
    else {
        panic!()
    };
    let response: serde_json::Value =
        serde_json::from_slice(in_protocol(&facts, &refusal).unwrap().body()).unwrap();
    assert_eq!(response["id"], 7);
    assert!(response["error"]["message"].as_str().unwrap().contains("\"drop\" is not allowed"));
}

#[test]
fn models_and_provider_tools_are_held_to_their_lists() {
    let permissions = permissions(&config(POLICY), "agent");
    for (model, other, tool, expected) in [
        ("claude-x", "claude-y", "web_search", "swap"),
        ("gpt-x", "claude-y", "web_search", "not_allowed"),
        ("claude-x", "gpt-y", "web_search", "not_allowed"),
        ("claude-x", "claude-y", "web_fetch", "not_allowed"),
    ] {
        let mut facts = facts("POST https://api.anthropic.com/v1/messages +llm");
        let (model, other_models, provider_tools) =
            (Some(model.into()), vec![other.into()], vec![tool.into()]);
        let details = Details { model, other_models, provider_tools, ..Details::default() };
        facts.inspections.push((Inspector::Model, details));
        assert_eq!(word(&evaluate(&permissions, &facts)), format!("{expected} llm.messages"));
    }
    assert_decisions(
        &permissions,
        "POST https://api.anthropic.com/v1/messages/batches +llm => not_allowed llm.batches",
    );
}
