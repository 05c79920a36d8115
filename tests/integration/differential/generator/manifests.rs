//! The objects that the generator's actions are about.

use serde_json::{Value, json};
use shoal_harness::{daemon_set, deployment, replica_set, stateful_set};

use super::model::{DesiredState, ObjectId, ObjectKind};

/// The StorageClass of all claims.
pub const CLASS: &str = "generated";

pub fn collection(namespace: &str, kind: ObjectKind) -> String {
    match kind {
        ObjectKind::Node => "/api/v1/nodes".into(),
        _ => path(kind.api_version(), namespace, &format!("{kind:?}")),
    }
}

/// The path of the objects of a kind in a namespace.
pub fn path(api_version: &str, namespace: &str, kind: &str) -> String {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    format!("/{root}/{api_version}/namespaces/{namespace}/{}s", kind.to_lowercase().trim_end_matches('s'))
}

/// The `tier` label that a Service selects; at its last version it selects both tiers.
pub fn selected_tier(id: ObjectId, service: &DesiredState) -> Option<u32> {
    (service.version < 2).then_some((id.1 + service.version) % 2)
}

/// A quota has no room here, as that depends on the pods that there are.
pub fn manifest(id: ObjectId, desired: &DesiredState) -> Value {
    let name = id.name();
    let claim = json!({"storageClassName": CLASS, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let mut spec = match id.0 {
        ObjectKind::Deployment => {
            let mut spec = deployment(&name, desired.replicas)["spec"].take();
            spec["strategy"]["type"] = if desired.variant { "Recreate" } else { "RollingUpdate" }.into();
            spec
        }
        ObjectKind::ReplicaSet => replica_set(&name, desired.replicas)["spec"].take(),
        ObjectKind::ReplicationController => {
            let mut spec = replica_set(&name, desired.replicas)["spec"].take();
            spec["selector"] = json!({"app": name});
            spec
        }
        ObjectKind::StatefulSet => {
            let mut spec = stateful_set(&name, desired.replicas)["spec"].take();
            let policy = if desired.variant { "Delete" } else { "Retain" };
            spec["persistentVolumeClaimRetentionPolicy"] =
                json!({"whenDeleted": policy, "whenScaled": policy});
            spec["podManagementPolicy"] = if id.1 == 0 { "OrderedReady" } else { "Parallel" }.into();
            spec["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
            spec
        }
        ObjectKind::DaemonSet => daemon_set(&name)["spec"].take(),
        ObjectKind::Service => {
            let mut spec = json!({"selector": {"shop": "yes"}, "ports": [{"port": 80 + desired.version}]});
            if let Some(tier) = selected_tier(id, desired) {
                spec["selector"]["tier"] = tier.to_string().into();
            }
            if desired.variant {
                spec["clusterIP"] = "None".into();
            }
            spec
        }
        ObjectKind::PersistentVolumeClaim => claim,
        ObjectKind::ResourceQuota => json!({"hard": {"pods": "0"}}),
        ObjectKind::PodDisruptionBudget => {
            json!({"selector": {"matchLabels": {"tier": id.1.to_string()}}, "minAvailable": 1 + 2 * desired.version})
        }
        ObjectKind::Node => json!({}),
    };
    if let Some(template) = spec.get_mut("template") {
        template["metadata"]["labels"] = json!({"app": name, "shop": "yes", "tier": id.1.to_string()});
        template["spec"]["containers"][0]["image"] = format!("app.example/app:{}", desired.version).into();
    }
    json!({"apiVersion": id.0.api_version(), "kind": format!("{:?}", id.0), "metadata": {"name": name}, "spec": spec})
}
