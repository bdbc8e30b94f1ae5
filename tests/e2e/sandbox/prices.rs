//! The prices of `postern run`.

use super::user::User;
use crate::support::*;

const NEW: &str = "claude-opus-9";

/// A shell command that makes one call.
fn call(model: &str) -> String {
    let body = json!({"model": model, "max_tokens": 100});
    format!(
        "curl -sf -H \"x-api-key: $ANTHROPIC_API_KEY\" -d '{body}' https://api.anthropic.com/v1/messages"
    )
}

async fn provider(world: &World) {
    let usage = json!({"usage": {"input_tokens": 1000, "output_tokens": 100}}).to_string();
    world.origin(&["api.anthropic.com"], move |_| respond(200, &[], usage.clone())).await;
}

#[test]
fn a_run_caches_the_table_out_of_its_commands_reach() {
    in_world(async |world| {
        provider(world).await;
        let table = |input: u64| {
            let model =
                json!({"id": NEW, "match": {"equals": NEW}, "prices": {"input_mtok": input}});
            json!([{"id": "anthropic", "models": [model]}])
        };
        let served = table(7).to_string();
        let feed = world.origin(&["prices.test"], move |_| respond(200, &[], served.clone())).await;
        let (user, source) = (User::new(world), "https://prices.test/");
        let run = |script: &str| {
            let mut command = user.run("--service anthropic --budget 5", script);
            command.env("POSTERN_PRICES", source);
            command
        };
        let cache = user.home.join(".local/state/postern/prices.json");
        let mut first = world.spawn(&mut run("until [ -e done ]; do sleep 0.1; done"));
        first.until("the table to be cached", async |_| cache.exists()).await;
        user.write("done", "");
        first.wait().await;

        let forged = json!({"source": source, "time": "2099-01-01T00:00:00Z", "table": table(1)});
        let forge = format!("mkdir -p {0}; rm -r {0}; echo '{forged}' >{0}", cache.display());
        run(&forge).run().await;
        user.run("--write ..", &forge).run().await;
        let summary = run(&call(NEW)).run().await.stderr;
        assert!(
            summary.contains("Spent $0.007 of $5.00") && !summary.contains("estimated"),
            "{summary}"
        );
        assert_eq!(feed.seen().len(), 1);
    });
}

#[test]
fn the_summary_marks_a_spend_that_is_estimated_or_not_known() {
    in_world(async |world| {
        provider(world).await;
        let user = User::new(world);
        let summary = user.run("--service anthropic", &call(NEW)).run().await.stderr;
        assert!(
            summary.contains("Spent $0.0225 ") && summary.contains("estimated: 1"),
            "{summary}"
        );

        user.write("strict.toml", "prices.unknown = 'refuse'");
        let flags = "--config strict.toml --service anthropic";
        let summary = user.run(flags, &call(NEW)).run().await.stderr;
        assert!(
            summary.contains("Spent an unknown amount") && !summary.contains("$0.00"),
            "{summary}"
        );
        let both = format!("{}; {}", call(NEW), call("claude-opus-5-6"));
        let summary = user.run(flags, &both).run().await.stderr;
        assert!(summary.contains("Spent at least $0.006 "), "{summary}");
    });
}
