//! Finding the rule for a request among many.

use foldhash::HashMap;

use super::addresses::is_whole_range;
use super::index::HostMap;
use super::path::{Ambiguity, Path};
use super::{Facts, PathPattern, Rule};
use crate::domain::{Host, Origin};

const MAX_COMPARED: usize = 32;

/// Rules, filed by host and then by the fixed start of their path.
#[derive(Debug, Default)]
pub struct RuleSet {
    rules: Vec<Rule>,
    hosts: HostMap<AtHost>,
    has_whole_ranges: bool,
}

#[derive(Debug, Default)]
struct AtHost {
    whole: Vec<usize>,
    paths: Option<Box<Paths>>,
}

#[derive(Debug, Default)]
struct Paths {
    by_stem: HashMap<Box<str>, Vec<usize>>,
    longest_stem: usize,
    /// One rule for each port that has any.
    by_port: Vec<usize>,
}

impl RuleSet {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut hosts = HostMap::<AtHost>::default();
        for (index, rule) in rules.iter().enumerate() {
            let at_host = hosts.entry(&rule.site.host);
            let Some(path) = &rule.path else {
                at_host.whole.push(index);
                continue;
            };
            let paths = at_host.paths.get_or_insert_default();
            paths.by_stem.entry(path.stem().into()).or_default().push(index);
            paths.longest_stem = paths.longest_stem.max(path.stem().len());
            let is_alike = |other: &Rule| {
                other.site.ports == rule.site.ports
                    && other.host_with_variables == rule.host_with_variables
            };
            if !paths.by_port.iter().any(|&other| is_alike(&rules[other])) {
                paths.by_port.push(index);
            }
        }
        Self { has_whole_ranges: rules.iter().any(is_whole_range), rules, hosts }
    }

    pub(super) fn has_whole_ranges(&self) -> bool {
        self.has_whole_ranges
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Its entries as they stand in the config, where one `@list` makes many rules.
    pub fn config_entries(&self) -> Vec<&str> {
        let mut texts = Vec::from_iter(self.rules.iter().map(|rule| rule.source.text.as_str()));
        texts.dedup();
        texts
    }

    /// A rule that surely matches, among those that are `wanted`.
    pub fn granting(
        &self,
        facts: &Facts,
        wanted: impl Fn(&Rule) -> bool,
    ) -> Result<Option<&Rule>, Ambiguity> {
        let applies = |rule: &Rule| rule.methods.contains(&facts.method) && wanted(rule);
        self.find(facts, applies, |pattern, path, _| pattern.matches(path))
    }

    /// A rule that might match, among those that are `wanted`.
    pub(super) fn denying(
        &self,
        facts: &Facts,
        wanted: impl Fn(&Rule) -> bool,
    ) -> Result<Option<&Rule>, Ambiguity> {
        let applies = |rule: &Rule| rule.methods.might_contain(&facts.method) && wanted(rule);
        self.find(facts, applies, |pattern, _, folded| pattern.might_match(folded))
    }

    /// The path is read only if no rule for the whole host settles the matter.
    fn find(
        &self,
        facts: &Facts,
        applies: impl Fn(&Rule) -> bool,
        matches: impl Fn(&PathPattern, &Path<'_>, &Path<'_>) -> bool,
    ) -> Result<Option<&Rule>, Ambiguity> {
        if self.rules.is_empty() {
            return Ok(None);
        }
        let Origin { host, port, .. } = &facts.origin;
        let on_port = |rule: &Rule| rule.site.ports.contains(*port);
        let mut has_paths = false;
        for at_host in self.hosts.at(host) {
            if let Some(rule) = self.listed(&at_host.whole).find(|r| on_port(r) && applies(r)) {
                return Ok(Some(rule));
            }
            has_paths |= at_host.paths.iter().any(|paths| self.listed(&paths.by_port).any(on_port));
        }
        if !has_paths {
            return Ok(None);
        }
        let path = Path::read(facts.target.path())?;
        let folded = path.folded();
        Ok(self.under(host, folded.split()).find(|rule| {
            let fits = |pattern: &PathPattern| matches(pattern, &path, &folded);
            on_port(rule) && applies(rule) && rule.path.as_deref().is_some_and(fits)
        }))
    }

    /// The rules with a path whose stem starts this one.
    fn under<'a>(&'a self, host: &Host, path: &str) -> impl Iterator<Item = &'a Rule> {
        self.hosts.at(host).filter_map(|at_host| at_host.paths.as_deref()).flat_map(move |paths| {
            let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
            (ends.take_while(|end| *end <= paths.longest_stem))
                .filter_map(move |end| paths.by_stem.get(&path[..end]))
                .flat_map(|indices| self.listed(indices))
        })
    }

    /// The rules for a host that have no path, and one with a path for each port that has any.
    pub fn at<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a Rule> {
        self.hosts.at(host).flat_map(|at_host| {
            let with_paths = at_host.paths.iter().flat_map(|paths| self.listed(&paths.by_port));
            self.listed(&at_host.whole).chain(with_paths)
        })
    }

    /// The rules that match every request that `rule` does, itself included if it is one of these.
    ///
    /// It gives up where very many rules share a host and the start of their path.
    pub fn covering<'a>(&'a self, rule: &Rule) -> impl Iterator<Item = &'a Rule> {
        let stem = rule.path.as_ref().map_or("", |path| path.stem());
        let near = rule.site.host.example().map(|host| {
            let whole = self.at(&host).filter(|other| other.path.is_none());
            whole.chain(self.under(&host, stem)).take(MAX_COMPARED).collect::<Vec<_>>()
        });
        near.into_iter().flatten().filter(|other| other.covers(rule))
    }

    fn listed<'a>(&'a self, indices: &'a [usize]) -> impl Iterator<Item = &'a Rule> {
        indices.iter().map(|&index| &self.rules[index])
    }
}
