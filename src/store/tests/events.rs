use futures_util::future::join_all;

use super::*;
use crate::store::sql::{Statement, values};

on_both!(
    a_cursor_sees_each_event_of_several_nodes_once_and_in_order,
    old_and_surplus_events_go_and_a_cursor_behind_them_is_told,
    each_threshold_is_reported_once_and_again_after_a_raise_or_a_new_period,
    a_pool_in_use_is_not_deleted_and_a_deleted_one_does_not_come_back,
    an_entry_keeps_its_labels_when_its_session_is_resumed_with_others,
);

async fn page(store: &Store, start: EventStart, limit: usize) -> Result<EventPage, LostCursor> {
    store.events(start, EventFilter::default(), limit).await.unwrap()
}

async fn execute(store: &Store, sql: &'static str) {
    store.lookups.read(move |it| it.query(Statement::new(sql, values![]))).await.unwrap();
}

async fn a_cursor_sees_each_event_of_several_nodes_once_and_in_order(db: &TestDb) {
    let nodes = [db.node().await, db.node().await, db.node().await];
    let writing = join_all((0..12).map(async |writer| {
        for n in 0..10 {
            create(&nodes[writer % 3], record(&format!("s{writer}-{n}"))).await;
        }
    }));
    let reading = async {
        let mut ids = Vec::new();
        while ids.len() < 120 {
            let cursor = ids.last().copied().unwrap_or(0);
            let read = page(&nodes[0], EventStart::After(cursor), 7).await.unwrap();
            ids.extend(read.events.iter().map(|event| event.id));
            assert_eq!(read.next, ids.last().copied().unwrap_or(0));
        }
        ids
    };
    assert_eq!(tokio::join!(writing, reading).1, Vec::from_iter(1..=120));
    assert_eq!(page(&nodes[1], EventStart::Recent(2), 9).await.unwrap().events[0].id, 119);
    assert_eq!(
        page(&nodes[1], EventStart::After(121), 9).await.unwrap_err(),
        LostCursor::Ahead { last: 120 }
    );
}

async fn old_and_surplus_events_go_and_a_cursor_behind_them_is_told(db: &TestDb) {
    let store = db.node().await;
    join_all((0..10).map(|n| create(&store, record(&format!("s{n}"))))).await;
    let trimmed_to = async |count, deleted| {
        let events = EventRetention { count, ..EventRetention::default() };
        let _sweeper = Store::open(db.backend(), Retention { ledger: None, events }).await.unwrap();
        let lost = async || page(&store, EventStart::After(0), 99).await.err();
        until(async || lost().await == Some(LostCursor::Behind { deleted })).await;
        for start in [EventStart::After(deleted), EventStart::Oldest] {
            let ids = page(&store, start, 99).await.unwrap().events.into_iter().map(|it| it.id);
            assert_eq!(Vec::from_iter(ids), Vec::from_iter(deleted + 1..=10));
        }
    };
    trimmed_to(8, 2).await;
    // An old time among new ones, from a node with a bad clock, leaves no hole.
    execute(&store, "UPDATE events SET time = 1 WHERE id IN (3, 4, 6)").await;
    trimmed_to(8, 4).await;
    execute(&store, "UPDATE events SET time = 1").await;
    trimmed_to(8, 10).await;
}

