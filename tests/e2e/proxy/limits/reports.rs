//! A usage report that takes long holds up no other read.

use std::pin::pin;

use super::*;

/// A long ledger, in the SQL of both stores.
const ENTRIES: &str = "
    INSERT INTO ledger (seq, time, request_id, session, profile, service, operation, model,
        input, cache_read, cache_write, output, cost, estimated, lines)
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 200000)
    SELECT n, n, '0123456789abcdef0123456789abcdef', 's' || (n % 100), 'default', 'llm', 'chat', 'm',
        1, 0, 0, 1, 1, 0, '[]' FROM numbers";

/// Behind the report, one round at most could finish before it.
async fn lists_and_the_export_overtake_a_report(postern: &Postern) {
    let groups: String = (1..8).map(|number| format!("&by=label:key{number}")).collect();
    let path = format!("/v1/usage/report?by=session{groups}");
    let mut report = pin!(postern.admin("GET", &path, Value::Null));
    let mut rounds = 0;
    let read_on = async {
        loop {
            for path in ["/v1/sessions", "/v1/usage?after=100000&limit=10"] {
                postern.admin("GET", path, Value::Null).await.expect(200);
            }
            rounds += 1;
        }
    };
    let report = tokio::select! {
        report = &mut report => report.expect(200).json(),
        never = read_on => never,
    };
    assert_eq!(report["rows"][0]["calls"], 2000);
    assert!(rounds >= 5, "{rounds}");
}

#[test]
fn a_long_report_on_sqlite_delays_neither_lists_nor_the_export() {
    in_world(async |world| {
        let postern = world.postern("").await;
        let database = rusqlite::Connection::open(postern.dir.join("state/postern.db")).unwrap();
        database.execute_batch(ENTRIES).unwrap();
        lists_and_the_export_overtake_a_report(&postern).await;
    });
}

#[test]
fn a_long_report_on_postgresql_delays_neither_lists_nor_the_export() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        let postern = world.postern(Database::FLEET).await;
        let url = std::fs::read_to_string(world.dir.join("database.url")).unwrap();
        world.command("psql").args([url.trim(), "--command", ENTRIES]).ok().await;
        lists_and_the_export_overtake_a_report(&postern).await;
    });
}
