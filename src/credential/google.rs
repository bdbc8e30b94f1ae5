//! Google's credentials files. No error quotes a value, as any may be a secret.

use std::path::{Path, PathBuf};

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use serde_json::Value;

use crate::domain::{Invalid, Origin, Secret};

pub const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
/// The header that the metadata server and its clients send each other.
pub const METADATA_FLAVOR: (&str, &str) = ("metadata-flavor", "Google");
const STS_URL: &str = "https://sts.googleapis.com/v1/token";
const IMPERSONATION_URL: &str = "service_account_impersonation_url";
const ACCESS_TOKEN_PREFIX: &str = "ya29.";

#[derive(Debug)]
pub struct GoogleCredentials {
    pub grant: GoogleGrant,
    /// Trades the grant's token for a service account's.
    pub impersonation: Option<Impersonation>,
}

#[derive(Debug)]
pub enum GoogleGrant {
    /// As `gcloud auth print-access-token` prints it.
    AccessToken(Secret),
    ServiceAccount {
        token_url: Uri,
        email: String,
        key_id: Option<String>,
        key: Secret,
    },
    User {
        token_url: Uri,
        client_id: String,
        client_secret: Secret,
        refresh_token: Secret,
    },
    /// Workload identity federation.
    External {
        token_url: Uri,
        audience: String,
        subject: SubjectSource,
        subject_type: String,
        /// The member that has the token, if the source gives JSON.
        subject_field: Option<String>,
    },
}

#[derive(Debug)]
pub enum SubjectSource {
    File(PathBuf),
    Url(Uri, HeaderMap),
}

#[derive(Debug)]
pub struct Impersonation {
    pub url: Uri,
    pub delegates: Vec<String>,
}

/// Who wrote the credentials.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Operator,
    /// They came with a session, so they may name no file, and no host but Google's.
    User,
    /// The same holds for a file that a sandbox could have written.
    Sandbox,
}

pub fn is_access_token(secret: &Secret) -> bool {
    secret.expose().starts_with(ACCESS_TOKEN_PREFIX)
}

impl GoogleCredentials {
    pub fn parse(secret: &Secret, author: Author) -> Result<Self, Invalid> {
        if is_access_token(secret) {
            let grant = GoogleGrant::AccessToken(secret.clone());
            return Ok(Self { grant, impersonation: None });
        }
        let json: Value = serde_json::from_str(secret.expose()).map_err(|_| {
            Invalid::new("it is neither the JSON of Google's credentials nor an access token")
        })?;
        let file = Fields { json: &json, author };
        let is_impersonated = json["type"] == "impersonated_service_account";
        let source = if is_impersonated { &json["source_credentials"] } else { &json };
        let grant = Fields { json: source, author }.grant()?;
        if is_impersonated && !source[IMPERSONATION_URL].is_null() {
            return Err(Invalid::new("its `source_credentials` impersonate an account too"));
        }
        if !is_impersonated && json[IMPERSONATION_URL].is_null() {
            return Ok(Self { grant, impersonation: None });
        }
        let delegates = json["delegates"].as_array().into_iter().flatten();
        let delegates = delegates.filter_map(|it| Some(it.as_str()?.to_owned())).collect();
        let url = file.url(IMPERSONATION_URL, None, "iamcredentials")?;
        Ok(Self { grant, impersonation: Some(Impersonation { url, delegates }) })
    }

    /// The file that holds an identity token, which is as secret as the credentials are.
    pub fn subject_file(&self) -> Option<&Path> {
        match &self.grant {
            GoogleGrant::External { subject: SubjectSource::File(path), .. } => Some(path),
            _ => None,
        }
    }
}

struct Fields<'a> {
    json: &'a Value,
    author: Author,
}

