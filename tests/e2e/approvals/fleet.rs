//! One use is one use, whatever the number of nodes and however they end.

use futures_util::future::join_all;

use super::*;

const URL: &str = "https://api.test/merge";

#[test]
fn requests_that_wait_on_two_nodes_share_an_approval_and_one_gets_its_use() {
    in_world(async |world| {
        let (origin, _database) =
            (world.origin(&["api.test"], ok).await, Database::new(world).await);
        let nodes: [_; 2] = world.fleet(&profile(&[ANY_HOST, LONG_WAIT, Database::FLEET])).await;
        let session = nodes[0].session(json!({ "profile": "default" })).await;
        let all = join_all(nodes.iter().cycle().take(20).map(|node| node.fetch(&session, URL)));
        let (replies, ()) = tokio::join!(all, async {
            tokio::join!(nodes[0].until_held(10), nodes[1].until_held(10));
            for round in 1..=3 {
                let id = nodes[0].asked().await["id"].take();
                let id = id.as_str().unwrap();
                // Two approvers at once make one use.
                let decided =
                    tokio::join!(nodes[0].decide(id, "once"), nodes[1].decide(id, "once"));
                assert_eq!((decided.0.status, decided.1.status), (200, 200));
                eventually("its use", async || origin.seen().len() >= round).await;
                assert_eq!(nodes[1].state_of(id).await, "used");
            }
            nodes[1].answer("deny").await;
        });
        let count = |status| replies.iter().filter(|reply| reply.status == status).count();
        assert_eq!((count(200), count(403), origin.seen().len()), (3, 17, 3));
    });
}

#[test]
fn a_decision_counts_at_once_on_another_node_and_only_one_wins() {
    in_world(async |world| {
        let (_origin, _database) =
            (world.origin(&["api.test"], ok).await, Database::new(world).await);
        let [one, two] = world.fleet(&profile(&[ANY_HOST, NO_WAIT, Database::FLEET])).await;
        for decision in ["once", "session"] {
            let session = one.session(json!({ "profile": "default" })).await;
            let id = two.fetch(&session, URL).await.pending();
            one.decide(&id, decision).await.expect(200);
            two.fetch(&session, URL).await.expect(200);
        }
        let session = one.session(json!({ "profile": "default" })).await;
        let id = one.fetch(&session, URL).await.pending();
        let (approved, denied) = tokio::join!(one.decide(&id, "once"), two.decide(&id, "deny"));
        assert_eq!(approved.status + denied.status, 200 + 409);
        let expected = if approved.status == 200 { 200 } else { 403 };
        two.fetch(&session, URL).await.expect(expected);
    });
}

async fn kill_at_each_step(world: &World, more: &str) {
    let silent = world.streaming_origin(&["api.test"], |_| std::future::pending()).await;
    let (mut postern, session) = start(world, &[ANY_HOST, NO_WAIT, more]).await;
    let crash = async |postern: &mut Postern| {
        postern.kill().await;
        postern.start().await;
    };
    let id = postern.fetch(&session, URL).await.pending();
    crash(&mut postern).await;
    postern.decide(&id, "once").await.expect(200);
    crash(&mut postern).await;
    let client = postern.client(Way::Connect).session(&session);
    let (cut, ()) = tokio::join!(client.try_send(request(&format!("GET {URL}"), &[], "")), async {
        eventually("the request", async || silent.seen().len() == 1).await;
        crash(&mut postern).await;
    });
    assert!(cut.is_err());
    assert_ne!(postern.fetch(&session, URL).await.pending(), id);
    assert_eq!((postern.state_of(&id).await, silent.seen().len()), (json!("used"), 1));
}

#[test]
fn kill_9_loses_no_decision_and_gives_no_second_use() {
    in_world(async |world| kill_at_each_step(world, "").await);
}

#[test]
fn nor_does_it_on_postgresql() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        kill_at_each_step(world, Database::FLEET).await;
    });
}
