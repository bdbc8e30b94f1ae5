use super::*;

const TENANTS: &str = "
    [service.db]
    hosts = ['db.test', '[2001:db8::1]:6432']
    secret = 'env:A'
    postgres = { user = 'agent', database = 'of_{tenant}' }

    [service.writer]
    hosts = 'db.test'
    secret = 'vault:database/creds/writer'
    postgres.database = 'of_{tenant}'

    [profile]
    reader = { services = 'db', grantable.services = 'writer' }
    tunnelled.tunnel = 'db.test:5432'
    observing.mode = 'observe'
    denied = { services = 'db', deny = 'db.test' }";

#[test]
fn a_login_needs_its_service_with_that_user_and_database() {
    let config = config(TENANTS);
    for (profile, url, grant, expected) in [
        ("reader", "postgres://agent@db.test/of_acme", None, "allow"),
        ("reader", "postgresql://%61gent:x@[2001:db8::1]:6432/of_acme?a=b", None, "allow"),
        ("reader", "postgres://agent@db.test/of_globex", None, "deny"),
        ("reader", "postgres://agent@db.test:5433/of_acme", None, "deny"),
        ("reader", "postgres://Agent@db.test/of_acme", None, "deny"),
        ("reader", "postgres://writer@db.test/of_acme", None, "deny"),
        ("reader", "postgres://writer@db.test/of_acme", Some("service=writer"), "allow"),
        ("reader", "https://db.test:5432/", None, "deny"),
        ("tunnelled", "postgres://anyone@db.test/any", None, "tunnel"),
        ("observing", "postgres://agent@db.test/of_acme", None, "deny"),
        ("denied", "postgres://agent@db.test/of_acme", None, "deny"),
    ] {
        let mut request: DescribedRequest = url.parse().unwrap();
        request.vars.insert("tenant".into(), "acme".parse().unwrap());
        request.grants.extend(grant.map(|it| it.parse().unwrap()));
        let mut config = config.clone();
        config.upstream.connect_to.insert(request.facts.origin.authority(), "a:1".parse().unwrap());
        let decision = request.explain(&config, config.policy.profile(profile).unwrap()).decision;
        assert_eq!(decision.action.as_str(), expected, "{profile} {url}");
    }
}

#[test]
fn a_mistake_in_a_database_is_named() {
    let (host, secret) = ("hosts = 'db.test'", "secret = 'env:A'");
    let login = "postgres = { user = 'u', database = 'd' }";
    for (keys, why) in [
        ([host, secret, "postgres.database = 'd'"], "`postgres` needs `user`"),
        ([host, secret, "postgres.user = 'u'"], "`postgres` needs `database`"),
        ([host, "", login], "`db` needs `secret`"),
        (["hosts = '*.db.test'", secret, login], "a database's host"),
        ([host, "secret = 'env:A'\nbase_url = 'https://a.test'", login], "does not go with"),
        ([host, "secret = 'vault:database/creds/a'", ""], "only a service with `postgres`"),
        ([host, secret, "postgres = { user = 'u', database = 'd', min_auth = 'no' }"], "cannot be"),
    ] {
        let text = format!("[service.db]\n{}", keys.join("\n"));
        let problems = Config::from_toml(&text, Path::new("postern.toml")).err().unwrap();
        assert!(problems.to_string().contains(why), "{problems}");
    }
}
