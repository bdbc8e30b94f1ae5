//! Changing the rules, and the privileged process that puts them back when anyone else does.

use std::fs::{self, File};
use std::os::fd::RawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;

use super::events::{self, Changes, Events};
use super::guard::Guards;
use super::state::{Applied, ChangeLock, FirewallStatus, ROOT, helper_lock};
use super::{
    Firewall, Guest, Interface, InterfacePattern, Links, bridge, nft, remembered, removal,
};

const HEARTBEAT_MILLIS: u16 = 500;
/// How long a command waits for the helper to take up its change.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);

pub enum Change {
    Load(Vec<Firewall>),
    Remove(Vec<InterfacePattern>),
}

impl Change {
    pub fn script(&self) -> anyhow::Result<String> {
        Ok(match self {
            Self::Load(all) => all.iter().map(Firewall::rules).collect::<Result<_, _>>()?,
            Self::Remove(patterns) => patterns.iter().map(removal).collect(),
        })
    }

    /// Makes the change, and returns once a helper keeps it. If none is running, it starts one.
    pub fn apply(self) -> anyhow::Result<()> {
        let lock = match ChangeLock::acquire() {
            Ok(lock) => lock,
            // The helper would not learn of the change, and so would undo it or fail to keep it.
            Err(error) if FirewallStatus::read().is_some() => anyhow::bail!(
                "nothing is changed: a helper keeps these rules, and telling it takes write access \
                 to {ROOT}, as root has: {error}"
            ),
            Err(error) => {
                // For a user with no privilege, this has the better error.
                self.load()?;
                eprintln!("postern: nothing will restore the rules after a flush: /run: {error}");
                return Ok(());
            }
        };
        let revision = self.commit(&lock)?;
        if helper_lock()?.try_lock().is_ok() {
            start_in_background().context("the rules are loaded, but their helper cannot start")?;
        }
        drop(lock);
        let (is_removal, start) = (matches!(self, Self::Remove(_)), Instant::now());
        while !FirewallStatus::read().map_or(is_removal, |status| status.revision >= revision) {
            anyhow::ensure!(
                start.elapsed() < CONFIRM_TIMEOUT,
                "the rules are changed, but their helper does not respond: see `postern doctor`"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Makes the change for a process that will itself be the helper.
    pub fn apply_without_helper(self) -> anyhow::Result<()> {
        self.commit(&ChangeLock::acquire().context("cannot write in /run")?).map(drop)
    }

    fn commit(&self, lock: &ChangeLock) -> anyhow::Result<u64> {
        let mut applied = lock.applied()?;
        self.load().inspect_err(report_failure)?;
        let mut take = |pattern: &InterfacePattern| {
            applied.firewalls.extract_if(.., |it| it.links.interfaces == *pattern).last()
        };
        match self {
            Self::Remove(patterns) => patterns.iter().for_each(|pattern| drop(take(pattern))),
            Self::Load(firewalls) => {
                let mut firewalls = firewalls.clone();
                for firewall in &mut firewalls {
                    take(&firewall.links.interfaces)
                        .into_iter()
                        .for_each(|it| firewall.inherit(it));
                }
                applied.firewalls.extend(firewalls);
            }
        }
        applied.revision += 1;
        lock.save(&applied)?;
        self.remember().with_context(|| format!("cannot write in {}", remembered::FOLDER))?;
        Ok(applied.revision)
    }

    fn remember(&self) -> std::io::Result<()> {
        match self {
            Self::Remove(patterns) => patterns.iter().try_for_each(remembered::remove),
            Self::Load(firewalls) => (firewalls.iter().filter(|it| it.links.is_of_containers))
                .flat_map(|firewall| &firewall.links.bridges)
                .try_for_each(remembered::add),
        }
    }

    fn load(&self) -> anyhow::Result<()> {
        nft::load(&self.script()?)?;
        let Self::Load(firewalls) = self else { return Ok(()) };
        let mut bridges = firewalls.iter().flat_map(|firewall| &firewall.links.bridges);
        bridges.try_for_each(bridge::stop_link_local_learning)
    }
}

/// Edits the guests of a containers' bridge, and loads only the difference. For the helper itself.
pub fn change_guests(name: &Interface, edit: impl FnOnce(&mut Vec<Guest>)) -> anyhow::Result<()> {
    let (lock, links) = (ChangeLock::acquire()?, Links::of_containers(name));
    let mut applied = lock.applied()?;
    let loaded = applied.firewalls.iter_mut().find(|it| it.links == links);
    let loaded = loaded.with_context(|| format!("the rules for {name} have been removed"))?;
    let old = loaded.guests.clone();
    edit(&mut loaded.guests);
    let (new, mut change) = (&loaded.guests, Firewall::closed(links));
    change.guests.extend(new.iter().filter(|it| !old.contains(it)).cloned());
    change.forget.extend(old.iter().filter(|it| !new.contains(it)).map(|it| it.port.clone()));
    let script = bridge::guest_changes(&change);
    if !script.is_empty() {
        nft::load(&(script + &events::signature(&change.links.interfaces, events::APPLIED)))?;
        lock.save(&applied)?;
    }
    Ok(())
}

/// Cuts off each network of containers that had rules before a reboot, until the config gives it new ones.
pub fn close_remembered() -> anyhow::Result<()> {
    let links = Vec::from_iter(remembered::networks().iter().map(Links::of_containers));
    if links.is_empty() {
        return Ok(());
    }
    let lock = ChangeLock::acquire()?;
    let closed = closed_unless_applied(&lock, links)?;
    if !closed.is_empty() {
        Change::Load(closed).commit(&lock)?;
    }
    Ok(())
}

/// For a helper that cannot make its rules, as after a mistake in the config. It gives true if all
/// the links have rules from before, which can be kept. Any that have none are cut off.
pub fn keep_or_close(links: Vec<Links>) -> anyhow::Result<bool> {
    let lock = ChangeLock::acquire()?;
    let closed = closed_unless_applied(&lock, links)?;
    if closed.is_empty() {
        return Ok(true);
    }
    Change::Load(closed).load().map(|()| false)
}

/// Rules that cut off those of the links that have none yet.
fn closed_unless_applied(lock: &ChangeLock, links: Vec<Links>) -> std::io::Result<Vec<Firewall>> {
    let applied = lock.applied()?.firewalls;
    let is_new = |new: &Links| !applied.iter().any(|old| old.links.interfaces == new.interfaces);
    Ok(links.into_iter().filter(is_new).map(Firewall::closed).collect())
}

/// Tells `postern serve` that rules were wanted and are not loaded. A running helper knows better.
pub fn report_failure(error: &anyhow::Error) {
    if helper_lock().is_ok_and(|lock| lock.try_lock().is_ok()) {
        let mut status = FirewallStatus::read().unwrap_or_default();
        status.failure = Some(format!("{error:#}"));
        let _ = status.publish();
    }
}

fn start_in_background() -> std::io::Result<()> {
    let mut helper = Command::new(std::env::current_exe()?);
    helper.args(["firewall", "--background"]).current_dir("/");
    helper.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    helper.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
}

/// The helper that [`Change::apply`] starts. It exits once all rules have been removed.
pub fn run_in_background() -> anyhow::Result<()> {
    nix::unistd::setsid()?;
    // The caller may be waiting for one of these to close, such as a script's lock file.
    let inherited = fs::read_dir("/proc/self/fd")?.flatten();
    let inherited = inherited.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok());
    for descriptor in Vec::from_iter(inherited).into_iter().filter(|number| *number > 2) {
        let _ = nix::unistd::close(descriptor);
    }
    let role = helper_lock()?;
    // Others test the helper's lock only while they hold this one.
    let is_first = ChangeLock::acquire().map(|_held| role.try_lock().is_ok())?;
    if is_first { run(role, true, || ()) } else { Ok(()) }
}

/// The helper of a service manager. While another is running, it waits to take over.
pub fn run_in_foreground(ready: impl Fn()) -> anyhow::Result<()> {
    let role = helper_lock()?;
    if role.try_lock().is_err() {
        ready();
        role.lock()?;
    }
    run(role, false, ready)
}

/// `ready` is called once the first status has been published.
fn run(role: File, exits_when_idle: bool, ready: impl Fn()) -> anyhow::Result<()> {
    let mut events = Events::subscribe().context("cannot follow changes to the ruleset")?;
    let restores = FirewallStatus::read().map_or(0, |status| status.restores);
    let mut status = FirewallStatus { restores, ..FirewallStatus::default() };
    let mut guards = Guards::default();
    let mut ready = Some(ready);
    // Anything may have happened while no helper ran.
    let mut changes = Changes { are_incomplete: true, ..Changes::default() };
    loop {
        if changes.any || changes.are_incomplete || status.failure.is_some() {
            let lock = ChangeLock::acquire()?;
            let applied = lock.applied()?;
            if applied.firewalls.is_empty() && exits_when_idle {
                drop((guards, role));
                return Ok(FirewallStatus::withdraw()?);
            }
            status.repair(&applied, &changes);
            if ready.is_some() && status.failure.is_none() {
                // After a flush, the table may have been loaded again without its guests.
                let loaded = Change::Load(applied.firewalls).load();
                status.failure = loaded.err().map(|error| format!("{error:#}"));
            }
        }
        let unguarded = guards.keep(&status.links).err();
        if let Some(why) = unguarded.as_ref().filter(|_| status.unguarded.is_none()) {
            tracing::warn!("a flush would open the firewall until it is restored: {why}");
        }
        status.unguarded = unguarded;
        if status.links.is_empty() { FirewallStatus::withdraw() } else { status.publish() }?;
        ready.take().inspect(|ready| ready());
        changes = events.wait(HEARTBEAT_MILLIS)?;
    }
}

impl FirewallStatus {
    fn repair(&mut self, applied: &Applied, changes: &Changes) {
        self.revision = applied.revision;
        self.links = applied.firewalls.iter().map(|firewall| firewall.links.clone()).collect();
        let mut changed = changes.damaged.clone();
        if changes.are_incomplete {
            changed.extend(self.missing_from(&nft::loaded().unwrap_or_default()));
        }
        let is_damaged = |firewall: &&Firewall| {
            self.failure.is_some() || changed.contains(&firewall.links.interfaces.table())
        };
        let damaged = Vec::from_iter(applied.firewalls.iter().filter(is_damaged));
        let failure = restore(&damaged).err().map(|error| format!("{error:#}"));
        match &failure {
            None if damaged.is_empty() => {}
            None => {
                self.restores += 1;
                tracing::warn!("another program changed the firewall's rules; they are restored");
            }
            Some(why) if self.failure.is_none() => tracing::error!("the rules are lost: {why}"),
            Some(_) => {}
        }
        self.failure = failure;
    }
}

/// Replaces the tables whole, since chains may have been added to them too.
fn restore(firewalls: &[&Firewall]) -> anyhow::Result<()> {
    let mut script = String::new();
    for firewall in firewalls {
        let interfaces = &firewall.links.interfaces;
        script += &removal(interfaces);
        script += &firewall.rules()?;
        script += &events::signature(interfaces, events::RESTORED);
    }
    if script.is_empty() { Ok(()) } else { nft::load(&script) }
}
