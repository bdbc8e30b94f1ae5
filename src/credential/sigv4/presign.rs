//! Presigned S3 URLs, marked so that Postern knows the session that they were made for.

use std::time::{Duration, SystemTime};

use aws_lc_rs::{constant_time, hmac};
use aws_sigv4::http_request::SignatureLocation;
use http::Method;
use http::header::AUTHORIZATION;
use http::request::Parts;
use percent_encoding::utf8_percent_encode;

use super::{AwsKeys, IN_PATH, IN_QUERY, RequestSigner, UNSIGNED, decoded};
use crate::domain::{Origin, Refusal};

/// S3 ignores it, but its signature covers it.
pub const BOUND_PARAMETER: &str = "x-postern-bound";
const SIGNATURE_PARAMETER: &str = "X-Amz-Signature";

pub struct Presign<'a> {
    pub method: &'a Method,
    pub origin: &'a Origin,
    /// Not yet percent-encoded.
    pub path: &'a str,
    pub region: &'a str,
    pub time: SystemTime,
    pub lifetime: Duration,
    pub binding: &'a [u8; 32],
}

impl Presign<'_> {
    pub fn escaped_path(&self) -> String {
        utf8_percent_encode(self.path, IN_PATH).to_string()
    }

    pub fn url(&self, keys: &AwsKeys) -> Result<String, Refusal> {
        let path = self.escaped_path();
        // The mark covers the signature's parameters, and the signature covers the mark.
        let mark = mark(self.binding, self.method, self.origin, &path, &self.query(keys, &path)?);
        let target = format!("{path}?{BOUND_PARAMETER}={mark}");
        Ok(format!("{}{target}&{}", self.origin, self.query(keys, &target)?))
    }

    pub(super) fn query(&self, keys: &AwsKeys, target: &str) -> Result<String, Refusal> {
        let signer = RequestSigner { keys, region: self.region, name: "s3", time: self.time };
        let mut settings = signer.settings();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(self.lifetime);
        let (method, host) = (self.method.as_str(), self.origin.host_header());
        let signed = signer.compute(method, target, vec![("host", &host)], UNSIGNED, settings)?;
        let pairs = signed.output().params().iter();
        let pairs = pairs.map(|(name, it)| format!("{name}={}", utf8_percent_encode(it, IN_QUERY)));
        Ok(pairs.collect::<Vec<_>>().join("&"))
    }
}

/// Whether a request is just what [`Presign`] made for the session that has this `binding`.
pub fn is_bound(origin: &Origin, head: &Parts, binding: &[u8; 32]) -> bool {
    let query = head.uri.query().unwrap_or("");
    let Some((_, claimed)) = query.split('&').map(decoded).find(|it| it.0 == BOUND_PARAMETER)
    else {
        return false;
    };
    // Not every server refuses unsigned headers, which could turn an upload into a copy.
    let adds_more = head.headers.keys().any(|name| {
        let name = name.as_str();
        name == AUTHORIZATION || (name.starts_with("x-amz") && name != "x-amz-user-agent")
    });
    let expected = mark(binding, &head.method, origin, head.uri.path(), query);
    !adds_more
        && constant_time::verify_slices_are_equal(expected.as_bytes(), claimed.as_bytes()).is_ok()
}

/// Works on decoded parts, since clients differ in what they escape.
fn mark(binding: &[u8; 32], method: &Method, origin: &Origin, path: &str, query: &str) -> String {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, binding));
    let mut add = |part: &[u8]| {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    };
    add(method.as_str().as_bytes());
    add(origin.to_string().as_bytes());
    add(&percent_encoding::percent_decode_str(path).collect::<Vec<_>>());
    let mut pairs: Vec<_> = query.split('&').map(decoded).collect();
    pairs.sort();
    for (name, value) in pairs {
        if name != BOUND_PARAMETER && name != SIGNATURE_PARAMETER {
            add(name.as_bytes());
            add(value.as_bytes());
        }
    }
    hex::encode(&context.sign().as_ref()[..16])
}
