//! The JWT by which a platform vouches for a sandbox (RFC 7519), and the keys that sign it (RFC 7517).

use aws_lc_rs::digest::{Context, SHA256};
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents, UnparsedPublicKey,
};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

use crate::domain::{Audience, Invalid, JwtIssuer, SessionId, Time};

pub const MAX_TOKEN: usize = 8 << 10;
pub const MAX_KEYS: usize = 64;
/// How far the issuer's clock may be from this one, in seconds.
const CLOCK_SKEW: f64 = 60.0;
const P256_COORDINATE: usize = 32;

/// Parsed, but not verified. It cannot be printed, and no error quotes it.
pub struct IdentityToken<'a> {
    algorithm: Algorithm,
    key_id: Option<String>,
    claims: Map<String, Value>,
    signed: &'a [u8],
    signature: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Algorithm {
    Rs256,
    Es256,
}

pub struct PublicKey {
    id: Option<String>,
    material: Material,
}

enum Material {
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    /// An uncompressed point.
    P256(Vec<u8>),
}

impl<'a> IdentityToken<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self, Invalid> {
        if text.len() > MAX_TOKEN {
            return Err(Invalid(format!("it is longer than {MAX_TOKEN} bytes")));
        }
        let malformed = || Invalid::new("it is malformed");
        let parts = Vec::from_iter(text.splitn(3, |byte| *byte == b'.'));
        let [header, claims, signature] = parts[..] else { return Err(malformed()) };
        let decode = |part: &[u8]| BASE64_URL_SAFE_NO_PAD.decode(part).map_err(|_| malformed());
        let object = |part| -> Result<Map<String, Value>, Invalid> {
            serde_json::from_slice(&decode(part)?).map_err(|_| malformed())
        };
        let header = object(header)?;
        let algorithm = match header.get("alg").and_then(Value::as_str) {
            _ if header.contains_key("crit") => return Err(Invalid::new("it needs an extension")),
            Some("RS256") => Algorithm::Rs256,
            Some("ES256") => Algorithm::Es256,
            _ => return Err(Invalid::new("its algorithm is neither RS256 nor ES256")),
        };
        Ok(Self {
            algorithm,
            key_id: header.get("kid").and_then(Value::as_str).map(Into::into),
            claims: object(claims)?,
            signed: &text[..text.len() - signature.len() - 1],
            signature: decode(signature)?,
        })
    }

    pub fn names_issuer(&self, issuer: &JwtIssuer) -> bool {
        self.text("iss") == Some(&issuer.url)
    }

    /// The session that it names, if its claims are those that `issuer` pins.
    pub fn claimed_session(&self, issuer: &JwtIssuer, now: Time) -> Result<SessionId, Invalid> {
        let audiences = match self.claims.get("aud") {
            Some(Value::Array(all)) => &all[..],
            one => one.map(std::slice::from_ref).unwrap_or_default(),
        };
        let mut audiences = audiences.iter().filter_map(|it| it.as_str()?.parse::<Audience>().ok());
        let differs = |(name, values): &(&String, &Vec<String>)| {
            !values.iter().any(|value| self.text(name) == Some(value))
        };
        let time = |name: &str| self.claims.get(name).map(Value::as_f64);
        let (now, claim) = (now.millis() as f64 / 1000.0, &issuer.session.claim);
        if !self.names_issuer(issuer) {
            Err(Invalid::new("its `iss` is not the issuer's `url`"))
        } else if !audiences.any(|audience| audience == issuer.audience) {
            Err(Invalid::new("its `aud` is not the issuer's `audience`"))
        } else if let Some((name, _)) = issuer.claims.iter().find(differs) {
            Err(Invalid(format!("its `{name}` is not that in the issuer's `claims`")))
        } else if !time("exp").flatten().is_some_and(|end| now < end + CLOCK_SKEW) {
            Err(Invalid::new("it has expired, or has no `exp`"))
        } else if time("nbf").is_some_and(|start| start.is_none_or(|it| now < it - CLOCK_SKEW)) {
            Err(Invalid::new("it is not valid yet"))
        } else {
            let id = self.text(claim).and_then(|value| issuer.session.id(value));
            id.ok_or_else(|| Invalid(format!("it has no `{claim}` that fits in a session's id")))
        }
    }

    /// Whether it says that this key signed it.
    pub fn names_key(&self, key: &PublicKey) -> bool {
        let algorithm = match key.material {
            Material::Rsa(_) => Algorithm::Rs256,
            Material::P256(_) => Algorithm::Es256,
        };
        algorithm == self.algorithm && (self.key_id.is_none() || self.key_id == key.id)
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        let (signed, signature) = (self.signed, &self.signature[..]);
        let verify = || match &key.material {
            Material::Rsa(key) => key.verify(&RSA_PKCS1_2048_8192_SHA256, signed, signature),
            Material::P256(point) => {
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(signed, signature)
            }
        };
        self.names_key(key) && verify().is_ok()
    }

    /// Stands for it and the key in a cache of verified signatures.
    pub fn digest_with(&self, key: &PublicKey) -> [u8; 32] {
        let [first, second]: [&[u8]; 2] = match &key.material {
            Material::Rsa(key) => [&key.n, &key.e],
            Material::P256(point) => [point, &[]],
        };
        let mut context = Context::new(&SHA256);
        for part in [first, second, self.signed, &self.signature] {
            context.update(&part.len().to_be_bytes());
            context.update(part);
        }
        let mut digest = [0; 32];
        digest.copy_from_slice(context.finish().as_ref());
        digest
    }

    fn text(&self, claim: &str) -> Option<&str> {
        self.claims.get(claim)?.as_str()
    }
}

impl PublicKey {
    /// The keys of a JWK Set that can verify RS256 or ES256.
    pub fn all_in(set: &[u8]) -> Result<Vec<Self>, Invalid> {
        let set: Value = serde_json::from_slice(set).unwrap_or_default();
        let keys = set["keys"].as_array().ok_or_else(|| Invalid::new("it is not a JWK Set"))?;
        Ok(keys.iter().filter_map(Self::read).take(MAX_KEYS).collect())
    }

    fn read(key: &Value) -> Option<Self> {
        let bytes = |name: &str| BASE64_URL_SAFE_NO_PAD.decode(key[name].as_str()?).ok();
        // Some issuers write a number with a sign byte.
        let number = |name| Some(bytes(name)?.into_iter().skip_while(|it| *it == 0).collect());
        let coordinate = |name| bytes(name).filter(|it| it.len() == P256_COORDINATE);
        let is_unset_or = |name: &str, value: &str| key[name].is_null() || key[name] == value;
        let material = match key["kty"].as_str()? {
            _ if !is_unset_or("use", "sig") => return None,
            "RSA" if is_unset_or("alg", "RS256") => {
                Material::Rsa(RsaPublicKeyComponents { n: number("n")?, e: number("e")? })
            }
            "EC" if is_unset_or("alg", "ES256") && key["crv"] == "P-256" => {
                Material::P256([vec![4], coordinate("x")?, coordinate("y")?].concat())
            }
            _ => return None,
        };
        Some(Self { id: key["kid"].as_str().map(Into::into), material })
    }
}
