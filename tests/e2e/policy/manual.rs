//! The examples of docs/policy.md and docs/config.md, and the policies in config/.

use std::path::Path;

use crate::support::*;

const POLICY: &str = include_str!("../../../docs/policy.md");
const APPROVALS: &str = include_str!("../../../docs/approvals.md");
pub const SECRETS: &str = include_str!("../../../docs/secrets.md");
pub const REGISTRIES: &str = include_str!("../../../docs/registries.md");
const CONFIG: &str = include_str!("../../../docs/config.md");

pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn every_example_passes_check() {
    in_world(async |world| {
        let examples =
            [blocks(POLICY, "toml"), blocks(CONFIG, "toml"), blocks(APPROVALS, "toml")].concat();
        assert!(examples.len() > 5);
        for example in examples {
            world.write("postern.toml", example);
            let strict =
                if example.contains("observe") { &["check"][..] } else { &["check", "--strict"] };
            world.cli(strict).await.ok();
        }
        for example in blocks(SECRETS, "toml") {
            world.write("postern.toml", example);
            world.cli(&["check"]).await.ok();
        }
        // As one file, since the last adds to the one before it.
        world
            .write("postern.toml", blocks(REGISTRIES, "toml").concat().replacen("default", "a", 1));
        world.cli(&["check", "--strict"]).await.ok();
        for name in ["coding", "browser", "background"] {
            let path = format!("{}/config/{name}-agent.toml", env!("CARGO_MANIFEST_DIR"));
            world.cli(&["check", "--strict", "--config", &path]).await.ok();
        }
    });
}

#[test]
fn every_key_preset_and_list_is_in_the_manual() {
    fn assert_keys(schema: &Value) {
        for key in schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys()) {
            let forms = [format!("`{key}`"), format!("`[{key}"), format!("`[[{key}")];
            assert!(forms.iter().any(|form| CONFIG.contains(form)), "docs/config.md lacks {key}");
        }
        match schema {
            Value::Object(parts) => parts.values().for_each(assert_keys),
            Value::Array(parts) => parts.iter().for_each(assert_keys),
            _ => {}
        }
    }
    in_world(async |world| {
        let schema: Value = world.cli(&["check", "--schema"]).await.ok().parse().unwrap();
        assert!(schema["properties"]["listen"]["properties"]["dns"].is_object());
        assert_keys(&schema);
        for row in world.cli(&["presets", "--json"]).await.ok().lines() {
            let name = row.parse::<Value>().unwrap()["name"].as_str().unwrap().to_owned();
            assert!(POLICY.contains(&format!("`{name}`")), "docs/policy.md lacks {name}");
        }
    });
}

/// An index that holds an empty `six`, at the names of PyPI.
async fn package_index(world: &World) {
    const WHEEL: &str = "six-1.0-py3-none-any.whl";
    world.write("wheel/six.py", "");
    world.write(
        "wheel/six-1.0.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: six\nVersion: 1.0\n",
    );
    world.write(
        "wheel/six-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    world.write("wheel/six-1.0.dist-info/RECORD", "");
    let zip = format!("cd wheel; /usr/bin/python3 -m zipfile -c ../{WHEEL} *");
    world.command("sh").args(["-ec", &zip]).ok().await;
    let wheel = std::fs::read(world.dir.join(WHEEL)).unwrap();
    let page =
        format!("<!DOCTYPE html><a href=\"https://files.pythonhosted.org/{WHEEL}\">{WHEEL}</a>");
    world
        .origin(&["pypi.org"], move |_| {
            respond(200, &[("content-type", "text/html")], page.clone())
        })
        .await;
    world.origin(&["files.pythonhosted.org"], move |_| respond(200, &[], wheel.clone())).await;
}

#[test]
fn the_walk_from_observing_to_enforcing_works_as_written() {
    in_world(async |world| {
        let walk =
            POLICY.split("\n## ").find(|section| section.starts_with("From observing")).unwrap();
        let (&[observing, proposed], &[job, learn]) =
            (&blocks(walk, "toml")[..], &blocks(walk, "sh")[..])
        else {
            panic!("the walk has other steps now")
        };
        package_index(world).await;
        let elsewhere = world.origin(&["example.com", "other.test"], ok).await;
        let postern = world.postern(observing).await;
        let path = format!("{}:/usr/bin:/bin", Path::new(POSTERN).parent().unwrap().display());
        let sh = async |script: &str| {
            world
                .command("sh")
                .args(["-ec", script])
                .env("PATH", &path)
                .current_dir(&postern.dir)
                .run()
                .await
        };

        assert!(sh(job).await.ok().contains("Successfully installed six"));
        postern.audited(json!({ "host": "example.com", "decision": "observe" })).await;
        let learnt = sh(learn).await.ok();
        assert_eq!(learnt.parse::<toml::Table>().unwrap(), proposed.parse().unwrap(), "{learnt}");

        postern.write_config(&learnt);
        let session = postern.session(json!({ "profile": "default" })).await;
        let client = postern.client(Way::Connect).session(&session);
        // The reload cuts off a request that was let through only by observing.
        let probe = async || client.try_send(request("GET http://other.test/", &[], "")).await;
        eventually("the reload", async || probe().await.is_ok_and(|reply| reply.status == 403))
            .await;
        assert!(sh(job).await.ok().contains("Successfully installed six"));
        let served = elsewhere.seen().len();
        for line in [
            "GET https://other.test/",
            "POST https://example.com/",
            "POST https://pypi.org/legacy/",
        ] {
            client.send(request(line, &[], "")).await.expect_refusal("not_allowed");
        }
        assert_eq!(elsewhere.seen().len(), served);
    });
}
