//! The ConfigMaps that give a pod its variables and the CA.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::cli::operate::ca_certificate;
use crate::config::Config;
use crate::sandbox::confine::SystemRoots;

/// `ca_bundle` is a path in the pod.
pub fn list(
    config: &Config,
    profile: &str,
    variables: &BTreeMap<String, String>,
    ca_bundle: &str,
) -> Result<String> {
    let config_map = |name: &str, data: Value| json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name }, "data": data });
    let file = Path::new(ca_bundle).file_name().context("--ca-bundle must name a file")?;
    let bundle = ca_certificate(config)? + SystemRoots::read().pem();
    let name = format!("postern-env-{}", profile.to_ascii_lowercase().replace('_', "-"));
    let items = [
        config_map(&name, json!(variables)),
        config_map("postern-ca", json!({ file.to_string_lossy(): bundle })),
    ];
    Ok(format!("{:#}\n", json!({ "apiVersion": "v1", "kind": "List", "items": items })))
}
