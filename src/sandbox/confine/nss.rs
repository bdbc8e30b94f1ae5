//! Chromium reads no PEM, so it gets the certificates as an NSS database.

use std::path::Path;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rusqlite::Connection;
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, X509Certificate};

/// NSS keeps each PKCS #11 attribute in a column that is named after the attribute's number. It
/// reads only these of a certificate and of its trust, and adds the other columns when it needs them.
const SCHEMA: &str = "CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT,
    a0, a1, a2, a3, a11, a80, a81, a82, a101, a102, a170,
    ace536358, ace536359, ace53635a, ace53635b, ace536360, ace5363b4, ace5363b5)";
/// A CKO_CERTIFICATE: its label, its bytes, its issuer, its serial number, its subject and an id.
const CERTIFICATE: &str =
    "INSERT INTO nssPublic (id, a0, a1, a2, a80, a170, a3, a11, a81, a82, a101, a102)
    VALUES (?, x'00000001', x'01', x'00', x'00000000', x'01', ?, ?, ?, ?, ?, ?)";
/// A CKO_NSS_TRUST, by which the certificate with this hash may issue for servers and nothing else.
const TRUST: &str = "INSERT INTO nssPublic (id, a0, a1, a2, a3, a170,
    ace536358, ace536359, ace53635a, ace53635b, ace536360, a81, a82, ace5363b4)
    VALUES (?, x'ce534353', x'01', x'00', x'a5005a', x'01',
    x'ce534352', x'ce534353', x'ce534353', x'ce534353', x'00', ?, ?, ?)";

/// Writes `cert9.db` into an empty folder. NSS makes the other files.
pub fn write_nss_database(folder: &Path, roots: &[CertificateDer<'_>]) -> anyhow::Result<()> {
    let mut database = Connection::open(folder.join("cert9.db"))?;
    database.execute_batch("PRAGMA journal_mode = OFF")?;
    let transaction = database.transaction()?;
    transaction.execute(SCHEMA, ())?;
    for (number, der) in (1_i64..).zip(roots) {
        let Ok((_, certificate)) = X509Certificate::from_der(der) else { continue };
        let (issuer, subject) = (certificate.issuer().as_raw(), certificate.subject().as_raw());
        let Ok(length @ ..128) = u8::try_from(certificate.raw_serial().len()) else { continue };
        let serial = [&[2, length], certificate.raw_serial()].concat();
        let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, der);
        let (label, hash) = (format!("postern-{number}").into_bytes(), hash.as_ref());
        let row = (2 * number, label, &der[..], issuer, &serial, subject, hash);
        transaction.execute(CERTIFICATE, row)?;
        transaction.execute(TRUST, (2 * number + 1, issuer, &serial, hash))?;
    }
    Ok(transaction.commit()?)
}
