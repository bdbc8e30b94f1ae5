//! A client's first message. Postern writes its own from what it has parsed, so the server never
//! reads a sandbox's spelling.

use bytes::BufMut;

use super::{Message, Parsed, put_text, split_number, split_text, tag, with_length};
use crate::domain::{Invalid, PostgresLogin, excerpt};

/// PostgreSQL's own limit.
pub const MAX_OPENING: usize = 10_004;
pub const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

/// Stands where the major version would, in a message that starts no session.
const SPECIAL: u16 = 1234;
const CANCEL: u16 = 5678;
const SSL: u16 = 5679;
const GSS_ENCRYPTION: u16 = 5680;
const MAJOR: u16 = 3;
/// Version 3.2 differs from 3.0 only in allowing longer cancel keys.
const NEWEST_MINOR: u16 = 2;
const EXTENSION: &str = "_pq_.";
/// No setting may have these names: each chooses who is logged in, or to what.
const FIXED: [&str; 6] =
    ["user", "database", "options", "replication", "role", "session_authorization"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Opening {
    SslRequest,
    GssEncRequest,
    /// `None` for a key of a length that Postern does not give out.
    Cancel(Option<CancelKey>),
    Startup(Startup),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Startup {
    pub login: PostgresLogin,
    /// Those in `options` first, as the server would apply them.
    pub settings: Vec<Setting>,
    minor: u16,
    extensions: Vec<String>,
}

/// A run-time parameter that changes neither the role nor the database.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Setting {
    name: String,
    value: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CancelKey {
    pub process: [u8; 4],
    pub secret: [u8; 4],
}

/// Whether these first bytes are PostgreSQL's, by their length and version.
pub fn is_opening(bytes: &[u8]) -> bool {
    let Some((length, &[high, low, _, _, ..])) = split_number(bytes) else { return false };
    length as usize <= MAX_OPENING && matches!(u16::from_be_bytes([high, low]), MAJOR | SPECIAL)
}

impl Opening {
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let Some((length, _)) = split_number(bytes) else { return Ok(None) };
        let length = length as usize;
        if !(8..=MAX_OPENING).contains(&length) {
            return Err(Invalid::new("this is not a PostgreSQL start-up message, or is too long"));
        }
        let Some((version, body)) = bytes.get(4..length).and_then(split_number) else {
            return Ok(None);
        };
        let opening = match ((version >> 16) as u16, version as u16) {
            (SPECIAL, SSL) if body.is_empty() => Self::SslRequest,
            (SPECIAL, GSS_ENCRYPTION) if body.is_empty() => Self::GssEncRequest,
            (SPECIAL, CANCEL) => Self::Cancel(CancelKey::parse(body)),
            (MAJOR, minor) => Self::Startup(Startup::parse(minor, body)?),
            (major, minor) => {
                return Err(Invalid(format!("protocol {major}.{minor} is not supported, only 3")));
            }
        };
        Ok(Some((opening, length)))
    }
}

impl Startup {
    fn parse(minor: u16, mut body: &[u8]) -> Result<Self, Invalid> {
        let unended = || Invalid::new("the start-up parameters do not end as they should");
        let (mut user, mut database, mut options) = ("", "", &b""[..]);
        let (mut given, mut extensions) = (Vec::new(), Vec::new());
        while body != [0] {
            let (name, rest) = split_text(body).ok_or_else(unended)?;
            let (value, rest) = split_text(rest).ok_or_else(unended)?;
            body = rest;
            match utf8(name)? {
                "user" => user = utf8(value)?,
                "database" => database = utf8(value)?,
                "options" => options = value,
                "replication" if is_false(value) => {}
                name if name.starts_with(EXTENSION) => extensions.push(name.into()),
                name => given.push(Setting::new(name, value)?),
            }
        }
        if user.is_empty() {
            return Err(Invalid::new("the start-up message names no user"));
        }
        // As the server does.
        let cut = |name: &str| name[..name.floor_char_boundary(PostgresLogin::MAX_NAME)].to_owned();
        let database = if database.is_empty() { user } else { database };
        let login = PostgresLogin { user: cut(user), database: cut(database) };
        Ok(Self { login, settings: [settings_in(options)?, given].concat(), minor, extensions })
    }

    /// What the client must be told first, if it has asked for more than version 3.2.
    pub fn negotiation(&self) -> Option<Message> {
        (self.minor > NEWEST_MINOR || !self.extensions.is_empty()).then(|| {
            let mut body = Vec::new();
            body.put_u16(MAJOR);
            body.put_u16(self.minor.min(NEWEST_MINOR));
            body.put_u32(self.extensions.len() as u32);
            self.extensions.iter().for_each(|name| put_text(&mut body, name.as_bytes()));
            Message { tag: tag::NEGOTIATE_VERSION, body }
        })
    }

    /// A start-up message of version 3.0, which every server takes.
    pub fn bytes(login: &PostgresLogin, settings: &[Setting]) -> Vec<u8> {
        let fixed = [("user", login.user.as_bytes()), ("database", login.database.as_bytes())];
        let mut body = Vec::new();
        body.put_u16(MAJOR);
        body.put_u16(0);
        for (name, value) in settings.iter().map(|it| (&*it.name, &*it.value)).chain(fixed) {
            put_text(&mut body, name.as_bytes());
            put_text(&mut body, value);
        }
        body.put_u8(0);
        with_length(&body)
    }
}

impl Setting {
    fn new(name: &str, value: &[u8]) -> Result<Self, Invalid> {
        let is_plain = |b: u8| b.is_ascii_alphanumeric() || b"_.$".contains(&b);
        let is_extension = name.to_ascii_lowercase().starts_with(EXTENSION);
        if name.is_empty() || !name.bytes().all(is_plain) || is_extension {
            return Err(Invalid(format!("\"{}\" is not the name of a setting", excerpt(name, 80))));
        }
        if let Some(fixed) = FIXED.iter().find(|fixed| fixed.eq_ignore_ascii_case(name)) {
            return Err(Invalid(format!(
                "`{fixed}` cannot be set at start-up, as Postern's config fixes the login"
            )));
        }
        Ok(Self { name: name.into(), value: value.into() })
    }
}

impl CancelKey {
    /// From the body of a BackendKeyData, or the end of a CancelRequest.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (process, secret) = body.split_first_chunk()?;
        Some(Self { process: *process, secret: secret.try_into().ok()? })
    }

    pub fn message(self) -> Message {
        Message { tag: tag::BACKEND_KEY, body: [self.process, self.secret].concat() }
    }

    pub fn request(self) -> Vec<u8> {
        let version = [SPECIAL, CANCEL].map(u16::to_be_bytes);
        with_length(&[version.as_flattened(), &self.process, &self.secret].concat())
    }
}

