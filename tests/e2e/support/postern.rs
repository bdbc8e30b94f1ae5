//! The real binary, serving.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::PathBuf;

use serde_json::{Value, json};
use tokio::process::Command;
use toml::Table;

use super::{
    Client, Namespace, Output, POSTERN, Process, Reply, Resolver, Run, Sandbox, Way, World,
    eventually, request,
};

/// Where one Postern keeps its files, and where it listens.
#[derive(Clone)]
pub struct Node {
    /// Holds `postern.toml`, `audit.jsonl` and `state`. It is one level below the world's folder.
    pub dir: PathBuf,
    pub(super) number: u16,
}

/// Dropping it kills it.
pub struct Postern {
    /// Runs `postern serve`. A change to it counts from the next start.
    pub serve: Command,
    node: Node,
    host: Namespace,
    process: Option<Process>,
}

/// The response to `POST /v1/sessions`.
#[derive(Debug, Clone)]
pub struct Session {
    pub id: String,
    pub token: String,
    pub json: Value,
}

impl World {
    /// Starts a Postern. Its state folder, audit file, listeners, resolver and trust in the
    /// world's CA are filled in wherever `config` leaves them out.
    pub async fn postern(&self, config: &str) -> Postern {
        self.postern_with(config, &[]).await
    }

    /// The same, with these variables in its environment.
    pub async fn postern_with(&self, config: &str, env: &[(&str, &str)]) -> Postern {
        let mut postern = self.stopped_postern(config);
        postern.serve.envs(env.iter().copied());
        postern.start().await;
        postern
    }

    /// One that waits for [`Postern::start`].
    pub fn stopped_postern(&self, config: &str) -> Postern {
        let node = self.node(self.nodes.next());
        let mut serve = self.command(POSTERN);
        serve.arg("serve").env("POSTERN_CONFIG", node.config_path());
        let postern = Postern { serve, node, host: self.host.clone(), process: None };
        postern.write_config(config);
        postern
    }

    pub(super) fn node(&self, number: u16) -> Node {
        let dir = self.dir.join(format!("postern-{number}"));
        fs::create_dir_all(&dir).unwrap();
        Node { dir, number }
    }
}

impl Node {
    /// Of `transparent`, `dns`, `proxy`, `admin` or `metrics`. The first node has the usual ports.
    pub fn address(&self, listener: &str) -> SocketAddr {
        let (address, port) = match listener {
            "transparent" => (Ipv4Addr::UNSPECIFIED, 15001),
            "dns" => (Ipv4Addr::UNSPECIFIED, 15053),
            "proxy" => (World::HOST, 3128),
            "admin" => (Ipv4Addr::LOCALHOST, 15000),
            "metrics" => (Ipv4Addr::LOCALHOST, 9464),
            other => panic!("no listener is called {other}"),
        };
        (address, port + 100 * self.number).into()
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir.join("postern.toml")
    }

    pub fn ca_path(&self) -> PathBuf {
        self.dir.join("state/ca.crt")
    }

    pub fn ca_pem(&self) -> String {
        fs::read_to_string(self.ca_path()).unwrap()
    }

    pub fn admin_token(&self) -> String {
        fs::read_to_string(self.dir.join("state/admin.token")).unwrap().trim().into()
    }

    /// The audit lines that have been written so far.
    pub fn audit(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.dir.join("audit.jsonl")).unwrap_or_default();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for the first audit line that has all these fields.
    pub async fn audited(&self, fields: Value) -> Value {
        let wanted = fields.as_object().unwrap();
        let matches = |line: &Value| wanted.iter().all(|(key, value)| &line[key] == value);
        let what = format!("an audit line with {fields}");
        eventually(&what, async || self.audit().into_iter().find(matches)).await
    }

    /// Replaces the config file. Text that is not TOML is written as it is.
    pub fn write_config(&self, config: &str) {
        let text = config.parse().map_or(config.into(), |mut table: Table| {
            fill_in(&mut table, self.defaults());
            table.to_string()
        });
        let beside = self.dir.join("postern.new");
        fs::write(&beside, text).unwrap();
        self.config_became_unknown();
        fs::rename(beside, self.config_path()).unwrap();
    }

    pub(super) fn defaults(&self) -> Table {
        let listeners = ["transparent", "dns", "proxy", "admin", "metrics"];
        let listen = Value::from_iter(listeners.map(|name| (name, self.address(name).to_string())));
        let defaults = json!({
            "state_dir": "state",
            "audit": "audit.jsonl",
            "listen": listen,
            "upstream": { "extra_roots": ["../test-ca.crt"], "resolvers": [Resolver::ADDRESS] },
        });
        serde_json::from_value(defaults).unwrap()
    }
}

fn fill_in(table: &mut Table, defaults: Table) {
    for (key, default) in defaults {
        match (table.get_mut(&key), default) {
            (Some(toml::Value::Table(given)), toml::Value::Table(rest)) => fill_in(given, rest),
            (Some(_), _) => {}
            (None, default) => drop(table.insert(key, default)),
        }
    }
}

