//! An upgrade is judged and swapped like any request, and then relayed.

use futures_util::{SinkExt, StreamExt};
use tungstenite::Message;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::*;

/// Opens with the secret in two fragments, and then echoes.
async fn chatty(world: &World, names: &[&str]) -> Origin {
    let talk = |mut socket: tokio_tungstenite::WebSocketStream<_>| async move {
        let (start, end) = SECRET.split_at(10);
        for (text, kind, last) in [(start, Data::Text, false), (end, Data::Continue, true)] {
            socket
                .send(Message::Frame(Frame::message(text, OpCode::Data(kind), last)))
                .await
                .unwrap();
        }
        while let Some(Ok(message)) = socket.next().await {
            socket.send(message).await.ok();
        }
    };
    world
        .streaming_origin(names, move |request| async move { accept_websocket(request, talk) })
        .await
}

#[test]
fn a_websocket_is_swapped_scrubbed_counted_and_aborted() {
    in_world(async |world| {
        let origin = chatty(world, &["api.test"]).await;
        let scene = Scene::new(world, "").await;
        let bearer = scene.session.bearer("api");
        let headers =
            [("authorization", &*bearer), ("sec-websocket-extensions", "permessage-deflate")];
        let mut open = Vec::new();
        for way in EVERY_WAY {
            let mut socket =
                scene.client(way).websocket("https://api.test/chat", &headers).await.unwrap();
            let seen = origin.last();
            assert_eq!(seen.header("authorization"), Some(&*format!("Bearer {SECRET}")));
            assert_eq!(seen.header("sec-websocket-extensions"), None);
            assert_eq!(
                socket.next().await.unwrap().unwrap(),
                Message::text("*".repeat(SECRET.len()))
            );
            for message in
                [Message::text("ends as it begins: sk-"), Message::binary(vec![7; 300_000])]
            {
                socket.send(message.clone()).await.unwrap();
                assert_eq!(soon("the echo", socket.next()).await.unwrap().unwrap(), message);
            }
            open.push(socket);
        }
        let refused = scene.client(Way::Transparent).websocket("https://other.test/", &[]).await;
        refused.err().unwrap().expect_refusal("not_allowed");

        scene.admin("DELETE", "", Value::Null).await;
        for mut socket in open {
            assert!(soon("the cut", socket.next()).await.is_none_or(|next| next.is_err()));
        }
        let line = scene.postern.audited(json!({ "status": 101, "error": "revoked" })).await;
        assert!(line["bytes_sent"].as_u64().unwrap() > 300_000, "{line}");
    });
}

#[test]
fn a_websocket_in_the_clear_to_a_plain_host_is_untouched() {
    in_world(async |world| {
        chatty(world, &["browser.test"]).await;
        let scene = Scene::new(world, "allow = [\"browser.test\"]").await;
        for way in INTERCEPTING {
            let mut socket =
                scene.client(way).websocket("http://browser.test/devtools", &[]).await.unwrap();
            assert_eq!(socket.next().await.unwrap().unwrap(), Message::text(SECRET));
            socket.close(None).await.unwrap();
            assert!(socket.next().await.unwrap().unwrap().is_close());
        }
    });
}

#[test]
fn a_server_that_just_hangs_up_loses_no_message_and_leaves_nothing_open() {
    in_world(async |world| {
        let serve = |mut stream: TlsStream| async move {
            read_head(&mut stream).await;
            let head = b"HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
            stream.write_all(&[&head[..], b"\x81\x03bye\x88\x00"].concat()).await.unwrap();
            stream.flush().await.unwrap();
        };
        world.tls_origin(&["api.test"], 443, serve).await;
        let scene = Scene::new(world, "").await;
        let mut stream = scene.client(Way::Transparent).stream("https://api.test/").await.unwrap();
        let upgrade =
            "GET / HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
        stream.write_all(upgrade.as_bytes()).await.unwrap();
        let mut received = Vec::new();
        soon("a clean end", stream.read_to_end(&mut received)).await.unwrap();
        assert!(received.ends_with(b"\x81\x03bye\x88\x00"));
        eventually("the record", async || {
            stream.write_all(b"\x88\x80\0\0\0\0").await.ok();
            scene.postern.audit().iter().any(|line| line["status"] == 101)
        })
        .await;
    });
}

