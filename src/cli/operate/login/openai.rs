//! OpenAI's device codes. They are not those of RFC 8628: the polling ends with an authorization
//! code and its PKCE verifier.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode, Uri};
use serde_json::{Value, json};

use super::browser::redeem;
use super::device::{STEP, prompt};
use crate::domain::Origin;
use crate::upstream::Upstream;
use crate::vault::oauth2::{OAuthClient, Tokens, seconds};

/// A `device_url` with this path is OpenAI's.
pub const CODE_PATH: &str = "/api/accounts/deviceauth/usercode";
const POLL_PATH: &str = "/api/accounts/deviceauth/token";
const CODE_LIFETIME: Duration = Duration::from_secs(900);

pub async fn log_in(upstream: &Upstream, client: &OAuthClient, url: &Uri) -> Result<Tokens> {
    let origin = Origin::of_url(url)?;
    let post = async |path: &str, body: &Value| {
        let request = Request::post(format!("{origin}{path}"))
            .extension(client.configured.clone())
            .header(CONTENT_TYPE, "application/json");
        let response = upstream.fetch(request.body(body.to_string().into())?).await?;
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        anyhow::Ok((response.status(), body))
    };
    let text = |body: &Value, key: &str| {
        body[key].as_str().map(str::to_owned).with_context(|| format!("{origin} gave no `{key}`"))
    };

    let (status, offer) = post(CODE_PATH, &json!({ "client_id": client.id })).await?;
    ensure!(status.is_success(), "{url} responded {status}: log in without --device");
    let user_code = text(&offer, "user_code").or_else(|it| text(&offer, "usercode").or(Err(it)))?;
    let poll = json!({ "device_auth_id": text(&offer, "device_auth_id")?, "user_code": user_code });
    prompt(&format!("{origin}/codex/device"), &user_code);

    let interval = seconds(&offer["interval"]).unwrap_or(STEP);
    let end = Instant::now() + CODE_LIFETIME;
    while Instant::now() < end {
        tokio::time::sleep(interval.clamp(Duration::from_secs(1), CODE_LIFETIME)).await;
        match post(POLL_PATH, &poll).await? {
            (StatusCode::FORBIDDEN | StatusCode::NOT_FOUND, _) => {}
            (status, grant) if status.is_success() => {
                let (code, verifier) =
                    (text(&grant, "authorization_code")?, text(&grant, "code_verifier")?);
                let redirect_url = format!("{origin}/deviceauth/callback");
                return redeem(upstream, client, &code, &redirect_url, &verifier).await;
            }
            (status, _) => bail!("the login was refused: {origin} responded {status}"),
        }
    }
    bail!("the code was not entered in time")
}
