//! Every call of the OpenAPI document, made with every kind of token.

use std::collections::BTreeSet;

use super::tokens::{call, issue};
use crate::support::*;

const ROLES: [&str; 4] = ["viewer", "approver", "orchestrator", "admin"];
const ALL: &[&str] = &ROLES;
const MANAGERS: &[&str] = &["orchestrator", "admin"];
const APPROVERS: &[&str] = &["approver", "admin"];
const ADMIN: &[&str] = &["admin"];

/// What a token that has the role gets, if it is held to a pool.
#[derive(Clone, Copy, PartialEq)]
enum Held {
    /// 403, whichever the pool.
    Refused,
    /// The call works for the pool `acme`. For another it gets this status.
    Others(u16),
    /// The call works for any pool, and only `acme` finds itself in the response.
    Filtered,
}
use Held::{Filtered, Others, Refused};

/// The operation; its method, target and body; the roles that may call it; their status.
///
/// Each word in capitals is replaced by something of the pool `acme` that is made for the one call.
type Row = (&'static str, &'static str, &'static [&'static str], u16, Held);

#[rustfmt::skip]
const TABLE: &[Row] = &[
    ("createSession", r#"POST /v1/sessions {"profile":"default","pool":"acme"}"#, MANAGERS, 201, Others(403)),
    ("listSessions", "GET /v1/sessions", ALL, 200, Filtered),
    ("listSessions", "GET /v1/sessions?pool=acme", ALL, 200, Others(403)),
    ("listSessions", "GET /v1/sessions?search=acme&order=spend", ALL, 200, Filtered),
    ("getSession", "GET /v1/sessions/SESSION", ALL, 200, Others(404)),
    ("getCredentials", "GET /v1/sessions/SESSION/env", MANAGERS, 200, Others(404)),
    ("exportSession", "GET /v1/sessions/SESSION/har", ADMIN, 200, Others(404)),
    ("readConversation", "GET /v1/sessions/SESSION/conversation", ADMIN, 200, Others(404)),
    ("updateSession", r#"PATCH /v1/sessions/SESSION {"budget_usd":1}"#, MANAGERS, 200, Others(404)),
    ("rotateToken", "POST /v1/sessions/SESSION/rotate", MANAGERS, 200, Others(404)),
    ("keepAlive", "POST /v1/sessions/SESSION/keepalive", MANAGERS, 200, Others(404)),
    ("endSession", "DELETE /v1/sessions/SESSION", MANAGERS, 200, Others(404)),
    ("endSessions", "DELETE /v1/sessions?pool=acme&label=name=SESSION", MANAGERS, 200, Others(403)),
    ("endSessions", "DELETE /v1/sessions?label=name=SESSION", MANAGERS, 200, Others(200)),
    ("putWatcher", r#"PUT /v1/watchers/NAME {"running":[],"stopped":[]}"#, MANAGERS, 200, Refused),
    ("createGrant", r#"POST /v1/sessions/SESSION/grants {"allow":"a.extra.test"}"#, MANAGERS, 201, Others(404)),
    ("listGrants", "GET /v1/sessions/SESSION/grants", ALL, 200, Others(404)),
    ("revokeGrant", "DELETE /v1/sessions/SESSION/grants/GRANT", MANAGERS, 200, Others(404)),
    ("listApprovals", "GET /v1/approvals", ALL, 200, Filtered),
    ("listApprovals", "GET /v1/approvals?session=acme-busy", ALL, 200, Filtered),
    ("listApprovals", "GET /v1/approvals?pool=acme", ALL, 200, Others(403)),
    ("getApproval", "GET /v1/approvals/APPROVAL", ALL, 200, Others(404)),
    ("decideApproval", r#"POST /v1/approvals/APPROVAL {"decision":"session"}"#, APPROVERS, 200, Others(404)),
    ("listPools", "GET /v1/pools", ALL, 200, Filtered),
    ("getPool", "GET /v1/pools/acme", ALL, 200, Others(404)),
    ("putPool", r#"PUT /v1/pools/acme {"budget_usd":99}"#, MANAGERS, 200, Refused),
    ("deletePool", "DELETE /v1/pools/POOL", MANAGERS, 200, Refused),
    ("listEvents", "GET /v1/events", ALL, 200, Filtered),
    ("listEvents", "GET /v1/events?session=acme-busy", ALL, 200, Filtered),
    ("listEvents", "GET /v1/events?pool=acme", ALL, 200, Others(403)),
    ("readLedger", "GET /v1/usage", ALL, 200, Filtered),
    ("readLedger", "GET /v1/usage?pool=acme", ALL, 200, Others(403)),
    ("reportUsage", "GET /v1/usage/report?by=pool", ALL, 200, Filtered),
    ("reportUsage", "GET /v1/usage/report?by=pool&session=acme-busy", ALL, 200, Filtered),
    ("reportUsage", "GET /v1/usage/report?pool=acme", ALL, 200, Others(403)),
    ("followAudit", "GET /v1/audit", ALL, 200, Filtered),
    ("followAudit", "GET /v1/audit?session=acme-busy", ALL, 200, Filtered),
    ("followAudit", "GET /v1/audit?pool=acme", ALL, 200, Others(403)),
    ("listDecisions", "GET /v1/decisions", ALL, 200, Filtered),
    ("listDecisions", "GET /v1/decisions?search=ACME-busy", ALL, 200, Filtered),
    ("listDecisions", "GET /v1/decisions?pool=acme", ALL, 200, Others(403)),
    ("listRefusedHosts", "GET /v1/refused", ALL, 200, Filtered),
    ("getPriceTable", "GET /v1/prices", ALL, 200, Refused),
    ("getStatus", "GET /v1/status", ALL, 200, Refused),
    ("getHistory", "GET /v1/history", ALL, 200, Refused),
    ("checkSecrets", "GET /v1/secrets", ADMIN, 200, Refused),
    ("reload", "POST /v1/reload", ADMIN, 200, Refused),
    ("createToken", r#"POST /v1/tokens {"name":"NAME","role":"viewer","pool":"acme"}"#, ADMIN, 201, Others(403)),
    ("createToken", r#"POST /v1/tokens {"name":"NAME","role":"viewer"}"#, ADMIN, 201, Refused),
    ("listTokens", "GET /v1/tokens?limit=1000", ADMIN, 200, Filtered),
    ("listTokens", "GET /v1/tokens?pool=acme", ADMIN, 200, Others(403)),
    ("revokeToken", "DELETE /v1/tokens/TOKEN", ADMIN, 200, Others(404)),
    ("putLogin", r#"PUT /v1/logins/mail/NAME {"refresh_token":"t"}"#, MANAGERS, 200, Refused),
    ("listLogins", "GET /v1/logins", ALL, 200, Refused),
    ("deleteLogin", "DELETE /v1/logins/mail/ACCOUNT", MANAGERS, 200, Refused),
    ("whoami", "GET /v1/whoami", ALL, 200, Others(200)),
];

pub fn config() -> String {
    let ceilings = r#"[profile.default]
        grantable = { allow = ["**.extra.test", "**.customer.example"], services = ["anthropic"], repos = ["acme/*"] }
        ask = { allow = ["**.ask.test"] }
        ask_timeout = "0s""#;
    Office::CONFIG.replace("[profile.default]", ceilings) + MAIL
}

const MAIL: &str = r#"
    [service.mail]
    hosts = ["mail.test"]
    oauth2 = { grant = "refresh_token", token_url = "https://mail.test/token", client_id = "app" }
"#;

struct Caller {
    token: String,
    /// `None` if the token is no good.
    role: Option<&'static str>,
    pool: Option<&'static str>,
}

impl Caller {
    fn expects(&self, &(_, _, roles, status, held): &Row) -> u16 {
        match (self.role, self.pool, held) {
            (None, ..) => 401,
            (Some(role), ..) if !roles.contains(&role) => 403,
            (_, Some(_), Refused) => 403,
            (_, Some("globex"), Others(status)) => status,
            _ => status,
        }
    }
}

async fn callers(postern: &Postern, sandbox: &Session) -> Vec<Caller> {
    let revoked = issue(postern, json!({ "name": "revoked", "role": "admin" })).await;
    postern.admin("DELETE", "/v1/tokens/revoked", Value::Null).await.expect(200);
    let read_only = std::fs::read_to_string(postern.dir.join("state/admin-read.token")).unwrap();
    let unnamed = [
        (String::new(), None),
        ("wrong".into(), None),
        (revoked, None),
        (sandbox.token.clone(), None),
        (sandbox.token.replacen("pst_", "psa_", 1), None),
        (read_only.trim().into(), Some("viewer")),
        (postern.admin_token(), Some("admin")),
    ];
    let mut callers = Vec::from(unnamed.map(|(token, role)| Caller { token, role, pool: None }));
    for pool in [None, Some("acme"), Some("globex")] {
        for role in ROLES {
            let name = format!("{}-{role}", pool.unwrap_or("any"));
            let token = issue(postern, json!({ "name": name, "role": role, "pool": pool })).await;
            callers.push(Caller { token, role: Some(role), pool });
        }
    }
    callers
}

/// Opens an approval, and gives its id.
async fn ask(postern: &Postern, session: &Session) -> String {
    let refusal = postern.fetch(session, "http://a.ask.test/").await.expect(403);
    refusal.header("x-postern-approval").unwrap().into()
}

/// Makes what the call names, and gives the call.
async fn prepare(postern: &Postern, line: &str, name: &str) -> String {
    let mut line = line.to_owned();
    if line.contains("SESSION") || line.contains("APPROVAL") {
        let labels = json!({ "name": name });
        let new = json!({ "profile": "default", "id": name, "pool": "acme", "labels": labels });
        let session = postern.session(new).await;
        if line.contains("APPROVAL") {
            line = line.replace("APPROVAL", &ask(postern, &session).await);
        }
    }
    if line.contains("GRANT") {
        let grant = json!({ "id": name, "allow": "b.extra.test" });
        postern.admin("POST", &format!("/v1/sessions/{name}/grants"), grant).await.expect(201);
    }
    if line.contains("ACCOUNT") {
        let path = format!("/v1/logins/mail/{name}");
        postern.admin("PUT", &path, json!({ "refresh_token": "t" })).await.expect(200);
    }
    if line.contains("TOKEN") {
        issue(postern, json!({ "name": name, "role": "viewer", "pool": "acme" })).await;
    }
    if line.contains("POOL") {
        postern
            .admin("PUT", &format!("/v1/pools/{name}"), json!({ "budget_usd": 1 }))
            .await
            .expect(200);
    }
    ["SESSION", "ACCOUNT", "GRANT", "POOL", "TOKEN", "NAME"]
        .iter()
        .fold(line, |line, word| line.replace(word, name))
}

async fn send(postern: &Postern, token: &str, line: &str) -> Reply {
    let words: Vec<_> = line.splitn(3, ' ').collect();
    let body = words.get(2).map_or(Value::Null, |body| body.parse().unwrap());
    call(postern, token, words[0], words[1], body).await
}

/// All that a call could change of what was made for it.
async fn state(postern: &Postern, name: &str) -> Vec<Value> {
    let mut state = Vec::new();
    for path in [
        format!("/v1/sessions/{name}/grants"),
        format!("/v1/approvals?session={name}"),
        format!("/v1/tokens?after={}&limit=1", &name[..name.len() - 1]),
        "/v1/pools".into(),
        format!("/v1/sessions/{name}"),
    ] {
        state.push(postern.admin("GET", &path, Value::Null).await.json());
    }
    if let Some(Value::Object(session)) = state.last_mut() {
        // The request that opened its approval is counted in the background.
        session.retain(|key, _| !["usage", "last_active", "expires_at"].contains(&&**key));
    }
    state
}

/// Gives two pools something of every kind to show, and returns the session of `acme`.
pub async fn populate(postern: &Postern) -> Session {
    let mut sandboxes = Vec::new();
    for pool in ["globex", "acme"] {
        postern
            .admin("PUT", &format!("/v1/pools/{pool}"), json!({ "budget_usd": 9 }))
            .await
            .expect(200);
        let id = format!("{pool}-busy");
        let busy = postern.session(json!({ "profile": "default", "id": id, "pool": pool })).await;
        postern.ask_model(&busy, "test-model").await.expect(200);
        postern.fetch(&busy, &format!("http://{pool}.test/")).await.expect(403);
        postern.audited(json!({ "session": id, "decision": "deny" })).await;
        ask(postern, &busy).await;
        sandboxes.push(busy);
    }
    eventually("the ledger", async || postern.ledger().await.len() == 2).await;
    sandboxes.remove(1)
}

async fn check_every_call(postern: &Postern) {
    let document = send(postern, "", "GET /openapi.json").await.expect(200).json();
    let paths = document["paths"].as_object().unwrap().values();
    let operations: Vec<_> = paths.flat_map(|path| path.as_object().unwrap().values()).collect();
    let id = |operation: &Value| operation["operationId"].as_str().unwrap().to_owned();
    assert_eq!(
        BTreeSet::from_iter(operations.iter().map(|it| id(it))),
        BTreeSet::from_iter(TABLE.iter().map(|row| row.0.to_owned())),
        "each operation needs a row"
    );

    let callers = callers(postern, &populate(postern).await).await;

    for (number, row @ &(operation, line, .., held)) in TABLE.iter().enumerate() {
        let described = operations.iter().find(|it| id(it) == operation).unwrap();
        for (turn, caller) in callers.iter().enumerate() {
            let name = format!("acme-{number}-{turn}-x");
            let line = prepare(postern, line, &name).await;
            let (expected, is_foreign) = (caller.expects(row), caller.pool == Some("globex"));
            let must_not_act = !line.starts_with("GET") && (is_foreign || expected >= 400);
            let before = if must_not_act { Some(state(postern, &name).await) } else { None };
            let reply = send(postern, &caller.token, &line).await;
            let text = reply.text();
            let what = format!("{line} as {:?} of {:?}: {text}", caller.role, caller.pool);

            assert_eq!(reply.status, expected, "{what}");
            assert!(
                described["responses"][expected.to_string()].is_object(),
                "undescribed: {what}"
            );
            if let Some(before) = before {
                assert_eq!(before, state(postern, &name).await, "{what}");
            }
            if !MANAGERS.contains(&caller.role.unwrap_or_default()) {
                assert!(!text.contains("pst_") && !text.contains("psa_"), "{what}");
            }
            match (caller.pool, expected) {
                (Some("globex"), 404) => {
                    let unknown = |it: &str| it.replace("acme", "none").replace("a-", "b-");
                    let absent = send(postern, &caller.token, &unknown(&line)).await;
                    assert_eq!(unknown(&text), absent.text(), "{what}");
                }
                (Some("globex"), _) => assert!(!text.contains("acme"), "{what}"),
                (Some(_), _) => assert!(!text.contains("globex"), "{what}"),
                (None, _) => {}
            }
            if held == Filtered && expected == 200 && !is_foreign {
                assert!(text.contains("acme"), "{what}");
            }
        }
    }
}

const TIME_LIMIT: std::time::Duration = std::time::Duration::from_secs(600);

#[test]
fn every_call_takes_only_its_roles_and_keeps_to_the_tokens_pool() {
    in_world_for(TIME_LIMIT, async |world| {
        let _office = Office::new(world).await;
        check_every_call(&world.postern(&config()).await).await;
    });
}

#[test]
fn every_call_does_the_same_on_postgresql() {
    in_world_for(TIME_LIMIT, async |world| {
        let (_office, _database) = (Office::new(world).await, Database::new(world).await);
        check_every_call(&world.postern(&(config() + Database::FLEET)).await).await;
    });
}
