//! Which S3 operation a request is, and which keys it touches.
//!
//! Only what is listed here is known. A subresource such as `?acl` or `?policy` is no operation.

mod deletion;
#[cfg(test)]
mod tests;

use http::request::Parts;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::Facts;
use crate::domain::{Bucket, Code, Host, Origin, Refusal};

/// For the one body that is read: the list of up to a thousand objects to delete.
pub const BODY_LIMIT: usize = 2 << 20;
pub const MAX_KEY: usize = 1024;
/// For a request to the bucket that is no known operation. No config can give one this name.
const OTHER: &str = "(other)";
pub const OPERATIONS: [&str; 6] =
    ["getObject", "putObject", "deleteObject", "listObjects", "headBucket", OTHER];
const LISTING: &[&str] = &[
    "list-type",
    "prefix",
    "delimiter",
    "encoding-type",
    "max-keys",
    "marker",
    "continuation-token",
    "start-after",
    "fetch-owner",
    "uploads",
    "max-uploads",
    "key-marker",
    "upload-id-marker",
    "versions",
    "version-id-marker",
];
const LISTING_PARTS: &[&str] = &["uploadId", "max-parts", "part-number-marker"];
const READING: &[&str] = &["versionId", "partNumber", "tagging", "attributes"];
/// What a signature puts in the query, in lower case. Other `x-amz-` names there act as headers.
const SIGNING: &[&str] = &[
    "x-id",
    "x-postern-bound",
    "x-amz-algorithm",
    "x-amz-content-sha256",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-security-token",
    "x-amz-signature",
    "x-amz-signedheaders",
    "x-amz-sdk-checksum-algorithm",
    "awsaccesskeyid",
    "expires",
    "signature",
    "content-type",
];
/// Parts of the names of headers that publish an object, lock it, or reach other keys. The last
/// three are extensions of servers other than Amazon's.
const FORBIDDEN_HEADERS: &[&str] = &[
    "-acl",
    "-grant-",
    "-object-lock-",
    "-bypass-governance",
    "-website-redirect",
    "-copy-source",
    "-rename-source",
    "snowball",
    "x-minio-",
    "seaweed",
];
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";

/// The keys that a request reads, writes, deletes or copies from, or the prefix that it lists.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub keys: Vec<String>,
    /// It reads one object to write another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub copies: bool,
}

/// One of [`OPERATIONS`], or `None` for a request to another bucket.
pub fn operation(bucket: &Bucket, facts: &Facts) -> Option<&'static str> {
    let key = key_of(bucket, &facts.origin, facts.target.path())?;
    let parse = || parse_operation(&facts.method, &key, facts.target.query().unwrap_or(""));
    Some(facts.s3_operation.or_else(parse).unwrap_or(OTHER))
}

fn parse_operation(method: &Method, key: &str, query: &str) -> Option<&'static str> {
    // Some servers split a query at a semicolon too.
    let query = Some(query).filter(|query| !query.contains(';'))?;
    let is_neutral = |name: &str| {
        SIGNING.iter().any(|known| name.eq_ignore_ascii_case(known))
            || ["response-", "x-amz-checksum-"].iter().any(|start| name.starts_with(start))
    };
    let names: Vec<_> = pairs(query).map(|it| it.0).filter(|name| !is_neutral(name)).collect();
    let only = |known: &[&str]| names.iter().all(|name| known.contains(&name.as_str()));
    let has = |name: &str| names.iter().any(|other| other == name);
    // Without its id, or with more, a server may take the call for a plain one on the object.
    let is_on_upload = |known: &[&str]| only(known) && names_an_upload(query);
    Some(match (method.as_str(), key.is_empty()) {
        ("GET", true) if only(LISTING) => "listObjects",
        ("GET", true) if only(&["location"]) => "headBucket",
        ("HEAD", true) if only(&[]) => "headBucket",
        ("POST", true) if has("delete") && only(&["delete"]) => "deleteObject",
        (_, true) => return None,
        ("POST", _) if has("uploads") && only(&["uploads"]) => "putObject",
        ("PUT", _) if is_on_upload(&["uploadId", "partNumber"]) => "putObject",
        ("GET", _) if is_on_upload(LISTING_PARTS) => "putObject",
        ("POST" | "DELETE", _) if is_on_upload(&["uploadId"]) => "putObject",
        ("GET" | "HEAD", _) if only(READING) => "getObject",
        ("PUT", _) if only(&[]) => "putObject",
        ("DELETE", _) if only(&["versionId"]) => "deleteObject",
        _ => return None,
    })
}

fn names_an_upload(query: &str) -> bool {
    let mut ids = pairs(query).filter(|(name, _)| name == "uploadId").peekable();
    ids.peek().is_some() && ids.all(|(_, id)| !id.is_empty() && is_plain(&id))
}

