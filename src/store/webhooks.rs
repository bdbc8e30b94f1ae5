//! How far each webhook has come, and which node delivers to it.

use super::error::StoreError;
use super::handle::Store;
use super::rows::{WEBHOOK_COLUMNS, WebhookProgress, WebhookRow};
use super::sql::{Row, Statement, values};
use super::transaction::{RowKey, Transaction};
use crate::domain::{Segment, Time};

pub struct WebhookStatus {
    pub name: Segment,
    pub row: WebhookRow,
    /// The time of the first event that it has not got past.
    pub waiting_since: Option<Time>,
}

impl Store {
    /// A new webhook starts after the events that there are. In an outage this returns, and the
    /// row is still written before any later event of this node.
    pub async fn add_webhook(&self, name: &Segment) {
        let (keys, name) = (vec![RowKey::Webhook(name.clone())], name.clone());
        let add = move |transaction: &mut Transaction| {
            if transaction.webhook(&name).is_none() {
                let progress =
                    WebhookProgress { cursor: transaction.last_event(), ..Default::default() };
                transaction.put_webhook(&name, WebhookRow { node: None, renewals: 0, progress });
            }
        };
        self.queue.write_eventually(keys, add).await;
    }

    /// Applies `change` if the row passes `check`, and gives the new row. Each counts as a renewal.
    pub async fn update_webhook(
        &self,
        name: &Segment,
        check: impl Fn(&WebhookRow) -> bool + Send + 'static,
        change: impl Fn(&mut WebhookRow) + Send + 'static,
    ) -> Result<Option<WebhookRow>, StoreError> {
        let (keys, name) = (vec![RowKey::Webhook(name.clone())], name.clone());
        let update = move |transaction: &mut Transaction| {
            let row = transaction.webhook(&name).filter(|row| check(row)).cloned();
            Ok(row.map(|mut row| {
                change(&mut row);
                row.renewals += 1;
                transaction.put_webhook(&name, row.clone());
                row
            }))
        };
        self.queue.write(keys, update).await
    }

    /// All that any config has had.
    pub async fn webhooks(&self) -> Result<Vec<WebhookStatus>, StoreError> {
        let select = format!(
            "SELECT (SELECT time FROM events WHERE id > delivered ORDER BY id LIMIT 1),
                name, {WEBHOOK_COLUMNS} FROM webhooks ORDER BY name"
        );
        let read = |mut row: Row| {
            let waiting_since = Some(row.time()?).filter(|time| *time != Time::default());
            let (name, row) = WebhookRow::read(row)?;
            Ok(WebhookStatus { name, row, waiting_since })
        };
        self.feed.select(Statement::new(select, values![]), read).await
    }
}
