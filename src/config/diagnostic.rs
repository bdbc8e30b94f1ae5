//! What is wrong with a config, shown on its line.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use super::redact;
use crate::domain::Invalid;
use crate::policy::RuleSource;

const MAX_SHOWN: usize = 100;
/// How much of a line is quoted on each side of a mistake, and of the mistake itself.
const MARGIN: usize = 100;
const MAX_MESSAGE: usize = 600;

/// One file of a config.
#[derive(Debug)]
pub struct SourceFile {
    pub name: String,
    /// Where its relative paths start.
    pub dir: PathBuf,
    pub text: String,
    line_starts: Vec<usize>,
}

impl SourceFile {
    pub fn new(path: &Path, text: &str) -> Arc<Self> {
        let text = text.trim_start_matches('\u{feff}').to_owned();
        let ends = memchr::memchr_iter(b'\n', text.as_bytes()).map(|end| end + 1);
        let line_starts = [0].into_iter().chain(ends).collect();
        let absolute = std::path::absolute(path).unwrap_or(path.into());
        let dir = absolute.parent().unwrap_or(&absolute).into();
        Arc::new(Self { name: path.display().to_string(), dir, text, line_starts })
    }

    /// Counted from 1.
    fn line_of(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }
}

/// A range of bytes in a file.
#[derive(Debug, Clone)]
pub struct Span {
    pub source: Arc<SourceFile>,
    pub range: Range<usize>,
}

impl Span {
    pub fn rule(&self, text: &str) -> Arc<RuleSource> {
        let line = self.source.line_of(self.range.start) as u32;
        RuleSource::new(text, &self.source.name, line)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.source.name, self.source.line_of(self.range.start))
    }
}

#[derive(Debug, Clone)]
pub struct Diagnostic {
    pub is_error: bool,
    pub message: String,
    pub help: Option<String>,
    pub span: Option<Span>,
}

impl Diagnostic {
    pub fn error(span: Option<Span>, message: impl Into<String>) -> Self {
        Self { is_error: true, message: message.into(), help: None, span }
    }

    pub fn warning(span: Span, message: impl Into<String>) -> Self {
        Self { is_error: false, ..Self::error(Some(span), message) }
    }

    #[must_use]
    pub fn help(self, help: impl Into<Option<String>>) -> Self {
        Self { help: help.into(), ..self }
    }
}

impl std::error::Error for Diagnostic {}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = if self.is_error { Level::ERROR } else { Level::WARNING };
        let clean = |text: &str| {
            redact::keys(&format!("{text:.MAX_MESSAGE$}")).replace(char::is_control, " ")
        };
        let Some(Span { source, range: span }) = &self.span else {
            let help = self.help.as_ref().map(|help| format!(": {help}")).unwrap_or_default();
            return f.write_str(&clean(&format!("{}{help}", self.message)));
        };
        let mut group = Group::with_title(level.primary_title(clean(&self.message)));
        // Only this line is quoted: its neighbours may hold a key that was pasted in by mistake.
        let (text, number) = (&source.text, source.line_of(span.start));
        let from = span.start.min(text.len());
        let start = text
            .ceil_char_boundary(source.line_starts[number - 1].max(from.saturating_sub(MARGIN)));
        let rest = &text[start..text.floor_char_boundary(from + 2 * MARGIN)];
        let line = redact::line(rest.lines().next().unwrap_or_default());
        let place = |offset: usize| line.floor_char_boundary(offset.saturating_sub(start));
        let mark = AnnotationKind::Primary.span(place(span.start)..place(span.end));
        group = group
            .element(Snippet::source(line).line_start(number).path(&source.name).annotation(mark));

        if let Some(help) = &self.help {
            group = group.element(Level::HELP.message(clean(help)));
        }
        f.write_str(&Renderer::plain().render(&[group]))
    }
}

/// All that was found: in the order of the files.
#[derive(Debug, Clone, Default)]
pub struct Problems(pub Vec<Diagnostic>);

impl std::error::Error for Problems {}

impl From<Diagnostic> for Problems {
    fn from(problem: Diagnostic) -> Self {
        Self(vec![problem])
    }
}

impl From<Invalid> for Problems {
    fn from(invalid: Invalid) -> Self {
        Diagnostic::error(None, invalid.0).into()
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<String> = self.0.iter().take(MAX_SHOWN).map(Diagnostic::to_string).collect();
        f.write_str(&shown.join("\n\n"))?;
        match self.0.len() - shown.len() {
            0 => Ok(()),
            more => write!(f, "\n\nand {more} more"),
        }
    }
}

/// Collects problems, so that reading goes on and all are reported at once.
#[derive(Default)]
pub struct Diagnostics {
    problems: RefCell<Vec<Diagnostic>>,
    /// Whether a `command:` reference is no mistake.
    pub allows_commands: bool,
}

impl Diagnostics {
    pub fn new(allows_commands: bool) -> Self {
        Self { problems: RefCell::default(), allows_commands }
    }

    pub fn add(&self, problem: Diagnostic) {
        self.problems.borrow_mut().push(problem);
    }

    pub fn count(&self) -> usize {
        self.problems.borrow().len()
    }

    /// The warnings; or the errors alone, as a mistake gives rise to false warnings.
    pub fn finish(self) -> Result<Problems, Problems> {
        let mut problems = self.problems.into_inner();
        let has_errors = problems.iter().any(|problem| problem.is_error);
        problems.retain(|problem| problem.is_error == has_errors);
        let place = |problem: &Diagnostic| {
            problem.span.as_ref().map(|at| (at.source.name.clone(), at.range.start))
        };
        problems.sort_by_cached_key(place);
        problems.dedup_by(|a, b| a.message == b.message && place(a) == place(b));
        if has_errors { Err(Problems(problems)) } else { Ok(Problems(problems)) }
    }
}

/// "did you mean …?" if one of `known` is close, or else the choices if they are few.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let typed = format!("{:.64}", typed.to_lowercase());
    let known: Vec<&str> = known.into_iter().take(1000).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&typed, &name.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(name) if likeness(name) > 0.8 => Some(format!("did you mean `{name}`?")),
        Some(_) if known.len() <= 30 => Some(format!("the choices are {}", known.join(", "))),
        _ => None,
    }
}
