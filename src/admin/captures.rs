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
use crate::domain::{Change, RequestId, SessionId, Subject, Time, Tokens, Usd, schema};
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
    let query = api.open_captures(caller, &id, false).await?;
    let (captures, (session, since)) = (api.proxy.captures.clone(), (id.clone(), query.since));
    let (_, skipped) = read(&captures, move |store| store.totals(&session, since)).await?;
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
    let entries = stream::try_unfold(String::new(), move |cursor| {
        let (captures, query) = (captures.clone(), query.clone());
        async move {
            let is_first = cursor.is_empty();
            let page =
                read(&captures, move |it| it.after(&query, &cursor, ENTRIES_AT_ONCE)).await?;
            let text = page.iter().flat_map(|it| [b",\n", &it.entry[..]]).skip(is_first.into());
            let text = Vec::from_iter(text).concat();
            Ok::<_, StoreError>(page.last().map(|last| (text, last.key.clone())))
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
    let query = api.open_captures(caller, &id, true).await?;
    let work = move |store: &CaptureStore| turns(store, &query, after.unwrap_or_default(), limit);
    Ok(Json(read(&api.proxy.captures, work).await?))
}

impl Admin {
    /// If there is anything to read, the reading is recorded as an event first.
    async fn open_captures(
        &self,
        caller: Caller,
        id: &SessionId,
        only_calls: bool,
    ) -> Result<CaptureQuery, Problem> {
        let stored = self.proxy.store.session(id).await?.ok_or(StoreError::NotFound)?;
        caller.check_use(&stored.record)?;
        Captures::flush(&self.proxy).await;
        let since = self.proxy.sessions.config().config.capture.kept_since();
        let session = id.clone();
        if read(&self.proxy.captures, move |store| store.totals(&session, since)).await?.0 > 0 {
            let subject = Subject::session(&stored.record);
            self.proxy.store.record_event(caller.actor, subject, Change::CaptureRead {}).await?;
        }
        Ok(CaptureQuery { session: id.clone(), since, only_calls })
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
    mut cursor: String,
    limit: usize,
) -> Result<Turns, StoreError> {
    let (mut conversation, mut turns, mut size) = (Conversation::default(), Vec::new(), 0);
    for earlier in store.up_to(query, &cursor, TURNS_COMPARED as u64)?.iter().rev() {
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
            if let Some(turn) = turn(&mut conversation, &stored) {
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
        model: line.details.model.map(Into::into),
        status: line.status,
        tokens: line.tokens.unwrap_or_default(),
        cost_usd: line.cost_usd.unwrap_or_default(),
        truncated: bodies.iter().any(|body| body["_truncated"] == true),
        input,
        output,
    })
}
