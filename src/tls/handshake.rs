//! What Postern offers and accepts in a handshake, both downstream and upstream.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, ensure};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{Ticketer, default_provider};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{ClientHello, NoServerSessionStorage, ProducesTickets, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CipherSuite, ClientConfig, NamedGroup, RootCertStore, ServerConfig};

use super::pem;
use super::verify::Verifier;
use crate::domain::Secret;

/// rustls keeps up to eight tickets for a host, so this remembers about 1,000 hosts.
const UPSTREAM_TICKETS: usize = 8192;

/// Towards upstreams, vaults and databases. The caller sets ALPN.
pub fn client_config(extra_roots: &[CertificateDer<'static>]) -> anyhow::Result<ClientConfig> {
    client_config_with(Arc::new(Verifier::new(extra_roots)?))
}

pub fn client_config_with(verifier: Arc<Verifier>) -> anyhow::Result<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    config.resumption = Resumption::in_memory_sessions(UPSTREAM_TICKETS);
    Ok(config)
}

/// Trusts the certificates in one file, and no others.
pub fn client_config_trusting(path: &Path) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(path)? {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "it holds no PEM certificate");
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

/// For Postern's own listeners, with a certificate that the operator supplies.
pub fn listener_config(cert_pem: &str, key: &Secret) -> anyhow::Result<Arc<ServerConfig>> {
    let identity = CertifiedKey::from_der(
        pem::certificates(cert_pem)?,
        pem::private_key(key)?,
        &provider(),
    )
    .context("the key does not suit the first certificate, which must be the listener's own")?;
    let identity = Arc::new(SingleCertAndKey::from(identity));
    Ok(Arc::new(server_config(identity, Ticketer::new()?, KxGroups::Cheap)?))
}

/// As a server, rustls takes P-384 over X25519 whenever both sides have it, whatever the order.
/// That doubles the cost of a handshake, and adds a round trip as clients send no share for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KxGroups {
    Cheap,
    All,
}

impl KxGroups {
    pub fn needed_by(hello: &ClientHello<'_>) -> Self {
        let cheap = [NamedGroup::X25519, NamedGroup::secp256r1, NamedGroup::X25519MLKEM768];
        match hello.named_groups() {
            Some(offered) if !offered.iter().any(|group| cheap.contains(group)) => Self::All,
            _ => Self::Cheap,
        }
    }
}

/// Tickets hold all of their state, so any worker that shares `tickets` resumes any session.
pub fn server_config(
    identity: Arc<dyn ResolvesServerCert>,
    tickets: Arc<dyn ProducesTickets>,
    groups: KxGroups,
) -> Result<ServerConfig, rustls::Error> {
    static WITHOUT_P384: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = CryptoProvider::clone(&provider());
        provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        Arc::new(provider)
    });
    let provider = if groups == KxGroups::Cheap { WITHOUT_P384.clone() } else { provider() };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(identity);
    // Without the last, `curl --http1.0` would fail in the handshake.
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    config.ignore_client_order = true;
    config.ticketer = tickets;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    // Each resumed handshake brings the next ticket, so a second would mostly be wasted work.
    config.send_tls13_tickets = 1;
    Ok(config)
}

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        // Fewer AES rounds, and SHA-256 has processor instructions where SHA-384 has none.
        let quickest = [
            CipherSuite::TLS13_AES_128_GCM_SHA256,
            CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
            CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        ];
        let mut provider = default_provider();
        provider.cipher_suites.sort_by_key(|suite| !quickest.contains(&suite.suite()));
        provider.kx_groups.sort_by_key(|group| group.name() == NamedGroup::secp384r1);
        Arc::new(provider)
    });
    PROVIDER.clone()
}
