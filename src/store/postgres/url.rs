//! A `postgres://` URL, and the TLS that goes with it.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::domain::Secret;
use crate::tls::client_config_trusting;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Server {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
}

impl Server {
    /// Whoever can write to the database can make sessions, so TLS is never unverified and never
    /// falls back. Errors do not quote the URL, which holds a password.
    pub fn parse(url: &Secret, tls: ClientConfig) -> Result<Self> {
        let url = url.expose().trim();
        ensure!(
            url.starts_with("postgres://") || url.starts_with("postgresql://"),
            "the store's URL must start with postgres://"
        );
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut mode, mut roots, mut rest) = ("prefer", "system", Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = value,
                Some(("sslrootcert", value)) => roots = value,
                _ => rest.push(pair),
            }
        }
        let plain = Secret::new(format!("{base}?{}", rest.join("&")));
        let mut config: Config = plain.expose().parse().map_err(|_| {
            anyhow!(
                "the store's URL is not of the form postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
                 or has an unknown parameter; percent-encode any @ : / ? or % in the password"
            )
        })?;

        config.ssl_mode(match mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" if is_local(&config) => SslMode::Disable,
            "allow" | "prefer" | "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => bail!("the `sslmode` in the store's URL must be verify-full or disable"),
        });
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_application_name().is_none() {
            config.application_name("postern");
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        let tls = match roots {
            "system" => tls,
            path => client_config_trusting(Path::new(&*percent_decode_str(path).decode_utf8()?))
                .context("cannot read the `sslrootcert` in the store's URL")?,
        };
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }
}

fn is_local(config: &Config) -> bool {
    let local = |host: &Host| match host {
        Host::Unix(_) => true,
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|a: IpAddr| a.is_loopback())
        }
    };
    config.get_hosts().iter().all(local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}
