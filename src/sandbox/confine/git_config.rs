//! Git's config files, parsed as git's `config.c` does. Postern runs no git on what a sandbox wrote.

use std::collections::HashSet;
use std::fmt::Write;
use std::ops::Range;

/// Each setting has a copy of its header, so a small file can take far more once it is parsed.
const MAX_PARSED_SIZE: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GitSetting {
    /// In lower case, as is `name`.
    pub section: String,
    pub subsection: Option<String>,
    pub name: String,
    /// `None` for a name alone, which means true.
    pub value: Option<String>,
}

#[derive(Default)]
pub struct GitConfig {
    text: String,
    /// Each with its place in the text.
    settings: Vec<(GitSetting, Range<usize>)>,
    /// About what the settings take in memory.
    size: usize,
    distinct: HashSet<GitSetting>,
    /// The name and the value of each setting of a remote.
    of_remotes: HashSet<(String, Option<String>)>,
}

impl GitSetting {
    pub fn is(&self, section: &str, name: &str) -> bool {
        self.section == section && self.name == name
    }

    pub fn text(&self) -> &str {
        self.value.as_deref().unwrap_or("true")
    }

    pub fn is_true(&self) -> bool {
        !["false", "no", "off", "0", ""].contains(&&*self.text().to_ascii_lowercase())
    }

    /// As `git config` spells it.
    pub fn key(&self) -> String {
        let parts = [Some(&self.section), self.subsection.as_ref(), Some(&self.name)];
        parts.into_iter().flatten().cloned().collect::<Vec<_>>().join(".")
    }
}

impl GitConfig {
    /// For a config that is only read. Git takes any bytes, such as a name in Latin-1.
    pub fn parse_lossy(bytes: Vec<u8>) -> Self {
        Self::parse(String::from_utf8_lossy(&bytes).into_owned().into()).unwrap_or_default()
    }

    /// `None` if git would refuse it, or if it is huge or not UTF-8.
    pub fn parse(bytes: Vec<u8>) -> Option<Self> {
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
        let mut rest = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let (mut settings, mut header, mut size) = (Vec::new(), None, 0);
        loop {
            rest = rest.trim_start_matches(is_space);
            let start = text.len() - rest.len();
            match next(&mut rest) {
                None => break,
                Some('#' | ';') => rest = rest.split_once('\n').map_or("", |(_, after)| after),
                Some('[') => header = Some(parse_header(&mut rest)?),
                Some(first) if first.is_ascii_alphabetic() => {
                    rest = &text[start..];
                    let name = word(&mut rest, |c| c.is_ascii_alphanumeric() || c == '-');
                    rest = rest.trim_start_matches([' ', '\t']);
                    let value = match next(&mut rest) {
                        None | Some('\n') => None,
                        Some('=') => Some(parse_value(&mut rest)?),
                        Some(_) => return None,
                    };
                    let (section, subsection): (String, Option<String>) = header.clone()?;
                    size += size_of::<GitSetting>()
                        + section.len()
                        + subsection.as_ref().map_or(0, String::len);
                    if size > MAX_PARSED_SIZE {
                        return None;
                    }
                    let setting = GitSetting { section, subsection, name, value };
                    settings.push((setting, start..text.len() - rest.len()));
                }
                Some(_) => return None,
            }
        }
        let all = || settings.iter().map(|(setting, _)| setting);
        let remotes = all().filter(|it| it.section == "remote");
        let of_remotes = remotes.map(|it| (it.name.clone(), it.value.clone())).collect();
        Some(Self {
            size: size + text.len(),
            text,
            distinct: all().cloned().collect(),
            of_remotes,
            settings,
        })
    }

    pub fn settings(&self) -> impl DoubleEndedIterator<Item = &GitSetting> {
        self.settings.iter().map(|(setting, _)| setting)
    }

    /// Far from the sizes at which it could no longer be read or parsed.
    pub fn is_small(&self) -> bool {
        self.size <= MAX_PARSED_SIZE / 8
    }

    pub fn has(&self, setting: &GitSetting) -> bool {
        self.distinct.contains(setting)
    }

    /// Whether a remote of any name has this setting's name and value.
    pub fn has_for_any_remote(&self, setting: &GitSetting) -> bool {
        self.of_remotes.contains(&(setting.name.clone(), setting.value.clone()))
    }

    /// The last value of a key that has no subsection.
    pub fn get(&self, section: &str, name: &str) -> Option<&GitSetting> {
        self.settings().rfind(|it| it.is(section, name) && it.subsection.is_none())
    }

    /// The text without some settings, and with others at its end. Comments stay.
    pub fn edited(&self, removed: &[&GitSetting], added: &[&GitSetting]) -> String {
        let (mut text, mut from) = (String::new(), 0);
        let removed: HashSet<_> = removed.iter().collect();
        for (_, place) in self.settings.iter().filter(|(it, _)| removed.contains(&it)) {
            text += self.text[from..place.start].trim_end_matches([' ', '\t']);
            if !text.ends_with('\n') {
                text.push('\n');
            }
            from = place.end;
        }
        text += &self.text[from..];
        // A value that ends in a backslash goes on in the next line.
        if !added.is_empty() && (!text.ends_with('\n') || text.trim_end().ends_with('\\')) {
            text += "\n\n";
        }
        text + &Self::render(added.iter().copied())
    }

