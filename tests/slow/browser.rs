//! Headless Chromium, driven over WebDriver.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::*;

const DRIVER: &str = "127.0.0.1:9515";

pub struct Browser {
    client: Client,
    session: String,
    _driver: Process,
}

impl Browser {
    pub async fn start(world: &World, client: Client) -> Self {
        let mut driver = world.spawn(world.command("chromedriver").arg("--port=9515"));
        driver.until_listening(DRIVER).await;
        // In a test's namespaces everyone is root, for whom Chromium has no sandbox.
        let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
            --disable-background-networking --disable-component-update --disable-sync --hide-scrollbars";
        let wanted = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": {
                "binary": tool("chromium"),
                "args": Vec::from_iter(flags.split(' ')),
                "prefs": { "download.default_directory": world.dir.join("downloads") },
            },
            // The browser does not know the world's CA.
            "acceptInsecureCerts": true,
            "goog:loggingPrefs": { "browser": "ALL" },
        }}});
        let start = request(&format!("POST http://{DRIVER}/session"), &[], wanted.to_string());
        let started = client.send(start).await.expect(200).json();
        let session = started["value"]["sessionId"].as_str().unwrap().into();
        Self { client, session, _driver: driver }
    }

    async fn try_command(&self, path: &str, body: Value) -> Reply {
        let line = format!("POST http://{DRIVER}/session/{}/{path}", self.session);
        self.client.send(request(&line, &[], body.to_string())).await
    }

    async fn command(&self, path: &str, body: Value) -> Value {
        self.try_command(path, body).await.expect(200).json()["value"].take()
    }

    async fn devtools(&self, method: &str, params: Value) -> Value {
        self.command("goog/cdp/execute", json!({ "cmd": method, "params": params })).await
    }

    pub async fn open(&self, url: &str) {
        self.command("url", json!({ "url": url })).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.command(
            "execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
        .await
    }

    /// What a reader sees of the element.
    pub async fn text(&self, selector: &str) -> String {
        let element = format!("document.querySelector({})", json!(selector));
        let text =
            self.evaluate(&format!("{element}?.checkVisibility() && {element}.innerText")).await;
        text.as_str().unwrap_or_default().into()
    }

    pub async fn count(&self, selector: &str) -> u64 {
        let all = format!("document.querySelectorAll({}).length", json!(selector));
        self.evaluate(&all).await.as_u64().unwrap()
    }

    pub async fn until_shown(&self, selector: &str, text: &str) {
        let is_shown = async || self.text(selector).await.contains(text);
        self.until(&format!("{text:?} in {selector}"), is_shown).await;
    }

    pub async fn until_gone(&self, selector: &str, text: &str) {
        let is_gone = async || !self.text(selector).await.contains(text);
        self.until(&format!("{text:?} to leave {selector}"), is_gone).await;
    }

    pub async fn until_count(&self, selector: &str, count: u64) {
        let has_count = async || self.count(selector).await == count;
        self.until(&format!("{count} of {selector}"), has_count).await;
    }

    /// A failure shows what the page has instead.
    async fn until(&self, what: &str, holds: impl AsyncFn() -> bool) {
        let start = Instant::now();
        while !holds().await {
            if start.elapsed() > TIMEOUT {
                let (page, log) = (self.text("body").await, self.log().await);
                panic!("gave up waiting for {what}:\n{page:.3000}\n{log:?}");
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Waits until each part of the page has loaded, and gives the time since it was opened.
    pub async fn until_loaded(&self) -> Duration {
        let script = "const done = arguments[0];
            const check = () => document.querySelector('#page .loaded')
                && !document.querySelector('.loaded[aria-busy=true]')
                ? done(performance.now()) : setTimeout(check, 5);
            check()";
        let time = self.command("execute/async", json!({ "script": script, "args": [] })).await;
        Duration::from_secs_f64(time.as_f64().unwrap() / 1000.0)
    }

    /// Sends keys to whatever has the focus.
    pub async fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|it| json!({ "type": it, "value": key }));
        let strokes = Vec::from_iter(keys.chars().flat_map(stroke));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes });
        self.command("actions", json!({ "actions": [keyboard] })).await;
    }

    pub async fn choose(&self, select: &str, value: &str) {
        self.click(&format!("{select} option[value='{value}']")).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    /// Replaces what the field holds.
    pub async fn type_in(&self, selector: &str, text: &str) {
        let (select_all, delete) = ("\u{e009}a\u{e000}", "\u{e003}");
        self.act(selector, "value", json!({ "text": format!("{select_all}{delete}{text}") })).await;
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        self.until(&format!("{selector} to take a {action}"), async || {
            let find = json!({ "using": "css selector", "value": selector });
            let found = self.try_command("element", find).await.json();
            let id = found["value"]["element-6066-11e4-a52e-4f735466cecf"].as_str();
            let Some(id) = id else { return false };
            self.try_command(&format!("element/{id}/{action}"), body.clone()).await.status == 200
        })
        .await;
    }

    /// What the page has logged since the last call.
    pub async fn log(&self) -> Vec<Value> {
        serde_json::from_value(self.command("se/log", json!({ "type": "browser" })).await).unwrap()
    }

    pub async fn emulate(&self, scheme: &str, width: u32, height: u32) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.devtools("Emulation.setEmulatedMedia", features).await;
        let screen =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1.5, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
    }

    pub async fn screenshot(&self, name: &str) {
        let shot = self.devtools("Page.captureScreenshot", json!({})).await;
        let path = format!("{}/console-{name}.png", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&path, BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap())
            .unwrap();
        println!("{path}");
    }
}