#[test]
fn mcp_tools_holds_on_a_websocket() {
    in_world(async |world| {
        let origin = chatty(world, &["mcp.test"]).await;
        let scene = Scene::new(world, "allow = ['mcp.test']").await;
        let limit = async |tools: &str| {
            scene.reload(&format!("allow = ['mcp.test']\nmcp_tools = {tools}")).await;
        };
        let open = async || {
            let (client, offer) = (scene.client(Way::Transparent), "permessage-deflate");
            let headers = [("sec-websocket-extensions", offer)];
            let mut socket = client.websocket("https://mcp.test/", &headers).await.unwrap();
            socket.next().await.unwrap().unwrap();
            socket
        };
        let is_cut = |next: Option<Result<Message, _>>| next.is_none_or(|it| it.is_err());
        let call = |id: Value, tool: &str| {
            json!({ "id": id, "method": "tools/call", "params": { "name": tool } }).to_string()
        };
        let mut unread = open().await;
        limit("['search', 'read']").await;
        assert!(is_cut(soon("the cut", unread.next()).await));

        let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
        let with_frame = request("GET https://mcp.test/", &upgrade, &b"\x81\x80\0\0\0\0"[..]);
        let refusal = scene.client(Way::Transparent).http2(false).send(with_frame).await;
        assert!(refusal.expect(400).text().contains("cannot have a body"));

        let mut socket = open().await;
        assert_eq!(origin.last().header("sec-websocket-extensions"), None);
        let (start, end) = (call(json!(1), "delete"), " ");
        for kind in [Data::Text, Data::Binary] {
            let first = Frame::message(start.clone(), OpCode::Data(kind), false);
            let last = Frame::message(end, OpCode::Data(Data::Continue), true);
            for frame in [first, last] {
                socket.send(Message::Frame(frame)).await.unwrap();
            }
            let reply = soon("the refusal", socket.next()).await.unwrap().unwrap();
            let reply: Value = serde_json::from_slice(&reply.into_data()).unwrap();
            assert!(reply["id"] == 1 && reply["error"]["data"]["postern"] == "not_allowed");
        }
        for message in [
            Message::text(call(json!(2), "search")),
            Message::text(r#"{"id": 3, "method": "Page.navigate"}"#),
            Message::binary(vec![7; 300_000]),
        ] {
            socket.send(message.clone()).await.unwrap();
            assert_eq!(soon("the echo", socket.next()).await.unwrap().unwrap(), message);
        }
        scene.postern.audited(json!({ "decision": "deny", "mcp_tools": ["delete"] })).await;
        scene.postern.audited(json!({ "decision": "allow", "mcp_tools": ["search"] })).await;

        for unanswerable in [r#"{"method": "tools/call", "params": {"name": "delete"}}"#, "{tools"]
        {
            let mut socket = open().await;
            socket.send(Message::text(unanswerable)).await.unwrap();
            assert!(is_cut(soon("the cut", socket.next()).await));
        }

        limit("['search']").await;
        socket.send(Message::text("open")).await.unwrap();
        assert_eq!(soon("the echo", socket.next()).await.unwrap().unwrap(), Message::text("open"));
        limit("['read']").await;
        assert!(is_cut(soon("the cut", socket.next()).await));
    });
}

#[test]
fn a_graphql_endpoint_whose_mutations_are_limited_takes_no_websocket() {
    in_world(async |world| {
        let origin = chatty(world, &["graph.test"]).await;
        let config = "service.graph.hosts = 'graph.test'
            service.graph.secret = 'env:KEY'
            service.graph.operations.query = { request = '/graphql', mutations = [] }
            profile.default.services = 'graph'";
        let postern = world.postern_with(config, &[("KEY", SECRET)]).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
        let upgrade = request("GET https://graph.test/graphql?query=%7Ba%7D", &upgrade, "");
        let reply = postern.client(Way::Connect).session(&session).send(upgrade).await;
        reply.expect_refusal("not_allowed");
        assert_eq!(origin.connections(), 0);
    });
}
