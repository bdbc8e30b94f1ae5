//! Reports, budgets and pools.

use super::*;

on_both!(
    spend_is_summed_charted_and_exported_and_outlasts_a_restart,
    a_pool_that_blocks_a_session_is_named_opened_and_raised,
    a_mistaken_budget_gets_a_plain_message,
);

async fn spend_is_summed_charted_and_exported_and_outlasts_a_restart(console: &mut Console<'_>) {
    console.pool("acme", 5.0).await;
    let labels = |team| json!({ "team": team });
    let red =
        console.session("a", json!({ "pool": "acme", "labels": labels("=1+1,\"red\"") })).await;
    let blue = console.session("b", json!({ "labels": labels("blue") })).await;
    for (node, session) in [(&console.node, &red), (console.api(), &red), (console.api(), &blue)] {
        node.ask_model(session, "test-model").await.expect(200);
    }
    console.node.restart().await;

    console.go("spend").await;
    console.until_shown("#total", "$0.03").await;
    console.until_shown("#groups tbody", "test-model").await;
    assert_eq!((console.count(".bar").await, console.count(".bar i").await), (30, 1));
    console.choose("#by", "pool").await;
    console.until_shown("#groups tbody tr", "acme").await;
    console.until_shown("#groups tbody tr", "$0.02").await;
    console.until_shown("#groups tbody tr:last-child", "No pool").await;
    console.choose("#by", "label").await;
    console.until_shown("#groups tbody tr:last-child", "blue").await;
    assert_eq!(console.count(".bar i").await, 2);

    console.click("#export").await;
    console.click("#ask-confirm").await;
    assert_eq!(
        console.downloaded("csv").await,
        "label:team,calls,estimated,input,cache_read,cache_write,output,cost_usd\n\
         \"'=1+1,\"\"red\"\"\",2,0,14,0,0,2000,0.02\nblue,1,0,7,0,0,1000,0.01\n"
    );
    console.go("spend?period=custom&from=2020-01-01&to=2020-01-31").await;
    console.until_shown("#groups", "No model calls in this period").await;
    console.go("overview").await;
    console.until_shown("#month", "$0.03").await;
}

async fn a_pool_that_blocks_a_session_is_named_opened_and_raised(console: &mut Console<'_>) {
    for number in 0..12 {
        console.pool(&format!("other-{number}"), 1.0).await;
    }
    console.pool("tight", 0.01).await;
    let session = console.session("job", json!({ "pool": "tight" })).await;
    console.node.ask_model(&session, "test-model").await.expect(200);
    console.node.ask_model(&session, "test-model").await.expect_refusal("pool_exhausted");

    console.until_shown("#pools tbody tr", "tight exhausted").await;
    console.go("sessions/job").await;
    console.until_shown("#pool-exhausted", "The pool tight is out of money").await;
    console.until_shown("#activity", "refused").await;
    console.click("a.entry:has(.bad)").await;
    console.click("#request .refusal a").await;
    console.until_shown("h1", "tight").await;
    console.until_shown("#sessions", "job").await;
    console.click("#raise").await;
    console.type_in("#amount", "5\n").await;
    console.until_shown("#spend", "of $5.00").await;
    assert_eq!(console.count("#pool-exhausted").await, 0);
    console.node.ask_model(&session, "test-model").await.expect(200);

    console.go("pools").await;
    console.click("#new-pool").await;
    console.type_in("#name", "tight").await;
    console.type_in("#amount", "9\n").await;
    console.until_shown("#ask-error", "There is a pool tight already").await;
    console.type_in("#name", "fresh\n").await;
    console.until_count("#pools tbody tr", 14).await;
}

async fn a_mistaken_budget_gets_a_plain_message(console: &mut Console<'_>) {
    let session = console.session("job", json!({ "budget_usd": 1 })).await;
    console.node.ask_model(&session, "test-model").await.expect(200);
    console.go("sessions/job").await;
    console.click("#raise").await;
    for (typed, message) in [
        ("1,000", "Write the amount without commas"),
        ("lots", "Write an amount of dollars, such as 25 or 2.50."),
        ("0.005", "$0.01 is spent already, so every model call would be refused."),
    ] {
        console.type_in("#amount", &format!("{typed}\n")).await;
        console.until_shown("#ask-error", message).await;
    }
    assert_eq!(console.api().read("/v1/sessions/job").await["budget_usd"], "1.00");
    console.until_shown("#ask-confirm", "Save anyway").await;
    console.click("#ask-confirm").await;
    console.until_shown("#spend", "of $0.005").await;
    console.click("#raise").await;
    console.type_in("#amount", "$2.50\n").await;
    console.until_shown("#spend", "$0.01 of $2.50").await;
    console.until_shown("#activity", "Changed budget from $0.005 to $2.50").await;
}
