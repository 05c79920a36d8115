//! Namespaces.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Resource, Whole};

/// A Namespace object, as opposed to its name.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceView {}

impl Kind for NamespaceView {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::Namespace>()
    }
}
