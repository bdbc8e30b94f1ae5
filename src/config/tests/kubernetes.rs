use super::*;

#[test]
fn a_table_that_would_match_no_pod_is_refused_with_the_cause() {
    let valid = "namespace.agents.profiles = ['default']\n";
    for (keys, cause) in [
        (String::new(), "needs `namespace`"),
        (valid.replace("agents", "Agents"), "small letters"),
        (valid.replace("default", "defualt"), "defualt"),
        (format!("{valid}label_prefix = 'sandbox.users.io'"), "a domain and a slash"),
        (format!("{valid}api = 'http://cluster.test'"), "https://"),
    ] {
        let text = format!("[profile.default]\n[kubernetes]\n{keys}");
        let problems = Config::from_toml(&text, Path::new("postern.toml")).unwrap_err().to_string();
        assert!(problems.contains(cause), "{text}\n{problems}");
    }
}
