//! Finds the usage in a response as it passes, in a small and fixed amount of memory.

mod eventstream;
mod output;
mod sse;
mod usage_filter;

use std::sync::LazyLock;

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use memchr::memmem::Finder;

use super::counts::Part;
use super::dialect::{self, EventHead, Format, UsageReport};
use super::json::{Lexer, Picker};
use crate::domain::{Dialect, Usd};
use crate::framing::Framing;
pub use eventstream::as_text as event_stream_as_text;
use output::{Output, OutputCounter};
pub use usage_filter::UsageFilter;

const MAX_VALUES: usize = 2048;

pub struct UsageReader {
    parser: Parser,
    documents: Documents,
}

enum Parser {
    /// Not every host sets the content type, so the first byte decides.
    Unknown,
    Json,
    Sse(sse::Lines),
    EventStream(eventstream::EventStreamReader),
}

/// Takes the JSON documents of a response, each whole or in chunks.
struct Documents {
    format: &'static Format,
    report: UsageReport,
    /// `None` between documents, so that an idle stream holds no buffers.
    open: Option<Box<(Lexer, Picker)>>,
    is_broken: bool,
    /// Of the current document.
    length: u64,
    counter: OutputCounter,
    /// Of the documents before it.
    output: Output,
}

/// What a response said of its cost.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReportedUsage {
    pub(super) model: Option<String>,
    pub(super) tier: Option<String>,
    pub(super) parts: Vec<Part>,
    pub(super) billed: Option<Usd>,
    pub(super) id: Option<String>,
    pub(super) is_final: bool,
    pub(super) is_background: bool,
    pub(super) output: Output,
}

/// What a message on a WebSocket means for the call that it is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Progress,
    End,
    Error,
    /// Another response may follow it with no request.
    Steered,
    /// An interrupt is accepted or has failed. This can come after the end of its response.
    InterruptReply,
    /// It is about no call.
    Other,
}

impl ReportedUsage {
    /// Takes in the next message of a call on a WebSocket.
    pub fn add(&mut self, next: Self) {
        let mut output = self.output;
        output += next.output;
        if !next.parts.is_empty() {
            *self = next;
        }
        self.output = output;
    }

    pub fn has_text(&self) -> bool {
        self.output.text > 0
    }

    /// The id of a response that a later call can continue, and its tokens in and out.
    pub fn size(&self) -> Option<(&str, u64)> {
        let sizes = self.parts.iter().map(|(_, it)| it.all_input() + it.tokens().output);
        Some((self.id.as_deref().filter(|_| self.is_final)?, sizes.sum()))
    }
}

impl UsageReader {
    pub fn new(dialect: Dialect, headers: &HeaderMap) -> Self {
        let mut documents = Documents {
            format: dialect::format(dialect),
            report: UsageReport::default(),
            open: None,
            is_broken: false,
            length: 0,
            counter: OutputCounter::default(),
            output: Output::default(),
        };
        if let Some(usage) = dialect::usage_in_headers(headers) {
            (documents.format.absorb)(&mut documents.report, &usage);
        }
        let kind = headers.get(CONTENT_TYPE).map_or(&b""[..], |kind| kind.as_bytes());
        let parser = match Framing::binary(kind) {
            Some(framing @ Framing::Prefixed { has_flag: false, .. }) => {
                Parser::EventStream(eventstream::EventStreamReader::new(framing))
            }
            _ => Parser::Unknown,
        };
        Self { parser, documents }
    }

    /// `chunk` has no content encoding.
    pub fn push(&mut self, mut chunk: &[u8]) {
        if matches!(self.parser, Parser::Unknown) {
            let is_padding =
                |byte: &&u8| byte.is_ascii_whitespace() || b"\xef\xbb\xbf".contains(byte);
            chunk = &chunk[chunk.iter().take_while(is_padding).count()..];
            self.parser = match chunk.first() {
                None => return,
                Some(b'{' | b'[') => Parser::Json,
                Some(_) => Parser::Sse(sse::Lines::default()),
            };
        }
        match &mut self.parser {
            Parser::Unknown | Parser::Json => self.documents.more(chunk),
            Parser::Sse(lines) => lines.push(chunk, &mut self.documents),
            Parser::EventStream(frames) => frames.push(chunk, &mut self.documents),
        }
    }