impl std::fmt::Debug for CancelKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the cancel key of process {}", u32::from_be_bytes(self.process))
    }
}

/// `options` is a server's command line. Only `-c NAME=VALUE` and `--NAME=VALUE` are taken.
fn settings_in(options: &[u8]) -> Result<Vec<Setting>, Invalid> {
    let invalid = || Invalid::new("`options` takes only settings, as in -c search_path=app");
    let (mut words, mut settings) = (words(options).into_iter(), Vec::new());
    while let Some(word) = words.next() {
        let setting = match &word[..] {
            b"-c" => words.next().ok_or_else(invalid)?,
            [b'-', b'c' | b'-', rest @ ..] => rest.into(),
            _ => return Err(invalid()),
        };
        let equals = memchr::memchr(b'=', &setting).ok_or_else(invalid)?;
        let name = utf8(&setting[..equals])?.replace('-', "_");
        settings.push(Setting::new(&name, &setting[equals + 1..])?);
    }
    Ok(settings)
}

/// Splits at white space, which a backslash escapes.
fn words(text: &[u8]) -> Vec<Vec<u8>> {
    let (mut words, mut word, mut bytes) = (Vec::new(), Vec::new(), text.iter().copied());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

fn is_false(value: &[u8]) -> bool {
    ["false", "off", "no", "0"].iter().any(|word| word.as_bytes().eq_ignore_ascii_case(value))
}

fn utf8(name: &[u8]) -> Result<&str, Invalid> {
    str::from_utf8(name).map_err(|_| Invalid::new("a name in the start-up message is not UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `|` stands for a zero byte.
    fn startup(minor: u8, parameters: &str) -> Result<Startup, Invalid> {
        let body = [&[0, 3, 0, minor], parameters.replace('|', "\0").as_bytes()].concat();
        match Opening::parse(&with_length(&body))? {
            Some((Opening::Startup(startup), _)) => Ok(startup),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn settings_are_passed_on_and_options_come_first() {
        let options = r"-c search_path=a,\ b  --statement-timeout=5s -cx.y==";
        let given = format!("user|u|TimeZone|UTC|options|{options}|replication|OFF||");
        let Startup { login, settings, .. } = startup(0, &given).unwrap();
        let sent = String::from_utf8(Startup::bytes(&login, &settings)[8..].into()).unwrap();
        assert_eq!(
            sent.replace('\0', "|"),
            "search_path|a, b|statement_timeout|5s|x.y|=|TimeZone|UTC|user|u|database|u||"
        );
    }

    #[test]
    fn nothing_at_start_up_changes_the_role_or_the_database() {
        for parameter in [
            "role|admin",
            "ROLE|admin",
            "Session_Authorization|admin",
            "replication|database",
            "replication|t",
            "USER|admin",
            "options|-c role=admin",
            "options|-crole=admin",
            r"options|-c r\ole=admin",
            "options|--session-authorization=admin",
            "options|-c a=b\t-c Role=admin",
            "options|-c user=admin",
            "options|-c options=-crole=admin",
            "options|-c database=other",
            "options|-E",
            "options|other",
            "options|-c",
            "options|-c role",
            "role |admin",
            "_pQ_.a|1",
        ] {
            assert!(startup(0, &format!("user|u|{parameter}||")).is_err(), "{parameter}");
        }
    }

    #[test]
    fn a_newer_version_or_an_extension_is_negotiated_away() {
        let told = |minor, more| startup(minor, &format!("user|u|{more}|")).unwrap().negotiation();
        assert!(told(0, "").is_none() && told(2, "").is_none());
        assert_eq!(told(9, "").unwrap().body, b"\0\x03\0\x02\0\0\0\0");
        assert_eq!(told(0, "_pq_.a|1|").unwrap().body, b"\0\x03\0\0\0\0\0\x01_pq_.a\0");
    }

    #[test]
    fn what_is_malformed_is_refused_at_once() {
        for parameters in ["", "|", "user|u|", "user|u", "user|u||x", "database|d||", "user|u|||"] {
            assert!(startup(0, parameters).is_err(), "{parameters}");
        }
        for bytes in [&b"GET "[..], b"\0\0\0\x07", b"\0\0\0\x08\0\x02\0\0"] {
            assert!(Opening::parse(bytes).is_err() && !is_opening(bytes));
        }
        assert_eq!(Opening::parse(&SSL_REQUEST), Ok(Some((Opening::SslRequest, 8))));
        let long = with_length(&[&[0x04, 0xd2, 0x16, 0x2e][..], &[7; 36]].concat());
        assert_eq!(Opening::parse(&long), Ok(Some((Opening::Cancel(None), 44))));
    }
}
