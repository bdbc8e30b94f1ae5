//! Builds a small copy of a document, with only the members that a [`Shape`] names.

use std::ops::Range;

use serde_json::{Map, Value};

use super::{Token, TokenKind};

const MAX_NESTING: usize = 12;
const MAX_NAME: usize = 64;

/// A set of dotted paths, which pass through arrays. `*` is any member, and `**` all below.
#[derive(Default)]
pub struct Shape {
    path: &'static str,
    name: &'static str,
    folded: Vec<u8>,
    members: Vec<Shape>,
    /// Google's APIs take `max_output_tokens` for `maxOutputTokens`.
    takes_snake_case: bool,
}

#[derive(Default)]
pub struct Outline {
    /// A scalar that cannot be read stands here as an empty array.
    pub value: Value,
    /// Where the named values are in the text, but for those inside arrays. The root's path is "".
    pub spans: Vec<(&'static str, Range<usize>)>,
    /// A name that parsers could read differently: repeated, or in another letter case.
    pub ambiguous: Option<String>,
    /// Some values were left out, to bound the memory.
    pub overflowed: bool,
}

impl Outline {
    /// About how many bytes it takes, which can be a hundred times as many as its text.
    pub fn memory(&self) -> usize {
        fn inside(value: &Value) -> usize {
            const MAP_NODE: usize = 640;
            let slot = |value| 2 * size_of::<Value>() + inside(value);
            match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(slot).sum(),
                Value::Object(map) => {
                    MAP_NODE + map.iter().map(|(key, value)| key.len() + slot(value)).sum::<usize>()
                }
                _ => 0,
            }
        }
        inside(&self.value)
    }
}

pub struct Picker {
    root: &'static Shape,
    max_values: usize,
    /// The depth of a document: 1 while reading those in an array.
    base: usize,
    open: Vec<Open>,
    /// The wanted member whose value comes next.
    member: Option<(String, &'static Shape)>,
    values: usize,
    outline: Outline,
}

struct Open {
    name: String,
    shape: &'static Shape,
    value: Value,
    start: usize,
}

impl Shape {
    pub fn new(paths: &[&[&'static str]]) -> Self {
        let mut root = Self::default();
        for path in paths.iter().copied().flatten() {
            let (mut shape, mut end) = (&mut root, 0);
            for name in path.split('.') {
                end += usize::from(end > 0) + name.len();
                let known = shape.members.iter().position(|member| member.name == name);
                let index = known.unwrap_or_else(|| {
                    let folded = fold(name, &mut [0; MAX_NAME]).to_vec();
                    shape.members.push(Self {
                        path: &path[..end],
                        name,
                        folded,
                        ..Self::default()
                    });
                    shape.members.len() - 1
                });
                shape = &mut shape.members[index];
            }
        }
        root
    }

    pub fn or_snake_case(self) -> Self {
        Self { takes_snake_case: true, ..self }
    }

    fn member(&'static self, name: &str) -> Option<&'static Self> {
        if self.name == "**" {
            return Some(self);
        }
        let mut buffer = [0; MAX_NAME];
        let folded = fold(name, &mut buffer);
        let named = self.members.iter().find(|member| member.folded == folded);
        named.or_else(|| self.members.iter().find(|member| member.is_wildcard()))
    }

    fn is_wildcard(&self) -> bool {
        self.name.starts_with('*')
    }

    fn snake_case(&self) -> String {
        let gap = |c: char| c.is_ascii_uppercase().then_some('_');
        self.name.chars().flat_map(|c| gap(c).into_iter().chain([c.to_ascii_lowercase()])).collect()
    }
}

/// A name as the most lenient parser sees it. Go's ignores case, by Unicode's rules.
pub fn fold<'a>(name: &str, buffer: &'a mut [u8; MAX_NAME]) -> &'a [u8] {
    let letters = name.chars().filter(|c| !matches!(c, '_' | '-')).map(|c| match c {
        '\u{17f}' => b's',
        '\u{212a}' => b'k',
        _ => u8::try_from(c.to_ascii_lowercase()).unwrap_or(b'?'),
    });
    let length = buffer.iter_mut().zip(letters).map(|(slot, letter)| *slot = letter).count();
    &buffer[..length]
}

impl Picker {
    pub fn new(root: &'static Shape, max_values: usize) -> Self {
        let (open, outline) = Default::default();
        Self { root, max_values, base: 0, open, member: None, values: 0, outline }
    }

