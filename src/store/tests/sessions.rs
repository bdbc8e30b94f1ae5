use std::net::IpAddr;

use futures_util::future::join_all;

use super::*;
use crate::store::sql::{Statement, values};

on_both!(
    a_repeated_call_gives_the_same_session_and_a_different_one_conflicts,
    an_expired_id_resumes_with_its_spend_and_an_ended_one_never,
    an_address_has_one_session_in_each_network,
    an_address_whose_session_was_ended_waits_for_the_api,
    a_session_that_another_node_saw_active_does_not_expire,
    filters_select_page_and_end,
    the_feed_brings_each_change_to_other_nodes,
    nodes_start_together_and_only_one_gets_an_address,
    of_a_session_that_ended_long_ago_only_the_id_is_kept,
    a_store_in_a_newer_or_an_unreleased_format_is_left_alone,
    a_migration_that_only_adds_leaves_the_store_usable,
);

fn at(id: &str, last: u8) -> SessionRecord {
    SessionRecord { sources: vec![IpAddr::from([10, 0, 0, last])], ..record(id) }
}

fn ids(sessions: &[Stored]) -> Vec<&str> {
    sessions.iter().map(|stored| stored.record.id.as_str()).collect()
}

async fn conflicts(store: &Store, record: SessionRecord) -> bool {
    matches!(store.create_session(record, ADMIN).await, Err(StoreError::Conflict(_)))
}

async fn a_repeated_call_gives_the_same_session_and_a_different_one_conflicts(db: &TestDb) {
    let store = db.node().await;
    let Ok(Created::New(first)) = store.create_session(record("a"), ADMIN).await else { panic!() };
    assert_eq!(store.create_session(record("a"), ADMIN).await, Ok(Created::Same(first)));
    assert!(
        conflicts(&store, SessionRecord { request_digest: "other".into(), ..record("a") }).await
    );

    let unknown_pool = SessionRecord { pool: Some(name("none")), ..record("b") };
    let nul = SessionRecord { labels: [("k".into(), "\0".into())].into(), ..record("b") };
    for bad in [unknown_pool, nul] {
        assert!(matches!(store.create_session(bad, ADMIN).await, Err(StoreError::Invalid(_))));
    }
    assert_eq!(store.session(&name("b")).await, Ok(None));
}

async fn an_expired_id_resumes_with_its_spend_and_an_ended_one_never(db: &TestDb) {
    let store = db.node().await;
    let first = create(&store, record("a")).await;
    spend(&store, &first, charge(7)).await;
    store.expire(vec![(name("a"), Time::now())]).await.unwrap();
    assert_eq!(store.hold(request(&first, 1, 1)).await.unwrap_err().code, Code::NoSession);

    let Ok(Created::Resumed(again)) = store.create_session(record("a"), ADMIN).await else {
        panic!()
    };
    assert_eq!(again.usage.cost_usd, usd(7));
    assert_ne!(again.record.seed, first.seed);

    store.end_session(&name("a"), ADMIN).await.unwrap();
    store.expire(vec![(name("a"), Time::now())]).await.unwrap();
    assert!(conflicts(&store, record("a")).await);
    let revive = |record: &mut SessionRecord| record.state = SessionState::Active;
    assert!(store.update_session(&name("a"), ADMIN, revive).await.is_err());
    assert_eq!(store.end_session(&name("b"), ADMIN).await, Err(StoreError::NotFound));
}

async fn an_address_has_one_session_in_each_network(db: &TestDb) {
    let store = db.node().await;
    create(&store, at("a", 1)).await;
    assert!(conflicts(&store, at("b", 1)).await);
    create(&store, SessionRecord { network: "other".into(), ..at("b", 1) }).await;
    store.end_session(&name("a"), ADMIN).await.unwrap();
    create(&store, at("c", 1)).await;
}

async fn an_address_whose_session_was_ended_waits_for_the_api(db: &TestDb) {
    let store = db.node().await;
    let implicit = |id| SessionRecord { implicit: true, ..at(id, 1) };
    create(&store, implicit("seen")).await;
    create(&store, at("made", 1)).await;
    assert_eq!(stored(&store, "seen").await.record.state, SessionState::Expired);

    store.end_session(&name("made"), ADMIN).await.unwrap();
    assert!(conflicts(&store, implicit("seen")).await);
    assert_eq!(ids(&store.changes(None).await.unwrap().1), ["made"]);
    create(&store, at("next", 1)).await;
    assert_eq!(ids(&store.changes(None).await.unwrap().1), ["next"]);
}

async fn a_session_that_another_node_saw_active_does_not_expire(db: &TestDb) {
    let (one, two) = (db.node().await, db.node().await);
    let made = create(&one, record("a")).await.created_at;
    let used = Traffic { requests: 2, refused: 1, bytes_sent: 10, bytes_received: 20 };
    two.add_traffic(vec![(name("a"), used, made + Duration::from_secs(1))]).await.unwrap();
    one.add_traffic(vec![(name("a"), used, made), (name("gone"), used, made)]).await.unwrap();
    one.expire(vec![(name("a"), made)]).await.unwrap();

    let Stored { record, usage, .. } = stored(&one, "a").await;
    assert_eq!(record.state, SessionState::Active);
    assert_eq!((usage.traffic.requests, usage.traffic.bytes_received), (4, 40));
}

