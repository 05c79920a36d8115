//! Reads the private keys that Go signs with and `ring` refuses: other curves, other sizes of RSA, and EC keys
//! without their public half.

use std::sync::Arc;

use rsa::{BoxedUint, Pkcs1v15Sign};
use rustls::pki_types::PrivateKeyDer;
use sha2::{Digest, Sha256};
use yasna::Tag;
use yasna::models::ObjectIdentifier;

use super::curve::{Curve, EC_KEY};
use super::der::{bits, exactly, octets, oid, parts, tagged, unsigned};
use super::key::{Algorithm, RSA_KEY, SigningKey};

pub fn read(key: &PrivateKeyDer) -> Option<SigningKey> {
    match key {
        PrivateKeyDer::Pkcs1(key) => read_rsa(key.secret_pkcs1_der()),
        PrivateKeyDer::Sec1(key) => read_ec(key.secret_sec1_der(), None),
        PrivateKeyDer::Pkcs8(key) => {
            let [_version, algorithm, key, ..] = &parts(key.secret_pkcs8_der())?[..] else { return None };
            let ([kind, parameters], key) = (exactly(algorithm)?, octets(key)?);
            match oid(&kind)? {
                kind if kind == RSA_KEY => read_rsa(&key),
                kind if kind == EC_KEY => read_ec(&key, Some(parameters)),
                _ => None,
            }
        }
        _ => None,
    }
}

fn read_rsa(der: &[u8]) -> Option<SigningKey> {
    let [_version, modulus, exponent, private, p, q, _, _, _, others @ ..] = &parts(der)?[..] else {
        return None;
    };
    let number = |der: &[u8]| Some(BoxedUint::from_be_slice_vartime(&unsigned(der)?));
    let mut primes = vec![number(p)?, number(q)?];
    for other in others.first().map_or(Some(Vec::new()), |list| parts(list))? {
        primes.push(number(parts(&other)?.first()?)?);
    }
    if number(modulus)?.bit_width() < 1024 {
        return None;
    }
    let key = rsa::PrivateKey::from_components(number(modulus)?, number(exponent)?, number(private)?, primes)
        .ok()?;
    let sign = move |message: &[u8]| {
        key.sign_with_rng(&mut rand::rng(), Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(message)).ok()
    };
    let public = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| [modulus, exponent].iter().for_each(|it| fields.next().write_der(it)));
    });
    Some(SigningKey::new(Algorithm::Rsa, public_key_info(&RSA_KEY, None, &public), Arc::new(sign)))
}

/// PKCS #8 names the curve outside the key, and SEC 1 inside.
fn read_ec(der: &[u8], curve: Option<Vec<u8>>) -> Option<SigningKey> {
    let fields = parts(der)?;
    let [_version, scalar, optional @ ..] = &fields[..] else { return None };
    let (mut curve, mut stated_point) = (curve, None);
    for field in optional {
        let [value] = exactly(field)?;
        match tagged(field)?.tag() {
            tag if tag == Tag::context(0) => curve = curve.or(Some(value)),
            tag if tag == Tag::context(1) => stated_point = Some(bits(&value)?),
            _ => return None,
        }
    }
    let curve = Curve::named(&oid(&curve?)?)?;
    let (point, sign) = curve.signer(&octets(scalar)?)?;
    // A damaged key would make signatures that nobody accepts. A compressed point has only the first coordinate.
    let is_intact = |stated: Vec<u8>| stated == point || stated.get(1..) == point.get(1..=point.len() / 2);
    if !stated_point.is_none_or(is_intact) {
        return None;
    }
    Some(SigningKey::new(Algorithm::Ecdsa(curve), public_key_info(&EC_KEY, Some(curve), &point), sign))
}

fn public_key_info(kind: &[u64], curve: Option<Curve>, key: &[u8]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|info| {
            info.next().write_sequence(|algorithm| {
                algorithm.next().write_oid(&ObjectIdentifier::from_slice(kind));
                match curve {
                    Some(curve) => algorithm.next().write_oid(&ObjectIdentifier::from_slice(curve.oid())),
                    None => algorithm.next().write_null(),
                }
            });
            info.next().write_bitvec_bytes(key, key.len() * 8);
        });
    })
}