    /// Gives each document as it ends: an object at the top, or in an array at the top.
    pub fn take(&mut self, token: &Token<'_>) -> Option<Outline> {
        let level = self.base + self.open.len();
        match token.kind {
            TokenKind::End if token.depth + 1 == level => return self.close(token.span.end),
            _ if token.depth != level => {}
            TokenKind::Object if self.open.is_empty() => {
                self.begin(String::new(), self.root, token)
            }
            TokenKind::Array if level == 0 => self.base = 1,
            TokenKind::End => {}
            TokenKind::Key => self.member = self.wanted(token),
            _ => {
                let (name, shape) = self.place()?;
                match token.kind {
                    TokenKind::Object | TokenKind::Array => self.begin(name, shape, token),
                    _ => self.add(name, shape, leaf(token), token.span.clone()),
                }
            }
        }
        None
    }

    fn wanted(&mut self, key: &Token<'_>) -> Option<(String, &'static Shape)> {
        let Open { shape: parent, value, .. } = self.open.last()?;
        if parent.members.is_empty() && !parent.is_wildcard() {
            return None;
        }
        let Some(name) = key.text() else {
            self.outline.ambiguous = Some("a name that cannot be read".into());
            return None;
        };
        let shape = parent.member(&name)?;
        let kept = if shape.is_wildcard() { &name } else { shape.name };
        let is_exact = name == kept || (self.root.takes_snake_case && name == shape.snake_case());
        if !is_exact || value.get(kept).is_some() {
            self.outline.ambiguous = Some(format!("{name:.MAX_NAME$}"));
        }
        is_exact.then(|| (kept.to_owned(), shape))
    }

    /// Where the value that starts now belongs, if it is wanted.
    fn place(&mut self) -> Option<(String, &'static Shape)> {
        let parent = self.open.last()?;
        // Long arrays leave space for the members that follow them.
        let (place, limit) = match parent.value.is_array() {
            true => ((String::new(), parent.shape), self.max_values / 2),
            false => (self.member.take()?, self.max_values),
        };
        let fits = self.values < limit && self.open.len() < MAX_NESTING;
        self.values += usize::from(fits);
        self.outline.overflowed |= !fits;
        fits.then_some(place)
    }

    fn begin(&mut self, name: String, shape: &'static Shape, token: &Token<'_>) {
        let value = match token.kind {
            TokenKind::Array => Value::Array(Vec::new()),
            _ => Value::Object(Map::new()),
        };
        self.open.push(Open { name, shape, value, start: token.span.start });
    }

    fn close(&mut self, end: usize) -> Option<Outline> {
        let Some(Open { name, shape, value, start }) = self.open.pop() else {
            self.base = 0;
            return None;
        };
        self.add(name, shape, value, start..end);
        self.open.is_empty().then(|| {
            self.values = 0;
            std::mem::take(&mut self.outline)
        })
    }

    fn add(&mut self, name: String, shape: &'static Shape, value: Value, span: Range<usize>) {
        if !shape.is_wildcard() && self.open.iter().all(|open| open.value.is_object()) {
            self.outline.spans.push((shape.path, span));
        }
        match self.open.last_mut().map(|parent| &mut parent.value) {
            Some(Value::Array(items)) => items.push(value),
            Some(members) => members[name] = value,
            None => self.outline.value = value,
        }
    }
}

fn leaf(token: &Token<'_>) -> Value {
    let is_whole = token.raw.len() == token.span.len();
    serde_json::from_slice(token.raw).ok().filter(|_| is_whole).unwrap_or(Value::Array(Vec::new()))
}
