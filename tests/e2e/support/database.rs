//! A real PostgreSQL that takes only TLS and a password, and nodes that share it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, KeyUsagePurpose};

use super::{Postern, Process, Run, World};

pub struct Database(Process);

impl Database {
    pub const PASSWORD: &str = "database-canary-41d7";
    /// What a node's config needs, at its end, to join the fleet.
    pub const FLEET: &str = r#"
        [ca]
        cert = "file:../fleet-ca.crt"
        key = "file:../fleet-ca.key"

        [fleet]
        store = "file:../database.url"
        token_key = "file:../token.key"
    "#;

    pub async fn new(world: &World) -> Self {
        let (host, password) = (World::HOST.to_string(), Self::PASSWORD);
        world.write("database.password", password);
        world.write("database.url", format!("postgres://postern:{password}@{host}/postgres\n"));
        world.write("token.key", "0123456789abcdef".repeat(4));
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate().unwrap();
        world.write("fleet-ca.crt", params.self_signed(&key).unwrap().pem());
        world.write("fleet-ca.key", key.serialize_pem());

        let options = "-D pg -U postern -A scram-sha-256 --pwfile database.password -E UTF8 -N";
        world.command_as_user("initdb").args(options.split(' ')).ok().await;
        let identity = world.ca.issue(&[&host, "db.test"]);
        world.write("pg/server.crt", identity.cert);
        let key = world.write("pg/server.key", identity.key);
        fs::set_permissions(key, Permissions::from_mode(0o600)).unwrap();
        world.write("pg/pg_hba.conf", "hostssl all all all scram-sha-256\n");
        Self::start(world).await
    }

    /// Starts it on the files that it has.
    pub async fn start(world: &World) -> Self {
        let mut postgres = world.command_as_user("postgres");
        postgres.args(["-D", "pg", "-l", "-k", "", "-h", &World::HOST.to_string()]);
        let mut process = world.spawn(&mut postgres);
        process.until_printed("ready to accept connections").await;
        Self(process)
    }

    /// With no checkpoint and no word to its clients, as in a crash.
    pub async fn crash(mut self) {
        self.0.signal(Signal::SIGQUIT);
        self.0.wait().await;
    }

    /// Has it log each statement from now on. The function gives the number so far.
    pub async fn count_statements(&mut self, world: &World) -> impl Fn() -> usize {
        world.write("pg/postgresql.auto.conf", "log_statement = all\n");
        self.0.signal(Signal::SIGHUP);
        self.0.until_printed("LOG:  execute").await;
        || self.0.log().matches("LOG:  execute").count()
    }

    /// All that it holds, as text.
    pub async fn dump(world: &World) -> String {
        let url = fs::read_to_string(world.dir.join("database.url")).unwrap();
        world.command("pg_dump").arg(url.trim()).ok().await
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl World {
    /// Nodes that start at the same moment.
    pub async fn fleet<const N: usize>(&self, config: &str) -> [Postern; N] {
        let mut nodes = std::array::from_fn(|_| self.stopped_postern(config));
        futures_util::future::join_all(nodes.iter_mut().map(Postern::start)).await;
        nodes
    }
}
