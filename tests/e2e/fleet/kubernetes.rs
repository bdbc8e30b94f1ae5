//! Pods, as a stand-in for the API server reports them. tests/recipes/kubernetes has a real node.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::support::*;

#[derive(Default)]
struct State {
    /// By namespace and name.
    pods: BTreeMap<(String, String), Value>,
    watches: Vec<(String, Arc<BodySender>)>,
    is_down: bool,
    version: u64,
    lists: usize,
}

struct Cluster {
    state: Arc<Mutex<State>>,
    config: String,
    _servers: [Origin; 2],
}

impl Cluster {
    async fn start(world: &World, more: &str) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let api = world.origin(&["cluster.test"], move |seen: &Seen| {
            let mut state = shared.lock();
            if state.is_down || seen.header("authorization") != Some("Bearer account-token") {
                return respond(503, &[], "");
            }
            let namespace = seen.uri.path().split('/').nth(4).unwrap();
            let query = seen.uri.query().unwrap();
            if query.contains("watch=1") {
                let (sender, body) = channel();
                state.watches.push((namespace.into(), sender.into()));
                return http::Response::new(body);
            }
            state.lists += 1;
            // One pod a page.
            let skip = query.rsplit_once("continue=").unwrap().1.parse().unwrap_or(0);
            let mut pods = state.pods.iter().filter(|it| it.0.0 == namespace).skip(skip);
            let items = Vec::from_iter(pods.next().map(|it| it.1));
            let next = pods.next().map_or(String::new(), |_| (skip + 1).to_string());
            let metadata =
                json!({ "resourceVersion": state.version.to_string(), "continue": next });
            respond(200, &[], json!({ "metadata": metadata, "items": items }).to_string())
        });
        let (api, web) = (api.await, world.origin(&["web.test"], ok).await);
        world.write("token", "account-token\n");
        let config = format!(
            "profile.default.allow = ['web.test']\nprofile.narrow = {{}}\nprofile.unlisted.allow = ['web.test']
            [kubernetes]
            api = 'https://{}'\nca_file = '../test-ca.crt'\ntoken = 'file:../token'
            namespace.a.profiles = ['default', 'narrow']\nnamespace.b.profiles = ['default']
            {more}",
            api.address
        );
        let identity = world.ca.issue(&[&api.address.to_string()]);
        api.set_tls(identity.acceptor(&["h2"]));
        Self { state, config, _servers: [api, web] }
    }

    /// Gives the event, which no watch has been sent.
    fn change(&self, kind: &str, path: &str, mut pod: Value) -> String {
        let (namespace, name) = path.split_once('/').unwrap();
        let (mut state, key) = (self.state.lock(), (namespace.to_owned(), name.to_owned()));
        state.version += 1;
        pod["metadata"]["resourceVersion"] = state.version.to_string().into();
        let line = format!("{}\n", json!({ "type": kind, "object": pod }));
        state.pods.remove(&key);
        state.pods.extend((kind != "DELETED").then_some((key, pod)));
        line
    }

    fn watches_of(&self, namespace: &str) -> Vec<Arc<BodySender>> {
        let state = self.state.lock();
        state.watches.iter().filter(|it| it.0 == namespace).map(|it| it.1.clone()).collect()
    }

    async fn send(&self, kind: &str, path: &str, pod: Value) {
        let line = self.change(kind, path, pod);
        for watch in self.watches_of(path.split_once('/').unwrap().0) {
            let (start, rest) = line.split_at(9);
            watch.send(start.to_owned()).await;
            watch.send(rest.to_owned()).await;
        }
    }

    /// `path` is a namespace and a name, which is also the UID.
    async fn put(&self, path: &str, at: &Sandbox, labels: Value) {
        self.send("MODIFIED", path, pod(path, at, labels)).await;
    }

    async fn is_watched(&self, times: usize) {
        eventually("the watches", async || self.state.lock().watches.len() >= times).await;
    }

    fn set_down(&self, is_down: bool) {
        let mut state = self.state.lock();
        state.is_down = is_down;
        state.watches.clear();
    }
}

fn pod(path: &str, at: &Sandbox, labels: Value) -> Value {
    let name = path.split_once('/').unwrap().1;
    json!({
        "metadata": { "name": name, "uid": name, "labels": labels },
        "status": { "phase": "Running", "podIPs": [{ "ip": at.address }] },
    })
}

