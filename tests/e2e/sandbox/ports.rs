//! Ports between `postern run` and the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::user::User;
use crate::support::*;

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

fn serve(address: &str, port: u16) -> String {
    format!(
        "/usr/bin/python3 -m http.server --bind {address} {port} 2>/dev/null >&2 &
         curl -gso /dev/null --retry 100 --retry-delay 1 --retry-connrefused http://localhost:{port}/"
    )
}

#[test]
fn a_published_port_opens_on_both_of_the_hosts_loopbacks_and_nowhere_else() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("page", "hello");
        let script =
            format!("{}; {}; echo ready; wait", serve("127.0.0.1", 3000), serve("::1", 5173));
        let mut run = world.spawn(&mut user.run("--port 3000 --port 8080:5173", &script));
        run.until_printed("ready").await;
        let fetch = "for at in 127.0.0.1:3000 [::1]:3000 127.0.0.1:8080 [::1]:8080; do curl -gsS http://$at/page; done";
        assert_eq!(user.sh(fetch).await, "hello".repeat(4));
        assert!(world.host.connect((World::HOST, 3000)).await.is_err());

        let taken = user.run("--port 3000", "echo started").run().await;
        assert!(taken.code == 2 && taken.stderr.contains("--port OTHER:3000"), "{taken:?}");
    });
}

#[test]
fn a_tunnel_reaches_one_port_of_the_hosts_loopback_in_any_spelling() {
    in_world(async |world| {
        let user = User::new(world);
        let closed = world.host.listen((Ipv4Addr::LOCALHOST, 6379));
        for (address, port) in LOOPBACKS.into_iter().zip([5432, 5433]) {
            let database = world.host.listen((address, port));
            tokio::spawn(async move {
                while let Ok((mut stream, _)) = database.accept().await {
                    let first = stream.read_u8().await.unwrap();
                    stream.write_all(&[first, b'\n']).await.unwrap();
                }
            });
        }
        let script = "for at in localhost/5432 127.0.0.1/5432 ::1/5432 0.0.0.0/5432 localhost/5433 localhost/6379; do
            bash -c \"exec 3<>/dev/tcp/$at; printf a >&3; head -1 <&3\"; done; true";
        let flags =
            "--tunnel localhost:5432 --tunnel [::1]:5433 --tunnel *:6379 --audit audit.jsonl";
        assert_eq!(user.run(flags, script).ok().await, "a\n".repeat(5));
        assert_eq!(user.read("audit.jsonl").matches("\"tunnel\"").count(), 5);
        assert!(closed.into_std().unwrap().accept().is_err());
    });
}

#[test]
fn every_spelling_of_loopback_is_the_sandboxs_own() {
    in_world(async |world| {
        let user = User::new(world);
        user.write("page", "a");
        let names =
            "localhost 127.0.0.1 127.0.0.2 0.0.0.0 ::1 :: ip6-localhost app.localhost $(hostname)";
        let script = format!(
            "{}; for name in {names}; do
                bash -c \"exec 3<>/dev/tcp/$name/3000; printf 'GET /page HTTP/1.0\\r\\n\\r\\n' >&3; tail -c 1 <&3\"
             done",
            serve("::", 3000)
        );
        let output = user.run("", &script).run().await;
        assert_eq!(output.stdout, "a".repeat(9), "{output:?}");
        assert!(output.stderr.contains("Nothing used the network"), "{output:?}");
    });
}
