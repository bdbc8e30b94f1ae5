//! Postern's own login, on a verified connection.

use std::fmt::Display;
use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;
use zeroize::Zeroizing;

use crate::credential::{ScrubStream, Scrubber};
use crate::domain::{Authority, Code, PostgresAuth, PostgresLogin, Refusal, Secret, excerpt};
use crate::framing::postgres::{CancelKey, HEADER, Message, Setting, Startup, auth, tag, texts};
use crate::resources::ResourceQuota;
use crate::socket::{self, Socket, write_chunk};
use crate::tls::postgres::channel_binding;
use crate::upstream::describe;

/// The most that a server may send before it is ready for a query.
const MAX_GREETING: usize = 64 << 10;
const MAX_QUOTED: usize = 400;

pub struct LoginAttempt<'a> {
    pub login: &'a PostgresLogin,
    pub settings: &'a [Setting],
    pub password: &'a Secret,
    /// For what the server sends until it has accepted the password, and for the rest.
    pub scrubber: &'a Arc<Scrubber>,
    pub result_scrubber: Arc<Scrubber>,
    pub min_auth: PostgresAuth,
    /// Hashes the password, as many times as the server asks, away from the worker's thread.
    pub quota: &'a ResourceQuota,
}

/// A connection that is ready for a query.
pub struct Backend {
    pub socket: Socket,
    pub key: Option<CancelKey>,
    /// Its parameters and notices.
    pub greeting: Vec<u8>,
    pub ready: Message,
    /// For all that the server sends from here on.
    pub scrub: ScrubStream,
}

pub struct LoginFailure {
    pub refusal: Refusal,
    /// The server's own, by which clients tell whether to try again.
    pub sqlstate: Option<String>,
}

impl From<Refusal> for LoginFailure {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, sqlstate: None }
    }
}

struct Conversation<'a> {
    attempt: LoginAttempt<'a>,
    to: &'a Authority,
    socket: Socket,
    received: usize,
    scrub: ScrubStream,
}

impl LoginAttempt<'_> {
    pub(super) async fn run(self, to: &Authority, socket: Socket) -> Result<Backend, LoginFailure> {
        let startup = Startup::bytes(self.login, self.settings);
        let mut scrub = ScrubStream::default();
        scrub.add(self.scrubber.clone());
        let mut conversation = Conversation { attempt: self, to, socket, received: 0, scrub };
        conversation.send(&startup).await?;
        conversation.authenticate().await?;
        // From here on the server quotes what the sandbox chose, such as a setting's value.
        conversation.scrub.replace(conversation.attempt.result_scrubber.clone());
        conversation.until_ready().await
    }
}

