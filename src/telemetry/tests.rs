use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::queue::{REFUSALS_PER_SECOND, SESSION_QUOTA, UNAUTHENTICATED_QUOTA};
use super::*;
use crate::domain::{Charge, Origin, RequestId, Time, Tokens, Usd, Via};
use crate::policy::{Details, Facts, Inspector};

fn session(id: &str) -> SessionRecord {
    let labels = [("team".into(), "a\"\n\u{1b}b".into())].into();
    SessionRecord { labels, ..SessionRecord::plain(id) }
}

fn facts(host: &str, target: &str) -> Facts {
    let origin = Origin { host: host.parse().unwrap(), port: 443, tls: true };
    Facts::new(origin, http::Method::POST, target.parse().unwrap())
}

fn record<'a>(facts: &'a Facts, refusal: Option<&'a Refusal>) -> Record<'a> {
    Record {
        time: Time::from_millis(1_800_000_000_123),
        request_id: RequestId::fresh(),
        source: [10, 0, 0, 2].into(),
        via: Via::Transparent,
        subject: Subject::Request(facts),
        decision: if refusal.is_some() { Outcome::Deny } else { Outcome::Allow },
        refusal,
        rule: None,
        grants: &[],
        service: None,
        operation: None,
        status: Some(200),
        bytes_sent: 3,
        bytes_received: 5,
        duration: Duration::from_micros(1500),
        approval: None,
        timings: crate::domain::Measured::NONE,
        response: None,
        error: None,
        charge: None,
    }
}

