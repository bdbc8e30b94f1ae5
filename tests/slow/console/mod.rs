//! The console, in a real browser. `scripts/test-console` runs these.

mod access;
mod money;
mod node;
mod pictures;
mod requests;
mod runs;
mod sessions;

use std::ops::Deref;
use std::time::Duration;

use crate::browser::Browser;
use crate::support::*;

const TIME_LIMIT: Duration = Duration::from_secs(300);
const ESCAPE: &str = "\u{e00c}";
const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";

/// Makes two tests of each `async fn(&mut Console)`.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        super::on_both!(@ sqlite, false, $($test)*);
        super::on_both!(@ fleet_over_tls, true, $($test)*);
    };
    (@ $name:ident, $is_fleet:expr, $($test:ident)*) => {
        mod $name {
            $(#[test]
            fn $test() {
                super::in_world_for(super::TIME_LIMIT, async |world| {
                    let mut console = super::Console::start(world, $is_fleet).await;
                    super::$test(&mut console).await;
                    console.check_log().await;
                });
            })*
        }
    };
}
use on_both;

/// A browser that is signed in to `node` as an admin.
pub struct Console<'a> {
    world: &'a World,
    /// It also serves the sandboxes' requests.
    node: Postern,
    /// The fleet's other node.
    peer: Option<(Postern, Database)>,
    browser: Browser,
    _office: Office,
}

impl<'a> Console<'a> {
    async fn start(world: &'a World, is_fleet: bool) -> Self {
        let (_office, mut peer) = (Office::new(world).await, None);
        if is_fleet {
            let (database, identity) = (Database::new(world).await, world.ca.issue(&["127.0.0.1"]));
            world.write("admin.crt", identity.cert);
            world.write("admin.key", identity.key);
            peer = Some((world.postern(&(config("") + Database::FLEET)).await, database));
        }
        let node = world.stopped_postern("");
        let browser = Browser::start(world, node.client(Way::Transparent)).await;
        let mut console = Self { world, node, peer, browser, _office };
        console.write_config("");
        console.node.start().await;
        console.emulate("light", 1360, 900).await;
        console.open(&format!("{}#token={}", console.url(), console.node.admin_token())).await;
        console.until_shown("h1", "Overview").await;
        console
    }

    /// Replaces the config of `node`, with more lines in the profile `default`.
    fn write_config(&self, more: &str) {
        let tls = "[listen]\nadmin_tls = { cert = 'file:../admin.crt', key = 'file:../admin.key' }";
        let fleet = if self.peer.is_some() { [Database::FLEET, tls].concat() } else { "".into() };
        self.node.write_config(&(config(more) + &fleet));
    }

    fn url(&self) -> String {
        let scheme = if self.peer.is_some() { "https" } else { "http" };
        format!("{scheme}://{}/", self.node.address("admin"))
    }

    /// Where the test makes its own calls. In a fleet, that is not the node which the browser shows.
    fn api(&self) -> &Postern {
        self.peer.as_ref().map_or(&self.node, |(peer, _)| peer)
    }

    /// Makes a session, by default of the profile `default`.
    async fn session(&self, id: &str, mut settings: Value) -> Session {
        settings.as_object_mut().unwrap().entry("profile").or_insert("default".into());
        settings["id"] = id.into();
        self.api().session(settings).await
    }

    async fn pool(&self, name: &str, budget: f64) {
        let budget = json!({ "budget_usd": budget });
        self.api().admin("PUT", &format!("/v1/pools/{name}"), budget).await.expect(200);
    }

    /// Loads a page afresh, as from a link that was shared.
    async fn go(&self, page: &str) {
        self.open("about:blank").await;
        self.open(&format!("{}#/{page}", self.url())).await;
        self.until_loaded().await;
    }

    async fn sign_in(&self, token: &str) {
        self.click("#sign-out").await;
        self.type_in("#token", &format!("{token}\n")).await;
    }

    /// Takes the one file that the browser has saved.
    async fn downloaded(&self, extension: &str) -> String {
        let find = async || {
            let files = std::fs::read_dir(self.world.dir.join("downloads")).ok()?.flatten();
            let mut files = files.map(|it| it.path());
            files.find(|it| {
                it.extension().is_some_and(|it| it == extension)
                    && it.metadata().is_ok_and(|it| it.len() > 0)
            })
        };
        let path = eventually("a download", find).await;
        let text = std::fs::read_to_string(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        text
    }

    /// No script has failed, and the content policy has blocked nothing.
    async fn check_log(&self) {
        let mut log = self.log().await;
        log.retain(|entry| entry["source"] != "network" && entry["level"] == "SEVERE");
        assert_eq!(log, [] as [Value; 0]);
    }
}

impl Deref for Console<'_> {
    type Target = Browser;

    fn deref(&self) -> &Browser {
        &self.browser
    }
}

fn config(more: &str) -> String {
    let profile = format!(
        "[profile.default]
        grantable = {{ allow = ['closed.test'] }}
        ask = {{ allow = ['**.ask.test'] }}
        ask_timeout = '0s'
        {more}"
    );
    Office::CONFIG.replace("[profile.default]", &profile)
}
