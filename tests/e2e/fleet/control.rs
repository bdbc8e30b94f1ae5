//! Grants, decisions and their events, when Postern is killed at any point of making and using them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::crash_rounds;
use crate::support::*;

const CONFIG: &str = r#"
    [profile.default]
    grantable = { allow = ["kept.test", "revoked.test", "counted.test"] }
    ask = { allow = ["once.test", "denied.test"] }
    ask_timeout = "0s"

    [[webhook]]
    url = "http://hooks.test/"
    in_clear = true
    secret = "file:../hook.key"
    events = ["approval.decided"]
"#;
const HOSTS: [&str; 5] = ["kept.test", "revoked.test", "counted.test", "once.test", "denied.test"];

/// What Postern has acknowledged of one session. Grants are named after their host.
struct Acknowledged {
    session: Session,
    granted: Vec<&'static str>,
    is_revoked: bool,
    approved: Option<String>,
    denied: Option<String>,
}

/// Each session has its own path, so that the origin can count its requests.
fn post(host: &str, session: &Session) -> http::Request<Body> {
    request(&format!("POST http://{host}/{}", session.id), &[], "{}")
}

/// Grants, revokes, decides and uses until Postern is gone.
async fn churn(
    node: &Node,
    [client, proxy]: &[Client; 2],
    all: &Mutex<Vec<Acknowledged>>,
) -> anyhow::Result<()> {
    let bearer = format!("Bearer {}", node.admin_token());
    let admin = async |method: &str, path: &str, body: Value| {
        let line = format!("{method} http://{}/v1/{path}", node.address("admin"));
        client.try_send(request(&line, &[("authorization", &bearer)], body.to_string())).await
    };
    loop {
        let json =
            admin("POST", "sessions", json!({ "profile": "default" })).await?.expect(201).json();
        let text = |key: &str| json[key].as_str().unwrap().to_owned();
        let session = Session { id: text("id"), token: text("token"), json: json.clone() };
        let index = {
            let mut all = all.lock();
            all.push(Acknowledged {
                session: session.clone(),
                granted: Vec::new(),
                is_revoked: false,
                approved: None,
                denied: None,
            });
            all.len() - 1
        };
        let (sandbox, grants) =
            (proxy.clone().session(&session), format!("sessions/{}/grants", session.id));
        let passes = async |host| {
            let replies = join_all((0..3).map(|_| sandbox.try_send(post(host, &session)))).await;
            let replies = replies.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
            anyhow::Ok(replies.iter().filter(|reply| reply.status == 200).count())
        };
        let decide = async |host, decision: &str| {
            let asked =
                sandbox.try_send(post(host, &session)).await?.expect_refusal("approval_pending");
            let id = asked.header("x-postern-approval").unwrap().to_owned();
            admin("POST", &format!("approvals/{id}"), json!({ "decision": decision }))
                .await?
                .expect(200);
            anyhow::Ok(Some(id))
        };

        for (host, uses) in [("kept.test", None), ("revoked.test", None), ("counted.test", Some(2))]
        {
            admin("POST", &grants, json!({ "id": host, "allow": host, "uses": uses }))
                .await?
                .expect(201);
            all.lock()[index].granted.push(host);
        }
        assert_eq!(passes("counted.test").await?, 2);
        admin("DELETE", &format!("{grants}/revoked.test"), json!({})).await?.expect(200);
        all.lock()[index].is_revoked = true;
        let approved = decide("once.test", "once").await?;
        all.lock()[index].approved = approved;
        assert_eq!(passes("once.test").await?, 1);
        let denied = decide("denied.test", "deny").await?;
        all.lock()[index].denied = denied;
    }
}