fn parse(text: &[u8]) -> Vec<Line> {
    text.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn read(path: &Path) -> Vec<Line> {
    parse(&std::fs::read(path).unwrap())
}

fn account(id: &str) -> SessionTelemetry {
    Accounts::new(true).open(&session(id), Instant::now())
}

fn scrape(expose: impl FnOnce(&mut Exposition)) -> String {
    let mut out = Exposition::default();
    expose(&mut out);
    out.into_text()
}

#[test]
fn a_line_gives_back_its_facts_but_not_the_query() {
    let mut sent = facts("[2001:db8::1]", "/v1/\"x\"?key=hunter2");
    sent.credential.placeholder = Some("llm".into());
    sent.inspections =
        vec![(Inspector::Model, Details { model: Some("m".into()), ..Details::default() })];
    let bare =
        Facts { inspections: vec![(Inspector::Mcp, Details::default())], ..facts("a.test", "/") };
    let charge = Charge { model: "m-1".into(), cost_usd: Usd::from_nanos(7), ..Charge::default() };
    let queue = AuditQueue::new();
    queue.push(&account("s"), &Record { charge: Some(&charge), ..record(&sent, None) });
    queue.push(&account("s"), &record(&bare, None));
    let (_, batch) = queue.drain();

    assert!(!String::from_utf8_lossy(&batch).contains("hunter2"));
    let [line, bare] = &parse(&batch)[..] else { panic!("two lines") };
    let facts = line.facts().unwrap();
    assert_eq!((&facts.origin, facts.target.as_str()), (&sent.origin, "/v1/\"x\""));
    assert_eq!(facts.credential.placeholder.as_deref(), Some("llm"));
    assert_eq!(facts.inspections, sent.inspections);
    assert_eq!(line.charged_model.as_deref(), Some("m-1"));
    assert_eq!((line.cost_usd, line.duration_ms), (Some(charge.cost_usd), 1.5));
    assert_eq!(line.labels, session("s").labels);
    assert_eq!(bare.facts().unwrap().inspections, [(Inspector::Mcp, Details::default())]);
}

#[test]
fn a_flood_of_like_refusals_shares_a_line_and_hides_no_other() {
    let (queue, account) = (AuditQueue::new(), account("s"));
    let refusal = Refusal::new(Code::NotAllowed, "no");
    for _ in 0..1000 {
        queue.push(&account, &record(&facts("a.test", "/"), Some(&refusal)));
    }
    queue.push(&account, &record(&facts("a.test", "/other"), Some(&refusal)));
    let lines = parse(&queue.drain().1);

    assert_eq!(lines.len() as u64, REFUSALS_PER_SECOND + 2);
    assert_eq!(lines.iter().map(|line| line.count).sum::<u64>(), 1001);
    assert_eq!(lines.iter().map(|line| line.bytes_sent).sum::<u64>(), 3003);
    assert!(lines.iter().any(|line| line.path.as_deref() == Some("/other")));
    assert!(lines.iter().all(|line| !line.mixed));
}

#[test]
fn clients_without_a_session_are_all_counted_and_cannot_fill_the_disk() {
    let (queue, nobody) = (AuditQueue::new(), SessionTelemetry::default());
    let (refusal, mut log) = (Refusal::new(Code::NoSession, "no"), Vec::new());
    for round in 0..95 {
        for n in 0..10 {
            let facts = facts("a.test", &format!("/{round}/{n}/{}", "a".repeat(10_000)));
            queue.push(&nobody, &record(&facts, Some(&refusal).filter(|_| n % 2 == 0)));
        }
        // It began in the minute before.
        let (time, duration) = (Time::from_millis(1_799_999_991_000), Duration::from_secs(10));
        queue.push(&nobody, &Record { time, duration, ..record(&facts("a.test", "/"), None) });
        log.extend(queue.drain().1);
    }
    queue.flush();
    log.extend(queue.drain().1);
    assert!(log.len() as u64 <= UNAUTHENTICATED_QUOTA + 10_000, "{}", log.len());
    assert_eq!(parse(&log).iter().map(|line| line.count).sum::<u64>(), 95 * 11);

    let (facts, time) = (facts("a.test", "/later"), Time::from_millis(1_800_000_060_123));
    queue.push(&nobody, &Record { time, ..record(&facts, Some(&refusal)) });
    assert_eq!(parse(&queue.drain().1)[0].path.as_deref(), Some("/later"));
}

#[test]
fn nor_can_the_tokens_of_sessions_that_are_over() {
    let (queue, quota) = (AuditQueue::new(), SessionTelemetry::default().quota);
    let (refusal, facts) = (Refusal::new(Code::NoSession, "no"), facts("a.test", "/"));
    for n in 0..100 {
        let mut former = SessionTelemetry::default();
        former.fields = account(&format!("job-{n}")).fields;
        former.fields.extend([b' '; 10_000]);
        former.quota = quota.clone();
        queue.push(&former, &record(&facts, Some(&refusal)));
    }
    queue.flush();
    let log = queue.drain().1;
    assert!(log.len() as u64 <= UNAUTHENTICATED_QUOTA + 10_000, "{}", log.len());
    assert_eq!(parse(&log).iter().map(|line| line.count).sum::<u64>(), 100);
}

#[test]
fn one_session_fills_only_its_own_quota() {
    let (queue, greedy, modest) = (AuditQueue::new(), account("greedy"), account("modest"));
    let refusal = Refusal::new(Code::NotAllowed, "no");
    for n in 0..10_000 {
        queue.push(&greedy, &record(&facts("a.test", &format!("/{n}")), Some(&refusal)));
    }
    assert!(!queue.has_capacity(&greedy.quota) && queue.has_capacity(&modest.quota));
    assert!((queue.bytes() as u64) < SESSION_QUOTA + 4096);

    let lines = parse(&queue.drain().1);
    assert_eq!(lines.iter().map(|line| line.count).sum::<u64>(), 10_000);
    assert!(lines.iter().all(|line| line.mixed == (line.count > 1)));
    assert!(queue.has_capacity(&greedy.quota));
}

#[tokio::test]
async fn a_blocked_pipe_refuses_requests_until_it_is_read_and_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let telemetry = Telemetry::new(AuditSink::File(path.clone()), true).unwrap();
    let (facts, busy) = (facts("a.test", "/"), telemetry.account(&session("busy")));
    (0..1000).for_each(|_| telemetry.record(Some(&busy), &record(&facts, None)));
    while telemetry.audit_up() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let bystander = telemetry.account(&session("s"));
    assert_eq!(
        telemetry.wait_for_capacity(Some(&bystander)).await.unwrap_err().code,
        Code::Overloaded
    );

    let pipe = BufReader::new(std::fs::File::open(&path).unwrap());
    assert_eq!(
        pipe.lines().take(1000).filter(|it| it.as_ref().unwrap().ends_with('}')).count(),
        1000
    );
    assert_eq!(telemetry.wait_for_capacity(Some(&bystander)).await, Ok(()));
}