/// `None` asks for the rest of the body.
pub fn read(
    bucket: &Bucket,
    origin: &Origin,
    head: &Parts,
    body: &[u8],
    complete: bool,
) -> Result<Option<Access>, Refusal> {
    check_headers(bucket, &head.headers)?;
    let key = key_of(bucket, origin, head.uri.path()).ok_or_else(elsewhere)?;
    let query = head.uri.query().unwrap_or("");
    let values = |wanted| pairs(query).filter(move |it| it.0 == wanted).map(|it| it.1);
    let mut keys = match head.method {
        _ if !key.is_empty() => vec![key],
        Method::POST => match deletion::read(&head.headers, body, complete)? {
            Some(keys) => keys,
            None => return Ok(None),
        },
        Method::GET if values("prefix").next().is_some() => values("prefix").collect(),
        Method::GET if values("location").next().is_none() => vec![String::new()],
        _ => Vec::new(),
    };
    let sources = head.headers.get_all("x-amz-copy-source");
    for source in &sources {
        keys.push(source.to_str().ok().and_then(|it| copied(bucket, it)).ok_or_else(elsewhere)?);
    }
    if keys.iter().any(|key| key.len() > MAX_KEY) {
        return Err(Refusal::bad_request(format!("a key has at most {MAX_KEY} bytes")));
    }
    Ok(Some(Access { keys, copies: sources.iter().next().is_some() }))
}

/// `may_read` says whether the session holds `getObject`.
pub fn check(access: &Access, prefixes: &[String], may_read: bool) -> Result<(), Refusal> {
    if access.copies && !may_read {
        return Err(Refusal::new(Code::NotAllowed, "a copy reads its source")
            .fix("grant the service's `getObject` too"));
    }
    let is_own =
        |key: &&String| is_plain(key) && prefixes.iter().any(|prefix| key.starts_with(prefix));
    match access.keys.iter().find(|key| !is_own(key)) {
        Some(key) => Err(Refusal::new(
            Code::NotAllowed,
            format!("{key:?} is outside this session's part of the bucket"),
        )
        .fix(match prefixes.join("` or `") {
            _ if prefixes.is_empty() => "give the session the `vars` that its prefixes need".into(),
            any => format!("use a key that starts with `{any}`, with no `.` or `..` in it"),
        })),
        None => Ok(()),
    }
}

/// Some S3 servers keep objects as files and resolve `..`, and some decode a key twice.
fn is_plain(key: &str) -> bool {
    let twice = percent_decode_str(key).decode_utf8_lossy();
    !twice.contains('\0') && twice.split(['/', '\\']).all(|part| !matches!(part.trim(), "." | ".."))
}

fn check_headers(bucket: &Bucket, headers: &HeaderMap) -> Result<(), Refusal> {
    for (name, value) in headers {
        let is_harmless = name.as_str().starts_with("x-amz-copy-source")
            || (name == "x-amz-acl"
                && (value == "private" || value == "bucket-owner-full-control"))
            || (name.as_str().starts_with("x-amz-meta-") && !name.as_str().contains("snowball"));
        let dashed = name.as_str().replace('_', "-");
        if !is_harmless && FORBIDDEN_HEADERS.iter().any(|part| dashed.contains(part)) {
            let message = format!("`{dashed:.64}` could reach beyond this session's own objects");
            return Err(Refusal::new(Code::NotAllowed, message).fix("leave that header out"));
        }
        if dashed == KMS_KEY && !is_own_kms_key(bucket, value.as_bytes()) {
            let message = "the request names a KMS key that could be an outsider's";
            let fix = "name the key by its id or alias, or add its ARN to the service's `kms_keys`";
            return Err(Refusal::new(Code::NotAllowed, message).fix(fix));
        }
    }
    Ok(())
}

/// A key's owner sees each request's encryption context, and can lock its objects away. Only an ARN
/// can name a key in another account.
fn is_own_kms_key(bucket: &Bucket, key: &[u8]) -> bool {
    key.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_/".contains(byte))
        || bucket.kms_keys.iter().any(|own| own.as_bytes() == key)
}

/// Empty for the bucket itself.
fn key_of(bucket: &Bucket, origin: &Origin, path: &str) -> Option<String> {
    let path = decode(path.strip_prefix('/')?)?;
    let is_in_host =
        |name: &str| name.strip_prefix(&bucket.name).is_some_and(|rest| rest.starts_with('.'));
    let is_path_style = bucket.path_style && origin.host == bucket.endpoint.host;
    if !is_path_style && matches!(&origin.host, Host::Name(name) if is_in_host(name.as_str())) {
        return Some(path);
    }
    let (name, key) = path.split_once('/').unwrap_or((&path, ""));
    (name == bucket.name).then(|| key.to_owned())
}

fn copied(bucket: &Bucket, source: &str) -> Option<String> {
    let (path, version) = source.split_once("?versionId=").unwrap_or((source, ""));
    // Servers differ on whether these end the key.
    let is_clear = !path.contains(['?', '#']) && is_plain(version);
    let path = decode(path.strip_prefix('/').unwrap_or(path)).filter(|_| is_clear)?;
    Some(path.strip_prefix(&bucket.name)?.strip_prefix('/')?.to_owned())
}

fn decode(text: &str) -> Option<String> {
    percent_decode_str(text).decode_utf8().ok().map(Into::into)
}

fn pairs(query: &str) -> impl Iterator<Item = (String, String)> {
    form_urlencoded::parse(query.as_bytes()).into_owned()
}

fn elsewhere() -> Refusal {
    Refusal::new(Code::NotAllowed, "the request names no key in the service's bucket")
}
