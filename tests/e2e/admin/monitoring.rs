//! The files in `deploy/monitoring`, against a real Prometheus.

use std::fs;

use crate::support::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/monitoring");
const PROMETHEUS: &str = "127.0.0.1:9090";

fn file(name: &str) -> String {
    fs::read_to_string(format!("{FOLDER}/{name}")).unwrap()
}

#[test]
fn each_alert_fires_when_it_should() {
    in_world(async |world| {
        let tests = format!("{FOLDER}/alerts-test.yml");
        world.command("promtool").args(["test", "rules", &tests]).ok().await;
        let count = |name, key| file(name).matches(key).count();
        assert_eq!(count("alerts.yml", "- alert:"), count("alerts-test.yml", "- alertname:"));
    });
}

#[test]
fn each_panel_and_alert_has_data() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let webhook = "[[webhook]]\nurl = 'https://open.test/'\nsecret = 'file:../hook.key'";
        world.write("hook.key", "0123456789abcdef".repeat(2));
        let pods = "\n[kubernetes]\napi = 'https://open.test'\nca_file = 'absent'\n\
            namespace.agents.profiles = ['default']";
        let postern = world.postern(&[Office::CONFIG, webhook, pods].concat()).await;
        world.sandbox().await;
        world.write("alerts.yml", file("alerts.yml"));
        world.write("prometheus.yml", file("prometheus.yml").replace("15s", "500ms"));
        let listen = format!("--web.listen-address={PROMETHEUS}");
        let options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", &listen];
        let mut prometheus = world.spawn(world.command("prometheus").args(options));
        prometheus.until_listening(PROMETHEUS).await;
        postern.admin("PUT", "/v1/pools/acme", json!({ "budget_usd": 100 })).await.expect(200);
        let session = postern.session(json!({ "profile": "default", "pool": "acme" })).await;

        let client = postern.client(Way::Transparent);
        let has_data = async |query: &str| {
            let query: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
            let reply =
                client.get(&format!("http://{PROMETHEUS}/api/v1/query?query={query}")).await;
            reply.status == 200
                && reply.json()["data"]["result"][0]["value"][1]
                    .as_str()
                    .is_some_and(|it| it != "NaN")
        };
        for query in panel_queries().into_iter().chain(alert_metrics()) {
            eventually(&format!("data for {query}"), async || {
                postern.ask_model(&session, "test-model").await.expect(200);
                postern.fetch(&session, "http://closed.test/").await.expect(403);
                has_data(&query).await
            })
            .await;
        }
        let metrics = postern.metrics().await;
        let mut lint = world.command("promtool");
        lint.args(["check", "metrics"]).run_with_input(metrics.as_bytes()).await.ok();

        let manual = include_str!("../../../docs/operations.md");
        for family in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            let name = family.split(' ').next().unwrap();
            assert!(manual.contains(&format!("`{name}`")), "docs/operations.md lacks {name}");
        }
    });
}

fn panel_queries() -> Vec<String> {
    let filled = [("$instance", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h")]
        .iter()
        .fold(file("dashboard.json"), |text, (name, value)| text.replace(name, value));
    let dashboard: Value = serde_json::from_str(&filled).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

/// The series that the alerts select, each with its labels.
fn alert_metrics() -> Vec<String> {
    let rules = file("alerts.yml");
    let words = rules.split([' ', '\n', '(', ')', '[']);
    let series =
        words.filter(|word| ["postern_", "process_", "up{"].iter().any(|it| word.starts_with(it)));
    series.map(str::to_owned).collect()
}
