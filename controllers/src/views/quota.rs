//! ResourceQuotas.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Resource, Whole};

/// A ResourceQuota.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceQuota {}

impl Kind for ResourceQuota {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::ResourceQuota>()
    }
}
