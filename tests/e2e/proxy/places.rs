//! Credentials in a path, and in a field of a body.

use super::*;

const SERVICES: &str = r#"
allow = ["bot.test", "form.test"]
deny = ["bot.test/bot*/logOut"]

[profile.places]
extends = "default"
services = ["bot", "form"]
max_memory = "16 MiB"

[service.bot]
hosts = ["bot.test"]
secret = "env:API_KEY"
credential = ["/bot{}/", "/file/bot{}/"]
placeholder_shape = "1234:{35}"
operations.send = "POST /bot{token}/sendMessage"
operations.file = "GET /file/bot{token}/**"

[service.form]
hosts = ["form.test"]
secret = "env:API_KEY"
credential = [{ field = "token", operations = ["send"] }, { field = "/auth/key", operations = "find" }]
operations = { send = "POST /send", find = "POST /find", note = "POST /note" }
"#;
const IN_PATH: &str = "sk-live%2FCanary%2B9f3aB7c1D2e4F6a8%3D";
const FORM: [(&str, &str); 1] = [("content-type", "application/x-www-form-urlencoded")];
const JSON: [(&str, &str); 1] = [("content-type", "application/json")];

async fn scene(world: &World) -> Scene {
    let env = [("API_KEY", SECRET), ("POSTERN_LOG", "trace")];
    let postern = world.postern_with(&format!("{CONFIG}{SERVICES}"), &env).await;
    let sandbox = world.sandbox().await;
    let session = postern.session_for(&sandbox, json!({ "profile": "places" })).await;
    Scene { postern, sandbox, session }
}

async fn call(scene: &Scene, body: Value) -> Reply {
    let url = format!("POST http://{}/api/proxy", scene.postern.address("proxy"));
    let token = format!("Bearer {}", scene.session.token);
    let call = request(&url, &[("authorization", &token)], body.to_string());
    scene.client(Way::Transparent).send(call).await
}

async fn assert_recorded_nowhere(scene: &Scene, texts: &[&str]) {
    let mut all = scene.postern.log() + &scene.postern.metrics().await;
    for path in ["audit", "events", "sessions"] {
        all += &scene.postern.admin("GET", &format!("/v1/{path}"), Value::Null).await.text();
    }
    let files = glob::glob(scene.postern.dir.join("**/*").to_str().unwrap()).unwrap().flatten();
    all.extend(files.flat_map(std::fs::read).map(|it| String::from_utf8_lossy(&it).into_owned()));
    texts.iter().for_each(|text| assert!(!all.contains(text), "{text} has leaked"));
}

#[test]
fn a_secret_in_a_path_reaches_its_service_and_no_record_or_response() {
    in_world(async |world| {
        let redirect = |seen: &Seen| {
            respond(307, &[("location", seen.target())], format!("no {} here", seen.target()))
        };
        let origin = world.origin(&["bot.test"], redirect).await;
        let scene = scene(world).await;
        let held = scene.session.placeholder("bot");
        for client in scene.clients(&[Way::Transparent, Way::Connect, Way::Gateway("bot")]) {
            let line = format!("POST https://bot.test/bot{held}/sendMessage?a=1");
            let reply = client.send(request(&line, &[], "")).await.expect(307);
            assert_eq!(origin.last().target(), format!("/bot{IN_PATH}/sendMessage?a=1"));
            let shown = format!("{:?} {}", reply.headers, reply.text());
            assert!(shown.matches("/bot***").count() == 2 && !shown.contains("Canary"), "{shown}");
        }
        let client = scene.client(Way::Connect);
        let encoded = held.replace(':', "%3A");
        client.get(&format!("https://bot.test/file/bot{encoded}/botX{held}")).await.expect(307);
        assert_eq!(origin.last().target(), format!("/file/bot{IN_PATH}/botX{held}"));
        call(&scene, json!({ "service": "bot", "method": "send" })).await.expect(307);
        assert_eq!(origin.last().target(), format!("/bot{IN_PATH}/sendMessage"));

        let sent = origin.seen().len();
        for (path, code) in [
            ("/bot9:Outsider/sendMessage", "foreign_credential"),
            ("/%62OT9:Outsider/sendMessage", "foreign_credential"),
            ("/file%2fbot9:Outsider/a", "foreign_credential"),
            ("/bot9:Outsider/logOut", "denied"),
            ("/bot{}/getMe", "not_allowed"),
            ("/bot{}%2f..%2fbot9/sendMessage", "bad_request"),
            ("/a/../bot9/sendMessage", "bad_request"),
        ] {
            let line = format!("POST https://bot.test{}", path.replace("{}", held));
            let refused = client.send(request(&line, &[], "")).await.expect_refusal(code);
            assert!(!refused.text().contains("Outsider"), "{refused:?}");
        }
        let astray = scene.client(Way::Gateway("bot"));
        let proxy = scene.postern.address("proxy");
        let typo = format!("http://{proxy}/gateway/bto/bot{}/getMe", scene.session.token);
        assert_ne!(scene.postern.client(Way::Transparent).get(&typo).await.status, 200);
        astray.get("https://bot.test/bot9:Outsider/getMe").await.expect(403);
        assert_eq!(origin.seen().len(), sent);

        scene.postern.audited(json!({ "path": "/botREDACTED/sendMessage", "status": 307 })).await;
        scene.postern.audited(json!({ "path": "/botREDACTED/getMe", "via": "gateway" })).await;
        assert_recorded_nowhere(&scene, &["Canary", "Outsider", &scene.session.token]).await;
        for (method, code) in [("sendMessage", 0), ("getMe", 1), ("logOut", 1)] {
            let url = format!("https://bot.test/bot9:Outsider/{method}");
            let explained =
                scene.postern.cli(&["explain", "--profile", "places", "POST", &url]).await;
            assert_eq!(explained.code, code, "{explained:?}");
            assert!(!explained.stdout.contains("Outsider"), "{explained:?}");
        }
    });
}

