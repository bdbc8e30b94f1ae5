//! The state folder.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use super::Node;
use crate::credential::SealingKeys;
use crate::domain::{Fleet, Secret, SecretRef, random_bytes};
use crate::tls::{Ca, write_private};
use crate::vault::Vault;

/// In characters. A shorter key or token could be guessed.
const MIN_KEY: usize = 16;

pub fn prepare(folder: &Path) -> anyhow::Result<()> {
    (DirBuilder::new().recursive(true).mode(0o700).create(folder)).with_context(|| {
        format!("cannot make the state folder {}; set `state_dir`", folder.display())
    })
}

/// The secret that the config names, or else one that is made on the first start and kept in `file`.
pub async fn key(
    vault: &Vault,
    named: Option<&SecretRef<String>>,
    file: &Path,
) -> anyhow::Result<Secret> {
    let key = match (named, fs::read_to_string(file)) {
        (Some(named), _) => vault.read(named).await?,
        (None, Ok(text)) => Secret::new(text.trim()),
        (None, Err(error)) if error.kind() == ErrorKind::NotFound => {
            let key = random_key();
            write_private(file, format!("{}\n", key.expose()).as_bytes())
                .with_context(|| format!("cannot write {}", file.display()))?;
            key
        }
        (None, Err(error)) => return Err(error).context(format!("cannot read {}", file.display())),
    };
    let place = named.map_or_else(|| file.display().to_string(), ToString::to_string);
    anyhow::ensure!(
        key.expose().len() >= MIN_KEY,
        "{place} holds fewer than {MIN_KEY} characters; `openssl rand -hex 32` makes a good key"
    );
    Ok(key)
}

/// The keys of the secrets in the store. A fleet shares its token key already, so that will do.
pub async fn sealing_keys(
    vault: &Vault,
    fleet: &Fleet,
    folder: &Path,
) -> anyhow::Result<Arc<SealingKeys>> {
    let (file, mut others) = (folder.join("secret.key"), Vec::new());
    let first = fleet.secret_keys.first().or(fleet.token_key.as_ref());
    let current = key(vault, first, &file).await.context("cannot read `secret_key`")?;
    for named in fleet.secret_keys.iter().chain(&fleet.token_key).skip(1) {
        others.push(key(vault, Some(named), &file).await.context("cannot read `secret_key`")?);
    }
    // What was stored under a default must still open once a key is named.
    if first.is_some() && file.exists() {
        others.push(key(vault, None, &file).await?);
    }
    Ok(Arc::new(SealingKeys::new(&current, &others)))
}

/// Moves what is stored to the first `secret_key`, so that the others can be dropped.
pub async fn reseal(node: &Node) -> anyhow::Result<()> {
    let failed = "cannot encrypt the stored secrets with the first `secret_key`";
    let of_sessions = node.proxy().sessions.reseal().await.context(failed)?;
    let of_logins = node.proxy().vault.logins()?.reseal().await.context(failed)?;
    let (moved, unreadable) = (of_sessions.0 + of_logins.0, of_sessions.1 + of_logins.1);
    if moved > 0 {
        tracing::info!("stored secrets that are now under the first `secret_key`: {moved}");
    }
    if unreadable > 0 {
        tracing::warn!("stored secrets that no `secret_key` decrypts: {unreadable}");
    }
    Ok(())
}

pub fn random_key() -> Secret {
    Secret::new(hex::encode(random_bytes::<32>()))
}

/// Readable by all, as it is meant to be copied into sandboxes.
pub fn publish_ca(folder: &Path, ca: &Ca) -> anyhow::Result<()> {
    let path = folder.join("ca.crt");
    if fs::read(&path).is_ok_and(|old| old == ca.pem().as_bytes()) {
        return Ok(());
    }
    write_private(&path, ca.pem().as_bytes())
        .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o644)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Tells the commands, and the person who started it, where Postern is.
pub fn announce(node: &Node) -> anyhow::Result<()> {
    let config = &node.proxy().sessions.config().config;
    let path = config.state_dir.join("listeners.json");
    let listeners = serde_json::to_vec(&node.addresses)?;
    // On a full disk, Postern must still be able to start and refuse.
    if !fs::read(&path).is_ok_and(|old| old == listeners) {
        write_private(&path, &listeners)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let listeners: Vec<_> =
        node.addresses.iter().map(|(name, at)| format!("{name} {at}")).collect();
    tracing::info!("listening: {}", listeners.join(", "));
    tracing::info!("sandboxes must trust {}", config.state_dir.join("ca.crt").display());
    if config.path.is_none() {
        tracing::warn!(
            "there is no config, so nothing is allowed. Run `postern init`, edit the file that it writes, and start again"
        );
    }
    Ok(())
}
