//! The login files that agents find in the sandbox. Each holds a placeholder, and no real token.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Map, Value, json};

use super::launch::{access_token, placeholder};
use crate::config::{Agent, Plan};
use crate::domain::Secret;
use crate::session::SessionSnapshot;
use crate::vault::{Key, Vault};

pub struct StandInLogin {
    /// As in the agent's file.
    pub path: &'static str,
    pub content: Value,
}

pub async fn stand_ins(
    snapshot: &SessionSnapshot,
    vault: &Arc<Vault>,
) -> anyhow::Result<Vec<StandInLogin>> {
    let (issued, mut logins) = (snapshot.placeholders(), Vec::new());
    for agent in Agent::all() {
        let Some(login) = &agent.files.key_login else { continue };
        let on_plan = agent.plan.as_ref().and_then(|plan| {
            let service = snapshot.permissions.services().find(|it| plan.is_of(it))?;
            Some((plan, issued.iter().find(|it| it.service.index == service.index)?))
        });
        let content = if let Some((plan, issued)) = on_plan {
            let material = access_token(snapshot, vault, issued).await?;
            let Key::Token(token) = &material.key else { continue };
            plan_login(plan, placeholder(issued), token)
        } else if let Some(issued) = issued.iter().find(|it| agent.takes_key_of(&it.service)) {
            let mut content = json!(login.others);
            content[&login.field] = placeholder(issued).into();
            content
        } else {
            continue;
        };
        logins.push(StandInLogin { path: &login.path, content });
    }
    Ok(logins)
}

fn plan_login(plan: &Plan, placeholder: &str, token: &Secret) -> Value {
    let payload = token.expose().split('.').nth(1).and_then(|it| URL_SAFE_NO_PAD.decode(it).ok());
    let real: Value = payload.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default();
    let claim = |name: &String| Some((name.clone(), real[&plan.claims_under].get(name)?.clone()));
    let mut values: Map<_, _> = plan.claims.iter().filter_map(claim).collect();
    let id_token = [json!({ "alg": "none" }), json!({ &plan.claims_under: values })]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    values.insert("id_token".into(), format!("{}.unsigned", id_token.join(".")).into());
    values.insert("placeholder".into(), placeholder.into());
    let mut login = plan.login.clone();
    fill(&mut login, &values);
    login
}

fn fill(template: &mut Value, values: &Map<String, Value>) {
    if let Some(name) = template.as_str().and_then(|it| it.strip_prefix('{')?.strip_suffix('}')) {
        *template = values.get(name).cloned().unwrap_or_default();
    } else if let Some(members) = template.as_object_mut() {
        members.values_mut().for_each(|member| fill(member, values));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login_for(token: &str) -> Value {
        let plan = Agent::named("codex").unwrap().plan.as_ref().unwrap();
        plan_login(plan, "stand-in", &Secret::new(token))
    }

    #[test]
    fn only_the_listed_claims_are_passed_on() {
        let own = json!({ "chatgpt_account_id": "w-1", "chatgpt_plan_type": "pro" });
        let mut real = json!({ "email": "ada@example.com", "https://api.openai.com/auth": own });
        real["https://api.openai.com/auth"]["user_id"] = "user-1".into();
        let login = login_for(&format!("a.{}.c", URL_SAFE_NO_PAD.encode(real.to_string())));
        let tokens = &login["tokens"];
        assert_eq!([&tokens["access_token"], &tokens["account_id"]], ["stand-in", "w-1"]);
        let payload = tokens["id_token"].as_str().unwrap().split('.').nth(1).unwrap();
        let shown: Value =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).unwrap()).unwrap();
        assert_eq!(shown, json!({ "https://api.openai.com/auth": own }));
    }

    #[test]
    fn a_token_with_no_claims_gives_a_login_with_no_workspace() {
        for token in ["opaque", "a.!.c", "a.W10.c", "a.NDI.c"] {
            assert_eq!(login_for(token)["tokens"]["account_id"], Value::Null, "{token}");
        }
    }
}
