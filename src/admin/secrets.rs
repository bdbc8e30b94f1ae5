//! Secrets in a call's body. No error quotes one.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::domain::{Secret, schema};
use crate::session::{MAX_SECRET, MAX_SECRETS, SecretChanges};

#[derive(Default)]
pub struct SessionSecrets(pub SecretChanges);

impl<'de> Deserialize<'de> for SessionSecrets {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let form = || D::Error::custom("expected an object of names and their values, as text");
        let Value::Object(given) = Value::deserialize(input)? else { return Err(form()) };
        if given.len() > MAX_SECRETS {
            return Err(D::Error::custom(format!("a session has at most {MAX_SECRETS} secrets")));
        }
        let entry = |(name, value): (String, Value)| {
            let value = match value {
                Value::String(text) => Some(Secret::new(Secret::new(text).expose().trim())),
                Value::Null => None,
                _ => return Err(form()),
            };
            let misnamed = |_| D::Error::custom("a name is letters, digits, `-`, `_` and `.`");
            Ok((name.parse().map_err(misnamed)?, value))
        };
        given.into_iter().map(entry).collect::<Result<_, _>>().map(SecretChanges).map(Self)
    }
}

/// One line of text.
pub struct TokenText(pub Secret);

impl<'de> Deserialize<'de> for TokenText {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match Value::deserialize(input)?.as_str().map(str::trim) {
            Some(text)
                if (1..=MAX_SECRET).contains(&text.len()) && !text.contains(char::is_control) =>
            {
                Ok(Self(Secret::new(text)))
            }
            _ => Err(D::Error::custom(format!("a token is one line of up to {MAX_SECRET} bytes"))),
        }
    }
}

schema::schemas! {
    TokenText => { "type": "string", "minLength": 1, "maxLength": MAX_SECRET }
    SessionSecrets => {
        "description": "The values of `session:NAME`, by name. Null removes one. No call shows them.",
        "type": "object",
        "maxProperties": MAX_SECRETS,
        "propertyNames": { "$ref": "#/components/schemas/Segment" },
        "additionalProperties": { "type": ["string", "null"], "minLength": 1, "maxLength": MAX_SECRET },
    }
}
