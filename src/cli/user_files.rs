//! Where a user's runs keep their config and state. No sandbox sees either folder.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::domain::sha256_hex;
use crate::files::WritableRecord;
use crate::tls::create_private_dir;

pub struct UserFiles {
    pub home: PathBuf,
    pub config_folder: PathBuf,
    pub state: PathBuf,
}

impl UserFiles {
    pub fn find() -> anyhow::Result<Self> {
        let no_home = "cannot tell the home folder: set HOME";
        let home = env::home_dir().filter(|it| it.is_absolute()).context(no_home)?;
        let config_folder = crate::files::user_config_folder().context(no_home)?;
        Ok(Self { state: crate::pricing::user_folder().context(no_home)?, config_folder, home })
    }

    pub fn config(&self) -> PathBuf {
        self.config_folder.join("postern.toml")
    }

    /// Makes it if need be, and gives its real path. The name is for people, and the hash keeps apart
    /// two projects of one name.
    pub fn project_folder(&self, project: &Path) -> anyhow::Result<PathBuf> {
        let name = project.file_name().unwrap_or_default().to_string_lossy();
        let name: String =
            name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40).collect();
        self.folder(&format!("projects/{name}-{:.32}", sha256_hex(project.as_os_str().as_bytes())))
    }

    pub fn trust_record(&self, config: &Path) -> PathBuf {
        self.state.join("trusted").join(sha256_hex(config.as_os_str().as_bytes()))
    }

    pub fn writable_record(&self) -> WritableRecord {
        WritableRecord::in_state(&self.state)
    }

    pub fn folder(&self, name: &str) -> anyhow::Result<PathBuf> {
        let folder = self.state.join(name);
        create_private_dir(&folder).and_then(|()| folder.canonicalize()).with_context(|| {
            format!("cannot make {}: set XDG_STATE_HOME to a folder of your own", folder.display())
        })
    }
}
