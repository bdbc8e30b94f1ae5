//! Makes the sandbox's programs trust the CA of this run, without touching the host's stores.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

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

/// Called in the new root.
pub fn install(plan: &TrustPlan) -> anyhow::Result<()> {
    let mut system: Vec<_> =
        SYSTEM_BUNDLES.iter().filter_map(|it| fs::canonicalize(it).ok()).collect();
    system.dedup();
    let roots = system.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    // The CA comes first for programs that read only one certificate.
    let added = format!("{}{}", plan.ca_pem, plan.own_roots);
    let bundle = format!("{added}{roots}");
    fs::write(CA, &plan.ca_pem)?;
    fs::write(JAVA_TRUST_STORE, java_trust_store(&bundle)?)?;
    fs::write(CA_BUNDLE, bundle)?;
    if let Some(folder) = &plan.nss_folder {
        write_nss_database(folder.as_ref(), &added)?;
    }
    for path in &system {
        MountTree::copy_at(Path::new(CA_BUNDLE))?.read_only()?.attach(path)?;
    }
    Ok(())
}
