//! The events of the whole fleet, as pages or as a stream.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::openapi::{ObjectBuilder, OneOfBuilder, Type};
use utoipa::{IntoParams, ToSchema};

use super::caller::Caller;
use super::input::{Params, page_size};
use super::{Api, Failure, Problem};
use crate::config::event_types;
use crate::domain::{Event, Invalid, Segment, serde_as_text};
use crate::store::{EventFilter, EventPage, EventStart, Store};

pub const MAX_PAGE: usize = 1_000;
/// An idle stream gets an empty line this often, so that neither end takes it for dead.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    /// Only those whose type matches one of these globs, such as `budget.*`
    #[arg(long = "type", value_name = "GLOB")]
    #[serde(default, rename = "type")]
    #[param(value_type = Option<Vec<TypeGlobs>>, inline)]
    pub types: Vec<String>,
    /// Only this session's
    #[arg(long, value_name = "ID")]
    pub session: Option<Segment>,
    /// Only those of this pool and its sessions
    #[arg(long)]
    pub pool: Option<Segment>,
}

struct TypeGlobs;

crate::domain::schema::schemas! {
    TypeGlobs => { "type": "string", "minLength": 1, "examples": ["session.*,pool.*"] }
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Position {
    /// The `next` of the page before, an event's id, or `latest`. Without it, from the oldest that is kept.
    #[param(schema_with = after_schema, required = false)]
    pub after: Option<After>,
    /// Only those with a lower id. With `recent`, it gives the page before an event.
    pub before: Option<u64>,
    /// Without `after`, start so many events before the end.
    #[param(minimum = 1, maximum = 1_000)]
    pub recent: Option<usize>,
    /// The size of a page. The default is 100.
    #[param(minimum = 1, maximum = 1_000)]
    pub limit: Option<usize>,
    /// Whether the response is a stream that stays open for new events. The default is false.
    pub follow: Option<bool>,
}

#[derive(Debug, Clone, Copy)]
pub enum After {
    Id(u64),
    Latest,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Events {
    #[schema(value_type = Vec<Event>)]
    pub events: Vec<Box<RawValue>>,
    /// Keep it, also when `events` is empty: later events all come after it.
    pub next: u64,
    /// Whether another page is ready now.
    pub more: bool,
}

/// Read or follow the events
///
/// In one order for the whole fleet: every event once, none skipped. With `follow`, the response has
/// one event a line, and an empty line when it has been idle for 10 seconds.
#[utoipa::path(get, path = "/v1/events", operation_id = "listEvents", params(Selection, Position),
    responses(
        (status = 200, content((Events = "application/json"), (String = "application/x-ndjson"))),
        (status = 410, body = Failure,
            description = "Events after the cursor have been deleted, or it is not from this store."),
    ))]
pub(super) async fn list(
    api: Api,
    caller: Caller,
    Params(selection, position): Params<Selection, Position>,
) -> Result<Response, Problem> {
    let globs =
        selection.types.iter().flat_map(|list| list.split(',')).map(|it| it.trim().to_owned());
    let filter = EventFilter {
        types: event_types(&Vec::from_iter(globs))?,
        session: selection.session,
        pool: caller.pool_filter(selection.pool)?,
        before: position.before,
    };
    if position.recent.is_some_and(|count| !(1..=MAX_PAGE).contains(&count)) {
        return Err(Problem::bad_request(format!("`recent` is from 1 to {MAX_PAGE}")));
    }
    let start = match (position.after, position.recent) {
        (Some(After::Id(id)), _) => EventStart::After(id),
        (Some(After::Latest), _) => EventStart::Recent(0),
        (None, Some(count)) => EventStart::Recent(count),
        (None, None) => EventStart::Oldest,
    };
    let (store, size) = (api.proxy.store.clone(), page_size(position.limit, 100, MAX_PAGE)?);
    let page = store.events(start, filter.clone(), size).await?;
    let page = page.map_err(|lost| Problem::new(StatusCode::GONE, "cursor_lost", lost))?;
    if position.follow == Some(true) {
        let body = Body::from_stream(follow(store, filter, page).map(Ok::<_, Infallible>));
        return Ok(([(CONTENT_TYPE, "application/x-ndjson")], body).into_response());
    }
    let events = page.events.into_iter().map(|event| event.json).collect();
    Ok(Json(Events { events, next: page.next, more: page.has_more }).into_response())
}

/// It ends rather than skip an event. The reader learns why when it asks again with its cursor.
fn follow(store: Store, filter: EventFilter, first: EventPage) -> impl Stream<Item = Bytes> {
    let later = stream::unfold((store, filter, first.next), async |(store, filter, mut cursor)| {
        let next_lines = async {
            loop {
                store.wait_for_event(cursor).await.ok()?;
                let page = store
                    .events(EventStart::After(cursor), filter.clone(), 100)
                    .await
                    .ok()?
                    .ok()?;
                cursor = page.next;
                if !page.events.is_empty() {
                    return Some(lines(&page));
                }
            }
        };
        let lines =
            tokio::time::timeout(KEEP_ALIVE, next_lines).await.unwrap_or(Some("\n".into()))?;
        Some((lines, (store, filter, cursor)))
    });
    stream::iter([lines(&first)]).chain(later)
}

fn lines(page: &EventPage) -> Bytes {
    String::from_iter(page.events.iter().flat_map(|event| [event.json.get(), "\n"])).into()
}

fn after_schema() -> OneOfBuilder {
    let id =
        ObjectBuilder::new().schema_type(Type::Integer).minimum(Some(0)).maximum(Some(i64::MAX));
    let latest = ObjectBuilder::new().schema_type(Type::String).enum_values(Some(["latest"]));
    OneOfBuilder::new().item(id).item(latest)
}

impl FromStr for After {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse::<i64>().map(u64::try_from) {
            Ok(Ok(id)) => Ok(Self::Id(id)),
            _ if text == "latest" => Ok(Self::Latest),
            _ => Err(Invalid::new("expected an event's id, or `latest`")),
        }
    }
}

impl fmt::Display for After {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Latest => f.write_str("latest"),
        }
    }
}

serde_as_text!(After);