async fn check(postern: &Postern, origin: &Origin, acknowledged: &Acknowledged) {
    let Acknowledged { session, granted, is_revoked, approved, denied } = acknowledged;
    let events = postern.events(&format!("session={}", session.id)).await;
    let count = |kind: &str, id: &str| {
        events.iter().filter(|it| it["type"] == kind && it["data"]["id"] == id).count()
    };
    let sandbox = postern.client(Way::Connect).session(session);
    let passes = async |host| sandbox.send(post(host, session)).await.status == 200;
    let arrivals = |host: &str| {
        let is_own = |seen: &&Seen| seen.host() == host && seen.target().ends_with(&session.id);
        origin.seen().iter().filter(is_own).count()
    };

    // An act that was not acknowledged may have happened, but then with its event.
    assert!(granted.iter().all(|host| count("grant.added", host) == 1), "{events:?}");
    assert!(!is_revoked || count("grant.revoked", "revoked.test") == 1, "{events:?}");
    for host in ["kept.test", "revoked.test"] {
        assert_eq!(passes(host).await, count("grant.added", host) > count("grant.revoked", host));
    }
    if let Some(id) = approved {
        let state = postern.read(&format!("/v1/approvals/{id}")).await["state"].take();
        assert!(state == "approved" || state == "used", "{state}");
        assert_eq!(count("approval.decided", id), 1);
        assert_eq!(count("approval.used", id), usize::from(state == "used"));
        assert_eq!(passes("once.test").await, state == "approved");
    }
    if let Some(id) = denied {
        assert_eq!(count("approval.decided", id), 1);
        sandbox.send(post("denied.test", session)).await.expect_refusal("not_allowed");
    }
    for (host, most) in [("once.test", 1), ("counted.test", 2), ("denied.test", 0)] {
        join_all((0..=most).map(|_| passes(host))).await;
        assert!(arrivals(host) <= most, "{host} of {}", session.id);
    }
}

async fn killed_again_and_again(world: &World, more: &str) {
    let (origin, receiver) =
        (world.origin(&HOSTS, ok).await, world.origin(&["hooks.test"], ok).await);
    world.write("hook.key", "0123456789abcdef".repeat(2));
    let mut postern = world.postern(&[CONFIG, more].concat()).await;
    let (node, clients) =
        (postern.clone(), [Way::Transparent, Way::Connect].map(|it| postern.client(it)));
    let (mut sessions, mut approvals) = (0, 0);
    for round in 0..crash_rounds() {
        let all = Mutex::<Vec<Acknowledged>>::default();
        tokio::join!(join_all((0..6).map(|_| churn(&node, &clients, &all))), async {
            eventually("decisions", async || all.lock().iter().any(|it| it.approved.is_some()))
                .await;
            tokio::time::sleep(Duration::from_millis(u64::from(round) * 37 % 200)).await;
            postern.kill().await;
        });
        postern.start().await;
        for acknowledged in all.into_inner() {
            check(&postern, &origin, &acknowledged).await;
            sessions += 1;
            approvals += usize::from(acknowledged.approved.is_some());
        }
    }

    let events = postern.events("limit=1000").await;
    assert!(events.iter().zip(1..).all(|(event, id)| event["id"] == id));
    let decided = events.iter().filter(|event| event["type"] == "approval.decided");
    let decided = BTreeSet::from_iter(decided.map(|event| event["id"].as_u64()));
    let delivered =
        || BTreeSet::from_iter(receiver.seen().iter().map(|it| it.json()["id"].as_u64()));
    while delivered() != decided {
        let so_far = delivered().len();
        eventually("a delivery", async || delivered().len() > so_far || delivered() == decided)
            .await;
    }
    println!(
        "{} kills, {sessions} sessions, {approvals} one-time approvals, {} events",
        crash_rounds(),
        events.len()
    );
}

#[test]
fn kill_9_loses_no_grant_decision_or_event_and_uses_no_approval_twice() {
    in_world_for(Duration::from_secs(60) * crash_rounds(), async |world| {
        killed_again_and_again(world, "").await
    });
}

#[test]
fn kill_9_loses_none_of_those_on_postgresql() {
    in_world_for(Duration::from_secs(60) * crash_rounds(), async |world| {
        let _database = Database::new(world).await;
        killed_again_and_again(world, Database::FLEET).await;
    });
}
