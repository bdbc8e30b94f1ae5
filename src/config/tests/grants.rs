//! Grants under their ceilings, and the variables in both.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;
use crate::domain::{Actor, Basis, Grant, Permission, Time};
use crate::policy::{GrantError, Remedy};

const POLICY: &str = r#"
    deny = ["secret.customer.test"]
    service.github = { preset = "github", secret = "env:A" }
    service.crm = { hosts = "crm.test", secret = "env:A" }

    [profile.p]
    allow = ["open.test"]
    services = ["github"]
    git = { push = ["agent/**"] }
    grantable.allow = ["**.customer.test", "GET files.test/${tenant}/**", "@pypi", "crm.test"]
    grantable.services = ["github.*", "github.mergePull"]
    grantable.repos = ["acme/*", "!acme/vault"]
    grantable.push = ["release/*"]
    ask = { allow = "*", services = ["github.*", "crm"], push = "main", budget = true }

    [profile.lower]
    extends = "p"
    grantable = { allow = "GET a.customer.test" }"#;
const MERGE: &str = "PUT https://api.github.com/repos/acme/app/pulls/1/merge +github";
const READ: &str = "GET https://api.github.com/repos/acme/app +github";

/// `KEY TEXT`, after `once ` for one use or `ask ` for that ceiling.
fn grant(text: &str) -> Grant {
    let (key, rest) = text.split_once(' ').unwrap();
    let permission = match key {
        "once" => return Grant { uses: Some(1), ..grant(rest) },
        "ask" => return Grant { under: Basis::Ask, ..grant(rest) },
        "allow" => Permission::Allow(rest.into()),
        "service" => Permission::Service(rest.into()),
        "repo" => Permission::Repo(rest.into()),
        _ => Permission::Push(rest.into()),
    };
    Grant::new(permission, Basis::Grantable, &Actor::System)
}

fn granted(base: &Permissions, grants: &[&str]) -> Permissions {
    let grants = Vec::from_iter(grants.iter().map(|text| Arc::new(grant(text))));
    base.clone().with_grants(&grants, Time::now())
}

fn pushing(refs: &[&str]) -> Facts {
    let mut facts = facts("POST https://github.com/acme/app.git/git-receive-pack +github");
    let refs = Some(refs.iter().map(|name| format!("refs/heads/{name}")).collect());
    facts.inspections.push((Inspector::Git, Details { refs, ..Details::default() }));
    facts
}

fn merging() -> Facts {
    let mut facts = facts(MERGE);
    facts.inspections.push((Inspector::Fields, Details::default()));
    facts
}

fn decision(permissions: &Permissions, facts: &Facts) -> Decision {
    let Verdict::Decided(decision) = evaluate(permissions, facts) else { panic!("{facts:?}") };
    decision
}

/// The grants that an allowed request needs, or `refused`.
fn needs(permissions: &Permissions, facts: &Facts) -> String {
    let decision = decision(permissions, facts);
    let name = |it: &Arc<Grant>| format!("{}{}", it.uses.map_or("", |_| "once "), it.permission);
    match decision.action {
        Action::Refuse(_) => "refused".into(),
        _ => Vec::from_iter(decision.grants.iter().map(name)).join(", "),
    }
}

#[test]
fn a_request_must_match_the_grant_and_its_ceiling() {
    let config = config(POLICY);
    let grants = ["allow *", "service crm", "repo */*"];
    assert_decisions(
        &granted(&permissions(&config, "p"), &grants),
        "POST https://b.customer.test/ => forward
         GET https://files.test/acme/1 => forward
         GET https://files.test/other/1 => not_allowed
         GET https://elsewhere.test/ => not_allowed
         GET https://secret.customer.test/ => denied
         GET https://crm.test/ +foreign => foreign_credential
         GET https://crm.test/ +crm => not_allowed crm.all
         GET https://b.customer.test/ +github => not_allowed
         GET https://api.github.com/repos/acme/app +github => swap github.read
         GET https://api.github.com/repos/acme/Vault +github => not_allowed github.read
         GET https://api.github.com/repos/other/app +github => not_allowed github.read",
    );
    let lower = granted(&permissions(&config, "lower"), &grants);
    assert_decisions(
        &lower,
        "GET https://a.customer.test/ => forward
         POST https://a.customer.test/ => not_allowed",
    );
    let resolves = |name: &str| lower.may_resolve(&name.parse().unwrap());
    assert!(resolves("a.customer.test") && !resolves("b.customer.test"));
}