impl Fields<'_> {
    fn grant(&self) -> Result<GoogleGrant, Invalid> {
        Ok(match self.json["type"].as_str() {
            Some("service_account") => GoogleGrant::ServiceAccount {
                token_url: self.url("token_uri", Some(TOKEN_URL), "oauth2")?,
                email: self.text("client_email")?,
                key_id: self.text("private_key_id").ok(),
                key: Secret::new(self.text("private_key")?),
            },
            Some("authorized_user") => GoogleGrant::User {
                token_url: self.url("token_uri", Some(TOKEN_URL), "oauth2")?,
                client_id: self.text("client_id")?,
                client_secret: Secret::new(self.text("client_secret")?),
                refresh_token: Secret::new(self.text("refresh_token")?),
            },
            Some("external_account") if self.author == Author::User => {
                return Err(Invalid::new("an `external_account` cannot be given with a session"));
            }
            Some("external_account") if self.author == Author::Sandbox => {
                return Err(Invalid::new(
                    "an `external_account` says what Postern reads and sends, and this one is where a sandbox can write or could before: move it out of the project",
                ));
            }
            Some("external_account") => {
                let source = Fields { json: &self.json["credential_source"], ..*self };
                let format = Fields { json: &source.json["format"], ..*self };
                let is_json = format.json["type"] == "json";
                let field = is_json.then(|| format.text("subject_token_field_name"));
                GoogleGrant::External {
                    token_url: self.googles_url("token_url", Some(STS_URL), "sts")?,
                    audience: self.text("audience")?,
                    subject: source.subject()?,
                    subject_type: self.text("subject_token_type")?,
                    subject_field: field.transpose()?,
                }
            }
            _ => {
                return Err(Invalid::new(
                    "its `type` is not service_account, authorized_user, external_account or impersonated_service_account",
                ));
            }
        })
    }

    fn subject(&self) -> Result<SubjectSource, Invalid> {
        if let Ok(path) = self.text("file") {
            return Ok(SubjectSource::File(path.into()));
        }
        if self.json["url"].is_null() || !self.json["environment_id"].is_null() {
            return Err(Invalid::new(
                "its `credential_source` needs a `file` or a `url`: AWS, programs and certificates are not supported",
            ));
        }
        let header = |(name, value): (&String, &Value)| {
            let mut value = HeaderValue::from_str(value.as_str()?).ok()?;
            value.set_sensitive(true);
            Some((name.parse::<HeaderName>().ok()?, value))
        };
        let headers = self.json["headers"].as_object().into_iter().flatten().map(header);
        let mut all = HeaderMap::new();
        for header in headers {
            (header.and_then(|(name, value)| all.try_append(name, value).ok()))
                .ok_or_else(|| Invalid::new("its `headers` do not fit in a request"))?;
        }
        Ok(SubjectSource::Url(self.any_url("url", None)?, all))
    }

    fn text(&self, key: &str) -> Result<String, Invalid> {
        let text = self.json[key].as_str().filter(|text| !text.is_empty());
        text.map(str::to_owned).ok_or_else(|| Invalid(format!("it has no `{key}`")))
    }

    /// Of Google's API `api`, unless the operator has chosen another server.
    fn url(&self, key: &str, usual: Option<&str>, api: &str) -> Result<Uri, Invalid> {
        match self.author {
            Author::Operator => self.any_url(key, usual),
            Author::User | Author::Sandbox => self.googles_url(key, usual, api),
        }
    }

    fn any_url(&self, key: &str, usual: Option<&str>) -> Result<Uri, Invalid> {
        let text = self.text(key).or_else(|why| usual.map(str::to_owned).ok_or(why))?;
        let is_allowed = |url: &Uri| Origin::of_url(url).is_ok_and(|it| it.is_confidential());
        let url = text.parse().ok().filter(is_allowed);
        url.ok_or_else(|| Invalid(format!("its `{key}` is not an https:// URL")))
    }

    fn googles_url(&self, key: &str, usual: Option<&str>, api: &str) -> Result<Uri, Invalid> {
        let url = self.any_url(key, usual)?;
        match Origin::of_url(&url).is_ok_and(|it| is_host_of(api, &it.host.to_string())) {
            true => Ok(url),
            false => Err(Invalid(format!("its `{key}` is not at {api}.googleapis.com"))),
        }
    }
}

