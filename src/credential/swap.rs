//! Reading and replacing credentials, in the places that a service declares and nowhere else.

use std::borrow::Cow;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use bytes::Bytes;
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};

use crate::domain::form::{RESERVED, may_be_read_as};
use crate::domain::{Place, Refusal};

/// Telegram's tokens have a colon.
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b':');
/// No provider's key is shorter.
const SHORTEST_KEY: usize = 20;

/// Calls `visit` with each credential that a request holds in `place`.
pub fn credentials(head: &Parts, place: &Place, mut visit: impl FnMut(&[u8])) {
    match place {
        Place::Header { name, prefix, suffix } => {
            for (_, value) in head.headers.iter().filter(|(sent, _)| same_header(sent, name)) {
                match carried(value.as_bytes(), prefix, suffix) {
                    Carried::Plain(span) if span.is_empty() => {}
                    Carried::Plain(span) => visit(&value.as_bytes()[span]),
                    Carried::Basic { user, password, .. } => {
                        // One half is a name or a filler. Where both look like keys, both count.
                        let keys = [&user, &password].map(|half| looks_like_key(half));
                        let filler = password.is_empty() || password == b"x-oauth-basic";
                        match keys {
                            [true, true] => [user, password].iter().for_each(|half| visit(half)),
                            [true, false] => visit(&user),
                            _ if user.is_empty() && password.is_empty() => {}
                            _ if filler => visit(&user),
                            _ => visit(&password),
                        }
                    }
                }
            }
        }
        Place::Query { key } => {
            let query = head.uri.query().unwrap_or("");
            for span in values_of(query, key, may_be_read_as).filter(|span| !span.is_empty()) {
                visit(&Cow::from(percent_decode_str(&query[span])));
            }
        }
        Place::Path(place) => {
            if let Some(span) = place.find(head.uri.path()) {
                visit(&Cow::from(percent_decode_str(&head.uri.path()[span])));
            }
        }
    }
}

/// Puts `new` wherever one of `places` holds a credential that `is_old`. Says whether any did.
pub fn replace(
    head: &mut Parts,
    places: &[Place],
    is_old: impl Fn(&[u8]) -> bool,
    new: &str,
) -> Result<bool, Refusal> {
    let mut replaced = false;
    for place in places {
        match place {
            Place::Header { name, prefix, suffix } => {
                for (_, value) in
                    head.headers.iter_mut().filter(|(sent, _)| same_header(sent, name))
                {
                    let old = value.as_bytes();
                    let (span, credential) = match carried(old, prefix, suffix) {
                        Carried::Plain(span) | Carried::Basic { span, .. }
                            if is_old(&old[span.clone()]) =>
                        {
                            (span, Cow::from(new))
                        }
                        Carried::Basic { span, user, password }
                            if is_old(&user) || is_old(&password) =>
                        {
                            let halves = [&user, &password]
                                .map(|half| if is_old(half) { new.as_bytes() } else { half });
                            (span, STANDARD.encode(halves.join(&b':')).into())
                        }
                        _ => continue,
                    };
                    *value =
                        header(&[&old[..span.start], credential.as_bytes(), &old[span.end..]])?;
                    replaced = true;
                }
            }
            Place::Query { key } => {
                let Some(query) = head.uri.query() else { continue };
                let (mut rewritten, mut done) = (String::new(), 0);
                for span in values_of(query, key, str::eq_ignore_ascii_case) {
                    // To most servers, what follows a `;` is still the text of the value before it.
                    let separator = query[..span.start].bytes().rfind(|byte| b"&;".contains(byte));
                    if separator != Some(b';')
                        && is_old(&Cow::from(percent_decode_str(&query[span.clone()])))
                    {
                        rewritten.push_str(&query[done..span.start]);
                        rewritten.extend(utf8_percent_encode(new, RESERVED));
                        done = span.end;
                    }
                }
                if done > 0 {
                    rewritten.push_str(&query[done..]);
                    set_query(head, &rewritten)?;
                    replaced = true;
                }
            }
            Place::Path(place) => {
                let target = head.uri.path_and_query().map_or("", PathAndQuery::as_str);
                let Some(span) = place.find(head.uri.path()) else { continue };
                if target
                    .get(span.clone())
                    .is_some_and(|old| is_old(&Cow::from(percent_decode_str(old))))
                {
                    // A server that reads the prefix otherwise could take the secret for a name.
                    if &target[..span.start] != place.prefix() {
                        return Err(Refusal::bad_request(
                            "the path before the credential is oddly spelt",
                        )
                        .fix(format!("start it with {}", place.prefix())));
                    }
                    let new = utf8_percent_encode(new, RESERVED_IN_PATH);
                    let target = format!("{}{new}{}", &target[..span.start], &target[span.end..]);
                    set_target(head, target)?;
                    replaced = true;
                }
            }
        }
    }
    Ok(replaced)
}

