//! Where a request's time went: in its audit line, the metrics and its span.

use std::time::{Duration, Instant};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use prost::Message;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn phases(line: &Value) -> Vec<&str> {
    let fields = ["approval_wait_ms", "budget_wait_ms", "dns_ms", "connect_ms", "tls_ms"];
    fields.into_iter().filter(|field| line[field].is_f64()).collect()
}

#[test]
fn a_line_has_the_upstreams_address_id_and_phases() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let overloaded = |seen: &Seen| {
            let own = seen.header("authorization").unwrap_or("req_1");
            respond(529, &[("cf-ray", "ray"), ("request-id", own)], "")
        };
        let origin = world.origin(&["busy.test"], overloaded).await;
        let busy = "[service.busy]\nhosts = 'busy.test'\nsecret = 'file:../anthropic.key'";
        let config = Office::CONFIG.replace("[\"anthropic\"]", "[\"anthropic\", \"busy\"]") + busy;
        let postern = world.postern(&config).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session);
        let mut connection = client.connect("https://busy.test/").await.unwrap();
        connection.get("https://busy.test/first").await.expect(529);
        let key = [("authorization", &*session.bearer("busy"))];
        connection.send(request("GET https://busy.test/second", &key, "")).await.expect(529);

        let first = postern.audited(json!({ "path": "/first" })).await;
        let used: std::net::SocketAddr = first["upstream_addr"].as_str().unwrap().parse().unwrap();
        assert!(
            [origin.address.into(), origin.address6.into()].contains(&used.ip())
                && used.port() == 443,
            "{first}"
        );
        assert_eq!(first["upstream_request_id"], "req_1");
        assert_eq!(phases(&first), ["dns_ms", "connect_ms", "tls_ms"]);
        // Its connection was open already, and its id is the key, echoed.
        let second = postern.audited(json!({ "path": "/second" })).await;
        assert_eq!(second["upstream_addr"], first["upstream_addr"]);
        assert!(phases(&second).is_empty() && second["upstream_request_id"].is_null(), "{second}");

        postern.ask_model(&session, "test-model").await.expect(200);
        let call = postern.audited(json!({ "model": "test-model" })).await;
        assert_eq!(phases(&call)[0], "budget_wait_ms");
        let count = async |service, class| {
            let labels = [("service", service), ("class", class)];
            postern.metric("postern_upstream_responses_total", &labels).await
        };
        assert_eq!(count("", "5xx").await + count("busy", "5xx").await, 2.0);
        assert_eq!((count("anthropic", "2xx").await, count("anthropic", "5xx").await), (1.0, 0.0));
        assert_eq!(postern.metric("postern_phase_seconds_count", &[("phase", "tls")]).await, 2.0);
    });
}

#[test]
fn a_timeout_names_its_phase_and_its_line_has_the_time() {
    in_world(async |world| {
        let hold = async |stream| {
            let _open = stream;
            std::future::pending().await
        };
        world.tcp_origin(&["mute.test"], 443, hold).await;
        world.streaming_origin(&["slow.test"], async |_| std::future::pending().await).await;
        world.origin(&["dropped.test", "unresolved.test"], ok).await;
        let drop_port = "add table inet t; add chain inet t c { type filter hook output priority 0; }; \
            add rule inet t c tcp dport 81 drop";
        world.command("nft").arg(drop_port).ok().await;
        let config = r#"
            upstream = { connect_timeout = "1s", answer_timeout = "2s" }
            [profile.default]
            allow = ["mute.test", "slow.test", "dropped.test:81", "unresolved.test"]
            ask = { allow = ["asked.test"] }
            ask_timeout = "1s"
        "#;
        let postern = world.postern(config).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        for (url, words, field) in [
            ("https://asked.test/", "approval", "approval_wait_ms"),
            ("https://mute.test/", "did not finish the TLS handshake within 1s", "tls_ms"),
            ("http://dropped.test:81/", "did not accept a connection within 1s", "connect_ms"),
            ("https://slow.test/", "sent no response within 2s", "duration_ms"),
            ("https://unresolved.test/", "the DNS lookup of unresolved.test did not", "dns_ms"),
        ] {
            world.dns.set_silent(field == "dns_ms");
            let reply = postern.fetch(&session, url).await;
            assert!(reply.text().contains(words), "{}", reply.text());
            let line = postern.audited(json!({ "request_id": reply.json()["request_id"] })).await;
            assert!(line[field].as_f64() > Some(500.0), "{line}");
        }
    });
}

