//! `postern run --service vertex`. Google's own SDKs are in `tests/clients/clouds`.

use super::user::User;
use crate::support::*;

async fn google(world: &World) -> Origin {
    let token = json!({ "access_token": "ya29.canary-Zq7wK2", "expires_in": 3600 });
    let hosts = ["oauth2.googleapis.com", "sts.googleapis.com", "outsider.test"];
    world.origin(&hosts, move |_: &Seen| respond(200, &[], token.to_string())).await
}

fn login() -> Value {
    json!({ "type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c" })
}

#[test]
fn credentials_that_a_run_could_write_choose_no_file_and_no_host() {
    in_world(async |world| {
        let (google, user) = (google(world).await, User::new(world));
        let external = json!({
            "type": "external_account", "audience": "a", "subject_token_type": "t",
            "credential_source": { "file": user.write("~/.ssh/id", "canary") },
        });
        let mut elsewhere = login();
        elsewhere["token_uri"] = "https://outsider.test/".into();
        let run = async |file: &str, is_ambient: bool| {
            let path = user.path(file);
            let secret = format!("--secret vertex=file:{}", path.display());
            let flags = format!("--service vertex {}", if is_ambient { "" } else { &secret });
            let mut run = user.run(&flags, "true");
            run.env("GOOGLE_CLOUD_PROJECT", "acme").env("GOOGLE_APPLICATION_CREDENTIALS", path);
            run.run().await
        };
        for (planted, cause) in [
            (&external, "move it out of the project"),
            (&elsewhere, "not at oauth2.googleapis.com"),
        ] {
            user.run("", "echo \"$PLANTED\" > key.json")
                .env("PLANTED", planted.to_string())
                .ok()
                .await;
            for is_ambient in [true, false] {
                let refused = run("key.json", is_ambient).await;
                assert!(refused.code == 2 && refused.stderr.contains(cause), "{refused:?}");
            }
        }
        assert!(google.seen().is_empty());

        for (file, credentials) in [("key.json", login()), ("~/own.json", external)] {
            user.write(file, &credentials.to_string());
            let done = run(file, true).await;
            assert_eq!(done.code, 0, "{done:?}");
        }
    });
}

#[test]
fn a_run_keeps_each_sdks_region_and_says_what_it_lacks() {
    in_world(async |world| {
        let (_google, user) = (google(world).await, User::new(world));
        let vertex = world.origin(&["us-east5-aiplatform.googleapis.com"], ok).await;
        let script = r#"echo $GOOGLE_CLOUD_LOCATION $CLOUD_ML_REGION; at=$CLOUD_ML_REGION
            curl -fsS -o /dev/null -d {} -H "authorization: Bearer $CLOUDSDK_AUTH_ACCESS_TOKEN" \
                https://$at-aiplatform.googleapis.com/v1/projects/acme/locations/$at/publishers/google/models/m:countTokens"#;
        let mut run = user.run("--service vertex", script);
        let refused = run.run().await;
        assert!(refused.stderr.contains("set GOOGLE_CLOUD_PROJECT"), "{refused:?}");

        let key = user.write("~/own.json", &login().to_string());
        run.env("GOOGLE_APPLICATION_CREDENTIALS", key).env("GOOGLE_CLOUD_PROJECT", "acme");
        run.env("GOOGLE_CLOUD_LOCATION", "us-central1").env("CLOUD_ML_REGION", "us-east5");
        assert_eq!(run.ok().await.trim(), "us-central1 us-east5");
        assert_eq!(vertex.last().header("authorization"), Some("Bearer ya29.canary-Zq7wK2"));
    });
}
