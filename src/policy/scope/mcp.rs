//! The tools that a request calls, if it is the Model Context Protocol.
//!
//! An MCP server can stand at any URL and may ignore the content type, so the body decides.

use http::request::Parts;
use memchr::memmem;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Details, MAX_NAME, Reply, json};
use crate::domain::{Code, Refusal};

pub const BODY_LIMIT: usize = 64 << 20;
/// A body that is still blank after this many bytes is taken for JSON.
const MAX_BLANK: usize = 64;
/// In the range that JSON-RPC leaves to servers, and not one that the MCP SDKs give a meaning.
const REFUSED: i32 = -32090;

/// The messages that expect a response.
#[derive(Debug, Clone, PartialEq)]
pub struct Calls {
    ids: Vec<Value>,
    is_batch: bool,
}

impl Calls {
    pub(super) fn memory(&self) -> usize {
        self.ids.iter().map(|id| size_of::<Value>() + id.as_str().map_or(0, str::len)).sum()
    }
}

pub fn read(head: &Parts, body: &[u8], complete: bool) -> Result<Option<Details>, Refusal> {
    let is_labelled = json::content_types(head).any(|label| label.contains("json"));
    let not_utf8 = || Refusal::bad_request("under `mcp_tools`, JSON must be sent in UTF-8");
    if is_labelled && json::has_other_charset(head) {
        return Err(not_utf8());
    }
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let first = text.iter().take(MAX_BLANK).find(|byte| !byte.is_ascii_whitespace());
    match is_wide_json(body) {
        Some(true) => return Err(not_utf8()),
        None if !complete => return Ok(None),
        _ => {}
    }
    if !is_labelled && first.is_some_and(|byte| !b"{[".contains(byte)) {
        return Ok(Some(Details::default()));
    }
    if !complete {
        return Ok(None);
    }
    // No parser finds `tools/call` in a body that has neither the word nor an escape to spell it.
    let is_the_word =
        |at: usize| text[at..].get(..5).is_some_and(|it| it.eq_ignore_ascii_case(b"tools"));
    let might_call = memchr::memchr2_iter(b't', b'T', text).any(is_the_word)
        || [&b"\\u00"[..], b"\\x"].iter().any(|sign| memmem::find(text, sign).is_some());
    if might_call { read_calls(text).map(Some) } else { Ok(Some(Details::default())) }
}

/// Whether it starts as JSON does in UTF-16 or UTF-32, which some parsers detect. `None`: too short.
fn is_wide_json(body: &[u8]) -> Option<bool> {
    let mut is_wide = Some(
        body.len() >= 4
            && (body.starts_with(b"\xff\xfe")
                || body.starts_with(b"\xfe\xff")
                || body.starts_with(b"\0\0\xfe\xff")),
    );
    for (width, low) in [(2, 0), (2, 1), (4, 0), (4, 3)] {
        let fits = body.iter().take(2 * width).enumerate().all(|(place, byte)| {
            if place % width == low { b"{[\" \t\r\n".contains(byte) } else { *byte == 0 }
        });
        match (fits, body.len() >= 2 * width) {
            (true, true) => return Some(true),
            (true, false) => is_wide = None,
            _ => {}
        }
    }
    is_wide.filter(|_| body.len() >= 4)
}

fn read_calls(text: &[u8]) -> Result<Details, Refusal> {
    let (mut mcp_tools, mut ids) = (Vec::new(), Vec::new());
    // A server may read the first of several values, or each of them.
    for value in serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>() {
        for message in json::batch(value.map_err(json::unreadable)?) {
            if !json::is_object(message) {
                continue;
            }
            let [method, params] = match json::fields(message, ["method", "params"]) {
                Ok(fields) => fields,
                Err(refusal) if mentions_a_call(message) => return Err(refusal),
                Err(_) => continue,
            };
            let Some(method) = method else { continue };
            if let [Some(id)] = json::fields(message, ["id"]).unwrap_or_default()
                && id.get().len() <= MAX_NAME
                // No client sends these, and as values they would take a hundred times the memory.
                && !id.get().starts_with(['[', '{'])
                && ids.len() < json::MAX_BATCH
            {
                ids.extend(serde_json::from_str::<Value>(id.get()).ok());
            }
            if is_call(method) {
                let params = params.filter(|params| json::is_object(params));
                let name = params.map(|params| json::fields(params, ["name"])).transpose()?;
                let name = name.and_then(|[name]| name);
                let name =
                    name.ok_or_else(|| Refusal::bad_request("a tools/call needs `params.name`"))?;
                mcp_tools.push(json::name(name, "name")?);
                json::check_count(mcp_tools.len())?;
            }
        }
    }
    let is_batch = text.trim_ascii_start().starts_with(b"[");
    let expects_response = !mcp_tools.is_empty() && !ids.is_empty();
    let reply = if expects_response { Reply::Mcp(Calls { ids, is_batch }) } else { Reply::Http };
    Ok(Details { mcp_tools, reply, ..Details::default() })
}

/// Enough for two UUIDs with their keys.
const MAX_UNBOUND: usize = 128;

/// A lone call, less the request's id and the progress token, which a client changes on each try.
pub fn without_id(body: &[u8]) -> Option<Vec<u8>> {
    fn keep(object: &RawValue, depth: usize, kept: &mut Vec<u8>) {
        const PATH: [(&str, &str); 3] =
            [("\"id\"", "\"params\""), ("", "\"_meta\""), ("\"progressToken\"", "")];
        let (dropped, inner) = PATH[depth];
        kept.push(b'{');
        for (key, value) in json::members(object).filter(|(key, _)| key.get() != dropped) {
            kept.extend(key.get().bytes());
            match key.get() == inner && json::is_object(value) {
                true => keep(value, depth + 1, kept),
                false => kept.extend(value.get().bytes()),
            }
            kept.push(b',');
        }
        kept.push(b'}');
    }
    let mut kept = Vec::new();
    keep(json::parse(body).ok().filter(|it| json::is_object(it))?, 0, &mut kept);
    // What is left out is free to change after the approval.
    (body.len() <= kept.len() + MAX_UNBOUND).then_some(kept)
}

fn is_call(method: &RawValue) -> bool {
    match serde_json::from_str::<String>(method.get()) {
        Ok(method) => method.to_ascii_lowercase().contains("tools/call"),
        Err(_) => mentions_a_call(method),
    }
}

/// Whether `tools/call` could be anywhere in a value. Other JSON is not Postern's to refuse.
fn mentions_a_call(value: &RawValue) -> bool {
    let text = value.get();
    text.contains("\\u00") || text.replace("\\/", "/").to_ascii_lowercase().contains("tools/call")
}

pub fn errors(calls: &Calls, code: Code, text: &str) -> Vec<u8> {
    let error = json!({ "code": REFUSED, "message": text, "data": { "postern": code } });
    let mut responses =
        calls.ids.iter().map(|id| json!({ "jsonrpc": "2.0", "id": id, "error": error }));
    let response =
        if calls.is_batch { responses.collect() } else { responses.next().unwrap_or_default() };
    response.to_string().into()
}
