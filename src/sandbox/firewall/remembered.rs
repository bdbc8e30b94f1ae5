//! The names of containers' networks, kept across a reboot. The engine brings its networks back
//! whatever the config says by then, so their rules must come back too.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::{Interface, InterfacePattern};

/// It has an empty file for each.
pub const FOLDER: &str = "/var/lib/postern-firewall";

pub fn networks() -> Vec<Interface> {
    let files = fs::read_dir(FOLDER).into_iter().flatten().flatten();
    files.filter_map(|file| file.file_name().to_str()?.parse().ok()).collect()
}

pub fn add(network: &Interface) -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    fs::File::create(Path::new(FOLDER).join(network.to_string()))?;
    fs::File::open(FOLDER)?.sync_all()
}

pub fn remove(pattern: &InterfacePattern) -> io::Result<()> {
    match fs::remove_file(Path::new(FOLDER).join(pattern.to_string())) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
