//! The figures of docs/fleet.md. `scripts/bench-fleet` prints them.

use std::fs;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;

use crate::support::*;

const CALLS: usize = 40_000;
const BURST: usize = 5_000;
const HOSTS: [&str; 2] = ["api.anthropic.com", "plain.test"];
const UNMETERED: &str = r#"
    [service.plain]
    hosts = ["plain.test"]
    secret = "file:../anthropic.key"
    credential = ["?key={}"]

    [profile.plain]
    services = ["plain"]
"#;
const ANSWER: &str =
    r#"{"type":"message","model":"test-model","usage":{"input_tokens":7,"output_tokens":9}}"#;

/// nginx costs less than the suite's own origins, which would crowd out what is measured.
async fn provider(world: &World) -> Process {
    let (at, identity) = (world.addresses(&HOSTS).v4, world.ca.issue(&HOSTS));
    world.write("provider.pem", identity.cert + &identity.key);
    world.write("anthropic.key", Office::KEY);
    let config = format!(
        "daemon off; master_process off; user root; pid nginx.pid; events {{ worker_connections 4096; }}
        http {{ access_log off; keepalive_requests 1000000; default_type application/json;
          client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
          uwsgi_temp_path tmp; scgi_temp_path tmp;
          server {{ listen {at}:443 ssl; ssl_certificate provider.pem;
            ssl_certificate_key provider.pem; return 200 '{ANSWER}'; }} }}"
    );
    let path = world.write("nginx.conf", config);
    let mut nginx = world.internet.command("nginx");
    let mut nginx =
        world.spawn(nginx.args(["-e", "stderr", "-p"]).arg(&world.dir).arg("-c").arg(path));
    nginx.until_listening(format!("{at}:443")).await;
    nginx
}

/// Of a process and its living children.
fn cpu_time(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let times = threads.map(|thread| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let own = read("schedstat").split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0);
        let children = read("children");
        let children = children.split_whitespace().map(|child| cpu_time(child.parse().unwrap()));
        Duration::from_nanos(own) + children.sum::<Duration>()
    });
    times.sum()
}

/// Posts `body` so many times over `connections`, and prints what that took.
async fn load(world: &World, what: &str, watched: &[(&str, u32)], posts: Posts<'_>) {
    let Posts { url, header, body, count, connections } = posts;
    let mut h2load = world.command("h2load");
    h2load.args(["--h1", "-n", &count.to_string(), "-c", &connections.to_string(), "-H", header]);
    h2load
        .args(["-H", "content-type: application/json", "-d"])
        .arg(world.write("body", body))
        .arg("-i")
        .arg(world.write("urls", url));
    let before = Vec::from_iter(watched.iter().map(|(_, process)| cpu_time(*process)));
    let start = Instant::now();
    let report = h2load.ok().await;
    let took = start.elapsed();
    // Traffic is written up to a second later.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    assert!(report.contains(&format!("{count} 2xx")), "{report}");
    let costs = watched.iter().zip(before).map(|((name, process), before)| {
        format!(
            ", {:.0?} of {name} CPU each",
            cpu_time(*process).saturating_sub(before) / count as u32
        )
    });
    let rate = count as f64 / took.as_secs_f64();
    println!(
        "  {count} {what}, {connections} at once: {took:.2?}, {rate:.0} a second{}",
        String::from_iter(costs)
    );
}

struct Posts<'a> {
    /// One a line, taken in turn.
    url: &'a str,
    header: &'a str,
    body: &'a [u8],
    count: usize,
    connections: usize,
}

pub async fn median(work: impl AsyncFn()) -> Duration {
    let mut times = Vec::new();
    for _ in 0..7 {
        let start = Instant::now();
        work().await;
        times.push(start.elapsed());
    }
    times.sort();
    times[3]
}

