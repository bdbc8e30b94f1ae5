use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::*;
use crate::policy::{Effect, Rule, RuleSet, RuleSource};

const SERVICES: &str = r#"
[service.a]
hosts = ["a.test"]
secret = "env:A"
[service.a.operations]
get = "GET /x/{id}"
export = { request = "GET /x/y", everyday = false }
any = "/x/**"
chat = { request = "POST /x/y", meter = "openai-chat" }
query = { request = "POST /q", mutations = [] }
write = { request = "POST /q", mutations = ["write"] }
[service.b]
hosts = ["a.test", "b.a.test"]
secret = "env:B"
"#;
const RULES: &[&str] = &[
    "*",
    "a.test",
    "*.a.test",
    "**.a.test:*",
    "b*.a.test",
    "GET a.test",
    "a.test/x/**",
    "POST a.test/x/y",
    "GET *.test/*/y",
    "c.test:8443",
    "c.test/q",
    "**.test/X/*",
];
const GLOBS: &[&str] =
    &["a", "a.*", "a.get", "a.export", "a.any", "a.chat", "a.query", "a.write", "b", "*"];

fn requests() -> Vec<Facts> {
    let mut all = Vec::new();
    for host in ["a.test", "b.a.test", "c.test", "c.test:8443"] {
        for path in [
            "/",
            "/q",
            "/x",
            "/x/1",
            "/x/y",
            "/X/y",
            "/x/y/",
            "/x%2fy",
            "/x/../q",
            "/r/git-receive-pack",
        ] {
            for (method, credential) in ["GET", "POST"]
                .into_iter()
                .flat_map(|m| ["", " +a", " +b", " +foreign"].map(|c| (m, c)))
            {
                let mut facts = facts(&format!("{method} https://{host}{path}{credential}"));
                let [mutations, refs] =
                    ["write", "refs/heads/main"].map(|name| Some(vec![name.to_owned()]));
                let details = Details {
                    model: Some("m".into()),
                    mcp_tools: vec!["t".into()],
                    mutations,
                    refs,
                    ..Details::default()
                };
                facts.inspections = Inspector::ALL.map(|by| (by, details.clone())).into();
                all.push(facts);
            }
        }
    }
    all
}

/// 0 is refused, 1 goes with no secret, and 2 goes with one.
fn reach(permissions: &Permissions, facts: &Facts) -> u8 {
    match evaluate(permissions, facts) {
        Verdict::Decided(Decision { action: Action::Refuse(_), .. }) => 0,
        Verdict::Decided(Decision { action: Action::Swap, .. }) => 2,
        Verdict::Decided(_) => 1,
        Verdict::Inspect(_) => panic!("asked to read a request twice"),
    }
}

/// A list, and a part of it.
fn nested(
    all: &'static [&'static str],
) -> impl Strategy<Value = (Vec<&'static str>, Vec<&'static str>)> {
    subsequence(all, 0..=4)
        .prop_shuffle()
        .prop_flat_map(|list| (Just(list.clone()), subsequence(list.clone(), 0..=list.len())))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn taking_away_never_lets_more_through(
        (allow, less_allow) in nested(RULES),
        (more_deny, deny) in nested(&RULES[4..]),
        (services, fewer_services) in nested(GLOBS),
        narrowing in subsequence(GLOBS, 0..=3),
        limit in select(&["", "models = []", "mcp_tools = []", "git.push = []", "git.repos = []"][..]),
        mode in select(&["enforce", "observe"][..]),
    ) {
        let config = config(&format!(
            "{SERVICES}[profile.wide]\nmode = {mode:?}\nallow = {allow:?}\ndeny = {deny:?}\nservices = {services:?}
             [profile.less]\nextends = 'wide'\nallow = {less_allow:?}\nservices = {fewer_services:?}
             [profile.limited]\nextends = 'wide'\ndeny = {more_deny:?}\n{limit}"
        ));
        let wide = permissions(&config, "wide");
        let session = wide.clone().narrowed(&narrowing.iter().map(ToString::to_string).collect::<Vec<_>>());
        let narrow = [session, permissions(&config, "less"), permissions(&config, "limited")];
        for facts in requests() {
            let most = reach(&wide, &facts);
            for permissions in &narrow {
                prop_assert!(reach(permissions, &facts) <= most, "{} {facts:?}", permissions.profile.name);
            }
            prop_assert!(most == 0 || wide.may_resolve(facts.origin.host.name().unwrap()));
            prop_assert!(most < 2 || facts.credential.placeholder.is_some());
        }
    }

    #[test]
    fn a_set_of_rules_allows_what_one_of_them_does(texts in subsequence(RULES, 0..=5).prop_shuffle()) {
        let source = RuleSource::new("", "", 0);
        let rules: Vec<Rule> = texts.iter().map(|text| Rule::parse(text, Effect::Allow, source.clone()).unwrap()).collect();
        let singles: Vec<RuleSet> = rules.iter().map(|rule| RuleSet::new(vec![rule.clone()])).collect();
        let together = RuleSet::new(rules);
        for facts in requests().iter().step_by(4) {
            let allows = |set: &RuleSet| matches!(set.granting(facts, |_| true), Ok(Some(_)));
            prop_assert_eq!(allows(&together), singles.iter().any(allows), "{:?}", facts);
        }
    }
}

#[test]
fn a_hundred_thousand_rules_are_all_in_force() {
    let forms = |n| {
        [
            format!("h{n}.test"),
            format!("*.d{n}.test"),
            format!("g{n}-*.x.test"),
            format!("GET p.test/{n}/**"),
        ]
    };
    let rules: Vec<String> = (0..25_000).flat_map(forms).collect();
    let config = config(&format!("[profile.a]\nallow = {rules:?}\n[profile.b]\nextends = 'a'"));
    let permissions = permissions(&config, "b");
    for n in (0..30_000).step_by(3) {
        for url in [
            format!("h{n}.test"),
            format!("a.d{n}.test"),
            format!("g{n}-a.x.test"),
            format!("p.test/{n}/a"),
        ] {
            assert_eq!(reach(&permissions, &facts(&url)), u8::from(n < 25_000), "{url}");
        }
    }
}
