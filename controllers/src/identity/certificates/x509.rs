//! Reads the parts of certificate requests and certificates that signing needs. Only strict DER passes.

use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateSigningRequestDer};
use yasna::models::TaggedDerValue;
use yasna::tags::{
    TAG_GENERALIZEDTIME, TAG_IA5STRING, TAG_PRINTABLESTRING, TAG_TELETEXSTRING, TAG_UTCTIME, TAG_UTF8STRING,
};
use yasna::{Tag, TagClass};

/// The last arcs of the attributes under 2.5.4 that reach a certificate, in their order there: country, province,
/// locality, street, postal code, organization, unit, common name and serial number.
pub const ATTRIBUTES: [u64; 9] = [6, 8, 7, 9, 17, ORGANIZATION, 11, COMMON_NAME, SERIAL_NUMBER];
pub const ORGANIZATION: u64 = 10;
const COMMON_NAME: u64 = 3;
const SERIAL_NUMBER: u64 = 5;

/// The tags of alternative names.
pub const EMAIL: u64 = 1;
pub const DNS: u64 = 2;
pub const URI: u64 = 6;
pub const IP: u64 = 7;

/// The last arc of the extension under 2.5.29 that holds them.
pub const ALTERNATIVE_NAMES: u64 = 17;
const SUBJECT_KEY_ID: u64 = 14;
const EXTENSION_REQUEST: [u64; 7] = [1, 2, 840, 113_549, 1, 9, 14];

/// The encodings of the values in a SEQUENCE, a SET or an explicit tag.
fn parts(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    let value = tagged(der).filter(|it| it.pcbit() == yasna::PCBit::Constructed)?;
    let sequence =
        TaggedDerValue::from_tag_pc_and_bytes(yasna::tags::TAG_SEQUENCE, value.pcbit(), value.value().into());
    let der = yasna::construct_der(|writer| writer.write_tagged_der(&sequence));
    yasna::parse_der(&der, |it| it.collect_sequence_of(|it| it.read_der())).ok()
}

fn exactly<const N: usize>(der: &[u8]) -> Option<[Vec<u8>; N]> {
    parts(der)?.try_into().ok()
}

fn tagged(der: &[u8]) -> Option<TaggedDerValue> {
    yasna::parse_der(der, |it| it.read_tagged_der()).ok()
}

fn oid(der: &[u8]) -> Option<Vec<u64>> {
    Some(yasna::parse_der(der, |it| it.read_oid()).ok()?.components().clone())
}

fn octets(der: &[u8]) -> Option<Vec<u8>> {
    yasna::parse_der(der, |it| it.read_bytes()).ok()
}

fn bits(der: &[u8]) -> Option<Vec<u8>> {
    let (bytes, length) = yasna::parse_der(der, |it| it.read_bitvec_bytes()).ok()?;
    (length == bytes.len() * 8).then_some(bytes)
}

/// The contents of the extensions with that last arc.
fn extensions(list: &[u8], arc: u64) -> Option<Vec<Vec<u8>>> {
    let mut found = Vec::new();
    for extension in parts(list)? {
        let fields = parts(&extension)?;
        if oid(fields.first()?)? == [2, 5, 29, arc] {
            found.push(octets(fields.last()?)?);
        }
    }
    Some(found)
}

/// All that a certificate takes from a request. What else it asks for, such as to be a CA, is dropped.
#[derive(Debug, Default)]
pub struct Request {
    pub subject: Vec<(u64, String)>,
    pub names: Vec<(u64, Vec<u8>)>,
    /// Its SubjectPublicKeyInfo.
    pub public_key: Vec<u8>,
}

