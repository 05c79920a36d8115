//! PersistentVolumeClaims.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Resource, Whole};

/// A PersistentVolumeClaim. The built-in roles may change one only by PUT.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PersistentVolumeClaim {}

impl Kind for PersistentVolumeClaim {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::PersistentVolumeClaim>()
    }
}
