//! Java reads no PEM, so it gets the same certificates as a key store.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// The password of the JDK's own trust store. It guards nothing here.
const PASSWORD: &str = "changeit";
/// The JKS format salts its checksum with these words.
const SALT: &[u8] = b"Mighty Aphrodite";

/// A JKS file for `-Djavax.net.ssl.trustStore`, which every JDK reads without a password.
pub fn java_trust_store(certificates: &[CertificateDer<'_>]) -> anyhow::Result<Vec<u8>> {
    let mut store = [MAGIC, VERSION, certificates.len().try_into()?].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        push_text(&mut store, &format!("ca-{number}"))?;
        let created: u64 = 0;
        store.extend(created.to_be_bytes());
        push_text(&mut store, "X.509")?;
        store.extend(u32::try_from(certificate.len())?.to_be_bytes());
        store.extend(certificate.iter());
    }
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, SALT, &store].concat());
    store.extend(checksum.as_ref());
    Ok(store)
}

fn push_text(store: &mut Vec<u8>, text: &str) -> anyhow::Result<()> {
    store.extend(u16::try_from(text.len())?.to_be_bytes());
    store.extend(text.bytes());
    Ok(())
}
