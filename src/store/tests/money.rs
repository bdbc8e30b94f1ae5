use futures_util::future::join_all;

use super::*;

on_both!(
    a_cap_holds_for_calls_at_once_on_three_nodes,
    a_call_waits_for_holds_and_is_told_why_it_cannot_go,
    a_hold_that_nobody_wants_is_released,
    a_lowered_budget_binds_at_once,
    a_stored_response_is_charged_once,
    a_reader_of_the_ledger_misses_nothing_while_nodes_write,
    reports_group_and_add_up,
    daily_sums_give_the_same_reports_as_the_entries,
    old_entries_go_and_the_spend_stays,
);

async fn capped(store: &Store, budget: i64) -> SessionRecord {
    create(store, SessionRecord { budget: Some(usd(budget)), ..record("a") }).await
}

async fn a_cap_holds_for_calls_at_once_on_three_nodes(db: &TestDb) {
    let nodes = [db.node().await, db.node().await, db.node().await];
    nodes[0].put_pool(name("p"), usd(1000), Some(Period::Month), ADMIN).await.unwrap();
    let mut sessions = Vec::new();
    for n in 0..20 {
        let member = SessionRecord { pool: Some(name("p")), ..record(&format!("s{n}")) };
        sessions.push(create(&nodes[0], SessionRecord { budget: Some(usd(90)), ..member }).await);
    }
    let call = async |n: usize| match nodes[n % 3].hold(request(&sessions[n % 20], 35, 5)).await {
        Ok(hold) => {
            let whole = charge(hold.amount().nanos());
            hold.settle(Some(whole)).await.unwrap().cost_usd
        }
        Err(refusal) => {
            assert!(matches!(refusal.code, Code::PoolExhausted | Code::BudgetExhausted));
            Usd::ZERO
        }
    };
    let spent: Usd = join_all((0..200).map(call)).await.into_iter().sum();

    assert!((usd(996)..=usd(1000)).contains(&spent), "{spent}");
    let pool = nodes[1].pool(&name("p")).await.unwrap().unwrap();
    assert_eq!((pool.spent, pool.held), (spent, Usd::ZERO));
    assert_eq!(entries(&nodes[2]).await.iter().map(|it| it.charge.cost_usd).sum::<Usd>(), spent);
    let sessions =
        nodes[0].sessions(Default::default(), Page { limit: 99, ..Page::default() }).await.unwrap();
    assert!(sessions.iter().all(|it| it.usage.cost_usd <= usd(90) && it.held == Usd::ZERO));
}

async fn a_call_waits_for_holds_and_is_told_why_it_cannot_go(db: &TestDb) {
    let store = db.node().await;
    let (no_wait, _) = db.node_with(Intervals { hold_wait: Duration::ZERO, ..TOLERANT }).await;
    let session = capped(&store, 100).await;
    let first = store.hold(request(&session, 80, 10)).await.unwrap();
    assert_eq!(no_wait.hold(request(&session, 80, 10)).await.unwrap_err().code, Code::BudgetBusy);

    let (second, _) = tokio::join!(biased; store.hold(request(&session, 80, 10)), async {
        first.settle(Some(charge(30))).await
    });
    let second = second.unwrap();
    assert_eq!(second.amount(), usd(70));
    second.settle(Some(charge(65))).await;
    assert_eq!(
        store.hold(request(&session, 80, 10)).await.unwrap_err().code,
        Code::BudgetExhausted
    );
}

async fn a_hold_that_nobody_wants_is_released(db: &TestDb) {
    let store = db.node().await;
    let session = capped(&store, 100).await;
    drop(store.hold(request(&session, 100, 100)).await.unwrap());
    // Polled once, so that the store gets the request and nobody receives the hold.
    futures_util::FutureExt::now_or_never(store.hold(request(&session, 100, 100)));
    assert_eq!(store.hold(request(&session, 100, 100)).await.unwrap().settle(None).await, None);
    assert_eq!((stored(&store, "a").await.held, entries(&store).await), (Usd::ZERO, vec![]));
}

async fn a_lowered_budget_binds_at_once(db: &TestDb) {
    let (one, two) = (db.node().await, db.node().await);
    let as_two_knows_it = capped(&one, 100).await;
    one.update_session(&name("a"), ADMIN, |record| record.budget = Some(usd(10))).await.unwrap();
    assert_eq!(two.hold(request(&as_two_knows_it, 50, 1)).await.unwrap().amount(), usd(10));
}

async fn a_stored_response_is_charged_once(db: &TestDb) {
    let store = db.node().await;
    let session = capped(&store, 100).await;
    let response = || Charge { response_id: Some("resp_1".into()), ..charge(7) };
    assert_eq!(spend(&store, &session, response()).await, Some(response()));
    assert_eq!(spend(&store, &session, response()).await, None);
    assert_eq!(stored(&store, "a").await.usage.cost_usd, usd(7));
}

