//! Descriptors are shared as memory is.

use futures_util::future::{join_all, select_all};

use super::*;

#[test]
fn slow_requests_that_want_more_descriptors_than_there_are_leave_a_neighbour_served() {
    in_world(async |world| {
        // It has only HTTP/1, so each request takes a connection.
        let silent = async |_open| std::future::pending().await;
        let origin = world.tls_origin(&["files.test"], 443, silent).await;
        // However busy the machine is, no dial or wait ends by itself.
        let patient = "upstream.connect_timeout = \"10m\"";
        let crowd = Crowd::start(world, patient, "", &["prlimit", "--nofile=1024"]).await;
        let (_, client) = crowd.join(world).await;
        let senders = join_all((0..8).map(|_| multiplexed(&client, "https://files.test/"))).await;
        let send_on_each = async |count| {
            let mut responses = Vec::new();
            for mut sender in senders.clone() {
                for _ in 0..count {
                    sender = sender.ready().await.unwrap();
                    let sent = sender.send_request(head_only("GET https://files.test/", &[]), true);
                    responses.push(sent.unwrap().0);
                }
            }
            responses
        };
        let _requests = send_on_each(215).await;
        eventually("most requests to wait", async || {
            let labels = [("resource", "descriptors")];
            let waits = crowd.postern.metric("postern_resource_waits_total", &labels).await;
            waits > 1000.0 && origin.connections() >= 400
        })
        .await;
        crowd.assert_neighbour_is_served().await;
        assert!(origin.connections() < 700, "{}", origin.connections());

        let config = std::fs::read_to_string(crowd.postern.config_path()).unwrap();
        crowd.postern.reload(&config.replace("10m", "1s")).await.expect(200);
        // Dials that are still under way can free descriptors for up to 300 of these 320.
        let (refused, ..) = soon("a refusal", select_all(send_on_each(40).await)).await;
        assert_eq!(refused.unwrap().headers()["x-postern-refusal"], "overloaded");
    });
}

#[test]
fn requests_wait_for_a_descriptor_and_idle_connections_give_theirs_up() {
    in_world(async |world| {
        let slowly = async |_| {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            respond(200, &[], "ok")
        };
        let origin = world.streaming_origin(&["files.test"], slowly).await;
        origin.set_tls(world.ca.issue(&["files.test"]).acceptor(&["http/1.1"]));
        let patient = "upstream.connect_timeout = \"1m\"";
        let crowd = Crowd::start(world, patient, "", &["prlimit", "--nofile=200"]).await;
        let sender = multiplexed(&crowd.join(world).await.1, "https://files.test/").await;
        let get = async || {
            let mut sender = sender.clone().ready().await.unwrap();
            let sent = sender.send_request(head_only("GET https://files.test/", &[]), true);
            sent.unwrap().0.await.unwrap().status()
        };
        assert_eq!(soon("the responses", join_all((0..250).map(|_| get()))).await, [200; 250]);
        let limit = crowd.postern.metric("postern_descriptors_limit", &[]).await;
        eventually("the idle connections to be few", async || {
            crowd.postern.metric("postern_descriptors_used", &[]).await <= 3.0 + limit / 8.0
        })
        .await;
    });
}

#[test]
fn silent_connections_cannot_use_up_the_descriptors() {
    in_world(async |world| {
        let crowd = Crowd::start(world, "", "", &["prlimit", "--nofile=128"]).await;
        let sandbox = world.sandbox().await;
        crowd.postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let mut silent = Vec::new();
        for _ in 0..300 {
            silent.extend(world.host.connect(crowd.postern.address("proxy")).await);
            silent.extend(sandbox.connect(([198, 18, 0, 1], 443)).await);
        }
        crowd.assert_neighbour_is_served().await;
        drop(silent);
        eventually("the count to fall", async || {
            crowd.postern.metric("postern_connections_open", &[]).await == 0.0
        })
        .await;
        sandbox.client(Way::Transparent).get("https://open.test/").await.expect(200);
    });
}
