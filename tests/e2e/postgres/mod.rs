//! Logins to a real PostgreSQL, and to servers that misbehave.

mod cancel;
mod clients;
pub mod manual;
mod servers;

use tokio_postgres::NoTls;

use crate::support::*;

pub const CANARY: &str = "Ik7Qw2-agent-canary-Zx93";
pub const URL: &str = "tcp://db.test:5432";
pub const SERVICE: &str = "
    [upstream]
    private_hosts = ['db.test']

    [service.db]
    hosts = ['db.test']
    secret = 'file:../agent.password'
    postgres = { user = 'agent', database = 'app' }
";
pub const HOLDS: &str = "[profile.default]\nservices = ['db']\n";

/// The database `app` at db.test, with the role `agent`, and a sandbox that has a session.
pub struct Rig {
    pub postern: Postern,
    pub sandbox: Sandbox,
    pub session: Session,
    _database: Database,
}

pub async fn database(world: &World) -> Database {
    let database = Database::new(world).await;
    world.dns.set("db.test", &[World::HOST.into()]);
    world.write("agent.password", CANARY);
    let setup = format!(
        "CREATE DATABASE app; CREATE ROLE other; CREATE ROLE agent LOGIN PASSWORD '{CANARY}' IN ROLE other;"
    );
    as_owner(world, &setup).await;
    database
}

/// Runs SQL as the superuser, past Postern.
pub async fn as_owner(world: &World, sql: &str) -> String {
    let url = std::fs::read_to_string(world.dir.join("database.url")).unwrap();
    let mut psql = world.command("psql");
    psql.args(["-qAt", "-v", "ON_ERROR_STOP=1", url.trim()]);
    psql.run_with_input(sql.as_bytes()).await.ok().trim().into()
}

pub async fn until_running(world: &World, count: usize) {
    let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    let what = format!("{count} running queries");
    eventually(&what, async || as_owner(world, sleepers).await == count.to_string()).await;
}

/// Without TLS, by any way in.
pub async fn log_in(
    client: &Client,
    user: &str,
    password: &str,
) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
    let mut settings = tokio_postgres::Config::new();
    settings.user(user).password(password).dbname("app");
    let (queries, connection) =
        settings.connect_raw(client.stream(URL).await.unwrap(), NoTls).await?;
    tokio::spawn(connection);
    Ok(queries)
}

pub async fn current_user(connection: &tokio_postgres::Client) -> String {
    connection.query_one("SELECT current_user::text", &[]).await.unwrap().get(0)
}

/// The SQLSTATE and the message.
#[track_caller]
pub fn error_of<T>(outcome: Result<T, tokio_postgres::Error>) -> String {
    let error = outcome.err().expect("it was not refused");
    let error = error.as_db_error().unwrap_or_else(|| panic!("{error:?}"));
    format!("{} {}", error.code().code(), error.message())
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{text:?} lacks {wanted:?}");
}

impl Rig {
    pub async fn start(world: &World, config: &str) -> Self {
        Self::on(world, database(world).await, config).await
    }

    pub async fn on(world: &World, _database: Database, config: &str) -> Self {
        let postern = world.postern_with(config, &[("POSTERN_LOG", "trace")]).await;
        let sandbox = world.sandbox_behind(&postern).await;
        let session = postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        Self { postern, sandbox, session, _database }
    }

    pub async fn log_in(&self) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
        let user = self.session.json["env"]["PGUSER"].as_str().unwrap();
        log_in(&self.sandbox.client(Way::Transparent), user, self.session.placeholder("db")).await
    }

    /// In the sandbox, with the session's variables.
    pub async fn psql(&self, settings: &str, sql: &str) -> Output {
        let env = self.session.json["env"].as_object().unwrap().iter();
        let mut psql = self.sandbox.command("psql");
        psql.envs(env.map(|(name, value)| (name, value.as_str().unwrap())));
        psql.env("PGSSLROOTCERT", self.postern.ca_path());
        psql.args(["-qAtw", "-d", settings, "-c", sql]).run().await
    }

    pub async fn end(&self, session: &Session) {
        let path = format!("/v1/sessions/{}", session.id);
        self.postern.admin("DELETE", &path, Value::Null).await.expect(200);
    }

    pub fn assert_hidden(&self, password: &str) {
        let audit = Value::from(self.postern.audit());
        let all = format!("{}{audit}{}", self.postern.log(), self.session.json);
        assert!(!all.contains(password), "the password has leaked");
    }
}
