//! A length of time in a call.

use std::sync::LazyLock;
use std::time::Duration;

use fancy_regex::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Problem;
use crate::domain::schema::schemas;

/// The part of humantime's grammar in which every text has a value, so that the OpenAPI document
/// can state exactly what is taken.
const PATTERN: &str = "^(([0-9]{1,12} ?(ms|msec|millis)|[0-9]{1,9}( ?(M|months?)|(\\.[0-9]{1,2})? ?\
    (s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|wks?|weeks?|y|yrs?|years?))) ?){1,8}$";
/// A number above zero is brought into this range. The store counts in milliseconds.
const SECONDS: (f64, f64) = (0.001, 1e15);

pub struct Span(pub Duration);

/// The schema of a [`Span`] on which [`Span::positive`] is not called.
pub struct SpanOrZero;

schemas! {
    Span => {
        "description": "A length of time above zero, such as `30m` or `1h 30m`, or seconds.",
        "oneOf": [
            { "type": "string", "pattern": PATTERN, "not": { "pattern": "^[^1-9]*$" } },
            { "type": "number", "exclusiveMinimum": 0 },
        ],
        "examples": ["30m"],
    }
    SpanOrZero => {
        "description": "A length of time, such as `30m` or `0s`, or seconds.",
        "oneOf": [
            { "type": "string", "pattern": PATTERN },
            { "type": "number", "minimum": 0 },
        ],
        "examples": ["30m"],
    }
}

impl Span {
    pub fn positive(self, field: &str) -> Result<Duration, Problem> {
        let span = Some(self.0).filter(|span| !span.is_zero());
        span.ok_or_else(|| Problem::bad_request(format!("`{field}` is zero")))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        static GRAMMAR: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(PATTERN).expect("the pattern is valid"));
        let span = match Value::deserialize(input)? {
            Value::String(text) if GRAMMAR.is_match(&text).unwrap_or(false) => {
                humantime::parse_duration(&text).ok()
            }
            other => match other.as_f64() {
                Some(0.0) => Some(Duration::ZERO),
                number => (number.filter(|seconds| *seconds > 0.0))
                    .map(|seconds| Duration::from_secs_f64(seconds.clamp(SECONDS.0, SECONDS.1))),
            },
        };
        span.map(Self).ok_or_else(|| D::Error::custom("expected a time such as \"30m\" or \"8h\""))
    }
}