async fn a_reader_of_the_ledger_misses_nothing_while_nodes_write(db: &TestDb) {
    let nodes = [db.node().await, db.node().await];
    let session = create(&nodes[0], record("a")).await;
    let write = async |writer: i64| {
        for n in 0..10 {
            spend(&nodes[writer as usize % 2], &session, charge(writer * 10 + n)).await;
        }
    };
    let read = async {
        let (mut cursor, mut costs) = (0, Vec::new());
        while costs.len() < 60 {
            for (next, entry) in nodes[0].ledger(None, cursor, 7).await.unwrap() {
                assert_eq!(next, cursor + 1);
                cursor = next;
                costs.push(entry.charge.cost_usd.nanos());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        costs.sort_unstable();
        costs
    };
    assert_eq!(tokio::join!(read, join_all((0..6).map(write))).0, Vec::from_iter(0..60));
}

async fn reports_group_and_add_up(db: &TestDb) {
    let store = db.node().await;
    let labels = [("team".into(), "red".into())].into();
    let red = create(&store, SessionRecord { labels, ..record("a") }).await;
    let plain = create(&store, record("b")).await;
    spend(&store, &red, charge(5_000_000_001)).await;
    spend(&store, &red, Charge { estimated: true, ..charge(2) }).await;
    let mut old = request(&plain, 1, 1);
    old.entry.time = "2020-02-29T23:59:59Z".parse().unwrap();
    store.hold(old).await.unwrap().settle(Some(Charge { model: "\0".into(), ..charge(4) })).await;

    let report = async |by: &[&str], until| {
        let by = by.iter().map(|text| text.parse().unwrap()).collect();
        store.report(ReportQuery { by, until, ..Default::default() }).await.unwrap()
    };
    let [none, red] = &report(&["label:team", "pool"], None).await[..] else { panic!() };
    assert_eq!((&none.keys[..], none.cost_usd), (&[None, None][..], usd(4)));
    assert_eq!((red.keys[0].as_deref(), red.cost_usd), (Some("red"), usd(5_000_000_003)));
    assert_eq!((red.calls, red.estimated, red.tokens.output), (2, 1, 8));
    let past = report(&["day", "model"], "2020-03-01T00:00:00Z".parse().ok()).await;
    assert_eq!(past[0].keys, [Some("2020-02-29".into()), Some("\u{fffd}".into())]);
    assert_eq!(report(&[], Some(Time::default())).await, [ReportRow::default()]);

    spend(&store, &plain, charge(i64::MAX)).await;
    assert_eq!(report(&[], None).await[0].cost_usd, Usd::MAX);
}

async fn old_entries_go_and_the_spend_stays(db: &TestDb) {
    let store = Store::open(
        db.backend(),
        Retention { ledger: Some(Duration::from_secs(3600)), ..Retention::default() },
    )
    .await
    .unwrap();
    let session = capped(&store, 100).await;
    let mut old = request(&session, 1, 1);
    old.entry.time = Time::default();
    store.hold(old).await.unwrap().settle(Some(charge(1))).await;
    spend(&store, &session, charge(2)).await;

    until(async || entries(&store).await.len() == 1).await;
    assert_eq!(store.ledger(None, 0, 9).await.unwrap()[0].0, 2);
    assert_eq!(stored(&store, "a").await.usage.cost_usd, usd(3));
}

async fn daily_sums_give_the_same_reports_as_the_entries(db: &TestDb) {
    let (store, other) = (db.node().await, db.node().await);
    store.put_pool(name("p"), Usd::MAX, None, ADMIN).await.unwrap();
    let start: Time = "2020-02-27T00:00:00Z".parse().unwrap();
    let at = |hours: u64| start + Duration::from_secs(hours * 3600);
    for (round, team) in (0..).zip([Some("red"), None, Some("blue")]) {
        let labels = team.map(|it| ("team".to_owned(), it.to_owned())).into_iter().collect();
        let resumed = create(&store, SessionRecord { labels, ..record("a") }).await;
        // With so many labels, ten entries take more than one transaction.
        let labels = (0..600).map(|n| (format!("label{n}"), String::new())).collect();
        let pooled =
            SessionRecord { pool: Some(name("p")), labels, ..record(&format!("b{round}")) };
        let sessions = [resumed, create(&store, pooled).await];
        for call in 0..14 {
            let mut request = request(&sessions[call as usize % 2], 1, 1);
            request.entry.time = at(call * 7 + round);
            let mut charge = Charge { model: format!("m{}", call % 3), ..charge(call as i64) };
            charge.estimated = call % 5 == 0;
            store.hold(request).await.unwrap().settle(Some(charge)).await;
        }
        store.expire(vec![(name("a"), Time::now())]).await.unwrap();
    }
    let reports = async || {
        let mut reports = Vec::new();
        for by in
            ["", "day", "label:team", "day label:team model", "session", "pool profile service"]
        {
            for (since, until) in [(None, None), (Some(24), Some(72)), (Some(5), Some(80))] {
                for pool in [None, Some(name("p"))] {
                    let by = by.split_whitespace().map(|it| it.parse().unwrap()).collect();
                    let (since, until) = (since.map(at), until.map(at));
                    let query = ReportQuery { by, since, until, pool, ..Default::default() };
                    for top in [None, Some(1), Some(3)] {
                        let query = ReportQuery { top, ..query.clone() };
                        reports.push(store.report(query).await.unwrap());
                    }
                }
            }
        }
        reports
    };
    let expected = reports().await;
    assert_eq!(expected[0][0].calls, 42);
    let mut rounds = 0;
    while let (Ok(true), Ok(_)) = tokio::join!(store.sum_entries(10), other.sum_entries(10)) {
        assert_eq!(reports().await, expected);
        rounds += 1;
    }
    assert!(rounds >= 2);

    // What retention has deleted is left out, though its day's sums still have it.
    let change = async |sql: String| {
        let statement = sql::Statement::new(sql, Vec::new());
        store.reports.read(move |database| database.query(statement).map(drop)).await.unwrap();
    };
    change(format!("DELETE FROM ledger WHERE time < {}", at(30).millis())).await;
    let with_sums = reports().await;
    change("UPDATE postern SET summed_seq = 0".into()).await;
    assert_eq!(with_sums, reports().await);
    assert_eq!(with_sums[0][0].calls, 28);
}
