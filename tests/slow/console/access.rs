//! Signing in, roles, hostile text and the keyboard.

use super::*;

#[test]
fn hostile_text_stays_text_on_every_page() {
    in_world_for(TIME_LIMIT, async |world| {
        let console = Console::start(world, false).await;
        let hostile = "<img src=x onerror=alert(1)>\"'</td>\u{202e}gnp.exe\u{1b}[2J";
        let shown = "<img src=x onerror=alert(1)>\"'</td>\\u{202e}gnp.exe\\u{1b}[2J";
        let labels = json!({ hostile: hostile, "long": "W".repeat(1000) });
        let session = console.session("evil", json!({ "labels": labels })).await;
        console.node.ask_model(&session, hostile).await.expect(200);
        let path = format!("'\"%3Cscript%3E{}", "x".repeat(2000));
        for host in ["closed.test", "a.ask.test"] {
            console.node.fetch(&session, &format!("http://{host}/{path}")).await.expect(403);
        }
        let line = console.node.audited(json!({ "host": "closed.test" })).await;
        let request = format!("requests?request={}", line["request_id"].as_str().unwrap());

        console.emulate("dark", 390, 800).await;
        for (page, text) in [
            ("overview", shown),
            ("sessions", shown),
            ("sessions/evil", shown),
            ("requests", shown),
            (&request, "'\"%3Cscript%3E"),
            ("approvals", shown),
            ("spend", shown),
            ("spend?by=label&key=long", "WWWW"),
            ("events", "%3Cscript%3E"),
        ] {
            console.go(page).await;
            console.until_shown("main", text).await;
            assert_eq!(console.count("main :is(img, script)").await, 0);
            let fits = "[document.body, ...document.querySelectorAll('.card, dialog')]
                .every(it => it.scrollWidth <= it.clientWidth)";
            assert_eq!(console.evaluate(fits).await, true, "{page}");
            let outside = "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(origin))";
            assert_eq!(console.evaluate(outside).await, json!([]));
        }
        assert_eq!(console.log().await, [] as [Value; 0]);
    });
}

#[test]
fn a_token_shows_and_allows_only_what_its_role_and_pool_do() {
    in_world_for(TIME_LIMIT, async |world| {
        let console = Console::start(world, false).await;
        for pool in ["globex", "acme"] {
            console.pool(pool, 5.0).await;
            let session = console.session(&format!("{pool}-1"), json!({ "pool": pool })).await;
            console.node.fetch(&session, &format!("http://{pool}.test/")).await;
            console.node.ask_model(&session, "test-model").await.expect(200);
        }
        console.sign_in("wrong").await;
        console.until_shown("#sign-in-error", "not this Postern's token").await;
        console.screenshot("sign-in").await;
        console.log().await;
        let create = ["token", "create", "ops", "--role", "viewer", "--pool", "acme"];
        console.type_in("#token", &format!(" {}", console.node.cli(&create).await.ok())).await;
        console.until_shown("#identity", "viewer · pool acme").await;

        for page in [
            "overview",
            "sessions",
            "requests",
            "spend?by=pool",
            "pools",
            "pools/acme",
            "events",
            "sessions/acme-1",
        ] {
            console.go(page).await;
            let text = console.text("#page").await;
            assert!(text.contains("acme") && !text.contains("globex"), "{text}");
        }
        assert_eq!(console.count(":is(#end, #raise, #add-grant):disabled").await, 3);
        assert!(!console.text(".tabs").await.contains("Conversation"));
        assert_eq!(console.log().await, [] as [Value; 0]);
        console.go("sessions/globex-1").await;
        assert!(!console.text(".failure").await.is_empty());
        console.node.cli(&["token", "revoke", "ops"]).await.ok();
        console.until_shown("#sign-in", "Paste your token").await;
    });
}

#[test]
fn a_budget_is_raised_by_keyboard_alone() {
    in_world_for(TIME_LIMIT, async |world| {
        let console = Console::start(world, false).await;
        for id in ["wanted", "other"] {
            console.session(id, json!({ "budget_usd": 1 })).await;
        }
        let tab_to = async |text: &str| {
            for _ in 0..20 {
                console.press(TAB).await;
                if console.text(":focus-visible").await == text {
                    return console.press(ENTER).await;
                }
            }
            panic!("the tab key does not reach {text}");
        };
        tab_to("Sessions").await;
        console.until_shown("h1:focus", "Sessions").await;
        console.press("/want").await;
        console.until_count("#sessions tbody tr", 1).await;
        tab_to("wanted").await;
        console.until_shown("#raise", "Change budget").await;
        tab_to("Change budget").await;
        console.until_count("#amount:focus", 1).await;
        console.press(&format!("7{ENTER}")).await;
        console.until_shown("#spend", "of $7.00").await;
        assert_eq!(console.count("#raise:focus").await, 1);
    });
}

#[test]
fn a_log_on_standard_output_is_read_from_memory_and_the_page_says_so() {
    in_world_for(TIME_LIMIT, async |world| {
        let mut console = Console::start(world, false).await;
        let config = std::fs::read_to_string(console.node.config_path()).unwrap();
        console.node.stop().await;
        std::fs::write(console.node.config_path(), config.replace("audit = \"audit.jsonl\"", ""))
            .unwrap();
        console.node.start().await;
        let session = console.session("job", json!({})).await;
        console.go("requests").await;
        for path in ["one", "two"] {
            console.node.fetch(&session, &format!("http://open.test/{path}")).await;
            console.until_shown("a.entry", path).await;
        }
        assert_eq!(console.count("a.entry").await, 2);
        console.until_shown(".pager", "Only the last 4 MiB").await;
    });
}
