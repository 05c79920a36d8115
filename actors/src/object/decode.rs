//! Decodes an object's metadata and its view, in one pass over its JSON or its protobuf.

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
use crate::protobuf::{self, Schema, Type};

/// The number of `metadata` in every object, and that of `annotations` in it.
const METADATA_FIELD: u32 = 1;
const ANNOTATIONS_FIELD: u32 = 12;

const OBJECT_META: Schema = &[
    (1, "name", Type::String),
    (3, "namespace", Type::String),
    (5, "uid", Type::String),
    (6, "resourceVersion", Type::String),
    (7, "generation", Type::Int),
    (8, "creationTimestamp", Type::Time),
    (9, "deletionTimestamp", Type::Time),
    (10, "deletionGracePeriodSeconds", Type::Optional(&Type::Int)),
    (11, "labels", Type::Map(&Type::String)),
    (13, "ownerReferences", Type::List(&Type::Message(OWNER_REFERENCE))),
    (14, "finalizers", Type::List(&Type::String)),
];

const OWNER_REFERENCE: Schema = &[
    (1, "kind", Type::String),
    (3, "name", Type::String),
    (4, "uid", Type::String),
    (5, "apiVersion", Type::String),
    (6, "controller", Type::Optional(&Type::Bool)),
    (7, "blockOwnerDeletion", Type::Optional(&Type::Bool)),
];

/// An object as the API server sent it.
#[derive(Clone, Copy)]
pub(crate) enum Encoded<'a> {
    Json(&'a str),
    Protobuf(&'a [u8]),
}

/// Why something cannot be decoded. It never quotes the offending value, as serde does, since that could be a secret.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error(transparent)]
    Text(#[from] std::str::Utf8Error),
    #[error("unexpected JSON ({0:?}) at byte {1}")]
    Json(serde_json::error::Category, usize),
    #[error(transparent)]
    Protobuf(#[from] protobuf::Error),
}

impl From<serde_json::Error> for DecodeError {
    fn from(error: serde_json::Error) -> Self {
        Self::Json(error.classify(), error.column())
    }
}

impl<'a> Encoded<'a> {
    /// The body of a response, in whichever encoding the server chose.
    pub fn of(body: &'a [u8]) -> Result<Self, DecodeError> {
        Ok(match protobuf::unwrap(body) {
            Some(message) => Self::Protobuf(message?),
            None => Self::Json(str::from_utf8(body)?),
        })
    }

    pub fn object<K: Kind>(self, resource: &Resource) -> Result<Object<K>, DecodeError> {
        let message = match self {
            Self::Json(json) => return Ok(object(resource, json)?),
            Self::Protobuf(message) => message,
        };
        let view = protobuf::decode(schema::<K>().ok_or(protobuf::Error)?, message)?;
        let meta = protobuf_meta(resource, message, K::ANNOTATIONS)?;
        Ok(Object { meta, view, kept: K::Keep::keep(Box::default) })
    }

    /// The metadata of any object, without annotations.
    pub fn meta(self, resource: &Resource) -> Result<Meta, DecodeError> {
        Ok(match self {
            Self::Json(json) => meta(resource, json)?,
            Self::Protobuf(message) => protobuf_meta(resource, message, &[])?,
        })
    }

    /// As text, and also of a bookmark, which has no name.
    pub fn resource_version(self) -> Result<String, DecodeError> {
        #[derive(Deserialize)]
        struct Versioned {
            metadata: Version,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Version {
            resource_version: String,
        }
        let Versioned { metadata } = match self {
            Self::Json(json) => serde_json::from_str(json)?,
            Self::Protobuf(message) => {
                protobuf::decode(&[(METADATA_FIELD, "metadata", Type::Message(OBJECT_META))], message)?
            }
        };
        Ok(metadata.resource_version)
    }
}

/// `None` if the kind must be read in JSON. One that is kept whole must, since only JSON names the unknown fields.
pub(crate) fn schema<K: Kind>() -> Option<Schema> {
    K::PROTOBUF.filter(|_| !K::Keep::WHOLE)
}

fn protobuf_meta(resource: &Resource, message: &[u8], wanted: &[&str]) -> Result<Meta, protobuf::Error> {
    let metadata = protobuf::field(message, METADATA_FIELD)?;
    let annotations = protobuf::map_entries(metadata, ANNOTATIONS_FIELD, |key| wanted.contains(&key))?;
    Ok(protobuf::decode::<ObjectMeta>(OBJECT_META, metadata)?
        .into_meta(resource, Labels::from_iter(annotations)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectMeta<'a> {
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

impl ObjectMeta<'_> {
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

/// The metadata of any object, with the annotations that are `wanted`.
pub(crate) fn annotated_meta(resource: &Resource, json: &str, wanted: &[&str]) -> serde_json::Result<Meta> {
    let (metadata, _) = split::<IgnoredAny>(json)?;
    let annotations = metadata.annotations.map(|all| pick(all, wanted)).transpose()?;
    Ok(metadata.into_meta(resource, annotations.unwrap_or_default()))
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

fn split<'a, V: Deserialize<'a>>(json: &'a str) -> serde_json::Result<(ObjectMeta<'a>, V)> {
    serde_json::Deserializer::from_str(json).deserialize_map(MetaAndView(PhantomData))
}

struct MetaAndView<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for MetaAndView<V> {
    type Value = (ObjectMeta<'de>, V);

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
    meta: Option<ObjectMeta<'de>>,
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
