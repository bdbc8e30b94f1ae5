//! `deny` with addresses.

use crate::support::*;

#[test]
fn a_denied_address_is_not_reached_by_name_or_on_a_pooled_connection() {
    in_world(async |world| {
        let origin = world.origin(&["a.test", "db.test"], ok).await;
        world.origin(&["b.test"], ok).await;
        let config = format!(
            "workers = 1
             profile.open.allow = '*'
             profile.closed = {{ allow = '*', tunnel = 'db.test', deny = ['{}', '[{}]'] }}",
            origin.address, origin.address6
        );
        let postern = world.postern(&config).await;
        let client = async |profile: &str| {
            let session = postern.session(json!({ "profile": profile })).await;
            postern.client(Way::Connect).session(&session)
        };
        let (open, closed) = (client("open").await, client("closed").await);
        open.get("https://a.test/").await.expect(200);
        for url in ["https://a.test/", "http://a.test/", "https://db.test/"] {
            let reply = closed.get(url).await.expect_refusal("private_address");
            assert!(reply.text().contains("an address that the policy denies"), "{url}");
        }
        closed.get("https://b.test/").await.expect(200);
        assert_eq!(origin.connections(), 1);
    });
}
