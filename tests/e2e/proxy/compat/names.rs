//! Resolvers that answer late or never, and records other than addresses.

use hickory_proto::rr::rdata::{SRV, TXT};
use hickory_proto::rr::{Name, RData, RecordType};
use nix::mount::{MsFlags, mount};

use super::*;

/// The resolver gives up on a query after six seconds, so a request that waited for one would fail.
const IMPATIENT: &str = "allow = [\"open.test\"]\n[upstream]\nconnect_timeout = \"4s\"";

#[test]
fn a_resolver_that_drops_one_family_costs_no_wait() {
    in_world(async |world| {
        let origin = world.origin(&["open.test"], ok).await;
        world.dns.set("open.test", &[origin.address.into(), origin.address6.into()]);
        let scene = Scene::new(world, IMPATIENT).await;
        world.dns.ignore(RecordType::AAAA);
        // It asks for both families, as the C library does.
        let mut curl = scene.sandbox.command("curl");
        assert_eq!(curl.args(["-sS", "-m", "5", "https://open.test/"]).ok().await, "ok");

        world.dns.ignore(RecordType::A);
        scene.reload(&IMPATIENT.replace("4s", "5s")).await;
        scene.client(Way::Connect).get("https://open.test/").await.expect(200);
    });
}

#[test]
fn a_name_in_the_hosts_file_needs_no_resolver() {
    in_world(async |world| {
        let origin = world.origin(&["open.test"], ok).await;
        let hosts = world.write("hosts", format!("{} open.test\n", origin.address));
        mount(Some(&hosts), "/etc/hosts", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        world.dns.set_silent(true);
        let scene = Scene::new(world, IMPATIENT).await;
        let for_ipv6 = scene.sandbox.ask(Resolver::ADDRESS, "open.test", RecordType::AAAA).await;
        assert!(for_ipv6.answers.is_empty());
        scene.client(Way::Transparent).get("https://open.test/").await.expect(200);
        assert_eq!(world.dns.queries(), [""; 0]);
    });
}

#[test]
fn a_tunnelled_name_has_its_srv_and_txt_records() {
    in_world(async |world| {
        for name in ["db.test", "open.test"] {
            world
                .dns
                .add(name, RData::TXT(TXT::try_new([*b"replicaSet=one"].into_iter()).unwrap()));
            for shard in 0..20 {
                let target = Name::from_ascii(format!("shard-{shard}.{name}.")).unwrap();
                world.dns.add(
                    &format!("_mongodb._tcp.{name}"),
                    RData::SRV(SRV::new(0, 0, 27017, target)),
                );
            }
        }
        let scene = Scene::new(world, &format!("{ALLOW_OPEN}tunnel = [\"db.test:27017\"]")).await;
        let dig = async |kind: &str, name: &str| {
            let mut dig = scene.sandbox.command("dig");
            dig.args(["+short", "+noedns", kind, name]).ok().await
        };
        // An allowed name is not enough, and a label of the sandbox's choice could carry data out.
        assert_eq!(
            dig("SRV", "_mongodb._tcp.open.test").await + &dig("TXT", "open.test").await,
            ""
        );
        assert_eq!(dig("SRV", "_data._tcp.db.test").await + &dig("TXT", "data.db.test").await, "");
        assert_eq!(world.dns.queries(), [""; 0]);

        assert_eq!(dig("TXT", "db.test").await, "\"replicaSet=one\"\n");
        // They do not fit in a plain datagram, so dig has to ask again over TCP.
        let servers = dig("SRV", "_mongodb._tcp.db.test").await;
        assert_eq!(servers.matches("0 0 27017 shard-").count(), 20, "{servers}");
    });
}
