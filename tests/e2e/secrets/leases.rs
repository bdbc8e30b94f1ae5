//! Dynamic credentials, from a real Vault for a real PostgreSQL.

use super::hashicorp::{ADDRESS, Vault};
use crate::policy::manual::blocks;
use crate::postgres::manual::PAGE;
use crate::postgres::*;
use crate::support::*;

/// Postern's token has only the policy that the manual gives.
async fn start(world: &World, ttl: &str, max_ttl: &str) -> (Vault, Rig) {
    let (vault, database) = tokio::join!(Vault::start(world), database(world));
    let url = std::fs::read_to_string(world.dir.join("database.url")).unwrap();
    vault.post("sys/mounts/database", json!({ "type": "database" })).await;
    let plugin = "postgresql-database-plugin";
    let server =
        json!({ "plugin_name": plugin, "allowed_roles": "*", "connection_url": url.trim() });
    vault.post("database/config/app", server).await;
    let create =
        r#"CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}'"#;
    let role = json!({ "db_name": "app", "creation_statements": create, "default_ttl": ttl, "max_ttl": max_ttl });
    vault.post("database/roles/agent", role).await;
    vault.post("sys/policies/acl/postern", json!({ "policy": blocks(PAGE, "hcl")[0] })).await;
    let token = vault.post("auth/token/create", json!({ "policies": ["postern"] })).await;
    world.write("vault.token", token["auth"]["client_token"].as_str().unwrap());
    (vault, Rig::on(world, database, &config("agent")).await)
}

fn config(role: &str) -> String {
    let service =
        SERVICE.replace("file:../agent.password", &format!("vault:database/creds/{role}"));
    let login = "auth = { method = 'token', token = 'file:../vault.token' }";
    let settings = format!("[vault]\naddress = '{ADDRESS}'\n{login}\n");
    [HOLDS, &settings, &service.replace("user = 'agent', ", "")].concat()
}

async fn until_roles(world: &World, wanted: &[&str]) {
    let roles = "SELECT rolname FROM pg_roles WHERE rolname LIKE 'v-%' ORDER BY oid";
    let what = format!("the roles {wanted:?}");
    eventually(&what, async || as_owner(world, roles).await == wanted.join("\n")).await;
}

#[test]
fn each_session_has_its_own_role_until_it_ends_or_postern_stops() {
    in_world(async |world| {
        let (vault, mut rig) = start(world, "1h", "24h").await;
        rig.postern.admin("GET", "/v1/secrets", Value::Null).await.expect(200);
        assert_eq!(vault.served("database/creds/agent"), 0);
        let (first, second) = tokio::join!(rig.log_in(), rig.log_in());
        let own = current_user(&first.unwrap()).await;
        assert_eq!(own, current_user(&second.unwrap()).await);

        let other = rig.postern.session(json!({ "profile": "default" })).await;
        let client = rig.postern.client(Way::Connect).session(&other);
        let connection = log_in(&client, "db", other.placeholder("db")).await.unwrap();
        until_roles(world, &[&own, &current_user(&connection).await]).await;
        rig.end(&other).await;
        until_roles(world, &[&own]).await;

        // A role can change its own password, and that costs it only one login.
        rig.psql("sslmode=require", "ALTER ROLE CURRENT_USER PASSWORD 'mine'").await.ok();
        assert_has(&error_of(rig.log_in().await), "28P01 ");
        let next = current_user(&rig.log_in().await.unwrap()).await;
        until_roles(world, &[&next]).await;

        assert_eq!(rig.postern.stop().await, 0);
        let config = rig.postern.config_path().display().to_string();
        let run = ["run", "--config", &config, "--", "psql", "-Atc", "SELECT user"];
        assert!(world.cli(&run).await.ok().starts_with("v-"));
        assert_eq!(
            as_owner(world, "SELECT rolname FROM pg_roles WHERE rolname LIKE 'v-%'").await,
            ""
        );
    });
}

#[test]
fn a_lease_is_renewed_and_its_connections_end_with_it() {
    in_world(async |world| {
        let (vault, rig) = start(world, "6s", "14s").await;
        let old = rig.log_in().await.unwrap();
        let first = current_user(&old).await;
        let (new, second) = eventually("a new role near `max_ttl`", async || {
            let connection = rig.log_in().await.unwrap();
            let user = current_user(&connection).await;
            (user != first).then_some((connection, user))
        })
        .await;
        assert!(vault.served("sys/leases/renew") >= 2);
        assert_eq!(current_user(&old).await, first);
        eventually("the old connection's end", async || old.is_closed()).await;
        assert_eq!(current_user(&new).await, second);

        vault.post("sys/leases/revoke-prefix/database/creds/agent", json!({})).await;
        eventually("the new connection's end", async || new.is_closed()).await;
        vault.post("sys/seal", json!({})).await;
        assert_has(
            &error_of(rig.log_in().await),
            "57P03 Postern refused this (secret_unavailable)",
        );
        assert_has(&rig.postern.log(), "Vault is sealed");
    });
}

#[test]
fn a_change_of_the_vault_role_cuts_the_old_roles_connections() {
    in_world(async |world| {
        let (_vault, rig) = start(world, "1h", "24h").await;
        let connection = rig.log_in().await.unwrap();
        rig.postern.reload(&config("agent")).await.expect(200);
        until_roles(world, &[&current_user(&connection).await]).await;
        rig.postern.reload(&config("reader")).await.expect(200);
        eventually("the connection's end", async || connection.is_closed()).await;
        until_roles(world, &[]).await;
    });
}

#[test]
fn a_renewal_that_the_database_fails_is_tried_again() {
    in_world(async |world| {
        let (vault, rig) = start(world, "8s", "1h").await;
        let connection = rig.log_in().await.unwrap();
        let user = current_user(&connection).await;
        let renew_with = async |sql: &str| {
            vault.post("database/roles/agent", json!({ "renew_statements": sql })).await;
        };
        renew_with("SELECT 1/0").await;
        let has_failed = async || rig.postern.log().contains("cannot renew the lease of");
        eventually("a failed renewal", has_failed).await;
        renew_with("SELECT 1").await;
        let failed = vault.served("sys/leases/renew");
        eventually("another renewal", async || vault.served("sys/leases/renew") > failed).await;
        assert_eq!(current_user(&connection).await, user);
    });
}
