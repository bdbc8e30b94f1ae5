//! Sessions, pools and the ledger, in SQLite or PostgreSQL.
//!
//! Every change is a function over a `Transaction`, which holds the rows that it needs. One thread
//! gathers the changes of all callers, loads the rows, applies the functions and saves the result
//! in one database transaction. A backend only runs SQL, and the SQL is the same for both.
//!
//! A file imports only from the groups above its own, and from earlier files of its group:
//!
//! - SQL: `error`, `sql`, `sqlite`, `postgres`, `schema`, `rows`
//! - Writing: `transaction`, `job`, `holds`, `queue`, `detector`, `sweep`, `writer`
//! - The API: `handle`, `open`, `listing`, `sessions`, `pools`, `events`, `report`, `recovery`,
//!   `tokens`

mod detector;
mod error;
mod events;
mod handle;
mod holds;
mod job;
mod listing;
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
mod sweep;
#[cfg(test)]
mod tests;
mod tokens;
mod transaction;
mod writer;

pub use error::{StoreError, unavailable};
pub use handle::Store;
pub use holds::HoldRequest;
pub use listing::{Order, Page};
pub use open::Backend;
pub use queue::{Hold, HoldOutcome, StoreHealth};
pub use report::{GroupBy, ReportQuery, ReportRow};
pub use rows::{Stored, StoredToken};
pub use sessions::Created;
