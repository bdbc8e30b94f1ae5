//! What a refusal advises is pasted, so it must pass that request and little else.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn fix(permissions: &Permissions, facts: &Facts) -> Option<String> {
    match evaluate(permissions, facts) {
        Verdict::Decided(Decision { action: Action::Refuse(refusal), .. }) => refusal.fix,
        other => panic!("not refused: {other:?}"),
    }
}

/// The first entry in the advice, with its quotes.
fn advised(permissions: &Permissions, facts: &Facts) -> String {
    let fix = fix(permissions, facts).unwrap();
    format!("\"{}\"", fix.split('"').nth(1).unwrap())
}

fn allowing(entries: &str) -> Permissions {
    permissions(&config(&format!("profile.p.allow = [{entries}]")), "p")
}

#[test]
fn a_refused_audit_does_not_open_publishing() {
    let audit = "POST https://registry.npmjs.org/-/npm/v1/security/advisories/bulk";
    let entry = advised(&allowing(""), &facts(audit));
    assert_eq!(entry, "\"POST registry.npmjs.org/-/npm/v1/security/advisories/bulk\"");
    assert_decisions(
        &allowing(&entry),
        &format!(
            "{audit} => forward
             PUT https://registry.npmjs.org/left-pad => not_allowed
             POST https://registry.npmjs.org/-/v1/login => not_allowed"
        ),
    );
}

#[test]
fn the_advice_has_no_query_no_key_and_no_wildcard_of_the_sandboxs() {
    let long = format!("GET https://a.test/a/{}", "b/".repeat(200));
    let cut = format!("GET a.test/a/{}**", "b/".repeat(149));
    for (request, rule) in [
        ("GET https://a.test/simple/six/?key=hunter2", "GET a.test/simple/six"),
        ("GET https://a.test:8443/", "GET a.test:8443"),
        ("GET https://a.test/a//b", "GET a.test"),
        ("BREW https://a.test/pot", "* a.test/pot"),
        ("PUT https://a.test/**/{x}/'$(id)'", "PUT a.test/%2A%2A/%7Bx%7D/%27%24%28id%29%27"),
        ("GET https://a.test/@scope%2fname", "GET a.test/@scope%2Fname"),
        ("GET http://192.0.2.1/8", "GET 192.0.2.1/%38"),
        ("POST https://a.test/hook/T1/aB3dE6gH9jK2mN5pQ8sT1vW4", "POST a.test/hook/T1/{key}"),
        (
            "POST https://a.test/bot1:AAH-dqTcvCH1vGWJxf_SeofSAs0K5PALDsaw/go",
            "POST a.test/{key}/go",
        ),
        ("GET https://a.test/123e4567-e89b-12d3-a456-426614174000", "GET a.test/{key}"),
        (
            "GET https://a.test/eslint-plugin-import-2.31.0.tgz",
            "GET a.test/eslint-plugin-import-2.31.0.tgz",
        ),
        (&long, &cut),
    ] {
        let entry = advised(&allowing(""), &facts(request));
        assert_eq!(entry, format!("\"{rule}\""));
        assert_decisions(&allowing(&entry), &format!("{request} => forward"));
    }
}

#[test]
fn a_secret_is_advised_only_for_a_request_that_needs_it() {
    let service = "service.gh = { preset = 'github', secret = 'env:A' }";
    let nothing = permissions(&config(&format!("{service}\nprofile.p = {{}}")), "p");
    let advice = |request| advised(&nothing, &facts(request));
    assert_eq!(advice("GET https://api.github.com/repos/a/b"), "\"GET api.github.com/repos/a/b\"");
    assert_eq!(advice("GET https://api.github.com/repos/a/b +gh"), "\"gh.read\"");

    let request = "POST https://api.github.com/markdown +gh";
    let own = format!(
        "[service.gh]\npreset = 'github'\nsecret = 'env:A'\noperations.own = {}\n[profile.p]\nservices = 'gh.own'",
        advice(request)
    );
    assert_decisions(&permissions(&config(&own), "p"), &format!("{request} => swap gh.own"));
}

#[test]
fn a_name_that_would_be_a_glob_is_not_advised() {
    let permissions = permissions(&config("profile.p = { allow = 'a.test', mcp_tools = [] }"), "p");
    for (tool, is_advised) in [("search_docs", true), ("*", false), ("a\", \"b", false)] {
        let mut facts = facts("POST https://a.test/");
        let details = Details { mcp_tools: vec![tool.into()], ..Default::default() };
        facts.inspections.push((Inspector::Mcp, details));
        assert_eq!(fix(&permissions, &facts).is_some(), is_advised, "{tool}");
    }
}

const PIECES: &[&str] = &[
    "a",
    "B",
    "7",
    "24",
    ".",
    "-",
    "@",
    ":",
    "*",
    "**",
    "%2a",
    "{x}",
    "{x+}",
    "'",
    "\"",
    "$(x)",
    "%60",
    "!",
    "&",
    ",",
    "|",
    "[",
    "]",
    "%20",
    "%2F",
    "%25",
    "%3f",
    "%23",
    "%3B",
    "%C3%A9",
    "%E2%80%AE",
];
/// Each makes a path that servers read differently.
const AMBIGUOUS: &[&str] = &["", "", "", "", "//x", "/..", ";x", "%0a", "%252e", "%", "\\"];

proptest! {
    #![proptest_config(ProptestConfig { cases: 1024, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn pasted_advice_passes_that_request_and_not_its_neighbours(
        method in select(&["GET", "POST", "PUT", "PROPFIND"][..]),
        host in select(&["a.test", "a.test:8443", "192.0.2.1", "[2001:db8::1]", "[2001:db8::1]:81"][..]),
        segments in prop::collection::vec(prop::collection::vec(select(PIECES), 1..4), 1..4),
        ending in select(AMBIGUOUS),
    ) {
        let segments: Vec<String> = segments.iter().map(|pieces| pieces.concat()).collect();
        let url = |segments: &[String]| format!("https://{host}/{}", segments.join("/"));
        let request = facts(&format!("{method} {}{ending}?token=hunter2", url(&segments)));
        let entry = advised(&allowing(""), &request);
        let is_inert = |c: char| c.is_ascii_alphanumeric() || " -_.~@+=:/%[]".contains(c);
        prop_assert!(entry.trim_matches('"').chars().all(is_inert) && !entry.contains("hunter2"), "{entry}");

        let pasted = allowing(&entry);
        let passes = |facts: &Facts| word(&evaluate(&pasted, facts)) == "forward";
        prop_assert!(passes(&request), "{entry}");
        let deletion = Facts { method: http::Method::DELETE, ..request.clone() };
        prop_assert!(!passes(&deletion), "{entry}");
        let has_path = entry.contains('/');
        let is_ambiguous = crate::policy::plain_start(&format!("/x{}", request.target.path())).is_empty();
        prop_assert!(has_path || is_ambiguous, "{entry}");
        for place in (0..=segments.len()).filter(|_| has_path) {
            let mut other = segments.clone();
            other.splice(place..segments.len().min(place + 1), ["other".to_owned()]);
            prop_assert!(!passes(&facts(&format!("{method} {}{ending}", url(&other)))), "{entry}");
        }
    }
}
