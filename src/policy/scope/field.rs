//! A credential that travels in one field of a form or of a JSON body.
//!
//! A secret must never land where a server would take it for content, such as a message's text. So a
//! body that could be read in two ways is refused, or made to mean one thing.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use http::header::CONTENT_ENCODING;
use http::request::Parts;

use super::json;
use crate::domain::form::may_be_read_as;
use crate::domain::{Invalid, Refusal};

const FORM: &str = "application/x-www-form-urlencoded";
const MAX_DEPTH: usize = 4;
/// Of the `=` that are escaped before a JSON field. Each makes the body five bytes longer.
const MAX_ESCAPED: usize = 4096;

/// `token`, or the JSON pointer `/auth/token`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CredentialField {
    /// Never empty.
    keys: Vec<String>,
}

pub struct FieldValue {
    /// Decoded, and never empty.
    pub text: String,
    span: Range<usize>,
    is_json: bool,
}

impl CredentialField {
    /// The most of a body that is read for it.
    pub const BODY_LIMIT: usize = 1 << 20;

    pub fn keys(&self) -> &[String] {
        &self.keys
    }

    /// `body` is whole, and as it was sent.
    pub fn find(&self, head: &Parts, body: &[u8]) -> Result<Option<FieldValue>, Refusal> {
        if body.is_empty() {
            return Ok(None);
        }
        let labels = Vec::from_iter(json::content_types(head));
        let is_plain =
            !head.headers.contains_key(CONTENT_ENCODING) && !json::has_other_charset(head);
        let media = match &labels[..] {
            [label] if is_plain => label.split(';').next().unwrap_or_default().trim(),
            _ => "",
        };
        let found = match media {
            FORM if !body.trim_ascii_start().starts_with(b"{") => self.in_form(body)?,
            // `curl -d` labels JSON as a form.
            FORM if self.pairs(body).next().is_some() => return Err(self.repeated()),
            FORM => self.in_json(body)?,
            _ if media == "application/json" || media.ends_with("+json") => self.in_json(body)?,
            _ => {
                let message = format!("Postern has to read `{self}` in this body, and cannot");
                return Err(Refusal::bad_request(message).fix(format!(
                    "send it as application/json or {FORM}, in UTF-8 and uncompressed"
                )));
            }
        };
        Ok(found.filter(|value| !value.text.is_empty()))
    }

    /// The values in a query that some server would take for this field. Most merge it with the body.
    pub fn in_query(&self, head: &Parts) -> Vec<String> {
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let pairs = self.pairs(query).filter_map(|at| {
            form_urlencoded::parse(query[at..].split(|byte| b"&;".contains(byte)).next()?).next()
        });
        pairs.filter(|(_, value)| !value.is_empty()).map(|(_, value)| value.into()).collect()
    }

    fn in_json(&self, body: &[u8]) -> Result<Option<FieldValue>, Refusal> {
        let mut value = json::parse(body)?;
        for key in &self.keys {
            match json::fields(value, [key.as_str()])? {
                [Some(inner)] if inner.get() != "null" => value = inner,
                _ => return Ok(None),
            }
        }
        let text = serde_json::from_str(value.get())
            .map_err(|_| Refusal::bad_request(format!("`{self}` must be a string")))?;
        let start = value.get().as_ptr().addr() - body.as_ptr().addr();
        Ok(Some(FieldValue { text, span: start..start + value.get().len(), is_json: true }))
    }

    fn in_form(&self, body: &[u8]) -> Result<Option<FieldValue>, Refusal> {
        // Anything else could start JSON or XML, for a server that ignores the label.
        if !body.first().is_some_and(|it| it.is_ascii_alphanumeric() || b"_%".contains(it)) {
            return Err(Refusal::bad_request("a form must start with the name of a field"));
        }
        let mut pairs = self.pairs(body);
        let Some(start) = pairs.next() else { return Ok(None) };
        let pair = body[start..].split(|byte| *byte == b'&').next().unwrap_or_default();
        // To most servers, a `;` is part of the value before it.
        let is_own_pair = start == 0 || body[start - 1] == b'&';
        let (name, text) = form_urlencoded::parse(pair).next().unwrap_or_default();
        if pairs.next().is_some() || !is_own_pair || self.keys != [name] {
            return Err(self.repeated());
        }
        let value = memchr::memchr(b'=', pair).map_or(pair.len(), |equals| equals + 1);
        let span = start + value..start + pair.len();
        Ok(Some(FieldValue { text: text.into(), span, is_json: false }))
    }

