//! Installation tokens of a GitHub App, narrowed to a session's repositories.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, Uri};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::source::FetchedSecret;
use super::{Unavailable, call, field};
use crate::domain::{Secret, SecretRef, Time};
use crate::policy::glob;
use crate::upstream::Upstream;

const USUAL_LIFETIME: Duration = Duration::from_secs(3600);
/// GitHub narrows a token to no more.
const MAX_REPOS: usize = 500;
const PAGE: usize = 100;
const MAX_PAGES: usize = 50;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Installation {
    pub api_url: Uri,
    pub app_id: String,
    pub id: String,
    pub private_key: SecretRef<String>,
    pub permissions: BTreeMap<String, String>,
    /// Lists of `owner/name` globs in lower case, each with its own exclusions. The token reaches what
    /// any of them has. Without them, all of the installation's.
    pub repos: Option<Vec<Vec<String>>>,
}

impl Installation {
    pub async fn token(
        &self,
        upstream: &Upstream,
        key: &Secret,
    ) -> Result<FetchedSecret, Unavailable> {
        let (requested_at, jwt) = (SystemTime::now(), self.jwt(key)?);
        let body = self.narrowed(upstream, &jwt).await?;
        let end = body["expires_at"].as_str().and_then(|text| text.parse::<Time>().ok());
        let lifetime = end.map_or(USUAL_LIFETIME, |end| end.since(Time::now()));
        Ok(FetchedSecret::token(field(&body, "token")?)?.lasting(requested_at, lifetime))
    }

    async fn narrowed(&self, upstream: &Upstream, jwt: &Secret) -> Result<Value, Unavailable> {
        let lists =
            self.repos.as_ref().filter(|all| !all.iter().any(|it| glob::lists_all(it, "**")));
        let Some(lists) = lists else { return self.issue(upstream, jwt, None).await };
        let is_wanted =
            |repo: &str| lists.iter().any(|it| glob::is_listed(it, repo, glob::matches_path));
        let globs = &Vec::from_iter(BTreeSet::from_iter(lists.concat()));
        let has_exclusions = globs.iter().any(|glob| glob.starts_with('!'));
        if !has_exclusions && !globs.iter().any(|glob| glob.contains('*')) {
            // GitHub takes names without their owner, and refuses any that it does not have.
            match self.issue(upstream, jwt, Some(globs)).await {
                Ok(body) if full_names(&body).all(|repo| is_wanted(&repo)) => return Ok(body),
                Err(outage @ Unavailable::Outage(_)) => return Err(outage),
                _ => {}
            }
        }
        let whole = self.issue(upstream, jwt, None).await?;
        let (token, mut wanted) = (field(&whole, "token")?, Vec::new());
        for page in 1..=MAX_PAGES {
            let path = format!("installation/repositories?per_page={PAGE}&page={page}");
            let listing = self.call(upstream, &token, &path, None).await?;
            let repos: Vec<_> = full_names(&listing).collect();
            // An installation has one owner.
            let owner = repos.first().and_then(|repo| repo.split('/').next());
            if !has_exclusions && owner.is_some_and(|owner| is_wanted(&format!("{owner}/*"))) {
                return Ok(whole);
            }
            wanted.extend(repos.iter().filter(|repo| is_wanted(repo)).cloned());
            if repos.len() < PAGE {
                break;
            }
        }
        self.issue(upstream, jwt, Some(&wanted)).await
    }

    async fn issue(
        &self,
        upstream: &Upstream,
        jwt: &Secret,
        repos: Option<&[String]>,
    ) -> Result<Value, Unavailable> {
        let mut body = json!({});
        if let Some(repos) = repos {
            // An empty list would be read as no limit.
            if !(1..=MAX_REPOS).contains(&repos.len()) {
                return Err(Unavailable::Withheld(format!(
                    "`git.repos` matches {} of its repositories, and a token takes 1 to {MAX_REPOS}",
                    repos.len()
                )));
            }
            body["repositories"] = repos.iter().filter_map(|it| it.rsplit('/').next()).collect();
        }
        if !self.permissions.is_empty() {
            body["permissions"] = json!(self.permissions);
        }
        let id = utf8_percent_encode(&self.id, NON_ALPHANUMERIC);
        let path = format!("app/installations/{id}/access_tokens");
        self.call(upstream, jwt, &path, Some(body)).await
    }

    async fn call(
        &self,
        upstream: &Upstream,
        bearer: &Secret,
        path: &str,
        body: Option<Value>,
    ) -> Result<Value, Unavailable> {
        let request = Request::builder()
            .method(if body.is_some() { Method::POST } else { Method::GET })
            .uri(format!("{}/{path}", self.api_url.to_string().trim_end_matches('/')))
            .header(AUTHORIZATION, format!("Bearer {}", bearer.expose()))
            .header(ACCEPT, "application/vnd.github+json")
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, "postern")
            .body(body.map(|body| body.to_string()).unwrap_or_default().into())?;
        let response = call(upstream, request).await?;
        let (status, headers) = (response.status(), response.headers());
        let is_throttled = headers.contains_key("retry-after")
            || headers.get("x-ratelimit-remaining").is_some_and(|left| left == "0");
        let hint = match status.as_u16() {
            200..300 => return super::json(&response),
            _ if is_throttled => return Err(Unavailable::Outage("it is rate limited".into())),
            401 => "; check `app_id`, the private key and this machine's clock",
            404 => "; check `installation_id`",
            422 => "; the installation lacks a repository or a permission that was asked for",
            _ => "",
        };
        Err(Unavailable::of_status(status, format!("GitHub responded {status}{hint}")))
    }

    fn jwt(&self, pem: &Secret) -> Result<Secret, Unavailable> {
        let jwt = super::jwt::sign(pem, None, json!({ "iss": self.app_id }));
        jwt.map_err(|why| why.about(&self.private_key))
    }
}

fn full_names(body: &Value) -> impl Iterator<Item = String> {
    let repos = body["repositories"].as_array().into_iter().flatten();
    repos.map(|repo| repo["full_name"].as_str().unwrap_or("").to_ascii_lowercase())
}
