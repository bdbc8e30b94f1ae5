//! Searching this node's audit log, newest line first.

use std::borrow::Cow;
use std::io;
use std::time::{Duration, Instant};

use axum::Json;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use utoipa::{IntoParams, ToSchema};

use super::audit::{LineFilter, LineMatcher};
use super::caller::Caller;
use super::input::{Params, check_search, page_size};
use super::{Admin, Api, ApiResult, Problem};
use crate::domain::{Permission, Segment, Time};
use crate::policy::fix_for_config;
use crate::telemetry::{AuditLog, LogPosition};

/// A call gives what it has found by then, and a cursor.
const SEARCH_TIME: Duration = Duration::from_millis(300);
const MAX_PAGE_BYTES: usize = 4 << 20;
/// Searches take CPU time from sandboxes' requests.
static SEARCHES: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Search {
    /// Those whose request id, session, address, method and URL, model or code holds this text.
    #[param(max_length = 1024)]
    search: Option<String>,
    /// Only the request with this id.
    request_id: Option<Segment>,
    /// The `next` of the page before, or a line's `cursor`. Without it, from the end of the log.
    #[param(inline)]
    before: Option<LogPosition>,
    /// The `end` of an earlier response, for only the lines that are new since.
    #[param(inline)]
    after: Option<LogPosition>,
    /// Stop once the search has passed this time. Some earlier lines may still be given.
    since: Option<Time>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct Decisions {
    decisions: Vec<Decision>,
    /// Set if there is more to search, even where nothing was found yet. Pass it as `before`.
    #[schema(required)]
    next: Option<LogPosition>,
    /// Where this search began.
    end: LogPosition,
    /// With `next`, about how far back the search has come.
    #[schema(required)]
    reached: Option<Time>,
    /// False if the log is no regular file. Only its last 4 MiB, since this node started, are held then.
    from_file: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Decision {
    cursor: LogPosition,
    /// The audit line.
    #[schema(value_type = HashMap<String, serde_json::Value>)]
    line: Box<RawValue>,
    /// The change to the config that would let it through.
    #[schema(required)]
    fix: Option<String>,
    /// The grants that would let it through for its session, if its profile allows them.
    grants: Vec<Permission>,
}

/// As much of a line as is searched or explained.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    time: Time,
    duration_ms: f64,
    #[serde(borrow)]
    request_id: Cow<'a, str>,
    #[serde(borrow)]
    session: Cow<'a, str>,
    #[serde(borrow)]
    source: Cow<'a, str>,
    #[serde(borrow)]
    method: Cow<'a, str>,
    #[serde(borrow)]
    host: Cow<'a, str>,
    #[serde(borrow)]
    path: Cow<'a, str>,
    #[serde(borrow)]
    model: Cow<'a, str>,
    #[serde(borrow)]
    code: Cow<'a, str>,
    fix: Option<String>,
}

/// Search this node's audit log
///
/// Newest first, in the audit file and in `FILE.1`. One call searches for about 300 ms.
#[utoipa::path(get, path = "/v1/decisions", operation_id = "listDecisions",
    params(LineFilter, Search), responses((status = 200, body = Decisions)))]
pub(super) async fn list(
    api: Api,
    caller: Caller,
    Params(mut filter, search): Params<LineFilter, Search>,
) -> ApiResult<Decisions> {
    filter.pool = caller.pool_filter(filter.pool)?;
    check_search(search.search.as_deref())?;
    let (matcher, limit) = (LineMatcher::new(filter)?, page_size(search.limit, 100, 1000)?);
    let turn = SEARCHES.acquire().await;
    let found = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        search.run(&api, &matcher, limit)
    });
    found.await.map_err(io::Error::other).flatten().map(Json).map_err(|error| {
        let message = format!("cannot read the audit log: {error}");
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", message)
    })
}

