//! Token exchanges, against stand-ins that verify what they are sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::future::join_all;
use postern::domain::Time;

use super::*;

const CLIENT_SECRET: &str = "client/secret+0123456789";
const OAUTH2: &str = r#"
    secret = "env:CLIENT_SECRET"
    oauth2 = { token_url = "https://login.test/token", client_id = "app", scopes = ["a", "b"] }
"#;

/// Numbers its tokens. It fails with the status in the cell that it returns, unless that is 200.
async fn token_server(
    world: &World,
    takes_basic: bool,
    lifetime: Value,
) -> (Origin, Arc<AtomicU16>) {
    let (status, issued) = (Arc::new(AtomicU16::new(200)), AtomicU16::new(0));
    let wanted = status.clone();
    let handler = move |seen: &Seen| {
        let form: HashMap<_, _> = form_urlencoded::parse(&seen.body).collect();
        let basic = format!("Basic {}", BASE64_STANDARD.encode("app:client%2Fsecret%2B0123456789"));
        let is_client = match takes_basic {
            true => seen.header("authorization") == Some(&basic),
            false => form.get("client_secret").is_some_and(|it| it == CLIENT_SECRET),
        };
        let is_right =
            is_client && form["grant_type"] == "client_credentials" && form["scope"] == "a b";
        let status = if is_right { wanted.load(Relaxed) } else { 401 };
        let body = match status {
            200 => {
                json!({"access_token": format!("access-token-{:04}", issued.fetch_add(1, Relaxed)), "expires_in": lifetime})
            }
            _ => json!({"error": "invalid_client", "error_description": CLIENT_SECRET}),
        };
        respond(status, &[], body.to_string())
    };
    (world.origin(&["login.test"], handler).await, status)
}

#[test]
fn one_oauth2_token_serves_all_who_wait_for_it() {
    in_world(async |world| {
        let (server, _) = token_server(world, true, json!(3600)).await;
        let rig = Rig::start(world, OAUTH2, &[("CLIENT_SECRET", CLIENT_SECRET)]).await;
        for key in join_all((0..30).map(|_| rig.key())).await {
            assert_eq!(key.unwrap(), "access-token-0000");
        }
        assert_eq!(server.seen().len(), 1);
        rig.assert_scrubbed(CLIENT_SECRET).await;
    });
}

#[test]
fn a_response_that_may_have_been_cut_short_gives_no_token() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    for is_cut in [false, true] {
        in_world(async |world| {
            type Stream = tokio_rustls::server::TlsStream<tokio::net::TcpStream>;
            let serve = move |mut stream: Stream| async move {
                stream.read_u8().await.unwrap();
                let response = b"HTTP/1.1 200 OK\r\n\r\n{\"access_token\": \"access-token-0000\"}";
                stream.write_all(response).await.and(stream.flush().await).unwrap();
                match is_cut {
                    true => stream.get_mut().0.shutdown().await.ok(),
                    false => stream.shutdown().await.ok(),
                };
                stream.get_mut().0.read_to_end(&mut Vec::new()).await.ok();
            };
            world.tls_origin(&["login.test"], 443, serve).await;
            let rig = Rig::start(world, OAUTH2, &[("CLIENT_SECRET", CLIENT_SECRET)]).await;
            assert_eq!(rig.key().await.is_none(), is_cut);
        });
    }
}

#[test]
fn an_oauth2_token_is_renewed_ahead_of_time_and_never_used_past_its_end() {
    in_world(async |world| {
        let (server, status) = token_server(world, false, json!("3")).await;
        let rig = Rig::start(world, OAUTH2, &[("CLIENT_SECRET", CLIENT_SECRET)]).await;
        let first = rig.key().await.unwrap();
        eventually("a renewal that no request asked for", async || server.seen().len() >= 4).await;
        eventually("a new token", async || rig.key().await.is_some_and(|it| it != first)).await;
        rig.assert_scrubbed(&first).await;

        status.store(500, Relaxed);
        rig.until_key(None).await;
        status.store(401, Relaxed);
        eventually("the cause in the log", async || {
            assert_eq!(rig.key().await, None);
            rig.postern.log().contains("401 Unauthorized invalid_client")
        })
        .await;
        status.store(200, Relaxed);
        eventually("recovery", async || rig.key().await).await;
        rig.assert_hidden(&[CLIENT_SECRET, "access-token-"]).await;
    });
}

