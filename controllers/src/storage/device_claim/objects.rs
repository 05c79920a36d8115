//! ResourceClaims and their templates.

use k8s_openapi::api::resource::v1 as resource;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use shoal_actors::{Index, Kind, Name, Object, Resource, Slim, Terms, Text, Uid, Whole};

/// Finds the claims that are reserved for the pod with that UID.
pub const RESERVED_FOR: Index<Uid> = Index::new("consumer");

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaim {
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub allocation: Option<IgnoredAny>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Consumer {
    #[serde(skip_serializing_if = "str::is_empty")]
    pub api_group: Text,
    pub resource: Text,
    pub name: Name,
    pub uid: Uid,
}

impl Consumer {
    pub fn is_pod(&self) -> bool {
        self.api_group.is_empty() && self.resource == "pods"
    }
}

impl Kind for ResourceClaim {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<resource::ResourceClaim>()
    }

    fn index(claim: &Object<Self>, terms: &mut Terms) {
        claim.status.reserved_for.iter().for_each(|consumer| terms.add(&RESERVED_FOR, &consumer.uid));
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaimTemplate {
    /// A claim's `metadata` and `spec`, with any field that is newer than this code.
    pub spec: serde_json::Value,
}

impl Kind for ResourceClaimTemplate {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<resource::ResourceClaimTemplate>()
    }
}
