//! `postern explain`

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;

use crate::cli::terminal::printable;
use crate::cli::{CommandResult, NO, pairs};
use crate::config::{self, Config, DescribedRequest, Explanation};
use crate::domain::{Permission, SessionId};
use crate::policy::{Action, Cost, Details, Policy};

#[derive(clap::Args)]
pub struct Args {
    /// Such as GET. With a URL alone, GET is meant
    method: String,
    url: Option<String>,
    /// The profile to evaluate it under [default: `default`, or the only one]
    #[arg(long, short)]
    profile: Option<String>,
    /// The service whose placeholder the request carries
    #[arg(long)]
    service: Option<String>,
    /// The model that it calls
    #[arg(long)]
    model: Option<String>,
    /// A provider's tool that it asks for
    #[arg(long, value_name = "NAME")]
    provider_tool: Vec<String>,
    /// An MCP tool that it calls
    #[arg(long, value_name = "NAME")]
    mcp_tool: Vec<String>,
    /// A git ref that it moves, such as refs/heads/main
    #[arg(long = "ref", value_name = "REF")]
    refs: Vec<String>,
    /// A GraphQL mutation that it runs
    #[arg(long, value_name = "NAME")]
    mutation: Vec<String>,
    /// The session's id, for a bucket's prefixes
    #[arg(long, value_name = "ID", default_value = "test")]
    session: SessionId,
    /// One of the session's vars
    #[arg(long, value_name = "NAME=VALUE")]
    var: Vec<String>,
    /// One of the session's grants: allow=RULE, service=GLOB, repo=OWNER/NAME or push=REF
    #[arg(long, value_name = "KIND=TEXT")]
    grant: Vec<Permission>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, named: Option<&Path>) -> CommandResult {
        let config = Config::load(Some(&super::existing_config(named)?))?;
        let policy = &config.policy;
        let only = policy.profiles().next().filter(|_| policy.profiles().count() == 1);
        let name = self.profile.as_deref().or(only.map(|profile| &*profile.name));
        let profile = config::profile_named(policy, name.unwrap_or("default"))?;
        let as_json = self.json;
        let request = self.request(policy)?;
        request.check_grants(policy, profile)?;
        let explanation = request.explain(&config, profile);
        let mut out = io::stdout();
        let fields = fields(&explanation, &profile.name);
        if as_json {
            writeln!(
                out,
                "{}",
                serde_json::Value::from_iter(fields.map(|(key, value)| (key, json!(value))))
            )?;
        } else {
            for (key, value) in
                fields.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)))
            {
                writeln!(out, "{key:<10} {}", printable(value))?;
            }
        }
        Ok(if explanation.decision.action.refusal().is_some() { NO } else { ExitCode::SUCCESS })
    }

    fn request(self, policy: &Policy) -> anyhow::Result<DescribedRequest> {
        let mut request = match &self.url {
            Some(url) => DescribedRequest::new(&self.method, url)?,
            None => self.method.parse()?,
        };
        if let Some(name) = &self.service {
            let service =
                policy.service(name).with_context(|| format!("there is no service {name:?}"))?;
            request.facts.credential.placeholder = Some(service.name.clone());
        }
        for (name, value) in pairs(&self.var)? {
            request.vars.insert(name.to_owned(), value.parse()?);
        }
        let details = Details {
            model: self.model,
            provider_tools: self.provider_tool,
            mcp_tools: self.mcp_tool,
            refs: Some(self.refs),
            mutations: Some(self.mutation),
            ..Details::default()
        };
        Ok(DescribedRequest { details, session: self.session, grants: self.grant, ..request })
    }
}

fn fields(explanation: &Explanation, profile: &str) -> [(&'static str, Option<String>); 11] {
    let (decision, refusal) = (&explanation.decision, explanation.decision.action.refusal());
    let operation = decision.operation.as_ref();
    let secret = match (&decision.action, operation) {
        (Action::Refuse(_), _) => None,
        (Action::Swap, _) => Some("put in for the placeholder"),
        (_, Some((service, _))) if service.auth.is_some() => {
            Some("put in only if the request carries the placeholder")
        }
        _ => Some("none"),
    };
    let cost = operation.and_then(|(_, operation)| match operation.cost {
        Cost::Free => None,
        Cost::Metered(_) => Some("metered"),
        Cost::Unmetered => Some("not metered, so refused under a budget"),
    });
    let grants = Vec::from_iter(decision.grants.iter().map(|it| it.permission.to_string()));
    let note = "the body is checked too; what was not given here is taken to be within the limits";
    [
        ("decision", Some(decision.action.as_str().to_owned())),
        ("code", refusal.map(|refusal| refusal.code.to_string())),
        ("profile", Some(profile.to_owned())),
        ("rule", decision.rule.as_ref().map(ToString::to_string)),
        ("grants", Some(grants.join(", ")).filter(|_| !grants.is_empty())),
        (
            "operation",
            operation.map(|(service, operation)| format!("{}.{}", service.name, operation.name)),
        ),
        ("secret", secret.map(str::to_owned)),
        ("cost", cost.map(str::to_owned)),
        ("reason", refusal.map(|refusal| refusal.message.clone())),
        ("fix", refusal.and_then(|refusal| refusal.fix.clone())),
        ("note", (explanation.reads_body && refusal.is_none()).then(|| note.to_owned())),
    ]
}
