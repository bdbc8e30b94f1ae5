//! What GitHub and Slack let a body do beyond its operation.

use serde_json::json;

use super::*;

const POLICY: &str = "
    service.gh = { preset = 'github', secret = 'env:A' }
    service.slack = { preset = 'slack', secret = 'env:A' }
    profile.everyday.services = ['gh', 'gh.review', 'gh.anyMutation', 'slack']
    profile.named.services = ['gh', 'gh.review', 'gh.anyMutation', 'gh.startAgent']
    profile.strict = { allow = '*', foreign_credentials = 'deny' }
    service.open = { hosts = 'open.test', foreign_credentials = 'allow' }";
const JSON: (&str, &str) = ("content-type", "application/json");

/// Each case is a request to GitHub's API, its body, and whether it starts an agent.
#[track_caller]
fn assert_starts(cases: &[(&str, String, bool)]) {
    let config = config(POLICY);
    for (line, body, starts) in cases {
        let request = format!("{} +gh", line.replace(' ', " https://api.github.com"));
        let decide = |it| word(&decide_reading(&permissions(&config, it), &request, JSON, body).1);
        let (everyday, named) = (decide("everyday"), decide("named"));
        if *starts {
            assert_eq!(
                [everyday, named],
                ["not_allowed gh.startAgent", "swap gh.startAgent"],
                "{body}"
            );
        } else {
            assert!(everyday.starts_with("swap") && everyday == named, "{everyday}: {body}");
        }
    }
}

