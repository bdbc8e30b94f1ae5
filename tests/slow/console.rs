//! The console, in a real browser. `scripts/test-console` runs these.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use crate::browser::Browser;
use crate::support::*;

async fn sign_in(world: &World, postern: &Postern, token: &str) -> Browser {
    let browser = Browser::start(world, postern.client(Way::Transparent)).await;
    browser.emulate("light", 1360, 976).await;
    browser.open(&format!("http://{}/", postern.address("admin"))).await;
    browser.type_in("#token", &format!("{token}\n")).await;
    browser
}

#[test]
fn hostile_text_stays_text_and_the_buttons_work() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let mut postern = world.postern(Office::CONFIG).await;
        let hostile = "<img src=x onerror=alert(1)>\"'</td>\u{202e}gnp.exe\u{1b}[2J";
        let labels = json!({ hostile: hostile, "long": "W".repeat(1000) });
        let new =
            json!({ "profile": "default", "id": "evil", "budget_usd": "0.02", "labels": labels });
        let session = postern.session(new).await;
        let other = postern.session(json!({ "profile": "default", "id": "other" })).await;

        let browser = sign_in(world, &postern, "wrong").await;
        browser.until_shown("#sign-in-error", "not this Postern's token").await;
        assert_eq!(browser.text("#console").await, "");
        browser.screenshot("sign-in").await;
        browser.log().await;
        browser.type_in("#token", &format!(" {}\n", postern.admin_token())).await;

        postern.ask_model(&session, "test-model").await.expect(200);
        postern.ask_model(&other, hostile).await.expect(200);
        postern
            .fetch(&session, &format!("http://closed.test/'\"%3Cscript%3E{}", "x".repeat(2000)))
            .await;
        let shown = "<img src=x onerror=alert(1)>\"'</td>\\u{202e}gnp.exe\\u{1b}[2J";
        browser.until_shown("#sessions", shown).await;
        browser.until_shown("#sessions", "$0.01 of $0.02").await;
        browser.until_shown("#decisions", shown).await;
        // A path this long is not kept, so the advice is the refusal's own.
        browser.until_shown("#refused", "add \"GET closed.test/**\" to `allow`").await;
        postern.fetch(&session, "http://closed.test/short").await;
        browser.until_shown("#refused", "allow = [\"GET closed.test/short\"]").await;

        browser.click("[data-id=evil]").await;
        browser.until_shown("#chosen", shown).await;
        browser.until_shown("#decisions", "closed.test/'\"%3Cscript%3E").await;
        assert!(!browser.text("#decisions").await.contains("onerror"), "another session's line");
        assert_eq!(
            browser.evaluate("document.querySelectorAll('main :is(img, script)').length").await,
            0
        );
        assert_eq!(browser.log().await, [] as [Value; 0]);
        for (name, width) in [("narrow", 420), ("hostile", 1360)] {
            browser.emulate("dark", width, 1400).await;
            assert_eq!(browser.evaluate("document.body.scrollWidth <= innerWidth").await, true);
            browser.screenshot(name).await;
        }
        let outside =
            "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(origin))";
        assert_eq!(browser.evaluate(outside).await, json!([]));

        browser.click("#raise").await;
        browser.type_in("#amount", "lots\n").await;
        browser.until_shown("#ask-error", "not an amount of dollars").await;
        browser.screenshot("budget").await;
        browser.type_in("#amount", "$2.50\n").await;
        browser.until_shown("#sessions", "$0.01 of $2.50").await;

        browser.click("#end").await;
        browser.click("#ask-cancel").await;
        postern.fetch(&session, "http://open.test/").await.expect(200);
        browser.click("#end").await;
        browser.click("#ask-confirm").await;
        browser.until_shown("#chosen", "ended").await;
        postern.fetch(&session, "http://open.test/").await.expect_refusal("no_session");

        browser.click("#unchoose").await;
        assert_eq!(postern.stop().await, 0);
        browser.until_shown("#trouble", "out of date").await;
        postern.start().await;
        postern.fetch(&other, "http://open.test/after-the-restart").await;
        browser.until_shown("#decisions", "after-the-restart").await;
    });
}

#[test]
fn a_tenants_token_shows_its_pool_alone_until_it_is_revoked() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let postern = world.postern(Office::CONFIG).await;
        for pool in ["globex", "acme"] {
            let path = format!("/v1/pools/{pool}");
            postern.admin("PUT", &path, json!({ "budget_usd": 5 })).await.expect(200);
            let new = json!({ "profile": "default", "id": format!("{pool}-1"), "pool": pool });
            postern.fetch(&postern.session(new).await, &format!("http://{pool}.test/")).await;
        }
        let create = ["token", "create", "ops", "--role", "orchestrator", "--pool", "acme"];
        let browser = sign_in(world, &postern, postern.cli(&create).await.ok().trim()).await;
        for part in ["#version", "#sessions", "#pools", "#refused", "#decisions"] {
            browser.until_shown(part, "acme").await;
        }
        let page = browser.text("#console").await;
        assert!(!page.contains("globex") && !page.contains("out of date"), "{page}");
        assert_eq!(browser.log().await, [] as [Value; 0]);
        browser.screenshot("tenant").await;

        browser.click("[data-id=acme-1]").await;
        browser.click("#end").await;
        browser.click("#ask-confirm").await;
        browser.until_shown("#chosen", "ended").await;
        postern.cli(&["token", "revoke", "ops"]).await.ok();
        browser.until_shown("#sign-in", "Paste your token").await;
    });
}

