//! The one form in which digests are stored and compared.

use aws_lc_rs::digest::{SHA256, digest};

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}