    /// Where each pair starts that some server would take for this field.
    fn pairs(&self, body: &[u8]) -> impl Iterator<Item = usize> {
        let mut next = 0;
        body.split(|byte| b"&;".contains(byte)).filter_map(move |pair| {
            let start = next;
            next += pair.len() + 1;
            let name = pair.split(|byte| *byte == b'=').next()?;
            let (name, _) = form_urlencoded::parse(name).next()?;
            may_be_read_as(&name, &self.keys[0]).then_some(start)
        })
    }

    fn repeated(&self) -> Refusal {
        Refusal::bad_request(format!("`{self}` is repeated or oddly spelt in the body"))
    }
}

impl FieldValue {
    /// The body that it was found in, with `new` in its place.
    pub fn replace(&self, body: &[u8], new: &str) -> Result<Vec<u8>, Refusal> {
        let (before, after) = (&body[..self.span.start], &body[self.span.end..]);
        if !self.is_json {
            let new = String::from_iter(form_urlencoded::byte_serialize(new.as_bytes()));
            return Ok([before, new.as_bytes(), after].concat());
        }
        // Read as a form, `{"a": "&text=", "token": "…"}` would have the secret in its `text`.
        let (kept, pair) = before.split_at(memchr::memrchr(b'&', before).unwrap_or(0));
        let pieces = Vec::from_iter(pair.split(|byte| *byte == b'=').take(MAX_ESCAPED + 1));
        if pieces.len() > MAX_ESCAPED {
            return Err(Refusal::bad_request("too many `=` come before the credential's field")
                .fix("put that field first"));
        }
        let new = serde_json::Value::from(new).to_string();
        Ok([kept, &pieces.join(&b"\\u003d"[..]), new.as_bytes(), after].concat())
    }
}

impl FromStr for CredentialField {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let keys =
            Vec::from_iter(text.strip_prefix('/').unwrap_or(text).split('/').map(String::from));
        let is_plain = |key: &String| {
            !key.is_empty()
                && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.$".contains(&b))
        };
        if keys.len() > MAX_DEPTH || !keys.iter().all(is_plain) {
            return Err(Invalid(format!(
                "write a field as \"token\", or in JSON as \"/auth/token\", up to {MAX_DEPTH} deep"
            )));
        }
        Ok(Self { keys })
    }
}

impl fmt::Display for CredentialField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.keys.join("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = "application/json; charset=utf-8";

    fn swapped(field: &str, label: &str, body: &str) -> Result<String, Refusal> {
        let request = http::Request::post("/").header("content-type", label);
        let head = request.body(()).unwrap().into_parts().0;
        let found = field.parse::<CredentialField>().unwrap().find(&head, body.as_bytes())?;
        let Some(value) = found.filter(|it| it.text == "P:H") else { return Ok(body.into()) };
        Ok(String::from_utf8(value.replace(body.as_bytes(), "a&\"")?).unwrap())
    }

    #[test]
    fn only_the_field_changes() {
        for (field, label, body, expected) in [
            ("token", FORM, "a=P:H;b&%74oken=P%3AH&c=%41", "a=P:H;b&%74oken=a%26%22&c=%41"),
            ("token", FORM, "text=token%3DP:H&token=", "text=token%3DP:H&token="),
            ("token", FORM, r#" {"token" : "P\u003aH" }"#, r#" {"token" : "a&\"" }"#),
            ("token", JSON, r#"{"a":{"token":"P:H"}}"#, r#"{"a":{"token":"P:H"}}"#),
            ("/a/b", JSON, r#"{"b":"P:H","a":{"b":"P:H"}}"#, r#"{"b":"P:H","a":{"b":"a&\""}}"#),
            ("k", JSON, r#"{"a":"=&text=","k":"P:H"}"#, r#"{"a":"=&text\u003d","k":"a&\""}"#),
        ] {
            assert_eq!(swapped(field, label, body).unwrap(), expected);
        }
    }

    #[test]
    fn a_body_with_two_readings_is_refused() {
        for (label, body) in [
            (FORM, "text=a;token=P:H"),
            (FORM, "token=P:H&token=other"),
            (FORM, "token=P:H&a=1;+TOKEN[]=other"),
            (FORM, r#"{"text":"&token=P:H&"}"#),
            (FORM, r#"["&token=P:H&"]"#),
            (FORM, "\u{feff}{\"text\":\"&token=P:H&\"}"),
            (JSON, "token=P:H"),
            (JSON, r#"{"token":"P:H","Token":"other"}"#),
            (JSON, r#"{"token":["other"]}"#),
            (JSON, r#"[{"token":"other"}]"#),
            ("text/plain", "token=P:H"),
            ("application/json; charset=utf-16", r#"{"token":"P:H"}"#),
            ("multipart/form-data; boundary=a", "--a--"),
        ] {
            assert!(swapped("token", label, body).is_err(), "{body}");
        }
    }
}
