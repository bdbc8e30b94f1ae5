//! `postern firewall`

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use sd_notify::NotifyState;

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
    #[arg(long, short, value_name = "PATTERN", required_unless_present = "background")]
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
    #[arg(long, conflicts_with_all = ["bridge", "guest", "forget", "shared", "watch"])]
    remove: bool,
    /// Load the rules instead of printing them, and leave a helper running that keeps them loaded
    #[arg(long)]
    apply: bool,
    /// Load the rules, and be that helper. For a service manager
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
        if let Err(error) = args.change(global).and_then(Change::apply_without_helper) {
            let links =
                args.patterns().map(|all| all.into_iter().map(|it| args.links(it)).collect());
            if !links.and_then(helper::keep_or_close).unwrap_or(false) {
                helper::report_failure(&error);
                return Err(error);
            }
            tracing::error!("the rules stay as they were: {error:#}");
        }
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
        Links { interfaces, bridges: self.bridge.clone(), is_shared: self.shared }
    }

    fn change(&self, global: &Global) -> anyhow::Result<Change> {
        let patterns = self.patterns()?;
        if self.remove {
            return Ok(Change::Remove(patterns));
        }
        self.check(&patterns)?;
        let Config { listen, policy, .. } =
            Config::load_whole(global.config.as_deref(), &[], WRITER_TIMEOUT)?;
        let listeners = SandboxListeners::of(&listen)?;
        let max_connections = policy.profiles().map(|profile| profile.max_connections).max();
        let firewall = |interfaces: InterfacePattern| Firewall {
            listeners,
            max_connections: max_connections.unwrap_or_default(),
            guests: self.guest.iter().filter(|it| interfaces.matches(&it.port)).cloned().collect(),
            forget: self.forget.clone(),
            links: self.links(interfaces),
        };
        let change = Change::Load(patterns.into_iter().map(firewall).collect());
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

fn interface_at(path: &Path) -> Option<Interface> {
    path.file_name()?.to_str()?.parse().ok()
}
