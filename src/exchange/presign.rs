//! `POST /api/presign`: a short-lived S3 URL for one key under the session's own prefixes.

use std::time::{Duration, SystemTime};

use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::admission::Admission;
use super::authorize::{Payload, Permit, authorize};
use super::credentials;
use super::refusal::{Refused, no_service};
use crate::credential::sigv4::Presign;
use crate::domain::{Authenticator, Code, Refusal, Time};
use crate::policy::{Details, Facts, Inspector, Intent, Service, s3};
use crate::session::SessionSnapshot;
use crate::vault::Key;

const DEFAULT_SECONDS: u64 = 900;
/// A URL cannot be revoked if the client reaches S3 without Postern.
const MAX_SECONDS: u64 = 3600;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PresignRequest {
    pub token: Option<String>,
    service: String,
    method: String,
    key: String,
    prefix: Option<String>,
    expires_in: Option<u64>,
}

/// Gives the permit for the record, with the response's body.
pub async fn presign(
    mut admission: Admission,
    request: PresignRequest,
) -> Result<(Permit, Value), Refused> {
    let snapshot = admission.snapshot.clone();
    let service = snapshot.permissions.policy.service(&request.service);
    let service = service.ok_or_else(|| admission.refuse(no_service(&request.service)))?;
    let (Some(bucket), Authenticator::SigV4 { region, .. }) =
        (service.kind.bucket(), &service.authenticator)
    else {
        let message = format!("service `{}` has no bucket", service.name);
        return Err(admission.refuse(Refusal::bad_request(message)));
    };
    let (method, lifetime) = request.method_and_lifetime().map_err(|it| admission.refuse(it))?;
    let key = &full_key(&snapshot, service, &request).map_err(|it| admission.refuse(it))?;
    let path =
        &if bucket.path_style { format!("/{}/{key}", bucket.name) } else { format!("/{key}") };
    let (origin, time, binding) = (&bucket.endpoint, SystemTime::now(), &snapshot.binding(service));
    let mut presign = Presign { method: &method, origin, path, region, time, lifetime, binding };

    // The URL may be used without Postern, so the request that it stands for is authorized now.
    let intent = intent(service, &presign, key).map_err(|refusal| admission.refuse(refusal))?;
    let mut permit = authorize(admission, intent, Payload::None).await.map_err(as_own_request)?;
    let sign = async {
        if permit.admission.record.grants.iter().any(|grant| grant.uses.is_some()) {
            let message = "a URL works any number of times, and the grant for it counts its uses";
            return Err(Refusal::new(Code::NotAllowed, message).fix("send the request itself"));
        }
        let material = credentials::secrets(&permit).await?.swap.map(|swap| swap.material);
        let Some(Key::Aws(keys)) = material.as_ref().map(|material| &material.key) else {
            return Err(no_service(&request.service));
        };
        // It outlasts none of the keys that sign it, the session, and the grants that it needs.
        let grants = permit.admission.record.grants.iter();
        let ends = [
            keys.expires.map(|end| end.duration_since(time).unwrap_or_default()),
            snapshot.record.deadline.map(|end| end.since(Time::now())),
            grants.filter_map(|grant| grant.expires_at).min().map(|end| end.since(Time::now())),
        ];
        let lifetime = ends.into_iter().flatten().fold(presign.lifetime, Duration::min);
        presign.lifetime = Duration::from_secs(lifetime.as_secs().max(1));
        let expires_at = Time::now() + presign.lifetime;
        Ok(json!({ "url": presign.url(keys)?, "key": key, "expires_at": expires_at }))
    };
    match sign.await {
        Ok(body) => {
            (permit.admission.record.rule, permit.admission.record.operation) = (None, None);
            Ok((permit, body))
        }
        Err(refusal) => {
            permit.admission.return_uses().await;
            Err(as_own_request(permit.admission.refuse(refusal)))
        }
    }
}

/// The record, and the form of the error, are those of a request to Postern and not to S3.
fn as_own_request(mut refused: Refused) -> Refused {
    (refused.record.rule, refused.record.operation) = (None, None);
    refused
}

impl PresignRequest {
    fn method_and_lifetime(&self) -> Result<(Method, Duration), Refusal> {
        let method = match self.method.to_ascii_uppercase().as_str() {
            "GET" => Method::GET,
            "PUT" => Method::PUT,
            _ => return Err(Refusal::bad_request("`method` is \"GET\" or \"PUT\"")),
        };
        match self.expires_in.unwrap_or(DEFAULT_SECONDS) {
            seconds @ 1..=MAX_SECONDS => Ok((method, Duration::from_secs(seconds))),
            _ => Err(Refusal::bad_request(format!("`expires_in` is 1 to {MAX_SECONDS} seconds"))),
        }
    }
}

fn full_key(
    snapshot: &SessionSnapshot,
    service: &Service,
    request: &PresignRequest,
) -> Result<String, Refusal> {
    let prefixes = snapshot.permissions.prefixes(service);
    let is_wanted = |own: &&String| {
        request
            .prefix
            .as_ref()
            .is_none_or(|wanted| wanted.trim_matches('/') == own.trim_matches('/'))
    };
    let prefix = prefixes.iter().find(is_wanted).ok_or_else(|| {
        Refusal::new(Code::NotAllowed, "the session has no such prefix in the bucket").fix(
            match prefixes.join("` or `") {
                _ if prefixes.is_empty() => {
                    "give the session the `vars` that its prefixes need".into()
                }
                any => format!("name `{any}` as `prefix`"),
            },
        )
    })?;
    match request.key.trim_start_matches('/') {
        key if key.is_empty() || prefix.len() + key.len() > s3::MAX_KEY => {
            Err(Refusal::bad_request(format!(
                "a key is not empty, and has at most {} bytes with its prefix",
                s3::MAX_KEY
            )))
        }
        key => Ok(format!("{prefix}{key}")),
    }
}

fn intent(service: &Service, presign: &Presign<'_>, key: &str) -> Result<Intent, Refusal> {
    let target = presign.escaped_path().parse();
    let target = target.map_err(|_| Refusal::bad_request("the key does not fit in a URL"))?;
    let mut facts = Facts::new(presign.origin.clone(), presign.method.clone(), target);
    facts.credential.placeholder = Some(service.name.clone());
    let access = s3::Access { keys: vec![key.to_owned()], copies: false };
    facts.inspections.push((Inspector::S3, Details { s3: Some(access), ..Details::default() }));
    Ok(Intent::Request(facts.into()))
}
