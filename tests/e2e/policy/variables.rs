//! `${name}` in a path is the session's own value, and `{name}` is never mistaken for it.

use crate::support::*;

#[test]
fn a_session_reaches_only_its_own_tenants_paths() {
    in_world(async |world| {
        let origin = world.origin(&["crm.test"], ok).await;
        let config = "[service.crm]
            hosts = 'crm.test'
            secret = 'env:KEY'
            operations.get = 'GET /tenants/${tenant}/{record}'
            [profile.default]
            services = 'crm'";
        let postern = world.postern_with(config, &[("KEY", "key-4kPz8QeW1rYu7IaS3dFg")]).await;
        let new = |vars: Value| json!({ "profile": "default", "vars": vars });
        let session = postern.session(new(json!({ "tenant": "acme" }))).await;
        let client = postern.client(Way::Connect).session(&session);
        for (tenant, status) in [("acme", 200), ("other", 403)] {
            let line = format!("GET https://crm.test/tenants/{tenant}/7");
            let call = request(&line, &[("authorization", &session.bearer("crm"))], "");
            client.send(call).await.expect(status);
        }
        let call = json!({
            "token": session.token, "service": "crm", "method": "get",
            "args": { "tenant": "other", "record": 8 },
        });
        let url = format!("http://{}/api/proxy", postern.address("proxy"));
        world.command("curl").args(["-sf", "--json", &call.to_string(), &url]).ok().await;
        postern.audited(json!({ "path": "/tenants/acme/8", "status": 200 })).await;
        assert_eq!(origin.seen().len(), 2);

        let mistaken = postern.admin("POST", "/v1/sessions", new(json!({ "record": "7" }))).await;
        assert!(mistaken.expect(400).text().contains("write `${record}`"));
    });
}

#[test]
fn real_user_ids_stay_data_in_paths_files_and_prefixes() {
    in_world(async |world| {
        let origin = world.origin(&["crm.test", "s3.test"], ok).await;
        world.write("aws.json", r#"{"access_key_id": "AKIAREAL", "secret_access_key": "wJalrXUtnFEMI7K7MDENGbPxRfiCY"}"#);
        let config = "[service.crm]
            hosts = 'crm.test'
            secret = 'file:../keys/{user}'
            operations.get = 'GET /users/${user}/**'
            [service.files]
            preset = 's3'
            bucket = 'files'
            region = 'r'
            endpoint = 'https://s3.test'
            secret = 'file:../aws.json'
            prefixes = 'users/{user}/'
            [profile.default]
            services = ['crm', 'files']";
        let postern = world.postern(config).await;
        let new = |user: &str| json!({ "profile": "default", "vars": { "user": user } });
        for (user, in_path) in [
            ("o'neil+ci@example.com", "o%27neil%2Bci%40example.com"),
            ("auth0|123", "auth0%7C123"),
            ("eu-west-1:9b2e", "eu-west-1%3A9b2e"),
        ] {
            let key = format!("key-4kPz8QeW1rYu7IaS3dFg-{}", user.len());
            world.write(format!("keys/{user}"), &key);
            let session = postern.session(new(user)).await;
            let client = postern.client(Way::Connect).session(&session);
            for (segment, status) in [("auth0", 403), ("123", 403), (in_path, 200), (user, 200)] {
                let line = format!("GET https://crm.test/users/{segment}/a");
                let call = request(&line, &[("authorization", &session.bearer("crm"))], "");
                client.send(call).await.expect(status);
            }
            assert_eq!(origin.last().header("authorization"), Some(&*format!("Bearer {key}")));

            let call =
                json!({ "token": session.token, "service": "files", "method": "GET", "key": "a" });
            let line = format!("POST http://{}/api/presign", postern.address("proxy"));
            let presigning =
                request(&line, &[("content-type", "application/json")], call.to_string());
            let signed = postern.client(Way::Transparent).send(presigning).await.expect(200).json();
            client.get(signed["url"].as_str().unwrap()).await.expect(200);
            assert_eq!(origin.last().uri.path(), format!("/files/users/{in_path}/a"));
        }
        for user in ["../other", "*", "a b", "{a,b}", "a%2Fb", ""] {
            postern.admin("POST", "/v1/sessions", new(user)).await.expect(400);
        }
    });
}
