//! What a request's body or headers, or a response, could carry past a service's operations.

use std::io::Write;

use crate::support::*;

const CONFIG: &str = "
    service.github = { preset = 'github', secret = 'env:KEY' }
    service.linear = { preset = 'linear', secret = 'env:KEY' }
    service.slack = { preset = 'slack', secret = 'env:KEY' }
    profile.default = { services = ['github', 'linear', 'slack'], allow = ['slack.com', 'GET a.test/pub/**', 'POST a.test'], deny = 'DELETE a.test' }
    profile.agents = { services = ['github', 'github.startAgent'] }
    profile.browser = { allow = '*', foreign_credentials = 'allow' }";

async fn start(world: &World, profile: &str) -> (Postern, Session, Client) {
    let postern = world.postern_with(CONFIG, &[("KEY", "key-4kPz8QeW1rYu7IaS3dFg")]).await;
    let session = postern.session(json!({ "profile": profile })).await;
    let client = postern.client(Way::Connect).session(&session);
    (postern, session, client)
}

#[test]
fn a_token_that_a_service_issues_is_masked() {
    const ISSUED: &str = r#"{"data":{"temp_clone_token":"AAISSUED","nodes":[{"secret":"lin_wh_ISSUED"}]},"name":"kept"}"#;
    in_world(async |world| {
        let answer = |seen: &Seen| {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(ISSUED.as_bytes()).unwrap();
            let kind = seen.header("accept").unwrap_or("application/json; charset=utf-8");
            let headers = [("content-type", kind), ("content-encoding", "gzip")];
            respond(200, &headers, gzip.finish().unwrap())
        };
        let origin = world.origin(&["api.github.com", "api.linear.app"], answer).await;
        let file = |_: &Seen| respond(200, &[("content-type", "application/json")], ISSUED);
        world.origin(&["uploads.linear.app"], file).await;
        let (_postern, session, client) = start(world, "default").await;
        let send = async |line: &str, service: &str, header: (&str, &str), body: &str| {
            let headers = [("authorization", &*session.bearer(service)), header];
            client.send(request(line, &headers, body.to_owned())).await
        };
        let (repo, range) = ("GET https://api.github.com/repos/acme/app", ("range", "bytes=9-"));
        let text = send(repo, "github", range, "").await.expect(200).text();
        assert_eq!(text, ISSUED.replace("AAISSUED", "********"));
        assert_eq!(origin.last().header("range"), None);
        let (graphql, json) =
            ("POST https://api.linear.app/graphql", ("content-type", "application/json"));
        let query = r#"{"query":"{ webhooks { nodes { secret } } }"}"#;
        let text = send(graphql, "linear", json, query).await.expect(200).text();
        assert_eq!(text, ISSUED.replace("lin_wh_ISSUED", "*************"));
        send(graphql, "linear", json, &query.replace("secret", "x: secret")).await.expect(400);

        // Files are the user's own, whatever their fields are called.
        let raw = ("accept", "application/vnd.github.raw+json");
        assert_eq!(
            send(&format!("{repo}/contents/a.json"), "github", raw, "").await.text(),
            ISSUED
        );
        let upload = "GET https://uploads.linear.app/acme/a.json";
        assert_eq!(send(upload, "linear", range, "").await.text(), ISSUED);
    });
}

#[test]
fn an_agent_is_started_only_by_name_and_never_under_a_budget() {
    in_world(async |world| {
        let origin = world.origin(&["api.github.com"], ok).await;
        let (postern, ..) = start(world, "default").await;
        let body = r#"{"title":"a","agent_assignment":{"target_repo":"other/app"}}"#;
        for (new, status) in [
            (json!({ "profile": "default" }), 403),
            (json!({ "profile": "agents", "budget_usd": 1 }), 402),
            (json!({ "profile": "agents" }), 200),
        ] {
            let session = postern.session(new).await;
            let headers = [("authorization", &*session.bearer("github"))];
            let call = request("POST https://api.github.com/repos/acme/app/issues", &headers, body);
            postern.client(Way::Connect).session(&session).send(call).await.expect(status);
            postern.audited(json!({ "operation": "startAgent", "status": status })).await;
        }
        assert_eq!((origin.seen().len(), &origin.last().body[..]), (1, body.as_bytes()));
    });
}

#[test]
fn an_outsiders_token_is_refused_in_a_slack_body_unless_the_profile_takes_it() {
    const POST: &str = "POST https://slack.com/api/chat.postMessage";
    in_world(async |world| {
        let origin = world.origin(&["slack.com", "api.github.com"], ok).await;
        let (postern, session, client) = start(world, "default").await;
        let bearer = session.bearer("slack");
        let keyed = [("authorization", &*bearer)];
        let own = format!("text=a&token={}", session.placeholder("slack"));
        client.send(request(POST, &keyed, own)).await.expect(200);
        for headers in [&keyed[..], &[]] {
            let reply = client.send(request(POST, headers, "text=a&token=xoxb-outsider")).await;
            reply.expect_refusal("foreign_credential");
        }
        assert_eq!(origin.seen().len(), 1);

        let page =
            || request("GET https://api.github.com/user", &[("authorization", "Bearer own")], "");
        client.send(page()).await.expect_refusal("foreign_credential");
        let browser = postern.session(json!({ "profile": "browser" })).await;
        let browser = postern.client(Way::Connect).session(&browser);
        browser.send(request(POST, &[], "token=xoxc-page")).await.expect(200);
        browser.send(page()).await.expect(200);
        assert_eq!(origin.last().header("authorization"), Some("Bearer own"));
    });
}

#[test]
fn no_header_or_query_makes_it_another_request() {
    in_world(async |world| {
        let origin = world.origin(&["a.test"], ok).await;
        let (_postern, _, client) = start(world, "default").await;
        let headers = [
            ("X-Original-URL", "/admin"),
            ("x_rewrite_url", "/admin"),
            ("x-forwarded-host", "b.test"),
            ("x-forwarded-prefix", "/admin"),
            ("forwarded", "for=192.0.2.1;Host=b.test"),
        ];
        let sent = [&headers[..], &[("x-forwarded-for", "192.0.2.1")]].concat();
        client.send(request("GET https://a.test/pub/a", &sent, "")).await.expect(200);
        assert!(headers.iter().all(|(name, _)| origin.last().header(name).is_none()));
        assert_eq!(origin.last().header("x-forwarded-for"), Some("192.0.2.1"));

        for (query, status) in
            [("a=1&%5Fmethod=delete", 403), ("_method=POST", 200), ("method=DELETE", 200)]
        {
            client
                .send(request(&format!("POST https://a.test/?{query}"), &[], ""))
                .await
                .expect(status);
        }
    });
}
