//! Makes the sandbox's programs trust the CA of this run, without touching the host's stores.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use super::mounts::MountTree;
use super::nss::write_nss_database;
use crate::tls::java_trust_store;

const CA: &str = "/run/postern/ca.crt";
/// The public roots, which tunnels need, and the CA.
pub const CA_BUNDLE: &str = "/run/postern/ca-bundle.crt";
pub const JAVA_TRUST_STORE: &str = "/run/postern/cacerts";

/// For programs that read no variable.
const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(Serialize, Deserialize)]
pub struct TrustPlan {
    pub ca_pem: String,
    /// The roots that the caller trusts beside the system's, in PEM.
    pub own_roots: String,
    /// Where Chromium looks for its database: an empty folder in memory.
    pub nss_folder: Option<OsString>,
}

/// The host's public roots. They are read while the proxy still starts.
pub struct SystemRoots {
    pem: String,
    certificates: Vec<CertificateDer<'static>>,
}

impl SystemRoots {
    pub fn read() -> Self {
        let pem = SYSTEM_BUNDLES.iter().find_map(|it| fs::read_to_string(it).ok());
        let pem = pem.unwrap_or_default();
        Self { certificates: certificates(&pem), pem }
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }
}

fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}

/// Called in the new root.
pub fn install(plan: &TrustPlan, roots: SystemRoots) -> anyhow::Result<()> {
    let mut system: Vec<_> =
        SYSTEM_BUNDLES.iter().filter_map(|it| fs::canonicalize(it).ok()).collect();
    system.dedup();
    // The CA comes first for programs that read only one certificate.
    let added = format!("{}{}", plan.ca_pem, plan.own_roots);
    let (bundle, mut all) = (format!("{added}{}", roots.pem), certificates(&added));
    if let Some(folder) = &plan.nss_folder {
        write_nss_database(folder.as_ref(), &all)?;
    }
    all.extend(roots.certificates);
    fs::write(CA, &plan.ca_pem)?;
    fs::write(JAVA_TRUST_STORE, java_trust_store(&all)?)?;
    fs::write(CA_BUNDLE, bundle)?;
    for path in &system {
        MountTree::copy_at(Path::new(CA_BUNDLE))?.read_only()?.attach(path)?;
    }
    Ok(())
}
