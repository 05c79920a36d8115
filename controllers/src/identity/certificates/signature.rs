//! Checks a request's signature, with every key and hash that Go's `crypto/x509` takes.
//!
//! The check in `x509-parser` is not enough: it lacks P-224, P-521, ECDSA with SHA-1 or SHA-512, and most uses of RSA
//! keys under 2048 bits.

use std::ops::RangeInclusive;

use ring::signature::{self as ring_algorithms, UnparsedPublicKey, VerificationAlgorithm};
use rsa::{BoxedUint, Pkcs1v15Sign, Pss};
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha384, Sha512};
use yasna::Tag;

use crate::identity::curve::{Curve, EC_KEY};
use crate::identity::der::{bits, exactly, oid, parts, tagged, unsigned};
use crate::identity::key::RSA_KEY;

const ED25519: [u64; 4] = [1, 3, 101, 112];
const MGF1: [u64; 7] = [1, 2, 840, 113_549, 1, 1, 8];
/// Go takes no shorter modulus. Whoever creates a request chooses its key, so the work needs a bound as well.
const MODULUS_BITS: RangeInclusive<usize> = 1024..=16_384;

#[derive(Clone, Copy, PartialEq)]
enum Hash {
    Sha1,
    Sha256,
    Sha384,
    Sha512,
}

impl Hash {
    fn of(self, message: &[u8]) -> Vec<u8> {
        match self {
            Self::Sha1 => Sha1::digest(message).to_vec(),
            Self::Sha256 => Sha256::digest(message).to_vec(),
            Self::Sha384 => Sha384::digest(message).to_vec(),
            Self::Sha512 => Sha512::digest(message).to_vec(),
        }
    }
}

#[derive(Clone, Copy)]
enum Scheme {
    Pkcs1(Hash),
    Pss(Hash),
    Ecdsa(Hash),
    Ed25519,
}

impl Scheme {
    fn read(algorithm: &[u8]) -> Option<Self> {
        let (name, parameters) = identifier(algorithm)?;
        Some(match name[..] {
            [1, 2, 840, 113_549, 1, 1, 5] | [1, 3, 14, 3, 2, 29] => Self::Pkcs1(Hash::Sha1),
            [1, 2, 840, 113_549, 1, 1, 11] => Self::Pkcs1(Hash::Sha256),
            [1, 2, 840, 113_549, 1, 1, 12] => Self::Pkcs1(Hash::Sha384),
            [1, 2, 840, 113_549, 1, 1, 13] => Self::Pkcs1(Hash::Sha512),
            [1, 2, 840, 113_549, 1, 1, 10] => Self::Pss(pss_hash(&parameters?)?),
            [1, 2, 840, 10045, 4, 1] => Self::Ecdsa(Hash::Sha1),
            [1, 2, 840, 10045, 4, 3, 2] => Self::Ecdsa(Hash::Sha256),
            [1, 2, 840, 10045, 4, 3, 3] => Self::Ecdsa(Hash::Sha384),
            [1, 2, 840, 10045, 4, 3, 4] => Self::Ecdsa(Hash::Sha512),
            _ if name == ED25519 && parameters.is_none() => Self::Ed25519,
            _ => return None,
        })
    }
}

/// Whether `signature`, a BIT STRING, is one of `message` by the key in a SubjectPublicKeyInfo.
pub fn is_valid(public_key: &[u8], algorithm: &[u8], message: &[u8], signature: &[u8]) -> bool {
    check(public_key, algorithm, message, signature) == Some(true)
}

fn check(public_key: &[u8], algorithm: &[u8], message: &[u8], signature: &[u8]) -> Option<bool> {
    let [key_algorithm, key] = exactly(public_key)?;
    let ((kind, parameters), key, signature) = (identifier(&key_algorithm)?, bits(&key)?, bits(signature)?);
    let with_ring = |algorithm: &'static dyn VerificationAlgorithm| {
        UnparsedPublicKey::new(algorithm, &key).verify(message, &signature).is_ok()
    };
    Some(match Scheme::read(algorithm)? {
        Scheme::Ed25519 if kind == ED25519 && parameters.is_none() => with_ring(&ring_algorithms::ED25519),
        // The key goes into the certificate as it is, and Go reads only uncompressed points.
        Scheme::Ecdsa(hash) if kind == EC_KEY && key.first() == Some(&4) => {
            match (Curve::named(&oid(&parameters?)?)?, hash) {
                // Every kubelet uses this pair, and `ring` is the faster.
                (Curve::P256, Hash::Sha256) => with_ring(&ring_algorithms::ECDSA_P256_SHA256_ASN1),
                (curve, hash) => curve.verifies(&key, &hash.of(message), &signature),
            }
        }
        Scheme::Pkcs1(hash) if kind == RSA_KEY => {
            let padding = match hash {
                Hash::Sha1 => Pkcs1v15Sign::new::<Sha1>(),
                Hash::Sha256 => Pkcs1v15Sign::new::<Sha256>(),
                Hash::Sha384 => Pkcs1v15Sign::new::<Sha384>(),
                Hash::Sha512 => Pkcs1v15Sign::new::<Sha512>(),
            };
            rsa_key(&key)?.verify(padding, &hash.of(message), &signature).is_ok()
        }
        Scheme::Pss(hash) if kind == RSA_KEY => {
            let (key, digest) = (rsa_key(&key)?, hash.of(message));
            match hash {
                Hash::Sha1 => false,
                Hash::Sha256 => key.verify(Pss::<Sha256>::new(), &digest, &signature).is_ok(),
                Hash::Sha384 => key.verify(Pss::<Sha384>::new(), &digest, &signature).is_ok(),
                Hash::Sha512 => key.verify(Pss::<Sha512>::new(), &digest, &signature).is_ok(),
            }
        }
        _ => false,
    })
}

/// The name and the parameters of an AlgorithmIdentifier.
fn identifier(der: &[u8]) -> Option<(Vec<u64>, Option<Vec<u8>>)> {
    tagged(der).filter(|it| it.tag() == yasna::tags::TAG_SEQUENCE)?;
    let mut fields = parts(der)?.into_iter();
    Some((oid(&fields.next()?)?, fields.next()))
}

/// Go takes PSS only with one SHA-2 hash for both message and mask, and a salt as long as that hash.
fn pss_hash(parameters: &[u8]) -> Option<Hash> {
    let fields = parts(parameters)?;
    let field = |number| {
        let wrapped =
            fields.iter().find(|it| tagged(it).is_some_and(|it| it.tag() == Tag::context(number)))?;
        exactly(wrapped).map(|[value]| value)
    };
    let ((hash, _), (mask, mask_hash)) = (identifier(&field(0)?)?, identifier(&field(1)?)?);
    if mask != MGF1 || identifier(&mask_hash?)?.0 != hash {
        return None;
    }
    match (&hash[..], &unsigned(&field(2)?)?[..]) {
        ([2, 16, 840, 1, 101, 3, 4, 2, 1], [32]) => Some(Hash::Sha256),
        ([2, 16, 840, 1, 101, 3, 4, 2, 2], [48]) => Some(Hash::Sha384),
        ([2, 16, 840, 1, 101, 3, 4, 2, 3], [64]) => Some(Hash::Sha512),
        _ => None,
    }
}

fn rsa_key(der: &[u8]) -> Option<rsa::PublicKey> {
    let [modulus, exponent] = exactly(der)?.map(|it| Some(BoxedUint::from_be_slice_vartime(&unsigned(&it)?)));
    rsa::PublicKey::new_with_size_limits(modulus?, exponent?, MODULUS_BITS).ok()
}
