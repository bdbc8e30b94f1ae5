//! What lets the audit log agree with the ledger after a crash.

use std::collections::HashMap;

use super::detector::holds_of;
use super::error::StoreError;
use super::handle::Store;
use super::rows::{LEDGER_COLUMNS, read_entry};
use super::sql::{Statement, values};
use crate::domain::{Charge, RequestId, SessionId};

impl Store {
    /// The writer calls `hook` before each transaction that may grant a hold.
    pub fn before_holds(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.queue.set_before_holds(Box::new(hook));
    }

    /// What these calls of a dead process were charged, or will be once it is found to be dead.
    pub async fn charges_of(
        &self,
        calls: Vec<(SessionId, RequestId)>,
    ) -> Result<HashMap<RequestId, Charge>, StoreError> {
        if calls.is_empty() {
            return Ok(HashMap::new());
        }
        let sql =
            format!("SELECT {LEDGER_COLUMNS} FROM ledger WHERE session = $1 AND request_id = $2");
        self.reports
            .read(move |database| {
                // Holds come first, since another node may be moving them to the ledger.
                let mut entries =
                    Vec::from_iter(holds_of(database, None)?.into_iter().map(|it| it.entry));
                for (session, id) in calls {
                    for row in database
                        .query(Statement::new(sql.clone(), values![&session, id.to_string()]))?
                    {
                        entries.push(read_entry(row)?.1);
                    }
                }
                Ok(entries.into_iter().map(|entry| (entry.request_id, entry.charge)).collect())
            })
            .await
    }
}
