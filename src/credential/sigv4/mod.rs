//! AWS Signature Version 4. The sandbox's SDK signs with placeholder keys, and Postern signs again.

mod chunks;
mod presign;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::SigningOutput;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningInstructions, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderValue, Uri};
use percent_encoding::{AsciiSet, percent_decode_str, percent_encode};

use crate::domain::{Code, Refusal, Secret};
use crate::domain::{form, sha256_hex};
pub use chunks::ChunkSigner;
pub use presign::{BOUND_PARAMETER, Presign, is_bound};

const PAYLOAD_HEADER: &str = "x-amz-content-sha256";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
const SIGNED_CHUNKS: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD";
const IN_QUERY: &AsciiSet = form::RESERVED;
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
const OLD_SIGNATURE_HEADERS: [&str; 4] =
    ["authorization", "x-amz-date", "x-amz-security-token", "x-amz-region-set"];
const KEY_PARAMETERS: [&str; 2] = ["x-amz-credential", "awsaccesskeyid"];
const OLD_SIGNATURE_PARAMETERS: [&str; 11] = [
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-region-set",
    "x-amz-security-token",
    "x-amz-signature",
    "x-amz-signedheaders",
    // Version 2, with which botocore still presigns in the older regions.
    "awsaccesskeyid",
    "expires",
    "signature",
];

#[derive(Debug, Clone)]
pub struct AwsKeys {
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub session_token: Option<Secret>,
    pub expires: Option<SystemTime>,
}

/// Calls `visit` with each access key id, or other credential, that a request claims to be made with.
pub fn claimed_keys(head: &Parts, mut visit: impl FnMut(&[u8])) {
    let before = |text: &str, end: char| text.split(end).next().unwrap_or("").trim().to_owned();
    for value in head.headers.get_all(AUTHORIZATION) {
        let value = String::from_utf8_lossy(value.as_bytes());
        let (scheme, rest) = value.trim().split_once(' ').unwrap_or(("", &value));
        if rest.contains("Credential=") {
            rest.split("Credential=").skip(1).for_each(|it| visit(before(it, '/').as_bytes()));
        } else if scheme == "AWS" {
            visit(before(rest, ':').as_bytes());
        } else if !rest.trim().is_empty() {
            visit(rest.trim().as_bytes());
        }
    }
    for pair in head.uri.query().unwrap_or("").split(['&', ';']) {
        if is_named(pair, &KEY_PARAMETERS) {
            visit(before(&decoded(pair).1, '/').as_bytes());
        }
    }
}

/// Whether [`sign`] must be given the whole body. Only S3 takes a body that it has no hash of.
pub fn needs_body(signing_name: &str) -> bool {
    !is_s3(signing_name)
}

/// Replaces the signature of a request whose URI is a path and whose `Host` is set.
/// If that gives a [`ChunkSigner`], the body must go through it; its length stays the same.
pub fn sign(
    head: &mut Parts,
    body: Option<&[u8]>,
    keys: &AwsKeys,
    region: &str,
    signing_name: &str,
) -> Result<Option<ChunkSigner>, Refusal> {
    RequestSigner { keys, region, name: signing_name, time: SystemTime::now() }.sign(head, body)
}

#[derive(Clone, Copy)]
struct RequestSigner<'a> {
    keys: &'a AwsKeys,
    region: &'a str,
    name: &'a str,
    time: SystemTime,
}