#[test]
fn no_rest_call_starts_an_agent_unless_that_is_granted() {
    let (issues, comments) = ("POST /repos/a/b/issues", "POST /repos/a/b/issues/1/comments");
    let comment = |text: &str| json!({ "body": text }).to_string();
    assert_starts(&[
        (issues, r#"{"title":"a","agent_assignment":{}}"#.into(), true),
        (issues, r#"{"agent\u005fassignment":{},"title":"a"}"#.into(), true),
        (issues, r#"{"assignees":["a","copilot-swe-agent[bot]"],"assignees":[]}"#.into(), true),
        ("PATCH /repos/a/b/issues/1", r#"{"assignee":"Copilot"}"#.into(), true),
        ("POST /repos/a/b/issues/1/assignees", r#"{"assignees":[{"login":"codex"}]}"#.into(), true),
        ("POST /repos/a/b/pulls/1/requested_reviewers", r#"{"reviewers":["x[bot]"]}"#.into(), true),
        ("POST /repos/a/b/pulls/1/reviews", r#"{"comments":[{"body":"@claude go"}]}"#.into(), true),
        ("POST /agents/repos/a/b/tasks", "{}".into(), true),
        (comments, comment("Please,\n_@Copilot_, fix it"), true),
        (comments, comment("&#64;co&#x70;ilot."), true),
        (comments, comment("<p>&#64copilot fix</p>"), true),
        (comments, comment("<p>&nbsp@co&#x70ilot</p>"), true),
        (comments, comment("@copilot&#97 go"), true),
        (comments, comment(r"@openai\-code\-agent go"), true),
        (
            issues,
            r#"{"assignees":[{"login":"me","name":"x"},"copilot-swe-agent[bot]"]}"#.into(),
            true,
        ),
        (issues, r#"{"a":1,"b":null , "c" : true,"assignees":[{"name":"codex"}]}"#.into(), true),
        ("POST /repos/a/b/issues/1/assignees", r#"["Copilot"]"#.into(), true),
        (issues, r#"{"labels":[{"color":"f00"},"copilot"],"milestone":1}"#.into(), false),
        ("POST /repos/a/b/pulls/1/reviews", r#"{"comments":[{"path":"codex"}]}"#.into(), false),
        (
            comments,
            comment("Copilot, a@copilot.test, @copilot/sdk, @copilots, agent_assignment"),
            false,
        ),
        (
            issues,
            r#"{"title":"Copilot","labels":["copilot"],"assignees":["octocat"]}"#.into(),
            false,
        ),
        ("POST /repos/a/b/issues/1/labels", r#"["copilot"]"#.into(), false),
        ("DELETE /repos/a/b/issues/1/assignees", r#"{"assignees":["Copilot"]}"#.into(), false),
        ("PUT /repos/a/issues/contents/issues/a", comment("@copilot"), false),
    ]);
    let permissions = permissions(&config(POLICY), "everyday");
    let form = ("content-type", "application/x-www-form-urlencoded");
    for (query, body) in [("?assignees[]=Copilot", "{}"), ("", "assignees[]=Copilot")] {
        let request = format!("POST https://api.github.com/repos/a/b/issues{query} +gh");
        assert_eq!(word(&decide_reading(&permissions, &request, form, body).1), "bad_request");
    }
}

#[test]
fn no_mutation_starts_an_agent_unless_that_is_granted() {
    let case = |field: &str, variables: serde_json::Value, starts| {
        let query = format!("mutation {{ {field} {{ id }} }}");
        ("POST /graphql", json!({ "query": query, "variables": variables }).to_string(), starts)
    };
    let input = json!({ "a": { "agentAssignment": {} } });
    assert_starts(&[
        case("createIssue(input: {agentAssignment: $a})", json!({}), true),
        case("updateIssue(input: $a)", input.clone(), true),
        case("updateIssue(input: $a)", input.to_string().into(), true),
        case(
            "updateIssue(input: {assigneeIds: [$title]})",
            json!({ "title": "BOT_kgDOC9w8XQ" }),
            true,
        ),
        case(
            r#"replaceActorsForAssignable(input: {actorLogins: "\u0043opilot"})"#,
            json!(null),
            true,
        ),
        case(r#"addComment(input: {body: """@copilot go"""})"#, json!(null), true),
        case("requestCopilotCodeReview(input: $a)", json!(null), true),
        case(
            "createIssue(input: $a)",
            json!({ "a": { "title": "BOT_TOKEN", "assigneeIds": "U_kg" } }),
            false,
        ),
        (
            "POST /graphql",
            json!({ "query": r#"{ user(login: "Copilot") { id } }"# }).to_string(),
            false,
        ),
    ]);
}

#[test]
fn a_token_is_found_in_every_form_of_a_slack_body() {
    let (form, parts) = ("application/x-www-form-urlencoded", "multipart/form-data; boundary=b");
    let part = |name: &str, value: &str| {
        format!("--b\r\nContent-Disposition: form-data; {name}\r\n\r\n{value}\r\n--b--\r\n")
    };
    let permissions = permissions(&config(POLICY), "everyday");
    for (label, body, is_foreign) in [
        (form, "text=a&token=other".into(), true),
        (form, "token=own&+%74oken[]=other".into(), true),
        ("text/plain", "a=1;token=other".into(), true),
        (JSON.1, r#"{"tok\u0065n":"other"}"#.into(), true),
        (parts, part("name=\"token\"", "other"), true),
        (parts, part("\r\n name=token", "other"), true),
        (parts, part("name*=utf-8''%74oken", "other"), true),
        (parts, part("name=token", "\r\nother"), true),
        (parts, part("name=token", "other").replacen("\r\n", "\r\t ", 1), true),
        ("application/json, a/b", r#""&token=other&""#.into(), true),
        (JSON.1, String::new(), false),
        (form, "token=own&text=token%3Dother&my_token=a".into(), false),
        (JSON.1, r#"{"text":"https://a.test/?a&token=x","blocks":[{"token":"x"}]}"#.into(), false),
        (parts, part("name=\"token\"", "own") + &part("name=a; filename=token", "&token=x"), false),
    ] {
        let request = "POST https://slack.com/api/chat.postMessage?token=own +slack";
        let found = word(&decide_reading(&permissions, request, ("content-type", label), &body).1);
        let expected = if is_foreign { "foreign_credential" } else { "swap" };
        assert_eq!(found, format!("{expected} slack.chat.postMessage"), "{body}");
    }
    let with_breaks = |it: &str| part("name=token", "other").replace("\r\n", it) + "\r\n\r\n";
    for (label, body) in [
        (parts, with_breaks("\n")),
        (parts, with_breaks("\r")),
        (JSON.1, "\u{feff}{\"token\":\"other\"}".into()),
        (JSON.1, r#"{"token":"other",}"#.into()),
    ] {
        let request = "POST https://slack.com/api/chat.postMessage +slack";
        let found = word(&decide_reading(&permissions, request, ("content-type", label), &body).1);
        assert_eq!(found, "bad_request", "{body}");
    }
}

#[test]
fn a_profiles_foreign_credentials_replace_the_services() {
    let config =
        config(&format!("{POLICY}\nprofile.child.extends = 'strict'\nprofile.any.allow = '*'"));
    assert_decisions(&permissions(&config, "any"), "GET https://open.test/ +foreign => forward");
    assert_decisions(
        &permissions(&config, "child"),
        "GET https://open.test/ +foreign => foreign_credential",
    );
}

#[test]
fn a_compressed_form_is_not_inspected() {
    let (config, facts) =
        (config(POLICY), facts("POST https://slack.com/api/chat.postMessage +slack"));
    let Verdict::Inspect(Inspection::Scope(scope)) =
        evaluate(&permissions(&config, "everyday"), &facts)
    else {
        panic!("the body is not read");
    };
    for (kind, is_read) in
        [("application/x-www-form-urlencoded", false), ("text/plain", false), (JSON.1, true)]
    {
        let head = http::Request::post("/").header("content-encoding", "gzip").header(JSON.0, kind);
        assert_eq!(
            scope.read(&head.body(()).unwrap().into_parts().0, b"{}", true).is_ok(),
            is_read,
            "{kind}"
        );
    }
}

#[test]
fn no_wider_operation_or_override_sheds_a_mask() {
    let config = config(
        "profile.all.services = ['api']
        profile.wide.services = ['api.rest']
        [service.api]
        hosts = 'api.test'
        secret = 'env:A'
        operations.create = { request = 'POST /runners', issues = '/token' }
        operations.list = 'GET /runners'
        operations.rest = '/**'",
    );
    let decide = |profile, line: &str, method_override: Option<http::Method>| {
        let facts = Facts {
            method_override,
            ..facts(&format!("{} +api", line.replace(' ', " https://api.test")))
        };
        word(&evaluate(&permissions(&config, profile), &facts))
    };
    assert_eq!(decide("all", "POST /runners", None), "swap api.create");
    assert_eq!(decide("wide", "GET /runners", None), "swap api.rest");
    for refused in [
        decide("wide", "POST /runners", None),
        decide("all", "POST /Runners", None),
        decide("all", "GET /runners", Some(http::Method::POST)),
    ] {
        assert!(!refused.starts_with("swap"), "{refused}");
    }
}
