//! Finding sessions, and ending the right one.

use futures_util::{StreamExt, stream};

use super::*;

on_both!(
    a_captured_conversation_is_shown_turn_by_turn_with_its_cost,
    those_near_their_cap_come_first_among_hundreds,
    a_search_finds_any_field_in_any_case_and_state,
    the_whole_id_is_shown_before_a_session_is_ended,
);

async fn those_near_their_cap_come_first_among_hundreds(console: &mut Console<'_>) {
    let make = async |n| console.session(&format!("s{n:03}"), json!({ "budget_usd": 5 })).await;
    let rich = stream::iter(0..220).map(make).buffered(20).collect::<Vec<_>>().await;
    let near = console.session("z-near", json!({ "budget_usd": 0.011 })).await;
    for session in [&near, &rich[100], &rich[100]] {
        console.api().ask_model(session, "test-model").await.expect(200);
    }
    console.go("sessions?order=spend").await;
    console.until_shown("#sessions tbody tr", "s100").await;
    console.choose("#order", "share").await;
    console.until_shown("#sessions tbody tr", "z-near").await;
    console.until_shown("#sessions tbody tr", "91%").await;
    for (range, first) in [("51 to 100", "s048"), ("101 to 150", "s098")] {
        console.click("[rel=next]").await;
        console.until_shown("#sessions tbody tr", first).await;
        assert!(console.text(".pager").await.contains(range));
    }
    console.go("sessions?order=share&page=5").await;
    assert_eq!(console.count("#sessions tbody tr").await, 21);
    assert_eq!(console.count("[rel=next]").await, 0);
}

async fn a_search_finds_any_field_in_any_case_and_state(console: &mut Console<'_>) {
    console.pool("Globex", 1.0).await;
    let sessions = [
        ("by-address", json!({ "source": ["10.9.8.7", "fd00::7"] }), &["10.9.8", "FD00:0::7"][..]),
        ("by-pool", json!({ "pool": "Globex" }), &["gLOBEX"]),
        ("by-profile", json!({ "profile": "strict" }), &["Strict"]),
        ("by-label", json!({ "labels": { "team": "Équipe 100%" } }), &["éQUIPE", "team=équ", "%"]),
        ("MixedCase", json!({}), &["mixedcase"]),
    ];
    for (id, settings, _) in &sessions {
        console.session(id, settings.clone()).await;
    }
    for id in ["by-address", "by-label"] {
        console.api().admin("DELETE", &format!("/v1/sessions/{id}"), Value::Null).await.expect(200);
    }
    console.go("sessions").await;
    for (id, _, searches) in sessions {
        for search in searches {
            console.type_in("#search", "no_such").await;
            console.until_shown("#sessions", "No session matches").await;
            console.type_in("#search", search).await;
            console.until_count("#sessions tbody tr", 1).await;
            assert_eq!(console.text("#sessions tbody a").await, id);
        }
    }
}

async fn the_whole_id_is_shown_before_a_session_is_ended(console: &mut Console<'_>) {
    let [first, second] = ["a", "b"].map(|end| format!("{}{end}", "nightly_build".repeat(9)));
    let kept = console.session(&first, json!({})).await;
    console.session(&second, json!({})).await;
    console.emulate("light", 390, 800).await;
    let is_whole = async |selector: &str| {
        let fits = format!(
            "[...document.querySelectorAll({}).values().flatMap(it => [...it.getClientRects(),
                {{ right: it.scrollWidth - it.clientWidth + innerWidth }}])].every(it => it.right <= innerWidth)",
            json!(selector)
        );
        assert_eq!(console.evaluate(&fits).await, true, "{selector}");
    };
    console.go("sessions").await;
    is_whole("#sessions a.name, #sessions td").await;
    console.click(&format!("[href$='{second}']")).await;
    console.click("#end").await;
    assert_eq!(console.text("#ask code").await, second);
    is_whole("#ask code, h1").await;
    console.click("#ask-cancel").await;
    assert_eq!(console.api().read(&format!("/v1/sessions/{second}")).await["state"], "active");
    console.click("#end").await;
    console.click("#ask-confirm").await;
    console.until_shown("h1", "ended").await;
    console.node.fetch(&kept, "http://open.test/").await.expect(200);
}

async fn a_captured_conversation_is_shown_turn_by_turn_with_its_cost(console: &mut Console<'_>) {
    let session = console.session("job", json!({ "capture": true })).await;
    console.go("sessions/job?tab=conversation").await;
    console.until_shown("#activity", "No model call was captured").await;

    let call =
        json!({ "type": "tool_use", "id": "t", "name": "bash", "input": { "command": "ls" } });
    let result = json!({ "type": "tool_result", "tool_use_id": "t", "content": "<b>a.rs</b>\n\u{202e}b.rs" });
    let mut messages = vec![
        json!({ "role": "user", "content": "Which files are there?" }),
        json!({ "role": "assistant", "content": [call] }),
        json!({ "role": "user", "content": [result] }),
    ];
    messages.extend((0..20).map(|n| json!({ "role": "user", "content": format!("And {n}?") })));
    let line =
        format!("POST http://{}/gateway/anthropic/v1/messages", console.node.address("proxy"));
    for known in (1..=messages.len()).filter(|it| *it != 2) {
        let body =
            json!({ "model": "test-model", "max_tokens": 1000, "messages": messages[..known] });
        let headers = [("x-api-key", &*session.token), ("content-type", "application/json")];
        let client = console.node.client(Way::Transparent);
        client.send(request(&line, &headers, body.to_string())).await.expect(200);
    }
    let count = async || {
        console.api().read("/v1/sessions/job/conversation?limit=99").await["turns"][21].is_object()
    };
    eventually("every turn", count).await;
    console.click("#later").await;
    console.until_shown("#activity .pager", "20 turns for $0.20").await;
    let first = console.text(".turns > li").await;
    assert!(first.contains("Which files are there?") && first.contains("$0.01"), "{first}");
    let second = console.text(".turns > li:nth-child(2)").await;
    assert!(second.contains("<b>a.rs</b>\n\\u{202e}b.rs") && !second.contains("Which"), "{second}");
    console.screenshot("conversation").await;
    console.click("#later").await;
    console.until_shown("#activity .pager", "22 turns for $0.22").await;

    console.click("#har").await;
    console.click("#ask-confirm").await;
    let har: Value = console.downloaded("har").await.parse().unwrap();
    assert_eq!(har["log"]["entries"].as_array().unwrap().len(), 22);
    console.click(".turns header a").await;
    console.until_shown("#request .timing", "TLS").await;
    console.until_shown("#request", "Upstream address").await;
}
