//! The helper that keeps the rules loaded, and what Postern says while they are not.

use std::net::IpAddr;

use nix::sys::signal::Signal;

use super::bridge::two_guests;
use super::firewall::{POLICY, Witness, firewall};
use crate::support::*;

async fn nft(world: &World, command: &str) -> String {
    world.command("nft").args(["--terse", command]).ok().await
}

async fn watch(world: &World) -> Process {
    let mut helper = world.command(POSTERN);
    // Tests stop it, and a stopped process gets SIGHUP if the suite's own group is orphaned.
    helper.process_group(0);
    let mut helper = world.spawn(helper.args(["firewall", "--interface", "tap*", "--watch"]));
    let is_guarded = async |_: &Process| nft(world, "list tables").await.contains("/guard");
    helper.until("the guard", is_guarded).await;
    helper
}

/// The metric, `/readyz`, `doctor` and the API must agree.
async fn is_well(postern: &Postern) -> Option<bool> {
    let ready = format!("http://{}/readyz", postern.address("metrics"));
    let new = json!({ "profile": "default", "id": "new", "source": "10.200.9.2" });
    let doctor = postern.cli(&["doctor"]).await;
    let signs = [
        postern.metric("postern_firewall_up", &[]).await == 1.0,
        postern.client(Way::Transparent).get(&ready).await.status == 200,
        doctor.code == 0,
        postern.admin("POST", "/v1/sessions", new).await.status != 503,
    ];
    // Shown only if the test fails.
    println!("{signs:?} {}", doctor.stdout);
    signs.iter().all(|sign| *sign == signs[0]).then_some(signs[0])
}

#[test]
fn rules_that_are_flushed_or_changed_come_back() {
    in_world(async |world| {
        world.origin(&["api.test"], ok).await;
        let postern = world.postern(POLICY).await;
        firewall(world, "--interface tap* --apply").await.ok();
        let sandbox = world.open_sandbox("tap").await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        let mut open = sandbox.client(Way::Transparent).connect("https://api.test/").await.unwrap();
        let rules = async || {
            let listing = nft(world, "list ruleset").await;
            let tables = listing.split_inclusive("\n}\n");
            String::from_iter(tables.filter(|table| table.contains("postern-tap/all {")))
        };
        let before = rules().await;
        assert!(before.contains("redirect"));

        let changes = [
            "flush ruleset",
            "flush ruleset; add table inet filter",
            "delete table bridge postern-tap/all",
            "flush table inet postern-tap/all",
            "flush chain inet postern-tap/all senders",
            "insert rule inet postern-tap/all admit accept",
            "add chain inet postern-tap/all extra",
            "add table inet postern-tap/all { flags dormant; }",
        ];
        for (count, change) in (1..).zip(changes) {
            nft(world, change).await;
            let restores = async || postern.metric("postern_firewall_restores_total", &[]).await;
            eventually(change, async || restores().await == f64::from(count)).await;
            assert_eq!(rules().await, before, "{change}");
            open.get("https://api.test/").await.expect(200);
        }
        assert!(nft(world, "list tables").await.contains("inet filter"));
        assert_eq!(is_well(&postern).await, Some(true));
    });
}

#[test]
fn until_the_rules_are_back_nothing_gets_out_and_postern_says_so() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let postern = world.postern(POLICY).await;
        let mut helper = watch(world).await;
        let (sandbox, open) = (world.open_sandbox("tap").await, world.open_sandbox("open").await);
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        eventually("health", async || is_well(&postern).await == Some(true)).await;

        helper.signal(Signal::SIGSTOP);
        nft(world, "flush ruleset").await;
        assert_eq!(postern.cli(&["doctor"]).await.code, 1);
        for target in [IpAddr::from(origin.address), origin.address6.into()] {
            let server = Witness(world.internet.udp((target, 7000)));
            for (from, text) in [(&sandbox, "confined"), (&open, "open")] {
                let socket = from.udp((std::net::Ipv6Addr::UNSPECIFIED, 0));
                // The second is sent once the first has found its next hop.
                for _ in 0..2 {
                    socket.send_to(text.as_bytes(), (target, 7000)).await.unwrap();
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                }
            }
            let (first, tables) = (server.next().await, nft(world, "list tables").await);
            assert_eq!(first, "open", "the helper runs: {}\n{tables}", helper.is_running());
        }
        eventually("the alarm", async || is_well(&postern).await == Some(false)).await;

        assert!(helper.is_running());
        helper.signal(Signal::SIGCONT);
        eventually("health again", async || is_well(&postern).await == Some(true)).await;
        sandbox.client(Way::Transparent).get("https://api.test/").await.expect(200);

        // The guard dies with the helper, and the rules do not.
        helper.kill().await;
        eventually("no guard", async || !nft(world, "list tables").await.contains("/guard")).await;
        sandbox.client(Way::Transparent).get("https://api.test:9/").await.expect(403);
    });
}

