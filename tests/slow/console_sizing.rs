//! The figures of docs/console.md. `scripts/bench-console` prints them.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use tokio::process::Command;

use crate::browser::Browser;
use crate::sizing::{median, on_disk};
use crate::support::*;

const SESSIONS: u64 = 100_000;
const ENTRIES: u64 = 10_000_000;
const ACTIVE: u64 = 5_000;
const POOLS: u64 = 200;
const DAY: u64 = 86_400_000;
const TIME_LIMIT: Duration = Duration::from_secs(3600);

const PAGES: &[&str] = &[
    "overview",
    "sessions",
    "sessions?order=share&page=20",
    "sessions?search=JOB-77777",
    "sessions/s99999",
    "requests",
    "approvals",
    "spend",
    "spend?by=pool",
    "spend?by=label&key=tenant",
    "spend?by=label&key=job",
    "spend?by=session",
    "pools",
    "pools/p7",
    "events",
    "events?type=policy.*",
];

/// Copies the session `s-` and its pool `p-`. All entries are of the last 30 days, and a hundred
/// sessions run at a time. Each calls two models, and has a label of its pool's and one of its own.
fn fill(start: u64) -> String {
    let numbers = |count: u64| {
        let series = format!("generate_series(0, {}) AS value", count - 1);
        format!("(SELECT CAST(value AS BIGINT) AS n FROM {series}) AS numbers")
    };
    let (sessions, entries, pools) = (numbers(SESSIONS), numbers(ENTRIES), numbers(POOLS));
    let state = format!("CASE WHEN n < {} THEN 'ended' ELSE 'active' END", SESSIONS - ACTIVE);
    let (session, calls) =
        (format!("(n / {} * 100 + n % 100)", 100 * ENTRIES / SESSIONS), ENTRIES / SESSIONS);
    let (span, pool) = (29 * DAY, format!("(n % {POOLS})"));
    format!(
        r#"
        INSERT INTO pools SELECT 'p' || n, budget, period, n * 1000000000, 0, 0, 0, 0, 0 FROM pools, {pools};
        INSERT INTO sessions SELECT 's' || n, n + 10, {state}, profile, 'p' || {pool},
            replace(replace(replace(replace(replace(record, '"s-"', '"s' || n || '"'),
                '"p-"', '"p' || {pool} || '"'), '"active"', '"' || {state} || '"'),
                'job-', 'job-' || n), 'tenant-', 'tenant-' || {pool}), changed
            FROM sessions, {sessions};
        INSERT INTO usage SELECT 's' || n, {start} + n * {span} / {SESSIONS}, {calls}, n % 7, 0, 0,
            0, 0, 0, 0, n * 7919 % 1000 * 5000000, 0, 0, 5000000000 FROM {sessions};
        INSERT INTO tags SELECT 's' || n, 'label:job', 'job-' || n FROM {sessions};
        INSERT INTO tags SELECT 's' || n, 'label:tenant', 'tenant-' || {pool} FROM {sessions};
        INSERT INTO events SELECT n + 3, time, type, 's' || n, 'p' || {pool},
            replace(replace(body, '"s-"', '"s' || n || '"'), '"id":2,', '"id":' || (n + 3) || ',')
            FROM events, {sessions} WHERE id = 2;
        DROP INDEX ledger_by_time; DROP INDEX ledger_by_session; DROP INDEX ledger_by_pool;
        INSERT INTO ledger SELECT n + 1, {start} + n * {span} / {ENTRIES},
            '0123456789abcdef0123456789abcdef', 's' || {session}, 'default', 'p' || ({session} % {POOLS}),
            'anthropic', 'messages', 'model-' || (n % 3 / 2 + n % 4), 900, 20000, 0, 300,
            n % 50 * 1000000, 0, '[]', NULL FROM {entries};
        CREATE INDEX ledger_by_time ON ledger (time);
        CREATE INDEX ledger_by_session ON ledger (session);
        CREATE INDEX ledger_by_pool ON ledger (pool, seq) WHERE pool IS NOT NULL;
        UPDATE postern SET version = {SESSIONS} + 10, seq = {ENTRIES}, event = {SESSIONS} + 2;
        "#
    )
}

/// `client` gives a command that runs the SQL in its next argument.
async fn measure(world: &World, mut postern: Postern, client: impl Fn() -> Command) {
    world.write("anthropic.key", Office::KEY);
    postern.start().await;
    postern.admin("PUT", "/v1/pools/p-", json!({ "budget_usd": 500 })).await.expect(200);
    let labels = json!({ "job": "job-", "tenant": "tenant-" });
    let first = json!({ "profile": "default", "id": "s-", "pool": "p-", "budget_usd": 5, "labels": labels });
    postern.session(first).await;
    assert_eq!(postern.stop().await, 0);
    let sql = async |sql: &str| {
        let output = client().arg(sql).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let start = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64 - 29 * DAY;
    sql(&fill(start)).await;

    postern.start().await;
    let summing = Instant::now();
    while sql("SELECT seq - summed_seq FROM postern").await.trim().parse::<u64>().unwrap() >= 10_000
    {
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    println!("  the daily sums of {ENTRIES} entries were made in {:.0?}", summing.elapsed());

    let day =
        |millis| humantime::format_rfc3339(UNIX_EPOCH + Duration::from_millis(millis / DAY * DAY));
    let month = format!("/v1/usage/report?since={}&until={}", day(start), day(start + 30 * DAY));
    for by in
        ["day", "model", "pool", "label:tenant", "label:job&top=100", "session&top=100", "session"]
    {
        let path = format!("{month}&by={by}");
        let time =
            median(async || drop(postern.admin("GET", &path, Value::Null).await.expect(200))).await;
        println!("  a month's report by {by}: {} ms", time.as_millis());
    }
    let report = postern.read(&format!("{month}&by=label:tenant")).await;
    let calls = report["rows"].as_array().unwrap().iter().map(|row| row["calls"].as_u64().unwrap());
    assert_eq!(calls.sum::<u64>(), ENTRIES);

    let browser = Browser::start(world, postern.client(Way::Transparent)).await;
    let console = format!("http://{}/", postern.address("admin"));
    browser.open(&format!("{console}#token={}", postern.admin_token())).await;
    browser.until_loaded().await;
    for page in PAGES {
        let mut times = Vec::new();
        for _ in 0..5 {
            browser.open("about:blank").await;
            browser.open(&format!("{console}#/{page}")).await;
            times.push(browser.until_loaded().await);
            assert_eq!(browser.text(".failure, #down").await, "", "{page}");
        }
        times.sort();
        println!("  the page {page}: {} ms", times[2].as_millis());
    }
}

#[test]
fn sqlite() {
    in_world_for(TIME_LIMIT, async |world| {
        println!("SQLite");
        let postern = world.stopped_postern(Office::CONFIG);
        let state = on_disk(postern.dir.join("state"));
        let client = || {
            let mut client = world.command("sqlite3");
            client.args(["-cmd", ".timeout 5000"]).arg(state.path().join("postern.db"));
            client
        };
        measure(world, postern, client).await;
    });
}

#[test]
fn postgres() {
    in_world_for(TIME_LIMIT, async |world| {
        println!("PostgreSQL");
        let _files = on_disk(world.dir.join("pg"));
        let _database = Database::new(world).await;
        let url = std::fs::read_to_string(world.dir.join("database.url")).unwrap();
        let client = || {
            let mut client = world.command("psql");
            client.args([url.trim(), "-Atc"]);
            client
        };
        measure(world, world.stopped_postern(&[Office::CONFIG, Database::FLEET].concat()), client)
            .await;
    });
}
