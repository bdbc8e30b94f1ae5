//! A price table on disk: a `file:` source as it is, or a download with its source and time.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::MAX_TABLE;
use crate::domain::{PriceSource, Time};
use crate::meter::Fetched;
use crate::tls::{create_private_dir, write_private};

pub const FILE_NAME: &str = "prices.json";

#[derive(Serialize, Deserialize)]
struct Cached<'a> {
    source: String,
    time: Time,
    #[serde(borrow)]
    table: &'a RawValue,
}

pub fn read(path: &Path, source: &PriceSource) -> anyhow::Result<Fetched> {
    // Opening a pipe would wait for its writer.
    let metadata = path.metadata()?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_TABLE as u64, "it is larger than {} MiB", MAX_TABLE >> 20);
    let text = io::read_to_string(File::open(path)?.take(MAX_TABLE as u64))?;
    if let PriceSource::File(_) = source {
        let modified = jiff::Timestamp::try_from(metadata.modified()?)?;
        return Ok(Fetched::parse(&text, Time::from_millis(modified.as_millisecond()))?);
    }
    let cached: Cached<'_> = serde_json::from_str(&text)?;
    ensure!(cached.source == source.to_string(), "it is from another source");
    Ok(Fetched::parse(cached.table.get(), cached.time)?)
}

pub fn write(path: &Path, source: &PriceSource, time: Time, json: &str) -> io::Result<()> {
    let table = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
    let cached = Cached { source: source.to_string(), time, table };
    create_private_dir(path.parent().unwrap_or(path))?;
    write_private(path, &serde_json::to_vec(&cached)?)?;
    // Root may write it for a server that runs as another user.
    fs::set_permissions(path, Permissions::from_mode(0o644))
}
