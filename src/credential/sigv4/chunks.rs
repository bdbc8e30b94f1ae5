//! Uploads in which each chunk bears a signature that chains from the one before.

use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use bytes::{Bytes, BytesMut};
use zeroize::Zeroizing;

use super::{RequestSigner, sha256_hex};
use crate::domain::{Code, Refusal};

/// A signature comes before its chunk, so a chunk is held whole. SDKs send 64 KiB to 1 MiB.
const MAX_CHUNK: usize = 8 << 20;
const MAX_LINE: usize = 1024;
const MAX_TRAILERS: usize = 8 << 10;
const SIGNATURE: usize = 64;
const CHUNK_MARK: &str = ";chunk-signature=";
const TRAILER_MARK: &str = "x-amz-trailer-signature:";

#[derive(Clone)]
pub struct ChunkSigner {
    key: Zeroizing<Vec<u8>>,
    /// The lines of a string to sign that give the time and the scope.
    scope: String,
    previous: String,
    pending: BytesMut,
    /// The trailers so far, once the empty chunk has passed.
    trailers: Option<String>,
}

impl ChunkSigner {
    pub(super) fn new(
        RequestSigner { keys, region, name, time }: RequestSigner<'_>,
        seed: String,
    ) -> Self {
        let key = generate_signing_key(keys.secret_access_key.expose(), time, region, name);
        let time = jiff::Timestamp::try_from(time).unwrap_or_default();
        let stamps = time.strftime("%Y%m%dT%H%M%SZ\n%Y%m%d");
        Self {
            key: Zeroizing::new(key.as_ref().to_vec()),
            scope: format!("{stamps}/{region}/{name}/aws4_request"),
            previous: seed,
            pending: BytesMut::new(),
            trailers: None,
        }
    }

    /// Returns what can be passed on. With `last`, the body ends here.
    pub fn push(&mut self, chunk: &[u8], last: bool) -> Result<Bytes, Refusal> {
        self.pending.extend_from_slice(chunk);
        let mut done = 0;
        while let Some(length) = self.sign_next(done)? {
            done += length;
        }
        if last && (done < self.pending.len() || self.trailers.is_none()) {
            return Err(malformed());
        }
        Ok(self.pending.split_to(done).freeze())
    }

    /// The bytes of a chunk that is not all there yet.
    pub fn held(&self) -> usize {
        self.pending.len()
    }

    /// Signs the chunk or trailer that starts at `start`. Gives its length, if it is all there.
    fn sign_next(&mut self, start: usize) -> Result<Option<usize>, Refusal> {
        let rest = &self.pending[start..];
        let Some(end) = memchr::memchr(b'\n', &rest[..rest.len().min(MAX_LINE)]) else {
            return if rest.len() < MAX_LINE { Ok(None) } else { Err(malformed()) };
        };
        let line = str::from_utf8(&rest[..end]).map_err(|_| malformed())?.trim_end();
        let (kind, mark, hashes, length) = match &mut self.trailers {
            Some(trailers) if line.starts_with(TRAILER_MARK) => {
                ("TRAILER", TRAILER_MARK.len(), sha256_hex(trailers.as_bytes()), end + 1)
            }
            Some(trailers) if trailers.len() > MAX_TRAILERS => return Err(malformed()),
            Some(trailers) => {
                if let Some((name, value)) = line.split_once(':') {
                    *trailers += &format!("{}:{}\n", name.to_ascii_lowercase(), value.trim());
                }
                return Ok(Some(end + 1));
            }
            None => {
                let (digits, _) = line.split_once(CHUNK_MARK).ok_or_else(malformed)?;
                let size = chunk_size(digits)?;
                let length = end + 1 + if size == 0 { 0 } else { size + 2 };
                if rest.len() < length {
                    return Ok(None);
                }
                self.trailers = (size == 0).then(String::new);
                let data = &rest[end + 1..][..size];
                let hashes = format!("{}\n{}", sha256_hex(b""), sha256_hex(data));
                ("PAYLOAD", digits.len() + CHUNK_MARK.len(), hashes, length)
            }
        };
        if line.len() != mark + SIGNATURE {
            return Err(malformed());
        }
        let text = format!("AWS4-HMAC-SHA256-{kind}\n{}\n{}\n{hashes}", self.scope, self.previous);
        self.previous = calculate_signature(&*self.key, text.as_bytes());
        self.pending[start + mark..][..SIGNATURE].copy_from_slice(self.previous.as_bytes());
        Ok(Some(length))
    }
}

fn chunk_size(digits: &str) -> Result<usize, Refusal> {
    match usize::from_str_radix(digits, 16) {
        Ok(size) if size <= MAX_CHUNK => Ok(size),
        Ok(_) => Err(Refusal::new(Code::TooLarge, "a signed chunk of an upload is at most 8 MiB")),
        Err(_) => Err(malformed()),
    }
}

fn malformed() -> Refusal {
    Refusal::bad_request("the upload is not a well-formed series of signed chunks")
}
