//! Tokens that a service issues: a placeholder for each in the response, and the token again in the
//! requests that carry it.

use std::time::Duration;

use http::Response;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;

use super::admission::Admission;
use super::authorize::Permit;
use super::body::BufferedBody;
use super::credentials::{InjectedSecrets, refuse_trace};
use super::response::{self, Coding, DownstreamBody};
use super::{field, headers};
use crate::credential::{ISSUED_WITHIN, ScrubStream, swap};
use crate::domain::Refusal;
use crate::upstream::{ResponseBody, with_guard};

/// How long a response's head waits for the start of its body.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A client sends one, or the same in two places.
const MAX_IN_HEAD: usize = 4;

/// Puts its token in the place of each such placeholder, and has that token masked from here on.
pub async fn swap_back(
    permit: &Permit,
    head: &mut Parts,
    body: &mut BufferedBody,
    secrets: &mut InjectedSecrets,
) -> Result<(), Refusal> {
    let Admission { snapshot, counter, record, .. } = &permit.admission;
    let Some((service, operation)) = &record.operation else { return Ok(()) };
    refuse_trace(head)?;
    let (mut in_head, mut tokens) = (Vec::new(), Vec::new());
    for place in &service.places {
        swap::credentials(head, place, |it| {
            in_head.extend(snapshot.issued_token(service, it).map(|token| (it.to_vec(), token)));
        });
    }
    if in_head.len() > MAX_IN_HEAD {
        return Err(Refusal::bad_request(format!("the request has over {MAX_IN_HEAD} tokens")));
    }
    for (placeholder, token) in in_head {
        swap::replace(head, &service.places, |it| it == placeholder, token.expose())?;
        tokens.push(token);
    }
    for field in &operation.credential_fields {
        let token_for = |value: &str| snapshot.issued_token(service, value.as_bytes());
        tokens.extend(field::swap(field, head, body, token_for).await?);
    }
    secrets.scrub.add(counter.session.remember_issued(&service.name, &tokens));
    secrets.are_echoable = true;
    Ok(())
}

/// Whether a response's `issues` get placeholders. If not, they are only masked.
pub fn applies(permit: &Permit, response: &Response<ResponseBody>) -> bool {
    let Some((_, operation)) = &permit.admission.record.operation else { return false };
    // Under another type, the body could be a file in which the sandbox has put an outsider's token.
    let is_json = || headers::lists(response.headers(), &CONTENT_TYPE, "application/json");
    !operation.issues.is_empty()
        && response.status().is_success()
        // A meter may move the text.
        && permit.meter.is_none()
        && (is_json() || permit.is_for_token_endpoint())
}

/// Holds the head until the start of the body has been read, and puts placeholders there. The relay
/// masks the fields as ever, so a token that is missed here is lost, and not leaked.
pub async fn relay(
    permit: Permit,
    response: Response<ResponseBody>,
    mut scrub: ScrubStream,
    coding: Coding,
) -> Response<DownstreamBody> {
    let admission = &permit.admission;
    let Some((service, operation)) = admission.record.operation.clone() else {
        return response::relay(permit, response, scrub, coding);
    };
    let (snapshot, session) = (admission.snapshot.clone(), admission.counter.session.clone());
    let (stream, mut memory) = (admission.stream.clone(), session.quota.memory());
    scrub.capture(operation.issues.clone());
    let (mut head, mut rest) = response::relay(permit, response, scrub, coding).into_parts();
    memory.set(ISSUED_WITHIN);
    let mut start = match rest {
        DownstreamBody::Relayed(_) => rest.read_start(ISSUED_WITHIN, TIMEOUT).await,
        _ => return Response::from_parts(head, rest),
    };
    let is_whole = http_body::Body::is_end_stream(&rest);
    if let (DownstreamBody::Relayed(relay), Ok(text)) = (&mut rest, &mut start) {
        let values = relay.scrub.take_captured();
        if !values.is_empty() {
            let tokens = Vec::from_iter(values.iter().map(|it| it.token.clone()));
            relay.scrub.add(session.remember_issued(&service.name, &tokens));
            // The head, or another field, may repeat a token.
            headers::mask_response(&mut head, &relay.scrub);
            let masked = relay.scrub.masked(text);
            let credential = snapshot.credential(&service);
            let key = snapshot.issued_key(&credential);
            let new = key.with_placeholders(masked.as_deref().unwrap_or(text), &values);

            let whole = is_whole.then_some(text.len() as u64);
            let length = whole.or(headers::content_length(&head.headers));
            headers::remove_coding(&mut head.headers);
            if let Some(unread) = length.map(|it| it.saturating_sub(text.len() as u64)) {
                head.headers.insert(CONTENT_LENGTH, unread.saturating_add(new.len() as u64).into());
            }
            *text = new.into();
        }
    }
    let start = start.map(|text| {
        memory.set(text.len());
        with_guard(text, (stream, memory))
    });
    Response::from_parts(head, DownstreamBody::Resumed(Box::new((Some(start), rest))))
}
