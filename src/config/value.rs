//! Reading typed values out of parsed TOML. A reader that gives `None` has reported why.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use ipnet::IpNet;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::{Diagnostic, Diagnostics, SourceFile, Span, suggest};
use super::keys::{self, Keys, ValueKind};
use crate::domain::{Origin, SecretRef, Usd};
use crate::policy::HostPattern;

const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);

pub type Tree<'a> = Spanned<DeValue<'a>>;

/// What can be parsed of a file. The rest is reported.
pub fn parse<'a>(source: &'a Arc<SourceFile>, report: &Diagnostics) -> Tree<'a> {
    let (table, errors) = DeTable::parse_recoverable(&source.text);
    let mut last_line = None;
    for error in errors {
        let span = error.span().map(|range| Span { source: source.clone(), range });
        // One mistake causes several errors on its line.
        let line = span.as_ref().map(Span::to_string);
        if last_line.replace(line.clone()) != Some(line) {
            let help = span.as_ref().and_then(look_alike);
            report.add(Diagnostic::error(span, error.message()).help(help));
        }
    }
    Spanned::new(0..0, DeValue::Table(table.into_inner()))
}

/// Text pasted from a page often has spaces and quotes that only look like TOML's.
fn look_alike(span: &Span) -> Option<String> {
    let text = &span.source.text;
    let near = &text[text.floor_char_boundary(span.range.start.saturating_sub(3))
        ..text.ceil_char_boundary(span.range.end + 3)];
    let odd = near.chars().find(|c| !c.is_ascii() && !c.is_alphanumeric())?;
    Some(format!(
        "the character U+{:04X} stands here: type a plain space or quote in its place",
        u32::from(odd)
    ))
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    /// The key whose value it is.
    pub key: &'a str,
    pub report: &'a Diagnostics,
    source: &'a Arc<SourceFile>,
    key_span: (usize, usize),
    tree: &'a Tree<'a>,
}

impl<'a> Value<'a> {
    pub fn root(source: &'a Arc<SourceFile>, tree: &'a Tree<'a>, report: &'a Diagnostics) -> Self {
        Self { key: "", report, source, key_span: (0, 0), tree }
    }

    pub fn span(self) -> Span {
        Span { source: self.source.clone(), range: self.tree.span() }
    }

    pub fn key_span(self) -> Span {
        Span { source: self.source.clone(), range: self.key_span.0..self.key_span.1 }
    }

    pub fn error<T>(self, message: impl Display) -> Option<T> {
        self.error_with(message, None)
    }

    pub fn error_with<T>(
        self,
        message: impl Display,
        help: impl Into<Option<String>>,
    ) -> Option<T> {
        self.report.add(Diagnostic::error(Some(self.span()), message.to_string()).help(help));
        None
    }

    pub fn warn(self, message: impl Into<String>, help: impl Into<Option<String>>) {
        self.report.add(Diagnostic::warning(self.span(), message).help(help));
    }

    pub fn accept<T>(self, result: Result<T, impl Display>) -> Option<T> {
        result.map_or_else(|why| self.error(why), Some)
    }

    /// Reports what the key takes in place of this value.
    pub fn expected<T>(self, wanted: impl Display) -> Option<T> {
        self.error(format!("`{}` takes {wanted}", self.key))
    }

