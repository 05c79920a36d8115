//! Objects that have no view, and are kept as JSON for `shoal status` and `shoal explain`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{AnyObject, Meta, Resource, Terms, decode};

/// The kinds that no controller reads, and that cause or show trouble. Of other such kinds only the metadata is kept.
const DIAGNOSED: [(&str, &str); 4] = [
    ("admissionregistration.k8s.io", "MutatingWebhookConfiguration"),
    ("admissionregistration.k8s.io", "ValidatingWebhookConfiguration"),
    ("apiregistration.k8s.io", "APIService"),
    ("networking.k8s.io", "Ingress"),
];

/// An object's metadata, and some or all of its JSON.
pub(crate) struct UntypedObject {
    meta: Meta,
    json: Box<str>,
}

impl UntypedObject {
    /// Whether a cache of `resource` that has no view holds these, in place of metadata.
    pub fn suits(resource: &Resource) -> bool {
        DIAGNOSED.contains(&(resource.group(), resource.kind()))
    }

    /// Keeps all of `json`.
    pub fn whole(resource: &Resource, json: &str) -> serde_json::Result<Self> {
        Ok(Self { meta: decode::meta(resource, json)?, json: json.into() })
    }

    /// Leaves out the JSON of the metadata, whose annotations and `managedFields` are most of an object's size.
    pub fn slim(resource: &Resource, json: &str) -> serde_json::Result<Self> {
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
        fields.remove("metadata");
        Ok(Self { meta: decode::meta(resource, json)?, json: serde_json::to_string(&fields)?.into() })
    }
}

impl AnyObject for UntypedObject {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn has_view(&self) -> bool {
        true
    }

    fn index(&self, _: &mut Terms) {}

    fn diagnostic_json(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.json))
    }
}
