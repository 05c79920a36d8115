//! Decodes an object's metadata and its view in one pass over the JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use jiff::Timestamp;
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, Error as _, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use shoal_shard::Revision;

use super::sealed::Keep as _;
use super::text::FromText;
use super::{Kind, Labels, Meta, Name, Namespace, Object, Owner, Resource, SharedList, Text, Uid};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectMetaJson<'a> {
    name: Name,
    #[serde(default)]
    namespace: Namespace,
    #[serde(default)]
    uid: Uid,
    #[serde(default, deserialize_with = "revision")]
    resource_version: Revision,
    #[serde(default)]
    generation: i64,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<Timestamp>,
    deletion_grace_period_seconds: Option<i64>,
    #[serde(default)]
    labels: Labels,
    #[serde(borrow)]
    annotations: Option<&'a RawValue>,
    #[serde(default)]
    owner_references: SharedList<Owner>,
    #[serde(default)]
    finalizers: SharedList<Text>,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

pub(crate) fn parse_revision(text: &str) -> Revision {
    Revision(text.parse().unwrap_or(0))
}

fn revision<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Revision, D::Error> {
    deserializer.deserialize_str(FromText(parse_revision))
}

impl ObjectMetaJson<'_> {
    fn into_meta(self, resource: &Resource, annotations: Labels) -> Meta {
        Meta {
            resource: resource.clone(),
            namespace: self.namespace,
            name: self.name,
            uid: self.uid,
            revision: self.resource_version,
            generation: self.generation,
            created: self.creation_timestamp.unwrap_or_default(),
            deleted: self.deletion_timestamp,
            grace_seconds: self.deletion_grace_period_seconds,
            labels: self.labels,
            annotations,
            owners: self.owner_references,
            finalizers: self.finalizers,
        }
    }
}

pub(crate) fn object<K: Kind>(resource: &Resource, json: &str) -> serde_json::Result<Object<K>> {
    let (metadata, view) = split::<K>(json)?;
    let whole = K::Keep::WHOLE && K::keeps_whole(&metadata.namespace, &metadata.name);
    let annotations = match metadata.annotations {
        Some(raw) if whole => serde_json::from_str(raw.get())?,
        Some(raw) if !K::ANNOTATIONS.is_empty() => pick(raw, K::ANNOTATIONS)?,
        _ => Labels::default(),
    };
    let kept = K::Keep::keep(|| if whole { without(json, metadata.managed_fields) } else { Box::default() });
    Ok(Object { meta: metadata.into_meta(resource, annotations), view, kept })
}

/// The metadata of any object, without annotations: on a Secret, one of them may repeat its data.
pub(crate) fn meta(resource: &Resource, json: &str) -> serde_json::Result<Meta> {
    Ok(split::<IgnoredAny>(json)?.0.into_meta(resource, Labels::default()))
}

fn pick(annotations: &RawValue, wanted: &[&str]) -> serde_json::Result<Labels> {
    let all: BTreeMap<String, &RawValue> = serde_json::from_str(annotations.get())?;
    all.into_iter()
        .filter(|(key, _)| wanted.contains(&key.as_str()))
        .map(|(key, value)| Ok((key, serde_json::from_str::<String>(value.get())?)))
        .collect()
}

/// `json` with `null` in place of `part`, which was borrowed from it.
fn without(json: &str, part: Option<&RawValue>) -> Box<str> {
    let Some(part) = part.map(RawValue::get) else { return json.into() };
    let start = part.as_ptr().addr() - json.as_ptr().addr();
    [&json[..start], "null", &json[start + part.len()..]].concat().into()
}

fn split<'a, V: Deserialize<'a>>(json: &'a str) -> serde_json::Result<(ObjectMetaJson<'a>, V)> {
    serde_json::Deserializer::from_str(json).deserialize_map(MetaAndView(PhantomData))
}

struct MetaAndView<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for MetaAndView<V> {
    type Value = (ObjectMetaJson<'de>, V);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        let mut rest = WithoutMetadata { fields, meta: None };
        let view = V::deserialize(MapAccessDeserializer::new(&mut rest))?;
        Ok((rest.meta.ok_or_else(|| A::Error::missing_field("metadata"))?, view))
    }
}

/// An object's fields, with `metadata` taken aside as it goes by.
struct WithoutMetadata<'de, A> {
    fields: A,
    meta: Option<ObjectMetaJson<'de>>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for WithoutMetadata<'de, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        while let Some(field) = self.fields.next_key::<String>()? {
            if field != "metadata" {
                return seed.deserialize(StrDeserializer::new(&field)).map(Some);
            }
            self.meta = Some(self.fields.next_value()?);
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.fields.next_value_seed(seed)
    }
}