/// Adds a credential to a request that has none, in the first place that is a header or a query key.
pub fn add(head: &mut Parts, places: &[Place], credential: &str) -> Result<(), Refusal> {
    match places.iter().find(|place| !matches!(place, Place::Path(_))) {
        None | Some(Place::Path(_)) => Ok(()),
        Some(Place::Header { name, prefix, suffix }) => {
            let value = header(&[prefix.as_bytes(), credential.as_bytes(), suffix.as_bytes()])?;
            head.headers.append(name, value);
            Ok(())
        }
        Some(Place::Query { key }) => {
            let pair = format!("{key}={}", utf8_percent_encode(credential, RESERVED));
            match head.uri.query().filter(|query| !query.is_empty()) {
                Some(query) => set_query(head, &format!("{query}&{pair}")),
                None => set_query(head, &pair),
            }
        }
    }
}

/// How a header's value carries its credential. `span` is the part after any scheme.
enum Carried {
    Plain(Range<usize>),
    Basic { span: Range<usize>, user: Vec<u8>, password: Vec<u8> },
}

fn carried(value: &[u8], prefix: &str, suffix: &str) -> Carried {
    let starts_with = |text: &str| {
        value.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text.as_bytes()))
    };
    let declared = starts_with(prefix) && value[prefix.len()..].ends_with(suffix.as_bytes());
    let scheme = value.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    let span = if declared && prefix.len() + suffix.len() > 0 {
        prefix.len()..value.len() - suffix.len()
    } else if scheme < SHORTEST_KEY && value.get(scheme) == Some(&b' ') {
        scheme..value.len()
    } else if value.eq_ignore_ascii_case(b"bearer") {
        // What a client sends when its key variable is empty.
        0..0
    } else {
        0..value.len()
    };
    let span = span.end - value[span.clone()].trim_ascii_start().len()..span.end;
    if starts_with("basic ")
        && let Ok(mut user) = STANDARD_PAD_INDIFFERENT.decode(&value[span.clone()])
        && let Some(colon) = memchr::memchr(b':', &user)
    {
        let password = user.split_off(colon + 1);
        user.pop();
        return Carried::Basic { span, user, password };
    }
    Carried::Plain(span)
}

fn looks_like_key(half: &[u8]) -> bool {
    let mixed = half.iter().any(u8::is_ascii_digit)
        || (half.iter().any(u8::is_ascii_uppercase) && half.iter().any(u8::is_ascii_lowercase));
    half.len() >= SHORTEST_KEY && mixed && !half.contains(&b'@')
}

/// Some servers read `x_api_key` as `x-api-key`.
fn same_header(sent: &HeaderName, declared: &HeaderName) -> bool {
    let dashed = |byte: u8| if byte == b'_' { b'-' } else { byte };
    let (sent, declared) = (sent.as_str(), declared.as_str());
    sent.len() == declared.len() && sent.bytes().map(dashed).eq(declared.bytes().map(dashed))
}

/// Where the values of `key` are, after any separator that a server might accept.
fn values_of(
    query: &str,
    key: &str,
    is_named: fn(&str, &str) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    query.split(['&', ';']).filter_map(move |pair| {
        let start = next;
        next += pair.len() + 1;
        let (name, _) = pair.split_once('=')?;
        let (decoded, _) = form_urlencoded::parse(name.as_bytes()).next()?;
        is_named(&decoded, key).then(|| start + name.len() + 1..start + pair.len())
    })
}

fn header(parts: &[&[u8]]) -> Result<HeaderValue, Refusal> {
    let mut value = HeaderValue::from_maybe_shared(Bytes::from(parts.concat()))
        .map_err(|_| Refusal::bad_request("the credential does not fit in a header"))?;
    // Keeps it out of HTTP/2's header table, which later sessions on the connection could probe.
    value.set_sensitive(true);
    Ok(value)
}

