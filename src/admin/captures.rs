//! What was captured of a session: as a HAR file, and as a conversation.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::caller::{Caller, VisibleSession};
use super::input::{Params, page_size};
use super::{Admin, Api, ApiResult, Problem};
use crate::domain::{
    Change, RequestId, SessionId, SessionRecord, Subject, Time, TokenScope, Tokens, Usd, schema,
};
use crate::exchange::Captures;
use crate::meter::{Conversation, Part, TURNS_COMPARED};
use crate::store::{CaptureQuery, CaptureStore, StoreError, StoredCapture};
use crate::telemetry::Line;

/// Each can be twice `max_body` once it is decompressed.
const ENTRIES_AT_ONCE: u64 = 16;
/// A page of turns ends once it has this much text.
const PAGE_TEXT: usize = 4 << 20;

struct Har;

schema::schemas! {
    Har => {
        "description": "A HAR 1.2 file. Each entry has its audit line as `_postern`.",
        "type": "object",
        "properties": { "log": { "type": "object", "additionalProperties": true } },
        "required": ["log"],
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Cursor {
    /// The `next` of the page before.
    after: Option<String>,
    #[param(minimum = 1, maximum = 100, default = 20)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct Turns {
    turns: Vec<Turn>,
    /// The `after` of the next page, if there is one.
    #[schema(required)]
    next: Option<String>,
}

/// One model call.
#[derive(Serialize, ToSchema)]
pub struct Turn {
    request_id: RequestId,
    time: Time,
    #[schema(required)]
    model: Option<String>,
    #[schema(required)]
    status: Option<u16>,
    tokens: Tokens,
    cost_usd: Usd,
    /// A body was longer than `max_body`, so parts are missing.
    truncated: bool,
    /// What its prompt adds to those of the calls before it.
    input: Vec<Part>,
    output: Vec<Part>,
}

/// Export what was captured of a session
#[utoipa::path(get, path = "/v1/sessions/{id}/har", operation_id = "exportSession",
    params(("id" = crate::domain::Segment, Path)), responses((status = 200, body = Har)))]
pub(super) async fn har(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
) -> Result<impl IntoResponse, Problem> {
    let (query, reader, skipped) = api.open_captures(caller, &id, false).await?;
    let captures = api.proxy.captures.clone();
    let creator = json!({ "name": "Postern", "version": env!("CARGO_PKG_VERSION") });
    let comment = match skipped {
        0 => String::new(),
        _ => format!("Requests that were not captured, as a limit was reached: {skipped}."),
    };
    let start = format!(
        r#"{{"log":{{"version":"1.2","creator":{creator},"comment":{},"_skipped":{skipped},"entries":["#,
        json!(comment)
    );
    // If the store fails, the response breaks off and is no valid JSON.
    let entries =
        stream::try_unfold((String::new(), true), move |(cursor, is_first): (_, bool)| {
            let (captures, query, reader) = (captures.clone(), query.clone(), reader.clone());
            async move {
                let read_page = move |store: &CaptureStore| {
                    let page = store.after(&query, &cursor, ENTRIES_AT_ONCE)?;
                    let entries = page.iter().filter(|it| reader.may_read(it));
                    let text = entries.flat_map(|it| [b",\n", &it.entry[..]]).skip(is_first.into());
                    let text = Vec::from_iter(text).concat();
                    let is_first = is_first && text.is_empty();
                    Ok(page.last().map(|last| (text, (last.key.clone(), is_first))))
                };
                read(&captures, read_page).await
            }
        });
    let [start, end] = [start.into_bytes(), b"]}}\n".into()].map(|it| stream::iter([Ok(it)]));
    let headers = [
        (CONTENT_TYPE, "application/json".to_owned()),
        (CONTENT_DISPOSITION, format!("attachment; filename=\"{id}.har\"")),
    ];
    Ok((headers, Body::from_stream(start.chain(entries).chain(end))))
}

/// Read a session's captured model calls, turn by turn
#[utoipa::path(get, path = "/v1/sessions/{id}/conversation", operation_id = "readConversation",
    params(("id" = crate::domain::Segment, Path), Cursor), responses((status = 200, body = Turns)))]
