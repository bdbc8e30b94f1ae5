//! Connections that Postern does not read.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const ASK: &str = "ask.tunnel = ['*.test:22']\ndeny = ['denied.test']\n";

async fn echoing(world: &World) -> Origin {
    let echo = async |mut stream: tokio::net::TcpStream| {
        let (mut from, mut to) = stream.split();
        tokio::io::copy(&mut from, &mut to).await.ok();
    };
    world.tcp_origin(&["shell.test", "other.test"], 22, echo).await
}

/// With the first five bytes that came back.
async fn hello(client: &Client, host: &str) -> (Box<dyn Io>, [u8; 5]) {
    let mut stream = client.stream(&format!("tcp://{host}:22")).await.unwrap();
    let mut answer = [0; 5];
    stream.write_all(b"SSH-2").await.unwrap();
    stream.read_exact(&mut answer).await.unwrap();
    (stream, answer)
}

#[test]
fn once_is_one_connection_and_session_is_that_host_and_port() {
    in_world(async |world| {
        let origin = echoing(world).await;
        let postern = world.postern(&profile(&[ASK, LONG_WAIT])).await;
        let sandbox = world.sandbox().await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let mut open = Vec::new();
        for (way, decision) in
            [(Way::Transparent, "once"), (Way::Connect, "once"), (Way::Transparent, "session")]
        {
            let client = sandbox.client(way);
            let ((stream, answer), ()) = tokio::join!(hello(&client, "shell.test"), async {
                let approval = postern.asked().await;
                assert_eq!(
                    approval["summary"],
                    "a connection to shell.test:22 that Postern does not read"
                );
                assert_eq!(origin.connections(), open.len());
                assert!(!open.is_empty() || world.dns.queries().is_empty());
                postern.answer(decision).await;
            });
            assert_eq!(&answer, b"SSH-2");
            open.push(stream);
        }
        // Later changes to the session have not cut those that were approved once.
        for mut stream in open {
            stream.write_all(b"x").await.unwrap();
            assert_eq!(stream.read_u8().await.unwrap(), b'x');
        }
        let client = sandbox.client(Way::Transparent);
        assert_eq!(&hello(&client, "shell.test").await.1, b"SSH-2");
        assert_eq!(&hello(&client, "denied.test").await.1, b"Poste");
        let ((_, answer), _) = tokio::join!(hello(&client, "other.test"), postern.answer("deny"));
        assert_eq!((&answer, origin.connections()), (b"Poste", 4));
    });
}

#[test]
fn nothing_is_dialled_for_a_client_that_has_left() {
    in_world(async |world| {
        let origin = echoing(world).await;
        let postern = world.postern(&profile(&[ASK, LONG_WAIT])).await;
        let sandbox = world.sandbox().await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        for (earlier, way) in [Way::Transparent, Way::Socks].into_iter().enumerate() {
            let client = sandbox.client(way);
            tokio::select! {
                _ = hello(&client, "shell.test") => panic!("it was not held"),
                () = postern.until_held(1) => {}
            }
            postern.until_held(0).await;
            let id = postern.answer("once").await["id"].take();
            postern.audited(json!({ "approval": id, "decision": "deny" })).await;
            assert_eq!(origin.connections(), earlier);
            assert_eq!(&hello(&client, "shell.test").await.1, b"SSH-2");
        }
    });
}
