//! Deliveries to a receiver that fails, hangs and comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use postern::domain::Time;

use crate::support::*;

const KEYS: [&[u8; 32]; 2] =
    [b"the first key, of thirty-two b..", b"the key that takes its place...."];
const WEBHOOK: &str = r#"
    [[webhook]]
    name = "billing"
    url = "https://hooks.test/in?token=url-canary"
    secret = "file:../hook-0.key"
    events = ["pool.*"]
"#;

/// It answers with `status`, and a `Location` that must not be followed.
struct Receiver {
    origin: Origin,
    status: Arc<AtomicU16>,
}

impl Receiver {
    async fn new(world: &World) -> Self {
        for (index, key) in KEYS.iter().enumerate() {
            world.write(
                format!("hook-{index}.key"),
                format!("whsec_{}\n", BASE64_STANDARD.encode(key)),
            );
        }
        let status = Arc::new(AtomicU16::new(204));
        let answer = status.clone();
        let answer =
            move |_: &Seen| respond(answer.load(SeqCst), &[("location", "/elsewhere")], "");
        Self { origin: world.origin(&["hooks.test"], answer).await, status }
    }

    /// The pool of each attempt.
    fn pools(&self) -> Vec<String> {
        self.origin.seen().iter().map(|seen| seen.json()["pool"].as_str().unwrap().into()).collect()
    }

    async fn gets(&self, pool: &str) {
        eventually(&format!("the event of {pool}"), async || self.pools().contains(&pool.into()))
            .await;
    }
}

fn signature(seen: &Seen, key: &[u8]) -> String {
    let [id, time] = ["webhook-id", "webhook-timestamp"].map(|name| seen.header(name).unwrap());
    assert!(
        !id.contains('.')
            && (Time::now().millis() / 1000 - time.parse::<i64>().unwrap()).abs() < 300
    );
    let content = [format!("{id}.{time}.").as_bytes(), &seen.body].concat();
    format!(
        "v1,{}",
        BASE64_STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &content))
    )
}

async fn make_pool(postern: &Postern, name: &str) {
    postern
        .admin("PUT", &format!("/v1/pools/{name}"), json!({ "budget_usd": 1 }))
        .await
        .expect(200);
}

async fn metric(postern: &Postern, name: &str) -> f64 {
    postern.metric(&format!("postern_webhook_{name}"), &[("webhook", "billing")]).await
}

