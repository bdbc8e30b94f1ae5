//! What in a prompt can cost more than its length shows. The dialects use much the same names.

use std::ops::Range;

use super::json::{Token, TokenKind, fold};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Content {
    /// Images that are in the request itself.
    pub images: u64,
    /// Parts that are stored or packed, such as a PDF. Each may fill the context window.
    pub opaque: u64,
    /// Some input is linked, so it may be another size by the time that the provider reads it.
    pub may_change: bool,
    /// The provider would fetch a URL of the sandbox's choosing.
    pub fetches: bool,
    pub writes_cache: bool,
    pub long_cache: bool,
}

#[derive(Default)]
pub struct ContentScanner {
    pub content: Content,
    /// Where tools are defined in the middle of the conversation.
    pub inline_tools: Vec<Range<usize>>,
    /// The depth of the last of those, until it ends.
    in_tools: Option<usize>,
    /// The current item of `input`.
    item: InputItem,
    /// The depth of the last object that had a source or the type `document`, until it ends.
    block: Option<(usize, Block)>,
    /// The current member's name at each depth. Items of an array count as their array.
    names: Vec<RequestField>,
    /// What is deeper than this belongs to a tool, whose names mean something else.
    foreign_below: Option<usize>,
}

#[derive(Default)]
struct InputItem {
    /// It has neither a type nor content so far.
    is_bare: bool,
    is_reasoning: bool,
    is_encrypted: bool,
}

#[derive(Default)]
struct Block {
    is_document: bool,
    /// Its source is text in the request itself.
    is_plain: bool,
    /// It has another source too, or citations, which add markup to each sentence.
    is_more: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RequestField {
    Other,
    Input,
    Prompt,
    Tool,
    Tools,
    Definition,
    ToolData,
    Type,
    Source,
    Url,
    MediaUrl,
    FileData,
    MimeType,
    Image,
    Stored,
    Linked,
    Encrypted,
    Citations,
    Cache,
    Ttl,
}

impl RequestField {
    fn of(key: &Token<'_>) -> Self {
        // Nearly every key of a long prompt is one of these.
        match key.raw {
            b"\"role\"" | b"\"content\"" | b"\"text\"" | b"\"parts\"" | b"\"id\"" | b"\"name\"" => {
                return Self::Other;
            }
            b"\"type\"" => return Self::Type,
            _ => {}
        }
        match fold(&key.text().unwrap_or_default(), &mut [0; _]) {
            b"input" => Self::Input,
            b"prompt" => Self::Prompt,
            b"tool" => Self::Tool,
            b"tools" => Self::Tools,
            b"definition" => Self::Definition,
            b"args"
            | b"response"
            | b"json"
            | b"parameters"
            | b"inputschema"
            | b"parametersjsonschema"
            | b"inputexamples"
            | b"outputschema"
            | b"schema"
            | b"responseschema"
            | b"responsejsonschema" => Self::ToolData,
            b"type" => Self::Type,
            b"source" => Self::Source,
            b"url" => Self::Url,
            b"imageurl" | b"videourl" | b"audiourl" | b"fileurl" | b"fileuri" => Self::MediaUrl,
            b"filedata" => Self::FileData,
            b"mimetype" => Self::MimeType,
            b"image" => Self::Image,
            b"fileid" | b"document" | b"video" | b"audio" | b"inputaudio" => Self::Stored,
            b"s3location" => Self::Linked,
            b"encryptedcontent" => Self::Encrypted,
            b"citations" => Self::Citations,
            b"cachecontrol" | b"cachepoint" | b"caching" => Self::Cache,
            b"ttl" => Self::Ttl,
            _ => Self::Other,
        }
    }
}

impl ContentScanner {
    pub fn take(&mut self, token: &Token<'_>) {
        if self.foreign_below.is_some_and(|depth| token.depth > depth) {
            return;
        }
        self.foreign_below = None;
        let name = self.names.last().copied().unwrap_or(RequestField::Other);
        if let [RequestField::Input, RequestField::Input, rest @ ..] = &self.names[..] {
            self.content.opaque += u64::from(self.item.ends_as_reference(token, rest));
        }
        match token.kind {
            TokenKind::Key => {
                self.names.pop();
                self.names.push(RequestField::of(token));
            }
            TokenKind::End => {
                self.names.pop();
                self.end_block(|depth| depth > token.depth);
                if self.in_tools.take_if(|depth| *depth == token.depth).is_some() {
                    self.inline_tools.last_mut().into_iter().for_each(|it| it.end = token.span.end);
                }
            }
            TokenKind::Object | TokenKind::Array => {
                match self.names[..] {
                    // A stored prompt's variables can have any name.
                    [RequestField::Prompt, ..] | [RequestField::Input, RequestField::Input] => {}
                    [_, .., RequestField::ToolData | RequestField::Input] => {
                        self.foreign_below = Some(token.depth)
                    }
                    [RequestField::Input, _, RequestField::Tools]
                    | [.., RequestField::Tool, RequestField::Definition]
                        if self.in_tools.is_none() =>
                    {
                        self.in_tools = Some(token.depth);
                        self.inline_tools.push(token.span.clone());
                    }
                    _ => {}
                }
                self.content.images += u64::from(name == RequestField::Image);
                self.content.opaque +=
                    u64::from(matches!(name, RequestField::Stored | RequestField::FileData));
                self.content.may_change |= name == RequestField::Linked;
                if name == RequestField::Citations && token.kind == TokenKind::Object {
                    self.block(token.depth).is_more = true;
                }
                self.content.writes_cache |= name == RequestField::Cache;
                self.names.push(name);
            }
            TokenKind::Text if name == RequestField::Other => {}
            TokenKind::Text
                if token.raw != b"\"text\"" || self.parent() == RequestField::Source =>
            {
                self.text(name, token);
            }
            TokenKind::Text | TokenKind::Scalar => {}
        }
    }