impl Search {
    fn run(&self, api: &Admin, matcher: &LineMatcher, limit: usize) -> io::Result<Decisions> {
        let file = api.audit_file.as_deref().map(AuditLog::of_file).transpose()?.flatten();
        let from_file = file.is_some();
        let log = file.unwrap_or_else(|| {
            let process = api.started_at.millis().unsigned_abs();
            AuditLog::of_memory(api.proxy.telemetry.follow().0, process)
        });
        let end = self.before.map_or_else(|| log.end(), Ok)?;
        let after = self.after.filter(|it| log.has(*it));
        let text = self.search.as_deref().map(str::to_lowercase);
        let id = self.request_id.as_ref().map(Segment::as_str);
        let is_wanted = |line: &Fields<'_>| {
            id.is_none_or(|id| id == line.request_id)
                && text.as_ref().is_none_or(|it| line.holds(it))
        };

        let mut page =
            Decisions { decisions: Vec::new(), next: None, end, reached: None, from_file };
        let (deadline, mut before, mut bytes) = (Instant::now() + SEARCH_TIME, end, 0);
        while let Some(block) = log.block(before, after)? {
            if Instant::now() > deadline || page.reached.is_some_and(|it| Some(it) < self.since) {
                return Ok(Decisions { next: Some(before), ..page });
            }
            let has_id =
                id.is_none_or(|id| memchr::memmem::find(&block.bytes, id.as_bytes()).is_some());
            let lines = (has_id && matcher.may_be_in(&block.bytes)).then(|| block.lines());
            for (cursor, line) in lines.into_iter().flatten() {
                let Some(decision) = Decision::read(cursor, line, matcher, is_wanted) else {
                    continue;
                };
                if page.decisions.len() == limit || bytes > MAX_PAGE_BYTES {
                    return Ok(Decisions {
                        next: page.decisions.last().map(|it| it.cursor),
                        ..page
                    });
                }
                bytes += line.len();
                page.decisions.push(decision);
            }
            let oldest = serde_json::Deserializer::from_slice(&block.bytes).into_iter().next();
            page.reached = oldest.and_then(Result::ok).map(|it: Fields<'_>| it.written());
            before = block.start;
        }
        Ok(page)
    }
}

impl Decision {
    /// `None` for a line that does not match, or is torn.
    fn read(
        cursor: LogPosition,
        line: &[u8],
        matcher: &LineMatcher,
        is_wanted: impl Fn(&Fields<'_>) -> bool,
    ) -> Option<Self> {
        let line = Some(line).filter(|line| matcher.passes(line))?;
        let fields = serde_json::from_slice::<Fields<'_>>(line).ok().filter(is_wanted)?;
        let fix = fields.fix.as_deref();
        let grants = fix.and_then(grants_in).unwrap_or_default();
        let fix = fix.map(|fix| fix_for_config(fix).to_owned());
        Some(Self { cursor, line: serde_json::from_slice(line).ok()?, fix, grants })
    }
}

impl Fields<'_> {
    fn holds(&self, text: &str) -> bool {
        let Self { request_id, session, source, method, host, path, model, code, .. } = self;
        let all =
            format!("{request_id}\n{session}\n{source}\n{method} {host}{path}\n{model}\n{code}");
        all.to_lowercase().contains(text)
    }

    /// A line is written when its request ends.
    fn written(&self) -> Time {
        self.time + Duration::try_from_secs_f64(self.duration_ms / 1000.0).unwrap_or_default()
    }
}

/// The flags of the `postern session grant` that a fix ends with. The node that refused the request
/// worked them out, under a config that this one may not have.
fn grants_in(fix: &str) -> Option<Vec<Permission>> {
    let command = &fix[fix_for_config(fix).len()..];
    let words = shlex::split(&command[command.find(" --")?..])?;
    let grant =
        |flag: &[String]| format!("{}={}", flag[0].strip_prefix("--")?, flag.get(1)?).parse().ok();
    words.chunks(2).map(grant).collect()
}