fn profile(name: &str) -> Value {
    json!({ "postern.profile": name })
}

async fn get(from: &Sandbox) -> Reply {
    from.client(Way::Connect).get("http://web.test/").await
}

/// A request that is under way when its session changes is reset.
async fn wait_for_reply(from: &Sandbox, is_wanted: impl Fn(&Reply) -> bool) {
    let client = from.client(Way::Connect);
    let probe = async || client.try_send(request("GET http://web.test/", &[], "")).await;
    eventually("the reply", async || probe().await.is_ok_and(|it| is_wanted(&it))).await;
}

async fn session_in(postern: &Postern, name: &str, state: &str) -> Value {
    let path = format!("/v1/sessions/pod-{name}");
    eventually(&format!("{name} to be {state}"), async || {
        Some(postern.admin("GET", &path, Value::Null).await.json())
            .filter(|it| it["state"] == state)
    })
    .await
}

#[test]
fn a_labelled_pod_has_one_session_on_every_node_until_its_deletion_begins() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        let cluster = Cluster::start(world, Database::FLEET).await;
        let [first, second] = world.fleet(&cluster.config).await;
        let sandbox = world.sandbox().await;
        cluster.is_watched(4).await;
        // Its first request comes before the kubelet's report.
        let report = async {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            cluster.put("a/one", &sandbox, profile("default")).await;
        };
        tokio::join!(get(&sandbox), report).0.expect(200);
        let session = session_in(&second, "one", "active").await;
        assert_eq!(
            (&session["labels"]["namespace"], &session["labels"]["pod"]),
            (&json!("a"), &json!("one"))
        );

        let mut leaving = pod("a/one", &sandbox, profile("default"));
        leaving["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z".into();
        cluster.send("MODIFIED", "a/one", leaving).await;
        session_in(&first, "one", "ended").await;
        wait_for_reply(&sandbox, |it| it.refusal() == Some("no_session")).await;
    });
}

#[test]
fn a_claim_relabels_a_warm_pod_within_what_its_namespace_lists() {
    in_world(async |world| {
        let cluster = Cluster::start(world, "label_prefix = 'a.io/'").await;
        let (postern, sandbox) = (world.postern(&cluster.config).await, world.sandbox().await);
        cluster.is_watched(2).await;
        cluster.put("a/warm", &sandbox, json!({ "a.io/postern.profile": "narrow" })).await;
        get(&sandbox).await.expect_refusal("not_allowed");
        let claimed = json!({
            "a.io/postern.profile": "default", "a.io/postern.budget": "2",
            "agents.x-k8s.io/claim-uid": "claim-1", "postern.budget": "9",
        });
        cluster.put("a/warm", &sandbox, claimed).await;
        wait_for_reply(&sandbox, |it| it.status == 200).await;
        let session = session_in(&postern, "warm", "active").await;
        assert_eq!(
            (&session["budget_usd"], &session["labels"]["claim"]),
            (&json!("2.00"), &json!("claim-1"))
        );

        cluster.put("a/warm", &sandbox, json!({ "a.io/postern.profile": "unlisted" })).await;
        session_in(&postern, "warm", "expired").await;
        assert!(postern.log().contains("the pod a/warm has no session: postern.profile=unlisted"));
    });
}

#[test]
fn an_address_that_two_pods_report_identifies_neither() {
    in_world(async |world| {
        let cluster = Cluster::start(world, "").await;
        let (postern, sandbox) = (world.postern(&cluster.config).await, world.sandbox().await);
        cluster.is_watched(2).await;
        cluster.put("a/old", &sandbox, profile("default")).await;
        get(&sandbox).await.expect(200);
        cluster.put("b/new", &sandbox, json!({})).await;
        session_in(&postern, "old", "expired").await;
        cluster.put("b/new", &sandbox, profile("default")).await;
        wait_for_reply(&sandbox, |it| it.refusal() == Some("no_session")).await;

        cluster.send("DELETED", "a/old", pod("a/old", &sandbox, json!({}))).await;
        session_in(&postern, "old", "ended").await;
        session_in(&postern, "new", "active").await;

        // A namespace that has left the config keeps no address.
        postern.reload(&cluster.config.replace("namespace.b.", "# ")).await.expect(200);
        cluster.is_watched(3).await;
        cluster.put("a/next", &sandbox, profile("default")).await;
        session_in(&postern, "next", "active").await;
    });
}

