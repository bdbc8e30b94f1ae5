//! `postern firewall`

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use sd_notify::NotifyState;

use super::docker;
use crate::cli::{CommandResult, Global};
use crate::config::Config;
use crate::files::WRITER_TIMEOUT;
use crate::sandbox::firewall::helper::{self, Change};
use crate::sandbox::firewall::{
    Firewall, Guest, Interface, InterfacePattern, Links, SandboxListeners,
};

const DEVICES: &str = "/sys/class/net";

#[derive(clap::Args)]
pub struct Args {
    /// The host's end of each sandbox's link: a name, or the start of names, as in 'tap*'
    #[arg(long, short, value_name = "PATTERN")]
    interface: Vec<String>,
    /// A bridge whose ports are those interfaces
    #[arg(long, value_name = "NAME")]
    bridge: Vec<Interface>,
    /// Let a guest on the bridge send, from these addresses alone
    #[arg(long, value_name = "PORT,MAC,ADDRESS,...", requires = "bridge")]
    guest: Vec<Guest>,
    /// Cut off the guest on a port of the bridge
    #[arg(long, value_name = "PORT")]
    forget: Vec<Interface>,
    /// Each link carries many sandboxes, which only their addresses tell apart
    #[arg(long)]
    shared: bool,
    /// Take the rules away, which leaves those sandboxes unconfined
    #[arg(long, requires = "interface")]
    #[arg(conflicts_with_all = ["bridge", "guest", "forget", "shared", "watch"])]
    remove: bool,
    /// Load the rules instead of printing them, and leave a helper running that keeps them loaded
    #[arg(long)]
    apply: bool,
    /// Load the rules, and be that helper, which also follows [docker]. For a service manager
    #[arg(long, conflicts_with = "apply")]
    watch: bool,
    #[arg(long, hide = true, exclusive = true)]
    background: bool,
}

pub fn run(args: &Args, global: &Global) -> CommandResult {
    if args.background {
        helper::run_in_background()?;
    } else if args.watch {
        crate::telemetry::init_logging("info");
        let change = helper::close_remembered().and_then(|()| args.change(global));
        if let Err(error) = change.and_then(Change::apply_without_helper) {
            let patterns = args.patterns();
            let named = patterns.iter().flatten().map(|it| args.links(it.clone()));
            let config = Config::despite_mistakes(global.config.as_deref());
            let links = Vec::from_iter(named.chain(config.iter().flat_map(docker::links)));
            let has_links = patterns.is_ok() && !links.is_empty();
            if !(helper::keep_or_close(links).unwrap_or(false) && has_links) {
                helper::report_failure(&error);
                return Err(error);
            }
            tracing::error!("the rules stay as they were: {error:#}");
        }
        docker::watch_in_background(global.config.clone());
        helper::run_in_foreground(|| drop(sd_notify::notify(&[NotifyState::Ready])))?;
    } else if args.apply {
        args.change(global)?.apply()?;
    } else {
        io::stdout().write_all(args.change(global)?.script()?.as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    /// Parsed here and not by clap, so that a service's mistake reaches `postern serve`.
    fn patterns(&self) -> anyhow::Result<Vec<InterfacePattern>> {
        let parse = |text: &String| {
            text.parse::<InterfacePattern>().with_context(|| format!("--interface {text:?}"))
        };
        self.interface.iter().map(parse).collect()
    }

    fn links(&self, interfaces: InterfacePattern) -> Links {
        let (bridges, is_shared) = (self.bridge.clone(), self.shared);
        Links { interfaces, bridges, is_shared, is_of_containers: false }
    }

    fn change(&self, global: &Global) -> anyhow::Result<Change> {
        let patterns = self.patterns()?;
        if self.remove {
            return Ok(Change::Remove(patterns));
        }
        self.check(&patterns)?;
        let config = Config::load_whole(global.config.as_deref(), &[], WRITER_TIMEOUT)?;
        let named = patterns.into_iter().map(|interfaces| {
            let guests = self.guest.iter().filter(|it| interfaces.matches(&it.port));
            let (guests, forget) = (guests.cloned().collect(), self.forget.clone());
            Ok(Firewall { guests, forget, ..firewall(&config, self.links(interfaces))? })
        });
        let networks = docker::links(&config).map(|links| firewall(&config, links));
        let firewalls: Vec<_> = named.chain(networks).collect::<anyhow::Result<_>>()?;
        ensure!(
            !firewalls.is_empty(),
            "give --interface, or a network under [docker] in the config"
        );
        let change = Change::Load(firewalls);
        change.script().map(|_| change)
    }

    fn check(&self, patterns: &[InterfacePattern]) -> anyhow::Result<()> {
        let covers = |name: &Interface| patterns.iter().any(|pattern| pattern.matches(name));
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
                self.bridge.contains(&bridge) || !covers(&bridge),
                "{bridge} is a bridge, and its guests could pose as each other. Name its ports, as in:\n  \
                 postern firewall --interface 'tap*' --bridge {bridge} --guest tap0,MAC,ADDRESS"
            );
        }
        Ok(())
    }
}

/// Rules that send these links' sandboxes to the config's listeners.
pub(super) fn firewall(config: &Config, links: Links) -> anyhow::Result<Firewall> {
    let max_connections = config.policy.profiles().map(|profile| profile.max_connections).max();
    Ok(Firewall {
        listeners: SandboxListeners::of(&config.listen)?,
        max_connections: max_connections.unwrap_or_default(),
        ..Firewall::closed(links)
    })
}

fn interface_at(path: &Path) -> Option<Interface> {
    path.file_name()?.to_str()?.parse().ok()
}