#[test]
fn guests_come_back_with_the_rules_and_forgotten_ones_do_not() {
    in_world(async |world| {
        let mut helper = watch(world).await;
        let [guest, gone] = two_guests(world).await;
        guest.admit(world).await;
        gone.admit(world).await;
        firewall(world, "--interface tap* --forget tap3 --apply").await.ok();
        let postern = Witness::of_dns(world);
        let are_back = async || {
            let guests = "list map bridge postern-tap/all guests";
            let listed = async || world.command("nft").arg(guests).run().await.stdout;
            eventually("the guest", async || listed().await.contains("tap2")).await;
            assert!(!listed().await.contains("tap3"));
            guest.query(guest.addresses[0], "back").await;
            assert_eq!(postern.next().await, "back");
        };
        are_back().await;
        // As /etc/nftables.conf may be.
        let printed = firewall(world, "--interface tap*").await.ok();
        let file = world.write("nftables.conf", format!("flush ruleset\n{printed}"));
        world.command("nft").arg("-f").arg(file).ok().await;
        are_back().await;

        let _server = gone.namespace.listen((std::net::Ipv6Addr::UNSPECIFIED, 80));
        helper.signal(Signal::SIGSTOP);
        nft(world, "flush ruleset").await;
        assert!(guest.cannot_reach(gone.addresses[0]).await);
        helper.kill().await;
        let _next = watch(world).await;
        are_back().await;
    });
}

#[test]
fn rules_that_fail_to_load_are_not_taken_for_health() {
    in_world(async |world| {
        let postern = world.postern(POLICY).await;
        let failed = firewall(world, "--interface t*p --watch").await;
        assert!(failed.code == 2 && failed.stderr.contains("t*p"), "{failed:?}");
        assert_eq!(is_well(&postern).await, Some(false));
        assert!(postern.cli(&["doctor"]).await.stdout.contains("t*p"));

        firewall(world, "--interface tap* --apply").await.ok();
        assert_eq!(is_well(&postern).await, Some(true));
        firewall(world, "--interface tap* --remove --apply").await.ok();
        assert_eq!(nft(world, "list tables").await, "");
        assert!(!postern.metrics().await.contains("postern_firewall_up"));
    });
}

#[test]
fn a_mistake_in_the_config_leaves_no_sandbox_unconfined() {
    in_world(async |world| {
        let origin = world.origin(&["api.test"], ok).await;
        let sandbox = world.open_sandbox("tap").await;
        world.write("postern.toml", "alow = [");
        assert_eq!(firewall(world, "--interface tap* --watch").await.code, 2);
        soon("a refusal", sandbox.connect((origin.address, 443))).await.unwrap_err();

        // Rules from before the mistake are kept, and watched.
        let postern = world.postern(POLICY).await;
        world.write("postern.toml", "");
        watch(world).await.kill().await;
        world.write("postern.toml", "alow = [");
        eventually("no guard", async || !nft(world, "list tables").await.contains("/guard")).await;
        nft(world, "flush ruleset").await;
        let _helper = watch(world).await;
        eventually("health", async || is_well(&postern).await == Some(true)).await;
        postern.session_for(&sandbox, json!({ "profile": "default" })).await;
        sandbox.client(Way::Transparent).get("https://api.test/").await.expect(200);

        postern.reload(&format!("{POLICY}max_connections = 9000")).await.expect(200);
        assert!(postern.cli(&["doctor"]).await.stdout.contains("fewer than `max_connections`"));
        postern.cli(&["firewall", "--interface", "tap*", "--apply"]).await.ok();
        assert_eq!(is_well(&postern).await, Some(true));
    });
}

#[test]
fn a_change_that_the_helper_cannot_be_told_of_fails() {
    const READ_ONLY: &str = "d=/run/postern-firewall; mount --bind -o ro $d $d && exec \"$@\"";
    in_world(async |world| {
        let _helper = watch(world).await;
        let before = nft(world, "list tables").await;
        for change in ["--interface veth*", "--interface tap* --remove"] {
            let mut command = world.command("unshare");
            command.args(["--mount", "sh", "-c", READ_ONLY, "sh", POSTERN, "firewall", "--apply"]);
            let failed = command.args(change.split(' ')).run().await;
            assert!(failed.code == 2 && failed.stderr.contains("write access"), "{failed:?}");
            assert_eq!(nft(world, "list tables").await, before);
        }
    });
}

#[test]
fn an_upgrade_restarts_nothing_into_a_config_that_fails() {
    use std::os::unix::fs::PermissionsExt;
    in_world(async |world| {
        std::fs::create_dir_all("/run/systemd/system").unwrap();
        let check = format!("exec {POSTERN} $1 --config postern.toml");
        let tools = [("postern", &*check), ("deb-systemd-invoke", "echo $1")];
        let unused = ["getent", "install", "systemctl"].map(|name| (name, ""));
        for (name, script) in tools.into_iter().chain(unused) {
            let file = world.write(name, format!("#!/bin/sh\n{script}\n"));
            std::fs::set_permissions(file, PermissionsExt::from_mode(0o755)).unwrap();
        }
        let postinst = include_str!("../../../deploy/debian/postinst");
        let postinst = format!("PATH={}\n{postinst}", world.dir.display());
        for (config, restarts) in [("", true), ("alow = [", false)] {
            world.write("postern.toml", config);
            let mut upgrade = world.command("sh");
            let output = upgrade.args(["-c", &postinst, "postinst", "configure", "1"]).ok().await;
            assert_eq!(output.contains("try-restart"), restarts, "{output}");
        }
    });
}

#[test]
fn the_rules_load_without_netbase() {
    in_world(async |world| {
        for file in ["/etc/protocols", "/etc/services"] {
            if std::path::Path::new(file).exists() {
                world.command("mount").args(["--bind", "/dev/null", file]).ok().await;
            }
        }
        two_guests(world).await[0].admit(world).await;
        assert!(nft(world, "list tables").await.contains("/guard"));
    });
}