    fn parent(&self) -> RequestField {
        self.names.iter().rev().nth(1).copied().unwrap_or(RequestField::Other)
    }

    /// The object whose members are at `depth`.
    fn block(&mut self, depth: usize) -> &mut Block {
        if let Some((_, block)) = self.block.as_mut().filter(|(known, _)| *known != depth) {
            // One block is inside another, and only one is followed at a time.
            (block.is_document, block.is_more) = (true, true);
        }
        self.end_block(|known| known != depth);
        &mut self.block.get_or_insert_with(|| (depth, Block::default())).1
    }

    fn end_block(&mut self, has_ended: impl Fn(usize) -> bool) {
        if let Some((_, block)) = self.block.take_if(|(depth, _)| has_ended(*depth)) {
            self.content.opaque +=
                u64::from(block.is_document && (block.is_more || !block.is_plain));
        }
    }

    fn text(&mut self, name: RequestField, token: &Token<'_>) {
        let parent = self.parent();
        let content = &mut self.content;
        let text = || token.text().unwrap_or_default();
        let starts = |start: &str| token.raw[1..].starts_with(start.as_bytes());
        match (parent, name) {
            (RequestField::Source, RequestField::Type) => {
                content.fetches |= text() == "url";
                content.may_change |= text() == "url";
                content.opaque += u64::from(text() == "file");
                let block = self.block(token.depth - 1);
                *(if text() == "text" { &mut block.is_plain } else { &mut block.is_more }) = true;
            }
            (_, RequestField::Type) => match &*text() {
                "image" => content.images += 1,
                "document" => self.block(token.depth).is_document = true,
                "item_reference" | "container_upload" => content.opaque += 1,
                _ => {}
            },
            (RequestField::MediaUrl, RequestField::Url) | (_, RequestField::MediaUrl)
                if starts("data:image") =>
            {
                content.images += 1;
            }
            (RequestField::MediaUrl, RequestField::Url)
            | (_, RequestField::MediaUrl | RequestField::FileData) => {
                let own = ["data:", "files/", "https://generativelanguage.googleapis.com/"];
                let is_base64 = name == RequestField::FileData
                    && !token.raw.contains(&b':')
                    && !token.raw.windows(2).any(|pair| pair == b"\\u");
                content.opaque += 1;
                content.fetches |= !own.into_iter().any(starts) && !is_base64;
                // At Google, the client chooses a file's name, and can give it to another file.
                content.may_change |= !starts("data:") && !is_base64;
            }
            (_, RequestField::MimeType) if starts("image") => content.images += 1,
            (_, RequestField::MimeType | RequestField::Stored) => content.opaque += 1,
            (RequestField::Cache, RequestField::Ttl) => content.long_cache |= text() != "5m",
            _ => {}
        }
    }
}

impl InputItem {
    /// `names` are those inside the list. True at the end of an item that stands for a stored one.
    fn ends_as_reference(&mut self, token: &Token<'_>, names: &[RequestField]) -> bool {
        match (token.kind, names) {
            (TokenKind::Object, []) => *self = Self { is_bare: true, ..Self::default() },
            (TokenKind::Text, [RequestField::Type]) => {
                self.is_bare = false;
                self.is_reasoning |=
                    token.text().is_none_or(|it| it == "reasoning" || it == "compaction");
            }
            (TokenKind::Scalar, [RequestField::Type]) => self.is_bare = true,
            (TokenKind::Key, [_]) if token.raw == b"\"content\"" => self.is_bare = false,
            (TokenKind::Text | TokenKind::Scalar, [RequestField::Encrypted]) => {
                self.is_encrypted = token.kind == TokenKind::Text && token.span.len() > 2;
            }
            (TokenKind::End, [_]) => {
                return self.is_bare || (self.is_reasoning && !self.is_encrypted);
            }
            _ => {}
        }
        false
    }
}