impl Request {
    /// Reads a PEM request, and checks that its author holds the key.
    pub fn verified(pem: &[u8]) -> Result<Self, &'static str> {
        const MALFORMED: &str = "it is malformed, or uses an encoding that shoal does not read";
        // Readers of PEM differ in the blocks that they skip, and the approver must have seen the one that is signed.
        if pem.windows(10).filter(|it| it == b"-----BEGIN").count() != 1 {
            return Err("it is not exactly one PEM block");
        }
        let der = CertificateSigningRequestDer::from_pem_slice(pem).or(Err(MALFORMED))?;
        let [info, algorithm, signature] = exactly(&der).ok_or(MALFORMED)?;
        let request = Self::read(&info).ok_or(MALFORMED)?;
        match request.signed(&info, &algorithm, &signature) {
            Some(true) => Ok(request),
            _ => Err(
                "its signature is wrong, or its key is not RSA of 2048 bits or more, P-256, P-384 or Ed25519 with SHA-2",
            ),
        }
    }

    fn read(info: &[u8]) -> Option<Self> {
        let [_version, subject, public_key, attributes] = exactly(info)?;
        let mut request = Self { public_key, ..Self::default() };
        for set in parts(&subject)? {
            for attribute in parts(&set)? {
                let [kind, value] = exactly(&attribute)?;
                if let [2, 5, 4, arc] = oid(&kind)?[..]
                    && ATTRIBUTES.contains(&arc)
                {
                    let value = tagged(&value)?;
                    let ascii = [TAG_PRINTABLESTRING, TAG_IA5STRING, TAG_TELETEXSTRING]
                        .contains(&value.tag())
                        && value.value().is_ascii();
                    let text = str::from_utf8(value.value())
                        .ok()
                        .filter(|_| ascii || value.tag() == TAG_UTF8STRING)?;
                    // Of these two, the last value counts.
                    if [COMMON_NAME, SERIAL_NUMBER].contains(&arc) {
                        request.subject.retain(|(earlier, _)| *earlier != arc);
                        if text.is_empty() {
                            continue;
                        }
                    }
                    request.subject.push((arc, text.into()));
                }
            }
        }
        let mut lists = Vec::new();
        for attribute in parts(&attributes)? {
            let [kind, values] = exactly(&attribute)?;
            if oid(&kind)? == EXTENSION_REQUEST {
                let [list] = exactly(&values)?;
                lists.extend(extensions(&list, ALTERNATIVE_NAMES)?);
            }
        }
        if lists.len() > 1 {
            return None;
        }
        for name in lists.first().map_or(Some(Vec::new()), |list| parts(list))? {
            let name = tagged(&name)?;
            let Tag { tag_class, tag_number } = name.tag();
            let plain = tag_class == TagClass::ContextSpecific && name.pcbit() == yasna::PCBit::Primitive;
            if plain && [DNS, EMAIL, IP, URI].contains(&tag_number) {
                request.names.push((tag_number, name.value().into()));
            }
        }
        Some(request)
    }

    fn signed(&self, info: &[u8], algorithm: &[u8], signature: &[u8]) -> Option<bool> {
        let [key_algorithm, key] = exactly(&self.public_key)?;
        let sequence = |der| tagged(der).filter(|it| it.tag() == yasna::tags::TAG_SEQUENCE);
        let (key_algorithm, algorithm) = (sequence(&key_algorithm)?, sequence(algorithm)?);
        let (key, signature) = (bits(&key)?, bits(signature)?);
        #[expect(deprecated, reason = "it is the provider that the Kubernetes client is built with")]
        let known = rustls::crypto::ring::default_provider().signature_verification_algorithms.all;
        Some(known.iter().any(|it| {
            *it.public_key_alg_id() == *key_algorithm.value()
                && *it.signature_alg_id() == *algorithm.value()
                && it.verify_signature(&key, info, &signature).is_ok()
        }))
    }

    pub fn values(&self, attribute: u64) -> Vec<&str> {
        self.subject.iter().filter(|(arc, _)| *arc == attribute).map(|(_, value)| value.as_str()).collect()
    }

    pub fn common_name(&self) -> &str {
        self.values(COMMON_NAME).pop().unwrap_or_default()
    }

    pub fn has(&self, name: u64) -> bool {
        self.names.iter().any(|(tag, _)| *tag == name)
    }
}

/// An issued certificate, or a CA's.
pub struct Certificate {
    pub subject: Vec<u8>,
    pub public_key: Vec<u8>,
    pub key_id: Option<Vec<u8>>,
    pub not_after: Timestamp,
}

impl Certificate {
    /// The first one in `pem`.
    pub fn parse(pem: &[u8]) -> Option<Self> {
        let [body, _, _] = exactly(&CertificateDer::from_pem_slice(pem).ok()?)?;
        let fields = parts(&body)?;
        let is = |field: &[u8], tag| tagged(field).is_some_and(|it| it.tag() == Tag::context(tag));
        let versioned = usize::from(is(fields.first()?, 0));
        let [_serial, _algorithm, _issuer, validity, subject, public_key, rest @ ..] =
            fields.get(versioned..)?
        else {
            return None;
        };
        let key_id = rest.iter().find(|it| is(it, 3)).and_then(|wrapped| {
            let [list] = exactly(wrapped)?;
            octets(extensions(&list, SUBJECT_KEY_ID)?.first()?)
        });
        let [_, end] = exactly(validity)?;
        let end = tagged(&end)?;
        let digits = str::from_utf8(end.value()).ok()?;
        let century = match end.tag() {
            TAG_GENERALIZEDTIME => "",
            TAG_UTCTIME if digits < "50" => "20",
            TAG_UTCTIME => "19",
            _ => return None,
        };
        let end = jiff::civil::DateTime::strptime("%Y%m%d%H%M%SZ", format!("{century}{digits}")).ok()?;
        // The last day of 9999, which stands for no end, is beyond a timestamp's range.
        let not_after = jiff::tz::Offset::UTC.to_timestamp(end).unwrap_or(Timestamp::MAX);
        Some(Self { subject: subject.clone(), public_key: public_key.clone(), key_id, not_after })
    }
}
