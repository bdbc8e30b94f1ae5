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
