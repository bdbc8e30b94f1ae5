//! A request to a model, read for all that bears on its permission and its cost.

use bytes::Bytes;
use http::Method;
use http::request::Parts;

use super::content::{Content, ContentScanner};
use super::dialect::{self, CallSettings, Format, Request};
use super::json::{Lexer, Malformed, Outline, Picker, Token, TokenKind};
use crate::domain::{Code, Dialect, Refusal};

/// Above what any provider takes. It holds for a body both as sent and as decoded.
pub const MAX_REQUEST: usize = 128 << 20;
const MAX_VALUES: usize = 32_768;
pub(super) const MAX_MODEL: usize = 256;
const MAX_LISTED: usize = 32;
/// The name under which a profile lets the provider fetch images and files from URLs.
const URL_INPUT: &str = "url_input";
/// Role markers and the like, which providers add to any prompt.
pub(super) const FRAMING_TOKENS: u64 = 256;
/// More than Anthropic, Google and Bedrock count for the largest image.
pub(super) const IMAGE_TOKENS: u64 = 6000;
/// The same for OpenAI, whose small models count up to 48,169.
const OPENAI_IMAGE_TOKENS: u64 = 50_000;
const NOT_WHOLE: &str = "is cut short, or is something else";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub struct ModelCall {
    dialect: Dialect,
    pub(super) body: Bytes,
    pub(super) outline: Outline,
    pub(super) content: Content,
    pub(super) settings: CallSettings,
    pub(super) size: Option<Size>,
}

/// A bound on a prompt's tokens, from what the provider has reported or counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub known: u64,
    /// The most that the rest of the prompt can be.
    pub bounded: u64,
}

impl ModelCall {
    /// `body` has no content encoding.
    pub fn read(dialect: Dialect, head: &Parts, body: Bytes) -> Result<Self, Refusal> {
        let format = dialect::format(dialect);
        if matches!(head.method, Method::GET | Method::HEAD) && body.is_empty() {
            let mut call = Self::empty(dialect);
            call.settings.retrieves = true;
            return Ok(call);
        }
        let (mut outline, ContentScanner { content, inline_tools, .. }) = scan(format, &body)?;
        if !inline_tools.is_empty() {
            let tools: Vec<_> = inline_tools.into_iter().map(|span| &body[span]).collect();
            let (mut inline, _) =
                scan(format, &[b"{\"tools\":[", &tools.join(&b',')[..], b"]}"].concat())?;
            outline.value["tools"] =
                [&mut outline, &mut inline].map(|it| it.value["tools"].take()).into();
        }
        let mut settings = (format.settings)(&Request { head, body: &outline.value })?;
        settings.provider_tools.extend(content.fetches.then(|| URL_INPUT.to_owned()));
        if dialect == Dialect::Gemini
            && settings.has_no_output
            && content.images + content.opaque > 0
        {
            settings.unmeterable = Some("an embedding of anything but text".into());
        }
        settings.provider_tools.sort();
        settings.provider_tools.dedup();
        let call = Self { dialect, body, outline, content, settings, size: None };
        if call.model().into_iter().chain(call.other_models()).any(|name| name.len() > MAX_MODEL) {
            let message = format!("a model's name is at most {MAX_MODEL} bytes long");
            return Err(Refusal::bad_request(message));
        }
        if call.provider_tools().len().max(call.settings.other_models.len()) > MAX_LISTED {
            let message = format!("a call names at most {MAX_LISTED} models or kinds of tool");
            return Err(Refusal::bad_request(message));
        }
        Ok(call)
    }

    /// Stands for a call that the provider made of its own accord. Nothing is held for it.
    pub fn empty(dialect: Dialect) -> Self {
        let (body, outline, content) = Default::default();
        Self { dialect, body, outline, content, settings: CallSettings::default(), size: None }
    }

    pub fn model(&self) -> Option<&str> {
        self.settings.model.as_deref()
    }

    /// The models that may run beside [`Self::model`], or in its place.
    pub fn other_models(&self) -> impl Iterator<Item = &str> {
        self.settings.other_models.iter().map(|other| other.name.as_str())
    }

    /// The tools that the provider would run and that reach the network.
    pub fn provider_tools(&self) -> &[String] {
        &self.settings.provider_tools
    }

