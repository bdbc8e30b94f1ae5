//! Running the `nft` program.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};

const MISSING: &str = "cannot run `nft`: install the nftables package";
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Loads a script as one transaction.
pub fn load(script: &str) -> anyhow::Result<()> {
    let mut nft = (nft().args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn())
        .context(MISSING)?;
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
    let listing = nft().args(["--terse", "list", "ruleset", "inet"]).output().ok()?;
    let rules = format!("\n{}", String::from_utf8_lossy(&listing.stdout));
    let tables = (rules.split("\ntable inet "))
        .filter(|table| table.starts_with("postern") && !table.contains("\tflags owner"));
    listing.status.success().then(|| tables.map(str::to_owned).collect())
}

/// An `nft` that stays running. The kernel deletes the tables that it owns when it exits.
pub struct Interactive {
    process: Child,
    stream: BufReader<UnixStream>,
}

impl Interactive {
    pub fn start() -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let end = || theirs.try_clone().map(OwnedFd::from);
        let mut nft = nft();
        // It would keep a history of its commands in the home folder.
        nft.arg("--interactive").env("HOME", "/dev/null");
        let process = nft.stdin(end()?).stdout(end()?).stderr(end()?).spawn().context(MISSING)?;
        Ok(Self { process, stream: BufReader::new(ours) })
    }

    /// One line is one transaction.
    pub fn run(&mut self, line: &str) -> anyhow::Result<()> {
        // Success prints nothing, so a command that always prints marks the end.
        writeln!(self.stream.get_mut(), "{line}\ndescribe meta mark")?;
        let mut error = None;
        for printed in (&mut self.stream).lines() {
            let printed = printed?;
            if printed.contains("meta expression") {
                return error.map_or(Ok(()), |error| bail!("nft says: {error}"));
            }
            error = error.or(printed.contains("Error").then_some(printed));
        }
        bail!("`nft --interactive` has exited")
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }
}

impl Drop for Interactive {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// It is in a folder that only root's `PATH` has.
fn nft() -> Command {
    let mut nft = Command::new("nft");
    nft.env("PATH", format!("/usr/sbin:/sbin:{}", std::env::var("PATH").unwrap_or_default()));
    nft
}
