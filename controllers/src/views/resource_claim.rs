//! ResourceClaims, their templates, and the classes of their devices.

use k8s_openapi::api::resource::v1 as resource;
use serde::{Deserialize, Serialize};
use shoal_actors::{Index, Kind, Name, Object, Resource, SharedList, Slim, Terms, Text, Uid, Whole};

use super::taint::Toleration;

/// Finds the claims that are reserved for the pod with that UID.
pub const RESERVED_FOR: Index<Uid> = Index::new("consumer");
/// Finds the claims that have a device of that driver and pool.
pub const ALLOCATED_IN: Index<(Text, Text)> = Index::new("pool");

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaim {
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub devices: Requests,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Requests {
    pub requests: SharedList<Request>,
}

/// It has one of its two fields.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    pub exactly: Option<DeviceCount>,
    pub first_available: Vec<DeviceCount>,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceCount {
    pub device_class_name: Name,
    /// `ExactCount` or `All`.
    pub allocation_mode: Text,
    pub count: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub allocation: Option<Allocation>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Allocation {
    devices: AllocationResults,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct AllocationResults {
    results: Vec<AllocatedDevice>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct AllocatedDevice {
    pub driver: Text,
    pub pool: Text,
    pub device: Text,
    /// Those of the request, as they were when the device was allocated.
    pub tolerations: SharedList<Toleration>,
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

impl ResourceClaim {
    /// The devices that it was given.
    pub fn devices(&self) -> impl Iterator<Item = &AllocatedDevice> {
        self.status.allocation.iter().flat_map(|allocation| &allocation.devices.results)
    }
}

impl Kind for ResourceClaim {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<resource::ResourceClaim>()
    }

    fn index(claim: &Object<Self>, terms: &mut Terms) {
        claim.status.reserved_for.iter().for_each(|consumer| terms.add(&RESERVED_FOR, &consumer.uid));
        claim.devices().for_each(|it| terms.add(&ALLOCATED_IN, &(it.driver.clone(), it.pool.clone())));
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

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeviceClass {
    pub spec: DeviceClassSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceClassSpec {
    /// The name by which a container may ask for its devices, such as `example.com/gpu`.
    pub extended_resource_name: Option<Text>,
}

impl Kind for DeviceClass {
    type Keep = Slim;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::of::<resource::DeviceClass>()
    }
}
