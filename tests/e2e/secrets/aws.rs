//! Signing and presigning. The client suite runs boto3 against real servers as well.

use super::*;

const CONFIG: &str = r#"
    [service.files]
    preset = "s3"
    bucket = "files"
    region = "us-east-1"
    endpoint = "https://s3.test"
    prefixes = ["sessions/{id}/", "shared/"]

    [service.bedrock]
    preset = "bedrock"
    region = "us-east-1"

    [profile.default]
    services = ["files", "bedrock"]
    [profile.reader]
    services = ["files.getObject"]
"#;
const CHAIN: [(&str, &str); 5] = [
    ("AWS_ACCESS_KEY_ID", "AKIAREALKEYOFPOSTERN"),
    ("AWS_SECRET_ACCESS_KEY", "real-aws-secret-0123456789"),
    ("AWS_SESSION_TOKEN", "real-aws-token-0123456789"),
    ("AWS_REGION", "us-east-1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
];

async fn presign(postern: &Postern, session: &Session, mut body: Value) -> Reply {
    (body["token"], body["service"]) = (session.token.as_str().into(), "files".into());
    let line = format!("POST http://{}/api/presign", postern.address("proxy"));
    postern.client(Way::Transparent).send(request(&line, &[], body.to_string())).await
}

#[test]
fn a_counted_grant_gives_no_presigned_url_and_keeps_its_use() {
    in_world(async |world| {
        let config = format!("{CONFIG}[profile.bare]\ngrantable.services = ['files']");
        let postern = world.postern_with(&config, &CHAIN).await;
        let session = postern.session(json!({ "profile": "bare" })).await;
        let grants = format!("/v1/sessions/{}/grants", session.id);
        let ask = || presign(&postern, &session, json!({ "method": "GET", "key": "a" }));
        let counted = json!({ "service": "files.getObject", "uses": 1 });
        postern.admin("POST", &grants, counted).await.expect(201);
        assert!(ask().await.expect(403).text().contains("counts its uses"));
        assert_eq!(postern.read(&grants).await["grants"][0]["uses_left"], 1);
        postern.admin("POST", &grants, json!({ "service": "files.getObject" })).await.expect(201);
        ask().await.expect(200);
    });
}

/// curl is an independent signer: given the real keys and the same request, it must agree.
#[test]
fn a_request_is_signed_again_as_curl_would_sign_it() {
    in_world(async |world| {
        let host = "bedrock-runtime.us-east-1.amazonaws.com";
        let origin = world.origin(&[host], echo).await;
        let postern = world.postern_with(CONFIG, &CHAIN).await;
        let (sandbox, outside) = (world.sandbox().await, world.open_sandbox("open").await);
        let session = postern.session_for(&sandbox, json!({"profile": "default"})).await;
        let curl = async |from: &Sandbox, keys: &str, more: &[&str]| {
            let mut curl = from.command("curl");
            curl.args(["-fsS", "--aws-sigv4", "aws:amz:us-east-1:bedrock", "--user", keys])
                .args(more);
            curl.args(["-H", "Content-Type: application/json", "--data", "{}"]);
            curl.arg(format!("https://{host}/model/m/converse")).run().await
        };
        let response =
            curl(&sandbox, &format!("{}:unused", session.placeholder("bedrock")), &[]).await.ok();
        let signed = origin.last();
        assert_eq!(signed.header("x-amz-security-token"), Some(CHAIN[2].1));
        assert!(!response.contains(CHAIN[2].1));

        let date = format!("X-Amz-Date: {}", signed.header("x-amz-date").unwrap());
        let token = format!("X-Amz-Security-Token: {}", CHAIN[2].1);
        let more = ["--cacert", "test-ca.crt", "-H", &date, "-H", &token];
        curl(&outside, &format!("{}:{}", CHAIN[0].1, CHAIN[1].1), &more).await.ok();
        assert_eq!(origin.last().header("authorization"), signed.header("authorization"));

        assert_ne!(curl(&sandbox, "AKIAOFSOMEONEELSE000:theirs", &[]).await.code, 0);
        postern.audited(json!({"code": "foreign_credential"})).await;
    });
}

#[test]
fn a_presigned_url_opens_one_key_to_one_session() {
    in_world(async |world| {
        let origin = world.origin(&["s3.test"], ok).await;
        let postern = world.postern_with(CONFIG, &CHAIN).await;
        let own = postern.session(json!({"profile": "default", "id": "one"})).await;
        let reader = postern.session(json!({"profile": "reader"})).await;
        let put = async |session: &Session, url: &str| {
            postern
                .client(Way::Connect)
                .session(session)
                .send(request(&format!("PUT {url}"), &[], "data"))
                .await
        };

        let response = presign(&postern, &own, json!({"method": "PUT", "key": "a b/é?#.txt"}))
            .await
            .expect(200)
            .json();
        let url = response["url"].as_str().unwrap();
        put(&own, url).await.expect(200);
        assert_eq!(origin.last().uri.path(), "/files/sessions/one/a%20b/%C3%A9%3F%23.txt");
        assert!(
            url.ends_with(origin.last().target())
                && origin.last().header("authorization").is_none()
        );
        put(&own, &url.replace(".txt", ".exe")).await.expect(403);
        put(&reader, url).await.expect(403);
        let shared =
            presign(&postern, &own, json!({"method": "GET", "key": "x", "prefix": "shared/"}))
                .await;
        assert!(shared.text().contains("/files/shared/x?"));

        for (session, body) in [
            (&own, json!({"method": "GET", "key": "../two/x"})),
            (&own, json!({"method": "GET", "key": "%2e%2e/two/x"})),
            (&own, json!({"method": "GET", "key": ""})),
            (&own, json!({"method": "GET", "key": "x", "prefix": "sessions/two/"})),
            (&own, json!({"method": "GET", "key": "x", "expires_in": 86_400})),
            (&own, json!({"method": "DELETE", "key": "x"})),
            (&reader, json!({"method": "PUT", "key": "x"})),
        ] {
            assert!(presign(&postern, session, body.clone()).await.refusal().is_some(), "{body}");
        }
        postern.admin("DELETE", "/v1/sessions/one", Value::Null).await;
        put(&own, url).await.expect_refusal("no_session");
        assert_eq!(origin.seen().len(), 1);
    });
}

#[test]
fn a_presigned_url_ends_with_the_stored_keys_that_signed_it() {
    in_world(async |world| {
        let store = |end: jiff::Timestamp| {
            let keys = json!({"AccessKeyId": CHAIN[0].1, "SecretAccessKey": CHAIN[1].1, "Expiration": end.to_string()});
            world.write("keys.json", json!({"Credentials": keys}).to_string());
        };
        let minutes = jiff::SignedDuration::from_mins;
        let end = jiff::Timestamp::now() + minutes(5);
        store(end);
        let config = CONFIG.replace("bucket =", "secret = 'file:../keys.json'\nbucket =");
        let postern = world.postern_with(&(config + "[vault]\nrefresh = '1s'"), &CHAIN).await;
        let session = postern.session(json!({"profile": "reader"})).await;
        let request_url = || presign(&postern, &session, json!({"method": "GET", "key": "x"}));
        let response = request_url().await.expect(200).json();
        let expiry: jiff::Timestamp = response["expires_at"].as_str().unwrap().parse().unwrap();
        assert!(expiry < end + minutes(1), "{response}");

        store(end - minutes(10));
        eventually("expired keys to be withdrawn", async || request_url().await.status == 503)
            .await;
    });
}

/// A chunk is buffered until it is whole, and 33 of the largest are more than a session's memory quota.
#[test]
fn unfinished_signed_chunks_count_against_the_sessions_memory() {
    in_world(async |world| {
        world.origin(&["s3.test"], ok).await;
        let postern = world.postern_with(CONFIG, &CHAIN).await;
        let session = postern.session(json!({"profile": "default", "id": "one"})).await;
        let key = format!("AWS4-HMAC-SHA256 Credential={}/x", session.placeholder("files"));
        let headers = [
            ("authorization", &*key),
            ("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"),
        ];
        let line = format!("800000;chunk-signature={:064}\r\n", 0);
        let unfinished = bytes::Bytes::from(line + &"a".repeat((8 << 20) - 1));
        let client = postern.client(Way::Connect).session(&session);
        let put =
            |body| request("PUT https://s3.test/files/sessions/one/x", &headers, "").map(|_| body);
        let end = format!("a\r\n0;chunk-signature={:064}\r\n\r\n", 0);
        for client in [false, true].map(|http2| client.clone().http2(http2)) {
            client.send(put(full([&unfinished, end.as_bytes()].concat()))).await.expect(200);
            client.send(put(full(vec![b'z'; 32 << 10]))).await.expect_refusal("bad_request");
        }

        let (mut open, mut requests) = (Vec::new(), Vec::new());
        for _ in 0..33 {
            let (sender, body) = channel();
            assert!(sender.send(unfinished.clone()).await);
            requests.push(Box::pin(client.send(put(body))));
            open.push(sender);
        }
        let (first, ..) = futures_util::future::select_all(requests).await;
        first.expect_refusal("rate_limited");
    });
}

#[test]
fn each_session_signs_with_the_keys_that_it_was_given() {
    in_world(async |world| {
        let config = "profile.default.services = ['bedrock']
            service.bedrock = { preset = 'bedrock', region = 'us-east-1', secret = 'session:aws' }";
        let host = "bedrock-runtime.us-east-1.amazonaws.com";
        let (origin, postern) = (world.origin(&[host], echo).await, world.postern(config).await);
        let call = async |secrets: Value| {
            let session =
                postern.session(json!({ "profile": "default", "secrets": secrets })).await;
            let claim = format!("AWS4-HMAC-SHA256 Credential={}/", session.placeholder("bedrock"));
            let line = format!("POST https://{host}/model/m/converse");
            let call = request(&line, &[("authorization", &*claim)], "{}");
            postern.client(Way::Connect).session(&session).send(call).await
        };
        call(json!({})).await.expect(403).expect_refusal("no_credential");
        for id in ["AKIAALICE", "AKIABOB"] {
            let token = format!("canary-token-of-{id}");
            let keys = json!({
                "access_key_id": id, "secret_access_key": "canary-secret-key", "session_token": token,
            });
            let reply = call(json!({ "aws": format!("{keys:#}") })).await.expect(200);
            let signed = origin.last();
            assert!(signed.header("authorization").unwrap().contains(&format!("={id}/")));
            assert_eq!(signed.header("x-amz-security-token"), Some(&*token));
            assert!(!reply.text().contains("canary"));
        }
    });
}
