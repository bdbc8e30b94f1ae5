//! Slack also takes a token from a request's body, where an outsider's would receive the data.

use http::header::AUTHORIZATION;
use http::request::Parts;
use memchr::memmem;

use super::{Details, Facts, json};
use crate::domain::Refusal;
use crate::domain::form::may_be_read_as;
use crate::policy::path::Path;

/// Files go to another URL, which is not read.
pub const BODY_LIMIT: usize = 64 << 20;
const TOKEN: &str = "token";
/// Of the headers of one part of a form.
const MAX_PART_HEADER: usize = 4 << 10;

pub fn is_api_call(facts: &Facts) -> bool {
    !Path::read(facts.target.path()).is_ok_and(|path| !path.folded().split().contains("/api/"))
}

/// Node's SDK repeats its token in the body. The one in the head has been evaluated already.
pub fn read(head: &Parts, body: &[u8]) -> Result<Details, Refusal> {
    let in_headers = head.headers.get_all(AUTHORIZATION).into_iter();
    let in_headers = in_headers.filter_map(|it| it.as_bytes().rsplit(|byte| *byte == b' ').next());
    let in_query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let in_query = in_query.filter(|(name, _)| name == TOKEN).map(|it| it.1.as_bytes().to_vec());
    let own: Vec<Vec<u8>> = in_headers.map(Vec::from).chain(in_query).collect();
    let is_foreign = |token: &[u8]| !token.is_empty() && !own.iter().any(|it| it == token);

    if json::has_other_charset(head) && memchr::memchr(0, body).is_some() {
        return Err(Refusal::bad_request("the body must be sent in UTF-8"));
    }
    let labels = Vec::from_iter(json::content_types(head));
    let media = || labels.iter().map(|label| label.split(';').next().unwrap_or_default().trim());
    let is_labelled = |kind: &str| media().any(|it| it.contains(kind));
    let is_form = labels.len() != 1
        || !media().all(|it| it == "application/json" || it == "multipart/form-data");
    if is_labelled("json") && !body.trim_ascii().is_empty() {
        // A more lenient parser could find a token in it.
        json::parse(body)?;
    }
    let foreign_in_body = (is_form && in_form(body).any(|token| is_foreign(token.as_bytes())))
        || (is_labelled("multipart/") && in_parts(body)?.into_iter().any(is_foreign))
        || in_json(body)?.is_some_and(|token| is_foreign(token.as_bytes()));
    Ok(Details { foreign_in_body, ..Details::default() })
}

fn in_form(body: &[u8]) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
    let pairs = body.split(|byte| *byte == b';').flat_map(form_urlencoded::parse);
    pairs.filter(|(name, _)| may_be_read_as(name, TOKEN)).map(|(_, value)| value)
}

/// Parsers differ on where a part starts, so every `Content-Disposition` in the body counts.
fn in_parts(body: &[u8]) -> Result<Vec<&[u8]>, Refusal> {
    const HEADER: &[u8] = b"content-disposition";
    let (mut tokens, mut done) = (Vec::new(), 0);
    for start in memchr::memchr2_iter(b'\r', b'\n', body) {
        let indent = body[start + 1..].iter().take_while(|it| matches!(it, b' ' | b'\t')).count();
        let rest = &body[start + 1 + indent..];
        if start < done
            || !rest.get(..HEADER.len()).is_some_and(|it| it.eq_ignore_ascii_case(HEADER))
        {
            continue;
        }
        let end = memmem::find(&rest[..rest.len().min(MAX_PART_HEADER)], b"\r\n\r\n")
            .ok_or_else(|| Refusal::bad_request("a part of the form has no end to its headers"))?;
        done = start + end;
        let headers = String::from_utf8_lossy(&rest[..end]).to_ascii_lowercase();
        // Some parsers would end the headers there, and take what follows for the value.
        if headers.split("\r\n").any(|line| line.contains(['\r', '\n'])) {
            return Err(Refusal::bad_request("each header of a form's part must end in CRLF"));
        }
        let headers = headers.replace(['"', '\'', '\\', ' ', '\t'], "");
        let is_named = |parameter: &str| {
            let value = parameter.strip_prefix("name=").map(percent_encoding::percent_decode_str);
            parameter.starts_with("name*")
                || value.is_some_and(|it| may_be_read_as(&it.decode_utf8_lossy(), TOKEN))
        };
        let unfolded = headers.replace(['\r', '\n'], "");
        if headers.split([';', ':', '\r', '\n']).chain(unfolded.split(';')).any(is_named) {
            let value = &rest[end + 4..];
            tokens.push(&value[..memmem::find(value, b"\r\n--").unwrap_or(value.len())]);
            json::check_count(tokens.len())?;
        }
    }
    Ok(tokens)
}

fn in_json(body: &[u8]) -> Result<Option<String>, Refusal> {
    let Some(object) = json::parse(body).ok().filter(|it| json::is_object(it)) else {
        return Ok(None);
    };
    let [token] = json::fields(object, [TOKEN])?;
    token.filter(|it| it.get() != "null").map(|it| json::name(it, TOKEN)).transpose()
}
