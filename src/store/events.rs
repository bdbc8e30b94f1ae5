//! The log of events.

use super::error::StoreError;
use super::handle::Store;
use super::transaction::Transaction;
use crate::domain::{Actor, Change, Subject};

impl Store {
    /// For an event that goes with no other change to the store.
    pub async fn record_event(
        &self,
        actor: Actor,
        subject: Subject,
        change: Change,
    ) -> Result<(), StoreError> {
        let emit = move |transaction: &mut Transaction| {
            transaction.emit(&actor, subject.clone(), change.clone());
            Ok(())
        };
        self.queue.write(Vec::new(), emit).await
    }
}
