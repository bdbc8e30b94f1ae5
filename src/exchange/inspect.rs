//! Reading as much of a request's body as the policy needs.

use http::request::Parts;

use super::body::{BufferedBody, too_large};
use crate::domain::{Code, Refusal};
use crate::policy::{Details, Facts, Inspector, Reply, Scope};
use crate::resources;

/// The parser is run after each of this many chunks. After that it runs when the text has doubled.
const EAGER_READS: usize = 16;
/// A longer text is parsed off the worker, so that other sessions do not wait for it.
const PARSED_IN_PLACE: usize = 1 << 20;

/// git shows the report on a push only once it has sent its whole pack.
pub async fn discard_refused_push(facts: &Facts, body: &mut BufferedBody) {
    let is_push =
        facts.details(Inspector::Git).is_some_and(|it| matches!(it.reply, Reply::Push(_)));
    if is_push && !body.is_empty() {
        Box::pin(body.discard()).await;
    }
}

pub async fn read(scope: Scope, head: &Parts, body: &mut BufferedBody) -> Result<Details, Refusal> {
    match read_body(&scope, head, body).await {
        Err(_) if scope.is_optional() => Ok(Details::default()),
        result => result,
    }
}

async fn read_body(
    scope: &Scope,
    head: &Parts,
    body: &mut BufferedBody,
) -> Result<Details, Refusal> {
    let limit = scope.body_limit();
    if let Some(details) = scope.read(head, &[], body.is_complete() && body.is_empty())? {
        return Ok(details);
    }
    body.decode_as(&head.headers)?;
    let (mut reads, mut parsed) = (0, 0);
    loop {
        body.read_more(limit).await?;
        let length = body.text().len();
        let complete = body.is_complete() && length <= limit;
        reads += 1;
        if !complete && length <= limit && reads > EAGER_READS && length < 2 * parsed {
            continue;
        }
        parsed = length.min(limit);
        let text = &body.text()[..parsed];
        let read = if parsed <= PARSED_IN_PLACE {
            scope.read(head, text, complete)
        } else {
            let (scope, head, text) = (scope.clone(), head.clone(), text.to_vec());
            parse(parsed, move || scope.read(&head, &text, complete)).await
        };
        match read? {
            Some(details) => return Ok(details),
            None if length > limit => return Err(too_large(limit)),
            None if complete => return Err(Refusal::bad_request("the body ends too soon")),
            None => {}
        }
    }
}

/// Runs the parser of a text that is `length` bytes long.
pub async fn parse<T: Send + 'static>(
    length: usize,
    parser: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let quota = (length > PARSED_IN_PLACE).then(resources::current).flatten();
    let Some(quota) = quota else { return parser() };
    let parsed = quota.run_blocking(parser).await;
    parsed.unwrap_or_else(|| Err(Refusal::new(Code::Overloaded, "the body could not be read")))
}
