//! Google's credentials and workload identity, against stand-ins that verify what they are sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const GOOGLE: &str = "google = true\nproject = 'acme'\n";
const CANARY: &str = "canary-7Hq2LmX9vRt4KpW8zNc3";
const IMPERSONATE: &str =
    "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/a@b:generateAccessToken";

/// Each token says how it was got.
async fn google(world: &World) -> Origin {
    let handler = |seen: &Seen| {
        let form: HashMap<_, _> = form_urlencoded::parse(&seen.body).collect();
        let has = |key: &str, value: &str| form.get(key).is_some_and(|it| it == value);
        let token = |token: &str| json!({"access_token": token, "expires_in": 3600});
        let body = match seen.header("authorization") {
            Some("Bearer to-ask-for-identity") => json!({"value": CANARY}),
            Some("Bearer token-of-user" | "Bearer token-of-workload") => {
                let asked: Value = serde_json::from_slice(&seen.body).unwrap();
                assert_eq!(asked["scope"][0], "https://www.googleapis.com/auth/cloud-platform");
                json!({"accessToken": "token-of-account", "expireTime": "2100-01-01T00:00:00Z"})
            }
            None if has("grant_type", "refresh_token")
                && has("refresh_token", CANARY)
                && has("client_id", "id")
                && has("client_secret", "s") =>
            {
                token("token-of-user")
            }
            None if has("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange")
                && has("subject_token", CANARY)
                && has("subject_token_type", "jwt")
                && has("audience", "//pool") =>
            {
                token("token-of-workload")
            }
            _ => {
                let error = json!({"error": "invalid_grant", "error_description": CANARY});
                return respond(400, &[], error.to_string());
            }
        };
        respond(200, &[], body.to_string())
    };
    let hosts =
        ["oauth2.googleapis.com", "sts.googleapis.com", "iamcredentials.googleapis.com", "ci.test"];
    world.origin(&hosts, handler).await
}

fn user(refresh_token: &str) -> Value {
    json!({
        "type": "authorized_user", "client_id": "id", "client_secret": "s",
        "refresh_token": refresh_token,
    })
}

fn external(source: Value) -> Value {
    json!({
        "type": "external_account", "audience": "//pool", "subject_token_type": "jwt",
        "credential_source": source,
    })
}

#[test]
fn each_kind_of_googles_credentials_gives_a_token() {
    in_world(async |world| {
        let _google = google(world).await;
        let identity = world.dir.join("identity");
        std::fs::write(&identity, format!("{CANARY}\r\n")).unwrap();
        let mut by_url = external(json!({
            "url": "https://ci.test/identity",
            "headers": {"Authorization": "Bearer to-ask-for-identity"},
            "format": {"type": "json", "subject_token_field_name": "value"},
        }));
        by_url["service_account_impersonation_url"] = IMPERSONATE.into();
        let impersonated = json!({
            "type": "impersonated_service_account", "source_credentials": user(CANARY),
            "service_account_impersonation_url": IMPERSONATE,
        });
        let cases = [
            (user(CANARY).to_string(), "token-of-user"),
            (external(json!({"file": identity})).to_string(), "token-of-workload"),
            (by_url.to_string(), "token-of-account"),
            (impersonated.to_string(), "token-of-account"),
            ("ya29.token-of-gcloud".to_owned(), "ya29.token-of-gcloud"),
        ];
        let file = |tenant: &str| world.dir.join(format!("{tenant}.json"));
        std::fs::write(file("acme"), "\"a key\"").unwrap();
        let service = format!("{GOOGLE}secret = 'file:{}'", file("{tenant}").display());
        let rig = Rig::start(world, &service, &[]).await;
        assert_eq!(rig.key().await, None);
        rig.until_logged("its `type` is not service_account").await;
        for (number, (credentials, token)) in cases.iter().enumerate() {
            let tenant = format!("t{number}");
            std::fs::write(file(&tenant), format!("\u{feff}{credentials}\r\n")).unwrap();
            let session = json!({"profile": "default", "vars": {"tenant": tenant}});
            let session = rig.postern.session(session).await;
            assert_eq!(rig.key_of(&session).await.as_deref(), Some(*token), "{credentials}");
        }
        rig.assert_hidden(&[CANARY, "token-of-", "to-ask-for-identity"]).await;
    });
}

