//! Hosts, paths and rules. The input is a rule, and on the next line a request.

#![no_main]

use std::path::Path;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use postern::config::DescribedRequest;
use postern::domain::{Host, Vars};
use postern::policy::{
    Action, Effect, HostPattern, HostSet, Intent, Permissions, Policy, Profile, Rule, RuleSet,
    RuleSource, Verdict,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((rule, request)) = text.split_once('\n') else { return };
    if let Ok(host) = rule.parse::<Host>() {
        assert_eq!(host.to_string().parse(), Ok(host), "what is matched is what is dialled");
    }
    let source = RuleSource::new("", "", 1);
    let parse = |effect| Rule::parse(rule, effect, source.clone());
    let (Ok(allow), Ok(DescribedRequest { facts, .. })) = (parse(Effect::Allow), request.parse())
    else {
        return;
    };

    let (pattern, host) = (&allow.site.host, &facts.origin.host);
    assert_eq!(pattern.to_string().parse::<HostPattern>().as_ref(), Ok(pattern));
    assert_eq!(
        HostSet::from_iter([pattern.clone()]).contains(host),
        pattern.matches(host),
        "the index is exact"
    );

    let passes = |profile: Profile| {
        let permissions = Permissions::new(
            &Arc::new(Policy::default()),
            &Arc::new(profile),
            &"s".parse().unwrap(),
            &Vars::new(),
        );
        matches!(permissions.evaluate(&Intent::Request(facts.clone().into()), false), Verdict::Decided(decision) if !matches!(decision.action, Action::Refuse(_)))
    };
    let set = |rule: Rule| Arc::new(RuleSet::new(vec![rule]));
    if !passes(Profile { allow: set(allow.clone()), ..Profile::new("p") }) {
        return;
    }
    assert!(allow.site.matches(host, facts.origin.port));
    let denying = Profile {
        deny: vec![set(parse(Effect::Deny).unwrap())],
        observe: true,
        ..Profile::new("p")
    };
    assert!(!passes(denying), "a rule denies all that it would allow");
    if allow.path.is_some() {
        let once = percent_decode_str(facts.target.path()).decode_utf8_lossy();
        let twice = percent_decode_str(&once).decode_utf8_lossy().replace('\\', "/");
        assert!(Path::new(&twice).iter().all(|part| part != ".."), "no granted path climbs");
    }
});
