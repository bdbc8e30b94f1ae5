use super::*;

#[test]
fn a_file_is_rotated_without_a_restart_and_its_old_value_stays_scrubbed() {
    in_world(async |world| {
        let path = world.write("keys/acme", "\u{feff}first-key-0123456789\r\n");
        let rig =
            Rig::start(world, "secret = \"file:../keys/{tenant}\"\n[vault]\nrefresh = \"1s\"", &[])
                .await;
        assert_eq!(rig.key().await.unwrap(), "first-key-0123456789");
        world.write("keys/acme", "second-key-0123456789");
        rig.until_key(Some("second-key-0123456789")).await;
        rig.assert_scrubbed("first-key-0123456789").await;

        std::fs::remove_file(path).unwrap();
        rig.until_missing().await;
        rig.until_logged("keys/acme: No such file").await;
        let keyless = request("POST https://api.test/", &[], "second-key-0123456789");
        let echoed = rig.postern.client(Way::Connect).session(&rig.session).send(keyless).await;
        assert_eq!(echoed.expect(200).json()["body"], "*".repeat(21));
        world.write("keys/acme", "two\nlines");
        rig.until_logged("a key is one line of text").await;
        world.write("keys/acme", "third-key-0123456789");
        rig.until_key(Some("third-key-0123456789")).await;
        rig.assert_scrubbed("second-key-0123456789").await;
        rig.assert_hidden(&["-key-0123456789"]).await;
    });
}

#[test]
fn half_a_key_is_never_sent() {
    in_world(async |world| {
        let path = world.write("key", "first-key-0123456789");
        let rig =
            Rig::start(world, "secret = \"file:../key\"\n[vault]\nrefresh = \"1s\"", &[]).await;
        assert_eq!(rig.key().await.unwrap(), "first-key-0123456789");
        let mut writer = std::fs::File::create(path).unwrap();
        std::io::Write::write_all(&mut writer, b"second-key-").unwrap();
        rig.until_logged("still open for writing").await;
        assert_eq!(rig.key().await.unwrap(), "first-key-0123456789");
        std::io::Write::write_all(&mut writer, b"0123456789").unwrap();
        drop(writer);
        rig.until_key(Some("second-key-0123456789")).await;
    });
}

#[test]
fn a_missing_variable_is_named_to_the_operator_alone() {
    in_world(async |world| {
        let rig = Rig::start(world, "secret = \"env:ABSENT_KEY\"", &[]).await;
        let reply = rig.send_as(&rig.session, "").await.expect_refusal("secret_unavailable");
        assert!(!reply.text().contains("ABSENT_KEY") && rig.origin.seen().is_empty());
        rig.until_logged("env:ABSENT_KEY: the variable is not set").await;
    });
}

#[test]
fn a_tenant_without_a_secret_is_not_told_to_try_again() {
    in_world(async |world| {
        let rig = Rig::start(world, "secret = 'env:KEY_{tenant}'", &[]).await;
        rig.send_as(&rig.session, "").await.expect(403).expect_refusal("no_credential");
        let client = "oauth2 = { token_url = 'https://auth.test/', client_id = 'a' }";
        rig.postern
            .reload(&config(&format!("secret = 'env:A_{{tenant}}'\n{client}")))
            .await
            .expect(200);
        rig.send_as(&rig.session, "").await.expect(403).expect_refusal("no_credential");
        let metrics = rig.postern.metrics().await;
        assert!(metrics.contains("postern_secrets{state=\"unavailable\"} 0"), "{metrics}");
        rig.postern.reload(&config("secret = 'file:../keys/{tenant}'")).await.expect(200);
        rig.send_as(&rig.session, "").await.expect(403).expect_refusal("no_credential");
        world.write("keys/acme", "late-key-0123456789");
        eventually("the key", async || rig.send_as(&rig.session, "").await.status == 200).await;
    });
}

#[test]
fn debug_events_trace_the_upstream_without_a_secret_a_query_or_a_header() {
    in_world(async |world| {
        let env = [("KEY", "debug-key-0123456789")];
        let rig = Rig::start(world, "secret = \"env:KEY\"", &env).await;
        let client = rig.postern.client(Way::Connect).session(&rig.session);
        let mut connection = client.connect("https://api.test/").await.unwrap();
        let bearer = rig.session.bearer("api");
        for _ in 0..2 {
            let headers = [("authorization", &*bearer), ("x-note", "header-canary")];
            let get = request("GET https://api.test/?q=query-canary", &headers, "");
            Reply::read(connection.open(get).await.unwrap()).await.unwrap().expect(200);
        }
        assert_eq!(rig.origin.last().header("authorization"), Some("Bearer debug-key-0123456789"));
        let log = rig.postern.log();
        for event in ["DNS lookup succeeded", "dialling", "opened a new", "reusing an idle"] {
            assert!(log.contains(event), "{event}: {log}");
        }
        assert!(!log.contains("-canary") && !log.contains("debug-key"), "{log}");
    });
}

#[test]
fn an_upgrade_takes_over_only_once_it_has_the_secrets_that_are_in_use() {
    in_world(async |world| {
        world.write("key", "value-0");
        let rig = Rig::start(world, "secret = 'file:../key'\n[vault]\nrefresh = '1h'", &[]).await;
        assert_eq!(rig.key().await.unwrap(), "value-0");
        std::fs::remove_file(world.dir.join("key")).unwrap();
        let refused = rig.postern.cli(&["upgrade"]).await;
        assert!(refused.code == 2 && refused.stderr.contains("service `api`"), "{refused:?}");
        assert_eq!(rig.key().await.unwrap(), "value-0");

        world.write("key", "value-1");
        rig.postern.upgrade().await;
        std::fs::remove_file(world.dir.join("key")).unwrap();
        assert_eq!(rig.key().await.unwrap(), "value-1");
    });
}
