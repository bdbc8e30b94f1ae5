//! The secret and its expiry in what a command printed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::credential::google;
use crate::domain::Secret;
use crate::vault::{Unavailable, local};

const TOKEN_FIELDS: [&str; 3] = ["token", "access_token", "accessToken"];
/// In seconds or milliseconds since 1970, or by RFC 3339.
const EXPIRY_FIELDS: [&str; 4] = ["expires_at", "expires_on", "token_expiry", "Expiration"];
/// As seconds this is the year 5138, and as milliseconds 1973.
const FIRST_IN_MILLIS: Duration = Duration::from_secs(100_000_000_000);
/// `gcloud auth print-access-token` gives no expiry, and its token may be near the end of its hour.
const GOOGLE_LIFETIME: Duration = Duration::from_secs(180);
/// Anything later is taken for this, so that no sum overflows.
const LONGEST: Duration = Duration::from_secs(366 * 86_400);

#[derive(Debug, Clone)]
pub struct CommandOutput {
    pub secret: Secret,
    pub expires: Option<SystemTime>,
}

impl CommandOutput {
    /// Errors never quote the output.
    pub fn read(
        printed: &[u8],
        expires_in: Option<Duration>,
        now: SystemTime,
    ) -> Result<Self, Unavailable> {
        let whole = local::decode(printed).map_err(|why| why.about("its output"))?;
        let text = whole.expose();
        let (secret, stated) = match serde_json::from_str::<Value>(text) {
            Ok(json) if json.is_object() => {
                // As `gcloud config config-helper` nests it.
                let fields = json.get("credential").filter(|it| it.is_object()).unwrap_or(&json);
                let token = TOKEN_FIELDS.iter().find_map(|name| fields.get(name)?.as_str());
                (token.map_or(Ok(whole.clone()), local::trim)?, lifetime(fields, now)?)
            }
            _ if text.contains("-----BEGIN ") => (whole.clone(), None),
            // `pass` keeps notes below the password.
            _ => (local::trim(text.lines().next().unwrap_or_default())?, None),
        };
        let is_googles = google::is_access_token(&secret);
        match stated.into_iter().chain(expires_in).min().or(is_googles.then_some(GOOGLE_LIFETIME)) {
            Some(Duration::ZERO) => Err(Unavailable::Outage("its token has expired".into())),
            lifetime => Ok(Self { secret, expires: lifetime.map(|it| now + it.min(LONGEST)) }),
        }
    }
}

fn lifetime(fields: &Value, now: SystemTime) -> Result<Option<Duration>, Unavailable> {
    let seconds = |value: &Value| {
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
        Duration::try_from_secs_f64(number).ok()
    };
    let time_left = |value: &Value| {
        let number = seconds(value).map(|it| if it < FIRST_IN_MILLIS { it } else { it / 1000 });
        let since = number.or_else(|| {
            let time = value.as_str()?.parse::<jiff::Timestamp>().ok()?;
            Some(Duration::from_secs(time.as_second().try_into().unwrap_or(0)))
        });
        let at = UNIX_EPOCH.checked_add(since?)?;
        Some(at.duration_since(now).unwrap_or_default())
    };
    let given = |name: &'static str| Some((name, fields.get(name).filter(|it| !it.is_null())?));
    let (name, lifetime) = match (EXPIRY_FIELDS.into_iter().find_map(given), given("expires_in")) {
        (Some((name, value)), _) => (name, time_left(value)),
        (None, Some((name, value))) => (name, seconds(value)),
        (None, None) => return Ok(None),
    };
    let unreadable = || Unavailable::Withheld(format!("`{name}` in its output is not a time"));
    lifetime.map(Some).ok_or_else(unreadable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tools_output_gives_its_secret_and_lifetime() {
        let now = UNIX_EPOCH + Duration::from_secs(1000);
        let read = |text: &str, most: Option<u64>| {
            let output = CommandOutput::read(text.as_bytes(), most.map(Duration::from_secs), now)?;
            let left = output.expires.map(|at| at.duration_since(now).unwrap().as_secs());
            Ok::<_, Unavailable>((output.secret.expose().to_owned(), left))
        };
        let gcloud =
            r#"{"credential": {"access_token": "k", "token_expiry": "1970-01-01T00:17:40Z"}}"#;
        for (text, most, left) in [
            ("\u{feff}k\r\nlogin: ada\n", None, None),
            ("k", Some(9), Some(9)),
            (r#"{"token": "k", "expires_in": "60"}"#, Some(90), Some(60)),
            (r#"{"accessToken": "k", "expires_on": 1060}"#, Some(9), Some(9)),
            (gcloud, None, Some(60)),
        ] {
            assert_eq!(read(text, most).unwrap(), ("k".into(), left), "{text}");
        }
        assert_eq!(read("ya29.k", None).unwrap().1, Some(180));
        assert_eq!(read("ya29.k", Some(3000)).unwrap().1, Some(3000));
        let (millis, then) = (br#"{"token": "k", "expires_at": 1800000060000}"#, 1_800_000_000);
        let then = UNIX_EPOCH + Duration::from_secs(then);
        let expires = CommandOutput::read(millis, None, then).unwrap().expires;
        assert_eq!(expires, Some(then + Duration::from_secs(60)));
        let keys = "{\"AccessKeyId\": \"a\",\n\"Expiration\": \"1970-01-01T00:17:40+00:00\"}";
        assert_eq!(read(keys, None).unwrap(), (keys.into(), Some(60)));
        let pem = "-----BEGIN PRIVATE KEY-----\nk\n-----END PRIVATE KEY-----";
        assert_eq!(read(pem, None).unwrap().0, pem);
        for text in ["\n", r#"{"token": "canary", "expires_at": 9}"#, r#"{"expires_at": "canary"}"#]
        {
            assert!(!read(text, None).unwrap_err().to_string().contains("canary"), "{text}");
        }
    }
}
