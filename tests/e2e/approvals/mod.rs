//! Requests that wait for a person.

mod budget;
mod fleet;
mod git;
mod holding;
mod hosts;
mod operations;
mod postgres;
mod tunnels;

use crate::support::*;

const ANY_HOST: &str = "ask = { allow = ['*'] }\n";
/// Requests are refused as soon as their approval is open.
const NO_WAIT: &str = "ask_timeout = '0s'\n";
/// Longer than any test.
const LONG_WAIT: &str = "ask_timeout = '10m'\n";

/// A Postern whose profile `default` has these keys, and a session of it.
async fn start(world: &World, keys: &[&str]) -> (Postern, Session) {
    let postern = world.postern(&profile(keys)).await;
    let session = postern.session(json!({ "profile": "default" })).await;
    (postern, session)
}

fn profile(keys: &[&str]) -> String {
    format!("[profile.default]\n{}", keys.concat())
}

fn id_of(approval: &Value) -> &str {
    approval["id"].as_str().unwrap()
}

impl Postern {
    async fn pending(&self) -> Vec<Value> {
        let page = self.read("/v1/approvals?state=pending").await;
        page["approvals"].as_array().unwrap().clone()
    }

    /// Waits until an approval is pending, which must be the only one.
    async fn asked(&self) -> Value {
        let some = async || Some(self.pending().await).filter(|all| !all.is_empty());
        let [approval] = eventually("an approval", some).await.try_into().unwrap();
        approval
    }

    async fn decide(&self, id: &str, decision: &str) -> Reply {
        self.admin("POST", &format!("/v1/approvals/{id}"), json!({ "decision": decision })).await
    }

    /// Waits for an approval, and decides it.
    async fn answer(&self, decision: &str) -> Value {
        self.decide(id_of(&self.asked().await), decision).await.expect(200).json()
    }

    async fn state_of(&self, id: &str) -> Value {
        self.read(&format!("/v1/approvals/{id}")).await["state"].take()
    }

    async fn until_held(&self, count: usize) {
        let is_held = async || self.metric("postern_requests_held", &[]).await == count as f64;
        eventually(&format!("{count} held requests"), is_held).await;
    }
}

impl Reply {
    /// The id of the approval that this refusal says is pending.
    #[track_caller]
    fn pending(self) -> String {
        let reply = self.expect_refusal("approval_pending");
        let text = reply.text();
        assert!(text.contains("a person has been asked") && text.contains("try again"), "{text}");
        reply.header("x-postern-approval").unwrap().to_owned()
    }
}
