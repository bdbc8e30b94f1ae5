//! The flags of `docker run` that give a container its label, its variables and the CA.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::domain::PROFILE_LABEL;
use crate::files::read_untrusted;
use crate::sandbox::confine::SystemRoots;

pub const DEFAULT_FOLDER: &str = "/var/lib/postern-docker";

/// Writes the files that they name, which hold nothing secret. `ca_bundle` is a path in the container.
pub fn write(
    config: &Config,
    profile: &str,
    variables: &BTreeMap<String, String>,
    ca_bundle: &str,
    folder: &Path,
) -> Result<String> {
    let folder = std::path::absolute(folder)?;
    let is_plain = |b: u8| b.is_ascii_alphanumeric() || b"/-_.@+".contains(&b);
    for path in [&*folder.to_string_lossy(), ca_bundle] {
        ensure!(path.bytes().all(is_plain), "a shell or Docker would split the path {path:?}");
    }
    let ca = config.state_dir.join("ca.crt");
    let ca = read_untrusted(&ca).with_context(|| {
        format!("cannot read {} (start `postern serve`, and run this as its user)", ca.display())
    })?;
    let (env_file, bundle) = (folder.join(format!("{profile}.env")), folder.join("ca-bundle.crt"));
    // Docker reads no quotes there.
    let lines = String::from_iter(variables.iter().map(|(name, it)| format!("{name}={it}\n")));
    (write_public(&folder, &env_file, &lines))
        .and_then(|()| write_public(&folder, &bundle, &(ca + SystemRoots::read().pem())))
        .with_context(|| format!("cannot write in {}: choose a --dir", folder.display()))?;
    let (env_file, bundle) = (env_file.display(), bundle.display());
    Ok(format!(
        "--label {PROFILE_LABEL}={profile} --env-file {env_file} --volume {bundle}:{ca_bundle}:ro,z\n"
    ))
}

/// A container that starts meanwhile gets a whole file.
fn write_public(folder: &Path, path: &Path, text: &str) -> std::io::Result<()> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(text.as_bytes())?;
    Ok(file.persist(path).map(drop)?)
}
