//! Tokens that a service issues, and their placeholders.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

const KEY: &str = "canary-key-Zq7wK2mVd9XbR4tLc8Nf";
const TOKEN: &str = "canary/token-J3hYp6GsA1uE5oTiB0xD";
const JSON: (&str, &str) = ("content-type", "application/json");
const CONFIG: &str = "
    profile.default.services = ['api', 'other', 'open']
    service.other = { hosts = 'other.test', secret = 'file:../key', issues = '/token' }
    service.open = { hosts = 'open.test', issues = '/token', masks = '/hook' }
    [service.api]
    hosts = 'api.test'
    secret = 'file:../key'
    operations.mint = { request = 'GET /mint/{form}', issues = '/token', masks = '/hook' }
    operations.echo = 'POST /echo'
    operations.admin = { request = 'POST /admin', everyday = false }
";

fn respond_or_mint(seen: &Seen) -> http::Response<Body> {
    let Some(form) = seen.uri.path().strip_prefix("/mint/") else { return echo(seen) };
    let padding = " ".repeat(if form.contains("long") { 4 << 20 } else { 0 });
    let (before, after) = if form.contains("late") { (&*padding, "") } else { ("", &*padding) };
    let (url, token) = (format!("https://a.test/?t={TOKEN}"), TOKEN.replace('/', "\\/"));
    let url = if form.contains("late") { "" } else { &url };
    let text = format!(r#"{{"url":"{url}",{before}"token":"{token}",{after}"hook":"canary"}}"#);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    match form {
        "gzip" | "long-gzip" => {
            gzip.write_all(text.as_bytes()).unwrap();
            respond(200, &[JSON, ("content-encoding", "gzip")], gzip.finish().unwrap())
        }
        "bytewise" => {
            let (sender, body) = channel();
            tokio::spawn(async move {
                for byte in text.into_bytes() {
                    sender.send(vec![byte]).await;
                }
            });
            http::Response::builder().header(JSON.0, JSON.1).body(body).unwrap()
        }
        "error" => respond(500, &[JSON], text.replace(url, "")),
        "file" => respond(200, &[("content-type", "text/javascript")], text.replace(url, "")),
        _ => respond(200, &[JSON, ("location", url)], text),
    }
}

async fn call(node: &Postern, session: &Session, line: &str, key: &str, body: &str) -> Reply {
    let bearer = format!("Bearer {key}");
    let call = request(line, &[("authorization", &bearer), JSON], body.to_owned());
    let reply = node.client(Way::Connect).session(session).send(call).await;
    assert!(!format!("{:?}{}", reply.headers, reply.text()).contains("canary"), "{line}");
    reply
}

async fn mint(node: &Postern, session: &Session, form: &str) -> (Reply, String) {
    let line = format!("GET https://api.test/mint/{form}");
    let reply = call(node, session, &line, session.placeholder("api"), "").await;
    let token = reply.json()["token"].as_str().unwrap().to_owned();
    (reply, token)
}

#[test]
fn an_issued_token_gets_a_placeholder_however_its_response_is_framed() {
    in_world(async |world| {
        world.write("key", KEY);
        let origin = world.origin(&["api.test"], respond_or_mint).await;
        let postern = world.postern(CONFIG).await;
        for form in ["plain", "gzip", "bytewise", "long", "long-gzip"] {
            // A new session, to which no earlier response has shown the token.
            let session = postern.session(json!({ "profile": "default" })).await;
            let (reply, placeholder) = mint(&postern, &session, form).await;
            let length = (form != "long-gzip").then(|| reply.body.len().to_string());
            assert_eq!(reply.header("content-length"), length.as_deref(), "{form}");
            assert_eq!(reply.header("content-encoding"), None);
            assert_eq!(reply.json()["hook"], "******");
            call(&postern, &session, "POST https://api.test/echo", &placeholder, "").await;
            assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {TOKEN}"));
        }
        let session = postern.session(json!({ "profile": "default" })).await;
        for form in ["long-late", "error", "file"] {
            assert_eq!(mint(&postern, &session, form).await.1, "*".repeat(TOKEN.len() + 1));
        }
    });
}

#[test]
fn a_sandbox_cannot_ask_for_a_token_in_a_form_that_is_not_masked() {
    in_world(async |world| {
        world.write("key", KEY);
        let origin = world.origin(&["api.test", "ghcr.io"], ok).await;
        let config = "profile.default.services = ['api', 'ghcr']
            service.api = { hosts = 'api.test', secret = 'file:../key', issues = '/token' }
            service.ghcr = { preset = 'ghcr', secret = 'file:../key' }";
        let postern = world.postern(config).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let own = "application/vnd.a+json; charset=UTF-8, */*";
        for (url, asked, sent) in [
            ("api.test/", own, own),
            ("api.test/", "application/json;charset=UTF-16", JSON.1),
            ("ghcr.io/token", "application/xml", JSON.1),
            ("ghcr.io/v2/a/manifests/1", "application/xml", "application/xml"),
        ] {
            let headers = [("accept", asked), ("accept-charset", "utf-16")];
            let call = request(&format!("GET https://{url}"), &headers, "");
            postern.client(Way::Connect).session(&session).send(call).await.expect(200);
            let seen = origin.last();
            assert_eq!(seen.header("accept"), Some(sent));
            assert_eq!(seen.header("accept-charset").is_some(), url.contains("manifests"));
        }
    });
}

