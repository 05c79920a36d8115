//! Takes DER values apart. Only strict DER passes.
//!
//! This serves private keys, which `x509-parser` does not read, and certificate requests, which it reads too leniently.

use yasna::models::TaggedDerValue;

/// The encodings of the values in a SEQUENCE, a SET or an explicit tag.
pub fn parts(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    let value = tagged(der).filter(|it| it.pcbit() == yasna::PCBit::Constructed)?;
    let sequence =
        TaggedDerValue::from_tag_pc_and_bytes(yasna::tags::TAG_SEQUENCE, value.pcbit(), value.value().into());
    let der = yasna::construct_der(|writer| writer.write_tagged_der(&sequence));
    yasna::parse_der(&der, |it| it.collect_sequence_of(|it| it.read_der())).ok()
}

pub fn exactly<const N: usize>(der: &[u8]) -> Option<[Vec<u8>; N]> {
    parts(der)?.try_into().ok()
}

pub fn tagged(der: &[u8]) -> Option<TaggedDerValue> {
    yasna::parse_der(der, |it| it.read_tagged_der()).ok()
}

pub fn oid(der: &[u8]) -> Option<Vec<u64>> {
    Some(yasna::parse_der(der, |it| it.read_oid()).ok()?.components().clone())
}

pub fn octets(der: &[u8]) -> Option<Vec<u8>> {
    yasna::parse_der(der, |it| it.read_bytes()).ok()
}

pub fn bits(der: &[u8]) -> Option<Vec<u8>> {
    let (bytes, length) = yasna::parse_der(der, |it| it.read_bitvec_bytes()).ok()?;
    (length == bytes.len() * 8).then_some(bytes)
}

/// An INTEGER that is not negative, in big-endian bytes.
pub fn unsigned(der: &[u8]) -> Option<Vec<u8>> {
    let (bytes, is_unsigned) = yasna::parse_der(der, |it| it.read_bigint_bytes()).ok()?;
    is_unsigned.then_some(bytes)
}
