//! Certificates and TLS settings from `openssl`, as people make them.

use super::*;

async fn openssl(world: &World, line: &str) {
    world.command("openssl").args(line.split_whitespace()).ok().await;
}

/// Makes `NAME.pem` and `NAME.key`, signed by `ISSUER.pem`.
async fn issue(world: &World, name: &str, issuer: &str, extensions: &str) {
    let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
    openssl(world, &format!("req {key} -subj /CN={name} -out request.pem")).await;
    world.write("extensions", extensions);
    let file = if extensions.is_empty() { "" } else { "-extfile extensions" };
    let signer = format!("-CA {issuer}.pem -CAkey {issuer}.key");
    openssl(world, &format!("x509 -req -in request.pem {signer} {file} -out {name}.pem")).await;
}

async fn self_signed(world: &World, name: &str, options: &str) {
    let files = format!("-keyout {name}.key -out {name}.pem");
    openssl(world, &format!("req -x509 -nodes -subj /CN={name} {files} {options}")).await;
}

/// `openssl s_server` at new addresses for `host`, with the certificate `NAME.pem`.
async fn serve(world: &World, host: &str, name: &str, options: &str) -> (Process, String) {
    let address = format!("{}:443", world.addresses(&[host]).v4);
    let line =
        format!("s_server -www -accept {address} -cert {name}.pem -key {name}.key {options}");
    let mut server = world.spawn(world.internet.command("openssl").args(line.split_whitespace()));
    server.until_listening(&address).await;
    (server, address)
}

fn trusting(roots: &[&str]) -> String {
    let roots: Vec<_> = roots.iter().map(|name| format!("../{name}.pem")).collect();
    format!("allow = [\"*.test\"]\n[upstream]\nextra_roots = {roots:?}\n")
}

async fn get(scene: &Scene, host: &str) -> Reply {
    scene.client(Way::Connect).http2(true).get(&format!("https://{host}/")).await
}

#[test]
fn a_self_signed_certificate_in_extra_roots_is_trusted_for_its_name() {
    in_world(async |world| {
        self_signed(world, "plain.test", "").await;
        self_signed(world, "named", "-addext subjectAltName=DNS:named.test").await;
        let _servers = [
            serve(world, "plain.test", "plain.test", "").await,
            serve(world, "named.test", "named", "-tls1_2").await,
            serve(world, "other.test", "plain.test", "").await,
        ];
        let scene = Scene::new(world, "allow = [\"*.test\"]").await;
        let reply = get(&scene, "plain.test").await.expect_refusal("upstream_certificate");
        assert!(fix_of(&reply, "does not lead to a trusted CA").contains("`extra_roots`"));

        scene.reload(&trusting(&["plain.test", "named"])).await;
        get(&scene, "plain.test").await.expect(200);
        get(&scene, "named.test").await.expect(200);
        fix_of(&get(&scene, "other.test").await.expect(502), "is for another name");
        // The same name on another key is an impostor.
        let options = "-subj /CN=named -addext subjectAltName=DNS:impostor.test";
        self_signed(world, "impostor", options).await;
        let _impostor = serve(world, "impostor.test", "impostor", "").await;
        let reply = get(&scene, "impostor.test").await;
        reply.expect_refusal("upstream_certificate");
    });
}

#[test]
fn a_private_cas_certificate_may_have_only_a_common_name() {
    in_world(async |world| {
        self_signed(world, "root", "").await;
        self_signed(world, "stranger", "").await;
        self_signed(world, "bounded", "-addext nameConstraints=permitted;DNS:corp.test").await;
        let scene = Scene::new(world, &trusting(&["root", "bounded"])).await;
        for (host, issuer, extensions, options, status) in [
            ("v1.test", "root", "", "", 200),
            ("v1-tls12.test", "root", "", "-tls1_2", 200),
            ("v3.test", "root", "basicConstraints=CA:FALSE", "", 200),
            ("stranger.test", "stranger", "", "", 502),
            ("bounded.test", "bounded", "", "", 502),
            ("bounded-v3.test", "bounded", "basicConstraints=CA:FALSE", "", 502),
            ("client.test", "root", "extendedKeyUsage=clientAuth", "", 502),
            ("elsewhere.test", "root", "subjectAltName=DNS:a.test", "", 502),
        ] {
            issue(world, host, issuer, extensions).await;
            let _server = serve(world, host, host, options).await;
            let reply = get(&scene, host).await;
            assert_eq!(reply.status, status, "{host}: {}", reply.text());
        }
    });
}

