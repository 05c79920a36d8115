//! What a view keeps of a pod template. The template itself stays in its object's JSON.

use std::fmt;

use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use shoal_actors::Labels;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::quantity::Quantity;

/// The label that tells the pods of one Deployment's ReplicaSets apart.
pub(crate) const TEMPLATE_HASH: &str = "pod-template-hash";

/// A pod template, as far as plans read it.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "RawTemplate")]
pub struct TemplateView {
    /// Its metadata.
    pub metadata: TemplateMeta,
    /// Equal for templates that mean the same, whatever their `pod-template-hash` label.
    pub fingerprint: Fingerprint,
}

/// A pod template's metadata.
#[derive(Debug, Default)]
pub struct TemplateMeta {
    /// The labels that its pods get.
    pub labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawTemplate {
    metadata: RawTemplateMeta,
    spec: Fingerprint,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawTemplateMeta {
    labels: Labels,
    #[serde(flatten)]
    rest: Fingerprint,
}

impl From<RawTemplate> for TemplateView {
    fn from(RawTemplate { metadata: RawTemplateMeta { labels, rest }, spec }: RawTemplate) -> Self {
        let own = labels.iter().filter(|(key, _)| *key != TEMPLATE_HASH);
        let own = own.fold(Fingerprint::default(), |all, (key, value)| {
            all.with(xxh3_64(key.as_bytes()), Fingerprint::of(b's', value.as_bytes()))
        });
        let fingerprint = Fingerprint::default().with(0, own).with(1, rest).with(2, spec);
        Self { metadata: TemplateMeta { labels }, fingerprint }
    }
}

/// A hash of some JSON that ignores the order of keys, null fields and the spelling of quantities.
///
/// ReplicaSets are named after it, so it must stay the same from release to release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(u128);

impl Fingerprint {
    /// Ten characters for a name or a label, in KCM's alphabet. Each `salt` gives different ones.
    pub(crate) fn to_name_suffix(self, salt: i32) -> String {
        const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";
        let number = xxh3_128_with_seed(&self.0.to_le_bytes(), salt.cast_unsigned().into());
        (0..10).map(|place| char::from(ALPHABET[(number / 27_u128.pow(place) % 27) as usize])).collect()
    }

    fn of(kind: u8, bytes: &[u8]) -> Self {
        Self(xxh3_128_with_seed(bytes, kind.into()))
    }

    /// Adds a member. A sum does not depend on the order of its terms.
    fn with(self, key: u64, member: Self) -> Self {
        Self(self.0.wrapping_add(xxh3_128_with_seed(&member.0.to_le_bytes(), key)))
    }
}

impl<'de> Deserialize<'de> for Fingerprint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(SpecPosition::Other.deserialize(deserializer)?.unwrap_or_default())
    }
}

/// Where in a pod spec a value stands, as far as that tells whether it is a quantity.
#[derive(Clone, Copy, PartialEq)]
enum SpecPosition {
    Other,
    Resources,
    HasAmount,
    Amounts,
    Amount,
}

impl SpecPosition {
    fn enter(self, key: &str) -> Self {
        match (self, key) {
            (Self::Amounts, _) | (Self::HasAmount, "sizeLimit" | "divisor") => Self::Amount,
            (Self::Resources, "limits" | "requests") | (_, "overhead") => Self::Amounts,
            (_, "resources") => Self::Resources,
            (_, "emptyDir" | "resourceFieldRef") => Self::HasAmount,
            _ => Self::Other,
        }
    }
}

impl<'de> DeserializeSeed<'de> for SpecPosition {
    /// `None` for null.
    type Value = Option<Fingerprint>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for SpecPosition {
    type Value = Option<Fingerprint>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
        Ok(Some(Fingerprint::of(b'b', &[value.into()])))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(Some(Fingerprint::of(b'i', &value.to_le_bytes())))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(Some(Fingerprint::of(b'u', &value.to_le_bytes())))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(Some(Fingerprint::of(b'f', &value.to_le_bytes())))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Some(match self {
            Self::Amount => {
                Fingerprint::of(b'q', &Quantity::parse(text).unwrap_or_default().millis().to_le_bytes())
            }
            _ => Fingerprint::of(b's', text.as_bytes()),
        }))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut all, mut position) = (Fingerprint::of(b'l', &[]), 0);
        while let Some(item) = items.next_element_seed(Self::Other)? {
            all = all.with(position, item.unwrap_or_default());
            position += 1;
        }
        Ok(Some(all))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut all = Fingerprint::default();
        while let Some(key) = fields.next_key::<String>()? {
            if let Some(value) = fields.next_value_seed(self.enter(&key))? {
                all = all.with(xxh3_64(key.as_bytes()), value);
            }
        }
        Ok(Some(all))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(json: &str) -> Fingerprint {
        serde_json::from_str::<TemplateView>(json).unwrap().fingerprint
    }

    #[test]
    fn only_meaning_counts() {
        let spec = |fields: &str| format!(r#"{{"spec": {{{fields}}}}}"#);
        let meta = |fields: &str| format!(r#"{{"metadata": {{{fields}}}}}"#);
        let limit = |amount: &str| spec(&format!(r#""resources": {{"limits": {{"memory": "{amount}"}}}}"#));
        let cases = [
            (spec(r#""a": 1, "b": 2"#), spec(r#""b": 2, "a": 1"#), true),
            (spec(r#""a": 1, "b": 2"#), spec(r#""a": 2, "b": 1"#), false),
            (spec(r#""args": ["a", "b"]"#), spec(r#""args": ["b", "a"]"#), false),
            (spec(r#""emptyDir": {}"#), spec(""), false),
            (spec(r#""a": "1""#), spec(r#""a": 1"#), false),
            (limit("1Ki"), limit("1024"), true),
            (limit("1Ki"), limit("1k"), false),
            (spec(r#""nodeSelector": {"limits": "a"}"#), spec(r#""nodeSelector": {"limits": "b"}"#), false),
            (meta(r#""creationTimestamp": null"#), spec(""), true),
            (meta(r#""labels": {"pod-template-hash": "x"}"#), meta(""), true),
            (meta(r#""labels": {"a": "b"}"#), meta(r#""annotations": {"a": "b"}"#), false),
            (meta(r#""annotations": {"a": "b"}"#), meta(r#""annotations": {"a": "c"}"#), false),
        ];
        for (one, other, same) in cases {
            assert_eq!(fingerprint(&one) == fingerprint(&other), same, "{one} {other}");
        }
    }

    #[test]
    fn names_do_not_change_between_releases() {
        let template = r#"{"metadata": {"labels": {"a": "b"}, "annotations": {"c": "d"}},
            "spec": {"overhead": {"cpu": "1"}, "novel": [true, 1, -1, 0.5, "text"]}}"#;
        assert_eq!(
            [0, 1].map(|salt| fingerprint(template).to_name_suffix(salt)),
            ["cds9kzg99t", "nsfzldtddz"]
        );
    }
}
