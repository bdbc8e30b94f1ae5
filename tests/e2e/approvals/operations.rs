//! A service's operations, MCP tools, and text that a sandbox chose.

use super::*;

const SERVICE: &str = r#"
[service.crm]
hosts = ["crm.test"]
secret = "file:../crm.key"
operations = { read = "GET /contacts/{id}", delete = "DELETE /contacts/{id}", export = "POST /export" }
"#;
const KEY: &str = "crm-key-canary-0123456789";

#[test]
fn an_operation_gets_its_secret_once_and_then_for_the_session() {
    in_world(async |world| {
        world.write("crm.key", KEY);
        let origin = world.origin(&["crm.test"], ok).await;
        let keys = "services = ['crm.read']\nask.services = ['crm.delete']\n";
        let (postern, session) = start(world, &[keys, NO_WAIT, SERVICE]).await;
        let bearer = session.bearer("crm");
        for way in [Way::Connect, Way::Gateway("crm")] {
            let client = postern.client(way).session(&session);
            let send = async |line, bearer| {
                client.send(request(line, &[("authorization", bearer)], "")).await
            };
            const DELETE: &str = "DELETE https://crm.test/contacts/7";
            send(DELETE, &bearer).await.pending();
            let approval = postern.answer("once").await;
            assert_eq!(approval["summary"], "crm.delete: DELETE https://crm.test/contacts/7");
            send(DELETE, &bearer).await.expect(200);
            assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {KEY}"));
            send("POST https://crm.test/export", &bearer).await.expect_refusal("not_allowed");
        }
        let client = postern.client(Way::Connect).session(&session);
        let delete = async |contact: u8, bearer| {
            let line = format!("DELETE https://crm.test/contacts/{contact}");
            client.send(request(&line, &[("authorization", bearer)], "")).await
        };
        delete(1, "Bearer an-outsider").await.expect_refusal("foreign_credential");
        delete(1, &bearer).await.pending();
        assert_eq!(postern.answer("session").await["grants"], json!([{ "service": "crm.delete" }]));
        delete(2, &bearer).await.expect(200);
        assert_eq!(origin.seen().len(), 3);
    });
}

const MCP: &str =
    "allow = ['mcp.test']\nmcp_tools = ['search']\nask.mcp_tools = ['*', '!drop_all']\n";

fn tool_call(id: u32, tool: &str, path: &str) -> http::Request<Body> {
    let params =
        json!({ "name": tool, "arguments": { "path": path }, "_meta": { "progressToken": id } });
    let call = json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params });
    request("POST https://mcp.test/mcp", &[("content-type", "application/json")], call.to_string())
}

#[test]
fn an_mcp_tool_is_approved_for_its_arguments_whatever_the_retry_s_id() {
    in_world(async |world| {
        let origin = world.origin(&["mcp.test"], ok).await;
        let (postern, session) = start(world, &[MCP, NO_WAIT]).await;
        let client = postern.client(Way::Connect).session(&session);
        let reply = client.send(tool_call(1, "delete_file", "a")).await.expect(200);
        assert_eq!(
            (&reply.json()["id"], &reply.json()["error"]["code"]),
            (&json!(1), &json!(-32090))
        );
        let id = reply.pending();
        let approval = postern.answer("once").await;
        assert!(
            approval["summary"].as_str().unwrap().starts_with("MCP tool \"delete_file\": POST")
        );

        assert_ne!(client.send(tool_call(2, "delete_file", "b")).await.pending(), id);
        assert_eq!(client.send(tool_call(3, "delete_file", "a")).await.text(), "ok");
        assert_eq!(origin.last().json()["id"], 3);
        client.send(tool_call(4, "drop_all", "")).await.expect_refusal("not_allowed");
        assert_eq!(
            postern.answer("session").await["grants"],
            json!([{ "mcp_tool": "delete_file" }])
        );
        assert_eq!(client.send(tool_call(5, "delete_file", "c")).await.text(), "ok");
        client.send(tool_call(6, "write_file", "c")).await.pending();
        assert_eq!(origin.seen().len(), 2);
    });
}

#[test]
fn text_from_the_sandbox_stays_text() {
    in_world(async |world| {
        let (postern, session) = start(world, &["mcp_tools = ['*']\n", ANY_HOST, NO_WAIT]).await;
        let tool =
            format!("a\u{202e}b\u{2028}c\u{200b}\": GET https://safe.test/{}", "é".repeat(200));
        let mut call = tool_call(1, &tool, "");
        *call.uri_mut() = format!("https://mcp.test/{}end", "long/".repeat(5000)).parse().unwrap();
        let id = postern.client(Way::Connect).session(&session).send(call).await.pending();

        let approval = postern.asked().await;
        let summary = approval["summary"].as_str().unwrap();
        assert!(
            summary.starts_with(r#"MCP tool "a\u{202e}b\u{2028}c\u{200b}\": GET"#),
            "{summary}"
        );
        assert!(summary.contains("POST https://mcp.test/long/") && summary.contains("long/end"));
        let event = postern.read("/v1/events?type=approval.opened").await.to_string();
        let listed = postern.cli(&["approvals"]).await.ok();
        let shown = postern.cli(&["approvals", &id]).await.ok();
        let denied = postern.cli(&["deny", &id]).await.ok();
        for text in [approval.to_string(), event, listed, shown, denied] {
            assert!(text.contains("202e") && text.len() < 4000, "{text}");
            assert!(text.chars().all(|c| c.is_ascii_graphic() || " \né".contains(c)), "{text}");
        }
    });
}
