//! One refusal, in each place that gives advice.

use crate::support::*;

#[test]
fn the_audit_log_explain_and_the_admin_api_name_the_method_and_path() {
    in_world(async |world| {
        world.origin(&["a.test"], ok).await;
        let postern = world.postern("[profile.default]").await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session);
        let url = "https://a.test/v1/*/audit?token=hunter2";
        let send = async |line: &str| client.send(request(line, &[], "")).await;

        let rule = "POST a.test/v1/%2A/audit";
        let fix = format!("add \"{rule}\" to `allow` in [profile.default]");
        assert!(!send(&format!("POST {url}")).await.expect(403).text().contains("profile"));
        postern.audited(json!({ "fix": fix })).await;
        let explained = postern.cli(&["explain", "--json", "POST", url]).await.stdout;
        assert_eq!(explained.parse::<Value>().unwrap()["fix"], fix);

        send("POST https://registry.npmjs.org/-/npm/v1/security/advisories/bulk").await.expect(403);
        let entries = eventually("both hosts", async || {
            let listed = postern.admin("GET", "/v1/refused", Value::Null).await.json();
            let hosts = listed["hosts"].as_array().unwrap().iter();
            Some(Vec::from_iter(hosts.map(|host| host["allow"].clone()))).filter(|it| it.len() == 2)
        });
        assert_eq!(entries.await, [rule, "@npm"]);

        postern.reload(&format!("profile.default.allow = [\"{rule}\"]")).await.expect(200);
        send(&format!("POST {url}")).await.expect(200);
        send("POST https://a.test/v1/other/audit").await.expect(403);
    });
}

#[test]
fn a_sandbox_is_told_the_reason_and_no_rule() {
    in_world(async |world| {
        let config = "deny = ['**.acquisition-*.test', 'a.test/hidden-*/**']
            profile.default = { allow = '*', tunnel = '**.acquisition-x.test:22' }";
        let postern = world.postern(config).await;
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session);
        let mut seen = Vec::new();
        for url in [
            "https://www.acquisition-x.test/",
            "https://a.test/hidden-1/x",
            "https://a.test/hidden-1/info/refs?service=git-upload-pack",
            "https://www.acquisition-x.test:22/",
        ] {
            seen.push(client.get(url).await.expect_refusal("denied").text());
        }
        let about = format!("http://{}/api/session", postern.address("proxy"));
        let bearer = format!("Authorization: Bearer {}", session.token);
        let about = world.command("curl").args(["-sf", "-H", &bearer, &about]).ok().await;
        assert!(seen.iter().all(|text| text.contains("is denied by the policy")), "{seen:?}");
        for text in seen.iter().chain([&about]) {
            assert!(!text.contains("-*") && !text.contains("`deny`"), "{text}");
        }
        let line = postern.audited(json!({ "path": "/hidden-1/x" })).await;
        assert!(line["fix"].as_str().unwrap().contains("a.test/hidden-*/**"), "{line}");
    });
}