/// Not every name under googleapis.com is Google's own: anybody's bucket has one.
fn is_host_of(api: &str, host: &str) -> bool {
    match Vec::from_iter(host.split('.'))[..] {
        [own, "googleapis", "com"] | [own, _, "rep", "googleapis", "com"] => own == api,
        // Private Service Connect.
        [own, "p", "googleapis", "com"] => own.split_once('-').is_some_and(|it| it.0 == api),
        // In older keys.
        ["accounts", "google", "com"] => api == "oauth2",
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(json: &Value, author: Author) -> Result<GoogleCredentials, Invalid> {
        GoogleCredentials::parse(&Secret::new(json.to_string()), author)
    }

    fn key(token_uri: &str) -> Value {
        json!({
            "type": "service_account", "client_email": "a@b", "private_key": "CANARY",
            "token_uri": token_uri,
        })
    }

    fn external(source: Value) -> Value {
        json!({
            "type": "external_account", "audience": "a", "subject_token_type": "t",
            "credential_source": source,
        })
    }

    #[test]
    fn a_sessions_credentials_name_no_file_and_no_host_but_googles() {
        let impersonated = json!({
            "type": "impersonated_service_account", "source_credentials": key(TOKEN_URL),
            IMPERSONATION_URL: "https://inside.test/",
        });
        for file in [
            key("https://inside.test/token"),
            key("https://notgoogleapis.com/token"),
            key("https://oauth2.storage.googleapis.com/token"),
            key("https://www.googleapis.com/upload/storage/v1/b/theirs/o"),
            key("http://127.0.0.1:8200/"),
            external(json!({ "file": "/etc/shadow" })),
            impersonated,
        ] {
            assert!(parse(&file, Author::Operator).is_ok(), "{file}");
            assert!(parse(&file, Author::User).is_err(), "{file}");
            assert!(parse(&file, Author::Sandbox).is_err(), "{file}");
        }
        for url in [TOKEN_URL, "https://accounts.google.com/o/oauth2/token"] {
            assert!(parse(&key(url), Author::User).is_ok());
        }
    }

    #[test]
    fn an_identity_token_goes_only_to_googles_exchange() {
        for (host, is_googles) in [
            ("sts.googleapis.com", true),
            ("sts.europe-west3.rep.googleapis.com", true),
            ("sts-acme.p.googleapis.com", true),
            ("sts.storage.googleapis.com", false),
            ("sts.googleapis.com.a.test", false),
        ] {
            let mut file = external(json!({ "file": "/token" }));
            file["token_url"] = format!("https://{host}/v1/token").into();
            assert_eq!(parse(&file, Author::Operator).is_ok(), is_googles, "{host}");
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_secret_is_printed() {
        let by_url = json!({ "url": "https://a.test/", "headers": { "Authorization": "CANARY" } });
        for file in [key(TOKEN_URL), external(by_url)] {
            assert!(!format!("{:?}", parse(&file, Author::Operator).unwrap()).contains("CANARY"));
        }
        for (file, cause) in [
            (key("http://CANARY.test/"), "`token_uri` is not an https:// URL"),
            (json!({ "type": "CANARY" }), "its `type` is not"),
            (json!(["CANARY"]), "its `type` is not"),
            (json!({ "type": "authorized_user", "refresh_token": "CANARY" }), "no `client_id`"),
            (external(json!({ "executable": { "command": "CANARY" } })), "a `file` or a `url`"),
        ] {
            let message = parse(&file, Author::Operator).unwrap_err().0;
            assert!(message.contains(cause) && !message.contains("CANARY"), "{message}");
        }
    }
}
