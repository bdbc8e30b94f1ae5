//! The nftables rules that leave a sandbox no way out but Postern.

mod bridge;
mod names;
mod routed;

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

pub use bridge::stop_link_local_learning;
pub use names::{Guest, Interface, InterfacePattern};

use crate::domain::{Invalid, Listen};

/// The rules for the interfaces of one pattern.
pub struct Firewall<'a> {
    pub interfaces: &'a InterfacePattern,
    /// Bridges whose ports those interfaces are. They add to those already loaded.
    pub bridges: &'a [Interface],
    /// Each replaces what was loaded for its port.
    pub guests: &'a [Guest],
    /// Ports whose guests have gone.
    pub forget: &'a [Interface],
}

impl Firewall<'_> {
    /// A script for `nft -f`, which loads it as one transaction.
    pub fn rules(&self, listen: &Listen) -> Result<String, Invalid> {
        Ok(routed::rules(self, listen)? + &bridge::rules(self))
    }

    /// A script that takes the rules away, whether or not they are loaded.
    pub fn removal(&self) -> String {
        let table = self.interfaces.table();
        let remove =
            |family| format!("add table {family} {table}\ndelete table {family} {table}\n");
        ["inet", "bridge"].map(remove).concat()
    }
}

/// Gives a script to `nft`.
pub fn load(script: &str) -> anyhow::Result<()> {
    let mut nft = (nft().args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn())
        .context("cannot run `nft`: install the nftables package")?;
    let written = nft.stdin.take().context("nft has no input")?.write_all(script.as_bytes());
    let output = nft.wait_with_output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "nft changed nothing; it needs root or CAP_NET_ADMIN, and Linux 5.10 or later:\n{}",
        stderr.lines().take(6).collect::<Vec<_>>().join("\n")
    );
    Ok(written?)
}

/// The listing of each pattern's `inet` table, from its name on. `None` if `nft` will not say.
pub fn loaded() -> Option<Vec<String>> {
    let listing = nft().args(["list", "ruleset", "inet"]).output().ok()?;
    let rules = format!("\n{}", String::from_utf8_lossy(&listing.stdout));
    let tables = rules.split("\ntable inet ").filter(|table| table.starts_with("postern"));
    listing.status.success().then(|| tables.map(str::to_owned).collect())
}

/// It is in a folder that only root's `PATH` has.
fn nft() -> Command {
    let mut nft = Command::new("nft");
    nft.env("PATH", format!("/usr/sbin:/sbin:{}", std::env::var("PATH").unwrap_or_default()));
    nft
}
