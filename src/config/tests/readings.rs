//! A rule does what it reads as, or is refused with the cause.

use super::*;

#[test]
fn a_star_at_either_end_of_a_denial_reaches_any_depth() {
    for (rule, denied, allowed) in [
        ("a.test/*", "a.test/ a.test/a a.test/a/b", "b.test/a"),
        ("a.test/admin/*", "a.test/admin a.test/admin/ a.test/admin/a/b", "a.test/administer"),
        ("a.test/admin*", "a.test/admin a.test/administer/a/b", "a.test/a/admin"),
        ("a.test/*.exe", "a.test/a.exe a.test/a/b/c.exe", "a.test/a.exe.txt"),
        ("a.test/**/*key*", "a.test/keys a.test/a/my-key/b", "a.test/a/b"),
        ("a.test/*/hooks", "a.test/a/hooks", "a.test/a/b/hooks"),
        ("a.test/users/{name}", "a.test/users/a", "a.test/users a.test/users/a/b"),
        ("*paste.test", "paste.test my-paste.test www.paste.test", "paste.a.test"),
        ("*-dev.a.test", "x-dev.a.test x.y-dev.a.test", "dev.a.test"),
        ("metadata.*", "metadata.test metadata.a.b.test", "a.metadata.test metadata-a.test"),
        ("*tracker*", "tracker.test a.my-trackers.b.test", "track.test"),
        ("*.paste.*/a", "x.paste.a.test/a", "paste.test/a x.paste.test/b"),
        ("@npm", "registry.npmjs.org/a", "a.test"),
    ] {
        let permissions =
            permissions(&config(&format!("profile.p = {{ allow = '*', deny = '{rule}' }}")), "p");
        for (urls, word) in [(denied, "denied"), (allowed, "forward")] {
            for url in urls.split(' ') {
                assert_decisions(&permissions, &format!("PUT {url} => {word}"));
            }
        }
    }
}

#[test]
fn what_would_mean_something_else_is_refused_with_the_cause() {
    for (entry, cause) in [
        ("allow = 'a.test/search?tenant=acme'", "cannot match a query"),
        ("deny = 'a.test/file?.txt'", "cannot match a query"),
        ("allow = 'a.test/#/public'", "a fragment"),
        ("allow = ['GET', 'a.test']", "in one string"),
        ("deny = 'a.test/users/:id'", "write {name}"),
        ("deny = 'a.test/users/<id>'", "write {name}"),
        ("deny = 'a.test/(admin|root)/**'", "no regular expression"),
        ("deny = 'a.test/v[12]/**'", "no regular expression"),
        ("deny = 'a.test/admin/.*'", "no regular expression"),
        ("deny = 'a.test/admin$'", "no regular expression"),
        ("allow = ['*', '!a.test']", "a.test"),
        ("mcp_tools = ['!delete']", "which is nothing"),
        ("git.push = ['!main']", "which is nothing"),
        ("models = ['{model}']", "not filled in"),
        ("git = { repos = '{tenant}/*', push = [] }", "not filled in"),
        ("models = '${tenant}-*'", "not filled in"),
        ("tunnel = '${tenant}.db.test:5432'", "not in `tunnel`"),
    ] {
        let refused = Config::from_toml(&format!("[profile.p]\n{entry}"), Path::new("a.toml"));
        let shown = refused.map(drop).expect_err(entry).to_string();
        assert!(shown.contains(cause), "{shown}");
    }
    for (entry, warning) in [("a.test/*", "one segment"), ("https://a.test/a?b=1", "any query")] {
        let warnings = config(&format!("profile.p.allow = '{entry}'")).warnings.to_string();
        assert!(warnings.contains(warning), "{warnings}");
    }
}