#[test]
fn no_address_identifies_a_pod_until_a_broken_watch_has_caught_up() {
    in_world(async |world| {
        let cluster = Cluster::start(world, "").await;
        let (kept, reused) = (world.sandbox().await, world.sandbox().await);
        cluster.put("a/kept", &kept, profile("default")).await;
        cluster.put("a/old", &reused, profile("default")).await;
        let postern = world.postern(&cluster.config).await;
        get(&reused).await.expect(200);
        let is_up =
            async || postern.metric("postern_pod_watch_up", &[("watched", "a")]).await == 1.0;
        assert!(is_up().await);

        cluster.set_down(true);
        eventually("the outage", async || !is_up().await).await;
        cluster.send("DELETED", "a/old", Value::Null).await;
        cluster.put("a/unlabelled", &reused, json!({})).await;
        get(&reused).await.expect_refusal("watch_unavailable");
        cluster.set_down(false);
        let (kept, reused) = tokio::join!(get(&kept), get(&reused));
        kept.expect(200);
        reused.expect_refusal("no_session");
    });
}

#[test]
fn a_grace_lets_pods_go_on_through_an_outage() {
    in_world(async |world| {
        let cluster = Cluster::start(world, "outage_grace = '1m'").await;
        let sandbox = world.sandbox().await;
        cluster.put("a/one", &sandbox, profile("default")).await;
        let postern = world.postern(&cluster.config).await;
        get(&sandbox).await.expect(200);
        cluster.set_down(true);
        let is_up =
            async || postern.metric("postern_pod_watch_up", &[("watched", "a")]).await == 1.0;
        eventually("the outage", async || !is_up().await).await;
        get(&sandbox).await.expect(200);
    });
}

#[test]
fn a_slower_node_undoes_nothing_and_what_it_leaves_is_mended() {
    in_world(async |world| {
        let _database = Database::new(world).await;
        let cluster = Cluster::start(world, Database::FLEET).await;
        let [postern, _other] = world.fleet(&cluster.config).await;
        let (at, elsewhere) = (world.sandbox().await, world.sandbox().await);
        cluster.is_watched(4).await;
        let [fast, slow] = <[_; 2]>::try_from(cluster.watches_of("a")).ok().unwrap();
        let change =
            |path, at, name| cluster.change("MODIFIED", path, pod(path, at, profile(name)));
        let brief = change("a/brief", &elsewhere, "default");
        let (wide, narrow) = (change("a/one", &at, "default"), change("a/one", &at, "narrow"));
        let deleted = cluster.change("DELETED", "a/brief", pod("a/brief", &elsewhere, json!({})));

        fast.send([&*brief, &wide, &narrow, &deleted].concat()).await;
        eventually("the last change", async || {
            session_in(&postern, "one", "active").await["profile"] == "narrow"
        })
        .await;
        slow.send(brief + &wide).await;
        session_in(&postern, "brief", "ended").await;
        let events = postern.admin("GET", "/v1/events", Value::Null).await.json().to_string();
        assert!(events.contains("session.created") && !events.contains("session.expired"));
        wait_for_reply(&at, |it| it.refusal() == Some("not_allowed")).await;
    });
}

#[test]
fn a_watch_that_runs_out_goes_on_with_no_list_and_an_ended_session_stays_ended() {
    in_world(async |world| {
        let cluster = Cluster::start(world, "").await;
        let (postern, sandbox) = (world.postern(&cluster.config).await, world.sandbox().await);
        cluster.is_watched(2).await;
        tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
        cluster.set_down(false);
        cluster.is_watched(2).await;
        let bookmark =
            json!({ "type": "BOOKMARK", "object": { "metadata": { "resourceVersion": "0" } } });
        cluster.watches_of("a")[0].send(format!("{bookmark}\n")).await;
        cluster.put("a/one", &sandbox, profile("default")).await;
        get(&sandbox).await.expect(200);
        assert_eq!(cluster.state.lock().lists, 2);

        postern.admin("DELETE", "/v1/sessions/pod-one", Value::Null).await.expect(200);
        cluster.put("a/one", &sandbox, profile("narrow")).await;
        eventually("the warning", async || postern.log().contains("pod-one was ended")).await;
        wait_for_reply(&sandbox, |it| it.refusal() == Some("no_session")).await;
    });
}
