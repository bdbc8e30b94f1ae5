//! Servers that must not get the password, or that give it back.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

/// Makes the answer to a client's message.
type Step = fn(&[u8]) -> Vec<u8>;

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn asks(kind: u8, data: &str) -> Vec<u8> {
    message(b'R', &[&[0, 0, 0, kind], data.as_bytes()].concat())
}

fn scram_challenge(first: &[u8], iterations: u32) -> Vec<u8> {
    let nonce = String::from_utf8_lossy(first).rsplit_once(",r=").unwrap().1.to_owned();
    asks(11, &format!("r={nonce}x,s=c2FsdA==,i={iterations}"))
}

/// The error that a client gets from such a server, and all that the server has read.
async fn log_in_to(
    world: &World,
    postern: &Postern,
    identity: Option<Identity>,
    steps: &[Step],
) -> (String, String) {
    let (read, steps) = (Arc::new(Mutex::new(Vec::new())), steps.to_vec());
    let kept = read.clone();
    let serve = move |mut stream: TcpStream| {
        let (identity, steps, read) = (identity.clone(), steps.clone(), kept.clone());
        async move {
            stream.read_exact(&mut [0; 8]).await.unwrap();
            stream.write_all(if identity.is_some() { b"S" } else { b"N" }).await.unwrap();
            let mut stream: Box<dyn Io> = match identity {
                Some(identity) => match identity.acceptor(&["postgresql"]).accept(stream).await {
                    Ok(secured) => Box::new(secured),
                    Err(_) => return,
                },
                None => Box::new(stream),
            };
            let (mut steps, mut buffer) = (steps.into_iter(), [0; 4096]);
            while let Ok(count @ 1..) = stream.read(&mut buffer).await {
                read.lock().extend(&buffer[..count]);
                let answer = steps.next().map(|step| step(&buffer[..count])).unwrap_or_default();
                stream.write_all(&answer).await.and(stream.flush().await).ok();
            }
        }
    };
    world.tcp_origin(&["db.test"], 5432, serve).await;
    let session = postern.session(json!({ "profile": "default" })).await;
    let client = postern.client(Way::Connect).session(&session);
    let error = error_of(log_in(&client, "agent", session.placeholder("db")).await);
    (error, String::from_utf8_lossy(&read.lock()).into())
}

fn taking(min_auth: &str) -> String {
    [HOLDS, SERVICE].concat().replace("'app' }", &format!("'app', min_auth = '{min_auth}' }}"))
}

async fn start(world: &World, config: &str) -> Postern {
    world.dns.set_ttl(0);
    world.write("agent.password", CANARY);
    world.postern_with(config, &[("POSTERN_LOG", "trace")]).await
}

#[test]
fn a_server_without_tls_or_with_a_wrong_certificate_gets_nothing() {
    in_world(async |world| {
        let postern = start(world, &taking("password")).await;
        for (identity, why) in [
            (None, "offers no TLS"),
            (Some(world.ca.issue(&["other.test"])), "cannot be verified"),
            (Some(TestCa::new("Unknown").issue(&["db.test"])), "cannot be verified"),
        ] {
            let (error, read) = log_in_to(world, &postern, identity, &[|_| asks(3, "")]).await;
            assert_has(&error, "08001 Postern refused this (upstream_certificate)");
            assert_has(&error, why);
            assert_eq!(read, "");
        }
    });
}

#[test]
fn a_server_cannot_weaken_or_skip_or_stall_the_login() {
    in_world(async |world| {
        let impatient = SERVICE.replace("[upstream]", "[upstream]\nconnect_timeout = '3s'");
        let postern = start(world, &[HOLDS, &impatient].concat()).await;
        let plus: Step = |_| asks(10, "SCRAM-SHA-256-PLUS\0\0");
        let challenge: Step = |first| scram_challenge(first, 1);
        let cases: [(&[Step], &str); 10] = [
            (&[|_| asks(3, "")], "min_auth = \"password\""),
            (&[|_| asks(5, "salt")], "min_auth = \"md5\""),
            (&[|_| asks(10, "SCRAM-SHA-256\0\0")], "min_auth = \"scram-sha-256\""),
            (&[|_| asks(0, "")], "asks for no password"),
            (&[|_| asks(7, "")], "GSSAPI"),
            (&[plus, |first| scram_challenge(first, u32::MAX)], "iteration count"),
            (&[plus, challenge, |_| asks(3, "")], "left the exchange"),
            (&[plus, challenge, |_| asks(12, "v=AAAA")], "verification error"),
            (&[|_| message(b'N', &[b'x'; 999]).repeat(99)], "too much"),
            (&[], "(upstream_timeout)"),
        ];
        for (steps, why) in cases {
            let identity = Some(world.ca.issue(&["db.test"]));
            let (error, read) = log_in_to(world, &postern, identity, steps).await;
            assert_has(&error, why);
            assert!(read.contains("agent") && !read.contains(CANARY) && !read.contains("md5"));
        }
    });
}

#[test]
fn a_password_in_a_servers_error_is_masked() {
    in_world(async |world| {
        let postern = start(world, &taking("password")).await;
        let echo: Step = |sent| message(b'E', &[b"C28P01\0Mwrong: ", &sent[5..], b"\0"].concat());
        let identity = Some(world.ca.issue(&["db.test"]));
        let (error, read) = log_in_to(world, &postern, identity, &[|_| asks(3, ""), echo]).await;
        assert_has(&read, CANARY);
        assert!(error.starts_with("28P01") && error.contains("wrong: ******"), "{error}");
        let line = postern.audited(json!({ "kind": "postgres" })).await;
        assert!(!format!("{error}{line}{}", postern.log()).contains(&CANARY[6..]));
    });
}

#[test]
fn a_real_server_takes_each_weaker_way_that_the_config_allows() {
    in_world(async |world| {
        let rig = Rig::start(world, &[HOLDS, SERVICE].concat()).await;
        let old = format!("SET password_encryption = md5; ALTER ROLE agent PASSWORD '{CANARY}';");
        for method in ["md5", "password"] {
            world.write("pg/pg_hba.conf", format!("hostssl all all all {method}\n"));
            as_owner(world, &format!("{old} SELECT pg_reload_conf()")).await;
            let wanted = format!("min_auth = \"{method}\"");
            let is_refused = async || rig.psql("", "SELECT 1").await.stderr.contains(&wanted);
            eventually("the refusal", is_refused).await;
            rig.postern.reload(&taking(method)).await.expect(200);
            assert_eq!(current_user(&rig.log_in().await.unwrap()).await, "agent");
        }
        rig.assert_hidden(CANARY);
    });
}
