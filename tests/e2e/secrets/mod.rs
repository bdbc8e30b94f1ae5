//! Where secrets come from: files, a real Vault, token exchanges and AWS.

mod aws;
mod clouds;
mod command;
mod files;
mod given;
mod hashicorp;
mod issued;
mod leases;
mod logins;
mod registry;
mod tokens;

use crate::support::*;

/// A Postern with the service `api`, an origin that echoes, and one session.
struct Rig {
    postern: Postern,
    origin: Origin,
    session: Session,
}

/// `service` holds the keys of `[service.api]`, and may go on to other tables.
fn config(service: &str) -> String {
    format!(
        "profile.default.services = [\"api\"]\n[service.api]\nhosts = [\"api.test\"]\n{service}"
    )
}

impl Rig {
    async fn start(world: &World, service: &str, env: &[(&str, &str)]) -> Self {
        let origin = world.origin(&["api.test"], echo).await;
        let env = [env, &[("POSTERN_LOG", "trace")]].concat();
        let postern = world.postern_with(&config(service), &env).await;
        let session =
            postern.session(json!({"profile": "default", "vars": {"tenant": "acme"}})).await;
        Self { postern, origin, session }
    }

    async fn send_as(&self, session: &Session, body: &str) -> Reply {
        let key = [("authorization", &*session.bearer("api"))];
        let call = request("POST https://api.test/", &key, body.to_owned());
        self.postern.client(Way::Connect).session(session).send(call).await
    }

    /// The key that the origin gets now, or `None` if Postern has none.
    async fn key_of(&self, session: &Session) -> Option<String> {
        let reply = self.send_as(session, "").await;
        if reply.status != 200 {
            let reply = reply.expect(503).expect_refusal("secret_unavailable");
            assert!(reply.text().contains("service `api`"), "{reply:?}");
            assert!(!["vault:", "file:", "https:"].iter().any(|it| reply.text().contains(it)));
            return None;
        }
        let key = self.origin.last().header("authorization")?.strip_prefix("Bearer ")?.to_owned();
        assert!(!reply.text().contains(&key));
        Some(key)
    }

    async fn key(&self) -> Option<String> {
        self.key_of(&self.session).await
    }

    async fn until_key(&self, wanted: Option<&str>) {
        eventually(&format!("the key {wanted:?}"), async || self.key().await.as_deref() == wanted)
            .await;
    }

    async fn until_missing(&self) {
        let refusal =
            async || self.send_as(&self.session, "").await.refusal() == Some("no_credential");
        eventually("the refusal", refusal).await;
    }

    async fn until_logged(&self, text: &str) {
        eventually(&format!("{text:?} in the log"), async || self.postern.log().contains(text))
            .await;
    }

    async fn assert_scrubbed(&self, secret: &str) {
        let echoed = self.send_as(&self.session, secret).await.expect(200).json();
        assert_eq!(echoed["body"], "*".repeat(secret.len()));
    }

    /// In no log, metric, audit line or state file.
    async fn assert_hidden(&self, secrets: &[&str]) {
        let files =
            glob::glob(self.postern.dir.join("state/*").to_str().unwrap()).unwrap().flatten();
        let files = files.chain([self.postern.dir.join("audit.jsonl")]);
        let mut all = self.postern.log() + &self.postern.metrics().await;
        all.extend(
            files.flat_map(std::fs::read).map(|it| String::from_utf8_lossy(&it).into_owned()),
        );
        for secret in secrets {
            assert!(!all.contains(secret), "{secret} has leaked");
        }
    }
}
