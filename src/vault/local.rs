//! Secrets in the environment and in files.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Instant, SystemTime};

use tokio::io::AsyncReadExt;
use zeroize::Zeroizing;

use super::Unavailable;
use crate::domain::{Secret, SecretRef};
use crate::files::{RECHECK_AFTER, StillOpen, WRITER_TIMEOUT, is_whole};

const MAX_FILE: u64 = 1 << 20;

/// Reads `env:` and `file:` only. Vault logins use it, since they cannot be kept in a vault.
pub async fn read(reference: &SecretRef<String>) -> Result<Secret, Unavailable> {
    match reference {
        SecretRef::Env(name) => variable(name),
        SecretRef::File { base, path } => file(&base.join(path)).await,
        _ => Err(Unavailable::Withheld("only env: and file: can be used here".into())),
    }
    .map_err(|why| why.about(reference))
}

fn variable(name: &str) -> Result<Secret, Unavailable> {
    let value = std::env::var(name)
        .map_err(|_| Unavailable::Missing("the variable is not set, or is not text".into()))?;
    trim(&Zeroizing::new(value))
}

/// While a writer has it open, the value that was read before stays in use.
pub(super) async fn file(path: &Path) -> Result<Secret, Unavailable> {
    let began = Instant::now();
    while began.elapsed() < WRITER_TIMEOUT {
        let (started, owned) = (SystemTime::now(), path.to_owned());
        let secret = file_as_it_is(path).await;
        if tokio::task::spawn_blocking(move || is_whole(&owned, started)).await.unwrap_or(false) {
            return secret;
        }
        tokio::time::sleep(RECHECK_AFTER).await;
    }
    Err(Unavailable::Outage(StillOpen(path.into()).to_string()))
}

async fn file_as_it_is(path: &Path) -> Result<Secret, Unavailable> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(8 << 10));
    let read = async {
        tokio::fs::File::open(path).await?.take(MAX_FILE + 1).read_to_end(&mut bytes).await
    };
    match read.await {
        Ok(length) if length as u64 <= MAX_FILE => decode(&bytes),
        Ok(_) => Err(Unavailable::Withheld("the file is larger than 1 MiB".into())),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(Unavailable::Missing(error.to_string()))
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Err(Unavailable::Withheld(error.to_string()))
        }
        Err(error) => Err(Unavailable::Outage(error.to_string())),
    }
}

/// UTF-8, or UTF-16 with a byte order mark, which is how Windows PowerShell saves text.
pub fn decode(bytes: &[u8]) -> Result<Secret, Unavailable> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = Zeroizing::new(text.into_owned());
    if is_malformed { Err(Unavailable::Withheld("it is not text".into())) } else { trim(&text) }
}

/// Drops what editors and shells put round a value.
pub fn trim(text: &str) -> Result<Secret, Unavailable> {
    match text.trim_start_matches('\u{feff}').trim() {
        // A file that is being rewritten is empty for a moment.
        "" => Err(Unavailable::Outage("it is empty".into())),
        text => Ok(Secret::new(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_same_however_it_was_saved() {
        let (little, big) = (b"\xff\xfek\0-\x001\0\r\0\n\0", b"\xfe\xff\0k\0-\x001");
        for saved in [&b"k-1"[..], b"k-1\n", b"\xef\xbb\xbf k-1\r\n\r\n", little, big] {
            assert_eq!(decode(saved).unwrap().expose(), "k-1");
        }
        assert!(decode(b" \n").is_err() && decode(b"\xc3\x28").is_err());
    }
}
