//! `postern console`

use std::os::unix::fs::PermissionsExt;

use super::*;

/// Stands in for a browser, and keeps the page that it is given.
const OPENER: &str = "#!/bin/sh\ncp -p \"$1\" \"$0.new\" && mv \"$0.new\" \"$0.html\"\n";

/// Runs the command, and has the real browser open what the stand-in was given.
async fn open_with(
    world: &World,
    command: &mut tokio::process::Command,
    browser: &Browser,
) -> Process {
    let opener = world.write("opener", OPENER);
    std::fs::set_permissions(&opener, PermissionsExt::from_mode(0o700)).unwrap();
    let process = world.spawn(command.arg("console").env("BROWSER", &opener));
    let page = opener.with_extension("html");
    let found = eventually("the browser's start", async || page.metadata().ok()).await;
    assert_eq!(found.permissions().mode() & 0o077, 0);
    browser.open(&format!("file://{}", page.display())).await;
    browser.until_shown("h1", "Overview").await;
    assert_eq!(browser.evaluate("location.hash").await, "#/");
    let opened = browser.evaluate("performance.getEntriesByType('navigation')[0].name").await;
    assert!(opened.as_str().unwrap().ends_with('/'), "the history has {opened}");
    process
}

#[test]
fn the_command_signs_in_to_a_server_and_prints_no_token() {
    in_world_for(TIME_LIMIT, async |world| {
        let postern = world.postern("[profile.default]").await;
        let browser = Browser::start(world, postern.client(Way::Transparent)).await;
        let mut command = postern.command();
        let process = open_with(world, command.env("HOME", &world.dir), &browser).await;
        assert_eq!(process.log().trim(), format!("http://{}/", postern.address("admin")));
    });
}

#[test]
fn the_command_shows_past_runs_and_grants_to_one_that_starts_later() {
    in_world_for(TIME_LIMIT, async |world| {
        let _office = Office::new(world).await;
        let (home, project) = (world.dir.join("home"), world.dir.join("home/app"));
        std::fs::create_dir_all(&project).unwrap();
        let upstream = format!("[upstream]\nresolvers = ['{}']", Resolver::ADDRESS);
        world.write("home/.config/postern/postern.toml", upstream);
        let postern = || {
            let mut command = world.command_as_user(POSTERN);
            command.current_dir(&project).env("HOME", &home);
            command
        };
        postern()
            .args(["run", "--allow", "open.test", "--", "curl", "-sf", "http://open.test/earlier"])
            .ok()
            .await;

        let client = world.stopped_postern("").client(Way::Transparent);
        let browser = Browser::start(world, client).await;
        browser.emulate("light", 1360, 900).await;
        let _console = open_with(world, &mut postern(), &browser).await;
        browser.until_shown("#identity", "your runs").await;
        browser.click("#sessions a.name").await;
        browser.until_shown("#activity", "open.test/earlier").await;
        browser.until_shown("h1", "ended").await;

        let retry = "until curl -sf http://closed.test/later; do sleep 1; done";
        let mut run = world.spawn(postern().args(["run", "--", "sh", "-c", retry]));
        browser.click("a[href='#/overview']").await;
        browser.until_shown("#refused", "closed.test/later").await;
        browser.screenshot("runs").await;
        browser.click("#refused a.entry:has(.what b):not(:has(.result:empty))").await;
        browser.click("#grant").await;
        browser.click("#ask-confirm").await;
        assert_eq!(run.wait().await, 0);
    });
}
