//! ConfigMaps. They can be large and many, so the cache has the content of only those that shoal uses.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Name, Namespace, Resource, Whole};

/// The ConfigMap that gives a namespace's pods the cluster's CA.
pub const ROOT_CA: &str = "kube-root-ca.crt";
/// The ConfigMap in `kube-public` from which joining nodes learn about the cluster.
pub const CLUSTER_INFO: &str = "cluster-info";
/// The ConfigMap in `kube-system` that says since when the use of legacy tokens is recorded.
pub const TOKEN_TRACKING: &str = "kube-apiserver-legacy-service-account-token-tracking";

/// A ConfigMap. Read the content of one that is kept whole from its JSON.
#[derive(Debug, Deserialize)]
pub struct ConfigMap {}

impl Kind for ConfigMap {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::ConfigMap>()
    }

    fn keeps_whole(namespace: &Namespace, name: &Name) -> bool {
        name == ROOT_CA
            || matches!(
                (namespace.as_str(), name.as_str()),
                ("kube-public", CLUSTER_INFO) | ("kube-system", TOKEN_TRACKING)
            )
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
