//! A refusal as an HTTP response, in the error format of the service that the client meant to reach.

use bytes::Bytes;
use http::header::{
    CACHE_CONTROL, CONTENT_TYPE, PROXY_AUTHENTICATE, RETRY_AFTER, WWW_AUTHENTICATE,
};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use serde_json::json;

use super::record::{RecordSubject, RequestRecord};
use super::response::DownstreamBody;
use super::state::ProxyState;
use crate::domain::{Code, ErrorShape, Refusal, Via};
use crate::policy::{Facts, in_protocol};

pub const HEADER: HeaderName = HeaderName::from_static("x-postern-refusal");

/// A request that is refused, with its record.
pub struct Refused {
    pub record: Box<RequestRecord>,
    pub refusal: Refusal,
}

/// The extension of a refusal for a request that the upstream did nothing with. An HTTP/2 client
/// is told so in the same way as Postern was, and then sends it again.
#[derive(Clone, Copy)]
pub struct Declined;

impl Refused {
    pub fn respond(mut self, proxy: &ProxyState) -> Response<DownstreamBody> {
        respond(proxy, &mut self.record, self.refusal).map(DownstreamBody::Whole)
    }

    /// The client reads `told`, and only the record has the reason.
    pub fn respond_as(mut self, proxy: &ProxyState, told: Refusal) -> Response<DownstreamBody> {
        let response = respond(proxy, &mut self.record, told);
        self.record_only();
        response.map(DownstreamBody::Whole)
    }

    /// With another status than its code's.
    pub fn respond_with(mut self, proxy: &ProxyState, status: StatusCode) -> Response<Bytes> {
        let mut response = respond(proxy, &mut self.record, self.refusal);
        (*response.status_mut(), self.record.status) = (status, Some(status));
        response
    }

    /// For where no HTTP response can carry it.
    pub fn record_only(mut self) {
        self.record.refused(self.refusal);
    }
}

/// Notes the refusal in the record, and gives its response.
pub(super) fn respond(
    proxy: &ProxyState,
    record: &mut RequestRecord,
    refusal: Refusal,
) -> Response<Bytes> {
    let facts =
        if let RecordSubject::Request(facts) = &record.subject { Some(&**facts) } else { None };
    let policy = &proxy.sessions.config().config.policy;
    let service = record.operation.as_ref().map(|(service, _)| service);
    let service = service.or_else(|| policy.services_at(&facts?.origin.host).next());
    let shape = service.map(|service| service.error_shape).unwrap_or_default();
    let status = match (refusal.code, record.via) {
        (Code::NoSession, Via::Gateway | Via::Call) => StatusCode::UNAUTHORIZED,
        (Code::NoSession, Via::Connect) if record.is_proxy_request => {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED
        }
        (code, _) => code.status(),
    };
    let response = render(&refusal, status, record, shape, facts);
    record.status = Some(response.status());
    record.refused(refusal);
    response
}

pub fn no_service(name: &str) -> Refusal {
    Refusal::new(Code::NotAllowed, format!("there is no service {:?}", format!("{name:.100}")))
        .fix("GET /api/session lists the operations that this session holds")
}

fn render(
    refusal: &Refusal,
    status: StatusCode,
    record: &RequestRecord,
    shape: ErrorShape,
    facts: Option<&Facts>,
) -> Response<Bytes> {
    let mut response = facts
        .and_then(|facts| in_protocol(facts, refusal))
        .unwrap_or_else(|| shaped(refusal, status, record, shape));
    let headers = response.headers_mut();
    let mut set = |name, value| headers.insert(name, HeaderValue::from_static(value));
    let transient = refusal.code.is_transient();
    set(HEADER, refusal.code.as_str());
    set(CACHE_CONTROL, "no-store");
    set(HeaderName::from_static("x-content-type-options"), "nosniff");
    // The Anthropic and OpenAI SDKs obey this over the status.
    set(HeaderName::from_static("x-should-retry"), if transient { "true" } else { "false" });
    match status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => set(RETRY_AFTER, "1"),
        StatusCode::UNAUTHORIZED => set(WWW_AUTHENTICATE, "Bearer realm=\"postern\""),
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
            set(PROXY_AUTHENTICATE, "Basic realm=\"postern\"")
        }
        _ => None,
    };
    if let Ok(id) = record.id.to_string().try_into() {
        headers.insert("x-postern-request-id", id);
    }
    if let Some(Ok(id)) = record.approval.as_ref().map(|id| id.as_str().try_into()) {
        headers.insert("x-postern-approval", id);
    }
    response
}

/// An SDK shows one message, so that has to say it all.
pub fn in_words(refusal: &Refusal) -> String {
    let Refusal { code, message, .. } = refusal;
    match refusal.fix_for_sandbox() {
        Some(fix) => format!("Postern refused this ({code}): {message}. Fix: {fix}."),
        None => format!("Postern refused this ({code}): {message}."),
    }
}

fn shaped(
    refusal: &Refusal,
    status: StatusCode,
    RequestRecord { id, approval, .. }: &RequestRecord,
    shape: ErrorShape,
) -> Response<Bytes> {
    let (Refusal { code, message, .. }, fix) = (refusal, refusal.fix_for_sandbox());
    let text = in_words(refusal);
    let [anthropic, google, aws] = kinds(status);
    let mut body = json!({ "code": code, "message": message, "fix": fix, "request_id": id });
    if let Some(approval) = approval {
        body["approval"] = approval.as_str().into();
    }
    match shape {
        ErrorShape::Plain | ErrorShape::S3 => {}
        ErrorShape::Anthropic => {
            body["type"] = "error".into();
            body["error"] = json!({ "type": anthropic, "message": text });
        }
        ErrorShape::Openai => {
            body["error"] =
                json!({ "message": text, "type": anthropic, "param": null, "code": code });
        }
        ErrorShape::Gemini => {
            body["error"] = json!({ "code": status.as_u16(), "message": text, "status": google });
        }
        ErrorShape::Registry => {
            let code = if status == StatusCode::FORBIDDEN { "DENIED" } else { "UNAVAILABLE" };
            body["errors"] = json!([{ "code": code, "message": text }]);
        }
        ErrorShape::Aws => body["message"] = text.as_str().into(),
    }
    let (content_type, body) = if shape == ErrorShape::S3 {
        let code = if status == StatusCode::FORBIDDEN { "AccessDenied" } else { code.as_str() };
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let text = text.replace(char::is_control, " ");
        let fields =
            format!("<Code>{code}</Code><Message>{text}</Message><RequestId>{id}</RequestId>");
        ("application/xml", format!("<Error>{fields}</Error>\n"))
    } else {
        ("application/json", format!("{body}\n"))
    };
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    if shape == ErrorShape::Aws {
        response.headers_mut().insert("x-amzn-errortype", HeaderValue::from_static(aws));
    }
    response
}

/// What Anthropic, Google and AWS call an error of this status.
fn kinds(status: StatusCode) -> [&'static str; 3] {
    match status.as_u16() {
        401 | 407 => ["authentication_error", "UNAUTHENTICATED", "UnrecognizedClientException"],
        402 => ["billing_error", "FAILED_PRECONDITION", "ServiceQuotaExceededException"],
        403 => ["permission_error", "PERMISSION_DENIED", "AccessDeniedException"],
        429 => ["rate_limit_error", "RESOURCE_EXHAUSTED", "ThrottlingException"],
        500.. => ["api_error", "UNAVAILABLE", "ServiceUnavailableException"],
        _ => ["invalid_request_error", "INVALID_ARGUMENT", "ValidationException"],
    }
}