impl Postern {
    /// Starts it, and waits until it is ready.
    pub async fn start(&mut self) {
        let ready = self.dir.join("state/listeners.json");
        fs::remove_file(&ready).ok();
        let log = self.dir.join(format!("../logs/postern-{}", self.number));
        let process = Process::start(&mut self.serve, log);
        self.process.insert(process).until("Postern's start", async |_| ready.exists()).await;
        self.config_took_force();
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.process().kill().await;
    }

    /// SIGTERM. Waits for its end, and gives the exit status.
    pub async fn stop(&mut self) -> i32 {
        self.process().signal(nix::sys::signal::SIGTERM);
        self.process().wait().await
    }

    /// `postern upgrade`, which must succeed. [`Self::process`] stays the first process.
    pub async fn upgrade(&self) -> nix::unistd::Pid {
        let said = self.cli(&["upgrade"]).await.ok();
        let number = said.split_once("process ").and_then(|(_, rest)| rest.split_once('.'));
        nix::unistd::Pid::from_raw(number.unwrap().0.parse().unwrap())
    }

    /// Stops it cleanly if it runs, and starts it on the same state and ports.
    pub async fn restart(&mut self) {
        if self.process().is_running() {
            assert_eq!(self.stop().await, 0);
        }
        self.start().await;
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("Postern has not been started")
    }

    /// What it has printed, over all its starts.
    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }

    /// Replaces the config, and gives the response to `POST /v1/reload`.
    pub async fn reload(&self, config: &str) -> Reply {
        self.write_config(config);
        let reply = self.admin("POST", "/v1/reload", Value::Null).await;
        if reply.status == 200 {
            self.config_took_force();
        }
        reply
    }

    /// A call of the admin API. `Value::Null` sends no body.
    pub async fn admin(&self, method: &str, path: &str, body: Value) -> Reply {
        let line = format!("{method} http://{}{path}", self.address("admin"));
        let bearer = format!("Bearer {}", self.admin_token());
        let headers = [("authorization", &*bearer), ("content-type", "application/json")];
        let call = match body {
            Value::Null => request(&line, &headers[..1], ""),
            body => request(&line, &headers, body.to_string()),
        };
        self.client(Way::Transparent).send(call).await
    }

    /// `POST /v1/sessions`, which must succeed.
    pub async fn session(&self, body: Value) -> Session {
        let reply = self.admin("POST", "/v1/sessions", body).await;
        assert!(matches!(reply.status, 200 | 201), "{reply:?}");
        let json = reply.json();
        let text = |key: &str| json[key].as_str().unwrap().to_owned();
        Session { id: text("id"), token: text("token"), json }
    }

    /// The same, with the sandbox's addresses as its `source`.
    pub async fn session_for(&self, sandbox: &Sandbox, mut body: Value) -> Session {
        body["source"] = json!([sandbox.address, sandbox.address6]);
        self.session(body).await
    }

    /// The `usage` of `GET /v1/sessions/ID`.
    pub async fn usage(&self, session: &Session) -> Value {
        let reply = self.admin("GET", &format!("/v1/sessions/{}", session.id), Value::Null).await;
        reply.expect(200).json()["usage"].take()
    }

    pub async fn metrics(&self) -> String {
        let url = format!("http://{}/metrics", self.address("metrics"));
        self.client(Way::Transparent).get(&url).await.expect(200).text()
    }

    /// The sum of the series that have these labels; 0 if there is none.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (found, rest) = series.split_once('{').unwrap_or((series, ""));
            let rest = format!(",{rest}");
            let has = |(label, value): &(&str, &str)| rest.contains(&format!(",{label}={value:?}"));
            (found == name && labels.iter().all(has)).then(|| value.parse::<f64>().unwrap())
        };
        self.metrics().await.lines().filter_map(value).sum()
    }

    /// Runs `postern ARGS` with this one's config.
    pub async fn cli(&self, args: &[&str]) -> Output {
        self.command().args(args).run().await
    }

    pub fn command(&self) -> Command {
        let mut command = self.host.command(POSTERN);
        command.env("POSTERN_CONFIG", self.config_path());
        command
    }

    /// A client on the host, which needs no sandbox. [`Way::Transparent`] goes past Postern there.
    pub fn client(&self, way: Way) -> Client {
        Client::new(&self.host, &self.node, way)
    }
}

impl Drop for Postern {
    /// The audit log is written every 50 ms, and its last lines are to be replayed too.
    fn drop(&mut self) {
        if self.process.as_mut().is_some_and(Process::is_running) {
            std::thread::sleep(std::time::Duration::from_millis(120));
        }
    }
}

impl Deref for Postern {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Session {
    #[track_caller]
    pub fn placeholder(&self, service: &str) -> &str {
        self.json["placeholders"][service].as_str().expect("the service has no placeholder")
    }

    /// `Bearer PLACEHOLDER`.
    #[track_caller]
    pub fn bearer(&self, service: &str) -> String {
        format!("Bearer {}", self.placeholder(service))
    }
}
