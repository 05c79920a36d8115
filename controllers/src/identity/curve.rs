//! ECDSA on the four curves that Go knows, with any hash.

use std::sync::Arc;

use ecdsa::signature::hazmat::{PrehashSigner, PrehashVerifier};
use sha2::{Digest, Sha256, Sha384, Sha512};

use super::key::SignFn;

/// The algorithm of a key on any of them.
pub const EC_KEY: [u64; 6] = [1, 2, 840, 10045, 2, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    P224,
    P256,
    P384,
    P521,
}

/// Evaluates `$body` with `$module` as the curve's `ecdsa` module.
macro_rules! on_curve {
    ($curve:expr, $module:ident => $body:expr) => {
        match $curve {
            Curve::P224 => {
                use p224::ecdsa as $module;
                $body
            }
            Curve::P256 => {
                use p256::ecdsa as $module;
                $body
            }
            Curve::P384 => {
                use p384::ecdsa as $module;
                $body
            }
            Curve::P521 => {
                use p521::ecdsa as $module;
                $body
            }
        }
    };
}

impl Curve {
    pub fn named(oid: &[u64]) -> Option<Self> {
        [Self::P224, Self::P256, Self::P384, Self::P521].into_iter().find(|curve| curve.oid() == oid)
    }

    pub fn oid(self) -> &'static [u64] {
        match self {
            Self::P224 => &[1, 3, 132, 0, 33],
            Self::P256 => &[1, 2, 840, 10045, 3, 1, 7],
            Self::P384 => &[1, 3, 132, 0, 34],
            Self::P521 => &[1, 3, 132, 0, 35],
        }
    }

    /// Whether a DER signature of `digest` is from the key at `point`.
    pub fn verifies(self, point: &[u8], digest: &[u8], signature: &[u8]) -> bool {
        on_curve!(self, curve => {
            let signature = curve::Signature::from_der(signature);
            let key = curve::VerifyingKey::from_sec1_bytes(point);
            key.and_then(|key| key.verify_prehash(digest, &signature?)).is_ok()
        })
    }

    /// The hash that Go signs with. It knows no signature with SHA-224.
    fn digest(self, message: &[u8]) -> Vec<u8> {
        match self {
            Self::P224 | Self::P256 => Sha256::digest(message).to_vec(),
            Self::P384 => Sha384::digest(message).to_vec(),
            Self::P521 => Sha512::digest(message).to_vec(),
        }
    }

    /// The uncompressed point of a private key, and a function that makes its DER signatures.
    pub fn signer(self, scalar: &[u8]) -> Option<(Vec<u8>, SignFn)> {
        on_curve!(self, curve => {
            let key = curve::SigningKey::from_slice(scalar).ok()?;
            let point = key.verifying_key().to_sec1_point(false).as_bytes().to_vec();
            let sign = move |message: &[u8]| {
                let signature: curve::Signature = key.sign_prehash(&self.digest(message)).ok()?;
                Some(signature.to_der().as_bytes().to_vec())
            };
            Some((point, Arc::new(sign)))
        })
    }
}
