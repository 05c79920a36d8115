//! Private keys, and the signatures that they make.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64_URL, Engine};
use rustls::SignatureScheme as Scheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use shoal_actors::Error;

use super::curve::Curve;
use super::private_key;

/// The algorithm of an RSA key.
pub(super) const RSA_KEY: [u64; 7] = [1, 2, 840, 113_549, 1, 1, 1];

/// Makes a signature as X.509 has it.
pub(super) type SignFn = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;

/// Why a key or certificate file cannot be used. It never quotes the file.
#[derive(Debug, thiserror::Error)]
#[error("{file:?}: {cause}")]
pub struct CredentialError {
    file: PathBuf,
    cause: String,
}

impl CredentialError {
    pub(super) fn new(file: &Path, cause: impl fmt::Display) -> Self {
        Self { file: file.into(), cause: cause.to_string() }
    }
}

/// Reads a file, and names it in any error.
pub(super) fn load<T>(
    file: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, &'static str>,
) -> Result<T, CredentialError> {
    let text = std::fs::read(file).map_err(|cause| CredentialError::new(file, cause))?;
    parse(&text).map_err(|cause| CredentialError::new(file, cause))
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Algorithm {
    Rsa,
    Ecdsa(Curve),
    Ed25519,
}

impl Algorithm {
    /// Its name in a token, and for ECDSA the width of each of a signature's two numbers there.
    fn in_tokens(self) -> Result<(&'static str, Option<usize>), &'static str> {
        match self {
            Self::Rsa => Ok(("RS256", None)),
            Self::Ecdsa(Curve::P256) => Ok(("ES256", Some(32))),
            Self::Ecdsa(Curve::P384) => Ok(("ES384", Some(48))),
            Self::Ecdsa(Curve::P521) => Ok(("ES512", Some(66))),
            Self::Ecdsa(Curve::P224) | Self::Ed25519 => {
                Err("the API server takes no token of such a key; use RSA, or ECDSA on P-256, P-384 or P-521")
            }
        }
    }
}

/// An RSA or ECDSA private key.
#[derive(Clone)]
pub struct SigningKey {
    sign: SignFn,
    pub(super) algorithm: Algorithm,
    /// Its SubjectPublicKeyInfo.
    pub(super) public: Vec<u8>,
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({:?})", self.algorithm)
    }
}

impl SigningKey {
    /// Reads the first key of a PEM file, in PKCS #1, SEC 1 or PKCS #8 form, and checks that it can sign tokens.
    pub fn read(file: &Path) -> Result<Self, CredentialError> {
        load(file, |pem| Self::parse(pem).and_then(|key| key.algorithm.in_tokens().map(|_| key)))
    }

    pub(super) fn new(algorithm: Algorithm, public: Vec<u8>, sign: SignFn) -> Self {
        Self { sign, algorithm, public }
    }

    /// Any key that a CA may have.
    pub(super) fn parse(pem: &[u8]) -> Result<Self, &'static str> {
        const UNSUPPORTED: &str =
            "its key is malformed or unsupported; use RSA of 1024 bits or more, or ECDSA on a NIST curve";
        let der = PrivateKeyDer::from_pem_slice(pem).or(Err("it holds no unencrypted PEM private key"))?;
        Self::with_ring(&der).or_else(|| private_key::read(&der)).ok_or(UNSUPPORTED)
    }

    /// Tries `ring`, which supports the usual keys and is faster.
    fn with_ring(der: &PrivateKeyDer) -> Option<Self> {
        let key = rustls::crypto::ring::sign::any_supported_type(der).ok()?;
        let schemes = [
            (Scheme::RSA_PKCS1_SHA256, Algorithm::Rsa),
            (Scheme::ECDSA_NISTP256_SHA256, Algorithm::Ecdsa(Curve::P256)),
            (Scheme::ECDSA_NISTP384_SHA384, Algorithm::Ecdsa(Curve::P384)),
            (Scheme::ED25519, Algorithm::Ed25519),
        ];
        let (signer, algorithm) =
            schemes.into_iter().find_map(|(scheme, it)| Some((key.choose_scheme(&[scheme])?, it)))?;
        Some(Self::new(
            algorithm,
            key.public_key()?.to_vec(),
            Arc::new(move |message| signer.sign(message).ok()),
        ))
    }

    /// A signature as X.509 has it.
    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        (self.sign)(message).ok_or_else(|| Error::new("the key failed to sign"))
    }

    /// A JSON Web Token, with the key ID that the API server derives from the public key.
    pub(super) fn token(&self, claims: &Value) -> Result<String, Error> {
        let (name, width) = self.algorithm.in_tokens().map_err(Error::new)?;
        let header = json!({"alg": name, "kid": BASE64_URL.encode(Sha256::digest(&self.public))});
        let message = [&header, claims].map(|part| BASE64_URL.encode(part.to_string())).join(".");
        let mut signature = self.sign(message.as_bytes())?;
        if let Some(width) = width {
            // A token has ECDSA's two numbers side by side, at a fixed width.
            let numbers =
                yasna::parse_der(&signature, |it| it.collect_sequence_of(|it| it.read_bigint_bytes()))?;
            let fixed = |(number, _): &(Vec<u8>, bool)| {
                let padded = [&vec![0; width][..], number].concat();
                padded[number.len()..].to_vec()
            };
            signature = numbers.iter().flat_map(fixed).collect();
        }
        Ok(format!("{message}.{}", BASE64_URL.encode(signature)))
    }
}
