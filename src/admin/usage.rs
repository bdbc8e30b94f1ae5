//! The ledger, entry by entry and in sums.

use std::collections::BTreeMap;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::caller::Caller;
use super::input::{Params, page_size};
use super::{Api, ApiResult, Problem};
use crate::domain::{LedgerEntry, Segment, Time};
use crate::store::{GroupBy, ReportQuery, ReportRow};

const MAX_TOP: usize = 10_000;

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Cursor {
    /// The `next` of the page before. Without it, the ledger's start.
    pub after: Option<u64>,
    #[param(minimum = 1, maximum = 10000, default = 1000)]
    pub limit: Option<usize>,
    /// Only the entries of this pool.
    pub pool: Option<Segment>,
}

#[derive(Serialize, ToSchema)]
pub struct Ledger {
    pub entries: Vec<Entry>,
    /// Keep it, also when `entries` is empty: later entries all come after it.
    pub next: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub cursor: u64,
    #[serde(flatten)]
    pub entry: LedgerEntry,
    /// Its session's, when the call was charged.
    pub labels: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Sums {
    /// `session`, `label:KEY`, `profile`, `pool`, `model`, `service` or `day`. May be repeated.
    #[serde(default)]
    #[param(value_type = Option<Vec<GroupBy>>, inline, max_items = 8)]
    pub by: Vec<GroupBy>,
    /// Calls that began at or after this time.
    pub since: Option<Time>,
    /// Calls that began before this time.
    pub until: Option<Time>,
    pub session: Option<Segment>,
    pub profile: Option<String>,
    pub pool: Option<Segment>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Ranking {
    /// Only so many rows, the costliest first. Without it, all rows in the order of their keys.
    #[param(minimum = 1, maximum = 10000)]
    top: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub by: Vec<String>,
    pub rows: Vec<ReportRow>,
}

/// Read the ledger
///
/// One entry for each charged call, in commit order: every entry once, none skipped.
#[utoipa::path(get, path = "/v1/usage", operation_id = "readLedger", params(Cursor),
    responses((status = 200, body = Ledger)))]
pub(super) async fn ledger(
    api: Api,
    caller: Caller,
    Params(cursor, _): Params<Cursor>,
) -> ApiResult<Ledger> {
    let (after, limit) = (cursor.after.unwrap_or(0), page_size(cursor.limit, 1_000, 10_000)?);
    let entries = api.proxy.store.ledger(caller.pool_filter(cursor.pool)?, after, limit).await?;
    let entries = api.proxy.store.with_labels(entries).await?.into_iter();
    let entries =
        Vec::from_iter(entries.map(|(cursor, entry, labels)| Entry { cursor, entry, labels }));
    let next = entries.last().map_or(after, |entry| entry.cursor);
    Ok(Json(Ledger { entries, next }))
}

/// Sum the ledger
#[utoipa::path(get, path = "/v1/usage/report", operation_id = "reportUsage", params(Sums, Ranking),
    responses((status = 200, body = Report)))]
pub(super) async fn report(
    api: Api,
    caller: Caller,
    Params(sums, Ranking { top }): Params<Sums, Ranking>,
) -> ApiResult<Report> {
    if top.is_some_and(|count| !(1..=MAX_TOP).contains(&count)) {
        return Err(Problem::bad_request(format!("`top` is from 1 to {MAX_TOP}")));
    }
    let Sums { by, since, until, session, profile, pool } = sums;
    let pool = caller.pool_filter(pool)?;
    let names = by.iter().map(GroupBy::to_string).collect();
    let query = ReportQuery { by, since, until, session, profile, pool, top };
    Ok(Json(Report { by: names, rows: api.proxy.store.report(query).await? }))
}
