//! The metadata that every cached object keeps.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shoal_shard::Revision;

use super::{Key, Labels, Name, Namespace, Resource, SharedList, Text, Uid};

/// An object's metadata. It also serves as the reference to that object in requests and Events.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Meta {
    /// The resource that the object was read from.
    pub resource: Resource,
    /// Its namespace; empty in the cluster scope.
    pub namespace: Namespace,
    /// Its name.
    pub name: Name,
    /// Its UID.
    pub uid: Uid,
    /// Its `resourceVersion`; zero where an aggregated API does not use numbers.
    pub revision: Revision,
    /// Its `generation`; zero for kinds that have none.
    pub generation: i64,
    /// Its `creationTimestamp`.
    pub created: Timestamp,
    /// Its `deletionTimestamp`: the end of the grace period, once deletion was asked for.
    pub deleted: Option<Timestamp>,
    /// Its `deletionGracePeriodSeconds`.
    pub grace_seconds: Option<i64>,
    /// All its labels.
    pub labels: Labels,
    /// All its annotations if the kind is kept [`Whole`](super::Whole), else those in
    /// [`Kind::ANNOTATIONS`](super::Kind::ANNOTATIONS).
    pub annotations: Labels,
    /// All its `ownerReferences`.
    pub owners: SharedList<Owner>,
    /// All its finalizers.
    pub finalizers: SharedList<Text>,
}

/// An entry of `ownerReferences`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Owner {
    /// The owner's `apiVersion`.
    pub api_version: Text,
    /// The owner's kind.
    pub kind: Text,
    /// The owner's name.
    pub name: Name,
    /// The owner's UID.
    pub uid: Uid,
    /// Whether the owner manages the dependent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
    /// Whether a foreground deletion of the owner waits for the dependent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_owner_deletion: Option<bool>,
}

impl Owner {
    /// The owner's API group, as the reference spells it.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// The API group that serves the owner's kind. Some kinds began in `extensions`, and the references
    /// that were written then still say so.
    pub fn serving_group(&self) -> &str {
        match (self.group(), self.kind.as_str()) {
            ("extensions", "DaemonSet" | "Deployment" | "ReplicaSet") => "apps",
            ("extensions", "Ingress" | "NetworkPolicy") => "networking.k8s.io",
            ("extensions", "Job") => "batch",
            (group, _) => group,
        }
    }

    /// Whether it names an object of `resource`, in any version that it has or had.
    pub fn is(&self, resource: &Resource) -> bool {
        self.kind == *resource.kind() && *resource.group() == self.serving_group()
    }
}

/// Shows which object it is and no more, as plans are logged and annotations may hold secrets.
impl fmt::Debug for Meta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.key())
    }
}

impl Meta {
    /// The object's key.
    pub fn key(&self) -> Key {
        Key::new(&self.resource, &self.namespace, &self.name)
    }

    /// Whether its deletion was asked for.
    pub fn is_terminating(&self) -> bool {
        self.deleted.is_some()
    }

    /// Whether it carries `finalizer`.
    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|it| it == finalizer)
    }

    /// The owner that manages it.
    pub fn controller(&self) -> Option<&Owner> {
        self.owners.iter().find(|owner| owner.controller == Some(true))
    }

    /// The key of the owner that manages it, if that is an object of `resource`.
    pub fn controller_key(&self, resource: &Resource) -> Option<Key> {
        let owner = self.controller().filter(|owner| owner.is(resource))?;
        Some(Key::new(resource, &self.namespace, &owner.name))
    }

    /// Whether `owner` manages it. A reference cannot cross namespaces.
    pub fn is_controlled_by(&self, owner: &Meta) -> bool {
        self.controller().is_some_and(|it| it.uid == owner.uid)
            && (owner.namespace.is_empty() || owner.namespace == self.namespace)
    }

    /// The reference to put on the objects that this one manages.
    pub fn as_controller(&self) -> Owner {
        Owner {
            api_version: self.resource.api_version().clone(),
            kind: self.resource.kind().clone(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }
}
