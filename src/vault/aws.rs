//! The standard AWS credential chain, and Secrets Manager.

use std::time::{Duration, SystemTime};

use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::provider::ProvideCredentials;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, Uri};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::{Unavailable, call, field, local, renewal};
use crate::credential::sigv4::{self, AwsKeys};
use crate::domain::{Origin, Secret, Time};
use crate::upstream::Upstream;

pub struct AwsAccount {
    config: OnceCell<SdkConfig>,
    /// The keys that the chain last gave, and when to refresh them.
    keys: Mutex<Option<(AwsKeys, Instant)>>,
    refresh: Duration,
}

impl AwsAccount {
    pub fn new(refresh: Duration) -> Self {
        Self { config: OnceCell::new(), keys: Mutex::new(None), refresh }
    }

    async fn config(&self) -> &SdkConfig {
        let load = || Box::pin(aws_config::load_defaults(BehaviorVersion::latest()));
        self.config.get_or_init(load).await
    }

    pub async fn keys(&self) -> Result<AwsKeys, Unavailable> {
        let mut last = self.keys.lock().await;
        if let Some((keys, due)) = &*last
            && Instant::now() < *due
            && keys.expires.is_none_or(|end| SystemTime::now() < end)
        {
            return Ok(keys.clone());
        }
        // Only the kind of failure is reported: its causes may quote what a provider printed.
        let none = |why: String| Unavailable::Outage(format!("the AWS credential chain: {why}"));
        let chain = self.config().await.credentials_provider();
        let chain = chain.ok_or_else(|| none("it has no providers".into()))?;
        let found = chain.provide_credentials().await.map_err(|why| none(why.to_string()))?;
        let keys = AwsKeys {
            access_key_id: found.access_key_id().to_owned(),
            secret_access_key: Secret::new(found.secret_access_key()),
            session_token: found.session_token().map(Secret::new),
            expires: found.expiry(),
        };
        let wait = keys.expires.map_or(self.refresh, |end| renewal(time_left(end)));
        *last = Some((keys.clone(), Instant::now() + wait));
        Ok(keys)
    }

    pub async fn secret(
        &self,
        upstream: &Upstream,
        id: &str,
        key: Option<&str>,
    ) -> Result<Secret, Unavailable> {
        let response = call(upstream, self.get_secret_value(id).await?).await?;
        let (status, body) = (response.status(), super::json::<Value>(&response));
        if !status.is_success() {
            let body = body.unwrap_or_default();
            let kind = body["__type"].as_str().unwrap_or("").rsplit('#').next().unwrap_or("");
            let message = format!("Secrets Manager responded {status} {}", kind.escape_debug());
            // Throttling comes as a 400 too.
            let definite = ["ResourceNotFound", "AccessDenied", "InvalidRequest", "Decryption"];
            return Err(match definite.iter().any(|start| kind.starts_with(start)) {
                true if kind.starts_with("ResourceNotFound") => Unavailable::Missing(message),
                true => Unavailable::Withheld(message),
                false => Unavailable::Outage(message),
            });
        }
        let body = body?;
        let whole = match body["SecretBinary"].as_str().and_then(|it| STANDARD.decode(it).ok()) {
            Some(bytes) => local::decode(&bytes)?,
            None => field(&body, "SecretString")?,
        };
        let Some(key) = key else { return Ok(whole) };
        let fields = serde_json::from_str(whole.expose())
            .map_err(|_| Unavailable::Withheld("it is not JSON, so it has no keys".into()))?;
        field(&fields, key)
    }

    async fn get_secret_value(&self, id: &str) -> Result<Request<Bytes>, Unavailable> {
        let unusable = |why: &dyn std::fmt::Display| Unavailable::Withheld(why.to_string());
        let config = self.config().await;
        let in_arn = id.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2));
        let region = in_arn.or(config.region().map(AsRef::as_ref));
        let region = region.ok_or_else(|| unusable(&"set AWS_REGION, or give the secret's ARN"))?;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = (std::env::var("AWS_ENDPOINT_URL_SECRETS_MANAGER").ok())
            .or_else(|| config.endpoint_url().map(str::to_owned))
            .unwrap_or_else(|| format!("https://secretsmanager.{region}.{domain}"));
        let url: Uri = url.parse().map_err(|why| unusable(&why))?;
        let origin = Origin::of_url(&url).map_err(|why| unusable(&why))?;
        let (mut head, body) = Request::post(url.path())
            .header(HOST, origin.host_header())
            .header(CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", "secretsmanager.GetSecretValue")
            .body(Bytes::from(json!({ "SecretId": id }).to_string()))?
            .into_parts();
        sigv4::sign(&mut head, Some(&body), &self.keys().await?, region, "secretsmanager")
            .map_err(|why| unusable(&why))?;
        head.uri = url;
        Ok(Request::from_parts(head, body))
    }
}

/// Also takes what `aws iam create-access-key`, `aws sts` and a credential process print.
pub fn parse_keys(secret: &Secret) -> Result<AwsKeys, Unavailable> {
    #[derive(Deserialize)]
    struct Saved {
        #[serde(alias = "AccessKeyId", alias = "aws_access_key_id", alias = "AWS_ACCESS_KEY_ID")]
        access_key_id: String,
        #[serde(alias = "SecretAccessKey", alias = "aws_secret_access_key")]
        #[serde(alias = "AWS_SECRET_ACCESS_KEY")]
        secret_access_key: String,
        #[serde(alias = "SessionToken", alias = "aws_session_token", alias = "AWS_SESSION_TOKEN")]
        session_token: Option<String>,
        #[serde(alias = "Expiration")]
        expiration: Option<Value>,
    }
    let saved = serde_json::from_str::<Value>(secret.expose()).and_then(|all| {
        Saved::deserialize(all.get("AccessKey").or(all.get("Credentials")).unwrap_or(&all))
    });
    let saved = saved.map_err(|_| {
        let form = r#"AWS keys are JSON: {"access_key_id": "…", "secret_access_key": "…"}"#;
        Unavailable::Withheld(form.into())
    })?;
    let end = saved.expiration.and_then(|end| end.as_str()?.parse::<Time>().ok());
    if let Some(end) = end.filter(|end| *end <= Time::now()) {
        return Err(Unavailable::Withheld(format!("the AWS keys expired at {end}")));
    }
    Ok(AwsKeys {
        access_key_id: saved.access_key_id.trim().to_owned(),
        secret_access_key: local::trim(&saved.secret_access_key)?,
        session_token: saved.session_token.and_then(|token| local::trim(&token).ok()),
        expires: end.and_then(|end| SystemTime::now().checked_add(end.since(Time::now()))),
    })
}

pub fn time_left(end: SystemTime) -> Duration {
    end.duration_since(SystemTime::now()).unwrap_or_default()
}