#[test]
fn exclusions_and_braces_in_a_list_of_names_do_what_they_read_as() {
    let config = config(
        "service.gh = { preset = 'github', secret = 'env:A' }
         [profile.p]
         services = 'gh.*'
         mcp_tools = ['!*_secret', '{get,list}_{a,b}*']
         git = { repos = ['*', '!acme/{vault,keys}'], push = ['*', '!main'] }",
    );
    let permissions = permissions(&config, "p");
    let profile = config.policy.profiles().find(|it| &*it.name == "p").unwrap();
    let tools = profile.mcp_tools.as_ref().unwrap();
    assert!(["get_a", "list_b2"].iter().all(|name| tools.contains(name)));
    assert!(
        !["put_a", "get_a_secret", "get_a_SECRET", "!a_secret"].iter().any(|it| tools.contains(it))
    );
    for (request, is_allowed) in [
        ("GET /repos/acme/app/issues", true),
        ("GET /repos/acme/keys/issues", false),
        ("GET /repos/ACME/V%61ult/issues", false),
        ("GET /search/code", false),
        ("PATCH /repos/acme/app/git/refs/heads/work", true),
        ("PATCH /repos/acme/app/git/refs/heads/main", false),
        ("PATCH /repos/acme/app/git/refs/heads%2Fm%61in", false),
        ("PUT /repos/acme/app/pulls/1/merge", false),
    ] {
        let request = format!("{} +gh", request.replace(' ', " https://api.github.com"));
        let found = word(&decide_reading(&permissions, &request, ("accept", "*/*"), "").1);
        assert_eq!(found.starts_with("swap"), is_allowed, "{request}: {found}");
    }
}

#[test]
fn a_wildcard_with_the_name_of_a_variable_is_refused() {
    let variables = [
        "service.v = { hosts = 'v.test', secret = 'vault:kv/{tenant}#key' }",
        "service.v = { preset = 's3', bucket = 'abc', region = 'r', prefixes = '{tenant}/' }",
        "profile.v.allow = 'v.test/${tenant}'",
        "test = [{ request = 'v.test', expect = 'deny', profile = 'p', vars.tenant = 'a' }]",
    ];
    for wildcard in [
        "service.a = { hosts = 'a.test', operations.get = 'GET /tenants/{tenant}/**' }",
        "service.a = { hosts = 'a.test', operations.get.request = ['GET /t-{tenant}'] }",
        "profile.a.allow = ['a.test/{tenant+}']",
        "deny = 'a.test/{tenant}'",
    ] {
        config(wildcard);
        for variable in variables {
            let text = format!("{wildcard}\n{variable}\n[profile.p]");
            let refused = Config::from_toml(&text, Path::new("a.toml")).map(drop).expect_err(&text);
            assert!(refused.to_string().contains("write `${tenant}`"), "{refused}");
        }
    }
    config(
        "service.a = { preset = 'github', secret = 'env:{owner}_{id}', operations.x = 'GET /{id}' }",
    );
}

#[test]
fn a_variable_stands_for_the_sessions_own_value() {
    let config = config(
        "service.a = { hosts = 'a.test', secret = 'env:A', operations.get = 'GET /${tenant}/**' }
         [profile.p]
         services = 'a'
         allow = ['b.test/runs/${id}.log', 'b.test/unset/${user}', 'c.test']
         deny = ['c.test/${tenant}/**', 'c.test/unset/${user}']",
    );
    assert_decisions(
        &permissions(&config, "p"),
        "GET https://a.test/acme/x +a => swap a.get
         GET https://a.test/other/x +a => not_allowed a.get
         GET https://a.test/ACME/x +a => not_allowed a.get
         GET https://a.test/acme%2Fx/x +a => not_allowed a.get
         GET https://b.test/runs/s1.log => forward
         GET https://b.test/runs/s2.log => not_allowed
         GET https://b.test/unset/x => not_allowed
         GET https://c.test/ACME/x => denied
         GET https://c.test/other/x => forward
         GET https://c.test/unset/x => denied",
    );
}