#[test]
fn a_missing_intermediate_is_downloaded_and_never_trusted_for_itself() {
    in_world(async |world| {
        self_signed(world, "root", "").await;
        self_signed(world, "stranger", "").await;
        issue(world, "middle", "root", "basicConstraints=CA:TRUE").await;
        for name in ["middle", "stranger"] {
            openssl(world, &format!("x509 -in {name}.pem -outform der -out {name}.der")).await;
        }
        let dir = world.dir.clone();
        let file = move |seen: &Seen| {
            respond(200, &[], std::fs::read(dir.join(&seen.target()[1..])).unwrap())
        };
        let issuers = world.origin(&["ca.example"], file).await;
        let inside = world.host.listen(([127, 0, 0, 1], 80));
        let private = "private_hosts = [\"127.0.0.1\"]";
        let config = format!("{}{private}", trusting(&["root"]));
        let scene = Scene::new(world, &config).await;
        for (host, issuer, place, status) in [
            ("unallowed.test", "middle", "ca.example", 502),
            ("a.test", "middle", "ca.example", 200),
            ("b.test", "middle", "ca.example", 200),
            ("c.test", "stranger", "ca.example", 502),
            ("d.test", "middle", "127.0.0.1", 502),
        ] {
            let extensions = format!(
                "subjectAltName=DNS:{host}\nauthorityInfoAccess=caIssuers;URI:http://{place}/{issuer}.der"
            );
            issue(world, host, issuer, &extensions).await;
            let _server = serve(world, host, host, "").await;
            let reply = get(&scene, host).await.expect(status);
            if host == "unallowed.test" {
                assert!(!world.dns.queries().iter().any(|name| name.contains("ca.example")));
                scene.postern.audited(json!({ "host": "ca.example", "decision": "deny" })).await;
                let fix = fix_of(&reply, "does not lead to a trusted CA");
                let rule = fix.split('"').nth(1).unwrap();
                scene.reload(&config.replace("allow = [", &format!("allow = [{rule:?}, "))).await;
            }
        }
        scene.postern.audited(json!({ "host": "ca.example", "status": 200 })).await;
        let downloads = issuers.seen().iter().filter(|it| it.target() == "/middle.der").count();
        assert_eq!(downloads, 1);
        assert!(futures_util::FutureExt::now_or_never(inside.accept()).is_none());
    });
}

#[test]
fn tls_that_postern_lacks_is_refused_with_its_cause_and_a_tunnel_gets_through() {
    in_world(async |world| {
        self_signed(
            world,
            "old",
            "-addext subjectAltName=DNS:cbc.test,DNS:v10.test,DNS:mutual.test",
        )
        .await;
        let (scene, trusted) = (Scene::new(world, "").await, trusting(&["old"]));
        let weak = "DEFAULT@SECLEVEL=0";
        for (host, server, client, cause) in [
            ("cbc.test", "-tls1_2 -cipher ECDHE-RSA-AES128-SHA".into(), String::new(), "AES-GCM"),
            (
                "v10.test",
                format!("-tls1 -cipher {weak}"),
                format!("--tlsv1.0 --ciphers {weak}"),
                "TLS 1.2",
            ),
            (
                "mutual.test",
                "-Verify 1".into(),
                "--cert old.pem --key old.key".into(),
                "client certificate",
            ),
        ] {
            let _server = serve(world, host, "old", &server).await;
            scene.reload(&trusted).await;
            let rule = tunnel_rule(&fix_of(&get(&scene, host).await.expect(502), cause));
            scene.reload(&format!("{rule}{trusted}")).await;
            let mut curl = scene.sandbox.command("curl");
            curl.args(["-fsS", "--cacert", "old.pem"]).args(client.split_whitespace());
            curl.arg(format!("https://{host}/")).ok().await;
        }
    });
}

#[test]
fn a_service_with_only_cbc_suites_is_reached_through_a_reverse_proxy() {
    in_world(async |world| {
        self_signed(world, "api.test", "").await;
        let cbc = "-tls1_2 -cipher ECDHE-RSA-AES128-SHA";
        let (_server, address) = serve(world, "api.test", "api.test", cbc).await;
        let scene = Scene::new(world, "").await;
        let call = async || {
            scene.client(Way::Transparent).send(scene.keyed("GET https://api.test/", "")).await
        };
        assert!(fix_of(&call().await.expect(502), "AES-GCM").contains("reverse proxy"));
        let (_nginx, at) =
            nginx(world, &[], &format!("location / {{ proxy_pass https://{address}; }}")).await;
        scene.reload(&format!("[upstream.connect_to]\n\"api.test\" = \"{}\"", at.v4)).await;
        assert!(call().await.expect(200).text().contains("AES128-SHA"));
    });
}
