//! What a sandbox gets, and what it is refused.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[test]
fn a_sandbox_queries_a_database_and_never_has_its_password() {
    in_world(async |world| {
        let service = SERVICE.replace("'app' }", "'app', url_env = 'APP_URL' }");
        let rig = Rig::start(world, &[HOLDS, &service].concat()).await;
        let who =
            "SELECT user, current_database(), ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        let url = rig.session.json["env"]["APP_URL"].as_str().unwrap();
        assert_eq!(rig.session.json["env"]["DATABASE_URL"], url);
        for settings in ["sslmode=disable", "sslmode=verify-full channel_binding=require", url] {
            assert_eq!(rig.psql(settings, who).await.ok(), "agent|app|t\n", "{settings}");
        }
        let own = "options='-c search_path=a,b' application_name=job";
        let shown = "SELECT current_setting('search_path'), current_setting('application_name')";
        assert_eq!(rig.psql(own, shown).await.ok(), "a,b|job\n");

        let password = rig.session.placeholder("db");
        let by = |way| rig.sandbox.client(way).session(&rig.session);
        for client in [by(Way::Connect), by(Way::Socks), by(Way::Socks).at([11, 9, 9, 9])] {
            assert_eq!(
                current_user(&log_in(&client, "agent", password).await.unwrap()).await,
                "agent"
            );
        }

        // The password starts with `I`, as ReadyForQuery ends, and that must not be held back.
        let stored = format!("SELECT repeat('{CANARY} ', 50000)");
        let masked = format!("{} ", "*".repeat(CANARY.len())).repeat(50000);
        assert!(rig.psql("", &stored).await.ok() == masked + "\n");

        let fields = json!({
            "kind": "postgres", "via": "transparent", "host": "db.test", "port": 5432, "user": "agent",
            "database": "app", "service": "db", "operation": "login", "decision": "allow", "error": null,
        });
        let line = rig.postern.audited(fields).await;
        assert!(
            line["bytes_sent"].as_u64() > Some(50) && line["bytes_received"].as_u64() > Some(50)
        );
        eventually("the usage", async || rig.postern.usage(&rig.session).await["requests"] == 8)
            .await;
        assert_has(
            &rig.postern.cli(&["tail", "-n", "20", "--no-follow"]).await.ok(),
            "db.test:5432/app",
        );
        rig.assert_hidden(CANARY);
    });
}

#[test]
fn after_a_rotation_each_connection_masks_the_long_password_and_not_the_short_one() {
    in_world(async |world| {
        let set_password = async |password: &str| {
            as_owner(world, &format!("ALTER ROLE agent PASSWORD '{password}'")).await;
            world.write("agent.password", password);
        };
        let database = database(world).await;
        set_password("postgres").await;
        let config = ["vault.refresh = '1s'\n", HOLDS, SERVICE].concat();
        let rig = Rig::on(world, database, &config).await;
        let before = rig.log_in().await.unwrap();
        set_password(CANARY).await;
        let (select, masked) = (
            format!("SELECT 'postgres {CANARY}'"),
            format!("postgres {}", "*".repeat(CANARY.len())),
        );
        eventually("the mask", async || {
            before.query_one(&select, &[]).await.unwrap().get::<_, String>(0) == masked
        })
        .await;
        assert_eq!(rig.psql("", &select).await.ok().trim(), masked);

        let moved = "Mv3-another-source-Qp81";
        as_owner(world, &format!("ALTER ROLE agent PASSWORD '{moved}'")).await;
        world.write("moved.password", moved);
        let config = std::fs::read_to_string(rig.postern.config_path()).unwrap();
        rig.postern.reload(&config.replace("agent.password", "moved.password")).await.expect(200);
        rig.log_in().await.unwrap();
        let row = before.query_one(&format!("SELECT '{moved}'"), &[]).await.unwrap();
        assert_eq!(row.get::<_, String>(0), "*".repeat(moved.len()));
    });
}

