//! Keys: what a controller reconciles, and what the ring assigns to replicas.

use std::fmt;

use shoal_shard::Partition;

use super::{Name, Namespace, Resource, Text};

const SYNTHETIC_GROUP: &str = "shoal.dev";

/// What a reconcile is about: one object, or one decision that spans objects.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Key {
    /// The API group; empty for the core group.
    pub group: Text,
    /// The kind.
    pub kind: Text,
    /// The namespace; empty in the cluster scope.
    pub namespace: Namespace,
    /// The name.
    pub name: Name,
}

impl Key {
    /// The key of an object, which need not exist. `namespace` is ignored for a cluster-scoped resource.
    pub fn new(resource: &Resource, namespace: &Namespace, name: &Name) -> Self {
        Self {
            group: resource.group().clone(),
            kind: resource.kind().clone(),
            namespace: if resource.is_namespaced() { namespace.clone() } else { Namespace::default() },
            name: name.clone(),
        }
    }

    /// The key of a decision that spans objects, and so must be made in one place.
    pub fn synthetic(kind: &str, name: &str) -> Self {
        Self {
            group: SYNTHETIC_GROUP.into(),
            kind: kind.into(),
            namespace: Namespace::default(),
            name: name.into(),
        }
    }

    pub(crate) fn is_synthetic(&self) -> bool {
        self.group == SYNTHETIC_GROUP
    }

    pub(crate) fn partition(&self) -> Partition {
        Partition::of(&self.group, &self.kind, &self.namespace, &self.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
