//! Verifying a server's certificate: the Web PKI's rules, and the older forms that private CAs use.

use std::sync::{Arc, LazyLock, OnceLock};

use anyhow::Context;
use quick_cache::sync::Cache;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};
use x509_parser::oid_registry::{
    OID_PKCS1_SHA1WITHRSA, OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS, OID_SHA1_WITH_RSA,
};
use x509_parser::prelude::{GeneralName, ParsedExtension, X509Certificate, X509Version};

use super::chain::parse;
use super::handshake::provider;

/// How many intermediates a server may leave out of its chain.
pub const MAX_MISSING_ISSUERS: usize = 2;
const CACHED_ISSUERS: usize = 256;

/// They take some milliseconds to load, which a short run that makes no request need not spend.
static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Loads them now. Otherwise the first verification does.
pub fn has_system_roots() -> bool {
    !SYSTEM_ROOTS.is_empty()
}

#[derive(Debug)]
pub struct Verifier {
    /// The system's and the extra ones.
    roots: OnceLock<RootCertStore>,
    extra_roots: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
    /// Downloaded intermediates, by URL. They help to build a chain, and are never trusted.
    issuers: Option<Cache<String, CertificateDer<'static>>>,
}

/// The chain ends at a certificate that says where its issuer's can be downloaded.
#[derive(Debug, thiserror::Error)]
#[error("its chain does not lead to a trusted CA")]
pub struct MissingIssuer {
    url: String,
}

impl MissingIssuer {
    pub fn url_in(error: &std::io::Error) -> Option<&str> {
        let Error::InvalidCertificate(CertificateError::Other(other)) = super::cause(error)? else {
            return None;
        };
        other.0.downcast_ref::<Self>().map(|missing| &*missing.url)
    }
}

impl Verifier {
    pub fn new(extra_roots: &[CertificateDer<'static>]) -> anyhow::Result<Self> {
        for root in extra_roots {
            let added = RootCertStore::empty().add(root.clone());
            added.context("one of `extra_roots` is not a certificate")?;
        }
        let roots = OnceLock::new();
        let algorithms = provider().signature_verification_algorithms;
        Ok(Self { roots, extra_roots: extra_roots.into(), algorithms, issuers: None })
    }

    fn roots(&self) -> &RootCertStore {
        self.roots.get_or_init(|| {
            let mut roots = SYSTEM_ROOTS.clone();
            roots.add_parsable_certificates(self.extra_roots.iter().cloned());
            roots
        })
    }

    /// An incomplete chain then fails with [`MissingIssuer`], until [`Self::add_issuer`] is called.
    #[must_use]
    pub fn asking_for_issuers(self) -> Self {
        Self { issuers: Some(Cache::new(CACHED_ISSUERS)), ..self }
    }

    pub fn add_issuer(&self, url: &str, der_or_pem: &[u8]) {
        let issuer = CertificateDer::from_pem_slice(der_or_pem);
        if let Some(issuers) = &self.issuers {
            issuers.insert(url.into(), issuer.unwrap_or_else(|_| der_or_pem.to_vec().into()));
        }
    }

    fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        roots: &RootCertStore,
        now: UnixTime,
    ) -> Result<(), Error> {
        let (leaf, all) = (ParsedCertificate::try_from(leaf)?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, all)
    }

