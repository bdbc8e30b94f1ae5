//! A session that has run out of money asks for more.

use super::*;

/// A session with half a cent, which its first call uses up.
async fn spent(world: &World, timeout: &str) -> (Office, Postern, Session) {
    let office = Office::new(world).await;
    let keys = "extends = 'default'\nask.budget = true\nmax_budget_usd = 2\n";
    let config = [Office::CONFIG, "[profile.asking]\n", keys, timeout].concat();
    let postern = world.postern(&config).await;
    let session = postern.session(json!({ "profile": "asking", "budget_usd": "0.005" })).await;
    postern.ask_model(&session, "test-model").await.expect(200);
    (office, postern, session)
}

#[test]
fn the_approver_names_the_amount_within_the_profile_s_maximum() {
    in_world(async |world| {
        let (office, postern, session) = spent(world, LONG_WAIT).await;
        let call = || postern.ask_model(&session, "test-model");
        let (first, second, ()) = tokio::join!(call(), call(), async {
            postern.until_held(2).await;
            let approval = postern.asked().await;
            let budget =
                json!({ "budget_usd": "0.005", "spent_usd": "0.005", "max_budget_usd": "2.00" });
            assert_eq!((&approval["kind"], &approval["budget"]), (&json!("budget"), &budget));
            let id = id_of(&approval);
            postern.decide(id, "session").await.expect(400);
            let once = json!({ "decision": "once", "budget_usd": "1" });
            postern.admin("POST", &format!("/v1/approvals/{id}"), once).await.expect(400);
            for (args, why) in [
                (&[][..], "--budget USD"),
                (&["--budget", "2.01"], "max_budget_usd"),
                (&["--budget", "0.005"], "must be above"),
            ] {
                let output = postern.cli(&[&["approve", id], args].concat()).await;
                assert!(output.code == 2 && output.stderr.contains(why), "{output:?}");
            }
            assert_eq!(office.calls().len(), 1);
            postern.cli(&["approve", id, "--budget", "2"]).await.ok();
        });
        assert_eq!((first.status, second.status), (200, 200));
        assert_eq!(office.calls()[2]["max_tokens"], 2000);
        let shown = postern.read(&format!("/v1/sessions/{}", session.id)).await;
        assert_eq!(shown["budget_usd"], "2.00");
        let changes = postern.read("/v1/events?type=session.changed").await;
        assert_eq!(changes["events"][0]["data"]["new"]["budget_usd"], "2.00");
    });
}

#[test]
fn an_sdk_is_told_in_its_own_form_and_a_denial_leaves_the_budget_spent() {
    in_world(async |world| {
        let (office, postern, session) = spent(world, NO_WAIT).await;
        let call = || postern.ask_model(&session, "test-model");
        let reply = call().await.expect(403);
        assert_eq!(reply.header("x-should-retry"), Some("false"));
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains("try again"));
        let id = reply.pending();

        // A budget that is changed by other means answers the question.
        let path = format!("/v1/sessions/{}", session.id);
        postern.admin("PATCH", &path, json!({ "budget_usd": "0.01" })).await.expect(200);
        assert_eq!(postern.state_of(&id).await, "expired");
        call().await.expect(200);
        postern.decide(&call().await.pending(), "deny").await.expect(200);
        call().await.expect(402).expect_refusal("budget_exhausted");
        assert_eq!((office.calls().len(), postern.pending().await.len()), (2, 0));
    });
}
