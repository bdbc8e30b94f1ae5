//! Google's Application Default Credentials: where they are, and the metadata server.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::time::timeout;

use super::{LOGIN, author_of};
use crate::credential::google::METADATA_FLAVOR;
use crate::upstream::Upstream;
use crate::vault::source::FetchedSecret;
use crate::vault::{Unavailable, json, local};

/// These lead Google's SDKs to a file.
pub const FILE_VARIABLES: [&str; 2] = ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"];
const GCLOUD_FILE: &str = "application_default_credentials.json";
const METADATA_HOST: &str = "metadata.google.internal";
const TOKEN_PATH: &str = "/computeMetadata/v1/instance/service-accounts/default/token";
/// Serverless platforms have a metadata server, and no firmware that says so.
const SERVERLESS: [&str; 3] = ["K_SERVICE", "CLOUD_RUN_JOB", "CLOUD_RUN_WORKER_POOL"];
const TIMEOUT: Duration = Duration::from_secs(8);
const MAX_RESPONSE: usize = 64 << 10;

/// Decided once, so that a file which appears later, perhaps from a sandbox, is never read.
static FOUND: LazyLock<Option<Ambient>> = LazyLock::new(|| {
    let firmware = std::fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default();
    find(|name| std::env::var_os(name), &firmware)
});

#[derive(Debug, PartialEq, Eq)]
enum Ambient {
    File(PathBuf),
    Metadata(String),
}

fn find(variable: impl Fn(&str) -> Option<OsString>, firmware: &str) -> Option<Ambient> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let [named, folder] = FILE_VARIABLES.map(|name| variable(name).map(PathBuf::from));
    let folder = folder.or_else(|| Some(Path::new(&variable("HOME")?).join(".config/gcloud")));
    let of_gcloud = folder.map(|folder| folder.join(GCLOUD_FILE)).filter(|path| path.exists());
    if let Some(path) = named.or(of_gcloud) {
        return Some(Ambient::File(path));
    }
    let is_googles =
        firmware.starts_with("Google") || SERVERLESS.iter().any(|name| variable(name).is_some());
    let host = variable("GCE_METADATA_HOST").map(|host| host.to_string_lossy().into_owned());
    host.or(is_googles.then(|| METADATA_HOST.into())).map(Ambient::Metadata)
}

/// The file that holds them, if they are in one.
pub fn file() -> Option<&'static Path> {
    if let Some(Ambient::File(path)) = &*FOUND { Some(path) } else { None }
}

pub(in crate::vault) async fn token(upstream: &Upstream) -> Result<FetchedSecret, Unavailable> {
    match &*FOUND {
        Some(Ambient::File(path)) => {
            let token =
                async { super::token(upstream, &local::file(path).await?, author_of(path)).await };
            token.await.map_err(|why| why.about(path.display()))
        }
        Some(Ambient::Metadata(host)) => from_metadata(host)
            .await
            .map_err(|why| why.about(format_args!("the metadata server {host}"))),
        None => Err(Unavailable::Withheld(format!(
            "this machine has no credentials for Google: run `{LOGIN}`, or set GOOGLE_APPLICATION_CREDENTIALS"
        ))),
    }
}

/// It has a client of its own, as `Upstream` never dials a link-local address.
async fn from_metadata(host: &str) -> Result<FetchedSecret, Unavailable> {
    let (name, flavor) = METADATA_FLAVOR;
    let request = Request::get(format!("http://{host}{TOKEN_PATH}")).header(name, flavor);
    let (request, asked) = (request.body(Empty::<Bytes>::new())?, SystemTime::now());
    let exchange = async {
        let client = Client::builder(TokioExecutor::new()).build_http();
        let (head, body) = client.request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE).collect().await;
        anyhow::Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
    };
    let response = timeout(TIMEOUT, exchange).await;
    let response = response.unwrap_or_else(|_| Err(anyhow::anyhow!("it sent no response")));
    let response = response.map_err(|why| Unavailable::Outage(format!("{why:#}")))?;
    let status = response.status();
    if response.headers().get(name).is_none_or(|it| it != flavor) {
        return Err(Unavailable::Outage(format!("its {status} response is not Google's")));
    }
    if !status.is_success() {
        let why = format!("it responded {status}; check that this machine has a service account");
        return Err(Unavailable::of_status(status, why));
    }
    FetchedSecret::issued(&json(&response)?, asked)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_comes_first_and_no_metadata_server_is_asked_outside_googles_cloud() {
        let home = tempfile::tempdir().unwrap();
        let found = |set: &[(&str, &str)], firmware| {
            let all = [set, &[("HOME", home.path().to_str().unwrap())]].concat();
            find(|name| Some(all.iter().find(|it| it.0 == name)?.1.into()), firmware)
        };
        let metadata = |host: &str| Some(Ambient::Metadata(host.into()));
        assert_eq!(found(&[(FILE_VARIABLES[0], "")], "ThinkPad"), None);
        assert_eq!(found(&[], "Google Compute Engine\n"), metadata(METADATA_HOST));
        assert_eq!(found(&[("K_SERVICE", "egress")], ""), metadata(METADATA_HOST));
        assert_eq!(found(&[("GCE_METADATA_HOST", "[::1]:80")], ""), metadata("[::1]:80"));

        let folder = home.path().join(".config/gcloud");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(GCLOUD_FILE), "{}").unwrap();
        assert_eq!(found(&[], "Google"), Some(Ambient::File(folder.join(GCLOUD_FILE))));
        assert_eq!(found(&[(FILE_VARIABLES[1], "/nowhere")], ""), None);
        assert_eq!(found(&[(FILE_VARIABLES[0], "/key")], ""), Some(Ambient::File("/key".into())));
    }
}
