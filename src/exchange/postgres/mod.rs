//! A connection to a PostgreSQL service. Postern ends the client's login and makes its own, and
//! then relays.

mod cancel;
mod client;
mod passwords;

use std::sync::Arc;

use bytes::Bytes;
use tracing::Instrument;

use super::admission::Admission;
use super::authorize::{Payload, Permit, authorize};
use super::record::{RecordSubject, RequestRecord};
use super::refusal::Refused;
use super::state::ProxyState;
use super::tunnel;
use crate::domain::{Authority, Code, PostgresLogin, Refusal};
use crate::framing::postgres::{Boundaries, Startup};
use crate::policy::{Intent, PostgresFacts, PostgresRequest};
use crate::scheduler;
use crate::session::Caller;
use crate::socket::Socket;
use crate::telemetry::Interruption;
use crate::upstream::postgres::{Backend, LoginAttempt, LoginFailure, Server};
use crate::vault::{Key, Lease};
use cancel::CancelOnDrop;
pub use cancel::cancel;
pub use client::{Client, STEP_TIMEOUT};
use passwords::Rotations;

/// A server's connection, and what relaying it needs.
struct LoggedIn {
    backend: Backend,
    lease: Option<Arc<Lease>>,
    rotations: Option<Rotations>,
}

/// Serves a client that has sent its start-up message.
pub async fn log_in(
    proxy: &Arc<ProxyState>,
    mut record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    to: Authority,
    mut client: Client,
    startup: Startup,
) {
    let facts = PostgresFacts::new(to, PostgresRequest::Login(startup.login.clone()));
    record.subject = RecordSubject::Postgres(facts.clone().into());
    let span = record.span.clone();
    let admitted = Box::pin(admit(proxy, record, caller, facts, &mut client, &startup));
    let mut permit = match admitted.await {
        Ok(Some(permit)) => permit,
        Ok(None) => return,
        Err(refused) => return Box::pin(client.refuse(refused, None)).await,
    };
    permit.begin();
    match Box::pin(connect(&permit, startup)).instrument(span).await {
        Ok(logged_in) => relay(permit, client.socket, logged_in).await,
        Err(LoginFailure { refusal, sqlstate }) => {
            let refused = permit.admission.refuse(refusal);
            drop(permit);
            Box::pin(client.refuse(refused, sqlstate)).await;
        }
    }
}

/// Checks the client's password, and authorizes. `None` if the client has left.
async fn admit(
    proxy: &Arc<ProxyState>,
    record: Box<RequestRecord>,
    caller: Result<Caller, Refusal>,
    mut facts: PostgresFacts,
    client: &mut Client,
    startup: &Startup,
) -> Result<Option<Permit>, Refused> {
    let mut admission = Admission::new(proxy, record, caller).await?;
    let snapshot = admission.snapshot.clone();
    let permissions = &snapshot.permissions;
    // Without a placeholder, the client would only say that it lacks a password.
    if let Some(service) = permissions.database_for(&facts).filter(|it| permissions.may_hold(it)) {
        let is_right = client.authenticate(startup, snapshot.credential(service).scram()).await;
        let is_right = is_right.map_err(|refusal| admission.refuse(refusal))?;
        facts.placeholder = is_right.then(|| service.name.clone());
    }
    let facts = Arc::new(facts);
    admission.record.subject = RecordSubject::Postgres(facts.clone());
    tokio::select! {
        biased;
        permit = authorize(admission, Intent::Postgres(facts), Payload::None) => permit.map(Some),
        () = tunnel::until_reset(&mut client.socket) => Ok(None),
    }
}

async fn connect(permit: &Permit, startup: Startup) -> Result<LoggedIn, LoginFailure> {
    let Admission { proxy, snapshot, record, counter, stream } = &permit.admission;
    let no_password = || Refusal::new(Code::SecretUnavailable, "the service has no password");
    let service = permit.swapped_service().ok_or_else(no_password)?;
    let postgres = service.kind.postgres().ok_or_else(no_password)?;
    stream.reserve_descriptor()?;
    let lease =
        snapshot.lease(&proxy.vault, service, counter.session.snapshot().as_deref()).await?;
    let credential = snapshot.credential(service);
    let slot = || snapshot.slot(&proxy.vault, &credential);
    let material = match &lease {
        Some(lease) => lease.material.clone(),
        None => slot().get().await?,
    };
    let Key::Token(password) = &material.key else { return Err(no_password().into()) };
    let known = if lease.is_some() { vec![password.clone()] } else { slot().known_values() };
    let result_scrubber = passwords::without_short(&material.scrubber, known);
    // The policy has found the client's names equal to the config's.
    let user = lease.as_ref().map_or(startup.login.user, |lease| lease.user.clone());
    let attempt = LoginAttempt {
        login: &PostgresLogin { user, database: startup.login.database },
        settings: &startup.settings,
        password,
        scrubber: &material.scrubber,
        result_scrubber: result_scrubber.clone(),
        min_auth: postgres.min_auth,
        quota: &counter.session.quota,
    };
    let (to, denied) = (&permit.origin().authority(), &snapshot.permissions.denied_addresses);
    let outcome =
        proxy.upstream.log_in(Server { to, denied, timings: &record.timings }, attempt).await;
    match (&lease, &outcome) {
        (Some(lease), Ok(_)) => lease.was_accepted(),
        // Class 28 is "invalid authorization specification".
        (Some(lease), Err(LoginFailure { sqlstate: Some(code), .. })) if code.starts_with("28") => {
            lease.was_rejected();
        }
        _ => {}
    }
    let rotations = lease.is_none().then(|| {
        Rotations::new(&permit.admission, credential, material.scrubber.clone(), result_scrubber)
    });
    Ok(LoggedIn { backend: outcome?, lease, rotations })
}

async fn relay(permit: Permit, client: Socket, logged_in: LoggedIn) {
    let LoggedIn { backend, lease, mut rotations } = logged_in;
    let Backend { socket: mut upstream, key, greeting, ready, mut scrub } = backend;
    let (snapshot, to) = (&permit.admission.snapshot, permit.origin().authority());
    let masked = key.map(|key| cancel::masked(snapshot, &to, key).message().bytes());
    upstream.put_back(&[greeting, masked.unwrap_or_default(), ready.bytes()].concat());

    let (mut boundaries, revoke) = (Boundaries::default(), scheduler::current());
    let running = key.map(|key| CancelOnDrop::new(&permit, key));
    // Nothing is held back at the end of a message, as the client may be waiting for just that.
    let inbound = |chunk: Bytes| {
        rotations.iter_mut().for_each(|it| it.apply_to(&mut scrub));
        let is_whole = boundaries.ends_message(&chunk);
        Ok(scrub.push(chunk, is_whole))
    };
    let relaying = async {
        let interruption = tunnel::relay(permit, client, upstream, inbound).await;
        if let Some(running) = running.filter(|_| interruption != Some(Interruption::Cancelled)) {
            running.disarm();
        }
    };
    let Some(lease) = lease else { return relaying.await };
    // Aborting its own task makes this a revocation like any other.
    let expiry = async {
        lease.ended().await;
        revoke.abort();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = relaying => {}
        () = expiry => {}
    }
}
