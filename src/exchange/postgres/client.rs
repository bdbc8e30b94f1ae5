//! The sandbox's side of a login: its password, and refusals as PostgreSQL's errors.

use std::time::Duration;

use tokio::time::timeout;

use crate::credential::scram::{self, Verifier};
use crate::domain::{Code, Refusal};
use crate::exchange::refusal::{Refused, in_words};
use crate::framing::postgres::{Message, Parsed, Startup, auth, tag};
use crate::socket::{Socket, write_chunk};

/// For each message of a start-up. No client waits for its user between two of them.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Client {
    pub socket: Socket,
    /// The channel binding of its TLS.
    pub binding: Option<Vec<u8>>,
}

impl Client {
    pub async fn read<T>(&mut self, parse: fn(&[u8]) -> Parsed<T>) -> Result<T, Refusal> {
        match timeout(STEP_TIMEOUT, self.socket.read_parsed(parse)).await {
            Ok(Ok(parsed)) => Ok(parsed?),
            Ok(Err(_)) => Err(broken("broke off")),
            Err(_) => Err(broken("stalled")),
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let sent = timeout(STEP_TIMEOUT, write_chunk(&mut self.socket, bytes)).await;
        sent.map_err(|_| broken("stalled"))?.map_err(|_| broken("broke off"))
    }

    /// Whether its password is right. If so it is told at once, as libpq takes an earlier error for
    /// a reason to try again without TLS.
    pub(super) async fn authenticate(
        &mut self,
        startup: &Startup,
        verifier: &Verifier,
    ) -> Result<bool, Refusal> {
        let offered = scram::mechanisms(self.binding.as_deref());
        let offer = Message::authentication(auth::SASL, offered.as_bytes());
        let first = self.ask(startup.negotiation().into_iter().chain([offer])).await?;
        let (mechanism, first) = first.as_sasl_start().ok_or_else(|| broken("has no SCRAM"))?;
        let challenge = verifier.challenge(mechanism, first, self.binding.as_deref())?;
        let request = Message::authentication(auth::SASL_CONTINUE, challenge.message.as_bytes());
        let Some(proof) = challenge.verify(&self.ask([request]).await?.body)? else {
            return Ok(false);
        };
        let ends = [(auth::SASL_FINAL, proof.as_bytes()), (auth::OK, b"")];
        self.send(&ends.map(|(kind, data)| Message::authentication(kind, data).bytes()).concat())
            .await?;
        Ok(true)
    }

    async fn ask(
        &mut self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Message, Refusal> {
        self.send(&Vec::from_iter(messages.into_iter().flat_map(|it| it.bytes()))).await?;
        let answer = self.read(Message::parse).await?;
        if answer.tag == tag::PASSWORD { Ok(answer) } else { Err(broken("has no password")) }
    }

    /// Records the refusal, and tells the client. `sqlstate` is the server's, if the error was.
    pub async fn refuse(mut self, refused: Refused, sqlstate: Option<String>) {
        let Refused { record, refusal } = &refused;
        let sqlstate = sqlstate.as_deref().unwrap_or(sqlstate_of(refusal.code));
        let detail = format!("Postern's request id is {}.", record.id);
        let error = Message::fatal(sqlstate, &in_words(refusal), &detail);
        refused.record_only();
        if self.send(&error.bytes()).await.is_ok() {
            self.socket.linger().await;
        }
    }
}

fn sqlstate_of(code: Code) -> &'static str {
    match code {
        // protocol_violation
        Code::BadRequest => "08P01",
        // invalid_password
        Code::ForeignCredential => "28P01",
        // too_many_connections
        Code::RateLimited | Code::Overloaded => "53300",
        // sqlclient_unable_to_establish_sqlconnection
        Code::UpstreamUnreachable | Code::UpstreamCertificate | Code::UpstreamTimeout => "08001",
        // cannot_connect_now
        _ if code.is_transient() => "57P03",
        // invalid_authorization_specification
        _ => "28000",
    }
}

fn broken(how: &str) -> Refusal {
    Refusal::bad_request(format!("the PostgreSQL start-up {how}"))
}
