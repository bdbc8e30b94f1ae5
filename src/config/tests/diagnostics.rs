use std::fs;

use super::*;

#[track_caller]
fn errors(text: &str) -> String {
    Config::from_toml(text, Path::new("postern.toml")).map(drop).expect_err(text).to_string()
}

#[test]
fn all_mistakes_come_at_once_with_line_and_fix() {
    let shown = errors(
        r#"[service.llm]
preset = "antropic"
[profile.default]
alow = ["a.test"]
deny = ["b.test:99999"]
tunnel = ["@pypy"]
idle_timeout = 30
audit = "x"
"#,
    );
    for part in [
        "postern.toml:2:10",
        "did you mean `anthropic`?",
        "postern.toml:4:1",
        "did you mean `allow`?",
        "postern.toml:5:9",
        "from 1 to 65535",
        "did you mean `pypi`?",
        "with its unit",
        "belongs at the top",
    ] {
        assert!(shown.contains(part), "{part} is not in:\n{shown}");
    }
    assert_eq!(shown.matches("error: ").count(), 6, "{shown}");
}

#[test]
fn unsafe_or_senseless_settings_are_errors() {
    let service = "[service.a]\nhosts = ['a.test']\nsecret = 'env:A'\n";
    for (text, expected) in [
        ("[service.a]\nhosts = ['*.github.io']", "anybody can get a name"),
        ("[service.a]\nhosts = ['x.*.amazonaws.com']", "anybody can get a name"),
        ("[service.a]\nhosts = ['a.test/v1']", "has no path"),
        ("[service.a]\nhosts = ['*.a.test']", "needs `base_url`"),
        ("[service.anthropic]", "add preset"),
        ("[service.a]\npreset = 'bedrock'", "needs `region`"),
        ("[service.a]\npreset = 'azure-openai'", "needs `hosts`"),
        (
            "[service.a]\npreset = 's3'\nbucket = 'abc'\nregion = 'r'\nprefixes = ['/']",
            "is a folder",
        ),
        (&format!("{service}base_url = 'http://a.test'"), "plain HTTP"),
        (&format!("{service}base_url = 'https://b.test'"), "not among"),
        (&format!("{service}operations.x = 'GET b.test/x'"), "not among"),
        (&format!("{service}[profile.p]\ntunnel = ['*.test:22']"), "host of the service `a`"),
        (
            "[service.a]\nhosts = ['b.test', '*.a.test']\n[profile.p]\ntunnel = ['x.a.test']",
            "host of the service",
        ),
        ("[profile.p]\nservices = ['openai']", "add [service.openai]"),
        ("[profile.p]\nextends = 'q'\n[profile.q]\nextends = 'p'", "extend itself"),
        ("[profile.p]\nbudget_usd = -1", "not an amount"),
        ("[profile.p]\nbudget_usd = nan", "not an amount"),
        ("[profile.p]\nbudget_usd = 2\nmax_budget_usd = 1", "above"),
        ("[profile.p]\nsources = '10.0.0.0/8'\n[profile.q]\nsources = '10.0.0.1/8'", "also among"),
        ("[profile.p]\nallow = ['a.test, b.test']", "string of its own"),
        ("[profile.p]\ngit = true", "takes a table"),
        ("[listen]\nadmin = '0.0.0.0:15000'", "in the clear"),
        ("[listen]\nproxy = '0.0.0.0:15000'", "share a port"),
        ("[vault]\naddress = 'http://vault.test'", "plain HTTP"),
        ("[ca]\ncert = 'file:a'", "needs `key`"),
        ("[price.m]\ninput = 1", "needs `output`"),
        ("include = ['no-such-file.toml']", "cannot read"),
        ("[[test]]\nrequest = 'GET a.test'", "needs `expect`"),
        ("audit =\u{a0}'x'", "U+00A0"),
        ("audit = “x”", "U+201C"),
        ("[fleet]\nstore = 'postgres://db.test/x'", "env:DATABASE_URL"),
        ("[profile.p\nallow = [", "postern.toml:1:"),
    ] {
        let shown = errors(text);
        assert!(shown.contains(expected), "{text}\n{shown}");
    }
}

