//! TLS failures in words. rustls displays most of its errors as the names of their variants.

use std::fmt::Debug;
use std::io;

use rustls::{AlertDescription, CertificateError, Error, InvalidMessage, PeerIncompatible};

use super::verify::MissingIssuer;
use crate::domain::Time;

const NOTHING_SHARED: &str =
    "it has no TLS 1.2 or 1.3 with an ECDHE key exchange and an AES-GCM or ChaCha20 cipher";

/// The TLS error inside an I/O error.
pub fn cause(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

/// A clause in which "it" is the peer.
pub fn explain(error: &Error) -> String {
    match error {
        Error::InvalidCertificate(why) => explain_certificate(why),
        Error::AlertReceived(AlertDescription::HandshakeFailure) => {
            format!("it rejected the handshake: it wants a client certificate, or {NOTHING_SHARED}")
        }
        Error::AlertReceived(AlertDescription::CertificateRequired) => {
            "it requires a client certificate".into()
        }
        Error::AlertReceived(AlertDescription::UnknownCA) => {
            "it does not trust the CA of the certificate".into()
        }
        Error::AlertReceived(
            AlertDescription::ProtocolVersion | AlertDescription::InsufficientSecurity,
        )
        | Error::PeerIncompatible(
            PeerIncompatible::NoCipherSuitesInCommon
            | PeerIncompatible::NoKxGroupsInCommon
            | PeerIncompatible::ServerDoesNotSupportTls12Or13
            | PeerIncompatible::SignatureAlgorithmsExtensionRequired
            | PeerIncompatible::Tls12NotOffered
            | PeerIncompatible::Tls12NotOfferedOrEnabled,
        ) => NOTHING_SHARED.into(),
        Error::AlertReceived(AlertDescription::Unknown(code)) => {
            format!("it sent the TLS alert {code}")
        }
        Error::AlertReceived(alert) => format!("it sent the TLS alert \"{}\"", words(alert)),
        Error::PeerIncompatible(why) => format!("its TLS is incompatible ({})", words(why)),
        Error::PeerMisbehaved(why) => format!("it broke the rules of TLS ({})", words(why)),
        Error::InvalidMessage(
            InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
        ) => "it does not speak TLS".into(),
        Error::InvalidMessage(why) => format!("it sent a malformed TLS message ({})", words(why)),
        Error::NoApplicationProtocol => "it offers no version of HTTP in ALPN".into(),
        other => format!("TLS failed ({})", words(other)),
    }
}

fn explain_certificate(error: &CertificateError) -> String {
    let at = |time: &rustls::pki_types::UnixTime| {
        Time::from_millis(i64::try_from(time.as_secs()).unwrap_or(0).saturating_mul(1000))
    };
    let what = match error {
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired at {}", at(not_after))
        }
        CertificateError::Expired => "has expired".into(),
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}", at(not_before))
        }
        CertificateError::NotValidYet => "is not valid yet".into(),
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            "is for another name".into()
        }
        _ if is_untrusted(error) => "does not lead to a trusted CA".into(),
        CertificateError::Other(other) => format!("is not acceptable ({})", words(&other.0)),
        other => format!("is not acceptable ({})", words(other)),
    };
    format!("its certificate {what}")
}

/// Whether trusting one more certificate could make it valid.
pub fn is_untrusted(error: &CertificateError) -> bool {
    match error {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => true,
        // A self-signed certificate and one of version 1 fail before their issuer is looked for.
        CertificateError::Other(other) => {
            other.0.is::<MissingIssuer>()
                || matches!(&*words(&other.0), "ca used as end entity" | "unsupported cert version")
        }
        _ => false,
    }
}

/// The name of an enum's variant as lower-case words, without its fields.
fn words(variant: &impl Debug) -> String {
    let (mut words, mut follows_lower) = (String::new(), false);
    for letter in format!("{variant:?}").chars().take_while(char::is_ascii_alphanumeric) {
        if letter.is_ascii_uppercase() && follows_lower {
            words.push(' ');
        }
        follows_lower = !letter.is_ascii_uppercase();
        words.push(letter.to_ascii_lowercase());
    }
    words.trim_end_matches(" context").into()
}

#[cfg(test)]
mod tests {
    use rustls::{ContentType, PeerMisbehaved};

    use super::*;

    #[test]
    fn an_error_without_a_sentence_of_its_own_still_reads_as_words() {
        let unexpected =
            Error::InappropriateMessage { expect_types: vec![], got_type: ContentType::Alert };
        for (error, text) in [
            (unexpected, "TLS failed (inappropriate message)"),
            (
                PeerMisbehaved::SelectedUnofferedCipherSuite.into(),
                "it broke the rules of TLS (selected unoffered cipher suite)",
            ),
            (Error::AlertReceived(AlertDescription::Unknown(200)), "it sent the TLS alert 200"),
            (
                CertificateError::InvalidPurpose.into(),
                "its certificate is not acceptable (invalid purpose)",
            ),
        ] {
            assert_eq!(explain(&error), text);
        }
    }
}