    /// About how many bytes it holds beside its body.
    pub fn memory(&self) -> usize {
        self.outline.memory()
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Whether the provider goes on with it if the connection closes.
    pub fn runs_unattended(&self) -> bool {
        !self.settings.streams && !self.settings.retrieves
    }

    /// Whether this message of a WebSocket asks for a response.
    pub fn creates(&self) -> bool {
        self.outline.value["type"] == "response.create"
    }

    /// Whether this message of a WebSocket only stops a response.
    pub fn interrupts(&self) -> bool {
        self.outline.value["type"] == "response.interrupt"
    }

    /// The interrupt with only its known members.
    pub fn plain_interrupt(&self) -> Option<Bytes> {
        let own = &self.outline.value;
        let id = own["response_id"].as_str()?;
        let mut plain = serde_json::json!({ "type": "response.interrupt", "response_id": id });
        for name in ["mode", "stream_id"].into_iter().filter(|name| !own[*name].is_null()) {
            plain[name] = own[name].as_str()?.into();
        }
        Some(plain.to_string().into())
    }

    /// Calls on one WebSocket run side by side if these differ.
    pub fn lane(&self) -> Option<&str> {
        self.outline.value["stream_id"].as_str()
    }

    pub fn body(&self) -> &Bytes {
        &self.body
    }

    pub fn into_body(self) -> Bytes {
        self.body
    }

    /// The body without its byte order mark, which some tools begin a file with.
    pub fn json(&self) -> &[u8] {
        self.body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.body)
    }

    /// For a host that rejects an output limit: none is added, and the call's own is not relied on.
    pub fn forbid_limit(&mut self) {
        self.settings.forbid_limit();
    }

    /// Takes in what is known of the prompt's size, unless the prompt can change.
    pub fn measure(&mut self, size: Size) {
        let is_tighter =
            self.size.is_none_or(|old| size.known + size.bounded < old.known + old.bounded);
        if is_tighter && !self.may_change() {
            self.size = Some(size);
        }
    }

    pub(super) fn may_change(&self) -> bool {
        self.content.may_change || self.settings.stored_input
    }

    /// Whether the prompt may be much larger than the request.
    pub(super) fn is_open_ended(&self) -> bool {
        self.content.opaque > 0 || self.may_change() || self.settings.continues.is_some()
    }

    /// The most tokens that the prompt can be, from the request alone.
    pub(super) fn input_bound(&self, window: u64) -> u64 {
        let settings = &self.settings;
        let written = self
            .bound_on(self.body.len() as u64, self.content.images)
            .saturating_add(settings.added_input)
            .saturating_add(settings.earlier_input);
        match self.is_open_ended() {
            // A batch of texts to embed is not bound by the window.
            true if settings.has_no_output => written.max(window),
            false if settings.has_no_output => written,
            true => window,
            false => written.min(window),
        }
    }

    /// The most tokens that a part of the request can be. No token is shorter than a byte.
    pub(super) fn bound_on(&self, bytes: u64, images: u64) -> u64 {
        let is_openai = matches!(self.dialect, Dialect::OpenaiChat | Dialect::OpenaiResponses);
        bytes + FRAMING_TOKENS + images * if is_openai { OPENAI_IMAGE_TOKENS } else { IMAGE_TOKENS }
    }
}

/// What a provider uses only to read the prompt in `body`, by the names of `provider_tools`.
pub fn tools_to_read(body: &[u8]) -> Result<Vec<String>, Refusal> {
    let mut scanner = ContentScanner::default();
    each_token(body, |token| scanner.take(token))?;
    Ok(Vec::from_iter(scanner.content.fetches.then(|| URL_INPUT.to_owned())))
}

fn not_json(why: &str) -> Refusal {
    Refusal::bad_request(format!("a model call must be one JSON object, but this {why}"))
}

fn each_token(body: &[u8], mut take: impl FnMut(&Token<'_>)) -> Result<(), Refusal> {
    simdutf8::basic::from_utf8(body).map_err(|_| not_json("is not UTF-8"))?;
    let (mut lexer, mut roots) = (Lexer::default(), 0);
    let mark = if body.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let mut read = |chunk| {
        lexer.push(chunk, |token| {
            match (token.depth, token.kind) {
                (0, TokenKind::Object | TokenKind::End) => roots += 1,
                (0, _) => roots += 3,
                _ => {}
            }
            take(&token);
        })
    };
    read(&b"   "[..mark])
        .and_then(|()| read(&body[mark..]))
        .map_err(|Malformed(at)| not_json(&format!("is malformed at byte {at}")))?;
    // The start and the end of one object.
    if roots == 2 && lexer.is_idle() { Ok(()) } else { Err(not_json(NOT_WHOLE)) }
}

fn scan(format: &'static Format, body: &[u8]) -> Result<(Outline, ContentScanner), Refusal> {
    let (mut scanner, mut outline) = (ContentScanner::default(), None);
    let mut picker = Picker::new(&format.request, MAX_VALUES);
    each_token(body, |token| {
        scanner.take(token);
        if let Some(done) = picker.take(token) {
            outline = Some(done);
        }
    })?;
    let outline = outline.ok_or_else(|| not_json(NOT_WHOLE))?;
    if let Some(name) = &outline.ambiguous {
        return Err(Refusal::bad_request(format!(
            "{name:?} is repeated or oddly spelled, so parsers could read the request differently"
        )));
    }
    if outline.overflowed {
        return Err(Refusal::new(Code::TooLarge, "the request has too many tools or settings"));
    }
    Ok((outline, scanner))
}
