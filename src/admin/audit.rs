//! This node's audit lines, as they are written.

use std::borrow::Cow;
use std::convert::Infallible;

use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::error::RecvError;
use utoipa::IntoParams;

use super::Api;
use super::caller::Caller;
use super::input::Params;
use crate::domain::{Code, Host, Invalid, Segment, Time};
use crate::policy::HostPattern;
use crate::telemetry::{Outcome, RecentLines};

/// Stands in the stream where lines may be missing.
#[derive(Serialize, Deserialize)]
pub struct Gap {
    gap: bool,
    /// The node no longer holds the lines before this. Without it, the reader was too slow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Time>,
}

impl Gap {
    fn line(before: Option<Time>) -> Bytes {
        (serde_json::to_string(&Self { gap: true, before }).unwrap_or_default() + "\n").into()
    }
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct LineFilter {
    /// Only this session's
    #[arg(long, value_name = "ID")]
    pub session: Option<Segment>,
    /// Only those of sessions with this profile
    #[arg(long)]
    pub profile: Option<String>,
    /// Only those of sessions in this pool
    #[arg(long)]
    pub pool: Option<Segment>,
    /// Only those to this host, or to a pattern such as `*.example.com`
    #[arg(long)]
    pub host: Option<String>,
    /// Only those with this decision
    #[arg(long)]
    pub decision: Option<Outcome>,
    /// Only refusals with this code, such as `not_allowed`
    #[arg(long, value_parser = code)]
    pub code: Option<Code>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Extent {
    /// How many earlier lines come first, from the last 4 MiB of the log. The default is 100.
    pub recent: Option<usize>,
    /// Whether the response stays open for new lines. The default is false.
    pub follow: Option<bool>,
}

fn code(text: &str) -> Result<Code, serde_json::Error> {
    serde_json::from_value(text.into())
}

/// Read or follow this node's audit log
///
/// One JSON object a line. A reader that falls far behind gets `{"gap":true}` for what it missed.
/// If `recent` reaches past the lines that the node holds, `{"gap":true,"before":TIME}` comes first.
#[utoipa::path(get, path = "/v1/audit", operation_id = "followAudit", params(LineFilter, Extent),
    responses((status = 200, body = String, content_type = "application/x-ndjson")))]
pub(super) async fn follow(
    api: Api,
    caller: Caller,
    Params(mut filter, span): Params<LineFilter, Extent>,
) -> Result<impl IntoResponse, super::Problem> {
    filter.pool = caller.pool_filter(filter.pool)?;
    let matcher = LineMatcher::new(filter)?;
    let (RecentLines { batches, held_since, .. }, feed) = api.proxy.telemetry.follow();
    let newest_first = batches.iter().rev().flat_map(|batch| matcher.lines(batch).rev());
    let wanted = span.recent.unwrap_or(100);
    let mut recent: Vec<_> = newest_first.take(wanted).collect();
    let gap = held_since.filter(|_| recent.len() < wanted).map(|time| Gap::line(Some(time)));
    recent.reverse();
    let recent = stream::iter(gap.into_iter().chain([Bytes::from(recent.concat())]));

    let feed = span.follow.unwrap_or(false).then_some(feed);
    let live = stream::unfold((feed, matcher), async |(feed, matcher)| {
        let mut feed = feed?;
        let lines = match feed.recv().await {
            Ok(batch) => Vec::from_iter(matcher.lines(&batch)).concat().into(),
            Err(RecvError::Lagged(_)) => Gap::line(None),
            Err(RecvError::Closed) => return None,
        };
        Some((lines, (Some(feed), matcher)))
    });
    let body = Body::from_stream(recent.chain(live).map(Ok::<_, Infallible>));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], body))
}

pub struct LineMatcher {
    filter: LineFilter,
    host: Option<HostPattern>,
}

/// As much of a line as a filter looks at.
#[derive(Deserialize)]
struct FilteredFields<'a> {
    session: Option<Segment>,
    #[serde(borrow)]
    profile: Option<Cow<'a, str>>,
    pool: Option<Segment>,
    host: Option<Cow<'a, str>>,
    decision: Outcome,
    code: Option<Code>,
}

impl LineMatcher {
    pub fn new(filter: LineFilter) -> Result<Self, Invalid> {
        Ok(Self { host: filter.host.as_deref().map(str::parse).transpose()?, filter })
    }

    pub fn lines<'a>(&'a self, batch: &'a [u8]) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        batch.split_inclusive(|&byte| byte == b'\n').filter(|line| self.passes(line))
    }

    /// Most lines of a busy node are of other sessions, and need not be parsed.
    pub fn may_be_in(&self, lines: &[u8]) -> bool {
        let has = |id: &Segment| memchr::memmem::find(lines, id.as_str().as_bytes()).is_some();
        self.filter.session.as_ref().is_none_or(has)
    }

    pub fn passes(&self, line: &[u8]) -> bool {
        fn meets<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        let LineFilter { session, profile, pool, decision, code, .. } = &self.filter;
        if !self.may_be_in(line) {
            return false;
        }
        let Ok(line) = serde_json::from_slice::<FilteredFields<'_>>(line) else { return false };
        let host = || line.host.as_ref()?.parse::<Host>().ok();
        meets(session.as_ref(), line.session.as_ref())
            && meets(profile.as_deref(), line.profile.as_deref())
            && meets(pool.as_ref(), line.pool.as_ref())
            && meets(*decision, Some(line.decision))
            && meets(*code, line.code)
            && self.host.as_ref().is_none_or(|wanted| host().is_some_and(|it| wanted.matches(&it)))
    }
}
