//! Schemathesis, with all its checks, against the OpenAPI document that the server gives.

use std::time::Duration;

use super::roles::{config, populate};
use crate::support::*;

/// `SCHEMATHESIS_ARGS` replaces these, for a longer run or another seed.
const ARGS: &str = "--seed 1 --max-examples 30";

#[test]
fn schemathesis_finds_nothing() {
    in_world_for(Duration::from_secs(1800), async |world| {
        let _office = Office::new(world).await;
        let postern = world.postern(&config()).await;
        populate(&postern).await;
        let approval = postern.read("/v1/approvals").await["approvals"][0]["id"].take();
        // The document's example of a name.
        postern.session(json!({ "profile": "default", "id": "run-7" })).await;
        let grant = json!({ "id": "run-7", "allow": "a.extra.test" });
        postern.admin("POST", "/v1/sessions/run-7/grants", grant).await.expect(201);

        let args = std::env::var("SCHEMATHESIS_ARGS").unwrap_or(ARGS.into());
        let mut run = world.command(tool("schemathesis"));
        run.args(["run", &format!("http://{}/openapi.json", postern.address("admin"))])
            .args(["--checks", "all", "--no-color", "--generation-database", "none"])
            .args(["--header", &format!("Authorization: Bearer {}", postern.admin_token())])
            .args(args.split_whitespace())
            .env(
                "SCHEMATHESIS_HOOKS",
                concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openapi/hooks.py"),
            )
            .env("APPROVAL", approval.as_str().unwrap())
            .env("PYTHONDONTWRITEBYTECODE", "1");
        let output = run.run().await;
        println!("{}{}", output.stdout, output.stderr);
        assert_eq!(output.code, 0, "Schemathesis found something");
    });
}