#[test]
fn a_body_gets_the_secret_only_in_the_named_field_of_a_named_operation() {
    in_world(async |world| {
        let origin = world.origin(&["form.test"], echo).await;
        let scene = scene(world).await;
        let held = scene.session.placeholder("form");
        let post = |path: &str, label: &[(&str, &str)], body: &str| {
            request(&format!("POST https://form.test{path}"), label, body.replace("PH", held))
        };
        let received =
            || String::from_utf8(origin.last().body.to_vec()).unwrap().replace(held, "PH");
        let long = "a".repeat(500_000);
        for client in scene.clients(&INTERCEPTING) {
            let reply = client.send(post("/send", &FORM, "text=PH&token=PH")).await.expect(200);
            assert_eq!(received(), format!("text=PH&token={IN_PATH}"));
            assert!(
                !reply.text().contains("Canary") && origin.last().header("authorization").is_none()
            );

            let body = json!({ "a": long, "auth": { "key": "PH" }, "token": "PH" }).to_string();
            client.send(post("/find", &JSON, &body)).await.expect(200);
            assert!(received() == body.replacen("PH", SECRET, 1));

            client.send(post("/note", &FORM, "token=PH")).await.expect(200);
            assert_eq!(received(), "token=PH");
        }
        call(&scene, json!({ "service": "form", "method": "find", "args": { "q": 1 } }))
            .await
            .expect(200);
        let sent: Value = serde_json::from_str(&received()).unwrap();
        assert_eq!(sent, json!({ "auth": { "key": SECRET }, "q": 1 }));

        let (client, sent) = (scene.client(Way::Connect), origin.seen().len());
        for (path, body, code) in [
            ("/send", "token=outsider", "foreign_credential"),
            ("/send?token=outsider", "token=PH", "foreign_credential"),
            ("/send?token%5B%5D=outsider", "token=PH", "foreign_credential"),
            ("/find?auth%5Bkey%5D=outsider", "q=1", "foreign_credential"),
            ("/send", "token=PH&text=a;token=PH", "bad_request"),
            ("/send", &format!("token=PH&a={long}{long}{long}"), "too_large"),
        ] {
            client.send(post(path, &FORM, body)).await.expect_refusal(code);
        }
        assert_eq!(origin.seen().len(), sent);
        assert_recorded_nowhere(&scene, &["Canary", "outsider"]).await;
    });
}

#[test]
fn bodies_that_are_read_for_a_field_count_against_the_sessions_memory() {
    in_world(async |world| {
        world.origin(&["form.test"], ok).await;
        let scene = scene(world).await;
        let mut open = Vec::new();
        for _ in 0..4 {
            let mut stream =
                scene.client(Way::Transparent).stream("https://form.test/").await.unwrap();
            let head =
                "POST /send HTTP/1.1\r\nHost: form.test\r\nContent-Length: 1000000\r\n\r\na=";
            stream.write_all(head.as_bytes()).await.unwrap();
            stream.flush().await.unwrap();
            open.push(stream);
        }
        let is_counted =
            async || scene.postern.metric("postern_memory_used_bytes", &[]).await > 4e6;
        eventually("the bodies' memory", is_counted).await;
    });
}
