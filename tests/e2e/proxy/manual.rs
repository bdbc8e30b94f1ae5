//! The docs point at things that exist.

use std::fs;
use std::path::{Path, PathBuf};

fn files(pattern: &str) -> Vec<(PathBuf, String)> {
    let found = glob::glob(&format!("{}/{pattern}", env!("CARGO_MANIFEST_DIR"))).unwrap().flatten();
    found.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn each_test_that_the_threat_model_names_exists() {
    let code = [files("src/**/*.rs"), files("tests/**/*.rs")].concat();
    let model = &files("SECURITY.md")[0].1;
    let lines = model.lines().filter_map(|line| line.trim().strip_prefix("- `")?.strip_suffix('`'));
    let names: Vec<_> = lines.collect();
    assert!(names.len() > 30);
    for name in names {
        assert!(code.iter().any(|(_, text)| text.contains(&format!("fn {name}()"))), "{name}");
    }
}

#[test]
fn each_link_to_a_file_leads_to_one() {
    let pages = ["*.md", "docs/*.md", "certs/*.md", "fuzz/*.md"].map(files).concat();
    assert!(pages.len() > 10);
    for (page, text) in pages {
        for target in text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next()) {
            let exists = page.parent().unwrap_or(Path::new("")).join(target).exists();
            assert!(exists || target.contains("://"), "{}: {target}", page.display());
        }
    }
}