#[test]
fn a_refused_login_is_a_postgresql_error_that_says_why() {
    in_world(async |world| {
        let unheld = "[service.admin]
            hosts = 'db.test'
            secret = 'file:../database.password'
            postgres = { user = 'postern', database = 'app' }";
        let rig =
            Rig::start(world, &[HOLDS, "max_connections = 2\n", SERVICE, unheld].concat()).await;
        let stranger = rig.postern.session(json!({ "profile": "default" })).await;
        for (settings, why) in [
            (
                &*format!("password={}", stranger.placeholder("db")),
                "not this session's placeholder",
            ),
            (&format!("password={CANARY}"), "(foreign_credential)"),
            ("user=postern", "is the service `admin`, which this session does not hold"),
            ("user=nobody", "only as \"agent\" in the database \"app\""),
            ("dbname=postgres", "(not_allowed)"),
            ("options='-c role=other'", "`role` cannot be set at start-up"),
            ("options=--session-authorization=postern", "`session_authorization` cannot"),
            ("replication=database", "`replication` cannot"),
            ("host=elsewhere.test", "no rule allows a connection to HOST:5432"),
            ("port=5433", "no rule allows a connection to db.test:5433"),
        ] {
            let output = rig.psql(&format!("sslmode=require {settings}"), "SELECT 1").await;
            assert_has(&output.stderr, "FATAL:  Postern refused this");
            assert_has(&output.stderr, why);
        }
        assert_eq!(world.dns.queries(), [""; 0], "nothing is looked up for a refused login");

        let client = rig.sandbox.client(Way::Transparent);
        assert_has(&error_of(log_in(&client, "agent", "wrong").await), "28P01 ");
        let bad_setting = rig.psql("options='-c work_mem=much'", "SELECT 1").await;
        assert_has(&bad_setting.stderr, "invalid value for parameter \"work_mem\"");
        let mut open = Vec::new();
        while open.len() < 2 {
            open.push(eventually("room", async || rig.log_in().await.ok()).await);
        }
        assert_has(&error_of(rig.log_in().await), "53300 Postern refused this (rate_limited)");
        drop(open);

        let public_only = [HOLDS, SERVICE].concat().replace("private_hosts = ['db.test']", "");
        rig.postern.reload(&public_only).await.expect(200);
        assert_has(&error_of(rig.log_in().await), "add \"db.test\" to `private_hosts`");
        rig.postern.reload(&["deny = ['db.test']\n", HOLDS, SERVICE].concat()).await.expect(200);
        assert_has(&error_of(rig.log_in().await), "28000 Postern refused this (denied)");
        rig.assert_hidden(CANARY);
    });
}

#[test]
fn a_malformed_or_stalled_start_up_gets_an_error() {
    in_world(async |world| {
        let postern = world.postern(&[HOLDS, SERVICE].concat()).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session);
        let gss = b"\0\0\0\x08\x04\xd2\x16\x30";
        let login = b"\0\0\0\x21\0\x03\x27\x0fuser\0agent\0database\0app\0\0";
        let cases: [(&[u8], &str); 7] = [
            (b"GET / HTTP/1.1\r\n\r\n", "not a PostgreSQL start-up"),
            (b"\0\0\0\x08\0\x02\0\0", "protocol 2.0 is not supported"),
            (b"\0\0\0\x0d\0\x03\0\0user\0", "do not end as they should"),
            (&[*gss, *gss].concat(), "encryption is asked for twice"),
            (&[&login[..], b"Q\0\0\0\x05\0"].concat(), "has no password"),
            (&login[..20], "start-up stalled"),
            (&[&gss[..], login].concat(), "Nv\0\0\0\x0c\0\x03\0\x02\0\0\0\0R"),
        ];
        let tries = cases.map(async |(sent, wanted)| {
            let (mut stream, mut answer) = (client.stream(URL).await.unwrap(), Vec::new());
            stream.write_all(sent).await.unwrap();
            stream.read_to_end(&mut answer).await.unwrap();
            let answer = String::from_utf8_lossy(&answer);
            assert_has(&answer, wanted);
            assert_has(&answer, "\0C08P01\0");
        });
        soon("the errors", futures_util::future::join_all(tries)).await;
        postern.audited(json!({ "kind": "postgres", "code": "bad_request", "user": null })).await;
    });
}

