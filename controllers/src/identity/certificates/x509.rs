//! Reads the parts of certificate requests and certificates that signing needs. Only strict DER passes.
//!
//! Certificates are read with `x509-parser`. Requests are not, because anyone may send one and shoal must read it
//! exactly as the Go programs that approve it do. That crate ignores bytes after a value's last field, and cannot read
//! a name in a BMPString or a TeletexString.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateSigningRequestDer};
use x509_parser::extensions::ParsedExtension;
use yasna::models::TaggedDerValue;
use yasna::tags::{
    TAG_BMPSTRING, TAG_IA5STRING, TAG_NUMERICSTRING, TAG_PRINTABLESTRING, TAG_TELETEXSTRING, TAG_UTF8STRING,
};
use yasna::{Tag, TagClass};

use super::signature;
use crate::identity::der::{exactly, octets, oid, parts, tagged};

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

const EXTENSION_REQUEST: [u64; 7] = [1, 2, 840, 113_549, 1, 9, 14];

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

/// The text of an attribute. It is `Some(None)` for a type that Go takes for no string, and so leaves out.
fn text(value: &TaggedDerValue) -> Option<Option<String>> {
    let bytes = value.value();
    let utf8 = str::from_utf8(bytes).ok().map(str::to_owned);
    let text = match value.tag() {
        _ if value.pcbit() == yasna::PCBit::Constructed => return Some(None),
        TAG_UTF8STRING => utf8?,
        TAG_PRINTABLESTRING | TAG_IA5STRING | TAG_NUMERICSTRING => utf8.filter(|it| it.is_ascii())?,
        // Tools put UTF-8 or Latin-1 there, and never true T.61.
        TAG_TELETEXSTRING => utf8.unwrap_or_else(|| bytes.iter().copied().map(char::from).collect()),
        TAG_BMPSTRING => {
            let (units, []) = bytes.strip_suffix(&[0, 0]).unwrap_or(bytes).as_chunks() else { return None };
            String::from_utf16(&Vec::from_iter(units.iter().copied().map(u16::from_be_bytes))).ok()?
        }
        _ => return Some(None),
    };
    Some(Some(text))
}

/// The request in the first PEM block.
///
/// Readers of PEM differ in the blocks that they skip, and the approver must have seen the one that is signed. So
/// the first of several blocks counts only if it is so plain that no reader skips it. The `pem` crate cannot tell
/// that, as it accepts a block that starts in the middle of a line or has headers.
fn first_block(pem: &[u8]) -> Option<Vec<u8>> {
    if pem.windows(10).filter(|it| it == b"-----BEGIN").count() == 1 {
        return Some(CertificateSigningRequestDer::from_pem_slice(pem).ok()?.to_vec());
    }
    let text = String::from_utf8_lossy(pem);
    let mut lines = text.lines().skip_while(|line| !line.contains("-----"));
    lines.next().filter(|line| *line == "-----BEGIN CERTIFICATE REQUEST-----")?;
    let mut body = String::new();
    for line in lines {
        if line == "-----END CERTIFICATE REQUEST-----" {
            return BASE64_STANDARD.decode(body).ok();
        }
        body += line;
    }
    None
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
        let der = first_block(pem).ok_or("its first PEM block is not a well-formed request")?;
        let [info, algorithm, signature] = exactly(&der).ok_or(MALFORMED)?;
        let request = Self::read(&info).ok_or(MALFORMED)?;
        if !signature::is_valid(&request.public_key, &algorithm, &info, &signature) {
            return Err(
                "its signature is wrong, or its key is not RSA of 1024 to 16384 bits, on a NIST curve or Ed25519",
            );
        }
        Ok(request)
    }

    fn read(info: &[u8]) -> Option<Self> {
        let [_version, subject, public_key, attributes] = exactly(info)?;
        let mut request = Self { public_key, ..Self::default() };
        for set in parts(&subject)? {
            for attribute in parts(&set)? {
                let [kind, value] = exactly(&attribute)?;
                if let [2, 5, 4, arc] = oid(&kind)?[..]
                    && ATTRIBUTES.contains(&arc)
                    && let Some(text) = text(&tagged(&value)?)?
                {
                    // Of these two, the last value counts.
                    if [COMMON_NAME, SERIAL_NUMBER].contains(&arc) {
                        request.subject.retain(|(earlier, _)| *earlier != arc);
                        if text.is_empty() {
                            continue;
                        }
                    }
                    request.subject.push((arc, text));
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
        let der = CertificateDer::from_pem_slice(pem).ok()?;
        // x509-parser ignores bytes that follow a value's last field, so the outer structure is checked here.
        let [body, _, _] = exactly(&der)?;
        parts(&body)?;
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
        let key_id =
            certificate.extensions().iter().find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
                _ => None,
            });
        // The last day of 9999, which means that the certificate never expires, is beyond the range of a `Timestamp`.
        let not_after =
            Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        Some(Self {
            subject: certificate.subject().as_raw().to_vec(),
            public_key: certificate.public_key().raw.to_vec(),
            key_id,
            not_after,
        })
    }
}
