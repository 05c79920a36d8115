//! Namespaces.

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Kind, Resource, SharedList, Text, Whole};

use crate::condition::Conditions;

/// A Namespace object, as opposed to its name.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceView {
    /// Its spec.
    pub spec: NamespaceSpec,
    /// Its status.
    pub status: NamespaceStatus,
}

/// A Namespace's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceSpec {
    /// The controllers that must still empty it. These are separate from the finalizers in its metadata.
    pub finalizers: SharedList<Text>,
}

/// A Namespace's status.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NamespaceStatus {
    /// What holds up its deletion.
    pub conditions: Conditions,
}

impl Kind for NamespaceView {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::Namespace>()
    }
}

impl HasStatus for NamespaceView {
    type Status = NamespaceStatus;

    fn status(&self) -> &NamespaceStatus {
        &self.status
    }
}
