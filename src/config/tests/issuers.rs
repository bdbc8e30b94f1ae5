//! `[[issuer]]`.

use super::*;

const VERCEL: &str = r#"[[issuer]]
platform = "vercel"
url = "https://oidc.vercel.com/acme"
audience = "https://egress.test/vercel"
claims = { team_id = "team_1", project_id = "prj_1" }
"#;

#[test]
fn an_issuer_that_would_admit_too_much_is_refused_with_the_cause() {
    for (text, cause) in [
        (VERCEL.replace("team_id = \"team_1\", ", ""), "add `team_id`"),
        (VERCEL.replace(", project_id = \"prj_1\"", ""), "add `project_id`"),
        (VERCEL.replace("\"team_1\"", "[]"), "at least one"),
        (VERCEL.replace("https://oidc", "http://oidc"), "use https://"),
        (VERCEL.replace("/vercel\"", "/vercel?a\""), "with no query"),
        (VERCEL.replace("\"vercel\"", "\"daytona\""), "needs `keys_url`"),
        (VERCEL.replace("\"vercel\"", "\"daytona\""), "with no path"),
        (format!("{VERCEL}session = \"{{sandbox_id}}\""), "a prefix and then one claim"),
        (format!("{VERCEL}{VERCEL}session = \"vercel-b-{{sub}}\""), "a prefix of its own"),
    ] {
        let problems = Config::from_toml(&text, Path::new("postern.toml")).unwrap_err().to_string();
        assert!(problems.contains(cause), "{text}\n{problems}");
    }
}

#[test]
fn the_manuals_issuers_are_valid() {
    let blocks = include_str!("../../../docs/hosted.md").split("```toml\n").skip(1);
    let text: String = blocks.filter_map(|block| block.split("```").next()).collect();
    let issuers = config(&text).issuers;
    assert_eq!(issuers.len(), 2);
    assert_eq!(issuers[1].keys_url, "https://oidc.vercel.com/acme/.well-known/jwks");
}
