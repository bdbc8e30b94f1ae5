//! The console's files. They hold no data, so they need no token.

use aws_lc_rs::digest::{SHA256, digest};
use axum::Router;
use axum::body::Body;
use axum::response::Html;
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_TYPE;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Problem;
use super::input::read_body;

macro_rules! files {
    ($($file:literal)*) => {
        &[$((concat!("/console/", $file), include_str!(concat!("console/", $file))),)*]
    };
}

const INDEX: &str = include_str!("console/index.html");
const FILES: &[(&str, &str)] = files! {
    "icon.svg"
    "style.css"
    "api.js"
    "budgets.js"
    "chart.js"
    "conversation.js"
    "decisions.js"
    "dialog.js"
    "download.js"
    "events.js"
    "feed.js"
    "filters.js"
    "format.js"
    "grants.js"
    "health.js"
    "icons.js"
    "load.js"
    "main.js"
    "parts.js"
    "report.js"
    "request.js"
    "route.js"
    "shell.js"
    "view.js"
    "pages/approvals.js"
    "pages/events.js"
    "pages/overview.js"
    "pages/pools.js"
    "pages/requests.js"
    "pages/session.js"
    "pages/sessions.js"
    "pages/spend.js"
    "vendor/htm/htm.mjs"
    "vendor/preact/hooks.mjs"
    "vendor/preact/preact.mjs"
};

pub fn router() -> Router {
    let index = Router::new().route("/", get(Html(INDEX)).post(signed_in));
    FILES.iter().fold(index, |router, &(path, content)| {
        let kind = match path.rsplit('.').next() {
            Some("js" | "mjs") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "image/svg+xml",
        };
        router.route(path, get(async move || ([(CONTENT_TYPE, kind)], content)))
    })
}

/// `postern console` posts its token, as a browser would keep an address in its history. The page
/// only gets it back, and the API checks it like any other.
async fn signed_in(body: Body) -> Result<Html<String>, Problem> {
    let form = read_body(body).await?;
    let token =
        form_urlencoded::parse(&form).find(|(name, _)| name == "token").unwrap_or_default().1;
    let token = utf8_percent_encode(&token, NON_ALPHANUMERIC);
    Ok(Html(INDEX.replace("<body>", &format!(r#"<body data-token="{token}">"#))))
}

/// Browsers take an import map only inline, so the content policy must name its hash.
pub fn import_map_hash() -> String {
    let rest = INDEX.split_once(r#"<script type="importmap">"#).unwrap_or_default().1;
    let map = rest.split_once("</script>").unwrap_or_default().0;
    format!("sha256-{}", BASE64_STANDARD.encode(digest(&SHA256, map.as_bytes())))
}
