//! The objects that put taints on devices.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1 as resource;
use serde::Deserialize;
use serde::de::IgnoredAny;
use shoal_actors::{Index, Kind, Object, Resource, SharedList, Slim, Terms, Text};

use crate::condition::Conditions;
use crate::views::taint::Taint;

/// Finds the slices of that driver and pool.
pub const IN_POOL: Index<(Text, Text)> = Index::new("pool");

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceSlice {
    pub spec: SliceSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct SliceSpec {
    pub driver: Text,
    pub pool: Pool,
    pub devices: SharedList<Device>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub name: Text,
    /// Only the slices of a pool's highest generation count.
    pub generation: i64,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Device {
    pub name: Text,
    pub taints: SharedList<Taint>,
}

impl ResourceSlice {
    pub fn pool(&self) -> (Text, Text) {
        (self.spec.driver.clone(), self.spec.pool.name.clone())
    }
}

impl Kind for ResourceSlice {
    type Keep = Slim;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::of::<resource::ResourceSlice>()
    }

    fn index(slice: &Object<Self>, terms: &mut Terms) {
        terms.add(&IN_POOL, &slice.pool());
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeviceTaintRule {
    pub spec: RuleSpec,
    pub status: RuleStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuleSpec {
    /// Without one, the rule selects no device.
    pub device_selector: Option<DeviceSelector>,
    pub taint: Taint,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeviceSelector {
    driver: Option<Text>,
    pool: Option<Text>,
    device: Option<Text>,
    /// Each would narrow the selection, so none may be ignored.
    #[serde(flatten)]
    other: BTreeMap<String, IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RuleStatus {
    pub conditions: Conditions,
}

impl DeviceTaintRule {
    /// A field of its selector that shoal cannot evaluate, such as the CEL selectors of 1.34.
    pub fn unsupported_field(&self) -> Option<&str> {
        self.spec.device_selector.as_ref()?.other.keys().next().map(String::as_str)
    }

    pub fn selects(&self, driver: &Text, pool: &Text, device: &Text) -> bool {
        let fits = |wanted: &Option<Text>, found: &Text| wanted.as_ref().is_none_or(|wanted| wanted == found);
        self.spec.device_selector.as_ref().is_some_and(|it| {
            it.other.is_empty()
                && fits(&it.driver, driver)
                && fits(&it.pool, pool)
                && fits(&it.device, device)
        })
    }
}

impl Kind for DeviceTaintRule {
    type Keep = Slim;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::new("resource.k8s.io", "v1", "DeviceTaintRule", "devicetaintrules", false)
    }
}
