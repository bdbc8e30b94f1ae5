//! One change to the store, with the channel that returns its result.

use tokio::sync::oneshot;

use super::transaction::{RowKey, Transaction};

/// One change. It is applied again, to fresh rows, if its transaction fails.
pub trait Job: Send {
    fn keys(&self) -> &[RowKey];
    fn apply(&mut self, transaction: &mut Transaction);
    /// Its transaction has committed.
    fn finish(self: Box<Self>);
    fn is_abandoned(&self) -> bool;
}

/// Whether a change is still made after its caller has stopped waiting for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Persistence {
    WhileAwaited,
    UntilWritten,
}

struct ChangeJob<F, T> {
    keys: Vec<RowKey>,
    apply: F,
    outcome: Option<T>,
    reply: oneshot::Sender<T>,
    persistence: Persistence,
}

pub fn job<T: Send + 'static>(
    keys: Vec<RowKey>,
    persistence: Persistence,
    apply: impl Fn(&mut Transaction) -> T + Send + 'static,
) -> (Box<dyn Job>, oneshot::Receiver<T>) {
    let (reply, receiver) = oneshot::channel();
    (Box::new(ChangeJob { keys, apply, outcome: None, reply, persistence }), receiver)
}

impl<F: Fn(&mut Transaction) -> T + Send, T: Send> Job for ChangeJob<F, T> {
    fn keys(&self) -> &[RowKey] {
        &self.keys
    }

    fn apply(&mut self, transaction: &mut Transaction) {
        self.outcome = Some((self.apply)(transaction));
    }

    fn finish(self: Box<Self>) {
        if let Some(outcome) = self.outcome {
            let _ = self.reply.send(outcome);
        }
    }

    fn is_abandoned(&self) -> bool {
        self.persistence == Persistence::WhileAwaited && self.reply.is_closed()
    }
}
