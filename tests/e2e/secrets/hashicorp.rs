//! Against a real Vault server.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::*;

pub const ADDRESS: &str = "http://127.0.0.1:8200";
const ROOT: &str = "root-token-0123456789";
const SERVICE: &str = "secret = \"vault:secret/tenants/{tenant}#key\"";

pub struct Vault {
    process: Process,
    client: Client,
    audit: std::path::PathBuf,
}

impl Vault {
    /// It has a key for the tenant `acme`, and a policy `reader` that covers all tenants.
    pub async fn start(world: &World) -> Self {
        let mut server = world.command("vault");
        server.args([
            "server",
            "-dev",
            "-dev-no-store-token",
            &format!("-dev-root-token-id={ROOT}"),
        ]);
        let mut process = world.spawn(&mut server);
        process.until_printed("Root Token:").await;
        let vault = Self {
            process,
            client: world.stopped_postern("").client(Way::Transparent),
            audit: world.dir.join("vault.audit"),
        };
        let policy = r#"path "secret/data/tenants/*" { capabilities = ["read"] }"#;
        vault.post("sys/policies/acl/reader", json!({"policy": policy})).await;
        vault
            .post("sys/audit/file", json!({"type": "file", "options": {"file_path": vault.audit}}))
            .await;
        vault.put("secret/data/tenants/acme", "acme-key-0123456789").await;
        vault
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Reply {
        let line = format!("{method} {ADDRESS}/v1/{path}");
        self.client.send(request(&line, &[("x-vault-token", ROOT)], body.to_string())).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        let reply = self.call("POST", path, body).await;
        assert!(reply.status < 300, "{path}: {reply:?}");
        serde_json::from_slice(&reply.body).unwrap_or_default()
    }

    /// A new engine takes a moment to accept writes.
    async fn put(&self, path: &str, key: &str) {
        let write =
            async || self.call("POST", path, json!({"data": {"key": key}})).await.status == 200;
        eventually("Vault to take a secret", write).await;
    }

    /// How many requests for this path it has served without an error.
    pub fn served(&self, path: &str) -> usize {
        let lines = std::fs::read_to_string(&self.audit).unwrap();
        let lines = lines.lines().flat_map(serde_json::from_str::<Value>);
        lines
            .filter(|it| {
                it["type"] == "response" && it["request"]["path"] == path && it["error"].is_null()
            })
            .count()
    }
}

fn settings(rest: &str) -> String {
    format!("{SERVICE}\n[vault]\naddress = \"{ADDRESS}\"\nrefresh = \"1s\"\n{rest}")
}

#[test]
fn each_tenant_has_its_own_key_which_is_fetched_once() {
    in_world(async |world| {
        let vault = Vault::start(world).await;
        vault.put("secret/data/tenants/globex", "globex-key-0123456789").await;
        let rig =
            Rig::start(world, SERVICE, &[("VAULT_ADDR", ADDRESS), ("VAULT_TOKEN", ROOT)]).await;
        let tenant = async |name: &str| {
            rig.postern.session(json!({"profile": "default", "vars": {"tenant": name}})).await
        };
        let sessions = join_all((0..20).map(|_| tenant("acme"))).await;
        for key in join_all(sessions.iter().map(|session| rig.key_of(session))).await {
            assert_eq!(key.unwrap(), "acme-key-0123456789");
        }
        // One write and one read.
        assert_eq!(vault.served("secret/data/tenants/acme"), 2);
        assert_eq!(rig.key_of(&tenant("globex").await).await.unwrap(), "globex-key-0123456789");
        let refused = rig.send_as(&tenant("nobody").await, "").await.expect(403);
        assert!(!refused.expect_refusal("no_credential").text().contains("try again"));
        rig.until_logged("vault:secret/tenants/nobody#key: Vault responded 404").await;

        let sandbox = world.sandbox_behind(&rig.postern).await;
        let session = rig
            .postern
            .session_for(&sandbox, json!({"profile": "default", "vars": {"tenant": "acme"}}))
            .await;
        let header = format!("Authorization: {}", session.bearer("api"));
        sandbox.command("curl").args(["-fsS", "-H", &header, "https://api.test/"]).ok().await;
        assert_eq!(rig.origin.last().header("authorization"), Some("Bearer acme-key-0123456789"));

        vault.post("sys/mounts/teams/ml", json!({"type": "kv-v2"})).await;
        vault.put("teams/ml/data/acme", "nested-key-0123456789").await;
        rig.postern.reload(&config("secret = \"vault:teams/ml/{tenant}#key\"")).await.expect(200);
        rig.until_key(Some("nested-key-0123456789")).await;
        rig.assert_hidden(&["-key-0123456789", ROOT]).await;
    });
}

#[test]
fn a_secret_survives_a_rotation_a_seal_and_an_outage() {
    in_world(async |world| {
        let mut vault = Vault::start(world).await;
        let rig =
            Rig::start(world, &settings("outage_grace = \"4s\""), &[("VAULT_TOKEN", ROOT)]).await;
        rig.until_key(Some("acme-key-0123456789")).await;
        vault.put("secret/data/tenants/acme", "new-key-0123456789").await;
        rig.until_key(Some("new-key-0123456789")).await;
        rig.assert_scrubbed("acme-key-0123456789").await;

        vault.post("sys/seal", json!({})).await;
        rig.until_logged("Vault is sealed").await;
        assert!(rig.postern.log().contains("serving_last_value=true"));
        rig.until_key(None).await;
        let log = vault.process.log();
        let unseal = log.lines().find_map(|line| line.strip_prefix("Unseal Key: ")).unwrap();
        vault.post("sys/unseal", json!({"key": unseal})).await;
        rig.until_key(Some("new-key-0123456789")).await;

        vault.process.kill().await;
        rig.until_logged("cannot reach").await;
        rig.until_key(None).await;
        rig.assert_hidden(&["-key-0123456789", ROOT]).await;
    });
}

#[test]
fn a_periodic_token_is_renewed_and_a_deleted_secret_is_withdrawn() {
    in_world(async |world| {
        let vault = Vault::start(world).await;
        let made =
            vault.post("auth/token/create", json!({"policies": ["reader"], "period": "6s"})).await;
        let token = made["auth"]["client_token"].as_str().unwrap();
        let rig = Rig::start(world, &settings(""), &[("VAULT_TOKEN", token)]).await;
        // Before any request has needed it.
        eventually("two renewals", async || vault.served("auth/token/renew-self") >= 2).await;
        assert_eq!(rig.key().await.unwrap(), "acme-key-0123456789");
        vault.call("DELETE", "secret/data/tenants/acme", json!({})).await.expect(204);
        rig.until_missing().await;
    });
}

#[test]
fn a_secret_follows_its_mount_to_version_2_and_is_withdrawn_when_blanked_or_destroyed() {
    in_world(async |world| {
        let vault = Vault::start(world).await;
        vault.post("sys/mounts/old", json!({"type": "kv"})).await;
        vault.post("old/acme", json!({"key": "plain-key-0123456789"})).await;
        let service = settings("").replace("secret/tenants", "old");
        let rig = Rig::start(world, &service, &[("VAULT_TOKEN", ROOT)]).await;
        assert_eq!(rig.key().await.unwrap(), "plain-key-0123456789");

        vault.post("sys/mounts/old/tune", json!({"options": {"version": "2"}})).await;
        vault.put("old/data/acme", "second-key-0123456789").await;
        rig.until_key(Some("second-key-0123456789")).await;
        vault.put("old/data/acme", "").await;
        rig.until_key(None).await;
        vault.put("old/data/acme", "fourth-key-0123456789").await;
        rig.until_key(Some("fourth-key-0123456789")).await;
        vault.post("old/destroy/acme", json!({"versions": [4]})).await;
        rig.until_missing().await;
    });
}

/// A stand-in, as a lone Vault cannot be made to give these responses at will.
#[test]
fn a_node_that_is_behind_busy_or_upgrading_withdraws_nothing() {
    in_world(async |world| {
        let trouble = Arc::new(Mutex::new((412, "required index state not present")));
        let state = trouble.clone();
        let handler = move |seen: &Seen| {
            let mut trouble = state.lock();
            let (status, error) = *trouble;
            let is_for_mount = seen.target().starts_with("/v1/sys/internal/ui/mounts/");
            let (status, body) = match status {
                _ if seen.target().starts_with("/v1/auth/") => (200, json!({})),
                200 if is_for_mount => (200, json!({"data": {"path": "secret/"}})),
                200 => (200, json!({"data": {"key": "team-key-0123456789"}})),
                404 if is_for_mount => (429, json!({"errors": ["rate limit quota exceeded"]})),
                _ => (status, json!({"errors": [error]})),
            };
            if status == 412 {
                *trouble = (200, "");
            }
            respond(status, &[], body.to_string())
        };
        world.origin(&["vault.test"], handler).await;
        let settings = settings("").replace(ADDRESS, "https://vault.test");
        let rig = Rig::start(world, &settings, &[("VAULT_TOKEN", ROOT)]).await;
        assert_eq!(rig.key().await.unwrap(), "team-key-0123456789");
        for (status, error) in [
            (400, "Upgrading from non-versioned to versioned data."),
            (429, "rate limit quota exceeded"),
            (473, "a performance standby"),
        ] {
            *trouble.lock() = (status, error);
            rig.until_logged(error).await;
            assert_eq!(rig.key().await.unwrap(), "team-key-0123456789", "{status}");
        }
        // A deletion does, even if its mount cannot be looked up again.
        *trouble.lock() = (404, "deleted");
        rig.until_key(None).await;
    });
}

#[test]
fn a_proxy_may_keep_vaults_own_paths_from_postern() {
    in_world(async |world| {
        let handler = |seen: &Seen| match seen.target() {
            target if target.starts_with("/v1/sys/") => respond(403, &[], "<h1>Forbidden</h1>"),
            target if target.starts_with("/v1/secret/data/") => {
                respond(200, &[], r#"{"data": {"data": {"key": "team-key-0123456789"}}}"#)
            }
            _ => respond(200, &[], "{}"),
        };
        world.origin(&["vault.test"], handler).await;
        let settings = settings("").replace(ADDRESS, "https://vault.test");
        let rig = Rig::start(world, &settings, &[("VAULT_TOKEN", ROOT)]).await;
        assert_eq!(rig.key().await.unwrap(), "team-key-0123456789");
    });
}

#[test]
fn an_approle_logs_in_again_when_its_token_runs_out_or_is_revoked() {
    in_world(async |world| {
        let vault = Vault::start(world).await;
        vault.post("sys/auth/approle", json!({"type": "approle"})).await;
        let role = |ttl: u64| json!({"role_id": "postern", "token_policies": ["reader"], "token_ttl": ttl, "token_max_ttl": ttl});
        vault.post("auth/approle/role/postern", role(2)).await;
        let made = vault.post("auth/approle/role/postern/secret-id", json!({})).await;
        let secret_id = made["data"]["secret_id"].as_str().unwrap();
        world.write("secret-id", format!("{secret_id}\n"));
        let auth = r#"auth = { method = "approle", role_id = "postern", secret_id = "file:../secret-id" }"#;
        let rig = Rig::start(world, &settings(auth), &[]).await;
        assert_eq!(rig.key().await.unwrap(), "acme-key-0123456789");

        eventually("a new login", async || vault.served("auth/approle/login") > 1).await;

        vault.post("auth/approle/role/postern", role(3600)).await;
        let leases = || vault.served("auth/approle/login") + vault.served("auth/token/renew-self");
        let before = leases();
        eventually("a long lease", async || leases() > before).await;
        vault.post("sys/leases/revoke-prefix/auth/approle/login", json!({"sync": true})).await;
        vault.put("secret/data/tenants/acme", "new-key-0123456789").await;
        rig.until_key(Some("new-key-0123456789")).await;
        rig.assert_hidden(&[secret_id, "hvs."]).await;
    });
}

#[test]
fn a_kubernetes_service_account_logs_in() {
    in_world(async |world| {
        let account =
            json!({"namespace": "egress", "serviceaccount": {"name": "postern", "uid": "1"}});
        let subject = "system:serviceaccount:egress:postern";
        let parts = [
            json!({"alg": "RS256"}),
            json!({"sub": subject, "kubernetes.io": account}),
            json!("signature"),
        ];
        let jwt = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let issued = jwt.clone();
        let review = move |seen: &Seen| {
            let status = json!({"authenticated": seen.json()["spec"]["token"] == issued, "user": {"username": subject, "uid": "1"}});
            respond(
                201,
                &[("content-type", "application/json")],
                json!({"status": status}).to_string(),
            )
        };
        let reviewer = world.origin(&["cluster.test"], review).await;
        let vault = Vault::start(world).await;
        vault.post("sys/auth/cluster", json!({"type": "kubernetes"})).await;
        let host = format!("https://{}", reviewer.address);
        let cluster = json!({"kubernetes_host": host, "kubernetes_ca_cert": world.ca.pem(), "disable_local_ca_jwt": true});
        vault.post("auth/cluster/config", cluster).await;
        let role = json!({"bound_service_account_names": "postern", "bound_service_account_namespaces": "egress", "token_policies": "reader"});
        vault.post("auth/cluster/role/egress", role).await;

        world.write("jwt", format!("{jwt}AA"));
        let auth = r#"auth = { method = "kubernetes", mount = "cluster", role = "egress", jwt = "file:../jwt" }"#;
        let rig = Rig::start(world, &settings(auth), &[]).await;
        assert_eq!(rig.key().await, None);
        rig.until_logged("cannot log in").await;
        world.write("jwt", &jwt);
        rig.until_key(Some("acme-key-0123456789")).await;
        rig.assert_hidden(&[&jwt]).await;
    });
}

/// Only Vault Enterprise and OpenBao have namespaces and redirecting standbys to test against.
#[test]
fn the_namespace_is_sent_and_a_standby_is_followed_over_tls() {
    in_world(async |world| {
        let handler = |seen: &Seen| match seen.host() {
            "standby.test" => {
                respond(307, &[("location", &format!("https://active.test{}", seen.target()))], "")
            }
            _ if seen.target().starts_with("/v1/sys/") => {
                let mount = json!({"path": "team/ml/secret/", "options": {"version": "2"}});
                respond(200, &[], json!({"data": mount}).to_string())
            }
            _ => respond(
                200,
                &[],
                json!({"data": {"data": {"key": "team-key-0123456789"}}}).to_string(),
            ),
        };
        let vault = world.origin(&["standby.test", "active.test"], handler).await;
        let settings = format!(
            "{}\n[vault]\naddress = \"https://standby.test/\"\nnamespace = \"team\"",
            SERVICE.replace("vault:", "vault:ml/")
        );
        let rig = Rig::start(world, &settings, &[("VAULT_TOKEN", ROOT)]).await;
        assert_eq!(rig.key().await.unwrap(), "team-key-0123456789");
        assert!(vault.seen().iter().all(|seen| seen.header("x-vault-namespace") == Some("team")));
        assert!(vault.seen().iter().any(|seen| seen.target() == "/v1/ml/secret/data/tenants/acme"));
    });
}

#[test]
fn a_login_error_that_quotes_the_secret_id_is_logged_without_it() {
    in_world(async |world| {
        let handler = |seen: &Seen| {
            let error = format!("invalid secret_id {}", seen.json()["secret_id"]);
            respond(400, &[], json!({"errors": [error]}).to_string())
        };
        world.origin(&["vault.test"], handler).await;
        let auth = r#"auth = { method = "approle", role_id = "r", secret_id = "env:ID" }"#;
        let settings = format!("{SERVICE}\n[vault]\naddress = \"https://vault.test\"\n{auth}");
        let rig = Rig::start(world, &settings, &[("ID", "spent-id-0123456789")]).await;
        assert_eq!(rig.key().await, None);
        rig.until_logged("invalid secret_id").await;
        rig.assert_hidden(&["spent-id-0123456789"]).await;
    });
}
