//! A service that is a PostgreSQL database.

use std::fmt;

use serde::Deserialize;

use super::{Authority, Invalid, SessionId, Template, Vars, excerpt};

#[derive(Debug, Clone)]
pub struct Postgres {
    /// Never empty. A sandbox's variables name the first.
    pub servers: Vec<Authority>,
    /// With a lease from Vault, only the sandbox uses this name.
    pub user: Template,
    pub database: Template,
    pub min_auth: PostgresAuth,
    /// The sandbox's variables that hold the database's URL.
    pub url_env: Vec<String>,
}

impl Postgres {
    pub const PORT: u16 = 5432;

    pub fn login(&self, id: &SessionId, vars: &Vars) -> Result<PostgresLogin, Invalid> {
        let (user, database) = (self.user.fill(id, vars)?, self.database.fill(id, vars)?);
        // The server would cut it short, and so two tenants could get one database.
        if user.len().max(database.len()) > PostgresLogin::MAX_NAME {
            return Err(Invalid::new("the name of a user or a database is at most 63 bytes"));
        }
        Ok(PostgresLogin { user, database })
    }
}

/// What a client asks to log in to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PostgresLogin {
    pub user: String,
    pub database: String,
}

impl PostgresLogin {
    pub const MAX_NAME: usize = 63;
}

impl fmt::Display for PostgresLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [user, database] = [&self.user, &self.database].map(|it| excerpt(it, Self::MAX_NAME));
        write!(f, "\"{user}\" in the database \"{database}\"")
    }
}

/// The ways in which a server can ask for a password, the weakest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum PostgresAuth {
    /// In clear text, inside TLS.
    #[serde(rename = "password")]
    Password,
    #[serde(rename = "md5")]
    Md5,
    #[serde(rename = "scram-sha-256")]
    Scram,
    /// SCRAM with channel binding.
    #[default]
    #[serde(rename = "scram-sha-256-plus")]
    ScramPlus,
}

impl PostgresAuth {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Password => "password",
            Self::Md5 => "md5",
            Self::Scram => "scram-sha-256",
            Self::ScramPlus => "scram-sha-256-plus",
        }
    }
}
