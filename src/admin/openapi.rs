//! The API's description, made from its handlers and types.

use utoipa::OpenApi;
use utoipa::openapi::path::{Operation, Parameter};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Header, Ref, RefOr, ResponseBuilder, Schema, Type};

use super::permission::Permission;
use super::{Failure, routes};

#[derive(OpenApi)]
#[openapi(
    info(title = "Postern admin API", description = "Controls a Postern, and reads its records."),
    components(schemas(
        Failure, crate::session::env::Way, crate::store::Order, crate::telemetry::Outcome,
        crate::domain::Code, crate::domain::ApprovalState, crate::domain::schema::Address,
    )),
    security(("token" = [])),
)]
struct Common;

pub fn document() -> serde_json::Value {
    let mut document = Common::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    for mut route in routes::all() {
        let permission = route.permission;
        let (path, _, call) = route.operation();
        complete(call, path, permission);
        document.merge(route.document);
    }
    serde_json::json!(document)
}

/// Adds what holds for every call.
fn complete(call: &mut Operation, path: &str, permission: Permission) {
    let needs = format!("Needs {}.", permission.describe());
    call.description =
        Some(call.description.take().map_or(needs.clone(), |own| format!("{own}\n\n{needs}")));
    for parameter in call.parameters.iter_mut().flatten() {
        if let RefOr::T(Parameter { schema: Some(RefOr::T(Schema::Object(value))), .. }) = parameter
        {
            if value.schema_type == Type::String.into() {
                // An empty filter is refused, as it is most often a variable that was not set.
                value.min_length.get_or_insert(1);
            } else if value.schema_type == Type::Integer.into() && value.maximum.is_none() {
                // utoipa calls a u64 `int64`.
                (value.format, value.maximum) = (None, Some(u64::MAX.into()));
            }
        }
    }
    let failures = [
        ("400", "The call is malformed, or names something that cannot be used.", true),
        ("401", "The token is missing, unknown, expired or revoked.", true),
        ("403", "The token may not do this.", true),
        ("404", "There is no such thing, or the token may not see it.", path.contains('{')),
        ("413", "The body is too large.", call.request_body.is_some()),
        ("503", "The store or the firewall is down. Try again.", true),
    ];
    let responses = &mut call.responses.responses;
    for (status, description, _) in failures.into_iter().filter(|(.., applies)| *applies) {
        let failure = ResponseBuilder::new()
            .description(description)
            .content("application/json", Content::new(Some(Ref::from_schema_name("Failure"))));
        let failure = match status {
            "401" => failure.header("WWW-Authenticate", Header::default()),
            "503" => failure.header("Retry-After", Header::default()),
            _ => failure,
        };
        responses.entry(status.into()).or_insert(failure.build().into());
    }
    for (status, response) in responses {
        if let RefOr::T(response) = response
            && response.description.is_empty()
        {
            response.description = match &**status {
                "409" => "The call conflicts with what is there.".into(),
                _ if status.starts_with('2') => "The call worked.".into(),
                _ => "The call failed.".into(),
            };
        }
    }
}
