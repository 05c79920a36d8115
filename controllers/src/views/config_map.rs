//! ConfigMaps. They can be large and many, so the cache has the content of only those that shoal writes.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Name, Namespace, Resource, Whole};

/// The ConfigMap that gives a namespace's pods the cluster's CA.
pub const ROOT_CA: &str = "kube-root-ca.crt";

/// A ConfigMap. Read the content of one that is kept whole from its JSON.
#[derive(Debug, Deserialize)]
pub struct ConfigMap {}

impl Kind for ConfigMap {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::ConfigMap>()
    }

    fn keeps_whole(_: &Namespace, name: &Name) -> bool {
        name == ROOT_CA
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn the_content_of_other_maps_is_not_kept() {
        for (name, kept) in [(ROOT_CA, true), ("settings", false)] {
            let map = object::<ConfigMap>(
                json!({"metadata": {"name": name, "annotations": {"copy": "a"}}, "data": {"key": "a"}}),
            );
            assert_eq!((map.json().is_ok(), !map.meta.annotations.is_empty()), (kept, kept), "{name}");
        }
    }
}
