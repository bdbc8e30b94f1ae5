//! JSON Web Tokens, signed with RS256.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};

use super::Unavailable;
use crate::domain::{Secret, Time};

/// Adds the times to `claims`. GitHub allows ten minutes, and a server's clock may differ either way.
pub fn sign(pem: &Secret, key_id: Option<&str>, mut claims: Value) -> Result<Secret, Unavailable> {
    let unusable = |why: &dyn std::fmt::Display| Unavailable::Withheld(why.to_string());
    let key = match crate::tls::private_key(pem).map_err(|why| unusable(&why))? {
        PrivateKeyDer::Pkcs1(der) => RsaKeyPair::from_der(der.secret_pkcs1_der()),
        other => RsaKeyPair::from_pkcs8(other.secret_der()),
    };
    let key = key.map_err(|_| unusable(&"it is not an RSA key of 2048 bits or more"))?;
    let now = Time::now().timestamp().as_second();
    claims["iat"] = json!(now - 60);
    claims["exp"] = json!(now + 480);
    let mut header = json!({ "alg": "RS256", "typ": "JWT" });
    if let Some(id) = key_id {
        header["kid"] = id.into();
    }
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
        .map_err(|_| unusable(&"it cannot sign"))?;
    Ok(Secret::new(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))))
}
