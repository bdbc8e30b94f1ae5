//! A node that stops, starts again or cannot load its config.

use super::*;

on_both!(a_stop_and_a_restart_are_said_plainly, a_failed_reload_shows_the_mistake_and_its_line);

async fn a_stop_and_a_restart_are_said_plainly(console: &mut Console<'_>) {
    let session = console.session("job", json!({})).await;
    console.node.ask_model(&session, "test-model").await.expect(200);
    console.until_shown("#today", "$0.01").await;
    console.until_count("#health .good", 6).await;

    assert_eq!(console.node.stop().await, 0);
    console.until_shown("#down", "Postern is not responding").await;
    assert!(console.text("#down").await.contains("The figures below are from"));
    assert_eq!(console.count("#health .good").await, 0);
    assert!(console.text(".stale #today").await.contains("$0.01"));
    assert!(!console.text("body").await.contains("fetch"));
    console.screenshot("down").await;

    console.node.start().await;
    console.until_shown("#restarted", "begin again from zero").await;
    console.until_count(".stale", 0).await;
    assert!(console.text("#today").await.contains("$0.01"));
}

async fn a_failed_reload_shows_the_mistake_and_its_line(console: &mut Console<'_>) {
    console.write_config("budgett_usd = 5");
    let config = std::fs::read_to_string(console.node.config_path()).unwrap();
    let line = config.lines().position(|it| it.contains("budgett")).unwrap() + 1;
    console.until_shown("#reload-failed", "budgett_usd = 5").await;
    console.until_shown("#reload-failed", &format!("postern.toml:{line}")).await;
    console.screenshot("reload").await;

    // The mistakes quote the config, which is not a viewer's to read.
    let viewer = std::fs::read_to_string(console.node.dir.join("state/admin-read.token")).unwrap();
    console.sign_in(viewer.trim()).await;
    console.until_shown("#reload-failed", "shown here to an admin").await;
    console.write_config("");
    console.until_count("#reload-failed", 0).await;
}
