//! From a token or a source address to a session.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::limits::Quota;
use super::manage::NewSession;
use super::{Session, Sessions};
use crate::credential::TokenKey;
use crate::domain::{Actor, Code, Refusal, SessionId, SessionRecord, sha256_hex};
use crate::policy::{Policy, Profile};
use crate::store::{self, StoreError};

/// Sessions that `sources` may make in a second.
const FIRST_SIGHTS: u32 = 5000;

#[derive(Clone)]
pub struct Caller {
    pub session: Arc<Session>,
    /// The generation of the token that it showed, if it showed one.
    pub(super) token: Option<u32>,
}

impl Sessions {
    /// By the token if there is one, else by the source.
    pub async fn identify(&self, source: IpAddr, token: Option<&str>) -> Result<Caller, Refusal> {
        loop {
            let caller = match self.known(source, token) {
                Some(outcome) => outcome?,
                None => Box::pin(self.look_further(source, token)).await?,
            };
            match self.unwatched(&caller.session).filter(|_| token.is_none()) {
                Some(namespace) => Box::pin(self.wait_for_watch(namespace)).await?,
                None => return Ok(caller),
            }
        }
    }

    /// The session of an address, if this node has one already.
    pub fn at(&self, source: IpAddr) -> Option<Caller> {
        let session = match self.sole.get() {
            Some(id) => self.session(id.as_str())?,
            None => self.index.read().by_source.get(&source).cloned()?,
        };
        Some(Caller { session, token: None })
    }

    /// Gives every address to one session, for a Postern that serves a single sandbox.
    pub fn serve_only(&self, id: &SessionId) {
        self.sole.get_or_init(|| id.clone());
    }

    fn known(&self, source: IpAddr, token: Option<&str>) -> Option<Result<Caller, Refusal>> {
        let Some(token) = token else { return self.at(source).map(Ok) };
        let session = self.session(TokenKey::claimed_id(token)?)?;
        let snapshot = session.snapshot()?;
        let generation = snapshot.generation_of(token.as_bytes())?;
        if !self.is_honoured_from(source, &session, &snapshot.record) {
            let message = format!("this token is not honoured from {source}");
            let fix = "use it from the session's own `source`";
            return Some(Err(Refusal::new(Code::NoSession, message).fix(fix)));
        }
        Some(Ok(Caller { session, token: Some(generation) }))
    }

    /// The session that a JWT names. Whether to believe the JWT is up to the caller.
    pub(super) async fn named(&self, source: IpAddr, id: &SessionId) -> Result<Caller, Refusal> {
        if self.has_peers() && self.session(id.as_str()).is_none() {
            // Another node may have made it a moment ago.
            Box::pin(self.refresh()).await.map_err(|_| store::unavailable())?;
        }
        let why = match self.session(id.as_str()).filter(|it| it.snapshot().is_some()) {
            Some(session) if self.is_honoured_from(source, &session, &session.record()) => {
                return Ok(Caller { session, token: None });
            }
            Some(_) => format!("is not honoured from {source}"),
            None => "is not active".into(),
        };
        Err(Refusal::new(Code::NoSession, format!("the JWT names the session {id}, which {why}")))
    }

    fn is_honoured_from(
        &self,
        source: IpAddr,
        session: &Arc<Session>,
        record: &SessionRecord,
    ) -> bool {
        match self.at(source) {
            Some(resident) if Arc::ptr_eq(&resident.session, session) => true,
            // A token takes precedence over a session that `sources` made.
            Some(resident) if !resident.session.record().implicit => false,
            _ => record.sources.is_empty(),
        }
    }

    async fn look_further(&self, source: IpAddr, token: Option<&str>) -> Result<Caller, Refusal> {
        let could_be_new = token.is_none_or(|token| self.key.sealed_id(token).is_some());
        if could_be_new && self.has_peers() {
            // Another node may have made it a moment ago.
            self.refresh().await.map_err(|_| store::unavailable())?;
        }
        let mut address = source;
        if token.is_none() && self.at(source).is_none() {
            address = self.first_on_link(source);
            if self.at(address).is_none() {
                self.first_sight(address).await?;
            }
            if self.at(address).is_none() {
                self.wait_for_session(address).await;
            }
        }
        self.known(address, token).unwrap_or_else(|| {
            let (message, fix) = match token {
                Some(_) => ("the token is not that of an active session".into(), "ask the platform for a new session".into()),
                None => (
                    format!("no active session has the address {source}"),
                    format!(
                        "send a session's token, run `postern session create --profile PROFILE --source {source}`, or add the address to a profile's `sources`"
                    ),
                ),
            };
            Err(Refusal { code: Code::NoSession, message, fix: Some(fix) })
        })
    }

    async fn first_sight(&self, source: IpAddr) -> Result<(), Refusal> {
        let policy = self.policy();
        let Some(profile) = policy.profile_for_source(source) else { return Ok(()) };
        if self.index.read().barred.contains(&source) {
            return Ok(());
        }
        if self
            .implicit_session_rate
            .reserve(Quota::each_second(FIRST_SIGHTS), Instant::now())
            .is_none()
        {
            return Err(Refusal::new(Code::Overloaded, "too many new addresses at once"));
        }
        let new = NewSession {
            profile: profile.name.to_string(),
            id: Some(self.id_for(source)?),
            sources: vec![source],
            ..NewSession::default()
        };
        let record = SessionRecord {
            implicit: true,
            request_digest: implicit_digest(profile),
            ..new.into_record(&self.network)
        };
        match self.store.create_session(record, &Actor::System).await {
            Ok(created) => self.catch_up(created.into_stored().version).await,
            Err(StoreError::Conflict(_)) => self.refresh().await.map(|()| {
                let index = &mut *self.index.write();
                if !index.by_source.contains_key(&source) {
                    index.barred.insert(source);
                }
            }),
            Err(error) => Err(error),
        }
        .map_err(|_| store::unavailable())
    }

    /// The same on every node of a network, and each time that the address is seen.
    fn id_for(&self, source: IpAddr) -> Result<SessionId, Refusal> {
        let id = format!("ip-{source}").replace(':', "-");
        let scoped = match self.network.as_str() {
            "local" => id.parse(),
            network => (format!("{id}_{network}").parse())
                .or_else(|_| format!("{id}_{:.16}", sha256_hex(network.as_bytes())).parse()),
        };
        Ok(scoped?)
    }
}

fn implicit_digest(profile: &Profile) -> String {
    format!("sources of {}", profile.name)
}

/// Whether `sources` made this session, and would no longer make it the same.
pub(super) fn is_outdated(record: &SessionRecord, policy: &Policy) -> bool {
    let profile = || record.sources.first().and_then(|source| policy.profile_for_source(*source));
    record.implicit && profile().is_none_or(|now| implicit_digest(now) != record.request_digest)
}
