//! Reading fields from JSON so that no other parser could find different ones.

use std::fmt;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::MAX_NAME;
use crate::domain::Refusal;
use crate::domain::form::may_be_read_as;

/// The most messages in one batch.
pub const MAX_BATCH: usize = 1000;

/// The values of `keys` in an object.
///
/// Parsers differ on which of two like keys counts. Some also ignore case, or stop at a NUL.
pub fn fields<'a, const N: usize>(
    object: &'a RawValue,
    keys: [&str; N],
) -> Result<[Option<&'a RawValue>; N], Refusal> {
    object.deserialize_map(Fields(keys)).map_err(unreadable)
}

struct Fields<'k, const N: usize>([&'k str; N]);

impl<'a, const N: usize> Visitor<'a> for Fields<'_, N> {
    type Value = [Option<&'a RawValue>; N];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut values = [None; N];
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            let folded = key.split('\0').next().unwrap_or_default().to_uppercase().to_lowercase();
            let Some(place) = self.0.iter().position(|own| own.eq_ignore_ascii_case(&folded))
            else {
                continue;
            };
            if values[place].replace(value).is_some() || key != self.0[place] {
                return Err(M::Error::custom(format!(
                    "`{}` is repeated or oddly spelt",
                    self.0[place]
                )));
            }
        }
        Ok(values)
    }
}

/// A string that names something.
pub fn name(value: &RawValue, key: &str) -> Result<String, Refusal> {
    let name = serde_json::from_str::<String>(value.get()).ok();
    name.filter(|name| {
        name.len() <= MAX_NAME && !name.contains(char::is_control) && name.trim() == name
    })
    .ok_or_else(|| {
        Refusal::bad_request(format!("`{key}` must be a plain string of at most {MAX_NAME} bytes"))
    })
}

pub fn is_object(value: &RawValue) -> bool {
    value.get().starts_with('{')
}

/// Whether `key` is a key at any depth. Some servers parse a value that is a string once more.
pub fn might_have_key(value: &RawValue, key: &str) -> bool {
    value.get().starts_with('"')
        || strings(value).any(|string| !string.is_ok_and(|(text, is_key)| !is_key || text != key))
}

/// Every string in a value, in order, and whether it is a key. A repeated key comes each time.
pub fn strings(value: &RawValue) -> impl Iterator<Item = Result<(String, bool), Refusal>> {
    let mut rest = value.get();
    std::iter::from_fn(move || {
        let from = &rest[rest.find('"')?..];
        let mut strings = serde_json::Deserializer::from_str(from).into_iter::<String>();
        let string = strings.next()?;
        rest = if string.is_ok() { from[strings.byte_offset()..].trim_start() } else { "" };
        Some(string.map(|text| (text, rest.starts_with(':'))).map_err(unreadable))
    })
}

pub fn parse(body: &[u8]) -> Result<&RawValue, Refusal> {
    serde_json::from_slice(body).map_err(unreadable)
}

/// The items of an array, or else the value alone. They come one at a time, as there may be millions.
pub fn batch(value: &RawValue) -> impl Iterator<Item = &RawValue> {
    let text = value.get();
    values(text.strip_prefix('[').unwrap_or(text))
}

/// The keys and values of an object. A repeated key comes each time.
pub fn members(object: &RawValue) -> impl Iterator<Item = (&RawValue, &RawValue)> {
    let mut values = values(object.get().strip_prefix('{').unwrap_or_default());
    std::iter::from_fn(move || values.next().zip(values.next()))
}

/// `rest` is from valid JSON, so the first thing that is no value ends the array or the object.
fn values(mut rest: &str) -> impl Iterator<Item = &RawValue> {
    std::iter::from_fn(move || {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>();
        let item = values.next()?.ok()?;
        rest = rest[values.byte_offset()..].trim_start().trim_start_matches([',', ':']);
        Some(item)
    })
}

pub fn check_count(messages: usize) -> Result<(), Refusal> {
    if messages > MAX_BATCH {
        return Err(Refusal::bad_request(format!("a request may hold at most {MAX_BATCH} calls")));
    }
    Ok(())
}

/// Refuses a request from which a server could take one of `keys` other than by reading its body as JSON.
pub fn check_only_source(head: &Parts, body: &[u8], keys: &[&str]) -> Result<(), Refusal> {
    let key_in = |form: &[u8]| {
        let mut pairs = form.split(|&b| b == b';').flat_map(form_urlencoded::parse);
        pairs.find_map(|(name, _)| keys.iter().find(|key| may_be_read_as(&name, key)))
    };
    if let Some(key) = key_in(head.uri.query().unwrap_or_default().as_bytes()) {
        return Err(Refusal::bad_request(format!(
            "`{key}` must be in the JSON body, not in the URL"
        )));
    }
    // `curl -d` labels JSON as a form, and GitHub's own examples rely on that.
    let is_json = |label: String| match label.split(';').next().unwrap_or_default().trim() {
        "application/x-www-form-urlencoded" => key_in(body).is_none(),
        media => media == "application/json" || media == "text/plain" || media.ends_with("+json"),
    };
    if !content_types(head).all(is_json) || has_other_charset(head) {
        return Err(Refusal::bad_request("the body must be sent as application/json, in UTF-8"));
    }
    Ok(())
}

pub fn has_other_charset(head: &Parts) -> bool {
    content_types(head).any(|label| {
        label.split("charset").skip(1).any(|rest| {
            let charset = rest.split(';').next().unwrap_or_default().trim_matches(['=', ' ', '"']);
            !["utf-8", "utf8", "us-ascii"].contains(&charset)
        })
    })
}

pub fn content_types(head: &Parts) -> impl Iterator<Item = String> {
    let labels = head.headers.get_all(CONTENT_TYPE).iter();
    labels.map(|label| String::from_utf8_lossy(label.as_bytes()).to_ascii_lowercase())
}

pub fn unreadable(error: serde_json::Error) -> Refusal {
    Refusal::bad_request(format!(
        "the body is not JSON that every parser reads alike: {:.200}",
        error.to_string()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_gives_each_item_whatever_stands_before_it() {
        let items = |text: &str| {
            batch(parse(text.as_bytes()).unwrap()).map(|it| it.get().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(
            items("[0,true , \"],\",null,\n[1],-1e9,{\"a\":1}]"),
            ["0", "true", "\"],\"", "null", "[1]", "-1e9", "{\"a\":1}"]
        );
        assert_eq!(
            (items("[ ]").len(), items(" {} "), items("[7]")),
            (0, vec!["{}".into()], vec!["7".into()])
        );
    }
}
