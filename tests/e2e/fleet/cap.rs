use std::collections::HashSet;

use futures_util::future::join_all;

use super::cost;
use crate::support::*;

const BALANCER: &str = "127.0.0.1:8080";
const CALLS: usize = 200;

async fn haproxy(world: &World, nodes: &[Postern]) -> Process {
    let servers = nodes.iter().enumerate().map(|(n, node)| {
        format!("  server n{n} {} send-proxy-v2 source 127.0.0.9\n", node.address("proxy"))
    });
    let config = format!(
        "defaults\n  mode tcp\n  maxconn 500\n  retries 3\n  option redispatch 1\n  timeout connect 10s
          timeout client 2m\n  timeout server 2m
        listen postern\n  bind {BALANCER}\n  balance roundrobin\n{}",
        String::from_iter(servers)
    );
    let path = world.write("haproxy.cfg", config);
    let mut process =
        world.spawn(world.command("haproxy").args(["-db", "-n", "500", "-f"]).arg(path));
    process.until_listening(BALANCER).await;
    process
}

#[test]
fn a_cap_holds_while_a_node_is_killed_and_the_database_restarts() {
    in_world(async |world| {
        let (office, database) = (Office::new(world).await, Database::new(world).await);
        // Each call names a model of its own, by which the provider and the ledger are compared.
        let prices = (0..2 * CALLS).map(|n| format!("[price.m{n}]\ninput = 0\noutput = 10\n"));
        let balanced = "[listen]\nproxy_protocol_from = ['127.0.0.9/32']\n";
        let config =
            [Office::CONFIG, &String::from_iter(prices), balanced, Database::FLEET].concat();
        let mut nodes: [_; 3] = world.fleet(&config).await;
        let _balancer = haproxy(world, &nodes).await;
        let session = nodes[0].session(json!({ "profile": "default", "budget_usd": 1 })).await;
        let client = nodes[0].client(Way::Transparent);
        let call =
            async |n| client.try_send(Office::call(BALANCER, &session, &format!("m{n}"))).await;

        office.stall();
        let faults = async {
            let arrived =
                async |count| eventually("calls", async || office.calls().len() >= count).await;
            arrived(50).await;
            office.answer(20);
            arrived(60).await;
            // The gauges are right only once no call is between its hold and the provider.
            let running = eventually("each call to wait or to run", async || {
                let running = join_all(nodes.iter().map(async |node| {
                    let waiting = node.metric("postern_store_queued", &[]).await;
                    (node.metric("postern_connections_open", &[]).await - waiting) as i64
                }));
                let (running, unanswered) = (running.await, office.calls().len() as i64 - 20);
                let is_right = running.iter().all(|count| *count >= 0)
                    && running.iter().sum::<i64>() == unanswered;
                is_right.then_some(running)
            })
            .await;
            let victim = (0..3).max_by_key(|n| running[*n]).unwrap();
            nodes.swap(victim, 2);
            nodes[2].kill().await;
            office.answer(10);
            database.crash().await;
            office.answer(10_000);
            Database::start(world).await
        };
        let (_, _database) = tokio::join!(join_all((0..CALLS).map(&call)), faults);

        let path = format!("/v1/sessions/{}", session.id);
        eventually("the living to settle the dead node's holds", async || {
            let reply = nodes[0].admin("GET", &path, Value::Null).await;
            reply.status == 200 && reply.json()["held_usd"] == "0.00"
        })
        .await;
        for n in CALLS.. {
            if call(n).await.unwrap().refusal() == Some("budget_exhausted") {
                break;
            }
            assert!(n + 1 < 2 * CALLS, "the budget is never exhausted");
        }

        let (ledger, calls) = (nodes[1].ledger().await, office.calls());
        let models = |all: &[Value]| {
            HashSet::<String>::from_iter(all.iter().map(|it| it["model"].to_string()))
        };
        assert_eq!((models(&ledger).len(), models(&calls).len()), (ledger.len(), calls.len()));
        assert!(models(&calls).is_subset(&models(&ledger)), "a call is not in the ledger");
        assert!(calls.iter().map(Office::tokens).sum::<u64>() <= 100_000);
        let spent = cost(&ledger);
        assert!(("0.90".parse().unwrap()..="1".parse().unwrap()).contains(&spent), "{spent}");
        assert_eq!(nodes[0].usage(&session).await["cost_usd"], spent.to_string());
        assert!(nodes.iter().all(|node| !node.log().contains(Database::PASSWORD)));
        assert!(ledger.iter().any(|entry| entry["estimated"] == true), "no call was aborted");
    });
}