impl Conversation<'_> {
    async fn authenticate(&mut self) -> Result<(), LoginFailure> {
        let LoginAttempt { login, password, .. } = self.attempt;
        let password = password.expose().as_bytes();
        match self.next_request().await? {
            (auth::SASL, offered) => self.scram(&offered).await?,
            (auth::MD5, salt) => {
                self.accept(PostgresAuth::Md5, "asks for an MD5 hash of the password")?;
                let salt = salt.try_into().map_err(|_| self.failed("its MD5 salt is malformed"))?;
                let hash = Zeroizing::new(md5_hash(login.user.as_bytes(), password, salt));
                self.send_password(hash.as_bytes()).await?;
            }
            (auth::CLEAR_TEXT, _) => {
                self.accept(PostgresAuth::Password, "asks for the password in clear text")?;
                self.send_password(password).await?;
            }
            // As with clear text, the server has proven nothing beyond its certificate.
            (auth::OK, _) => return self.accept(PostgresAuth::Password, "asks for no password"),
            _ => return Err(self.failed("it asks for GSSAPI, or another way that Postern lacks")),
        }
        self.expect(auth::OK).await.map(drop)
    }

    async fn scram(&mut self, offered: &[u8]) -> Result<(), LoginFailure> {
        let offers = |name: &str| texts(offered).any(|it| it == name.as_bytes());
        let binding = socket::tls::peer_certificate(&self.socket).and_then(channel_binding);
        let (mechanism, binding) = match binding {
            Some(hash) if offers(SCRAM_SHA_256_PLUS) => {
                (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
            }
            _ if !offers(SCRAM_SHA_256) => return Err(self.failed("it offers no SCRAM-SHA-256")),
            hash => {
                self.accept(PostgresAuth::Scram, "offers SCRAM without channel binding")?;
                // With the first, a server that did offer binding learns that the offer was removed.
                let none = hash.map(|_| ChannelBinding::unrequested());
                (SCRAM_SHA_256, none.unwrap_or_else(ChannelBinding::unsupported))
            }
        };
        let mut scram = ScramSha256::new(self.attempt.password.expose().as_bytes(), binding);
        let mut first = BytesMut::new();
        frontend::sasl_initial_response(mechanism, scram.message(), &mut first)
            .map_err(|why| self.failed(why))?;
        self.send(&first).await?;

        let challenge = self.expect(auth::SASL_CONTINUE).await?;
        // It refuses more than 100,000 iterations.
        let hashing =
            self.attempt.quota.run_blocking(move || scram.update(&challenge).map(|()| scram));
        let hashed =
            hashing.await.ok_or_else(|| self.failed("the password could not be hashed"))?;
        let mut scram = hashed.map_err(|why| self.failed(why))?;
        self.send(&Message { tag: tag::PASSWORD, body: scram.message().into() }.bytes()).await?;
        let proof = self.expect(auth::SASL_FINAL).await?;
        scram.finish(&proof).map_err(|why| self.failed(why))
    }

    async fn until_ready(mut self) -> Result<Backend, LoginFailure> {
        let (mut key, mut greeting) = (None, Vec::new());
        loop {
            let message = self.next().await?;
            match message.tag {
                tag::READY => {
                    let Self { socket, scrub, .. } = self;
                    return Ok(Backend { socket, key, greeting, ready: message, scrub });
                }
                tag::BACKEND_KEY => key = CancelKey::parse(&message.body),
                tag::AUTHENTICATION => return Err(self.failed("it asks for a second login")),
                _ => greeting.extend(message.bytes()),
            }
        }
    }

    fn accept(&self, method: PostgresAuth, what: &str) -> Result<(), LoginFailure> {
        let (to, least) = (self.to, self.attempt.min_auth);
        if method >= least {
            return Ok(());
        }
        let message = format!("{to} {what}, and the service needs at least {}", least.as_str());
        let fix = format!(
            "have the server use SCRAM with channel binding, or set min_auth = \"{}\" in the \
             service's `postgres`",
            method.as_str()
        );
        Err(Refusal::new(Code::UpstreamUnreachable, message).fix(fix).into())
    }

    async fn expect(&mut self, wanted: u32) -> Result<Vec<u8>, LoginFailure> {
        match self.next_request().await? {
            (kind, data) if kind == wanted => Ok(data),
            _ => Err(self.failed("it left the exchange that it had begun")),
        }
    }

    async fn next_request(&mut self) -> Result<(u32, Vec<u8>), LoginFailure> {
        loop {
            let message = self.next().await?;
            match message.as_authentication() {
                Some((kind, data)) => return Ok((kind, data.into())),
                None if message.tag == tag::NOTICE => {}
                None => return Err(self.failed("it sent something other than a login's messages")),
            }
        }
    }

    async fn next(&mut self) -> Result<Message, LoginFailure> {
        let read = self.socket.read_parsed(Message::parse).await;
        let message = read.map_err(|why| self.failed(describe(&why)))?;
        let message = message.map_err(|why| self.failed(why))?;
        self.received += HEADER + message.body.len();
        if self.received > MAX_GREETING {
            return Err(self.failed("it sent too much before it was ready"));
        }
        if message.tag != tag::ERROR {
            return Ok(message);
        }
        let text = |name| String::from_utf8_lossy(message.field(name).unwrap_or_default());
        let is_code =
            |code: &String| code.len() == 5 && code.bytes().all(|b| b.is_ascii_alphanumeric());
        Err(LoginFailure {
            sqlstate: Some(text(b'C').into()).filter(is_code),
            ..self.failed(text(b'M'))
        })
    }

    async fn send_password(&mut self, password: &[u8]) -> Result<(), LoginFailure> {
        let length = (password.len() as u32 + 5).to_be_bytes();
        self.send(&Zeroizing::new([&[tag::PASSWORD][..], &length, password, &[0]].concat())).await
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<(), LoginFailure> {
        write_chunk(&mut self.socket, bytes).await.map_err(|why| self.failed(describe(&why)))
    }

    /// `why` may be the server's words, and those may hold the password.
    fn failed(&self, why: impl Display) -> LoginFailure {
        let why = self.scrub.clone().push(why.to_string().into(), true);
        let why = excerpt(&String::from_utf8_lossy(&why), MAX_QUOTED);
        let message = format!("Postern's login at {} failed: {why}", self.to);
        Refusal::new(Code::UpstreamUnreachable, message).into()
    }
}
