//! A CA, and the certificates that it issues.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use pem::{EncodeConfig, LineEnding, Pem};
use ring::rand::{SecureRandom, SystemRandom};
use shoal_actors::Error;
use yasna::models::{ObjectIdentifier, TaggedDerValue};
use yasna::tags::{TAG_GENERALIZEDTIME, TAG_UTCTIME};
use yasna::{Tag, construct_der as der};

use super::x509::{ALTERNATIVE_NAMES, ATTRIBUTES, Certificate, DNS, EMAIL, IP, Request, URI};
use crate::identity::curve::Curve;
use crate::identity::key::{Algorithm, CredentialError, SigningKey, load};
use crate::identity::{after, before};

/// Allows for clocks that run behind.
const BACKDATE: Duration = Duration::from_mins(5);
/// From this lifetime on, the backdated time counts as part of it.
const LONG_LIFETIME: Duration = Duration::from_hours(8);

/// The files of a CA. They are read for each certificate, so they can be replaced without a restart.
#[derive(Clone, Debug)]
pub struct Authority {
    certificate: PathBuf,
    key: PathBuf,
}

impl Authority {
    /// Checks that the files hold one PEM certificate and a key.
    ///
    /// The two need not belong together yet, as they are replaced one after the other. Until they do, each request
    /// fails, and the other controllers run.
    pub fn open(certificate: PathBuf, key: PathBuf) -> Result<Self, CredentialError> {
        load(&key, SigningKey::parse)?;
        load(&certificate, only_certificate)?;
        Ok(Self { certificate, key })
    }

    pub(super) fn load(&self) -> Result<Issuer, CredentialError> {
        let key = load(&self.key, SigningKey::parse)?;
        load(&self.certificate, |pem| Issuer::new(pem, key))
    }
}

fn only_certificate(pem: &[u8]) -> Result<Certificate, &'static str> {
    let certificate = Certificate::parse(pem).ok_or("it holds no well-formed PEM certificate")?;
    if String::from_utf8_lossy(pem).matches("-----BEGIN CERTIFICATE-----").count() > 1 {
        return Err("it holds several certificates; leave only the one that signs");
    }
    Ok(certificate)
}

pub(super) struct Issuer {
    certificate: Certificate,
    key: SigningKey,
}

impl Issuer {
    pub fn new(pem: &[u8], key: SigningKey) -> Result<Self, &'static str> {
        let certificate = only_certificate(pem)?;
        if certificate.public_key != key.public {
            return Err("its certificate does not belong to the key");
        }
        Ok(Self { certificate, key })
    }

    /// Issues a PEM certificate that is not a CA, and that expires no later than its issuer.
    pub fn issue(
        &self,
        request: &Request,
        usages: &[&str],
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<String, Error> {
        let ca = &self.certificate;
        if ca.not_after <= now {
            return Err(Error::new(format!("the signing CA expired at {}; replace its files", ca.not_after)));
        }
        let start = before(now, BACKDATE);
        let end = after(if lifetime < LONG_LIFETIME { now } else { start }, lifetime).min(ca.not_after);
        let mut serial = [0; 16];
        SystemRandom::new().fill(&mut serial).map_err(|_| Error::new("the system gave no random numbers"))?;
        let algorithm = match self.key.algorithm {
            Algorithm::Rsa => sequence([oid(&[1, 2, 840, 113_549, 1, 1, 11]), der(|it| it.write_null())]),
            Algorithm::Ecdsa(Curve::P224 | Curve::P256) => sequence([oid(&[1, 2, 840, 10045, 4, 3, 2])]),
            Algorithm::Ecdsa(Curve::P384) => sequence([oid(&[1, 2, 840, 10045, 4, 3, 3])]),
            Algorithm::Ecdsa(Curve::P521) => sequence([oid(&[1, 2, 840, 10045, 4, 3, 4])]),
            Algorithm::Ed25519 => sequence([oid(&[1, 3, 101, 112])]),
        };
        let extensions = self.extensions(request, usages)?;
        let body = sequence([
            der(|it| it.write_tagged(Tag::context(0), |it| it.write_u8(2))),
            der(|it| it.write_bigint_bytes(&serial, true)),
            algorithm.clone(),
            ca.subject.clone(),
            sequence([time(start), time(end)]),
            subject(request),
            request.public_key.clone(),
            der(|it| it.write_tagged(Tag::context(3), |it| it.write_der(&extensions))),
        ]);
        let signature = self.key.sign(&body)?;
        let certificate =
            sequence([body, algorithm, der(|it| it.write_bitvec_bytes(&signature, signature.len() * 8))]);
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        Ok(pem::encode_config(&Pem::new("CERTIFICATE", certificate), config))
    }

    fn extensions(&self, request: &Request, usages: &[&str]) -> Result<Vec<u8>, Error> {
        let (mut flags, mut purposes) = (0_u16, Vec::new());
        for name in usages {
            match Usage::named(name) {
                Some(Usage::Bit(bit)) => flags |= 0x8000 >> bit,
                Some(Usage::Purpose(purpose)) if purposes.contains(&purpose) => {}
                Some(Usage::Purpose(purpose)) => purposes.push(purpose),
                None => return Err(Error::new(format!("the usage {name:?} is unknown")).terminal()),
            }
        }
        let mut all = Vec::new();
        let mut add = |arc, critical: bool, value: Vec<u8>| {
            let critical = critical.then(|| der(|it| it.write_bool(true)));
            all.push(sequence(
                [Some(oid(&[2, 5, 29, arc])), critical, Some(der(|it| it.write_bytes(&value)))]
                    .into_iter()
                    .flatten(),
            ));
        };
        // Key usage, extended key usage, basic constraints and the authority's key ID.
        if flags != 0 {
            let length = 16 - flags.trailing_zeros() as usize;
            add(
                15,
                true,
                der(|it| it.write_bitvec_bytes(&flags.to_be_bytes()[..length.div_ceil(8)], length)),
            );
        }
        if !purposes.is_empty() {
            // KCM's order: `any`, those of PKIX, and then the vendors'.
            purposes.sort_by_key(|it| (it[..2] != [2, 5], !it.starts_with(&[1, 3, 6, 1, 5]), it.clone()));
            add(37, false, sequence(purposes.iter().map(|it| oid(it))));
        }
        add(19, true, sequence([]));
        if let Some(id) = &self.certificate.key_id {
            add(35, false, sequence([primitive(Tag::context(0), id)]));
        }
        if !request.names.is_empty() {
            let of = |kind| request.names.iter().filter(move |(tag, _)| *tag == kind);
            let names = [DNS, EMAIL, IP, URI]
                .into_iter()
                .flat_map(of)
                .map(|(tag, name)| primitive(Tag::context(*tag), name));
            add(ALTERNATIVE_NAMES, request.subject.is_empty(), sequence(names));
        }
        Ok(sequence(all))
    }
}