    /// Reports that `name` is none of the `known` ones, and suggests the closest.
    pub fn unknown<'k, T>(
        self,
        kind: &str,
        name: &str,
        known: impl Iterator<Item = &'k str>,
    ) -> Option<T> {
        self.error_with(format!("there is no {kind} {name:?}"), suggest(name, known))
    }

    fn mismatch<T>(self, wanted: &str) -> Option<T> {
        self.expected(format!("{wanted}, not this {}", self.tree.get_ref().type_str()))
    }

    pub fn is_table(self) -> bool {
        self.tree.get_ref().is_table()
    }

    /// Whether it is `"off"` or `false`.
    pub fn is_off(self) -> bool {
        let value = self.tree.get_ref();
        value.as_bool() == Some(false)
            || value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("off"))
    }

    /// Without the spaces round it.
    pub fn text(self) -> Option<&'a str> {
        match self.tree.get_ref().as_str().map(str::trim) {
            Some("") => self.error(format!("`{}` cannot have an empty text", self.key)),
            Some(text) => Some(text),
            None => self.mismatch("text in quotes"),
        }
    }

    pub fn string(self) -> Option<String> {
        self.text().map(str::to_owned)
    }

    /// Text, or a number that was written without quotes.
    pub fn text_or_number(self) -> Option<&'a str> {
        match self.tree.get_ref() {
            DeValue::Integer(number) if number.radix() == 10 => Some(number.as_str()),
            DeValue::Float(number) => Some(number.as_str()),
            _ => self.text(),
        }
    }

    pub fn parsed<T: FromStr<Err: Display>>(self) -> Option<T> {
        self.accept(self.text()?.parse())
    }

    pub fn flag(self) -> Option<bool> {
        self.tree.get_ref().as_bool().or_else(|| self.mismatch("true or false"))
    }

    pub fn count(self, range: RangeInclusive<u32>) -> Option<u32> {
        let number = self.text_or_number()?.parse().ok().filter(|number| range.contains(number));
        let (min, max) = range.into_inner();
        number.or_else(|| self.expected(format!("a whole number from {min} to {max}")))
    }

    /// In bytes, from a text such as `"256 MiB"`, `"1.5GB"` or `"512Mi"`.
    pub fn size(self, least_mebibytes: usize) -> Option<usize> {
        let text = self.text_or_number()?.to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = match unit.strip_suffix('b').unwrap_or(unit) {
            "m" => 1e6,
            "g" => 1e9,
            "mi" => f64::from(1 << 20),
            "gi" => f64::from(1 << 30),
            _ => f64::NAN,
        };
        let range = (least_mebibytes << 20) as f64..1e15;
        match number.trim().parse::<f64>().map(|number| number * unit) {
            Ok(bytes) if range.contains(&bytes) => Some(bytes as usize),
            _ => self.expected(format!(
                "a size of at least {least_mebibytes} MiB, such as \"256 MiB\" or \"2 GiB\""
            )),
        }
    }

    pub fn dollars(self) -> Option<Usd> {
        let text = self.text_or_number()?;
        match text.parse() {
            Ok(dollars) if text.contains(['e', 'E']) => self.accept(Usd::from_dollars(dollars)),
            _ => self.accept(text.parse()),
        }
    }

    pub fn duration(self) -> Option<Duration> {
        match humantime::parse_duration(self.text_or_number()?) {
            Ok(time) if !time.is_zero() && time <= MAX_DURATION => Some(time),
            _ => self.expected(r#"a time above zero with its unit, such as "90s", "30m" or "8h""#),
        }
    }

    /// One of `choices`, in any case.
    pub fn choice(self, choices: &[&'static str]) -> Option<&'static str> {
        let text = self.text()?;
        let choice = choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text));
        let help = || suggest(text, choices.iter().copied());
        choice.or_else(|| self.error_with(format!("`{}` cannot be {text:?}", self.key), help()))
    }

    /// Where its relative paths start.
    pub fn folder(self) -> &'a Path {
        &self.source.dir
    }

    pub fn path(self) -> Option<PathBuf> {
        Some(self.folder().join(self.text()?))
    }

    pub fn url(self) -> Option<(Uri, Origin)> {
        let url = self.text()?.parse::<Uri>().ok();
        let url = url.or_else(|| self.expected("a URL such as \"https://example.com\""))?;
        let origin = self.accept(Origin::of_url(&url))?;
        Some((url, origin))
    }

    /// The URL of a service that a secret is sent to.
    pub fn tls_url(self) -> Option<(Uri, Origin)> {
        self.url_unless(|origin| !origin.tls)
    }

    /// The URL of a source of secrets. Plain HTTP will do on this machine.
    pub fn private_url(self) -> Option<Uri> {
        Some(self.url_unless(|origin| !origin.is_confidential())?.0)
    }

    fn url_unless(self, is_clear: impl Fn(&Origin) -> bool) -> Option<(Uri, Origin)> {
        let (url, origin) = self.url()?;
        if is_clear(&origin) {
            return self.error("a secret never travels over plain HTTP: use https://");
        }
        Some((url, origin))
    }

    pub fn range(self) -> Option<IpNet> {
        match self.text()?.parse() {
            Ok(HostPattern::Range(range)) => Some(range),
            _ => self.expected("addresses, or ranges such as \"10.200.0.0/16\""),
        }
    }

    pub fn secret(self) -> Option<SecretRef> {
        match self.accept(SecretRef::parse(self.text()?, &self.source.dir))? {
            SecretRef::Command(_) if !self.report.allows_commands => self.error_with(
                "a config that is found in a project cannot run a command",
                "move it to your own config or to --secret, or name this file with --config"
                    .to_owned(),
            ),
            secret => Some(secret),
        }
    }

    /// A secret of Postern itself.
    pub fn own_secret(self) -> Option<SecretRef<String>> {
        self.accept(self.secret()?.fixed())
    }

    /// The items of a list. Anything else counts as a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.tree.get_ref().as_array() {
            Some(items) => items.iter().map(|tree| Self { tree, ..self }).collect(),
            None => vec![self],
        }
    }

    pub fn list<T>(self, read: impl FnMut(Self) -> Option<T>) -> Vec<T> {
        self.items().into_iter().filter_map(read).collect()
    }

    /// The entries of a table whose keys are the user's own, in the order of the file.
    pub fn entries(self) -> Vec<Self> {
        let Some(table) = self.tree.get_ref().as_table() else {
            return self.mismatch("a table").unwrap_or_default();
        };
        let entry = |(key, tree): (&'a Spanned<toml::de::DeString<'a>>, _)| Self {
            key: key.get_ref().trim(),
            key_span: (key.span().start, key.span().end),
            tree,
            ..self
        };
        let mut entries: Vec<Self> = table.iter().map(entry).collect();
        entries.sort_by_key(|entry| entry.key_span);
        entries
    }

    /// A table with fixed keys. Any other key is reported.
    pub fn table(self, keys: Keys) -> Table<'a> {
        let mut entries = self.entries();
        for entry in entries.extract_if(.., |entry| !keys.iter().any(|key| key.name == entry.key)) {
            let close = suggest(entry.key, keys.iter().map(|key| key.name));
            let problem =
                Diagnostic::error(Some(entry.key_span()), format!("unknown key {:?}", entry.key));
            self.report.add(problem.help(keys::home_of(entry.key).or(close)));
        }
        Table { at: self, keys, entries }
    }
}