    pub fn render<'a>(settings: impl IntoIterator<Item = &'a GitSetting>) -> String {
        let quoted = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"");
        let (mut text, mut header) = (String::new(), None);
        for GitSetting { section, subsection, name, value } in settings {
            if header.replace((section, subsection)) != Some((section, subsection)) {
                let subsection = subsection.as_ref().map(|it| format!(" \"{}\"", quoted(it)));
                let _ = writeln!(text, "[{section}{}]", subsection.unwrap_or_default());
            }
            let is_plain = |c: char| c.is_ascii_graphic() && !"\\\"#;".contains(c);
            let _ = match value {
                None => writeln!(text, "\t{name}"),
                Some(value) if value.chars().all(is_plain) => writeln!(text, "\t{name} = {value}"),
                Some(value) => {
                    writeln!(text, "\t{name} = \"{}\"", quoted(value).replace('\n', "\\n"))
                }
            };
        }
        text
    }
}

fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\n' | '\r')
}

/// CR LF reads as LF.
fn next(rest: &mut &str) -> Option<char> {
    if rest.starts_with("\r\n") {
        *rest = &rest[1..];
    }
    let next = rest.chars().next()?;
    *rest = &rest[next.len_utf8()..];
    Some(next)
}

fn word(rest: &mut &str, belongs: impl Fn(char) -> bool) -> String {
    let (word, after) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
    *rest = after;
    word.to_ascii_lowercase()
}

fn parse_header(rest: &mut &str) -> Option<(String, Option<String>)> {
    let name = word(rest, |c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let (section, dotted) = name.split_once('.').map_or((&*name, None), |(a, b)| (a, Some(b)));
    if let Some(after) = rest.strip_prefix(']') {
        *rest = after;
        return Some((section.into(), dotted.map(Into::into)));
    }
    *rest = rest.strip_prefix([' ', '\t'])?.trim_start_matches([' ', '\t']).strip_prefix('"')?;
    let mut subsection = dotted.map(|it| format!("{it}.")).unwrap_or_default();
    loop {
        match next(rest)? {
            '"' => break,
            '\n' => return None,
            '\\' => subsection.push(next(rest).filter(|c| *c != '\n')?),
            other => subsection.push(other),
        }
    }
    *rest = rest.strip_prefix(']')?;
    Some((section.into(), Some(subsection)))
}

fn parse_value(rest: &mut &str) -> Option<String> {
    let (mut value, mut spaces) = (String::new(), String::new());
    let (mut is_quoted, mut is_comment) = (false, false);
    loop {
        match next(rest).unwrap_or('\n') {
            '\n' => return (!is_quoted).then_some(value),
            _ if is_comment => {}
            c if is_space(c) && !is_quoted => spaces.extend((!value.is_empty()).then_some(c)),
            '#' | ';' if !is_quoted => is_comment = true,
            c => {
                value.extend(spaces.drain(..));
                match c {
                    '"' => is_quoted = !is_quoted,
                    '\\' => value.extend(match next(rest).unwrap_or('\n') {
                        '\n' => None,
                        'n' => Some('\n'),
                        't' => Some('\t'),
                        'b' => Some('\x08'),
                        escaped @ ('\\' | '"') => Some(escaped),
                        _ => return None,
                    }),
                    _ => value.push(c),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// What `git config --list` makes of it.
    fn by_git(text: &str) -> Option<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut git = Command::new("git");
        let output = git.args(["config", "-lz", "--file"]).arg(file.path()).output().unwrap();
        // An older git reads a bare carriage return inside a value as a space.
        output
            .status
            .success()
            .then(|| String::from_utf8(output.stdout).unwrap().replace('\r', " "))
    }

    fn listed(config: &GitConfig) -> String {
        let value = |it: &GitSetting| it.value.as_ref().map(|value| format!("\n{value}"));
        let lines = config.settings().map(|it| it.key() + &value(it).unwrap_or_default() + "\0");
        String::from_iter(lines).replace('\r', " ")
    }

    #[test]
    fn a_small_file_cannot_parse_into_a_huge_one() {
        let config = |count| format!("[a \"{}\"]\n{}", "x".repeat(1 << 20), "b\n".repeat(count));
        assert!(GitConfig::parse(config(2).into()).is_some());
        assert!(GitConfig::parse(config(100_000).into()).is_none());
    }

    #[test]
    fn it_reads_what_git_reads() {
        for text in [
            "[core]\n\tbare = false\n\tFileMode\n",
            "\u{feff}[Core] fsmonitor = x [a] b = c\r\n[remote \"O\\\"r\"]url=a\\\n b # c",
            "[user]\nname = \"a ; b\\n\" c  ;\\\n[core]pager=less\n[a.B]c=\n",
            "[user]\nname = a\r[core]\rfsmonitor = x\n# a\r[core]\n[a.b \"c\"]\nd = \\",
            "[core]\nx = \"open\n",
            "[core\n",
            "[core]\nx y\n",
            "[core]\nx = \\q\n",
        ] {
            let config = GitConfig::parse(text.into());
            assert_eq!(config.as_ref().map(listed), by_git(text), "{text:?}");
            let Some(config) = config else { continue };
            assert_eq!(by_git(&GitConfig::render(config.settings())), Some(listed(&config)));
            let all: Vec<_> = config.settings().collect();
            assert_eq!(by_git(&config.edited(&all, &all)), Some(listed(&config)), "{text:?}");
            assert_eq!(by_git(&config.edited(&[], &all)), Some(listed(&config).repeat(2)));
        }
    }
}