#[test]
fn events_arrive_signed_and_in_order_through_failures_and_a_kill() {
    in_world(async |world| {
        let (receiver, mut postern) = (Receiver::new(world).await, world.postern("").await);
        make_pool(&postern, "before").await;
        postern.reload(WEBHOOK).await.expect(200);
        make_pool(&postern, "a").await;
        receiver.gets("a").await;
        let first = receiver.origin.last();
        assert_eq!(first.json(), postern.events("pool=a").await[0]);
        assert_eq!(first.header("webhook-signature"), Some(&*signature(&first, KEYS[0])));
        assert_eq!(first.header("content-type"), Some("application/json"));

        receiver.status.store(307, SeqCst);
        for name in ["b", "c", "d"] {
            make_pool(&postern, name).await;
        }
        eventually("three failures", async || metric(&postern, "failures").await >= 3.0).await;
        assert!(metric(&postern, "lag_seconds").await >= 2.0);
        assert_eq!(receiver.pools()[..4], ["a", "b", "b", "b"]);
        postern.kill().await;
        receiver.status.store(200, SeqCst);
        postern.start().await;
        receiver.gets("d").await;
        let (mut pools, seen) = (receiver.pools(), receiver.origin.seen());
        pools.dedup();
        assert_eq!(pools, ["a", "b", "c", "d"]);
        assert!(seen.iter().all(|it| it.target() == "/in?token=url-canary"));
        assert_eq!(seen[1].header("webhook-id"), seen[4].header("webhook-id"));
        assert_ne!(seen[1].header("webhook-timestamp"), seen[4].header("webhook-timestamp"));
        assert_ne!(seen[0].header("webhook-id"), seen[1].header("webhook-id"));
        eventually("the recovery", async || metric(&postern, "lag_seconds").await == 0.0).await;
        assert_eq!(metric(&postern, "failures").await, 0.0);
        assert!(postern.log().contains("status 307") && !postern.log().contains("url-canary"));

        let both = WEBHOOK
            .replace(r#""file:../hook-0.key""#, r#"["file:../hook-0.key", "file:../hook-1.key"]"#);
        postern.reload(&both).await.expect(200);
        make_pool(&postern, "e").await;
        receiver.gets("e").await;
        let last = receiver.origin.last();
        assert_eq!(
            last.header("webhook-signature"),
            Some(&*KEYS.map(|key| signature(&last, key)).join(" "))
        );

        // One that takes its place shows that the removed one would have been called by now.
        let other = WEBHOOK.replace("billing", "other").replace("/in?", "/other?");
        postern.reload(&other).await.expect(200);
        for name in ["f", "g"] {
            make_pool(&postern, name).await;
            receiver.gets(name).await;
        }
        let mut late = receiver.origin.seen().into_iter().filter(|it| it.json()["pool"] == "f");
        assert!(late.all(|it| it.target().starts_with("/other")));
    });
}

#[test]
fn one_node_delivers_and_another_takes_over() {
    in_world(async |world| {
        let (receiver, _database) = (Receiver::new(world).await, Database::new(world).await);
        let config = [WEBHOOK, Database::FLEET].concat();
        let (mut first, mut expected) = (world.postern(&config).await, Vec::new());
        let mut deliver = async |through: &Postern, name: String| {
            make_pool(through, &name).await;
            receiver.gets(&name).await;
            eventually("the cursor", async || {
                let (saved, lag) =
                    (through.metrics().await, "postern_webhook_lag_seconds{webhook=\"billing\"} 0");
                saved.contains(lag)
            })
            .await;
            expected.push(name);
        };
        deliver(&first, "alone".into()).await;
        let mut second = world.postern(&config).await;
        for n in 0..6 {
            deliver([&first, &second][n % 2], format!("p{n}")).await;
        }
        assert_eq!(receiver.pools().len(), 7);

        // A node that was frozen finds that it has lost the lease, and repeats at most one event.
        first.process().signal(Signal::SIGSTOP);
        deliver(&second, "frozen".into()).await;
        first.process().signal(Signal::SIGCONT);
        deliver(&first, "thawed".into()).await;
        second.kill().await;
        deliver(&first, "killed".into()).await;
        second.start().await;
        assert_eq!(first.stop().await, 0);
        deliver(&second, "stopped".into()).await;

        let (all, mut firsts) = (receiver.pools(), Vec::new());
        for pool in &all {
            firsts.extend((!firsts.contains(pool)).then(|| pool.clone()));
        }
        assert_eq!(firsts, expected);
        assert!(all.len() <= expected.len() + 4, "{all:?}");
    });
}

#[test]
fn a_receiver_that_hangs_holds_up_nothing_else_and_what_it_missed_is_counted() {
    in_world(async |world| {
        let (receiver, _office) = (Receiver::new(world).await, Office::new(world).await);
        let _silent = world.internet.listen((world.addresses(&["silent.test"]).v4, 443));
        let (silent, other) =
            (WEBHOOK.replace("hooks.test", "silent.test"), WEBHOOK.replace("billing", "other"));
        let config = |webhooks: &str| format!("max_events = 100\n{}{webhooks}", Office::CONFIG);
        let mut postern = world.postern(&config(&(silent + &other))).await;
        for n in 1..=120 {
            make_pool(&postern, &format!("p{n}")).await;
            if n % 60 == 0 {
                receiver.gets(&format!("p{n}")).await;
            }
        }
        let session = postern.session(json!({ "profile": "default" })).await;
        postern.ask_model(&session, "test-model").await.expect(200);
        assert_eq!(receiver.pools(), Vec::from_iter((1..=120).map(|n| format!("p{n}"))));

        let oldest = async || postern.read("/v1/events").await["events"][0]["id"] == 22;
        eventually("the trim", oldest).await;
        postern.stop().await;
        postern.write_config(&config(WEBHOOK));
        postern.start().await;
        eventually("the rest", async || receiver.pools().len() >= 120 + 98).await;
        assert!(metric(&postern, "skipped_total").await >= 21.0);
        assert!(postern.log().contains("events were deleted before their turn"));
    });
}

#[test]
fn a_mistake_in_a_webhook_is_named() {
    in_world(async |world| {
        let receiver = Receiver::new(world).await;
        for (from, to, complaint) in [
            ("https:", "http:", "would cross the network in the clear"),
            ("pool.*", "pools.*", "no type of event matches \"pools.*\""),
            ("file:../hook-0.key", "whsec_pasted", "a secret is given as a reference"),
            ("url =", "#", "`webhook` needs `url`"),
            ("[[webhook]]", &format!("{WEBHOOK}[[webhook]]"), "two webhooks are called `billing`"),
        ] {
            world.write("postern.toml", WEBHOOK.replace(from, to));
            let output = world.cli(&["check"]).await;
            assert!(
                output.code != 0 && (output.stdout + &output.stderr).contains(complaint),
                "{complaint}"
            );
        }

        // Nothing is sent with a weak key, and nothing is lost while it is put right.
        world.write("weak.key", "hunter2");
        let config = WEBHOOK.replace("hook-0", "weak").replace("name =", "#");
        let mut postern = world.postern(&config).await;
        postern.process().until_printed("at least 24 bytes in base64").await;
        assert!(
            postern.log().contains("webhook hooks.test-") && !postern.log().contains("hunter2")
        );
        make_pool(&postern, "a").await;
        postern.process().until_printed("is tried again").await;
        assert!(receiver.pools().is_empty());
        world.write("weak.key", BASE64_STANDARD.encode(KEYS[1]));
        receiver.gets("a").await;
    });
}
