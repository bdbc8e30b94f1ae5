//! Which credential a request carries, and putting the real one in its place.

use std::sync::{Arc, LazyLock};

use http::Method;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::admission::Admission;
use super::authorize::Permit;
use super::body::BufferedBody;
use super::field;
use crate::credential::{ScrubStream, access_token, sigv4, swap};
use crate::domain::{Auth, Authenticator, Origin, Place, Refusal};
use crate::policy::{Credential, Operation, Service};
use crate::session::{ServiceCredential, SessionSnapshot};
use crate::vault::{Key, Material};

/// AWS takes no larger body outside S3.
const MAX_SIGNED_BODY: usize = 32 << 20;

/// Servers accept a credential here even where their documentation names another place.
pub static BEARER: LazyLock<Place> = LazyLock::new(|| Place::Header {
    name: AUTHORIZATION,
    prefix: "Bearer ".into(),
    suffix: String::new(),
});

pub struct InjectedSecrets {
    pub swap: Option<Swap>,
    /// Knows the secret of each service on the host.
    pub scrub: ScrubStream,
    /// Whether the host has been sent one that it could put in a body.
    pub are_echoable: bool,
}

pub struct Swap {
    issued: Arc<ServiceCredential>,
    pub material: Arc<Material>,
    /// Set if its body has fields for the credential.
    operation: Option<Arc<Operation>>,
}

/// `named` is the service that the gateway or `/api/proxy` was asked for.
pub fn carried(
    snapshot: &SessionSnapshot,
    origin: &Origin,
    named: Option<&Arc<Service>>,
    head: &Parts,
) -> Credential {
    let mut found = Credential::default();
    let services: Vec<_> = snapshot.permissions.policy.services_at(&origin.host).collect();
    let here = || services.iter().copied();
    let holder =
        |credential: &[u8]| snapshot.holder_of(credential).map(|issued| issued.service.clone());
    if services.is_empty() {
        for place in snapshot.places() {
            swap::credentials(head, place, |credential| {
                found.placeholder =
                    holder(credential).map(|it| it.name.clone()).or(found.placeholder.take());
            });
        }
        return found;
    }
    if let Some(service) = here().find(|service| is_presigned(snapshot, service, origin, head)) {
        let mut claims = 0;
        sigv4::claimed_keys(head, |_| claims += 1);
        return Credential {
            placeholder: Some(service.name.clone()),
            presigned: true,
            foreign: claims > 1,
            issued: false,
        };
    }

    found.placeholder = named.filter(|it| it.auth.is_some()).map(|service| service.name.clone());
    let mut note = |owner: Option<&Arc<Service>>| match (owner, &found.placeholder) {
        (Some(owner), None) => found.placeholder = Some(owner.name.clone()),
        (Some(owner), Some(chosen)) => found.foreign |= *chosen != owner.name,
        (None, _) => found.foreign = true,
    };
    let owner_here = |credential: &[u8]| {
        // Services may share a fixed placeholder, so the granted ones come first.
        let mut owners =
            named.into_iter().chain(here()).filter(|it| snapshot.credential(it).is(credential));
        let first = owners.next()?;
        let Some(second) = owners.next() else { return Some(first) };
        let is_granted =
            |it: &&Arc<Service>| snapshot.permissions.services().any(|held| held.index == it.index);
        [first, second].into_iter().chain(owners).find(is_granted).or(Some(first))
    };
    let signed = here().any(|service| service.authenticator.signs());
    if signed {
        sigv4::claimed_keys(head, |key| match owner_here(key).cloned().or_else(|| holder(key)) {
            None if named.is_some() && snapshot.generation_of(key).is_some() => {}
            owner => note(owner.as_ref()),
        });
    }
    let mut is_issued = false;
    let declared = || here().flat_map(|service| &service.places);
    let undeclared = (!declared().any(is_authorization)).then_some(&*BEARER);
    for place in declared().chain(undeclared).filter(|place| !(signed && is_authorization(place))) {
        swap::credentials(head, place, |credential| match owner_here(credential) {
            Some(owner) if owner.places.contains(place) => note(Some(owner)),
            // Outside its own places, a placeholder is only text.
            Some(_) => {}
            None => match here().find(|it| snapshot.issued_token(it, credential).is_some()) {
                Some(issuer) if issuer.places.contains(place) => {
                    is_issued = true;
                    note(Some(issuer));
                }
                Some(_) => {}
                None => note(holder(credential).as_ref()),
            },
        });
    }
    Credential { issued: is_issued, ..found }
}

