//! A config is loaded only once its writer has closed it, however it is saved.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::*;

const MAIN: &str = "include = ['policy.d/*.toml']";
const HALF: &str = "[profile.default]\nallow = ['*.open.test']\n";
const REST: &str = "deny = ['no.open.test']\n";
/// Several polls.
const PAUSE: Duration = Duration::from_millis(1500);

fn begin(path: &Path, text: &str) -> File {
    let mut file = File::create(path).unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

async fn status(postern: &Postern, session: &Session, name: &str) -> u16 {
    postern.fetch(session, &format!("http://{name}.open.test/")).await.status
}

#[test]
fn half_a_config_is_never_loaded() {
    in_world(async |world| {
        let denied = world.origin(&["no.open.test"], ok).await;
        world.origin(&["yes.open.test"], ok).await;
        let include = world.write("postern-0/policy.d/a.toml", "[profile.default]");
        let mut postern = world.postern(MAIN).await;
        postern.config_became_unknown();
        let session = postern.session(json!({ "profile": "default" })).await;

        let mut writer = begin(&include, HALF);
        tokio::time::sleep(PAUSE).await;
        postern.process().signal(Signal::SIGHUP);
        let reply = postern.admin("POST", "/v1/reload", Value::Null).await.expect(400);
        assert!(reply.text().contains("a.toml is still open for writing"), "{reply:?}");
        assert_eq!(status(&postern, &session, "no").await, 403);
        writer.write_all(REST.as_bytes()).unwrap();
        tokio::time::sleep(PAUSE).await;
        assert_eq!(status(&postern, &session, "yes").await, 403);
        drop(writer);
        eventually("the close", async || status(&postern, &session, "yes").await == 200).await;

        // The main file is begun while Postern runs, and still open when it starts again.
        let main = fs::read_to_string(postern.config_path()).unwrap().replace("policy.d", "none");
        let mut writer = begin(&postern.config_path(), &format!("{main}\n{HALF}"));
        tokio::time::sleep(PAUSE).await;
        assert_eq!(status(&postern, &session, "no").await, 403);
        postern.kill().await;
        let log = world.dir.join("logs/postern-0");
        tokio::join!(postern.start(), async move {
            let is_waiting = async || fs::read_to_string(&log).unwrap().contains("waiting, since");
            eventually("the wait", is_waiting).await;
            writer.write_all(REST.as_bytes()).unwrap();
        });
        assert_eq!(status(&postern, &session, "no").await, 403);
        assert_eq!(status(&postern, &session, "yes").await, 200);
        assert_eq!(denied.connections(), 0);
    });
}

#[test]
fn the_correction_of_a_newly_included_file_is_noticed() {
    in_world(async |world| {
        world.write("postern-0/policy.d/a.toml", HALF);
        let postern = world.postern(MAIN).await;
        postern.config_became_unknown();
        let path = world.write("postern-0/policy.d/b.toml", "[profile.new]\ndney = []");
        eventually("the failure", async || postern.log().contains("is not reloaded")).await;
        tokio::time::sleep(PAUSE).await;
        fs::write(path, "[profile.new]\ndeny = []").unwrap();
        let create =
            async || postern.admin("POST", "/v1/sessions", json!({ "profile": "new" })).await;
        eventually("the reload", async || create().await.status == 201).await;
    });
}

#[test]
fn each_way_of_saving_is_noticed() {
    in_world(async |world| {
        world
            .origin(&["0", "1", "2", "3", "4"].map(|it| &*format!("{it}.open.test").leak()), ok)
            .await;
        let path = world.write("postern-0/policy.d/a.toml", "[profile.default]");
        let postern = world.postern(MAIN).await;
        postern.config_became_unknown();
        let session = postern.session(json!({ "profile": "default" })).await;
        let beside = |name: &str| path.with_file_name(name);
        let as_kubernetes = |text: &str| {
            let version = format!("..{}", text.len());
            fs::create_dir(beside(&version)).unwrap();
            fs::write(beside(&version).join("a.toml"), text).unwrap();
            for (target, link) in [(&*version, "..data"), ("..data/a.toml", "a.toml")] {
                if fs::read_link(beside(link)).ok().is_none_or(|old| old != Path::new(target)) {
                    symlink(target, beside("..new")).unwrap();
                    fs::rename(beside("..new"), beside(link)).unwrap();
                }
            }
        };
        let in_place = |text: &str| fs::write(&path, text).unwrap();
        let by_rename = |text: &str| drop(world.write(&path, text));
        let as_vim = |text: &str| {
            fs::rename(&path, beside("a.toml~")).unwrap();
            fs::write(&path, text).unwrap();
        };
        let ways: [&dyn Fn(&str); 5] =
            [&in_place, &by_rename, &as_vim, &as_kubernetes, &as_kubernetes];
        for (number, save) in ways.into_iter().enumerate() {
            save(&format!(
                "[profile.default]\nallow = ['{number}.open.test']{}",
                " ".repeat(number)
            ));
            let is_allowed = async || status(&postern, &session, &number.to_string()).await == 200;
            eventually(&format!("way {number}"), is_allowed).await;
        }
    });
}
