//! Reading a Postern's events.

use super::{Postern, Value, eventually};

impl Postern {
    /// Every event that the filters of `query` select.
    pub async fn events(&self, query: &str) -> Vec<Value> {
        let (mut events, mut after) = (Vec::new(), 0);
        loop {
            let page = self.read(&format!("/v1/events?after={after}&{query}")).await;
            events.extend_from_slice(page["events"].as_array().unwrap());
            after = page["next"].as_u64().unwrap();
            if page["more"] == false {
                return events;
            }
        }
    }

    /// The same, once there are at least `count`.
    pub async fn wait_for_events(&self, query: &str, count: usize) -> Vec<Value> {
        let enough = async || Some(self.events(query).await).filter(|all| all.len() >= count);
        eventually(&format!("{count} events with {query}"), enough).await
    }
}