fn is_presigned(
    snapshot: &SessionSnapshot,
    service: &Service,
    origin: &Origin,
    head: &Parts,
) -> bool {
    service.kind.is_storage()
        && head.uri.query().is_some_and(|query| query.contains(sigv4::BOUND_PARAMETER))
        && sigv4::is_bound(origin, head, &snapshot.binding(service))
}

fn is_authorization(place: &Place) -> bool {
    matches!(place, Place::Header { name, .. } if name == AUTHORIZATION)
}

/// A host may echo a secret from an earlier request, so all its services' secrets are scrubbed.
pub async fn secrets(permit: &Permit) -> Result<InjectedSecrets, Refusal> {
    let (Admission { proxy, snapshot, record, .. }, origin) = (&permit.admission, permit.origin());
    let swap = permit.swapped_service();
    let mut secrets =
        InjectedSecrets { swap: None, scrub: ScrubStream::default(), are_echoable: false };
    if let Some(scrubber) = proxy.upstream.login_scrubber(origin) {
        secrets.scrub.add(scrubber);
    }
    if let Some((_, operation)) = record.operation.as_ref().filter(|it| !it.1.masks.is_empty()) {
        secrets.scrub.add_fields(operation.masks.clone());
        secrets.are_echoable = true;
    }
    for service in snapshot.permissions.policy.services_at(&origin.host) {
        if service.issues_tokens
            && let Some(scrubber) = permit.admission.counter.session.issued_scrubber(&service.name)
        {
            secrets.scrub.add(scrubber);
            secrets.are_echoable = true;
        }
        let Some(auth) = &service.auth else { continue };
        let issued = snapshot.credential(service);
        let wider = snapshot.slot_using(&proxy.vault, service, &record.grants);
        let slot = wider.as_deref().unwrap_or_else(|| snapshot.slot(&proxy.vault, &issued));
        let is_swapped = swap.is_some_and(|swap| swap.index == service.index);
        let material = match auth {
            _ if is_swapped => Some(slot.get().await?),
            Auth::Key(_) => slot.get().await.ok(),
            // Another node may have sent a login's token.
            _ if auth.login().is_some() => slot.get().await.ok(),
            // A token is not minted only so that it can be scrubbed.
            _ => None,
        };
        let scrubber = material.as_ref().map(|material| material.scrubber.clone());
        let Some(scrubber) = scrubber.or_else(|| slot.last_scrubber()) else { continue };
        secrets.scrub.add(scrubber);
        // A stored object keeps its coding, which its checksum covers.
        secrets.are_echoable |= !service.kind.is_storage();
        if let Some(material) = material.filter(|_| is_swapped) {
            let operation = record.operation.as_ref().map(|(_, operation)| operation);
            let operation = operation.filter(|it| !it.credential_fields.is_empty()).cloned();
            secrets.swap = Some(Swap { issued, material, operation });
        }
    }
    Ok(secrets)
}

/// With `always`, the secret goes in even where no placeholder stands, unless the request `has_issued`
/// tokens in its place.
pub async fn attach(
    Swap { issued, material, operation }: &Swap,
    always: bool,
    has_issued: bool,
    head: &mut Parts,
    request_body: &mut BufferedBody,
) -> Result<(), Refusal> {
    let service = &issued.service;
    refuse_trace(head)?;
    match (&material.key, &service.authenticator) {
        (Key::Aws(keys), Authenticator::SigV4 { region, signing_name }) => {
            let body = if sigv4::needs_body(signing_name) {
                Some(Box::pin(request_body.whole(MAX_SIGNED_BODY)).await?)
            } else {
                None
            };
            request_body.sign_with(sigv4::sign(head, body.as_deref(), keys, region, signing_name)?);
        }
        (Key::Token(token), Authenticator::AnthropicOAuth) => {
            access_token::for_anthropic(head, &BEARER, token)?;
        }
        (Key::Token(secret), authenticator) => {
            if authenticator.project().is_some() || service.provider.as_deref() == Some("google") {
                access_token::for_google(head)?;
            }
            let secret = secret.expose();
            let mut is_placed = swap::replace(head, &service.places, |old| issued.is(old), secret)?;
            for field in operation.as_ref().map_or(&[][..], |it| &it.credential_fields) {
                let attaching = field::attach(field, issued, always, secret, head, request_body);
                is_placed |= Box::pin(attaching).await?;
            }
            if always && !is_placed && !has_issued {
                swap::add(head, &service.places, secret)?;
            }
        }
        (Key::Aws(_), _) => {}
    }
    Ok(())
}

