//! Making sandboxes trust the CA.

use std::fs;

use crate::support::*;

const POLICY: &str = "[profile.default]\nallow = ['api.test']";

async fn curl(sandbox: &Sandbox, flags: &[&str]) -> Output {
    let mut curl = std::ops::Deref::deref(sandbox).command("curl");
    curl.args(["-sS", "https://api.test/"]).args(flags).run().await
}

#[test]
fn the_command_and_its_script_make_the_system_trust_the_ca_however_the_file_was_saved() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let postern = world.postern(POLICY).await;
        let sandbox = world.sandbox().await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        // The test has its own mounts, so the machine's stores stay as they are.
        for folder in ["/etc/ssl/certs", "/usr/local/share", "/etc/ca-certificates"] {
            world.command("mount").args(["-t", "tmpfs", "tmpfs", folder]).ok().await;
        }
        world.write("empty.conf", "");
        let no_public_roots = ["--bind", "empty.conf", "/etc/ca-certificates.conf"];
        world.command("mount").args(no_public_roots).ok().await;
        assert_ne!(curl(&sandbox, &[]).await.code, 0);

        let pem = postern.ca_pem();
        world.write("trust.sh", world.command(POSTERN).args(["ca", "script"]).ok().await);
        let ways = [(POSTERN, &["ca", "trust"][..]), ("sh", &["trust.sh"])];
        let files = [format!("\u{feff}{}", pem.trim().replace('\n', "\r\n")), pem.clone()];
        for ((program, first), saved) in ways.into_iter().zip(files) {
            world.write("ca.crt", saved);
            world.command(program).args(first).args(["ca.crt", "system"]).ok().await;
            assert_eq!(fs::read_to_string("/etc/ssl/certs/ca-certificates.crt").unwrap(), pem);
            assert_eq!(curl(&sandbox, &[]).await.ok(), "ok");
        }
        let mut with_key = world.command(POSTERN);
        let with_key = with_key.args(["ca", "trust"]).arg(postern.dir.join("state/ca.key"));
        let with_key = with_key.run().await;
        assert!(with_key.code == 2 && with_key.stderr.contains("private key"), "{with_key:?}");
    });
}

#[test]
fn with_an_imported_intermediate_the_companys_root_is_enough() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let make = "openssl req -x509 -nodes -newkey rsa:2048 -days 90 \
            -addext basicConstraints=critical,CA:true -addext keyUsage=critical,keyCertSign";
        let script = format!(
            "{make} -subj /CN=Root -keyout root.key -out root.crt
             {make} -subj /CN=Egress -keyout ca.key -out ca.crt -CA root.crt -CAkey root.key"
        );
        world.command("sh").args(["-ec", &script]).ok().await;
        let ca = "[ca]\ncert = 'file:../ca.crt'\nkey = 'file:../ca.key'";
        let postern = world.postern(&format!("{ca}\n{POLICY}")).await;
        let sandbox = world.sandbox().await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        assert_eq!(curl(&sandbox, &["--cacert", "root.crt"]).await.ok(), "ok");
        assert!(!postern.dir.join("state/ca.key").exists());
    });
}
