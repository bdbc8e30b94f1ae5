//! Sessions, pools, the ledger and events, in SQLite or PostgreSQL.
//!
//! Every change is a function over a `Transaction`, which holds the rows that it needs. One thread
//! gathers the changes of all callers, loads the rows, applies the functions and saves the result
//! in one database transaction. A backend only runs SQL, and the SQL is the same for both.
//!
//! A file imports only from the groups above its own, and from earlier files of its group:
//!
//! - SQL: `error`, `sql`, `sqlite`, `postgres`, `schema`, `rows`, `approval_rows`
//! - Writing: `transaction`, `job`, `thresholds`, `holds`, `queue`, `detector`, `sweep`, `writer`
//! - The API: `handle`, `open`, `listing`, `labels`, `sessions`, `pools`, `events`, `webhooks`,
//!   `sums`, `report`, `recovery`, `tokens`, `approvals`, `logins`, `captures`

mod approval_rows;
mod approvals;
mod captures;
mod detector;
mod error;
mod events;
mod grants;
mod handle;
mod holds;
mod job;
mod labels;
mod listing;
mod logins;
mod open;
mod pools;
mod postgres;
mod queue;
mod recovery;
mod report;
mod rows;
mod schema;
mod sessions;
mod sql;
mod sqlite;
mod sums;
mod sweep;
#[cfg(test)]
mod tests;
mod thresholds;
mod tokens;
mod transaction;
mod webhooks;
mod writer;

pub use approval_rows::StoredApproval;
pub use captures::{CaptureQuery, CaptureRow, CaptureStore, StoredCapture};
pub use error::{StoreError, unavailable};
pub use events::{EventFilter, EventPage, EventStart, LostCursor, MAX_REFUSED_HOSTS, StoredEvent};
pub use handle::Store;
pub use holds::HoldRequest;
pub use listing::{Order, Page};
pub use open::Backend;
pub use queue::{Hold, HoldOutcome, StoreHealth};
pub use report::{GroupBy, ReportQuery, ReportRow};
pub use rows::{Stored, StoredToken, WebhookProgress, WebhookRow};
pub use schema::{FORMAT, OLDEST_WRITER};
pub use sessions::{Created, Withdrawal};
pub use sweep::Retention;
pub use webhooks::WebhookStatus;