#[test]
fn a_pasted_key_is_never_quoted() {
    for text in [
        "[service.a]\nhosts = ['a.test']\nsecret = 'hunter2'",
        "[service.a]\nhosts = ['a.test']\nsecret = hunter2",
        "[service.a]\nhosts = ['a.test']\nsecret = \"hunter2",
        "[service.a]\nhosts = ['a.test']\napi_key = 'hunter2'",
        "service.a = { hosts = 7, secret = 'hunter2' }",
        "[service.a]\nhosts = ['a.test']\ncredential = 'Bearer sk-hunter2hunter2hunter2'",
        "[service.a]\npreset = 'sk-hunter2hunter2hunter2'",
        "[upstream]\nproxy = 'http://me:hunter2@proxy.test'",
        "[fleet]\nstore = 'postgres://me:hunter2@db.test/x'",
        "[profile.p]\nallow = ['https://me:hunter2@a.test']",
    ] {
        let shown = errors(text);
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn rules_that_mislead_get_a_warning() {
    let github = "[service.github]\npreset = 'github'\nsecret = 'env:A'\n";
    for (profile, expected) in [
        ("allow = ['a.test']\ndeny = ['*.test']", "can never match"),
        ("allow = ['GET a.test/x', 'a.test']", "narrows nothing"),
        ("allow = ['*.github.io']", "anybody can get a name"),
        ("allow = ['GET *']", "lets data out"),
        ("services = ['github.pusj']", "did you mean `push`?"),
        ("services = ['github.*']", "github.mergePull"),
        ("services = ['github']\nmodels = ['x']", "does nothing"),
        ("git = { repos = ['a/b'] }", "any ref may be moved"),
        ("allow = ['a.test', 'A.test.']", "narrows nothing"),
    ] {
        let warnings = config(&format!("{github}[profile.p]\n{profile}")).warnings;
        assert!(
            warnings.0.len() == 1 && warnings.to_string().contains(expected),
            "{profile}\n{warnings}"
        );
    }
}

#[test]
fn a_config_as_people_save_it_means_the_same() {
    let untidy = "\u{feff}[profile.default]\r\nallow = [\" get , head  HTTPS://Docs.Test./ \", \"https://bücher.test/a/?x=1\"]\r\n\
                  services = \" CRM \"\r\nbudget_usd = \"$5\"\r\n[service.crm]\r\nhosts = \"https://API.crm.test/\"\r\nsecret = \" env:A \"";
    assert_decisions(
        &permissions(&config(untidy), "default"),
        "HEAD https://docs.test/x => forward
         POST https://docs.test/x => not_allowed
         GET https://xn--bcher-kva.test/a/b => forward
         GET https://xn--bcher-kva.test/b => not_allowed
         GET https://api.crm.test/ +crm => swap crm.all",
    );
}

#[test]
fn included_files_add_names_once_and_have_their_own_folder() {
    let dir = tempfile::Builder::new().prefix("odd[name]").tempdir().unwrap();
    let (main, team) = (dir.path().join("postern.toml"), dir.path().join("teams/a.toml"));
    fs::create_dir(dir.path().join("teams")).unwrap();
    fs::write(&main, "include = ['teams/*.toml', '*.toml']\n[profile.base]\nservices = ['a']")
        .unwrap();
    fs::write(
        &team,
        "[service.a]\nhosts = ['a.test']\nsecret = 'file:key'\n[profile.a]\nextends = 'base'",
    )
    .unwrap();
    let config = Config::load(Some(&main)).unwrap();
    assert_decisions(&permissions(&config, "a"), "GET https://a.test/ +a => swap a.all");
    let secret = config.policy.services()[0].auth.as_ref().unwrap().secret().unwrap();
    assert!(secret.to_string().ends_with("teams/key"));
    assert!(config.watched.contains(&team) && config.watched.contains(&dir.path().join("teams")));

    fs::write(&team, "deny = ['b.test']\n[profile.base]\n[service.a]\nhosts = 'a.test'").unwrap();
    let shown = Config::load(Some(&main)).unwrap_err().to_string();
    assert!(shown.contains("already defined at") && shown.contains("of the main file"), "{shown}");
}

#[test]
fn a_flood_of_mistakes_on_one_line_gives_a_short_report() {
    let shown = errors(&format!("[profile.p]\nallow = [{}]", "'é..b',".repeat(5000)));
    assert!(shown.ends_with("and 4900 more") && shown.len() < 100_000);
}

#[test]
fn a_memory_limit_takes_the_usual_units_and_is_inherited() {
    for (text, bytes) in
        [("64 MiB", 64 << 20), ("1.5gib", 3 << 29), ("512Mi", 512 << 20), ("2 GB", 2_000_000_000)]
    {
        let profiles = format!("profile.a.max_memory = '{text}'\nprofile.b.extends = 'a'");
        let config = config(&format!("max_memory = '{text}'\n{profiles}"));
        let inherited = config.policy.profile("b").unwrap().max_memory;
        assert_eq!((config.max_memory, inherited), (Some(bytes), bytes));
    }
    for wrong in ["256", "'256'", "'1 MiB'", "'-1 GiB'", "'lots'", "'nan GiB'", "'1 TB each'"] {
        let shown = errors(&format!("profile.a.max_memory = {wrong}"));
        assert!(shown.contains("a size of at least 8 MiB"), "{shown}");
    }
}