async fn measure(world: &World, mut postern: Postern, database: Option<u32>) {
    let _provider = provider(world).await;
    postern.start().await;
    let mut watched = vec![("Postern's", postern.process().id())];
    watched.extend(database.map(|process| ("PostgreSQL's", process)));

    postern.admin("PUT", "/v1/pools/p", json!({ "budget_usd": 1e6 })).await.expect(200);
    let session =
        postern.session(json!({ "profile": "default", "budget_usd": 1e6, "pool": "p" })).await;
    let (head, body) = Office::call(postern.address("proxy"), &session, "test-model").into_parts();
    let (url, header) = (&head.uri.to_string(), &format!("x-api-key: {}", session.token));
    let body = &body.collect().await.unwrap().to_bytes();
    for (count, connections) in [(CALLS / 40, 1), (CALLS / 4, 16), (CALLS, 256)] {
        load(world, "metered calls", &watched, Posts { url, header, body, count, connections })
            .await;
    }

    if let Ok(file) = postern.dir.join("state/postern.db").metadata() {
        println!(
            "    {} bytes for each ledger entry",
            file.len() as usize / (CALLS / 40 + CALLS / 4 + CALLS)
        );
    }

    let plain = stream::iter(0..BURST).map(|_| postern.session(json!({ "profile": "plain" })));
    let at = postern.address("proxy");
    let urls = plain
        .buffer_unordered(64)
        .map(|it| format!("http://{at}/gateway/plain/?key={}\n", it.token));
    let url = &urls.collect::<String>().await;
    let posts = Posts { url, header: "accept: */*", body, count: 3 * BURST, connections: 1 };
    load(world, "unmetered calls, by 5,000 sessions in turn", &watched, posts).await;

    let url = &format!("http://{}/v1/sessions", postern.address("admin"));
    let header = &format!("authorization: Bearer {}", postern.admin_token());
    let body = br#"{"profile": "default", "labels": {"tenant": "acme"}, "idle_timeout": "1h"}"#;
    for count in [BURST, 18 * BURST] {
        load(world, "new sessions", &watched, Posts { url, header, body, count, connections: 64 })
            .await;
        let sessions = postern.read("/v1/status").await["sessions"].take();
        let memory =
            postern.metric("process_resident_memory_bytes", &[]).await / f64::from(1 << 20);
        let idle = cpu_time(watched[0].1);
        tokio::time::sleep(Duration::from_secs(3)).await;
        let idle = cpu_time(watched[0].1).saturating_sub(idle) / 3;
        let metrics = format!("http://{}/metrics", postern.address("metrics"));
        let curl =
            async || drop(world.command("curl").args(["-sfo", "/dev/null", &metrics]).ok().await);
        let top =
            async || drop(postern.read("/v1/sessions?state=active&order=spend&limit=50").await);
        let (scrape, top) = (median(curl).await, median(top).await);
        println!(
            "    with {sessions}: {memory:.0} MiB, {idle:.0?} of CPU each idle second, \
             a scrape {scrape:.0?}, the console's list {top:.0?}"
        );
    }
}

/// The world's own folder is in memory, where a commit would cost nothing.
pub fn on_disk(link: std::path::PathBuf) -> tempfile::TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::os::unix::fs::symlink(folder.path(), link).unwrap();
    folder
}

#[test]
fn sqlite() {
    in_world_for(Duration::from_secs(900), async |world| {
        println!("SQLite");
        let postern = world.stopped_postern(&[Office::CONFIG, UNMETERED].concat());
        let _state = on_disk(postern.dir.join("state"));
        measure(world, postern, None).await;
    });
}

#[test]
fn postgres() {
    in_world_for(Duration::from_secs(900), async |world| {
        println!("PostgreSQL");
        let _files = on_disk(world.dir.join("pg"));
        let database = Database::new(world).await;
        let postern = world.stopped_postern(&[Office::CONFIG, UNMETERED, Database::FLEET].concat());
        measure(world, postern, Some(database.id())).await;
    });
}
