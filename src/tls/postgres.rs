//! What TLS is like under PostgreSQL's protocol: its ALPN name, and SCRAM's channel binding.

use std::sync::Arc;

use aws_lc_rs::digest::{self, Algorithm};
use rustls::client::Resumption;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, NoServerSessionStorage};
use rustls::{ClientConfig, ServerConfig};
use x509_parser::signature_algorithm::SignatureAlgorithm;

use super::chain::parse;

const ALPN: &[u8] = b"postgresql";

pub fn client_config(mut config: ClientConfig) -> Arc<ClientConfig> {
    config.alpn_protocols = vec![ALPN.into()];
    config.resumption = Resumption::disabled();
    Arc::new(config)
}

/// With the certificate of `web`, and its channel binding. No session is resumed, as its client
/// could bind to an earlier certificate.
pub fn server_config(
    web: &ServerConfig,
    hello: ClientHello<'_>,
) -> Result<(Arc<ServerConfig>, Option<Vec<u8>>), rustls::Error> {
    let mut config = ServerConfig::builder_with_provider(web.crypto_provider().clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(web.cert_resolver.clone());
    config.alpn_protocols = vec![ALPN.into()];
    config.ignore_client_order = true;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    let identity = web.cert_resolver.resolve(hello);
    Ok((Arc::new(config), identity.and_then(|it| channel_binding(it.cert.first()?))))
}

/// `tls-server-end-point` of RFC 5929. A certificate that is signed with Ed25519 has none.
pub fn channel_binding(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let signature = parse(certificate).ok()?.signature_algorithm;
    let algorithm = match SignatureAlgorithm::try_from(&signature) {
        Ok(SignatureAlgorithm::RSASSA_PSS(pss)) => pss.hash_algorithm_oid().to_id_string(),
        _ => signature.algorithm.to_id_string(),
    };
    Some(digest::digest(hash_of(&algorithm)?, certificate).as_ref().into())
}

/// Each by its identifiers with RSA, with ECDSA and alone.
fn hash_of(algorithm: &str) -> Option<&'static Algorithm> {
    Some(match algorithm {
        // SHA-256 also stands in for SHA-1.
        "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" | "1.3.14.3.2.26" => &digest::SHA256,
        "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" | "2.16.840.1.101.3.4.2.1" => {
            &digest::SHA256
        }
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" | "2.16.840.1.101.3.4.2.2" => {
            &digest::SHA384
        }
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" | "2.16.840.1.101.3.4.2.3" => {
            &digest::SHA512
        }
        _ => return None,
    })
}
