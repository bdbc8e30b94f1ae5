//! Hosted sandboxes, for which a platform vouches with a JWT.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, RSA_PKCS1_SHA256, RsaKeyPair,
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use x509_parser::prelude::FromDer;
use x509_parser::public_key::RSAPublicKey;

use super::*;

const ISSUERS: &str = r#"
allow = ["open.test"]
deny = ["api.test/admin/**"]

[[issuer]]
platform = "vercel"
url = "https://oidc.test/acme"
audience = "https://egress.test/vercel"
claims = { team_id = "team_1", project_id = ["prj_1", "prj_2"] }

[[issuer]]
platform = "daytona"
url = "https://oidc.test/daytona"
keys_url = "https://oidc.test/keys"
audience = "https://egress.test"
claims = { org = "acme" }
session = "daytona-{sub}"
"#;

enum Key {
    Rsa(RsaKeyPair),
    P256(EcdsaKeyPair),
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn with(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

impl Key {
    fn rsa() -> Self {
        Self::Rsa(RsaKeyPair::generate(KeySize::Rsa2048).unwrap())
    }

    fn p256() -> Self {
        Self::P256(EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap())
    }

    fn jwk(&self, id: &str) -> Value {
        match self {
            Self::Rsa(pair) => {
                let (_, key) = RSAPublicKey::from_der(pair.public_key().as_ref()).unwrap();
                json!({ "kid": id, "kty": "RSA", "n": encode(key.modulus), "e": encode(key.exponent) })
            }
            Self::P256(pair) => {
                let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
                json!({ "kid": id, "kty": "EC", "crv": "P-256", "x": encode(x), "y": encode(y) })
            }
        }
    }

    /// `header` replaces fields of the usual one, whose key id is `a`.
    fn sign(&self, header: Value, claims: &Value) -> String {
        let algorithm = if matches!(self, Self::Rsa(_)) { "RS256" } else { "ES256" };
        let header = with(json!({ "alg": algorithm, "kid": "a" }), header);
        let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let random = SystemRandom::new();
        let signature = match self {
            Self::Rsa(pair) => {
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(&RSA_PKCS1_SHA256, &random, signed.as_bytes(), &mut signature).unwrap();
                encode(signature)
            }
            Self::P256(pair) => encode(pair.sign(&random, signed.as_bytes()).unwrap()),
        };
        format!("{signed}.{signature}")
    }
}

fn vercel_claims(changes: Value) -> Value {
    let usual = json!({
        "iss": "https://oidc.test/acme", "aud": "https://egress.test/vercel", "exp": now() + 600,
        "team_id": "team_1", "project_id": "prj_2", "sandbox_name": "a",
    });
    with(usual, changes)
}

/// What Vercel makes of a sandbox's request.
fn forwarded(jwt: &str, line: &str, more: &[(&str, &str)]) -> http::Request<Body> {
    let (method, url) = line.split_once(' ').unwrap();
    let (host, path) = url.split_at(url.find('/').unwrap());
    let headers = [
        ("vercel-sandbox-oidc-token", jwt),
        ("vercel-forwarded-scheme", "https"),
        ("vercel-forwarded-host", host),
        ("vercel-forwarded-port", "443"),
        ("vercel-forwarded-path", path),
    ];
    let (line, body) = (format!("{method} http://{}:3128/vercel{path}", World::HOST), "body");
    request(&line, &[&headers, more].concat(), if method == "POST" { body } else { "" })
}

/// A Postern with the session `vercel-a`, and an issuer that publishes one key.
struct Hosted {
    postern: Postern,
    session: Session,
    key: Key,
    published: Arc<Mutex<Value>>,
    issuer: Origin,
    origin: Origin,
}

impl Hosted {
    async fn new(world: &World, key: Key) -> Self {
        let published = Arc::new(Mutex::new(json!({ "keys": [{ "kty": "AKP" }, key.jwk("a")] })));
        let keys = published.clone();
        let issuer =
            world.origin(&["oidc.test"], move |_| respond(200, &[], keys.lock().to_string()));
        let (issuer, origin) = (issuer.await, world.origin(&["api.test", "open.test"], echo).await);
        let env = [("API_KEY", SECRET), ("POSTERN_LOG", "trace")];
        let postern = world.postern_with(&format!("{CONFIG}{ISSUERS}"), &env).await;
        let session = postern.session(json!({ "profile": "default", "id": "vercel-a" })).await;
        Self { postern, session, key, published, issuer, origin }
    }

    fn jwt(&self, changes: Value) -> String {
        self.key.sign(json!({}), &vercel_claims(changes))
    }

    async fn get(&self, jwt: &str) -> Reply {
        self.postern.client(Way::Transparent).send(forwarded(jwt, "GET open.test/", &[])).await
    }

    /// The reason, which only the audit log has.
    async fn refused(&self, jwt: &str) -> String {
        let reply = self.get(jwt).await.expect_refusal("no_session").json();
        assert_eq!(reply["message"], "the JWT is not that of an active session");
        let line = self.postern.audited(json!({ "request_id": reply["request_id"] })).await;
        assert_eq!(line["session"], Value::Null);
        line["message"].as_str().unwrap().into()
    }

    fn assert_kept(&self, jwt: &str) {
        let written =
            format!("{}{:?}{:?}", self.postern.log(), self.postern.audit(), self.origin.seen());
        assert!(jwt.split('.').all(|part| !written.contains(part)));
    }
}

#[test]
fn a_forwarded_request_takes_the_one_path_and_its_jwt_goes_no_further() {
    in_world(async |world| {
        let hosted = Hosted::new(world, Key::rsa()).await;
        let (jwt, bearer) = (hosted.jwt(json!({})), hosted.session.bearer("api"));
        let keyed = [("authorization", &*bearer)];
        for http2 in [false, true] {
            let client = hosted.postern.client(Way::Transparent).http2(http2);
            let reply = client.send(forwarded(&jwt, "POST api.test/v1/a?b=c", &keyed)).await;
            assert!(!reply.expect(200).text().contains("Canary"));
            let seen = hosted.origin.last();
            assert_eq!((seen.host(), seen.target(), seen.tls), ("api.test", "/v1/a?b=c", true));
            assert_eq!(seen.header("authorization").unwrap(), format!("Bearer {SECRET}"));
            assert_eq!(seen.body, "body");
            assert!(seen.headers.keys().all(|name| !name.as_str().starts_with("vercel")));

            for (line, more, code) in [
                ("GET other.test/", &[][..], "not_allowed"),
                ("GET api.test/admin/keys", &keyed, "denied"),
                ("GET api.test/a/../admin/keys", &keyed, "bad_request"),
                ("GET open.test@api.test/", &[], "bad_request"),
                ("GET open.test/", &[("vercel-forwarded-host", "api.test")], "bad_request"),
                ("GET open.test/", &[("vercel-sandbox-oidc-token", &jwt)], "bad_request"),
            ] {
                client.send(forwarded(&jwt, line, more)).await.expect_refusal(code);
            }
        }
        let line =
            json!({ "via": "forwarded", "session": "vercel-a", "path": "/v1/a", "status": 200 });
        hosted.postern.audited(line).await;
        assert_eq!(hosted.origin.seen().len(), 2);
        assert_eq!(hosted.issuer.seen().len(), 1);
        assert_eq!(hosted.issuer.last().target(), "/acme/.well-known/jwks");
        hosted.assert_kept(&jwt);
    });
}

#[test]
fn sandboxes_that_share_a_platforms_connection_are_apart() {
    in_world(async |world| {
        let hosted = Hosted::new(world, Key::p256()).await;
        hosted.postern.session(json!({ "profile": "default", "id": "vercel-b" })).await;
        let (a, b) = (hosted.jwt(json!({})), hosted.jwt(json!({ "sandbox_name": "b" })));
        let url = format!("http://{}/api/session", hosted.postern.address("proxy"));
        let mut shared = hosted.postern.client(Way::Transparent).connect(&url).await.unwrap();
        let keyed = [("authorization", &*hosted.session.bearer("api"))];
        shared.send(forwarded(&a, "GET api.test/", &keyed)).await.expect(200);
        let stolen = shared.send(forwarded(&b, "GET api.test/", &keyed)).await;
        stolen.expect_refusal("foreign_credential");
        shared.get(&url).await.expect_refusal("no_session");

        hosted.postern.admin("DELETE", "/v1/sessions/vercel-a", Value::Null).await.expect(200);
        shared.send(forwarded(&a, "GET open.test/", &[])).await.expect_refusal("no_session");
        shared.send(forwarded(&b, "GET open.test/", &[])).await.expect(200);

        let changed = ISSUERS.replace("team_1", "team_2");
        hosted.postern.reload(&format!("{CONFIG}{changed}")).await.expect(200);
        shared.send(forwarded(&b, "GET open.test/", &[])).await.expect_refusal("no_session");
    });
}

#[test]
fn a_jwt_must_meet_every_pin_before_any_key_is_fetched() {
    in_world(async |world| {
        let hosted = Hosted::new(world, Key::p256()).await;
        let homed = json!({ "profile": "default", "id": "vercel-homed", "source": "10.9.9.9" });
        for body in [json!({ "profile": "default", "id": "other" }), homed] {
            hosted.postern.session(body).await;
        }
        for (changes, reason) in [
            (json!({ "iss": "https://oidc.test/outsider" }), "`iss`"),
            (json!({ "iss": "https://oidc.test/daytona" }), "`iss`"),
            (json!({ "aud": "https://egress.test" }), "`aud`"),
            (json!({ "aud": ["https://egress.test:444/vercel"] }), "`aud`"),
            (json!({ "aud": null }), "`aud`"),
            (json!({ "team_id": "team_2" }), "`team_id`"),
            (json!({ "team_id": ["team_1"] }), "`team_id`"),
            (json!({ "project_id": null }), "`project_id`"),
            (json!({ "exp": now() - 120 }), "expired"),
            (json!({ "exp": null }), "no `exp`"),
            (json!({ "nbf": now() + 600 }), "not valid yet"),
            (json!({ "sandbox_name": "../a" }), "`sandbox_name`"),
            (json!({ "sandbox_name": "other" }), "vercel-other, which is not active"),
            (json!({ "sandbox_name": "homed" }), "is not honoured from"),
        ] {
            let found = hosted.refused(&hosted.jwt(changes)).await;
            assert!(found.contains(reason), "{found}");
        }
        let signed = |header| hosted.key.sign(header, &vercel_claims(json!({})));
        for (jwt, reason) in [
            (signed(json!({ "alg": "none" })), "algorithm"),
            (signed(json!({ "alg": "HS256" })), "algorithm"),
            (signed(json!({ "crit": ["b64"] })), "extension"),
            (signed(json!({ "x": "x".repeat(9000) })), "longer"),
            (format!("{}.a", signed(json!({}))), "malformed"),
            (String::new(), "malformed"),
        ] {
            let found = hosted.refused(&jwt).await;
            assert!(found.contains(reason), "{found}");
        }
        assert_eq!(hosted.issuer.connections() + hosted.origin.connections(), 0);
        let lenient = json!({ "aud": ["x", "https://egress.test:443/vercel/"], "nbf": now() + 30 });
        hosted.get(&hosted.jwt(lenient)).await.expect(200);
    });
}

#[test]
fn forged_jwts_cause_few_fetches_and_checks_and_shut_nobody_out() {
    in_world(async |world| {
        let hosted = Hosted::new(world, Key::p256()).await;
        hosted.postern.session(json!({ "profile": "default", "id": "vercel-b" })).await;
        let (good, claims, forger) = (hosted.jwt(json!({})), vercel_claims(json!({})), Key::p256());
        hosted.get(&good).await.expect(200);
        let started = std::time::Instant::now();
        let own_key = json!({ "jwk": forger.jwk("a"), "jku": "https://open.test/keys" });
        assert!(
            hosted.refused(&forger.sign(own_key, &claims)).await.contains("signature is wrong")
        );
        let confused = hosted.key.sign(json!({ "alg": "RS256" }), &claims);
        assert!(hosted.refused(&confused).await.contains("does not publish"));
        for n in 0..100 {
            for header in [json!({ "kid": n.to_string() }), json!({})] {
                hosted.get(&forger.sign(header, &claims)).await.expect_refusal("no_session");
            }
        }
        hosted.get(&good).await.expect(200);
        hosted.get(&hosted.jwt(json!({ "sandbox_name": "b" }))).await.expect(200);
        hosted.postern.audited(json!({ "session": "vercel-b" })).await;

        let seconds = started.elapsed().as_secs() as usize;
        let wrong = |line: &&Value| line["message"] == "the JWT is refused: its signature is wrong";
        assert!(hosted.postern.audit().iter().filter(wrong).count() <= 1 + seconds);
        assert!(hosted.issuer.seen().len() <= 1 + (seconds + 1) / 10);
        assert_eq!(hosted.origin.seen().len(), 3);

        *hosted.published.lock() = json!({ "keys": [forger.jwk("b")] });
        let rotated = forger.sign(json!({ "kid": "b" }), &claims);
        eventually("the new key", async || {
            tokio::time::sleep(Duration::from_millis(500)).await;
            hosted.get(&rotated).await.status == 200
        })
        .await;
        hosted.get(&good).await.expect_refusal("no_session");
    });
}

#[test]
fn without_the_issuers_keys_nothing_passes() {
    in_world(async |world| {
        let hosted = Hosted::new(world, Key::p256()).await;
        hosted.published.lock()["padding"] = "x".repeat(300_000).into();
        for _ in 0..5 {
            hosted.get(&hosted.jwt(json!({}))).await.expect_refusal("secret_unavailable");
        }
        assert!(hosted.postern.log().contains("cannot fetch the keys of https://oidc.test/acme"));
        assert_eq!(hosted.origin.connections(), 0);
    });
}

#[test]
fn daytonas_header_names_the_session_of_a_connect() {
    in_world(async |world| {
        let hosted = Hosted::new(world, Key::p256()).await;
        hosted.postern.session(json!({ "profile": "default", "id": "daytona-7" })).await;
        let claims = json!({
            "iss": "https://oidc.test/daytona", "aud": "https://egress.test:443", "exp": now() + 60,
            "org": "acme", "sub": "7",
        });
        let jwt = hosted.key.sign(json!({}), &claims);
        let client = hosted.postern.client(Way::Connect);
        let connect = async |jwt: &str| {
            let mut stream = client.proxy().await.unwrap();
            let head =
                format!("CONNECT open.test:80 HTTP/1.1\r\nDaytona-Identity-Token: {jwt}\r\n\r\n");
            stream.write_all(head.as_bytes()).await.unwrap();
            (read_head(&mut stream).await, stream)
        };
        let get = "GET /inside HTTP/1.1\r\nhost: open.test\r\nconnection: close\r\n\r\n";
        assert!(raw(connect(&jwt).await.1, get).await.starts_with("HTTP/1.1 200"));
        hosted.postern.audited(json!({ "session": "daytona-7", "path": "/inside" })).await;

        let absolute = |path: &str| {
            request(&format!("GET http://open.test{path}"), &[("daytona-identity-token", &jwt)], "")
        };
        client.send(absolute("/plain")).await.expect(200);
        hosted.postern.audited(json!({ "session": "daytona-7", "path": "/plain" })).await;
        client.clone().session(&hosted.session).send(absolute("/both")).await.expect(200);
        hosted.postern.audited(json!({ "session": "vercel-a", "path": "/both" })).await;

        let outsider = hosted.key.sign(json!({}), &with(claims, json!({ "org": "outsider" })));
        for other in [outsider, hosted.jwt(json!({}))] {
            assert!(connect(&other).await.0.starts_with("HTTP/1.1 407"));
        }
        let (_, mut open) = connect(&jwt).await;
        hosted.postern.admin("DELETE", "/v1/sessions/daytona-7", Value::Null).await.expect(200);
        assert!(soon("the abort", open.read_u8()).await.is_err());
        hosted.assert_kept(&jwt);
    });
}

#[test]
fn a_jwt_finds_a_session_that_another_node_has_just_made() {
    in_world(async |world| {
        let (_database, key) = (Database::new(world).await, Key::p256());
        let keys = json!({ "keys": [key.jwk("a")] }).to_string();
        world.origin(&["oidc.test", "open.test"], move |_| respond(200, &[], keys.clone())).await;
        let config = format!("[profile.default]{ISSUERS}{}", Database::FLEET);
        let nodes: [_; 2] = world.fleet(&config).await;
        for name in ["a", "b", "c"] {
            let jwt = key.sign(json!({}), &vercel_claims(json!({ "sandbox_name": name })));
            nodes[1].session(json!({ "profile": "default", "id": format!("vercel-{name}") })).await;
            let request = forwarded(&jwt, "GET open.test/", &[]);
            nodes[0].client(Way::Transparent).send(request).await.expect(200);
        }
    });
}