/// Each with its name, ids and status beside its attributes and those of its resource.
fn spans(collector: &Origin) -> Vec<Value> {
    let field = |KeyValue { key, value, .. }: &KeyValue| {
        let value = match value.clone().and_then(|it| it.value).unwrap() {
            any_value::Value::StringValue(text) => json!(text),
            any_value::Value::IntValue(number) => json!(number),
            any_value::Value::DoubleValue(number) => json!(number),
            other => json!(format!("{other:?}")),
        };
        (key.clone(), value)
    };
    let mut spans = Vec::new();
    for seen in collector.seen() {
        assert_eq!((seen.target(), seen.header("x-key")), ("/v1/traces", Some("a b")));
        for batch in ExportTraceServiceRequest::decode(seen.body).unwrap().resource_spans {
            let resource = batch.resource.unwrap().attributes;
            for span in batch.scope_spans.into_iter().flat_map(|it| it.spans) {
                let mut all = Value::from_iter(resource.iter().chain(&span.attributes).map(field));
                all["trace"] = hex::encode(span.trace_id).into();
                all["parent"] = hex::encode(span.parent_span_id).into();
                (all["name"], all["status"]) = (span.name.into(), span.status.unwrap().code.into());
                spans.push(all);
            }
        }
    }
    spans
}

#[test]
fn each_request_has_a_span_and_a_model_call_has_its_cost() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let collector = world.origin(&["otel.test"], |_| respond(200, &[], "")).await;
        let variables = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://otel.test"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b"),
            ("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=ci"),
            ("OTEL_BSP_SCHEDULE_DELAY", "600000"),
        ];
        let mut postern = world.postern_with(Office::CONFIG, &variables).await;
        let session = json!({ "profile": "default", "labels": { "team": "red" } });
        let session = postern.session(session).await;
        let mut call = Office::call(postern.address("proxy"), &session, "test-model");
        // The sandbox says that it is not to be sampled.
        let parent = format!("00-{TRACE}-00f067aa0ba902b7-00");
        call.headers_mut().insert("traceparent", parent.parse().unwrap());
        postern.client(Way::Transparent).send(call).await.expect(200);
        postern.fetch(&session, "https://closed.test/a?key=canary").await.expect(403);
        let line = postern.audited(json!({ "model": "test-model" })).await;
        assert_eq!(postern.stop().await, 0);

        let spans = spans(&collector);
        let has = |fields: Value| {
            let matches =
                |span: &Value| fields.as_object().unwrap().iter().all(|(key, it)| span[key] == *it);
            assert!(spans.iter().any(matches), "none has {fields}: {spans:#?}");
        };
        has(json!({
            "name": "chat test-model", "trace": TRACE, "parent": "00f067aa0ba902b7", "status": 0,
            "service.name": "postern", "deployment.environment.name": "ci",
            "gen_ai.provider.name": "anthropic", "gen_ai.request.model": "test-model",
            "gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 1000,
            "postern.cost_usd": 0.01, "postern.request_id": line["request_id"],
            "session.id": session.id, "postern.label.team": "red", "http.response.status_code": 200,
        }));
        has(json!({
            "name": "GET", "url.full": "https://closed.test/a", "parent": "", "status": 2,
            "error.type": "not_allowed", "postern.decision": "deny",
        }));
        let all = format!("{spans:?}");
        assert!(spans.len() == 2 && !all.contains("canary") && !all.contains(&session.token));
    });
}

#[test]
fn a_dead_collector_holds_up_no_request_and_no_stop() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        let collector =
            world.streaming_origin(&["otel.test"], async |_| std::future::pending().await);
        let collector = collector.await;
        let variables = [
            ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://otel.test/traces"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "4"),
            ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1"),
        ];
        let mut postern = world.postern_with(Office::CONFIG, &variables).await;
        let (session, start) =
            (postern.session(json!({ "profile": "default" })).await, Instant::now());
        for _ in 0..20 {
            postern.fetch(&session, "https://open.test/").await.expect(200);
        }
        eventually("an export", async || !collector.seen().is_empty()).await;
        assert_eq!(postern.stop().await, 0);
        // All of it ended before the one export timed out.
        assert!(collector.seen().len() == 1 && start.elapsed() < Duration::from_secs(10));
    });
}

#[test]
fn a_mistake_in_the_variables_or_a_failed_export_is_said_and_stops_nothing() {
    in_world(async |world| {
        let _office = Office::new(world).await;
        world.origin(&["otel.test"], |_| respond(401, &[], "")).await;
        for (variable, said) in [
            (("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), "\"grpc\" is not supported"),
            (
                ("OTEL_BSP_SCHEDULE_DELAY", "10"),
                "cannot export traces: the collector responded 401",
            ),
        ] {
            let variables = [("OTEL_EXPORTER_OTLP_ENDPOINT", "http://otel.test"), variable];
            let mut postern = world.postern_with(Office::CONFIG, &variables).await;
            let session = postern.session(json!({ "profile": "default" })).await;
            postern.fetch(&session, "https://open.test/").await.expect(200);
            eventually(said, async || postern.log().contains(said)).await;
            assert_eq!(postern.stop().await, 0);
        }
    });
}
