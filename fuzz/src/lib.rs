//! What the targets share.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use postern::config::{Config, DescribedRequest};
use postern::credential::{ScrubStream, Scrubber};
use postern::domain::{Dialect, Secret, Vars};
use postern::policy::{Inspection, Intent, Permissions, Scope, Verdict};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::{self, Runtime};

/// Short, with characters that have escapes, and with a start that repeats inside it.
pub const SECRET: &str = "sk/sk%1 k\\9";

/// Long enough to be recognised in part.
pub const LONG_SECRET: &str = "sk-Zq7wK2mVd9XbR4tLc8NfJ3hYp6GsA1uE5oTiB0xD";

pub const DIALECTS: [Dialect; 7] = [
    Dialect::AnthropicMessages,
    Dialect::OpenaiChat,
    Dialect::OpenaiResponses,
    Dialect::OpenaiEmbeddings,
    Dialect::Gemini,
    Dialect::BedrockConverse,
    Dialect::BedrockInvoke,
];

pub fn scrub() -> ScrubStream {
    static SCRUBBER: LazyLock<Arc<Scrubber>> =
        LazyLock::new(|| Arc::new(Scrubber::new(&[SECRET, LONG_SECRET].map(Secret::new))));
    let mut stream = ScrubStream::default();
    stream.add(SCRUBBER.clone());
    stream
}

/// Cuts `data` into pieces of 1 to 16 bytes, whose sizes follow from `seed`. Those of a long input are
/// larger.
pub fn chunks(seed: u8, mut data: &[u8]) -> Vec<Bytes> {
    let (mut chunks, mut state, scale) = (Vec::new(), seed, 1 + data.len() / 1024);
    while !data.is_empty() {
        let size = scale * if seed == 0 { 1 } else { 1 + usize::from(state >> 4) };
        chunks.push(Bytes::copy_from_slice(data.split_off(..size.min(data.len())).unwrap()));
        state = state.wrapping_mul(37).wrapping_add(11);
    }
    chunks
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| runtime::Builder::new_current_thread().build().unwrap());
    RUNTIME.block_on(work)
}

/// The other end of a connection. It discards what it is sent.
pub struct Peer {
    pieces: VecDeque<Bytes>,
    speaks: bool,
    closes: bool,
}

impl Peer {
    /// Once it has been written to, it sends these, one to a read, and closes.
    pub fn server(pieces: Vec<Bytes>) -> Self {
        Self { pieces: pieces.into(), speaks: false, closes: true }
    }

    /// It sends this, and stays open.
    pub fn client(bytes: Bytes) -> Self {
        Self { pieces: [bytes].into(), speaks: true, closes: false }
    }
}

impl AsyncRead for Peer {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.speaks || (self.pieces.is_empty() && !self.closes) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Some(piece) = self.pieces.front_mut() {
            to.put_slice(&piece.split_to(piece.len().min(to.remaining())));
        }
        self.pieces.pop_front_if(|piece| piece.is_empty());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Peer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.speaks = true;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub fn contains(text: &[u8], part: &str) -> bool {
    memchr::memmem::find(text, part.as_bytes()).is_some()
}

pub fn post(path: &str) -> Parts {
    http::Request::post(path).body(()).unwrap().into_parts().0
}

/// The reader that the proxy would use on a POST to this URL.
pub fn scope(url: &str) -> Scope {
    let text = "service.linear = { preset = 'linear', secret = 'env:KEY' }
        profile.p = { allow = '*', services = 'linear', mcp_tools = [], git.push = [] }";
    let policy = Config::from_toml(text, Path::new("fuzz.toml")).unwrap().policy;
    let permissions = Permissions::new(
        &policy,
        policy.profile("p").unwrap(),
        &"s".parse().unwrap(),
        &Vars::new(),
    );
    match permissions
        .evaluate(&Intent::Request(DescribedRequest::new("POST", url).unwrap().facts.into()), false)
    {
        Verdict::Inspect(Inspection::Scope(scope)) => scope,
        other => panic!("{url} is not inspected: {other:?}"),
    }
}