pub struct Table<'a> {
    pub at: Value<'a>,
    keys: Keys,
    /// The first with a key counts.
    entries: Vec<Value<'a>>,
}

impl<'a> Table<'a> {
    /// Takes from `defaults` whatever this table leaves out.
    pub fn fall_back_on(&mut self, defaults: Self) {
        self.entries.extend(defaults.entries);
    }

    /// What the table and each of its fallbacks give for a key.
    pub fn all(&self, key: &str) -> impl DoubleEndedIterator<Item = Value<'a>> {
        debug_assert!(self.keys.iter().any(|known| known.name == key), "`{key}` is not declared");
        self.entries.iter().copied().filter(move |entry| entry.key == key)
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        self.all(key).next()
    }

    /// What the table gives itself, not through a fallback.
    pub fn own(&self, key: &str) -> Option<Value<'a>> {
        self.get(key).filter(|value| Arc::ptr_eq(value.source, self.at.source))
    }

    pub fn read<T>(&self, key: &str, read: impl FnOnce(Value<'a>) -> Option<T>) -> Option<T> {
        self.get(key).and_then(read)
    }

    pub fn duration_or(&self, key: &str, default: Duration) -> Duration {
        self.read(key, Value::duration).unwrap_or(default)
    }

    pub fn list<T>(&self, key: &str, read: impl FnMut(Value<'a>) -> Option<T>) -> Vec<T> {
        self.get(key).map(|value| value.list(read)).unwrap_or_default()
    }

    pub fn entries(&self, key: &str) -> Vec<Value<'a>> {
        self.get(key).map(Value::entries).unwrap_or_default()
    }

    /// The table under a key. An absent one is empty.
    pub fn table(&self, key: &str) -> Self {
        let keys = match self.keys.iter().find(|known| known.name == key).map(|known| &known.kind) {
            Some(ValueKind::Table(keys)) => keys,
            _ => &[][..],
        };
        self.get(key)
            .map_or(Self { at: self.at, keys, entries: Vec::new() }, |value| value.table(keys))
    }

    pub fn need(&self, key: &str) -> Option<Value<'a>> {
        let value = self.get(key);
        if value.is_none() && self.at.is_table() {
            let about = self
                .keys
                .iter()
                .find(|known| known.name == key)
                .map(|known| format!("`{key}`: {}", known.about));
            let is_item = matches!(self.at.key, "test" | "webhook" | "issuer");
            let span = if is_item { self.at.span() } else { self.at.key_span() };
            self.at.report.add(
                Diagnostic::error(Some(span), format!("`{}` needs `{key}`", self.at.key))
                    .help(about),
            );
        }
        value
    }
}
