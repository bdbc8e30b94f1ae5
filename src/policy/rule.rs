//! `[METHODS] host[:port][/path]`

use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use super::{HostPattern, Methods, PathPattern, Ports, Site, variables};
use crate::domain::{Grant, Invalid};

/// Stands for a file's name in the source of a grant, which has the line 0.
const GRANT: &str = "grant";

/// An entry of the config and its location, or a grant.
#[derive(Debug)]
pub struct RuleSource {
    pub text: String,
    pub file: String,
    pub line: u32,
    label: OnceLock<Box<str>>,
}

impl RuleSource {
    pub fn new(text: impl Into<String>, file: impl Into<String>, line: u32) -> Arc<Self> {
        Arc::new(Self { text: text.into(), file: file.into(), line, label: OnceLock::new() })
    }

    /// Its label is `grant ID TEXT`.
    pub(super) fn of_grant(grant: &Grant) -> Arc<Self> {
        let text = grant.permission.text().trim().to_owned();
        let label = OnceLock::from(Box::from(format!("{GRANT} {} {text}", grant.id)));
        Arc::new(Self { text, file: GRANT.into(), line: 0, label })
    }

    pub fn is_grant(&self) -> bool {
        self.line == 0 && self.file == GRANT
    }

    /// `FILE:LINE TEXT`, as in an audit line.
    pub fn label(&self) -> &str {
        self.label.get_or_init(|| format!("{}:{} {}", self.file, self.line, self.text).into())
    }
}

impl fmt::Display for RuleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label())
    }
}

/// The list that a rule belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Allow,
    Deny,
    Tunnel,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub methods: Methods,
    /// It has a star for each variable.
    pub site: Site,
    /// The host as it was typed, if it has any.
    pub(super) host_with_variables: Option<Box<str>>,
    pub path: Option<Box<PathPattern>>,
    pub source: Arc<RuleSource>,
}

impl Rule {
    /// `text` differs from the source's when the source names a built-in list.
    pub fn parse(text: &str, effect: Effect, source: Arc<RuleSource>) -> Result<Self, Invalid> {
        let (mut methods, target) = Methods::split_off(text)?;
        if Methods::is_name(target) {
            return Err(Invalid(format!(
                "a method goes in one string with its host, as in \"{target} example.com\""
            )));
        }
        let host_with_variables = host_with_variables(target);
        let starred = host_with_variables.map(|host| {
            let stars = variables::blanked(host, "*").filter(|_| effect != Effect::Tunnel);
            let why = "a host takes a variable as in ${tenant}.example.com, and not in `tunnel`";
            Ok(target.replacen(host, &stars.ok_or_else(|| Invalid::new(why))?, 1))
        });
        let starred = starred.transpose()?;
        let (mut site, rest) = split_target(starred.as_deref().unwrap_or(target))?;
        let path = rest.split(['?', '#']).next().unwrap_or_default();
        if path != rest && !target.contains("://") {
            return Err(Invalid::new(
                "a rule cannot match a query or a fragment, and without it would cover the whole path",
            ));
        }
        let path = match path {
            folder if folder.ends_with('/') => format!("{folder}**"),
            path if effect == Effect::Deny => at_any_depth(path),
            path => path.to_owned(),
        };
        let path = match &*path {
            "" | "/**" => None,
            path => Some(Box::new(path.parse()?)),
        };
        if effect == Effect::Deny {
            site.host = site.host.in_deny();
            site.ports = if site.ports == Ports::Web { Ports::All } else { site.ports };
            // A list names the methods of downloads. To deny it is to deny its URLs.
            methods = if source.text.starts_with('@') { Methods::ANY } else { methods };
        }
        if effect == Effect::Tunnel && (path.is_some() || !methods.is_any()) {
            return Err(Invalid::new(
                "a tunnel is not read, so its rule has only a host and a port",
            ));
        }
        let host_with_variables = host_with_variables.map(Box::from);
        Ok(Self { methods, site, host_with_variables, path, source })
    }

    pub fn has_variables(&self) -> bool {
        self.host_with_variables.is_some()
            || self.path.as_ref().is_some_and(|path| path.variables().next().is_some())
    }

