//! A picture of every page, on a laptop and a phone, in light and dark. The README has one of them.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use super::*;

const PROFILE: &str = r#"
    [profile.coding]
    allow = ["@pypi", "@npm", "GET docs.rs"]
    deny = ["**.pastebin.com"]
    services = ["anthropic"]
    grantable = { allow = ["stackoverflow.com"] }
    ask = { allow = ["**.acme.example"] }
    ask_timeout = "0s"
"#;
const TASKS: &str =
    "fix-login-race bump-deps write-docs port-tests triage-bugs add-search tune-sql";
const POOLS: [(&str, f64); 5] =
    [("acme", 4.0), ("globex", 0.9), ("initech", 9.0), ("evals", 1.0), ("nightly", 2.0)];
const WANTED: [&str; 4] = [
    "https://pypi.org/simple/requests/",
    "https://registry.npmjs.org/react",
    "https://docs.rs/tokio/latest/tokio/",
    "https://pypi.org/simple/numpy/",
];
const UNWANTED: [&str; 4] = [
    "stackoverflow.com/questions/tagged/rust",
    "deb.debian.org/debian/dists/stable/InRelease",
    "stackoverflow.com/questions/tagged/rust",
    "pastebin.com/api/api_post.php",
];

/// Spreads numbers that are close together.
fn mix(number: usize) -> usize {
    number.wrapping_mul(2_654_435_761) >> 7
}

/// A month of calls, which no test has the time to make.
fn add_history(node: &Node) {
    let mut store = rusqlite::Connection::open(node.dir.join("state/postern.db")).unwrap();
    let (now, writing) =
        (SystemTime::now().duration_since(UNIX_EPOCH).unwrap(), store.transaction().unwrap());
    let (mut seq, today) = (0, now.as_secs() as i64 / 86_400);
    for day in today - 30..today {
        let busy = if (day + 5) % 7 < 2 { 25 } else { 90 + 2 * (day - today + 30) };
        for _ in 0..busy + mix(day as usize) as i64 % 40 {
            seq += 1;
            let (model, cents) = [
                ("claude-sonnet-4-5", 3),
                ("claude-opus-4-5", 5),
                ("claude-sonnet-4-5", 4),
                ("claude-haiku-4-5", 2),
            ][mix(seq) % 4];
            let row = (
                seq as i64,
                day * 86_400_000,
                "0".repeat(32),
                POOLS[mix(seq) / 4 % 3].0,
                model,
                cents * 10_000_000,
            );
            let insert =
                "INSERT INTO ledger VALUES (?1, ?2, ?3, 'earlier', 'coding', ?4, 'anthropic',
                'messages', ?5, 2100, 18000, 0, 900, ?6, 0, '[]', NULL)";
            writing.execute(insert, row).unwrap();
        }
    }
    writing.execute("UPDATE postern SET seq = ?1", [seq as i64]).unwrap();
    writing.commit().unwrap();
}

async fn add_traffic(console: &Console<'_>) {
    for (pool, budget) in POOLS {
        let budget = json!({ "budget_usd": budget, "period": "day" });
        console.node.admin("PUT", &format!("/v1/pools/{pool}"), budget).await.expect(200);
    }
    let mut sessions = Vec::new();
    for (n, id) in TASKS.split(' ').enumerate() {
        let (pool, budget) = (POOLS[n % 5].0, [2.0, 0.6, 5.0, 0.4][n % 4]);
        let labels = json!({ "team": (["platform", "search"][n % 2]) });
        let settings =
            json!({ "profile": "coding", "pool": pool, "budget_usd": budget, "labels": labels });
        sessions.push(console.session(id, settings).await);
    }
    for (n, url) in
        ["wiki.acme.example/runbooks/login", "ci.acme.example/api/jobs", "db.acme.example/dump"]
            .iter()
            .enumerate()
    {
        console.node.fetch(&sessions[n], &format!("https://{url}")).await.expect(403);
    }
    let last = console.node.read("/v1/approvals").await["approvals"][2]["id"].take();
    console.node.cli(&["deny", last.as_str().unwrap()]).await.ok();

    let start = Instant::now();
    for mixed in (0..).map(mix).take_while(|_| start.elapsed().as_secs() < 100) {
        let session = &sessions[(mixed % 7).min(mixed / 8 % 11)];
        if mixed % 7 == 0 {
            console.node.fetch(session, &format!("https://{}", UNWANTED[mixed / 7 % 4])).await;
        }
        console.node.fetch(session, WANTED[mixed % 4]).await.expect(200);
        if mixed % 5 < 2 {
            console.node.ask_model(session, "claude-sonnet-4-5").await;
        }
        let pause = 130.0 + 70.0 * (start.elapsed().as_secs_f64() / 14.0).sin();
        tokio::time::sleep(Duration::from_millis(pause as u64)).await;
    }
}

#[test]
fn every_page_fits_a_laptop_and_a_phone_in_light_and_dark() {
    in_world_for(2 * TIME_LIMIT, async |world| {
        let mut console = Console::start(world, false).await;
        world.origin(&["pypi.org", "registry.npmjs.org", "docs.rs"], ok).await;
        console.open("about:blank").await;
        console.node.stop().await;
        add_history(&console.node);
        console.node.write_config(&(config("") + PROFILE));
        console.node.start().await;
        add_traffic(&console).await;
        console.emulate("light", 1360, 1080).await;
        console.go("overview").await;
        assert!(console.count("#traffic .refused").await > 5);
        assert!(console.text("#refused tbody").await.starts_with("stackoverflow.com"));
        console.screenshot("readme").await;

        let line =
            console.node.audited(json!({ "host": "stackoverflow.com", "kind": "request" })).await;
        let request = format!("requests?request={}", line["request_id"].as_str().unwrap());
        let sections =
            ["overview", "sessions", "requests", "approvals", "spend", "pools", "events"];
        let items =
            [("session", "sessions/fix-login-race"), ("pool", "pools/acme"), ("request", &request)];
        for (name, page) in sections.map(|it| (it, it)).into_iter().chain(items) {
            console.go(page).await;
            let mut backgrounds = Vec::new();
            for (size, width, height) in [("laptop", 1360, 960), ("phone", 390, 844)] {
                for scheme in ["light", "dark"] {
                    console.emulate(scheme, width, height).await;
                    assert_eq!(
                        console.evaluate("document.body.scrollWidth <= innerWidth").await,
                        true,
                        "{name}"
                    );
                    backgrounds.push(
                        console.evaluate("getComputedStyle(document.body).backgroundColor").await,
                    );
                    console.screenshot(&format!("{name}-{size}-{scheme}")).await;
                }
            }
            assert_ne!(backgrounds[0], backgrounds[1]);
        }
        assert_eq!(console.log().await, [] as [Value; 0]);
    });
}