pub(super) async fn conversation(
    api: Api,
    caller: Caller,
    VisibleSession(id): VisibleSession,
    Params(Cursor { after, limit }, _): Params<Cursor>,
) -> ApiResult<Turns> {
    let limit = page_size(limit, 20, 100)?;
    let (query, reader, _) = api.open_captures(caller, &id, true).await?;
    let work =
        move |store: &CaptureStore| turns(store, &query, &reader, after.unwrap_or_default(), limit);
    Ok(Json(read(&api.proxy.captures, work).await?))
}

struct Reader {
    caller: Caller,
    session: SessionRecord,
}

impl Reader {
    /// An expired session can be resumed with another pool, profile or `vars`, so each entry is
    /// checked against those that it was captured under.
    fn may_read(&self, stored: &StoredCapture) -> bool {
        #[derive(Deserialize)]
        struct Entry {
            _postern: Line,
        }
        let was_in_scope = |Entry { _postern: Line { profile, pool, vars, .. } }| {
            let profile = profile.unwrap_or_default();
            self.caller
                .check_use(&SessionRecord { profile, pool, vars, ..self.session.clone() })
                .is_ok()
        };
        self.caller.scope == TokenScope::default()
            || serde_json::from_slice(&stored.entry).is_ok_and(was_in_scope)
    }
}

impl Admin {
    /// If there is anything to read, the reading is recorded as an event first. Also gives how
    /// many requests were skipped.
    async fn open_captures(
        &self,
        caller: Caller,
        id: &SessionId,
        only_calls: bool,
    ) -> Result<(CaptureQuery, Arc<Reader>, u64), Problem> {
        let stored = self.proxy.store.session(id).await?.ok_or(StoreError::NotFound)?;
        caller.check_use(&stored.record)?;
        Captures::flush(&self.proxy).await;
        let since = self.proxy.sessions.config().config.capture.kept_since();
        let session = id.clone();
        let (size, skipped) =
            read(&self.proxy.captures, move |store| store.totals(&session, since)).await?;
        if size > 0 {
            let subject = Subject::session(&stored.record);
            self.proxy
                .store
                .record_event(caller.actor.clone(), subject, Change::CaptureRead {})
                .await?;
        }
        let query = CaptureQuery { session: id.clone(), since, only_calls };
        Ok((query, Arc::new(Reader { caller, session: stored.record }), skipped))
    }
}

async fn read<T: Send + 'static>(
    captures: &Arc<Captures>,
    work: impl FnOnce(&CaptureStore) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    let captures = captures.clone();
    let outcome = tokio::task::spawn_blocking(move || work(&captures.store)).await;
    outcome.map_err(|error| StoreError::Unavailable(error.to_string()))?
}

fn turns(
    store: &CaptureStore,
    query: &CaptureQuery,
    reader: &Reader,
    mut cursor: String,
    limit: usize,
) -> Result<Turns, StoreError> {
    let (mut conversation, mut turns, mut size) = (Conversation::default(), Vec::new(), 0);
    for earlier in store
        .up_to(query, &cursor, TURNS_COMPARED as u64)?
        .iter()
        .rev()
        .filter(|it| reader.may_read(it))
    {
        turn(&mut conversation, earlier);
    }
    loop {
        let page = store.after(query, &cursor, ENTRIES_AT_ONCE)?;
        if page.is_empty() {
            return Ok(Turns { turns, next: None });
        }
        for stored in page {
            if turns.len() == limit || size >= PAGE_TEXT {
                return Ok(Turns { turns, next: Some(cursor) });
            }
            if reader.may_read(&stored)
                && let Some(turn) = turn(&mut conversation, &stored)
            {
                size +=
                    turn.input.iter().chain(&turn.output).map(|it| it.text.len()).sum::<usize>();
                turns.push(turn);
            }
            cursor = stored.key;
        }
    }
}

fn turn(conversation: &mut Conversation, stored: &StoredCapture) -> Option<Turn> {
    let entry: Value = serde_json::from_slice(&stored.entry).ok()?;
    let line = Line::deserialize(&entry["_postern"]).ok()?;
    let bodies = [&entry["request"]["postData"], &entry["response"]["content"]];
    let [request, response] = bodies.map(|body| body["text"].as_str().unwrap_or_default());
    let (input, output) = conversation.turn(request, response);
    Some(Turn {
        request_id: line.request_id,
        time: line.time,
        model: line.details.model,
        status: line.status,
        tokens: line.tokens.unwrap_or_default(),
        cost_usd: line.cost_usd.unwrap_or_default(),
        truncated: bodies.iter().any(|body| body["_truncated"] == true),
        input,
        output,
    })
}