#[test]
fn ten_thousand_sessions_make_a_small_page_and_a_reader_cannot_act() {
    in_world(async |world| {
        let postern = world.postern("[profile.default]").await;
        let make = |n| postern.session(json!({ "profile": "default", "id": format!("s{n}") }));
        stream::iter(0..10_000).map(make).buffer_unordered(100).count().await;
        let token = std::fs::read_to_string(postern.dir.join("state/admin-read.token")).unwrap();
        let browser = sign_in(world, &postern, token.trim()).await;

        browser.until_shown("#active", "10,000").await;
        browser.until_shown("#sessions-note", "The first 50").await;
        assert!(
            browser.evaluate("document.querySelectorAll('*').length").await.as_u64() < Some(1500)
        );
        browser.type_in("#search", "9876").await;
        browser.click("[data-id=s9876]").await;
        browser.until_shown("#chosen", "active").await;
        assert_eq!(
            browser.evaluate("document.querySelectorAll('#chosen :disabled').length").await,
            2
        );
    });
}

/// Also takes the picture for the README.
#[test]
fn the_charts_and_lists_follow_traffic() {
    in_world_for(Duration::from_secs(400), async |world| {
        let office = Office::new(world).await;
        world.origin(&["pypi.org", "registry.npmjs.org", "docs.rs"], ok).await;
        let profiles = r#"
            [profile.coding]
            allow = ["@pypi", "@npm", "GET docs.rs"]
            deny = ["**.pastebin.com"]
            services = ["anthropic"]
        "#;
        let postern = world.postern(&[Office::CONFIG, profiles].concat()).await;
        for (pool, budget, period) in
            [("acme", 25, "month"), ("globex", 4, "day"), ("initech", 9, "day")]
        {
            let budget = json!({ "budget_usd": budget, "period": period });
            postern.admin("PUT", &format!("/v1/pools/{pool}"), budget).await.expect(200);
        }
        let tasks =
            "fix-login-race bump-deps write-docs port-tests triage-bugs add-search tune-sql";
        let sessions = join_all(tasks.split(' ').enumerate().map(|(n, id)| {
            let (pool, budget) = (["acme", "globex", "initech"][n % 3], [2.0, 0.8, 5.0, 0.5][n % 4]);
            let labels = json!({ "tenant": pool });
            postern.session(json!({ "profile": "coding", "id": id, "pool": pool, "budget_usd": budget, "labels": labels }))
        }));
        let sessions = sessions.await;
        let browser = sign_in(world, &postern, &postern.admin_token()).await;

        let urls = [
            "https://pypi.org/simple/requests/",
            "https://registry.npmjs.org/react",
            "https://docs.rs/tokio/latest/tokio/",
            "https://pypi.org/simple/numpy/",
            "https://registry.npmjs.org/vite",
        ];
        let unwanted = [
            "stackoverflow.com",
            "telemetry.example.com",
            "stackoverflow.com",
            "pastebin.com",
            "deb.debian.org",
        ];
        let start = Instant::now();
        for step in (0_usize..).take_while(|_| start.elapsed().as_secs() < 150) {
            let mixed = step.wrapping_mul(2_654_435_761) >> 7;
            let session = &sessions[(mixed % 7).min(mixed / 8 % 11)];
            if mixed % 7 == 0 {
                postern.fetch(session, &format!("http://{}/", unwanted[mixed / 7 % 5])).await;
            }
            postern.fetch(session, urls[mixed % 5]).await.expect(200);
            if mixed % 5 < 1 + start.elapsed().as_secs() as usize / 50 {
                postern.ask_model(session, "claude-sonnet-4-5").await;
            }
            let pause = 130.0 + 70.0 * (start.elapsed().as_secs_f64() / 14.0).sin();
            tokio::time::sleep(Duration::from_millis(pause as u64)).await;
        }

        let spent = postern.read("/v1/status").await["totals"]["cost_usd"].take();
        let spent: f64 = spent.as_str().unwrap().parse().unwrap();
        assert!(office.calls().len() > 100);
        browser.until_shown("#spend", &format!("${spent:.2}")).await;
        assert!(
            browser.evaluate("document.querySelector('.refused').getBBox().height").await.as_f64()
                > Some(1.0)
        );
        assert!(browser.text("#refused tr").await.starts_with("stackoverflow.com"));
        let background = "getComputedStyle(document.body).backgroundColor";
        let light = browser.evaluate(background).await;
        browser.screenshot("light").await;
        browser.emulate("dark", 1360, 976).await;
        assert_ne!(browser.evaluate(background).await, light);
        browser.click("#sessions tr").await;
        browser.until_shown("#chosen", "active").await;
        browser.until_shown("#decisions", "allow").await;
        browser.screenshot("dark").await;
    });
}