enum Usage {
    Bit(u8),
    Purpose(Vec<u64>),
}

impl Usage {
    fn named(name: &str) -> Option<Self> {
        let pkix = |arc| Self::Purpose(vec![1, 3, 6, 1, 5, 5, 7, 3, arc]);
        Some(match name {
            "signing" | "digital signature" => Self::Bit(0),
            "content commitment" => Self::Bit(1),
            "key encipherment" => Self::Bit(2),
            "data encipherment" => Self::Bit(3),
            "key agreement" => Self::Bit(4),
            "cert sign" => Self::Bit(5),
            "crl sign" => Self::Bit(6),
            "encipher only" => Self::Bit(7),
            "decipher only" => Self::Bit(8),
            "any" => Self::Purpose(vec![2, 5, 29, 37, 0]),
            "server auth" => pkix(1),
            "client auth" => pkix(2),
            "code signing" => pkix(3),
            "email protection" | "s/mime" => pkix(4),
            "ipsec end system" => pkix(5),
            "ipsec tunnel" => pkix(6),
            "ipsec user" => pkix(7),
            "timestamping" => pkix(8),
            "ocsp signing" => pkix(9),
            "microsoft sgc" => Self::Purpose(vec![1, 3, 6, 1, 4, 1, 311, 10, 3, 3]),
            "netscape sgc" => Self::Purpose(vec![2, 16, 840, 1, 113_730, 4, 1]),
            _ => return None,
        })
    }
}

/// The subject is rebuilt from known attributes. One that no signer checks, such as a UID, may mean something to the
/// API server.
fn subject(request: &Request) -> Vec<u8> {
    let attribute = |arc, text: &str| {
        let printable = text.bytes().all(|it| it.is_ascii_alphanumeric() || b" '()+,-./:=?".contains(&it));
        let tag = if printable { yasna::tags::TAG_PRINTABLESTRING } else { yasna::tags::TAG_UTF8STRING };
        sequence([oid(&[2, 5, 4, arc]), primitive(tag, text.as_bytes())])
    };
    sequence(ATTRIBUTES.into_iter().filter_map(|arc| {
        let values = request.values(arc);
        let set = der(|writer| {
            writer.write_set_of(|set| {
                values.iter().for_each(|text| set.next().write_der(&attribute(arc, text)))
            })
        });
        (!values.is_empty()).then_some(set)
    }))
}

fn time(time: Timestamp) -> Vec<u8> {
    let digits = time.strftime("%Y%m%d%H%M%SZ").to_string();
    match digits.as_bytes() {
        [_, _, short @ ..] if digits.as_str() < "2050" => primitive(TAG_UTCTIME, short),
        long => primitive(TAG_GENERALIZEDTIME, long),
    }
}

fn sequence(parts: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    der(|it| it.write_sequence(|it| parts.into_iter().for_each(|part| it.next().write_der(&part))))
}

fn oid(arcs: &[u64]) -> Vec<u8> {
    der(|it| it.write_oid(&ObjectIdentifier::from_slice(arcs)))
}

fn primitive(tag: Tag, content: &[u8]) -> Vec<u8> {
    der(|it| it.write_tagged_der(&TaggedDerValue::from_tag_and_bytes(tag, content.into())))
}
