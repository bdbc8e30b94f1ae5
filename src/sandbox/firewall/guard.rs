//! Tables that drop a sandbox's packets for as long as its rules are missing.
//!
//! They have the `owner` flag, so `flush ruleset` skips them and no other process can change them.
//! Such a table dies with its owner, so the rules themselves stay in ordinary tables. Just before
//! those see a packet, the guard marks it. They clear the mark, and the guard drops what still has it.

use std::time::{Duration, Instant};

use super::nft::Interactive;
use super::{InterfacePattern, Links, bridge, routed};

/// It is set only between two adjacent priorities of one hook, where no other table sees it.
const MARK: u32 = 0x80;
const RETRY_AFTER: Duration = Duration::from_secs(2);
const FLAGS: &str = r#"flags owner; comment "Leave this table out of a saved ruleset";"#;

/// The rule with which a pattern's own table shows that it has seen a packet.
pub fn clear_mark() -> String {
    format!("meta mark set meta mark & {:#x}", !MARK)
}

#[derive(Default)]
pub struct Guards {
    owner: Option<Interactive>,
    loaded: Vec<Links>,
    /// When the last attempt failed, and why.
    failure: Option<(Instant, String)>,
}

impl Guards {
    /// Guards these links and no others. The error says why it cannot, as before Linux 5.12.
    pub fn keep(&mut self, wanted: &[Links]) -> Result<(), String> {
        if self.owner.take_if(|owner| !owner.is_running()).is_some() {
            self.loaded.clear();
        }
        self.failure.take_if(|(at, _)| at.elapsed() >= RETRY_AFTER);
        if self.failure.is_none()
            && self.loaded != wanted
            && let Err(error) = self.load(wanted)
        {
            // A guard that stayed for a removed pattern would cut its links off.
            let failure = Some((Instant::now(), format!("{error:#}")));
            *self = Self { failure, ..Self::default() };
        }
        self.failure.as_ref().map_or(Ok(()), |(_, why)| Err(why.clone()))
    }

    fn load(&mut self, wanted: &[Links]) -> anyhow::Result<()> {
        let owner = match &mut self.owner {
            Some(owner) => owner,
            None => self.owner.insert(Interactive::start()?),
        };
        let old = self.loaded.iter().map(|links| removal(&links.interfaces));
        owner.run(&String::from_iter(old.chain(wanted.iter().map(tables))))?;
        self.loaded = wanted.to_vec();
        Ok(())
    }
}

fn removal(interfaces: &InterfacePattern) -> String {
    let table = interfaces.table();
    format!("delete table inet {table}/guard; delete table bridge {table}/guard; ")
}

/// All on one line.
fn tables(links @ Links { interfaces, bridges, .. }: &Links) -> String {
    let [from, to] = ["iif", "oif"].map(|side| links.ports(side));
    let mut senders = vec![format!("iifname \"{interfaces}\"")];
    senders.extend(bridges.iter().map(|bridge| format!("iifname \"{bridge}\"")));
    let inet = [
        around("prerouting", routed::ADMIT_PRIORITY, &senders),
        chain("complaints", "filter hook output priority filter", &[routed::NO_COMPLAINTS.into()]),
        // Without a NAT chain that uses connection tracking, the kernel would stop translating the
        // connections that are open.
        chain("tracking", "nat hook prerouting priority dstnat", &["ct state new accept".into()]),
    ];
    let apart = [&from, &to].map(|side| format!("{side} drop"));
    let bridge = [
        around("prerouting", bridge::PRIORITY, std::slice::from_ref(&from)),
        around("input", bridge::PRIORITY, &[from]),
        around("output", bridge::PRIORITY, &[to]),
        chain("forward", &format!("filter hook forward priority {}", bridge::PRIORITY), &apart),
    ];
    let table = |family, chains: String| {
        format!("table {family} {}/guard {{ {FLAGS} {chains}}}; ", interfaces.table())
    };
    table("inet", inet.concat()) + &table("bridge", bridge.concat())
}

/// The two chains on either side of the pattern's own at `priority`.
fn around(hook: &str, priority: i32, selectors: &[String]) -> String {
    let side = |name, priority: i32, action: String| {
        let rules = Vec::from_iter(selectors.iter().map(|packets| format!("{packets} {action}")));
        chain(&format!("{name}-{hook}"), &format!("filter hook {hook} priority {priority}"), &rules)
    };
    side("before", priority - 1, format!("meta mark set meta mark | {MARK:#x}"))
        + &side("after", priority + 1, format!("meta mark & {MARK:#x} != 0 drop"))
}

fn chain(name: &str, kind: &str, rules: &[String]) -> String {
    format!("chain {name} {{ type {kind}; {}; }}; ", rules.join("; "))
}