async fn filters_select_page_and_end(db: &TestDb) {
    let store = db.node().await;
    store.put_pool(name("p"), usd(1), None, ADMIN).await.unwrap();
    let labels = || [("it's".to_owned(), "$1 '; --%".to_owned())].into();
    create(&store, SessionRecord { labels: labels(), pool: Some(name("p")), ..at("a", 1) }).await;
    create(&store, SessionRecord { labels: labels(), profile: "x".into(), ..at("b", 2) }).await;
    create(&store, SessionRecord { pool: Some(name("p")), ..record("c") }).await;

    let (all, nine) = (SessionFilter::default, || Page { limit: 9, ..Page::default() });
    let pooled = SessionFilter { pool: Some(name("p")), ..all() };
    assert_eq!(store.end_sessions(pooled.clone(), ADMIN).await, Ok(2));
    assert_eq!(store.end_sessions(pooled.clone(), ADMIN).await, Ok(0));
    for (filter, expected) in [
        (pooled, &["a", "c"][..]),
        (SessionFilter { labels: labels(), ..all() }, &["a", "b"]),
        (SessionFilter { labels: labels(), profile: Some("x".into()), ..all() }, &["b"]),
        (SessionFilter { source: "::ffff:10.0.0.1".parse().ok(), ..all() }, &["a"]),
        (SessionFilter { state: Some(SessionState::Active), ..all() }, &["b"]),
    ] {
        assert_eq!(ids(&store.sessions(filter, nine()).await.unwrap()), expected);
    }
    let used = Traffic { refused: 1, ..Traffic::default() };
    store.add_traffic(vec![(name("c"), used, Time::now())]).await.unwrap();
    for (page, expected) in [
        (Page { after: Some(name("a")), limit: 1, ..nine() }, &["b"][..]),
        (Page { order: Order::Refused, ..nine() }, &["c", "a", "b"]),
        (Page { search: Some("b".into()), ..nine() }, &["b"]),
        (Page { search: Some("_".into()), ..nine() }, &[]),
        (Page { order: Order::Refused, offset: 1, ..nine() }, &["a", "b"]),
    ] {
        assert_eq!(ids(&store.sessions(all(), page).await.unwrap()), expected);
    }
}

async fn the_feed_brings_each_change_to_other_nodes(db: &TestDb) {
    let (one, two) = (db.node().await, db.node().await);
    create(&one, record("a")).await;
    let (cursor, _) = two.changes(None).await.unwrap();
    create(&one, record("b")).await;
    one.end_session(&name("a"), ADMIN).await.unwrap();

    let (cursor, changed) = two.changes(Some(cursor)).await.unwrap();
    assert_eq!(ids(&changed), ["b", "a"]);
    assert_eq!(changed[1].record.state, SessionState::Ended);
    assert_eq!(two.changes(Some(cursor)).await, Ok((cursor, Vec::new())));
}

async fn nodes_start_together_and_only_one_gets_an_address(db: &TestDb) {
    let nodes = join_all((0..4).map(|_| db.node())).await;
    let claims =
        nodes.iter().enumerate().map(|(n, it)| it.create_session(at(&format!("s{n}"), 1), ADMIN));
    assert_eq!(join_all(claims).await.iter().flatten().count(), 1);
}

/// How many rows the statement gives.
async fn run(store: &Store, sql: &'static str) -> usize {
    let statement = Statement::new(sql, values![]);
    store.lookups.read(|database| database.query(statement)).await.unwrap().len()
}

async fn of_a_session_that_ended_long_ago_only_the_id_is_kept(db: &TestDb) {
    let store = db.node().await;
    for record in [at("old", 1), at("barring", 2), record("active"), record("expired")] {
        create(&store, record).await;
    }
    store.end_session(&name("old"), ADMIN).await.unwrap();
    store.end_session(&name("barring"), ADMIN).await.unwrap();
    store.expire(vec![(name("expired"), Time::now())]).await.unwrap();
    create(&store, at("recent", 1)).await;
    run(&store, "UPDATE sessions SET changed = 0").await;
    store.end_session(&name("recent"), ADMIN).await.unwrap();
    create(&store, at("next", 1)).await;

    let _sweeper = Store::open(
        db.backend(),
        Retention { ledger: Some(Duration::ZERO), ..Retention::default() },
    )
    .await
    .unwrap();
    until(async || store.session(&name("old")).await == Ok(None)).await;
    let kept = store.sessions(Default::default(), Page { limit: 9, ..Page::default() }).await;
    assert_eq!(ids(&kept.unwrap()), ["active", "barring", "expired", "next", "recent"]);
    let leftovers = "SELECT session FROM tags WHERE session = 'old'
        UNION SELECT session FROM usage WHERE session = 'old'";
    assert_eq!(run(&store, leftovers).await, 0);
    assert!(conflicts(&store, record("old")).await);
}

async fn a_store_in_a_newer_or_an_unreleased_format_is_left_alone(db: &TestDb) {
    let store = db.node().await;
    for (change, advice) in [
        ("UPDATE postern SET format = 99, oldest_writer = 99", "upgrade Postern"),
        ("UPDATE postern SET format = 1 WHERE format = 99", "start with an empty store"),
    ] {
        run(&store, change).await;
        let refused = Store::open(db.backend(), Retention::default()).await.err().unwrap();
        assert!(format!("{refused:#}").contains(advice), "{refused:#}");
        assert!(store.changes(None).await.is_err());
    }
}

async fn a_migration_that_only_adds_leaves_the_store_usable(db: &TestDb) {
    let running = db.node().await;
    create(&running, record("before")).await;
    run(&running, "ALTER TABLE usage ADD COLUMN later BIGINT NOT NULL DEFAULT 0").await;
    run(&running, "UPDATE postern SET format = format + 1").await;
    create(&running, record("during")).await;
    let restarted = db.node().await;
    assert_eq!(restarted.changes(None).await.unwrap().1.len(), 2);
    assert_eq!(run(&restarted, "SELECT format FROM postern WHERE format > oldest_writer").await, 1);
}
