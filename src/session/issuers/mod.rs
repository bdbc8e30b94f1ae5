//! From a platform's JWT to a session.
//!
//! Anyone on the internet can send one, so the cheap checks come first. Only a JWT that has the
//! pinned claims and names an active session can cause a fetch of keys or a check of a signature.

mod keys;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use foldhash::HashMap;
use http::header::USER_AGENT;
use http::{Request, Uri};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::runtime::Handle;

use super::{Caller, Sessions};
use crate::credential::identity_token::{IdentityToken, PublicKey};
use crate::domain::{Code, Invalid, JwtIssuer, Platform, Refusal, SessionId, Time, client_of};
use crate::upstream::Upstream;
use keys::{KeyCache, NoKey};

const MAX_KEY_SET: usize = 256 << 10;
const REMEMBERED: usize = 16_384;
/// After a wrong signature, no new one is checked for that source and session for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Issuers {
    upstream: Arc<Upstream>,
    /// Keys are fetched here, away from the workers.
    runtime: Handle,
    keys: Mutex<HashMap<Uri, KeyCache>>,
    /// Only the signature is remembered, so an expiry or a reload needs no change here.
    verified: Cache<[u8; 32], ()>,
    /// Not by source alone, as a stranger may share a platform's addresses.
    failures: Cache<(IpAddr, u64), Instant>,
}

impl Issuers {
    pub fn new(upstream: Arc<Upstream>) -> Self {
        Self {
            upstream,
            runtime: Handle::current(),
            keys: Mutex::default(),
            verified: Cache::new(REMEMBERED),
            failures: Cache::new(REMEMBERED),
        }
    }

    /// The reason for a `no_session` is for the operator, and not for the client.
    pub async fn identify(
        &self,
        sessions: &Sessions,
        source: IpAddr,
        platform: Platform,
        jwt: &[u8],
    ) -> Result<Caller, Refusal> {
        let active = sessions.config().clone();
        let token = IdentityToken::parse(jwt).map_err(refused)?;
        let issuers = active.config.issuers.iter().filter(|it| it.platform == platform);
        let (issuer, id) = claimed(&token, issuers).map_err(refused)?;
        let caller = sessions.named(source, &id).await?;
        let key = self.key(issuer, &token).await?;
        self.verify(&token, &key, (client_of(source), caller.session.number))?;
        Ok(caller)
    }

    async fn key(
        &self,
        issuer: &JwtIssuer,
        token: &IdentityToken<'_>,
    ) -> Result<Arc<PublicKey>, Refusal> {
        let cache = self.keys.lock().entry(issuer.keys_url.clone()).or_default().clone();
        let fetch = || {
            let (upstream, issuer) = (self.upstream.clone(), issuer.clone());
            async move {
                let keys = download(&upstream, &issuer.keys_url).await;
                keys.map_err(|why| tracing::warn!("cannot fetch the keys of {}: {why}", issuer.url))
                    .ok()
            }
        };
        cache.find(|key| token.names_key(key), &self.runtime, fetch).await.map_err(|it| match it {
            NoKey::Unknown => refused("its issuer does not publish the key that it names"),
            NoKey::Unavailable => {
                Refusal::new(Code::SecretUnavailable, "the keys of the JWT's issuer cannot be had")
                    .fix("try again; if it lasts, the operator must check Postern's log")
            }
        })
    }

    fn verify(
        &self,
        token: &IdentityToken<'_>,
        key: &PublicKey,
        sender: (IpAddr, u64),
    ) -> Result<(), Refusal> {
        let digest = token.digest_with(key);
        if self.verified.get(&digest).is_some() {
            return Ok(());
        }
        if self.failures.get(&sender).is_some_and(|at| at.elapsed() < PAUSE_AFTER_FAILURE) {
            return Err(refused("its source has just sent a wrong signature for this session"));
        }
        if !token.is_signed_by(key) {
            self.failures.insert(sender, Instant::now());
            return Err(refused("its signature is wrong"));
        }
        self.verified.insert(digest, ());
        Ok(())
    }
}

/// The first issuer whose pins it meets. Several may share a URL, such as one team's projects.
fn claimed<'a>(
    token: &IdentityToken<'_>,
    issuers: impl Iterator<Item = &'a JwtIssuer>,
) -> Result<(&'a JwtIssuer, SessionId), Invalid> {
    let mut fault = None;
    for issuer in issuers.filter(|issuer| token.names_issuer(issuer)) {
        match token.claimed_session(issuer, Time::now()) {
            Ok(id) => return Ok((issuer, id)),
            Err(why) => fault = fault.or(Some(why)),
        }
    }
    Err(fault.unwrap_or_else(|| Invalid::new("no [[issuer]] of its platform has its `iss`")))
}

async fn download(upstream: &Upstream, url: &Uri) -> anyhow::Result<Vec<PublicKey>> {
    let agent = concat!("postern/", env!("CARGO_PKG_VERSION"));
    let request = Request::get(url).header(USER_AGENT, agent).body(Bytes::new())?;
    let response = upstream.fetch_up_to(MAX_KEY_SET, request).await?;
    ensure!(response.status().is_success(), "the response has status {}", response.status());
    Ok(PublicKey::all_in(response.body())?)
}

fn refused(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::NoSession, format!("the JWT is refused: {why}"))
}