impl RequestSigner<'_> {
    fn sign(self, head: &mut Parts, body: Option<&[u8]>) -> Result<Option<ChunkSigner>, Refusal> {
        for name in OLD_SIGNATURE_HEADERS {
            head.headers.remove(name);
        }
        let target = self.target(&head.uri);
        head.uri = target.parse().map_err(unsignable)?;
        let payload = self.payload(head, body)?;
        if is_s3(self.name) || head.headers.contains_key(PAYLOAD_HEADER) {
            head.headers.insert(PAYLOAD_HEADER, header_value(&payload)?);
        }
        let mut signed = Vec::new();
        for (name, value) in &head.headers {
            let name = name.as_str();
            if name.starts_with("x-amz") || matches!(name, "host" | "content-type" | "content-md5")
            {
                let value = str::from_utf8(value.as_bytes())
                    .map_err(|_| Refusal::bad_request(format!("`{name}` is not UTF-8 text")))?;
                signed.push((name, value));
            }
        }
        let method = head.method.as_str();
        let (added, signature) =
            self.compute(method, &target, signed, &payload, self.settings())?.into_parts();
        for (name, value) in added.into_parts().0.iter().map(|it| (it.name(), it.value())) {
            head.headers.insert(name, header_value(value)?);
        }
        Ok(payload.starts_with(SIGNED_CHUNKS).then(|| ChunkSigner::new(self, signature)))
    }

    /// The path and query to send, without the old signature.
    fn target(self, uri: &Uri) -> String {
        let mut target = uri.path().to_owned();
        if is_s3(self.name) {
            // S3 checks a signature against its own spelling of the key, not the one that it is sent.
            let key: Vec<u8> = percent_decode_str(&target).collect();
            target = percent_encode(&key, IN_PATH).to_string();
        }
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        let is_presigned = pairs.clone().any(|pair| is_named(pair, &KEY_PARAMETERS));
        let kept =
            pairs.filter(|pair| !(is_presigned && is_named(pair, &OLD_SIGNATURE_PARAMETERS)));
        for (place, pair) in kept.enumerate() {
            target.extend([if place == 0 { "?" } else { "&" }, pair]);
        }
        target
    }

    /// What stands for the body in the signature.
    fn payload(self, head: &Parts, body: Option<&[u8]>) -> Result<String, Refusal> {
        let claimed = head.headers.get(PAYLOAD_HEADER).filter(|_| is_s3(self.name));
        let is_known = |claim: &&str| {
            let is_hash = claim.len() == 64 && claim.bytes().all(|byte| byte.is_ascii_hexdigit());
            is_hash
                || matches!(*claim, UNSIGNED | "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
                || matches!(claim.strip_prefix(SIGNED_CHUNKS), Some("" | "-TRAILER"))
        };
        match (claimed, body) {
            (Some(claim), _) => {
                claim.to_str().ok().filter(is_known).map(Into::into).ok_or_else(|| {
                    Refusal::bad_request(format!(
                        "Postern cannot sign this `{PAYLOAD_HEADER}` again"
                    ))
                    .fix("sign with Signature Version 4, not 4A")
                })
            }
            (None, Some(body)) => Ok(sha256_hex(body)),
            (None, None) => Ok(UNSIGNED.to_owned()),
        }
    }

    fn settings(self) -> SigningSettings {
        let mut settings = SigningSettings::default();
        if is_s3(self.name) {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        settings
    }

    fn compute(
        self,
        method: &str,
        target: &str,
        headers: Vec<(&str, &str)>,
        payload: &str,
        settings: SigningSettings,
    ) -> Result<SigningOutput<SigningInstructions>, Refusal> {
        // The library would look for the host in the target, and panic.
        if !headers.iter().any(|(name, _)| *name == "host") {
            return Err(unsignable("it has no `Host`"));
        }
        let AwsKeys { access_key_id, secret_access_key, session_token, .. } = self.keys;
        let token = session_token.as_ref().map(|token| token.expose().to_owned());
        let identity =
            Credentials::new(access_key_id, secret_access_key.expose(), token, None, "postern")
                .into();
        let params = SigningParams::builder().identity(&identity).settings(settings);
        let params = params.region(self.region).name(self.name).time(self.time).build();
        let body = SignableBody::Precomputed(payload.to_owned());
        let request = SignableRequest::new(method, target, headers.into_iter(), body);
        let params = params.map_err(unsignable)?.into();
        aws_sigv4::http_request::sign(request.map_err(unsignable)?, &params).map_err(unsignable)
    }
}

fn is_named(pair: &str, names: &[&str]) -> bool {
    let (name, _) = decoded(pair);
    names.iter().any(|known| name.eq_ignore_ascii_case(known))
}

fn decoded(pair: &str) -> (Cow<'_, str>, Cow<'_, str>) {
    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
    (percent_decode_str(name).decode_utf8_lossy(), percent_decode_str(value).decode_utf8_lossy())
}

fn is_s3(signing_name: &str) -> bool {
    matches!(signing_name, "s3" | "s3express" | "s3-outposts" | "s3-object-lambda")
}

fn header_value(text: &str) -> Result<HeaderValue, Refusal> {
    let mut value = HeaderValue::from_str(text).map_err(|_| {
        Refusal::new(Code::SecretUnavailable, "the service's AWS keys do not fit in a header")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

fn unsignable(why: impl std::fmt::Display) -> Refusal {
    Refusal::bad_request(format!("the request cannot be signed: {why}"))
}
