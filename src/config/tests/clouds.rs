use super::*;

fn vertex(keys: &str) -> Permissions {
    let text = format!(
        "[service.it]\npreset = 'vertex'\nproject = 'acme'\n{keys}\n[profile.p]\nallow = '*'\nservices = 'it'"
    );
    permissions(&config(&text), "p")
}

#[test]
fn vertex_is_held_to_its_project_and_regions() {
    let cases = "
        POST https://G/v1beta1/projects/acme/locations/global/GEMINI:generateContent +it => inspect
        POST https://us-east5-G/v1/projects/acme/locations/us-east5/CLAUDE/m@1:streamRawPredict +it => inspect
        POST https://aiplatform.eu.rep.googleapis.com/v1/projects/acme/locations/eu/CLAUDE/m:rawPredict +it => inspect
        POST https://G/v1/projects/acme/locations/global/CLAUDE/count-tokens:rawPredict +it => inspect
        POST https://G/v1/projects/other/locations/global/GEMINI:generateContent +it => not_allowed
        POST https://G/v1/projects/acme/locations/us-west1/GEMINI:generateContent +it => not_allowed
        POST https://us-east5-G/v1/projects/acme/locations/global/GEMINI:generateContent +it => not_allowed
        POST https://us-west1-G/v1/projects/acme/locations/us-west1/GEMINI:generateContent +it => not_allowed
        POST https://G/v1/GEMINI:generateContent +it => not_allowed
        POST https://G/v1/projects/acme/locations/global/publishers/mistralai/models/m:rawPredict +it => not_allowed
        POST https://G/v1/projects/acme/locations/global/customJobs +it => not_allowed
        POST https://G/v1/projects/acme/locations/global/cachedContents +it => not_allowed it.caches
        POST https://G/v1/projects/acme/locations/global/GEMINI:countTokens +foreign => foreign_credential";
    let cases = (cases.replace("G/", "aiplatform.googleapis.com/"))
        .replace("GEMINI", "publishers/google/models/m")
        .replace("CLAUDE", "publishers/anthropic/models");
    assert_decisions(&vertex("region = ['global', 'us-east5', 'eu']"), &cases);
}

#[test]
fn a_private_endpoint_is_held_to_them_too() {
    let count = |project| {
        format!(
            "POST https://psc.test/v1/projects/{project}/locations/global/publishers/google/models/m:countTokens +it"
        )
    };
    assert_decisions(
        &vertex("base_url = 'https://psc.test'"),
        &format!("{} => inspect\n{} => not_allowed", count("acme"), count("other")),
    );
}

#[test]
fn a_mistake_in_a_clouds_settings_is_named() {
    let cases = "
        preset = 'vertex' => `it` needs `project`
        preset = 'vertex', project = '*' => a project's id or number
        preset = 'vertex', project = 'a/b' => a project's id or number
        preset = 'vertex', project = 'a', region = [] => at least one region
        preset = 'vertex', project = 'a', region = 'evil.test/' => only letters, digits
        preset = 'gemini', project = 'a' => `project` goes with
        preset = 'gemini', secret = 'env:A', workload_identity = {} => goes with the presets
        preset = 'anthropic', secret = 'env:A', workload_identity.organization_id = 'o' => needs `federation_rule_id`
        preset = 'openai', secret = 'env:A', workload_identity.workspace_id = 'w' => openai takes no `workspace_id`
        preset = 'openai', workload_identity = {} => needs `secret`
        preset = 'openai', workload_identity.token_url = 'http://a.test' => never travels over plain HTTP";
    for (keys, cause) in cases.lines().filter_map(|line| line.split_once(" => ")) {
        let text = format!("service.it = {{ {keys} }}");
        let Err(problems) = Config::from_toml(&text, Path::new("postern.toml")) else {
            panic!("{keys} was accepted");
        };
        assert!(problems.to_string().contains(cause), "{keys}: {problems}");
    }
}
