//! How values with rules of their own appear in the API's OpenAPI document.

use serde_json::{Value, json};
use utoipa::openapi::extensions::Extensions;
use utoipa::openapi::schema::SchemaType;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema};

use super::{Code, RequestId, Segment, Time, Usd, UsdInput, VarValue};

pub struct ServiceGlob;
pub struct ServiceGlobs;
/// An IP address.
pub struct Address;
pub struct Labels;
/// A label's key, or a network's name.
pub struct IndexedName;
pub struct Vars;

/// A schema that is written as JSON, which has keywords that utoipa's builders lack.
pub fn from_json(schema: Value) -> RefOr<Schema> {
    let keywords = Extensions::from_iter(schema.as_object().cloned().unwrap_or_default());
    ObjectBuilder::new().schema_type(SchemaType::AnyValue).extensions(Some(keywords)).into()
}

macro_rules! schemas {
    ($($type:ty => $schema:tt)*) => {$(
        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                $crate::domain::schema::from_json(serde_json::json!($schema))
            }
        }

        impl utoipa::ToSchema for $type {}
    )*};
}
pub(crate) use schemas;

const NO_NUL: &str = r"^[^\x00]*$";

fn of<T: utoipa::PartialSchema>() -> Value {
    json!(T::schema())
}

schemas! {
    Usd => {
        "description": "US dollars, exact to 9 decimals.",
        "type": "string",
        "pattern": r"^[0-9]+\.[0-9]{2,9}$",
        "examples": ["0.25"],
    }
    UsdInput => {
        "description": "US dollars. Text is exact, and a number is rounded to 9 decimals.",
        "oneOf": [
            {
                "type": "string",
                "pattern": r"^\$?(0*[0-8]?[0-9]{1,9}(\.[0-9]{0,9})?|0*90{9}(\.0{0,9})?|\.[0-9]{1,9})$",
            },
            { "type": "number", "minimum": 0, "maximum": UsdInput::MAX_DOLLARS },
        ],
        "examples": ["0.25"],
    }
    Time => {
        "description": "RFC 3339. Responses are in UTC, to the millisecond.",
        "type": "string",
        "format": "date-time",
        "examples": ["2027-01-31T12:00:00.000Z"],
    }
    Segment => {
        "description": "Letters, digits, `-`, `_` and `.`, starting with a letter or digit.",
        "type": "string",
        "pattern": "^[A-Za-z0-9][A-Za-z0-9._-]*$",
        "minLength": 1,
        "maxLength": super::id::MAX_SEGMENT,
        "examples": ["run-7"],
    }
    RequestId => {
        "description": "Names a request in its refusal, audit line and ledger entry.",
        "type": "string",
        "pattern": "^[0-9a-f]{32}$",
        "examples": ["5f0c6a1be2d94c7f8a3b10e4d2c79a01"],
    }
    Code => {
        "description": "Why a sandbox's request was refused.",
        "type": "string",
        "enum": Code::ALL,
    }
    Address => {
        "description": "An IP address.",
        "anyOf": [{ "type": "string", "format": "ipv4" }, { "type": "string", "format": "ipv6" }],
    }
    IndexedName => {
        "description": "At most 256 bytes of UTF-8.",
        "type": "string",
        "pattern": NO_NUL,
        "maxLength": 256,
    }
    Labels => {
        "description": "Text for filters and reports. A value is at most 1,024 bytes of UTF-8.",
        "type": "object",
        "maxProperties": 256,
        "propertyNames": of::<IndexedName>(),
        "additionalProperties": { "type": "string", "pattern": NO_NUL, "maxLength": 1024 },
    }
    ServiceGlobs => {
        "type": "array",
        "maxItems": 256,
        "items": of::<ServiceGlob>(),
    }
    ServiceGlob => {
        "description": "A service or its operations, such as `crm`, `crm.getContact` or `crm.get*`.",
        "type": "string",
        "pattern": r"^[A-Za-z0-9_*-]+(\.[A-Za-z0-9_.*-]+)?$",
    }
    Vars => {
        "description": "Values for the names in rules, secret references and S3 prefixes.",
        "type": "object",
        "maxProperties": 256,
        "additionalProperties": of::<VarValue>(),
    }
    VarValue => {
        "description": "A tenant's name or a user's id, such as an email address.",
        "type": "string",
        "pattern": "^[A-Za-z0-9_][A-Za-z0-9._@+|:=~'-]*$",
        "minLength": 1,
        "maxLength": super::var::MAX_VAR,
        "examples": ["ada@example.com"],
    }
}
