//! Which of git's settings a sandbox may leave for the host.

use std::path::Path;

use crate::sandbox::confine::git_config::{GitConfig, GitSetting};

/// Whether it is merged back from the sandbox's copy of a repository's config.
pub fn is_merged(setting: &GitSetting) -> bool {
    let names: &[&str] = match &*setting.section {
        "branch" => &["merge", "pushremote", "rebase", "remote"],
        "remote" => &["fetch", "pushurl", "tagopt", "url"],
        "submodule" => &["active", "url"],
        _ => &[],
    };
    setting.subsection.is_some() && names.contains(&&*setting.name)
}

pub fn is_remote_url(setting: &GitSetting) -> bool {
    setting.is("remote", "url") || setting.is("remote", "pushurl")
}

/// Whether the config has this URL for a remote of any name, as it does before a rename.
pub fn has_url(config: &GitConfig, setting: &GitSetting) -> bool {
    is_remote_url(setting) && config.has_for_any_remote(setting)
}

/// Whether a repository that the sandbox made may keep it. `is_allowed_folder` judges a local path.
pub fn is_harmless(setting: &GitSetting, is_allowed_folder: impl Fn(&Path) -> bool) -> bool {
    let value = setting.text();
    let names: &[&str] = match (&*setting.section, &*setting.name) {
        ("core", "worktree") => return is_allowed_folder(value.as_ref()),
        ("branch", "remote" | "pushremote") if value == "." || is_word(value) => return true,
        ("branch", "remote" | "pushremote") | ("remote" | "submodule", "url" | "pushurl") => {
            return is_network_url(value)
                || !value.contains(':') && is_allowed_folder(value.as_ref());
        }
        ("branch", _) => &["description", "gh-merge-base", "merge", "rebase", "vscode-merge-base"],
        ("commit" | "tag", _) => &["gpgsign"],
        ("core", _) => &[
            "autocrlf",
            "bare",
            "eol",
            "filemode",
            "ignorecase",
            "logallrefupdates",
            "precomposeunicode",
            "repositoryformatversion",
            "sparsecheckout",
            "sparsecheckoutcone",
            "symlinks",
        ],
        ("extensions", _) => &["objectformat", "refstorage", "relativeworktrees", "worktreeconfig"],
        ("index", _) => &["sparse"],
        ("init", _) => &["defaultbranch"],
        ("lfs", _) => &["access", "repositoryformatversion"],
        ("pull", _) => &["ff", "rebase"],
        ("remote", _) => &["fetch", "mirror", "partialclonefilter", "promisor", "tagopt"],
        ("submodule", _) => &["active"],
        ("user", _) => &["email", "name"],
        _ => &[],
    };
    names.contains(&&*setting.name)
}

/// Whether it could name a program or more settings, or divert git's traffic. Only for a config that
/// the host may have changed too, where an unknown setting stays if its value is a plain word.
pub fn may_run_a_program(setting: &GitSetting) -> bool {
    let (name, value) = (&*setting.name, setting.text());
    let endings = [
        "askpass",
        "clean",
        "cmd",
        "command",
        "driver",
        "editor",
        "external",
        "filter",
        "fsmonitor",
        "helper",
        "hook",
        "pack",
        "pager",
        "path",
        "program",
        "smudge",
        "textconv",
        "tunnel",
        "vcs",
        "worktree",
    ];
    ["alias", "filter", "hook", "http", "pager", "protocol", "url"].contains(&&*setting.section)
        || name != "partialclonefilter" && endings.iter().any(|ending| name.ends_with(ending))
        || name.ends_with("proxy")
        || !is_word(value)
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Not `ext::`, another remote helper, or a host that ssh would take for an option.
fn is_network_url(url: &str) -> bool {
    let authority = match url.split_once("://") {
        Some(("https" | "http" | "ssh" | "git", rest)) => rest.split('/').next(),
        Some(_) => None,
        None => {
            url.split_once(':').filter(|(_, path)| !path.starts_with(':')).map(|(host, _)| host)
        }
    };
    authority.is_some_and(|it| it.split(['@', ':']).all(is_word)) && !url.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_url_that_starts_no_other_program_is_kept() {
        for url in ["https://github.com/a/b", "git@github.com:a/b.git", "ssh://git@host:22/a"] {
            assert!(is_network_url(url), "{url}");
        }
        for url in [
            "ext::sh -c id",
            "evil://host/a",
            "ssh://-oProxyCommand=id/a",
            "ssh://git@`id`/a",
            "-oProxyCommand=id:a",
            "/a/b:c",
            "file:///a",
        ] {
            assert!(!is_network_url(url), "{url}");
        }
    }
}
