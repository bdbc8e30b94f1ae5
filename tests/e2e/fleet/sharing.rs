use futures_util::future::join_all;
use http_body_util::BodyExt;

use super::cost;
use crate::support::*;

#[test]
fn a_session_works_on_every_node_at_once_and_ends_on_all() {
    in_world(async |world| {
        let (_office, _database) = (Office::new(world).await, Database::new(world).await);
        let endless = async |_| {
            let (sender, body) = channel();
            tokio::spawn(async move { tokio::join!(sender.send("first"), sender.closed()) });
            http::Response::new(body)
        };
        world.streaming_origin(&["open.test"], endless).await;
        let nodes: [_; 3] = world.fleet(&[Office::CONFIG, Database::FLEET].concat()).await;

        let session = nodes[0].session(json!({ "profile": "default", "id": "a" })).await;
        let streams = join_all(nodes.iter().map(async |node| {
            let client = node.client(Way::Connect).session(&session).trusting(&nodes[0].ca_pem());
            let response = client.open(request("GET https://open.test/", &[], "")).await.unwrap();
            assert_eq!(response.status(), 200);
            response.into_body()
        }));
        let streams = streams.await;
        assert_eq!(nodes[2].read("/v1/sessions/a/env").await["token"], session.token);

        nodes[1].admin("DELETE", "/v1/sessions/a", Value::Null).await.expect(200);
        for (stream, node) in streams.into_iter().zip(&nodes) {
            assert!(soon("the stream's end", stream.collect()).await.is_err());
            node.fetch(&session, "https://open.test/").await.expect_refusal("no_session");
        }
        eventually("every node's usage", async || nodes[0].usage(&session).await["requests"] == 3)
            .await;
    });
}

#[test]
fn hosts_that_use_one_address_range_share_no_session() {
    in_world(async |world| {
        let (_office, _database) = (Office::new(world).await, Database::new(world).await);
        let config =
            |network| format!("{}{}network = '{network}'", Office::CONFIG, Database::FLEET);
        let (one, two) = (world.postern(&config("one")).await, world.postern(&config("two")).await);
        let get = async |node: &Postern| node.client(Way::Connect).get("http://open.test/").await;

        one.session(json!({ "profile": "default", "source": World::HOST })).await;
        get(&one).await.expect(200);
        get(&two).await.expect_refusal("no_session");
        two.session(json!({ "profile": "strict", "source": World::HOST })).await;
        get(&two).await.expect_refusal("not_allowed");
        get(&one).await.expect(200);
    });
}

#[test]
fn an_outage_refuses_spending_then_all_and_loses_no_usage() {
    in_world(async |world| {
        let (office, database) = (Office::new(world).await, Database::new(world).await);
        let node = world.postern(&[Office::CONFIG, Database::FLEET, "lease = '6s'"].concat()).await;
        let session = node.session(json!({ "profile": "default", "budget_usd": 1 })).await;
        office.stall();
        let (running, ()) = tokio::join!(node.ask_model(&session, "test-model"), async {
            eventually("the call", async || office.calls().len() == 1).await;
            database.crash().await;
            node.fetch(&session, "http://open.test/").await.expect(200);
            office.answer(100);
        });
        running.expect(200);
        node.ask_model(&session, "test-model").await.expect_refusal("store_unavailable");
        node.admin("POST", "/v1/sessions", json!({ "profile": "default" })).await.expect(503);
        let ready = format!("http://{}/readyz", node.address("metrics"));
        let refusal =
            async || node.fetch(&session, "http://open.test/").await.refusal().map(str::to_owned);
        assert_eq!(eventually("the lease to end", refusal).await, "store_unavailable");
        assert_eq!(node.metric("postern_store_up", &[]).await, 0.0);
        node.client(Way::Transparent).get(&ready).await.expect(503);

        let _database = Database::start(world).await;
        eventually("recovery", async || node.ask_model(&session, "test-model").await.status == 200)
            .await;
        node.client(Way::Transparent).get(&ready).await.expect(200);
        eventually("both charges", async || cost(&node.ledger().await).to_string() == "0.02").await;
        eventually("all traffic to be counted", async || {
            let recorded = node.metric("postern_session_requests_total", &[]).await;
            node.usage(&session).await["requests"].as_f64() == Some(recorded)
        })
        .await;
        assert_eq!(office.calls().len(), 2);
    });
}

#[test]
fn a_database_that_cannot_be_verified_is_not_used() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        let mut node =
            world.stopped_postern(&format!("upstream.extra_roots = []{}", Database::FLEET));
        let output = soon("the refusal", node.serve.run()).await;
        assert!(output.code == 2 && output.stderr.contains("certificate"), "{output:?}");
        assert!(!output.stderr.contains(Database::PASSWORD));
    });
}

#[test]
fn a_flood_of_unknown_tokens_does_not_reach_the_database() {
    in_world(async |world| {
        let (_office, mut database) = (Office::new(world).await, Database::new(world).await);
        let node = world.postern(&[Office::CONFIG, Database::FLEET].concat()).await;
        let real = node.session(json!({ "profile": "default", "id": "real" })).await;
        let statements = database.count_statements(world).await;

        let (before, start) = (statements(), std::time::Instant::now());
        for n in 0..300 {
            let token = real.token.replace("real", &format!("fake{n}"));
            let forged = Session { token, ..real.clone() };
            node.fetch(&forged, "http://open.test/").await.expect_refusal("no_session");
        }
        // An idle node asks five times a second.
        assert!(statements() - before <= 5 * start.elapsed().as_secs() as usize + 10);
    });
}
