//! skopeo in a sandbox, and a real `docker-registry` with a token server of the test's.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use parking_lot::Mutex;

use super::*;
use crate::policy::manual::{REGISTRIES, blocks};
use crate::sandbox::user::User;

const PASSWORD: &str = "canary-pass+Zq7wK2mVd9XbR4tLc8Nf";
const REFRESH_TOKEN: &str = "canary-refresh-J3hYp6GsA1uE5oTiB0xD";
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
const LIMITS: &str = "registry = { repos = ['acme/**', 'library/*'], push = 'acme/${tenant}/*' }";

/// A registry that sends downloads of blobs on to `cdn`.
struct Registry {
    cdn: Origin,
    /// The secret part of each token that was issued.
    signatures: Arc<Mutex<Vec<String>>>,
    _process: Process,
}

impl Registry {
    async fn start(world: &World, host: &str, realm: &str, cdn: &str) -> Self {
        let (signer, signatures) = (world.ca.issue(&[realm]), Arc::new(Mutex::new(Vec::new())));
        let issued = signatures.clone();
        world.origin(&[realm], move |seen| log_in(seen, &signer, &issued)).await;
        let (address, identity) = (world.addresses(&[host]).v4, world.ca.issue(&[host]));
        let storage = world.dir.join("storage");
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": storage } },
            "middleware": { "storage": [
                { "name": "redirect", "options": { "baseurl": format!("https://{cdn}") } },
            ]},
            "http": { "addr": format!("{address}:443"), "tls": {
                "certificate": world.write("registry.crt", identity.cert),
                "key": world.write("registry.key", identity.key),
            }},
            "auth": { "token": {
                "realm": format!("https://{realm}/token"),
                "service": "registry",
                "issuer": "test",
                "rootcertbundle": world.dir.join("test-ca.crt"),
            }},
        });
        let mut serve = world.internet.command("docker-registry");
        let mut process =
            world.spawn(serve.arg("serve").arg(world.write("registry.yml", config.to_string())));
        process.until_listening(format!("{address}:443")).await;
        let blob = move |seen: &Seen| {
            respond(200, &[], std::fs::read(storage.join(&seen.uri.path()[1..])).unwrap())
        };
        Self { cdn: world.origin(&[cdn], blob).await, signatures, _process: process }
    }
}

/// Grants every scope to the right password or refresh token. It labels its JSON as text, as a Go
/// server does that sets no type.
fn log_in(seen: &Seen, signer: &Identity, issued: &Mutex<Vec<String>>) -> http::Response<Body> {
    let query = form_urlencoded::parse(seen.uri.query().unwrap_or_default().as_bytes());
    let fields = Vec::from_iter(query.chain(form_urlencoded::parse(&seen.body)));
    let has = |name: &str, value: &str| fields.contains(&(name.into(), value.into()));
    let basic = |user| format!("Basic {}", STANDARD.encode(format!("{user}:{PASSWORD}")));
    if !["ada", "acme"].into_iter().any(|user| seen.header("authorization") == Some(&basic(user)))
        && !has("password", PASSWORD)
        && !has("refresh_token", REFRESH_TOKEN)
    {
        return respond(401, &[], "{}");
    }
    let access = fields.iter().filter(|it| it.0 == "scope").map(|(_, scope)| {
        let parts = Vec::from_iter(scope.split([':', ',']));
        json!({ "type": parts[0], "name": parts[1], "actions": parts[2..] })
    });
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let der = |text: &str| pem::parse(text).unwrap().into_contents();
    let header = json!({ "alg": "ES384", "x5c": [STANDARD.encode(der(&signer.cert))] });
    let claims = json!({
        "iss": "test", "sub": "ada", "aud": "registry", "nbf": now - 60, "exp": now + 600,
        "access": Vec::from_iter(access),
    });
    let signed = [header, claims].map(|it| URL_SAFE_NO_PAD.encode(it.to_string())).join(".");
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, &der(&signer.key));
    let signature = key.unwrap().sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
    let signature = URL_SAFE_NO_PAD.encode(signature);
    let token = format!("{signed}.{signature}");
    issued.lock().push(signature);
    let tokens = json!({ "token": token, "access_token": token, "refresh_token": REFRESH_TOKEN });
    respond(200, &[("content-type", "text/plain; charset=utf-8")], tokens.to_string())
}

