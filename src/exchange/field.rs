//! A credential in a field of the request's body: finding it, and putting the real one there.

use std::sync::Arc;

use http::request::Parts;

use super::admission::Admission;
use super::body::BufferedBody;
use super::record::RecordSubject;
use crate::credential::TokenKey;
use crate::domain::{Refusal, Secret};
use crate::policy::{Credential, CredentialField, Facts, Intent, Service};
use crate::session::{ServiceCredential, SessionSnapshot};
use crate::telemetry::Outcome;

/// Adds what the body carries to `facts`, if the request's operation names a field.
/// `named` is the service that the gateway or `/api/proxy` was asked for.
pub async fn read(
    admission: &mut Admission,
    facts: &mut Arc<Facts>,
    named: Option<&str>,
    head: &Parts,
    body: &mut BufferedBody,
) -> Result<(), Refusal> {
    let snapshot = admission.snapshot.clone();
    let services = snapshot.permissions.policy.services_at(&facts.origin.host);
    let fields = Vec::from_iter(
        services.flat_map(|it| it.credential_fields(facts).iter().map(move |field| (it, field))),
    );
    if fields.is_empty() {
        return Ok(());
    }
    // Reading the body takes as long as the client likes.
    admission.record.track(&Intent::Request(facts.clone()), Outcome::Deny, false);
    let text = body.read_all(CredentialField::BODY_LIMIT).await?;

    let mut found = facts.credential.clone();
    for (_, field) in &fields {
        let sharing = || fields.iter().filter(|(_, other)| other == field).map(|it| it.0);
        if let Some(value) = field.find(head, text)? {
            let value = value.text.as_bytes();
            let is_token = named.is_some() && snapshot.generation_of(value).is_some();
            let issuer = sharing().find(|it| snapshot.issued_token(it, value).is_some());
            found.issued |= issuer.is_some();
            let owners = sharing().filter(|it| {
                snapshot.credential(it).is(value) || is_token && named == Some(&*it.name)
            });
            note(&mut found, &snapshot, owners.chain(issuer));
        }
        for value in field.in_query(head) {
            found.foreign |= !sharing().any(|it| snapshot.credential(it).is(value.as_bytes()));
        }
    }
    Arc::make_mut(facts).credential = found;
    admission.record.subject = RecordSubject::Request(facts.clone());
    Ok(())
}

/// Services may share a fixed placeholder, so the one in the head comes first, and then a granted one.
fn note<'a>(
    found: &mut Credential,
    snapshot: &SessionSnapshot,
    owners: impl Iterator<Item = &'a Arc<Service>>,
) {
    let owner = owners.max_by_key(|it| {
        let is_granted = snapshot.permissions.services().any(|held| held.index == it.index);
        (found.placeholder.as_ref() == Some(&it.name), is_granted)
    });
    match owner {
        Some(it) => found.foreign |= *found.placeholder.get_or_insert(it.name.clone()) != it.name,
        None => found.foreign = true,
    }
}

/// Says whether the field held the placeholder. With `takes_token`, a session's token does as well,
/// since that must never leave Postern.
pub async fn attach(
    field: &CredentialField,
    issued: &ServiceCredential,
    takes_token: bool,
    secret: &str,
    head: &mut Parts,
    body: &mut BufferedBody,
) -> Result<bool, Refusal> {
    let is_own = |value: &str| {
        issued.is(value.as_bytes()) || takes_token && TokenKey::claimed_id(value).is_some()
    };
    Ok(swap(field, head, body, |value| is_own(value).then(|| Secret::new(secret))).await?.is_some())
}

/// Replaces the field's value with the secret that it stands for, if any, and gives that secret.
pub async fn swap(
    field: &CredentialField,
    head: &mut Parts,
    body: &mut BufferedBody,
    secret_for: impl FnOnce(&str) -> Option<Secret>,
) -> Result<Option<Secret>, Refusal> {
    // The meter may have added to it, or the swap of another field.
    let text = body.whole(2 * CredentialField::BODY_LIMIT).await?;
    let Some(value) = field.find(head, &text)? else { return Ok(None) };
    let Some(secret) = secret_for(&value.text) else { return Ok(None) };
    body.replace(head, value.replace(&text, secret.expose())?.into());
    Ok(Some(secret))
}