    /// Tries again with the intermediates that have been downloaded.
    fn complete_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut outcome = Err(CertificateError::UnknownIssuer.into());
        let Some(issuers) = &self.issuers else { return outcome };
        let (mut chain, mut used) = (intermediates.to_vec(), Vec::new());
        while outcome.is_err() && used.len() < MAX_MISSING_ISSUERS {
            let Some(url) = missing_issuer_url(leaf, &chain) else { break };
            let Some(issuer) = issuers.get(&url) else {
                let missing = OtherError(Arc::new(MissingIssuer { url }));
                return Err(CertificateError::Other(missing).into());
            };
            chain.push(issuer);
            used.push(url);
            outcome = self.verify_chain(leaf, &chain, self.roots(), now);
        }
        // They came over plain HTTP, and a forged or outdated one must not stay.
        outcome.inspect_err(|_| used.iter().for_each(|url| drop(issuers.remove(url))))
    }

    /// Whether the server has the key of a trusted certificate, as a self-signed one does. With
    /// that key it could sign any leaf, so taking a CA's certificate for a leaf gives it nothing.
    fn has_trusted_key(&self, leaf: &X509Certificate<'_>) -> bool {
        let key = leaf.public_key().raw;
        // An anchor has the key without its tag and length, which take up to four bytes.
        let is_key = |anchor: &[u8]| key.strip_suffix(anchor).is_some_and(|tag| tag.len() <= 4);
        let mut roots = self.roots().roots.iter().filter(|root| root.name_constraints.is_none());
        roots.any(|root| is_key(&root.subject_public_key_info))
    }

    /// Whether one of `extra_roots` issued this leaf, which has only a common name. Name
    /// constraints do not cover that name, so a chain that has any does not count.
    fn is_privately_issued(
        &self,
        (der, leaf): (&CertificateDer<'_>, &X509Certificate<'_>),
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> bool {
        let is_unconstrained = |der: &&CertificateDer<'_>| {
            parse(der).is_ok_and(|ca| matches!(ca.name_constraints(), Ok(None)))
        };
        let mut roots = self.extra_roots.iter().filter(|root| is_unconstrained(root));
        // `openssl x509 -req` makes version 1, which webpki does not read.
        if leaf.version() == X509Version::V1 {
            let is_sha1 = [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA]
                .contains(&leaf.signature_algorithm.algorithm);
            let signed = |root: X509Certificate| leaf.verify_signature(Some(root.public_key()));
            return !is_sha1 && roots.any(|root| parse(root).is_ok_and(|it| signed(it).is_ok()));
        }
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.cloned());
        intermediates.iter().all(|it| is_unconstrained(&it))
            && self.verify_chain(der, intermediates, &store, now).is_ok()
    }

    /// `None` if the certificate is of no older form.
    fn verify_older_form(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Option<Result<(), Error>> {
        let leaf = parse(der).ok()?;
        let has_names = leaf.subject_alternative_name().ok()?.is_some();
        let is_trusted = self.has_trusted_key(&leaf)
            || (!has_names && self.is_privately_issued((der, &leaf), intermediates, now));
        let (validity, now) = (leaf.validity(), i64::try_from(now.as_secs()).ok()?);
        Some(match () {
            () if !is_trusted => return None,
            () if now < validity.not_before.timestamp() => {
                Err(CertificateError::NotValidYet.into())
            }
            () if now > validity.not_after.timestamp() => Err(CertificateError::Expired.into()),
            () if has_names => verify_name(der, name),
            () if has_common_name(&leaf, &name.to_str()) => Ok(()),
            () => Err(CertificateError::NotValidForName.into()),
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.verify_chain(leaf, intermediates, self.roots(), now);
        let verified = verified.and_then(|()| verify_name(leaf, name)).or_else(|error| match self
            .verify_older_form(leaf, intermediates, name, now)
        {
            Some(outcome) => outcome,
            None if error == CertificateError::UnknownIssuer.into() => {
                verify_name(leaf, name)?;
                self.complete_chain(leaf, intermediates, now)
            }
            None => Err(error),
        });
        verified.map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, der, signed, &self.algorithms).or_else(|error| {
            let Some(leaf) = version_1(der) else { return Err(error) };
            let key = leaf.public_key();
            let schemes = self.algorithms.mapping.iter().filter(|it| it.0 == signed.scheme);
            let is_valid = schemes.flat_map(|it| it.1).any(|algorithm| {
                let (key, signature) = (&key.subject_public_key.data, signed.signature());
                algorithm.verify_signature(key, message, signature).is_ok()
            });
            let valid = is_valid.then(HandshakeSignatureValid::assertion);
            valid.ok_or(CertificateError::BadSignature.into())
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, der, signed, &self.algorithms).or_else(|error| {
            let Some(leaf) = version_1(der) else { return Err(error) };
            let key = leaf.public_key().raw.into();
            crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn verify_name(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> Result<(), Error> {
    verify_server_name(&ParsedCertificate::try_from(leaf)?, name)
}

fn version_1<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    parse(der).ok().filter(|it| it.version() == X509Version::V1)
}

fn has_common_name(leaf: &X509Certificate<'_>, name: &str) -> bool {
    let is_address = name.parse::<std::net::IpAddr>().is_ok();
    let parent = name.split_once('.').map(|it| it.1).filter(|it| it.contains('.') && !is_address);
    let mut common_names = leaf.subject().iter_common_name().filter_map(|it| it.as_str().ok());
    common_names.any(|common| match common.strip_prefix("*.") {
        Some(domain) => parent.is_some_and(|parent| parent.eq_ignore_ascii_case(domain)),
        None => common.eq_ignore_ascii_case(name),
    })
}

/// Follows the chain up from the leaf, and gives the last certificate's `caIssuers` (RFC 5280).
fn missing_issuer_url(leaf: &CertificateDer<'_>, chain: &[CertificateDer<'_>]) -> Option<String> {
    let mut others: Vec<_> = chain.iter().filter_map(|der| parse(der).ok()).collect();
    let mut top = parse(leaf).ok()?;
    while let Some(at) = others.iter().position(|it| it.subject().as_raw() == top.issuer().as_raw())
    {
        top = others.swap_remove(at);
    }
    let access =
        top.iter_extensions().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityInfoAccess(access) => Some(access),
            _ => None,
        })?;
    let mut places =
        access.iter().filter(|it| it.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS);
    places.find_map(|place| match place.access_location {
        GeneralName::URI(url) if url.starts_with("http://") => Some(url.to_owned()),
        _ => None,
    })
}