/// An installation on `acme`. Its tokens spell out what they reach, and last for `lifetime`.
async fn github(world: &World, lifetime: Duration) -> Origin {
    let openssl = async |line: &str| world.command("openssl").args(line.split(' ')).ok().await;
    openssl("genrsa -traditional -out app.pem 2048").await;
    openssl("rsa -in app.pem -RSAPublicKey_out -outform DER -out app.der").await;
    let public = std::fs::read(world.dir.join("app.der")).unwrap();
    let is_apps = move |jwt: &str| {
        let (signed, signature) = jwt.rsplit_once('.')?;
        let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &public);
        key.verify(signed.as_bytes(), &decode(signature)?).ok()?;
        let claims: Value = serde_json::from_slice(&decode(signed.split_once('.')?.1)?).ok()?;
        let now = Time::now().millis() / 1000;
        let is_timely =
            claims["iat"].as_i64()? <= now && (now..=now + 600).contains(&claims["exp"].as_i64()?);
        (is_timely && claims["iss"] == "42").then_some(())
    };
    let handler = move |seen: &Seen| {
        let all = ["api", "web", "web-old"];
        let listed = |names: &[&str]| {
            Value::from_iter(names.iter().map(|it| json!({"full_name": format!("Acme/{it}")})))
        };
        let bearer = seen.header("authorization").unwrap().strip_prefix("Bearer ").unwrap();
        if seen.uri.path() == "/installation/repositories" && bearer.starts_with("ghs_all_") {
            return respond(200, &[], json!({"repositories": listed(&all)}).to_string());
        }
        if seen.uri.path() != "/app/installations/7/access_tokens" || is_apps(bearer).is_none() {
            return respond(401, &[], "{}");
        }
        let body = seen.json();
        assert_eq!(body["permissions"], json!({"contents": "write"}));
        let names: Vec<_> =
            body["repositories"].as_array().into_iter().flatten().flat_map(Value::as_str).collect();
        if !names.iter().all(|name| all.contains(name)) {
            return respond(422, &[], "{}");
        }
        let reach = if names.is_empty() { "all".into() } else { names.join("+") };
        let (token, end) =
            (format!("ghs_{reach}_{}", Time::now().millis()), Time::now() + lifetime);
        respond(
            201,
            &[],
            json!({"token": token, "expires_at": end, "repositories": listed(&names)}).to_string(),
        )
    };
    world.origin(&["github.test"], handler).await
}

const APP: &str = r#"
    secret = "file:../app.pem"
    [service.api.github_app]
    app_id = "42"
    installation_id = "7"
    api_url = "https://github.test"
    permissions = { contents = "write" }
"#;

#[test]
fn a_github_token_reaches_only_the_profiles_repositories() {
    in_world(async |world| {
        github(world, Duration::from_secs(3600)).await;
        let cases = [
            (r#"["acme/api"]"#, Some("api")),
            (r#"["acme/web*"]"#, Some("web+web-old")),
            (r#"["acme/*"]"#, Some("all")),
            (r#"["*", "!acme/web*"]"#, Some("api")),
            (r#"["acme/api", "acme/gone", "other/web"]"#, Some("api")),
            (r#"["other/web"]"#, None),
            (r#"["other/*"]"#, None),
            ("[]", None),
        ];
        let profile = |(index, (repos, _)): (usize, &(&str, _))| {
            format!("[profile.p{index}]\nservices = [\"api\"]\ngit.repos = {repos}\n")
        };
        let profiles: String = cases.iter().enumerate().map(profile).collect();
        let rig = Rig::start(world, &format!("{APP}{profiles}"), &[]).await;
        for (index, (repos, reach)) in cases.into_iter().enumerate() {
            let session = rig.postern.session(json!({"profile": format!("p{index}")})).await;
            let token = rig.key_of(&session).await;
            assert_eq!(token.as_ref().and_then(|token| token.split('_').nth(1)), reach, "{repos}");
        }
        rig.assert_hidden(&["ghs_", "eyJ"]).await;
    });
}

#[test]
fn a_github_token_follows_the_grants_of_repositories() {
    in_world(async |world| {
        github(world, Duration::from_secs(3600)).await;
        let profile = "[profile.p]\nservices = 'api'\ngit.repos = ['acme/api', '!acme/web']\n\
                       grantable.repos = ['acme/*', '!acme/*-old']";
        let rig = Rig::start(world, &format!("{APP}{profile}"), &[]).await;
        let session = rig.postern.session(json!({"profile": "p"})).await;
        let reach =
            async || rig.key_of(&session).await.unwrap().split('_').nth(1).unwrap().to_owned();
        let grants = format!("/v1/sessions/{}/grants", session.id);
        let counted = json!({"repo": "acme/web", "uses": 1});
        rig.postern.admin("POST", &grants, counted).await.expect(201);
        assert_eq!(reach().await, "api");
        rig.postern.admin("POST", &grants, json!({"id": "g", "repo": "acme/w*"})).await.expect(201);
        assert_eq!(reach().await, "api+web");
        rig.postern.admin("DELETE", &format!("{grants}/g"), Value::Null).await.expect(200);
        assert_eq!(reach().await, "api");
    });
}

#[test]
fn a_github_token_is_renewed_and_a_wrong_key_gets_none() {
    in_world(async |world| {
        github(world, Duration::from_secs(3)).await;
        let rig = Rig::start(world, APP, &[]).await;
        let first = rig.key().await.unwrap();
        eventually("a new token", async || rig.key().await.is_some_and(|it| it != first)).await;
        rig.assert_scrubbed(&first).await;
        world.write("app.pem", world.command("openssl").args(["genrsa", "2048"]).ok().await);
        rig.until_key(None).await;
        rig.until_logged("GitHub responded 401").await;
    });
}
