//! What `postern learn` gathers for one profile, and the TOML that it prints.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::counted;
use crate::cli::terminal::printable;
use crate::domain::{Host, Refusal};
use crate::policy::{Facts, HostPattern, Methods, Ports, Profile, fix_for_config, plain_start};

/// A host with more top folders than this is proposed whole.
const MAX_FOLDERS: usize = 20;
const MAX_CHOICES: usize = 50;

/// What would let one request through.
pub enum Suggestion {
    List(&'static str),
    Rule(Facts),
    Operation(String),
    /// No rule would allow it, so it is left to the operator.
    Choice(Refusal),
}

#[derive(Clone, Copy)]
pub struct Style {
    pub by_path: bool,
    /// How many hosts below one domain make a wildcard.
    pub wildcards: Option<usize>,
}

/// Each entry has its count of requests.
#[derive(Default)]
pub struct Proposal {
    lists: BTreeMap<String, u64>,
    /// The port is `None` for 443 and 80.
    sites: BTreeMap<(Host, Option<u16>), SeenHost>,
    operations: BTreeMap<String, u64>,
    choices: BTreeMap<String, u64>,
}

#[derive(Default)]
struct SeenHost {
    whole: Use,
    /// By the first segment of the path.
    folders: BTreeMap<String, Folder>,
    needs_whole: bool,
}

struct Folder {
    used: Use,
    /// What all its paths start with.
    stem: String,
    is_one_path: bool,
}

#[derive(Default, Clone, Copy)]
struct Use {
    count: u64,
    methods: Methods,
}

impl Proposal {
    pub fn add(&mut self, suggestion: Suggestion, count: u64) {
        match suggestion {
            Suggestion::List(name) => *self.lists.entry(name.to_owned()).or_default() += count,
            Suggestion::Operation(name) => *self.operations.entry(name).or_default() += count,
            Suggestion::Choice(Refusal { message, fix, .. }) => {
                let text = format!(
                    "{message}{}",
                    fix.map(|fix| format!("; {}", fix_for_config(&fix))).unwrap_or_default()
                );
                if self.choices.len() < MAX_CHOICES || self.choices.contains_key(&text) {
                    *self.choices.entry(text).or_default() += count;
                }
            }
            Suggestion::Rule(Facts { origin, method, target, .. }) => {
                let port = Some(origin.port).filter(|port| !Ports::Web.contains(*port));
                let used = Use { count, methods: Methods::like(&method) };
                self.sites.entry((origin.host, port)).or_default().add(target.path(), used);
            }
        }
    }

    pub fn write(
        self,
        out: &mut impl Write,
        name: &str,
        profile: &Profile,
        style: Style,
    ) -> io::Result<()> {
        writeln!(out, "\n[profile.{name}]")?;
        if profile.observe {
            writeln!(out, "mode = \"enforce\"")?;
        }
        let mut rules = Vec::from_iter(self.lists);
        rules.extend(rules_for(self.sites, style));
        write_list(out, "allow", &profile.allow.config_entries(), &rules)?;
        write_list(
            out,
            "services",
            &profile.granted.config_entries(),
            &Vec::from_iter(self.operations),
        )?;
        for (text, count) in self.choices {
            writeln!(
                out,
                "# Left for you to decide ({}): {}",
                counted(count, "request"),
                printable(&text)
            )?;
        }
        Ok(())
    }
}

impl Use {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.methods = self.methods.with(other.methods);
    }
}

impl SeenHost {
    fn add(&mut self, path: &str, used: Use) {
        self.whole.add(used);
        let stem = plain_start(path);
        let Some(first) = stem.split('/').nth(1).filter(|_| !self.needs_whole) else {
            self.needs_whole = true;
            return;
        };
        let fresh = || Folder { used: Use::default(), stem: stem.to_owned(), is_one_path: true };
        let folder = self.folders.entry(first.to_owned()).or_insert_with(fresh);
        folder.used.add(used);
        folder.is_one_path &= folder.stem == path.trim_end_matches('/');
        let shared =
            folder.stem.split('/').zip(stem.split('/')).skip(1).take_while(|(a, b)| a == b);
        folder.stem.truncate(shared.map(|(segment, _)| segment.len() + 1).sum());
        self.needs_whole = self.folders.len() > MAX_FOLDERS;
    }
}

fn rules_for(sites: BTreeMap<(Host, Option<u16>), SeenHost>, style: Style) -> Vec<(String, u64)> {
    let wildcard = |host: &Host| {
        let parent = host.name().filter(|_| style.wildcards.is_some())?.as_str().split_once('.')?.1;
        let pattern: HostPattern =
            format!("*.{parent}").parse().ok().filter(|_| parent.contains('.'))?;
        (!pattern.is_publicly_registrable()).then(|| pattern.to_string())
    };
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for ((host, port), site) in sites {
        families.entry((wildcard(&host), port)).or_default().push((host, site));
    }
    let mut rules = Vec::new();
    for ((wildcard, port), family) in families {
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        let mut propose = |host: &str, path: &str, used: Use| {
            rules.push((
                format!("{} {host}{port}{path}", used.methods).trim_start().to_owned(),
                used.count,
            ));
        };
        if let Some(wildcard) = wildcard.filter(|_| Some(family.len()) >= style.wildcards) {
            let mut used = Use::default();
            family.iter().for_each(|(_, site)| used.add(site.whole));
            propose(&wildcard, "", used);
            continue;
        }
        for (host, site) in family {
            // After an address, a number would be read as the length of a range.
            let reads_as_range = |first: &String| {
                host.name().is_none() && first.starts_with(|c: char| c.is_ascii_digit() || c == ':')
            };
            if !style.by_path || site.needs_whole || site.folders.keys().any(reads_as_range) {
                propose(&host.to_string(), "", site.whole);
                continue;
            }
            for Folder { used, stem, is_one_path } in site.folders.into_values() {
                propose(
                    &host.to_string(),
                    &if is_one_path { stem } else { format!("{stem}/**") },
                    used,
                );
            }
        }
    }
    rules
}

fn write_list(
    out: &mut impl Write,
    key: &str,
    kept: &[&str],
    new: &[(String, u64)],
) -> io::Result<()> {
    if new.is_empty() {
        return Ok(());
    }
    writeln!(out, "{key} = [")?;
    for text in kept {
        writeln!(out, "  {},", toml::Value::from(*text))?;
    }
    for (text, count) in new {
        writeln!(
            out,
            "  {},  # new: {}",
            toml::Value::from(text.as_str()),
            counted(*count, "request")
        )?;
    }
    writeln!(out, "]")
}
