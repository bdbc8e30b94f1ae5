//! A service with `postgres`, which is a database and takes no HTTP.

use super::{Reach, variable, variant};
use crate::config::keys;
use crate::config::value::{Table, Value};
use crate::domain::{Auth, Authority, Origin, Postgres, PostgresLogin, Template};

pub const OPERATION: &str = "login";
/// The other keys of a service are about HTTP.
const KEYS: [&str; 7] =
    ["postgres", "hosts", "secret", "oauth2", "env", "placeholder", "placeholder_shape"];

pub fn read(service: &Table<'_>, auth: Option<&Auth>) -> Option<Postgres> {
    for stray in service.at.entries() {
        if keys::SERVICE.iter().any(|key| key.name == stray.key) && !KEYS.contains(&stray.key) {
            stray.error::<()>(format!("`{}` does not go with `postgres`", stray.key));
        }
    }
    if service.get("oauth2").is_none() {
        service.need("secret");
    }
    let table = service.table("postgres");
    let is_leased = auth.and_then(Auth::secret).is_some_and(|it| it.lease_path().is_some());
    let user = match table.get("user") {
        None if is_leased => service.at.accept(service.at.key.to_ascii_lowercase().parse()),
        _ => table.need("user").and_then(name),
    };
    let database = table.need("database").and_then(name);
    let min_auth = table.read("min_auth", |value| variant(value.choice(keys::POSTGRES_AUTH)?));
    let url_env = table.list("url_env", |value| variable(value, value.text()?));
    let hosts = service.need("hosts")?;
    let servers = Vec::from_iter(hosts.items().into_iter().map(server));
    if servers.is_empty() {
        return hosts.error("a service needs at least one host");
    }
    Some(Postgres {
        servers: servers.into_iter().collect::<Option<_>>()?,
        user: user?,
        database: database?,
        min_auth: min_auth.unwrap_or_default(),
        url_env,
    })
}

pub(super) fn reach(postgres: &Postgres) -> Reach {
    let base = Origin::new(postgres.servers[0].clone(), true);
    Reach { sites: Vec::new(), base, base_path: String::new() }
}

fn name(value: Value<'_>) -> Option<Template> {
    let text = value.text()?;
    if text.len() > PostgresLogin::MAX_NAME || text.contains(char::is_control) {
        return value.expected("a name of at most 63 bytes, with no control character");
    }
    value.parsed()
}

fn server(value: Value<'_>) -> Option<Authority> {
    let text = value.text()?;
    // It is not quoted, as a URL may hold the password.
    if text.contains(['*', '/', '@']) {
        return value
            .expected("a database's host and perhaps its port, as in \"db.example.com:5432\"");
    }
    let server = value.accept(Authority::parse(text, Some(Postgres::PORT)))?;
    if Origin::new(server.clone(), false).is_confidential() {
        value.warn(
            "in a sandbox, this is the sandbox's own loopback",
            "use a name that the server's certificate has, with `connect_to` under [upstream]"
                .to_owned(),
        );
    }
    Some(server)
}