/// Writes an image to `box/image`, and gives its layer's digest.
fn write_image(world: &World) -> String {
    let blob = |kind: &str, content: &[u8]| {
        let hash = hex::encode(digest(&SHA256, content));
        world.write(format!("box/image/blobs/sha256/{hash}"), content);
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({ "mediaType": kind, "digest": format!("sha256:{hash}"), "size": content.len() })
    };
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    std::io::Write::write_all(&mut gzip, &vec![0; 3 << 20]).unwrap();
    let layer = blob("layer.v1.tar+gzip", &gzip.finish().unwrap());
    let config = blob("config.v1+json", br#"{"architecture":"amd64","os":"linux","token":"kept"}"#);
    let manifest = json!({ "schemaVersion": 2, "config": config, "layers": [layer] });
    let manifest = blob("manifest.v1+json", manifest.to_string().as_bytes());
    let index = json!({ "schemaVersion": 2, "manifests": [manifest] });
    world.write("box/image/index.json", index.to_string());
    world.write("box/image/oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
    layer["digest"].as_str().unwrap().to_owned()
}

/// `name` is the registry as skopeo is given it, and `hosts` are those of [`Registry::start`].
async fn push_and_pull(world: &World, service: &str, name: &str, hosts: [&str; 3]) {
    let [host, realm, cdn] = hosts;
    let _database = Database::new(world).await;
    let registry = Registry::start(world, host, realm, cdn).await;
    let layer = write_image(world);
    let config = format!(
        "[profile.default]\nservices = ['hub', 'hub.push']\n{service}\nsecret = 'env:PASSWORD'
         {LIMITS}\n{}",
        Database::FLEET
    );
    let env = [("PASSWORD", PASSWORD), ("POSTERN_LOG", "trace")];
    let (postern, sandbox) = (world.postern_with(&config, &env).await, world.sandbox().await);
    let new = json!({ "profile": "default", "vars": { "tenant": "ada" } });
    let session = postern.session_for(&sandbox, new).await;
    let shown = Mutex::new(String::new());
    let skopeo = async |line: &str| {
        let mut command = sandbox.command("skopeo");
        command.args(["--debug", "--insecure-policy"]).args(line.split(' '));
        command.env("REGISTRY_AUTH_FILE", world.dir.join("box/auth.json"));
        let output = command.run_with_input(session.placeholder("hub").as_bytes()).await;
        shown.lock().extend([&*output.stdout, &output.stderr]);
        output
    };

    skopeo(&format!("login -u ada --password-stdin {name}")).await.ok();
    skopeo(&format!("copy oci:box/image docker://{name}/acme/ada/app:1")).await.ok();
    skopeo(&format!("copy docker://{name}/acme/ada/app:1 oci:box/pulled")).await.ok();
    let blob = |image| world.dir.join(format!("box/{image}/blobs/{}", layer.replace(':', "/")));
    assert!(std::fs::read(blob("pulled")).unwrap() == std::fs::read(blob("image")).unwrap());
    assert!(
        skopeo(&format!("list-tags docker://{name}/acme/ada/app")).await.ok().contains("\"1\"")
    );
    assert_eq!(registry.cdn.last().header("authorization"), None);
    for (line, cause) in [
        (format!("copy oci:box/image docker://{name}/acme/bob/app:1"), "a change to the repo"),
        (format!("inspect docker://{name}/other/app:1"), "Postern refused this"),
        (format!("delete docker://{name}/acme/ada/app:1"), "hub.delete"),
    ] {
        let output = skopeo(&line).await;
        assert!(output.code != 0 && output.stderr.contains(cause), "{output:?}");
    }

    // The form in which containerd logs in. skopeo posts one for a refresh token.
    let client = sandbox.client(Way::Transparent);
    let post = async |query: &str, header: (&str, &str), form: String| {
        client.send(request(&format!("POST https://{realm}/token{query}"), &[header], form)).await
    };
    let scope = "scope=repository:acme/ada/copy:pull,push&scope=repository:acme/ada/app:pull";
    let own = format!("username=ada&{scope}&password={}", session.placeholder("hub"));
    let tokens = post("", FORM, own.clone()).await.expect(200);
    shown.lock().push_str(&tokens.text());
    let login = json!({ "auth": "YWRhOg==", "identitytoken": tokens.json()["refresh_token"] });
    world.write("box/auth.json", json!({ "auths": { name: login } }).to_string());
    skopeo(&format!("inspect --raw docker://{name}/acme/ada/app:1")).await.ok();
    for (query, form) in [
        ("", "username=eve&password=outsider".to_owned()),
        ("", format!("{own}&refresh_token=outsider")),
        ("?password=outsider", String::new()),
    ] {
        post(query, FORM, form).await.expect_refusal("foreign_credential");
    }
    post("", ("content-type", "multipart/form-data"), own).await.expect(400);

    let bearer = format!("Bearer {}", tokens.json()["access_token"].as_str().unwrap());
    for (from, status) in [("&from=acme/ada/app", 201), ("&from=other/app", 403), ("", 403)] {
        let line =
            format!("POST https://{host}/v2/acme/ada/copy/blobs/uploads/?mount={layer}{from}");
        client.send(request(&line, &[("authorization", &bearer)], "")).await.expect(status);
    }
    postern.audited(json!({ "mounted_from": "other/app", "decision": "deny" })).await;

    let mut all = shown.into_inner() + &postern.log() + &postern.metrics().await;
    all += &Database::dump(world).await;
    for path in ["events", "sessions", "secrets", "audit"] {
        all += &postern.admin("GET", &format!("/v1/{path}"), Value::Null).await.expect(200).text();
    }
    for folder in ["box", "home", "postern-0"] {
        let files = glob::glob(world.dir.join(folder).join("**/*").to_str().unwrap()).unwrap();
        let contents = files.flatten().filter(|it| it.is_file()).flat_map(std::fs::read);
        all.extend(contents.map(|it| String::from_utf8_lossy(&it).into_owned()));
    }
    let signatures = registry.signatures.lock().clone();
    assert!(signatures.len() > 5 && all.contains("pti_"));
    for secret in signatures.iter().map(String::as_str).chain([PASSWORD, REFRESH_TOKEN]) {
        assert!(!all.contains(secret), "{secret} has leaked");
    }
}

#[test]
fn skopeo_pushes_and_pulls_with_placeholders_at_a_private_registry() {
    in_world(async |world| {
        let service = "allow = 'GET,HEAD blobs.test'
            [service.hub]\npreset = 'registry'\nhosts = ['registry.test', 'login.test']";
        let hosts = ["registry.test", "login.test", "blobs.test"];
        push_and_pull(world, service, "registry.test", hosts).await;
    });
}

#[test]
fn skopeo_pushes_and_pulls_with_placeholders_under_docker_hubs_names() {
    in_world(async |world| {
        let hosts = ["registry-1.docker.io", "auth.docker.io", "production.cloudfront.docker.com"];
        push_and_pull(world, "[service.hub]\npreset = 'docker-hub'", "docker.io", hosts).await;
    });
}

#[test]
fn the_manuals_login_and_pull_work_in_a_run() {
    in_world(async |world| {
        let (realm, cdn) = ("auth.docker.io", "production.cloudflare.docker.com");
        let _registry = Registry::start(world, "registry-1.docker.io", realm, cdn).await;
        let (layer, user) = (write_image(world), User::new(world));
        user.sh("cp -r ../../box/image .").await;
        let run = async |config: &str, script: &str| {
            user.write("~/.config/postern/postern.toml", config);
            let mut run = user.run("", &format!("set -e\n{script}"));
            run.env("XDG_RUNTIME_DIR", world.dir.join("tmp"));
            run.env("DOCKERHUB_TOKEN", PASSWORD).ok().await
        };
        let (config, script) = (blocks(REGISTRIES, "toml")[0], blocks(REGISTRIES, "sh")[0]);
        let push = |to: &str| {
            format!(
                "{}\nskopeo copy oci:image docker://docker.io/{to}",
                script.lines().next().unwrap()
            )
        };
        run(&config.replace("scratch-${id}", "app"), &push("acme/app:1")).await;

        let shown = run(config, &format!("{script}env")).await;
        assert!(shown.contains("dckr_pat_") && !shown.contains(PASSWORD), "{shown}");
        assert!(user.path(&format!("app/blobs/{}", layer.replace(':', "/"))).exists());
    });
}

#[test]
fn a_token_that_is_the_password_in_base64_works_as_at_ghcr() {
    in_world(async |world| {
        let token = STANDARD.encode(PASSWORD);
        let text = json!({ "token": token }).to_string();
        let origin = world.origin(&["ghcr.io"], move |_| respond(200, &[], text.clone())).await;
        let config = "service.ghcr = { preset = 'ghcr', secret = 'env:PASSWORD' }
            profile.default.services = 'ghcr'";
        let postern = world.postern_with(config, &[("PASSWORD", PASSWORD)]).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let get = async |path: &str, key: String| {
            let call =
                request(&format!("GET https://ghcr.io{path}"), &[("authorization", &key)], "");
            postern.client(Way::Connect).session(&session).send(call).await.expect(200).json()
        };
        let issued = get("/token", session.bearer("ghcr")).await;
        let bearer = format!("Bearer {}", issued["token"].as_str().unwrap());
        let echoed = get("/v2/acme/app/manifests/1", bearer).await;
        assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {token}"));
        assert_eq!(echoed["token"], "*".repeat(token.len()));
    });
}