#[test]
fn googles_credentials_from_a_session_read_no_file_and_say_when_they_are_revoked() {
    in_world(async |world| {
        let google = google(world).await;
        let rig = Rig::start(world, &format!("{GOOGLE}secret = 'session:user'"), &[]).await;
        let given = async |credentials: Value| {
            let secrets = json!({"user": format!("{credentials:#}")});
            rig.postern.session(json!({"profile": "default", "secrets": secrets})).await
        };
        let file = world.dir.join("identity");
        std::fs::write(&file, CANARY).unwrap();
        assert_eq!(rig.key_of(&given(external(json!({"file": file}))).await).await, None);
        assert!(google.seen().is_empty());
        assert_eq!(rig.key_of(&given(user(CANARY)).await).await.unwrap(), "token-of-user");
        let revoked = rig.send_as(&given(user("revoked")).await, "").await;
        revoked.expect(403).expect_refusal("login_required");
        rig.assert_hidden(&[CANARY, "token-of-"]).await;
    });
}

#[test]
fn the_machines_own_token_comes_from_the_named_metadata_server_and_bills_no_other_project() {
    in_world(async |world| {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            let (mut stream, mut head) = (listener.accept().await.unwrap().0, Vec::new());
            while !head.ends_with(b"\r\n\r\n") {
                head.push(stream.read_u8().await.unwrap());
            }
            let head = String::from_utf8(head).unwrap();
            let path = "GET /computeMetadata/v1/instance/service-accounts/default/token ";
            assert!(head.starts_with(path) && head.contains("metadata-flavor: Google"), "{head}");
            let body = json!({"access_token": CANARY, "expires_in": 3600});
            let response = format!("HTTP/1.1 200 OK\r\nMetadata-Flavor: Google\r\n\r\n{body}");
            stream.write_all(response.as_bytes()).await.unwrap();
        });
        let empty = world.dir.display().to_string();
        let env = [
            ("GCE_METADATA_HOST", &*host),
            ("CLOUDSDK_CONFIG", &empty),
            ("GOOGLE_APPLICATION_CREDENTIALS", ""),
        ];
        let rig = Rig::start(world, GOOGLE, &env).await;
        assert_eq!(rig.key().await.unwrap(), CANARY);
        rig.assert_scrubbed(CANARY).await;

        let client = rig.postern.client(Way::Connect).session(&rig.session);
        let key = rig.session.bearer("api");
        let headers = [("authorization", &*key), ("x-goog-user-project", "other")];
        client.send(request("GET https://api.test/", &headers, "")).await.expect(200);
        assert_eq!(rig.origin.last().header("x-goog-user-project"), None);
        for (query, status) in [
            ("%24userProject=other", 400),
            ("a=1&user_project=other", 400),
            ("$httpHeaders=X-Goog-User-Project:other%0D%0A", 400),
            ("%24httpMethod=DELETE", 400),
            ("%24alt=json%3Benum-encoding%3Dint", 200),
        ] {
            let line = format!("GET https://api.test/?{query}");
            client.send(request(&line, &headers, "")).await.expect(status);
        }
        rig.assert_hidden(&[CANARY]).await;
    });
}

#[test]
fn an_identity_token_is_read_anew_and_a_refused_renewal_keeps_the_token_only_until_it_ends() {
    in_world(async |world| {
        let file = world.dir.join("identity");
        std::fs::write(&file, format!("{CANARY}-0")).unwrap();
        let (issued, has_refused) = (AtomicU16::new(0), Arc::new(AtomicBool::new(false)));
        let refuses = has_refused.clone();
        // It takes each identity token once.
        let handler = move |seen: &Seen| {
            let number = issued.load(Relaxed);
            let wanted = json!({
                "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
                "assertion": format!("{CANARY}-{number}"),
                "federation_rule_id": "rule",
                "organization_id": "org",
            });
            if serde_json::from_slice::<Value>(&seen.body).unwrap() != wanted {
                refuses.store(true, Relaxed);
                return respond(401, &[], json!({"error": {"message": CANARY}}).to_string());
            }
            issued.fetch_add(1, Relaxed);
            let token = json!({"access_token": format!("access-token-{number}"), "expires_in": 8});
            respond(200, &[], token.to_string())
        };
        let _server = world.origin(&["api.anthropic.com"], handler).await;
        let service = format!(
            "provider = 'anthropic'\nsecret = 'file:{}'\n\
             workload_identity = {{ federation_rule_id = 'rule', organization_id = 'org' }}",
            file.display()
        );
        let rig = Rig::start(world, &service, &[]).await;
        assert_eq!(rig.key().await.unwrap(), "access-token-0");
        rig.assert_scrubbed(&format!("{CANARY}-0")).await;
        rig.until_logged("check the identity token").await;
        assert!(has_refused.load(Relaxed));
        assert_eq!(rig.key().await.unwrap(), "access-token-0");
        rig.until_key(None).await;
        std::fs::write(&file, format!("{CANARY}-1")).unwrap();
        rig.until_key(Some("access-token-1")).await;
        rig.assert_hidden(&[CANARY, "access-token-"]).await;
    });
}