#[test]
fn a_databases_password_goes_into_no_http_request() {
    in_world(async |world| {
        let origin = world.origin(&["db.test"], echo).await;
        world.write("agent.password", CANARY);
        let service = SERVICE.replace("\n    hosts = ['db.test']", "\nhosts = ['db.test:443']");
        for (config, is_web) in [(SERVICE, true), (&*service, false)] {
            let postern = world.postern(&[HOLDS, "allow = ['db.test']\n", config].concat()).await;
            let session = postern.session(json!({ "profile": "default" })).await;
            let call =
                || request("GET https://db.test/", &[("authorization", &session.bearer("db"))], "");
            let direct = postern.client(Way::Connect).session(&session).try_send(call()).await;
            assert_eq!(direct.is_ok_and(|reply| reply.status == 200), is_web);
            postern.client(Way::Gateway("db")).session(&session).send(call()).await;
        }
        let sent =
            origin.seen().into_iter().filter_map(|it| Some(it.header("authorization")?.to_owned()));
        assert!(!sent.collect::<String>().contains(CANARY));
    });
}

#[test]
fn a_login_is_granted_and_is_cut_with_its_query_when_that_goes() {
    in_world(async |world| {
        let grantable = "[profile.default]\ngrantable.services = ['db']\n";
        let rig = Rig::start(world, &[grantable, SERVICE].concat()).await;
        assert_has(&error_of(rig.log_in().await), "does not hold");
        let refused = rig.postern.audited(json!({ "kind": "postgres", "decision": "deny" })).await;
        assert_has(refused["fix"].as_str().unwrap(), "--service 'db.login'");

        let grants = format!("/v1/sessions/{}/grants", rig.session.id);
        let once = json!({ "service": "db", "uses": 1 });
        let grant = rig.postern.admin("POST", &grants, once).await.expect(201).json();
        let connection = rig.log_in().await.unwrap();
        assert_has(&error_of(rig.log_in().await), "does not hold");

        // The grant is used up, and still covers the cancelling of its connection's query.
        let (outcome, ()) = tokio::join!(connection.batch_execute("SELECT pg_sleep(600)"), async {
            until_running(world, 1).await;
            let stream = rig.sandbox.client(Way::Transparent).stream(URL).await.unwrap();
            connection.cancel_token().cancel_query_raw(stream, NoTls).await.unwrap();
        });
        assert_has(&error_of(outcome), "57014 ");

        let (outcome, ()) = tokio::join!(connection.batch_execute("SELECT pg_sleep(600)"), async {
            until_running(world, 1).await;
            let path = format!("{grants}/{}", grant["id"].as_str().unwrap());
            assert!(rig.postern.admin("DELETE", &path, Value::Null).await.status < 300);
        });
        assert!(outcome.unwrap_err().as_db_error().is_none());
        until_running(world, 0).await;
        rig.postern.audited(json!({ "kind": "postgres", "error": "revoked" })).await;
    });
}

#[test]
fn a_reload_cuts_only_the_logins_that_it_no_longer_allows() {
    in_world(async |world| {
        let config = [HOLDS, SERVICE].concat();
        let rig = Rig::start(world, &config).await;
        let connection = rig.log_in().await.unwrap();
        // A wide tunnel does not take a database from a profile that has its service.
        rig.postern
            .reload(&[HOLDS, "tunnel = ['*.test:5432']\n", SERVICE].concat())
            .await
            .expect(200);
        assert_eq!(
            current_user(&connection).await,
            current_user(&rig.log_in().await.unwrap()).await
        );

        let tunnel_only = ["[profile.default]\ntunnel = ['db.test:5432']\n", SERVICE].concat();
        rig.postern.reload(&tunnel_only).await.expect(200);
        eventually("the cut", async || connection.is_closed()).await;
        let mut psql = rig.sandbox.command("psql");
        psql.args(["-Atc", "SELECT user", &format!("postgres://agent:{CANARY}@db.test/app")]);
        assert_eq!(psql.ok().await, "agent\n");
    });
}
