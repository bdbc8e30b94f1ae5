//! Connections to PostgreSQL. Nothing but the request for TLS is sent before the server is verified.

mod login;

use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::dial::{Dialer, Purpose, server_name};
use super::failure::{bypass_advice, handshake_failure, unreachable};
use super::{Upstream, describe, with_timeout};
use crate::domain::{Authority, Code, Phase, Refusal, Timings};
use crate::framing::postgres::{CancelKey, SSL_REQUEST};
use crate::policy::DeniedAddresses;
use crate::socket::{self, Socket, write_chunk};
pub use login::{Backend, LoginAttempt, LoginFailure};

/// A server, and the limits and timings of the connection that it is dialled for.
#[derive(Clone, Copy)]
pub struct Server<'a> {
    pub to: &'a Authority,
    pub denied: &'a DeniedAddresses,
    pub timings: &'a Timings,
}

impl Upstream {
    pub async fn log_in(
        &self,
        server: Server<'_>,
        attempt: LoginAttempt<'_>,
    ) -> Result<Backend, LoginFailure> {
        let (socket, limit) = self.dial_postgres(server).await?;
        let login = async { Ok(attempt.run(server.to, socket).await) };
        with_timeout(limit, server.to, server.timings, login).await?
    }

    /// Returns once the server has closed the connection, which is how it says that it has acted.
    pub async fn cancel(&self, server: Server<'_>, key: CancelKey) -> Result<(), Refusal> {
        let (mut socket, limit) = self.dial_postgres(server).await?;
        let cancel = async {
            let sent = write_chunk(&mut socket, &key.request()).await;
            sent.map_err(|why| unreachable(server.to, describe(&why)))?;
            let _ = socket.read_u8().await;
            Ok(())
        };
        with_timeout(limit, server.to, server.timings, cancel).await
    }

    /// Also gives the time that the next step may take.
    async fn dial_postgres(&self, server: Server<'_>) -> Result<(Socket, Duration), Refusal> {
        let dialer = self.current.load_full();
        let limit = dialer.settings.connect_timeout;
        let socket = with_timeout(limit, server.to, server.timings, connect(&dialer, server));
        Ok((socket.await?, limit))
    }
}

async fn connect(dialer: &Dialer, server: Server<'_>) -> Result<Socket, Refusal> {
    let Server { to, denied, timings } = server;
    let name = server_name(to)?;
    let mut socket = dialer.connect(to, Purpose::Tunnel(denied), timings).await?;
    let secure = async {
        let broke = |why| unreachable(to, describe(&why));
        write_chunk(&mut socket, &SSL_REQUEST).await.map_err(broke)?;
        match socket.read_u8().await.map_err(broke)? {
            b'S' => {}
            b'N' => {
                let message = format!("{to} offers no TLS, and a password never travels without");
                let fix = "set `ssl = on` on the server, with a certificate for that name";
                return Err(Refusal::new(Code::UpstreamCertificate, message).fix(fix));
            }
            // Anyone on the way could have written this error, so it is not passed on.
            _ => return Err(unreachable(to, "it did not answer PostgreSQL's request for TLS")),
        }
        let secured = socket::tls::connect(socket, dialer.postgres.clone(), name).await;
        secured.map_err(|why| {
            let mut refusal = handshake_failure(to, &why);
            // That advice is for HTTP.
            refusal.fix.take_if(|fix| fix.ends_with(&bypass_advice(to)));
            refusal
        })
    };
    Ok(timings.time(Phase::Tls, secure).await?.0.allow_missing_close_notify())
}