    /// An `allow` rule with a session's values in it. `None` if one is missing, or does not fit.
    pub(super) fn filled<'a>(self, value: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        if !self.has_variables() {
            return Some(self);
        }
        let site = Site { host: self.own_host(&value)?, ports: self.site.ports };
        let path = self.path.map(|path| path.filled(&value).map(Box::new).ok_or(()));
        Some(Self { site, host_with_variables: None, path: path.transpose().ok()?, ..self })
    }

    /// A value stays inside one label, so that it cannot choose the domain.
    pub(super) fn own_host<'a>(
        &self,
        value: impl Fn(&str) -> Option<&'a str>,
    ) -> Option<HostPattern> {
        let Some(typed) = &self.host_with_variables else { return Some(self.site.host.clone()) };
        let is_label =
            |it: &&str| it.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        let host = variables::fill(typed, |name| value(name).filter(is_label))?.parse().ok()?;
        (!matches!(host, HostPattern::Range(_))).then_some(host)
    }

    pub fn is_from_list(&self) -> bool {
        self.source.text.starts_with('@')
    }

    /// Whether it matches every request that `other` does. False if unsure.
    pub fn covers(&self, other: &Self) -> bool {
        let covers_path = |own: &PathPattern| other.path.as_ref().is_some_and(|it| own.covers(it));
        self.site.host.covers(&other.site.host)
            && (self.host_with_variables.is_none()
                || self.host_with_variables == other.host_with_variables)
            && self.site.ports.covers(other.site.ports)
            && self.methods.covers(other.methods)
            && self.path.as_deref().is_none_or(covers_path)
    }
}

fn host_with_variables(target: &str) -> Option<&str> {
    let after_scheme = target.split_once("://").filter(|(scheme, _)| !scheme.contains('/'));
    let rest = after_scheme.map_or(target, |(_, rest)| rest);
    rest.split(['/', '?', '#', ':']).next().filter(|host| host.contains("${"))
}

/// A denial's path. People read `/a/*` as all of `/a`, and `/*.exe` as every such file.
fn at_any_depth(path: &str) -> String {
    let Some((folder, last)) = path.rsplit_once('/').filter(|(_, last)| !last.contains("**"))
    else {
        return path.to_owned();
    };
    let above = if last.starts_with('*') && !folder.ends_with("**") { "/**" } else { "" };
    match last {
        "*" => format!("{folder}{above}"),
        _ => format!("{folder}{above}/{last}{}", if last.ends_with('*') { "/**" } else { "" }),
    }
}

impl Site {
    /// `host[:port]`, or a pasted URL that has no path.
    pub fn from_url(text: &str) -> Result<Self, Invalid> {
        match split_target(text)? {
            (site, "" | "/") => Ok(site),
            _ => {
                Err(Invalid::new("a host has no path: that goes in `base_url` or in an operation"))
            }
        }
    }
}

/// Splits a rule's target, or a pasted URL, into its site and what follows.
pub(super) fn split_target(target: &str) -> Result<(Site, &str), Invalid> {
    let target = match target.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) {
        Some((scheme, rest)) => {
            if !["https", "http", "wss", "ws"].iter().any(|web| scheme.eq_ignore_ascii_case(web)) {
                return Err(Invalid::new(
                    "for a protocol other than HTTP, put host:port in `tunnel`",
                ));
            }
            rest
        }
        None => target,
    };
    let end_from =
        |start: usize| target[start..].find(['/', '?', '#']).map_or(target.len(), |n| start + n);
    let mut end = end_from(0);
    if target[..end].contains('@') {
        return Err(Invalid::new("a rule cannot hold a user name or a password"));
    }
    // After an address, `/24` is the length of a range.
    if target[end..].starts_with('/')
        && target[..end].trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    {
        let length =
            target[end + 1..end_from(end + 1)].split([':', ']']).next().unwrap_or_default();
        if !length.is_empty() && length.bytes().all(|b| b.is_ascii_digit()) {
            end = end_from(end + 1);
        }
    }
    Ok((target[..end].parse()?, &target[end..]))
}
