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
    P256,
    P384,
}

/// An RSA or ECDSA private key.
#[derive(Clone)]
pub struct SigningKey {
    signer: Arc<dyn rustls::sign::Signer>,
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
    /// Reads the first key of a PEM file, in PKCS #1, SEC 1 or PKCS #8 form.
    pub fn read(file: &Path) -> Result<Self, CredentialError> {
        load(file, Self::parse)
    }

    pub(super) fn parse(pem: &[u8]) -> Result<Self, &'static str> {
        const UNSUPPORTED: &str = "its key is malformed or unsupported; use RSA of 2048, 3072 or 4096 bits, or ECDSA on P-256 or P-384";
        let der = PrivateKeyDer::from_pem_slice(pem).or(Err("it holds no unencrypted PEM private key"))?;
        let key = rustls::crypto::ring::sign::any_supported_type(&der).or(Err(UNSUPPORTED))?;
        let schemes = [
            (Scheme::RSA_PKCS1_SHA256, Algorithm::Rsa),
            (Scheme::ECDSA_NISTP256_SHA256, Algorithm::P256),
            (Scheme::ECDSA_NISTP384_SHA384, Algorithm::P384),
        ];
        let chosen = schemes.into_iter().find_map(|(scheme, it)| Some((key.choose_scheme(&[scheme])?, it)));
        let (signer, algorithm) = chosen.ok_or(UNSUPPORTED)?;
        Ok(Self { signer: signer.into(), algorithm, public: key.public_key().ok_or(UNSUPPORTED)?.to_vec() })
    }

    /// A signature as X.509 has it.
    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.signer.sign(message)?)
    }

    /// A JSON Web Token, with the key ID that the API server derives from the public key.
    pub(super) fn token(&self, claims: &Value) -> Result<String, Error> {
        let (name, width) = match self.algorithm {
            Algorithm::Rsa => ("RS256", None),
            Algorithm::P256 => ("ES256", Some(32)),
            Algorithm::P384 => ("ES384", Some(48)),
        };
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