#[test]
fn a_ceiling_of_repositories_leaves_none_until_one_is_granted() {
    let base = permissions(&config(POLICY), "p");
    assert_eq!(needs(&base, &facts(READ)), "refused");
    assert_eq!(needs(&granted(&base, &["repo Acme/App.git"]), &facts(READ)), "repo Acme/App.git");
}

#[test]
fn lowering_a_ceiling_opens_no_repository() {
    let lowered = POLICY.replace(r#"["acme/*", "!acme/vault"]"#, "[]");
    for permissions in [permissions(&config(POLICY), "lower"), permissions(&config(&lowered), "p")]
    {
        assert_eq!(needs(&granted(&permissions, &["repo acme/app"]), &facts(READ)), "refused");
    }
}

#[test]
fn check_warns_of_a_ceiling_that_does_not_do_what_it_says() {
    for (keys, expected) in [
        ("ask.push = 'main'", "may move these refs already"),
        ("git.push = ['*']\nask.push = 'main'", "may move these refs already"),
        (
            "git = { repos = 'a/*', push = [] }\ngrantable.repos = 'a/b'",
            "these repositories already",
        ),
        ("allow = '*.a.test'\nask.allow = 'POST b.a.test'", "has this already"),
        ("services = 'github'\ngrantable.services = 'github'", "has this already"),
        ("deny = 'a.test'\ngrantable.allow = 'a.test'", "can never match"),
        ("grantable.allow = '*.github.io'", "anybody can get a name"),
        ("grantable.services = 'github.mrege*'", "names no operation"),
        ("git.push = []\ngrantable.services = 'github.*'", "could move any ref"),
        ("mode = 'observe'\nask.allow = '*'", "pass without `ask`"),
        ("ask_timeout = '5s'", "nobody is asked"),
        (
            "git.push = ['*', '!main']\nask = { allow = '*', push = 'main', services = 'github.*' }",
            "",
        ),
        ("git.push = []\ngrantable.services = ['github.*', 'github.mergePull']", ""),
    ] {
        let service = "service.github = { preset = 'github', secret = 'env:A' }";
        let warnings = config(&format!("{service}\n[profile.p]\n{keys}")).warnings.0;
        let shown = String::from_iter(warnings.iter().map(|it| it.message.as_str()));
        assert!(
            shown.contains(expected) && shown.is_empty() == expected.is_empty(),
            "{keys}: {shown}"
        );
    }
}

#[test]
fn a_new_grant_is_malformed_or_above_the_ceiling_or_fits() {
    let base = permissions(&config(POLICY), "p");
    for line in "allow a.customer.test => fits
        allow GET *.eu.customer.test/a/* => fits
        allow GET files.test/acme/reports/** => fits
        allow GET files.test/${tenant}/a => fits
        allow ${tenant}.customer.test => fits
        allow @pypi => fits
        service github.review => fits
        repo https://github.com/acme/app.git => fits
        repo ${tenant}/web-* => fits
        push release/1.2 => fits
        allow files.test/acme/a => above
        allow GET files.test/*/a => above
        allow a.customer.test:8443 => above
        allow *.test => above
        allow @npm => above
        service crm => above
        repo acme/vault => above
        repo acme/** => above
        repo * => above
        push main => above
        push release/** => above
        allow GET => malformed
        allow a.customer.test/${user} => malformed
        allow a.customer.test/{tenant} => malformed
        allow @nothing => malformed
        service github.nothing => malformed
        repo !acme/app => malformed
        repo acme/{a,b} => malformed
        push a..b => malformed"
        .lines()
    {
        let (text, expected) = line.trim().split_once(" => ").unwrap();
        let found = match base.check_grant(&grant(text).permission, Basis::Grantable) {
            Ok(()) => "fits",
            Err(GrantError::AboveCeiling(_)) => "above",
            Err(GrantError::Malformed(_)) => "malformed",
        };
        assert_eq!(found, expected, "{text}");
        if expected == "above" {
            assert_eq!(base.check_grant(&grant(text).permission, Basis::Owner), Ok(()), "{text}");
        }
    }
}

#[test]
fn a_use_is_taken_only_where_nothing_else_serves() {
    let base = permissions(&config(POLICY), "p");
    let get = facts("GET https://a.customer.test/");
    let both = granted(&base, &["once allow a.customer.test", "allow *.customer.test"]);
    assert_eq!(needs(&both, &get), "allow *.customer.test");
    assert_eq!(needs(&granted(&base, &["once ask allow *"]), &facts("https://open.test/")), "");
    let by_rule = granted(&base, &["once ask service crm", "allow crm.test"]);
    assert_eq!(needs(&by_rule, &facts("https://crm.test/")), "allow crm.test");
    assert_eq!(needs(&by_rule, &facts("https://crm.test/ +crm")), "once service crm");

    let pushes = granted(&base, &["repo acme/app", "once push release/1", "once push release/2"]);
    assert_eq!(needs(&pushes, &pushing(&["agent/a"])), "repo acme/app");
    assert_eq!(needs(&pushes, &pushing(&["release/2"])), "repo acme/app, once push release/2");
    assert_eq!(needs(&pushes, &pushing(&["release/2", "main"])), "refused");
}

#[test]
fn a_grant_that_is_over_or_bound_to_another_request_gives_nothing() {
    let (base, now) = (permissions(&config(POLICY), "p"), Time::now());
    let live = grant("allow a.customer.test");
    for grant in [
        Grant { expires_at: Some(now), ..live.clone() },
        Grant { uses: Some(2), used: 2, ..live.clone() },
        Grant { digest: Some("other".into()), ..live },
    ] {
        let permissions = base.clone().with_grants(&[grant.into()], now);
        assert_eq!(needs(&permissions, &facts("https://a.customer.test/")), "refused");
    }
}

#[test]
fn a_merge_passes_git_push_only_where_somebody_meant_it() {
    let base = permissions(&config(POLICY), "p");
    let merge = |text| needs(&granted(&base, &["repo acme/app", text]), &merging());
    assert_eq!(
        merge("once service github.mergePull"),
        "once service github.mergePull, repo acme/app"
    );
    assert_eq!(merge("service github.*"), "refused");
    // `ask` has the operation only through a wildcard.
    assert_eq!(merge("ask service github.mergePull"), "refused");
}

#[test]
fn the_narrowest_grants_for_a_request_are_found() {
    let base = granted(&permissions(&config(POLICY), "p"), &["repo acme/app"]);
    let remedy = |facts: Facts, once| match base.narrowest_grants(
        &Intent::Request(facts.into()),
        false,
        Basis::Ask,
        once,
    ) {
        Remedy::Grants(all) => Vec::from_iter(all.iter().map(Permission::to_string)).join(", "),
        Remedy::Inspect(_) => "inspect".into(),
        Remedy::None => "none".into(),
    };
    for (request, expected) in [
        ("POST https://new.test/a/*", "allow POST new.test/a/%2A"),
        ("GET https://crm.test/a", "allow GET crm.test/a"),
        ("GET https://crm.test/a +crm", "service crm.all"),
        ("GET https://secret.customer.test/", "none"),
        ("GET https://crm.test/ +foreign", "none"),
        ("GET https://new.test/ +crm", "none"),
        ("GET https://api.github.com/repos/acme/other +github", "none"),
        ("POST https://github.com/acme/app.git/git-receive-pack +github", "inspect"),
    ] {
        assert_eq!(remedy(facts(request), false), expected, "{request}");
    }
    assert_eq!(remedy(pushing(&["agent/a", "main"]), false), "push refs/heads/main");
    assert_eq!(remedy(pushing(&["main", "other"]), false), "none");
    assert_eq!(remedy(merging(), true), "service github.mergePull");
    assert_eq!(remedy(merging(), false), "none");
}

#[test]
fn a_fix_names_the_grant_where_one_would_work() {
    let base = permissions(&config(POLICY), "p");
    let fix = |facts: Facts| decision(&base, &facts).action.refusal().unwrap().fix.clone().unwrap();
    let command = "postern session grant s1 --repo 'acme/app' --push 'refs/heads/release/1'";
    assert!(fix(pushing(&["release/1"])).ends_with(command));
    assert!(fix(facts("https://a.customer.test/x")).ends_with("--allow 'GET a.customer.test/x'"));
    for facts in [facts("https://new.test/"), facts("secret.customer.test"), pushing(&["main"])] {
        assert!(!fix(facts).contains("session grant"));
    }
}

#[test]
fn variables_are_filled_in_hosts_repositories_and_refs() {
    let config = config(
        r#"service.github = { preset = "github", secret = "env:A" }
        [profile.p]
        services = "github"
        allow = ["${tenant}.app.test/a", "${user}.app.test/b", "*.open.test"]
        deny = ["${tenant}-admin.open.test", "${user}.x.open.test"]
        git.repos = ["${tenant}/{app,web}", "${user}/*", "team/*", "!team/${user}-*"]
        git.push = ["${id}/**"]"#,
    );
    let permissions = permissions(&config, "p");
    assert_decisions(
        &permissions,
        "GET https://acme.app.test/a => forward
         GET https://acme.app.test/b => not_allowed
         GET https://other.app.test/a => not_allowed
         GET https://x.acme.app.test/a => not_allowed
         GET https://acme-admin.open.test/ => denied
         GET https://other-admin.open.test/ => forward
         GET https://any.x.open.test/ => denied
         GET https://api.github.com/repos/ACME/web +github => swap github.read
         GET https://api.github.com/repos/other/web +github => not_allowed github.read
         GET https://api.github.com/repos/team/web +github => swap github.read
         GET https://api.github.com/repos/team/any-web +github => not_allowed github.read",
    );
    let resolves = |name: &str| permissions.may_resolve(&name.parse().unwrap());
    assert!(resolves("acme.app.test") && !resolves("other.app.test"));
    assert_eq!(needs(&permissions, &pushing(&["s1/fix"])), "");
    assert_eq!(needs(&permissions, &pushing(&["s2/fix"])), "refused");
}

#[test]
fn grants_only_add_and_each_that_is_named_is_needed() {
    let all = [
        "allow a.customer.test",
        "once allow *",
        "once ask allow *",
        "ask service crm",
        "once service github.mergePull",
        "service github.*",
        "repo acme/app",
        "once repo acme/*",
        "push release/*",
        "once ask push main",
    ];
    let requests =
        ["https://a.customer.test/", "https://crm.test/", "https://crm.test/ +crm", READ];
    let requests =
        [&requests.map(facts)[..], &[merging(), pushing(&["main", "release/1"])]].concat();
    let base = permissions(&config(POLICY), "p");
    let seeded = ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default() };
    let subsets = proptest::sample::subsequence(all.to_vec(), 0..=all.len()).prop_shuffle();
    let outcome = TestRunner::new(seeded).run(&subsets, |texts| {
        let held = granted(&base, &texts);
        for facts in &requests {
            let passes = |grants: &[Arc<Grant>]| {
                needs(&base.clone().with_grants(grants, Time::now()), facts) != "refused"
            };
            let without_each = |grants: &[Arc<Grant>]| {
                (0..grants.len()).any(|at| passes(&[&grants[..at], &grants[at + 1..]].concat()))
            };
            let Decision { action, grants, .. } = decision(&held, facts);
            prop_assert_eq!(passes(&grants), action.refusal().is_none());
            match action {
                Action::Refuse(_) => prop_assert!(!without_each(held.grants())),
                _ => prop_assert!(!without_each(&grants)),
            }
        }
        Ok(())
    });
    outcome.unwrap();
}
