//! `postern firewall`

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::ensure;

use crate::cli::{CommandResult, Global};
use crate::config::Config;
use crate::sandbox::firewall::{
    Firewall, Guest, Interface, InterfacePattern, load, stop_link_local_learning,
};

const DEVICES: &str = "/sys/class/net";

#[derive(clap::Args)]
pub struct Args {
    /// The host's end of each sandbox's link: a name, or the start of names, as in 'tap*'
    #[arg(long, short, value_name = "PATTERN", required = true)]
    interface: Vec<InterfacePattern>,
    /// A bridge whose ports are those interfaces
    #[arg(long, value_name = "NAME")]
    bridge: Vec<Interface>,
    /// Let a guest on the bridge send, from these addresses alone
    #[arg(long, value_name = "PORT,MAC,ADDRESS,...", requires = "bridge")]
    guest: Vec<Guest>,
    /// Cut off the guest on a port of the bridge
    #[arg(long, value_name = "PORT")]
    forget: Vec<Interface>,
    /// Take the rules away, which leaves those sandboxes unconfined
    #[arg(long, conflicts_with_all = ["bridge", "guest", "forget"])]
    remove: bool,
    /// Load the rules with nft instead of printing them
    #[arg(long)]
    apply: bool,
}

pub fn run(args: &Args, global: &Global) -> CommandResult {
    let (bridges, guests, forget) = (&args.bridge, &args.guest, &args.forget);
    let firewalls =
        args.interface.iter().map(|interfaces| Firewall { interfaces, bridges, guests, forget });
    let script: String = if args.remove {
        firewalls.map(|firewall| firewall.removal()).collect()
    } else {
        args.check()?;
        let config = Config::load(global.config.as_deref())?;
        firewalls.map(|firewall| firewall.rules(&config.listen)).collect::<Result<_, _>>()?
    };
    if args.apply {
        load(&script)?;
        bridges.iter().try_for_each(stop_link_local_learning)?;
    } else {
        io::stdout().write_all(script.as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn check(&self) -> anyhow::Result<()> {
        let covers = |name| self.interface.iter().any(|pattern| pattern.matches(name));
        for port in self.guest.iter().map(|guest| &guest.port).chain(&self.forget) {
            ensure!(covers(port), "no --interface covers the port {port}");
        }
        for Guest { port, .. } in &self.guest {
            let master = fs::read_link(format!("{DEVICES}/{port}/master")).unwrap_or_default();
            if let Some(master) = interface_at(&master) {
                let fix = format!("add --bridge {master}");
                ensure!(self.bridge.contains(&master), "{port} is a port of {master}: {fix}");
            }
        }
        let devices = fs::read_dir(DEVICES).into_iter().flatten().flatten();
        let bridges = devices.map(|device| device.path()).filter(|it| it.join("bridge").exists());
        for bridge in bridges.filter_map(|path| interface_at(&path)) {
            ensure!(
                self.bridge.contains(&bridge)
                    || !self.interface.iter().any(|it| it.matches(&bridge)),
                "{bridge} is a bridge, and its guests could pose as each other. Name its ports, as in:\n  \
                 postern firewall --interface 'tap*' --bridge {bridge} --guest tap0,MAC,ADDRESS"
            );
        }
        Ok(())
    }
}

fn interface_at(path: &Path) -> Option<Interface> {
    path.file_name()?.to_str()?.parse().ok()
}
