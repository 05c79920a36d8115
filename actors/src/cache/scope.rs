//! Which objects of a resource a cache holds, and how much of each.

use std::fmt;

use serde_json::{Value, json};

use crate::api::Request;
use crate::object::{Labels, Meta, Namespace, Resource};

/// kubectl copies the whole object into this annotation, even a Secret's data.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The limits of a cache. By default it has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CacheScope {
    /// Empty for all namespaces.
    pub namespace: Namespace,
    /// The labels that each object must have.
    pub labels: Labels,
    /// Whether only the metadata is kept.
    pub is_metadata_only: bool,
}

impl CacheScope {
    /// Whether objects of `namespace` can be in the cache.
    pub fn includes(&self, namespace: &str) -> bool {
        self.namespace.is_empty() || self.namespace == namespace
    }

    /// Whether an object of `namespace` that the cache lacks does not exist.
    pub fn covers(&self, namespace: &str) -> bool {
        self.includes(namespace) && self.labels.is_empty()
    }

    /// Whether `labels` have all those of the scope.
    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub(crate) fn holds(&self, object: &Meta) -> bool {
        self.includes(&object.namespace) && self.matches(&object.labels)
    }

    /// The labels, as a request names them.
    pub fn label_selector(&self) -> String {
        Vec::from_iter(self.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
    }

    /// A list of the objects that it holds.
    pub(crate) fn list(&self, resource: &Resource) -> Request {
        let list = Request::list(resource, &self.namespace);
        if self.labels.is_empty() { list } else { list.query("labelSelector", self.label_selector()) }
    }
}

/// Completes "The cache holds only objects".
impl fmt::Display for CacheScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = (!self.namespace.is_empty()).then(|| format!("in namespace {}", self.namespace));
        let labels = (!self.labels.is_empty()).then(|| format!("with the labels {}", self.label_selector()));
        f.write_str(&Vec::from_iter(namespace.into_iter().chain(labels)).join(" "))
    }
}

/// What a metadata-only cache keeps of an object.
pub(super) fn metadata_of(json: &str) -> serde_json::Result<String> {
    let mut object: Value = serde_json::from_str(json)?;
    object
        .pointer_mut("/metadata/annotations")
        .and_then(Value::as_object_mut)
        .map(|it| it.remove(LAST_APPLIED));
    Ok(json!({"metadata": object.get("metadata")}).to_string())
}