fn set_query(head: &mut Parts, query: &str) -> Result<(), Refusal> {
    set_target(head, format!("{}?{query}", head.uri.path()))
}

fn set_target(head: &mut Parts, target: String) -> Result<(), Refusal> {
    let target = PathAndQuery::try_from(target)
        .map_err(|_| Refusal::bad_request("the URL is too long to take the credential"))?;
    head.uri = target.into();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELD: &str = "postern-0123456789abcdefXYZ";

    fn request(target: &str, header: Option<(&str, &str)>) -> Parts {
        let mut request = http::Request::get(target);
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        request.body(()).unwrap().into_parts().0
    }

    fn places() -> Vec<Place> {
        ["Authorization: Bearer {}", "X-Api-Key: {}", "?key={}"].map(|p| p.parse().unwrap()).into()
    }

    fn seen(head: &Parts) -> Vec<String> {
        let mut seen = Vec::new();
        for place in places() {
            credentials(head, &place, |found| seen.push(String::from_utf8_lossy(found).into()));
        }
        seen
    }

    fn swapped(mut head: Parts) -> Parts {
        replace(&mut head, &places(), |found| found == HELD.as_bytes(), "re&al").unwrap();
        head
    }

    fn basic(pair: &str) -> String {
        format!("Basic {}", STANDARD.encode(pair.replace("{}", HELD)))
    }

    #[test]
    fn the_swap_works_under_any_scheme() {
        for (sent, expected) in [
            (format!("Bearer {HELD}"), "Bearer re&al".to_owned()),
            (format!("token  {HELD}"), "token  re&al".to_owned()),
            (HELD.to_owned(), "re&al".to_owned()),
            (basic("x-access-token:{}"), basic("x-access-token:re&al")),
            (basic("{}:"), basic("re&al:")),
            (basic("{}:x-oauth-basic"), basic("re&al:x-oauth-basic")),
        ] {
            let head = request("/", Some(("authorization", &sent)));
            assert_eq!(seen(&head), [HELD], "{sent}");
            assert_eq!(swapped(head).headers["authorization"], expected);
        }
    }

    #[test]
    fn only_the_declared_query_key_changes() {
        let head = swapped(request(&format!("/a%2fb/{HELD}?q={HELD}&key={HELD}&z=%41"), None));
        assert_eq!(head.uri.to_string(), format!("/a%2fb/{HELD}?q={HELD}&key=re%26al&z=%41"));
    }

    #[test]
    fn a_placeholder_after_a_semicolon_is_part_of_another_value() {
        let head = swapped(request(&format!("/?key={HELD}&text=a;key={HELD}"), None));
        assert_eq!(head.uri.to_string(), format!("/?key=re%26al&text=a;key={HELD}"));
    }

    #[test]
    fn a_path_gets_the_secret_only_after_its_prefix_as_declared() {
        let swapped = |start: &str| {
            let mut head = request(&format!("{start}{HELD}/a"), None);
            let places = ["/v2/{}".parse().unwrap()];
            replace(&mut head, &places, |found| found == HELD.as_bytes(), "real").ok()?;
            Some(head.uri.to_string())
        };
        assert_eq!(swapped("/v2/").unwrap(), "/v2/real/a");
        for start in ["/V2/", "/v2%2F", "/%762/"] {
            assert_eq!(swapped(start), None, "{start}");
        }
    }

    #[test]
    fn a_second_key_cannot_hide_beside_the_placeholder() {
        let outsider = "ghp_outsider0123456789outsider";
        for pair in [format!("{outsider}:{{}}"), format!("{{}}:{outsider}")] {
            let seen = seen(&request("/", Some(("authorization", &basic(&pair)))));
            assert!(seen.contains(&outsider.to_owned()), "{pair}");
        }
        assert_eq!(seen(&request("/?a=1;%4bey=x", Some(("x_api_key", "y")))), ["y", "x"]);
    }

    #[test]
    fn an_empty_place_holds_no_credential() {
        assert!(seen(&request("/?key=", Some(("authorization", "Bearer")))).is_empty());
    }
}