/// RFC 9110, section 9.3.8.
pub fn refuse_trace(head: &Parts) -> Result<(), Refusal> {
    if head.method == Method::TRACE {
        let message = "a secret never goes in a TRACE request, as the server would send it back";
        return Err(Refusal::bad_request(message).fix("send it without the placeholder"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::credential::TokenKey;
    use crate::domain::{Secret, SessionRecord};
    use crate::telemetry::{AuditSink, Telemetry};

    const CONFIG: &str = "
        service.unused = { hosts = 'a.test', secret = 'env:A', placeholder = 'fixed' }
        service.a = { hosts = 'a.test', secret = 'env:A', placeholder = 'fixed' }
        service.b = { hosts = 'b.test', secret = 'env:A', credential = ['X-Key: {}', '?key={}'] }
        service.s3 = { preset = 's3', region = 'r', bucket = 'files', endpoint = 'https://s3.test' }
        profile.p.services = ['a', 'b', 's3']";

    /// Each line is the URL, a header, the gateway's service, and what is found.
    /// `<a>` is the placeholder of `a`.
    const CASES: &str = "
        a.test/           |                                  |   |
        a.test/           | authorization: Bearer <a>        |   | a
        a.test/           | authorization: Bearer fixed      |   | a
        a.test/           | authorization: Bearer other      |   | foreign
        a.test/           | authorization: Bearer <b>        |   | b
        a.test/           |                                  | a | a
        a.test/           | authorization: Bearer <unused>   | a | a foreign
        b.test/?key=<b>   |                                  |   | b
        b.test/?+KEY[]=other |                               |   | foreign
        b.test/?key=<b>   | x-key: other                     |   | b foreign
        b.test/           | authorization: Bearer other      |   | foreign
        b.test/           | authorization: Bearer <b>        |   |
        c.test/           | x-key: <b>                       |   | b
        c.test/           | authorization: Bearer other      |   |
        s3.test/          | authorization: S Credential=<s3>/ |  | s3
        s3.test/?X-Amz-Credential=other/ |                   |   | foreign
        s3.test/?x-postern-bound=forged  |                   |   |";

    #[test]
    fn a_credential_is_a_placeholder_or_foreign_by_its_host_and_place() {
        let policy = Config::from_toml(CONFIG, "postern.toml".as_ref()).unwrap().policy;
        let record = Arc::new(SessionRecord { profile: "p".into(), ..SessionRecord::plain("s") });
        let account = Telemetry::new(AuditSink::Discard, false).unwrap().account(&record);
        let (permissions, key) = (
            policy.permissions(&record, record.created_at).unwrap(),
            TokenKey::new(&Secret::new("key")),
        );
        let snapshot = SessionSnapshot::new(record, permissions, account, key.into());
        let cases = policy.services().iter().fold(CASES.to_owned(), |cases, service| {
            cases.replace(&format!("<{}>", service.name), &snapshot.credential(service).placeholder)
        });
        for case in cases.trim().lines() {
            let fields: Vec<_> = case.split('|').map(str::trim).collect();
            let [url, header, named, expected] = fields[..] else { panic!("{case}") };
            let (name, value) = header.split_once(": ").unwrap_or(("accept", "*/*"));
            let request = http::Request::get(format!("https://{url}")).header(name, value);
            let (head, ()) = request.body(()).unwrap().into_parts();
            let origin = Origin::of_url(&head.uri).unwrap();
            let found = carried(&snapshot, &origin, policy.service(named), &head);
            let words = [found.placeholder.as_deref(), found.foreign.then_some("foreign")];
            assert_eq!(Vec::from_iter(words.into_iter().flatten()).join(" "), expected, "{case}");
            assert!(!found.presigned, "{case}");
        }
    }
}