async fn each_threshold_is_reported_once_and_again_after_a_raise_or_a_new_period(db: &TestDb) {
    let (one, other, mut cursor) = (db.node().await, db.node().await, 0);
    let mut news = async || {
        let read = page(&one, EventStart::After(cursor), 99).await.unwrap();
        cursor = read.next;
        let events =
            read.events.iter().map(|it| serde_json::from_str::<Event>(it.json.get()).unwrap());
        let words = events.filter_map(|event| match event.change {
            Change::BudgetThreshold { scope, percent, .. } => Some(format!("{scope:?} {percent}")),
            _ => None,
        });
        Vec::from_iter(words).join(", ")
    };
    let set_pool = async |budget| {
        one.put_pool(name("p"), usd(budget), Some(Period::Day), ADMIN).await.unwrap()
    };
    set_pool(200).await;
    let session = SessionRecord { budget: Some(usd(100)), pool: Some(name("p")), ..record("a") };
    let stale = create(&one, session).await;
    for (node, cost, expected) in
        [(&one, 49, ""), (&other, 1, "Session 50"), (&one, 1, ""), (&other, 44, "Session 80")]
    {
        spend(node, &stale, charge(cost)).await;
        assert_eq!(news().await, expected);
    }
    for (node, expected) in [(&one, "Session 100"), (&other, "")] {
        node.hold(request(&stale, 10, 10)).await.unwrap_err();
        assert_eq!(news().await, expected);
    }

    let raised = one
        .update_session(&name("a"), ADMIN, |it| it.budget = Some(usd(300)))
        .await
        .unwrap()
        .record;
    // A node that has yet to hear of the raise refuses, but does not report the old budget again.
    other.hold(request(&stale, 10, 10)).await.unwrap_err();
    assert_eq!(news().await, "");
    spend(&one, &raised, charge(55)).await;
    assert_eq!(news().await, "Session 50, Pool 50");
    set_pool(150).await;
    assert_eq!(news().await, "Pool 80, Pool 100");
    other.hold(request(&raised, 10, 10)).await.unwrap_err();
    assert_eq!(news().await, "");

    execute(&one, "UPDATE pools SET spent_as_of = spent_as_of - 86400000").await;
    spend(&other, &raised, charge(75)).await;
    spend(&one, &raised, charge(1)).await;
    assert_eq!(news().await, "Pool 50");
}

async fn a_pool_in_use_is_not_deleted_and_a_deleted_one_does_not_come_back(db: &TestDb) {
    let store = db.node().await;
    let delete = async || store.delete_pool(name("p"), ADMIN).await;
    let pooled = SessionRecord { pool: Some(name("p")), ..record("a") };
    store.put_pool(name("p"), usd(100), None, ADMIN).await.unwrap();
    // These two are likely to share a transaction.
    let (session, refused) = tokio::join!(biased; create(&store, pooled.clone()), delete());
    assert!(matches!(refused, Err(StoreError::Conflict(why)) if why.contains("active")));
    let paid = store.hold(request(&session, 5, 5)).await.unwrap();
    let free = store.hold(request(&session, 0, 0)).await.unwrap();
    store.expire(vec![(name("a"), Time::now())]).await.unwrap();
    assert!(matches!(delete().await, Err(StoreError::Conflict(why)) if why.contains("charged")));
    paid.settle(Some(charge(3))).await;
    assert_eq!(delete().await.unwrap().unwrap().spent, usd(3));
    free.settle(Some(charge(0))).await;
    assert_eq!((store.pools().await, delete().await), (Ok(Vec::new()), Ok(None)));
    assert!(matches!(store.create_session(pooled, ADMIN).await, Err(StoreError::Invalid(_))));
    assert_eq!(entries(&store).await.len(), 2);
}

async fn an_entry_keeps_its_labels_when_its_session_is_resumed_with_others(db: &TestDb) {
    let store = db.node().await;
    let lives: [(&[(&str, &str)], i64); 5] = [
        (&[("team", "red"), ("job", "7")], 1),
        (&[("team", "unused")], 0),
        (&[("team", "blue"), ("job", "7")], 2),
        (&[], 4),
        (&[("team", "red")], 8),
    ];
    let mut expected = Vec::new();
    for (labels, cost) in lives {
        let labels =
            labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let session = create(&store, SessionRecord { labels, ..record("a") }).await;
        if cost > 0 {
            spend(&store, &session, charge(cost)).await;
            expected.push(session.labels);
        }
        store.expire(vec![(name("a"), Time::now())]).await.unwrap();
    }
    let entries = store.with_labels(store.ledger(None, 0, 9).await.unwrap()).await.unwrap();
    assert_eq!(Vec::from_iter(entries.into_iter().map(|it| it.2)), expected);
    let by = vec![GroupBy::Label("team".into())];
    let rows = store.report(ReportQuery { by, ..ReportQuery::default() }).await.unwrap();
    let sums = rows.iter().map(|row| (row.keys[0].as_deref(), row.cost_usd.nanos()));
    assert_eq!(Vec::from_iter(sums), [(None, 4), (Some("blue"), 2), (Some("red"), 9)]);
}