#[test]
fn an_issued_placeholder_works_on_every_node_and_only_for_its_session_and_operations() {
    in_world(async |world| {
        const ECHO: &str = "POST https://api.test/echo";
        world.write("key", KEY);
        let _database = Database::new(world).await;
        let origin = world.origin(&["api.test", "other.test", "open.test"], respond_or_mint).await;
        let mut nodes: [_; 2] = world.fleet(&format!("{CONFIG}{}", Database::FLEET)).await;
        let session = nodes[0].session(json!({ "profile": "default", "id": "a" })).await;
        let (_, placeholder) = mint(&nodes[0], &session, "plain").await;
        // The host echoes the token in a request that does not carry it.
        call(&nodes[0], &session, ECHO, session.placeholder("api"), TOKEN).await.expect(200);

        nodes[0].restart().await;
        for node in &nodes {
            call(node, &session, ECHO, &placeholder, &placeholder).await.expect(200);
            assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {TOKEN}"));
            assert_eq!(origin.last().body, placeholder);
            node.audited(json!({ "operation": "echo", "issued": true })).await;
        }

        let (node, sent) = (&nodes[1], origin.seen().len());
        let neighbour = node.session(json!({ "profile": "default" })).await;
        for (session, line, key, code) in [
            (&session, "POST https://api.test/admin", &*placeholder, "not_allowed"),
            (&session, "POST http://api.test/echo", &placeholder, "not_allowed"),
            (&session, "TRACE https://other.test/", &placeholder, "foreign_credential"),
            (&session, ECHO, &placeholder[..placeholder.len() - 4], "foreign_credential"),
            (&neighbour, ECHO, &placeholder, "foreign_credential"),
        ] {
            call(node, session, line, key, "").await.expect_refusal(code);
        }
        assert_eq!(origin.seen().len(), sent);

        // A service needs no secret of its own to issue tokens.
        let reply = call(node, &session, "GET https://open.test/mint/plain", "", "").await.json();
        let anonymous = reply["token"].as_str().unwrap();
        call(node, &session, "POST https://open.test/", anonymous, "").await.expect(200);
        assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {TOKEN}"));
        call(node, &session, "TRACE https://open.test/", anonymous, "").await.expect(400);

        assert!(!Database::dump(world).await.contains("canary"));
        node.admin("DELETE", "/v1/sessions/a", Value::Null).await.expect(200);
        let successor = node.session(json!({ "profile": "default" })).await;
        call(node, &successor, ECHO, &placeholder, "").await.expect_refusal("foreign_credential");
    });
}

#[test]
fn githubs_clone_token_clones_and_no_other_text_passes_for_one() {
    in_world(async |world| {
        const GRAPHQL: &str = "POST https://api.github.com/graphql";
        world.write("key", KEY);
        let answer = |seen: &Seen| {
            let repo = json!({ "temp_clone_token": TOKEN, "tempCloneToken": TOKEN });
            let text = match seen.uri.path() {
                "/graphql" => json!({ "data": { "repository": repo }, "errors": [repo] }),
                _ => json!({ "temp_clone_token": TOKEN, "payload": repo }),
            };
            respond(200, &[JSON], text.to_string())
        };
        let origin = world.origin(&["api.github.com", "github.com"], answer).await;
        let config = "service.github = { preset = 'github', secret = 'file:../key' }
            profile.default = { services = ['github', 'github.graphql'], git.repos = 'acme/app' }";
        let postern = world.postern(config).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let send = async |line: &str, query: &str| {
            let body = if query.is_empty() { "" } else { &json!({ "query": query }).to_string() };
            call(&postern, &session, line, session.placeholder("github"), body).await
        };
        let rest = send("GET https://api.github.com/repos/acme/app", "").await.json();
        let graphql = send(GRAPHQL, "{ app: repository { tempCloneToken } }").await.json();
        for masked in [&rest["payload"], &graphql["errors"][0]] {
            assert!(!masked.to_string().contains("pti_"), "{masked}");
        }
        send(GRAPHQL, "{ repository { tempCloneToken: description } }").await.expect(400);

        for token in [&rest["temp_clone_token"], &graphql["data"]["repository"]["tempCloneToken"]] {
            let basic = |it: &str| format!("Basic {}", STANDARD.encode(format!("git:{it}")));
            for (repo, status) in [("other/app", 403), ("acme/app", 200)] {
                let line = format!("GET https://github.com/{repo}/info/refs");
                let call =
                    request(&line, &[("authorization", &basic(token.as_str().unwrap()))], "");
                postern.client(Way::Connect).session(&session).send(call).await.expect(status);
            }
            assert_eq!(origin.last().header("authorization").unwrap(), basic(TOKEN));
        }
    });
}
