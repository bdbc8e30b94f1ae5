//! `postern presets`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use serde_json::Value;

use crate::cli::{CommandResult, terminal};
use crate::config::{self, Config};
use crate::policy::Cost;

#[derive(clap::Args)]
pub struct Args {
    /// A preset, such as github, or a list, such as @pypi
    name: Option<String>,
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> CommandResult {
        let rows = match self.name.as_deref().map(|name| (name, name.strip_prefix('@'))) {
            None => overview()?,
            Some((_, Some(list))) => {
                let rules = config::lists()
                    .get(list)
                    .context("there is no such list: see `postern presets`")?;
                ["rule"]
                    .into_iter()
                    .chain(rules.iter().map(String::as_str))
                    .map(|rule| vec![rule.to_owned()])
                    .collect()
            }
            Some((preset, None)) => operations(preset)?,
        };
        let mut out = io::stdout();
        if !self.json {
            terminal::table(&mut out, &rows)?;
            return Ok(ExitCode::SUCCESS);
        }
        for row in &rows[1..] {
            writeln!(
                out,
                "{}",
                Value::from_iter(rows[0].iter().cloned().zip(row.iter().cloned()))
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn overview() -> anyhow::Result<Vec<Vec<String>>> {
    let mut rows = vec![["name", "variable", "hosts"].map(String::from).to_vec()];
    for name in config::preset_names() {
        let service = Config::sample_of_preset(name)?;
        let hosts: Vec<String> = service.sites.iter().map(|site| site.host.to_string()).collect();
        rows.push(vec![
            name.to_owned(),
            service.env.first().cloned().unwrap_or_default(),
            hosts.join(" "),
        ]);
    }
    for (name, rules) in config::lists() {
        let mut hosts: Vec<&str> =
            rules.iter().filter_map(|rule| rule.split([' ', '/']).nth(1)).collect();
        hosts.dedup();
        rows.push(vec![format!("@{name}"), String::new(), hosts.join(" ")]);
    }
    Ok(rows)
}

fn operations(preset: &str) -> anyhow::Result<Vec<Vec<String>>> {
    let mut rows = vec![["operation", "granted", "cost", "request"].map(String::from).to_vec()];
    for operation in &Config::sample_of_preset(preset)?.operations {
        let cost = match operation.cost {
            Cost::Free => "free",
            Cost::Metered(_) => "metered",
            Cost::Unmetered => "unmetered",
        };
        let mut request = operation.to_string();
        if let Some(mutations) = operation.mutations.as_ref().filter(|names| !names.0.is_empty()) {
            request += &format!(" ({})", mutations.0.join(" "));
        }
        let granted = if operation.everyday { "everyday" } else { "by name" };
        rows.push(vec![operation.name.to_string(), granted.into(), cost.into(), request]);
    }
    Ok(rows)
}