    /// Whether the provider has given its last word on the usage.
    pub fn is_final(&self) -> bool {
        self.documents.report.is_final
    }

    /// About how many tokens of text have passed, in the events that have ended.
    pub fn text_tokens(&self) -> u64 {
        self.documents.output.text
    }

    /// For a reader that was given one message of a WebSocket: the id of its response.
    pub fn response_id(&self) -> Option<&str> {
        self.documents.report.event.response_id.as_deref()
    }

    /// For a reader that was given one message of a WebSocket: its kind, and its `stream_id`.
    pub fn event(&self) -> (EventKind, Option<&str>) {
        let EventHead { kind, lane, .. } = &self.documents.report.event;
        let event = match kind.as_deref().unwrap_or("") {
            "error" => EventKind::Error,
            "response.completed" | "response.incomplete" | "response.failed" => EventKind::End,
            "response.steer.accepted" => EventKind::Steered,
            kind if kind.starts_with("response.steer.") => EventKind::Other,
            kind if kind.starts_with("response.interrupt.") => EventKind::InterruptReply,
            kind if kind.starts_with("response.") => EventKind::Progress,
            _ => EventKind::Other,
        };
        (event, lane.as_deref())
    }

    /// `is_complete` says that the response reached its proper end.
    pub fn finish(mut self, is_complete: bool) -> ReportedUsage {
        let is_whole = self.documents.open.as_ref().is_none_or(|open| open.0.is_idle());
        let is_complete = is_complete && is_whole && !self.documents.is_broken;
        self.documents.end();
        let Documents { format, report, output, .. } = self.documents;
        let parts = if report.usage.is_null() { Vec::new() } else { (format.parts)(&report) };
        let says_something = parts.iter().any(|(_, counts)| counts.all_input() > 0);
        ReportedUsage {
            is_final: says_something && (report.is_final || (report.may_be_final && is_complete)),
            is_background: report.is_background
                || (report.is_queued && matches!(self.parser, Parser::Json)),
            model: report.model,
            tier: report.tier,
            parts,
            billed: dialect::billed(&report.usage),
            id: report.id,
            output,
        }
    }
}

impl Documents {
    /// Most events of a stream hold no usage, and no value is picked from them.
    fn whole(&mut self, document: &[u8]) {
        if may_hold_usage(document) {
            self.more(document);
        } else {
            let _ = Lexer::default().push(document, |token| self.counter.take(&token));
        }
        self.end();
    }

    fn more(&mut self, chunk: &[u8]) {
        self.length += chunk.len() as u64;
        if self.is_broken {
            return;
        }
        let Self { format, report, counter, .. } = self;
        let start = || Box::new((Lexer::default(), Picker::new(&format.response, MAX_VALUES)));
        let (lexer, picker) = &mut **self.open.get_or_insert_with(start);
        let read = lexer.push(chunk, |token| {
            counter.take(&token);
            if let Some(outline) = picker.take(&token) {
                (format.absorb)(report, &outline.value);
            }
        });
        self.is_broken = read.is_err();
    }

    fn end(&mut self) {
        self.output += std::mem::take(&mut self.counter).finish();
        (self.open, self.is_broken, self.length) = (None, false, 0);
    }
}

/// Looks for `"usage…` with a value other than null, for Bedrock's metrics, or for an escaped letter
/// that could hide either.
fn may_hold_usage(document: &[u8]) -> bool {
    static USAGE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("\"usage"));
    static METRICS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("Metrics\""));
    USAGE.find_iter(document).any(|at| !document[at..].starts_with(b"\"usage\":null"))
        || METRICS.find(document).is_some()
        || memchr::memchr_iter(b'\\', document)
            .any(|at| matches!(document[at + 1..], [b'u', b'0', b'0', b'4'..=b'7', ..]))
}
