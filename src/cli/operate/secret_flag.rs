//! Reading a secret for a command. Its value is never an argument, which other users could see.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use zeroize::Zeroizing;

use crate::domain::{Secret, SecretRef, Segment};
use crate::vault;

const MAX_INPUT: u64 = 1 << 20;

/// `from` is `env:NAME`, `file:PATH`, or `-` for standard input. No error quotes anything else.
pub async fn read(from: &str) -> Result<Secret> {
    if from == "-" {
        let mut bytes = Zeroizing::new(Vec::new());
        std::io::stdin().take(MAX_INPUT).read_to_end(&mut bytes)?;
        return vault::decode(&bytes).context("cannot use standard input");
    }
    match SecretRef::parse(from, Path::new("")).and_then(|reference| reference.fixed()) {
        Ok(local @ (SecretRef::Env(_) | SecretRef::File { .. })) => {
            Ok(vault::read_local(&local).await?)
        }
        _ => bail!("say where the value is: env:NAME, file:PATH, or - for standard input"),
    }
}

/// The `secrets` of a call, from flags of the form `NAME=FROM`, and the names to remove.
pub async fn session_secrets(given: &[String], removed: &[Segment]) -> Result<Value> {
    let mut secrets = Map::from_iter(removed.iter().map(|name| (name.to_string(), Value::Null)));
    for flag in given {
        let pair = flag.split_once('=').filter(|(name, _)| name.parse::<Segment>().is_ok());
        let (name, from) =
            pair.context("write --secret as NAME=env:VAR, NAME=file:PATH or NAME=-")?;
        let value = read(from).await.context("cannot read a --secret")?;
        let earlier = secrets.insert(name.to_owned(), value.expose().into());
        ensure!(earlier.is_none(), "the secret {name:?} is given twice");
    }
    Ok(secrets.into())
}
