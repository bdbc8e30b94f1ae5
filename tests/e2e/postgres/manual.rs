//! The examples of docs/postgres.md.

use super::*;
use crate::policy::manual::blocks;

pub const PAGE: &str = include_str!("../../../docs/postgres.md");

#[test]
fn the_manuals_example_works_and_its_role_only_reads() {
    in_world(async |world| {
        let _database = database(world).await;
        let role = blocks(PAGE, "sql")[0].replace("PASSWORD '…'", &format!("PASSWORD '{CANARY}'"));
        let orders = "DROP ROLE agent;\n\\c app\nCREATE TABLE orders AS SELECT 1 AS id;\n";
        as_owner(world, &format!("{orders}{role}")).await;

        let first = blocks(PAGE, "toml")[0].replace("db.internal", "db.test");
        let roots = "[upstream]\nextra_roots = ['test-ca.crt']";
        world.write("postern.toml", first.replace("[upstream]", roots));
        let sh = async |script: &str| {
            let script = format!("postern() {{ {POSTERN} \"$@\"; }}\n{script}");
            let mut sh = world.command("sh");
            sh.env("DB_PASSWORD", CANARY).args(["-ec", &script.replace("db.internal", "db.test")]);
            sh.run().await
        };
        let scripts = blocks(PAGE, "sh");
        assert_has(&sh(scripts[0]).await.ok(), "     1\n(1 row)");
        assert_has(&sh(scripts[1]).await.ok(), "db.login");
        for (sql, why) in [
            ("DELETE FROM orders", "permission denied"),
            ("CREATE TABLE t ()", "permission denied"),
            ("CREATE TEMP TABLE t ()", "permission denied"),
            ("SET ROLE postern", "permission denied"),
        ] {
            assert_has(
                &sh(&scripts[0].replace("SELECT count(*) FROM orders", sql)).await.stderr,
                why,
            );
        }
        for example in blocks(PAGE, "toml") {
            world.write("postern.toml", example);
            world.cli(&["check", "--strict"]).await.ok();
        }
    });
}