#[tokio::test]
async fn a_full_disk_keeps_the_lines_until_there_is_space() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("audit");
    std::os::unix::fs::symlink("/dev/full", &path).unwrap();
    let telemetry = Telemetry::new(AuditSink::File(path.clone()), true).unwrap();
    telemetry.record(None, &record(&facts("a.test", "/"), None));
    while telemetry.audit_up() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    std::fs::remove_file(&path).unwrap();
    telemetry.flush().await;
    assert_eq!(read(&path).len(), 1);
    assert!(telemetry.audit_up());
}

#[tokio::test]
async fn the_file_is_private_mends_a_torn_end_and_follows_rotation() {
    let folder = tempfile::tempdir().unwrap();
    let (path, rotated) = (folder.path().join("audit"), folder.path().join("audit.1"));
    std::fs::write(&path, "{\"torn").unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    let telemetry = Telemetry::new(AuditSink::File(path.clone()), true).unwrap();
    telemetry.record(None, &record(&facts("before.test", "/"), None));
    telemetry.flush().await;
    std::fs::rename(&path, &rotated).unwrap();
    telemetry.record(None, &record(&facts("after.test", "/"), None));
    telemetry.flush().await;

    let old = std::fs::read(&rotated).unwrap();
    assert_eq!(
        parse(old.strip_prefix(b"{\"torn\n").unwrap())[0].host.as_deref(),
        Some("before.test")
    );
    assert_eq!(read(&path)[0].host.as_deref(), Some("after.test"));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&rotated), mode(&path)), (0o640, 0o600));
}

#[test]
fn money_adds_up_exactly_across_threads() {
    let telemetry = Telemetry::new(AuditSink::Discard, true).unwrap();
    let account = telemetry.account(&session("s"));
    let tokens = Tokens { output: 2, ..Tokens::default() };
    let charge = Charge { cost_usd: "0.100000001".parse().unwrap(), tokens, ..Charge::default() };
    let facts = facts("a.test", "/");
    let call = || Record { charge: Some(&charge), service: Some("llm"), ..record(&facts, None) };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..101).for_each(|_| telemetry.record(Some(&account), &call())));
        }
    });
    let text = scrape(|out| telemetry.expose(out));
    for line in [
        r#"postern_session_cost_usd_total{session="s",profile="default"} 30.300000303"#,
        r#"postern_cost_usd_total{profile="default",service="llm"} 30.300000303"#,
        r#"postern_session_tokens_total{session="s",profile="default",kind="output"} 606"#,
        r#"postern_bytes_total{profile="default",service="llm",direction="received"} 1515"#,
        r#"postern_request_duration_seconds_count{service="llm"} 303"#,
    ] {
        assert!(text.lines().any(|it| it == line), "{line} is not in\n{text}");
    }
    assert_eq!(telemetry.totals().cost_usd.to_string(), "30.300000303");
}

#[test]
fn series_outlast_a_change_of_profile_and_go_after_their_session() {
    let (accounts, start) = (Accounts::new(true), Instant::now());
    drop(accounts.open(&session("s"), start));
    let strict = accounts.open(&SessionRecord { profile: "strict".into(), ..session("s") }, start);
    let listed = |lingers: u32| {
        let text = scrape(|out| accounts.expose(out, start + session::LINGER * lingers));
        text.matches("postern_session_cost_usd_total{").count()
    };
    assert_eq!([listed(1), listed(2)], [2, 2]);
    drop(strict);
    assert_eq!([listed(3), listed(4)], [2, 0]);
}

#[test]
fn made_up_hosts_add_no_series_and_do_not_push_out_the_most_refused() {
    let telemetry = Telemetry::new(AuditSink::Discard, false).unwrap();
    let account = telemetry.account(&session("s"));
    let refusal = Refusal::new(Code::NotAllowed, "no");
    let refuse = |host: &str| {
        let facts = facts(host, "/");
        telemetry.record(Some(&account), &record(&facts, Some(&refusal)));
    };
    (0..5).for_each(|_| refuse("wanted.test"));
    let before = scrape(|out| telemetry.expose(out));
    (0..3000).for_each(|n| refuse(&format!("h{n}.test")));

    assert_eq!(scrape(|out| telemetry.expose(out)).lines().count(), before.lines().count());
    assert!(!before.contains("postern_session_"));
    let ranked = telemetry.refused_hosts(None);
    assert_eq!((ranked[0].origin.host_header().as_str(), ranked[0].count), ("wanted.test", 5));
    assert!(ranked.len() <= 512);
}
