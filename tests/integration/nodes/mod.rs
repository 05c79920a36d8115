//! Node health, evictions and pod ranges.

mod health;
mod outage;
mod ranges;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};
use shoal_harness::{Cluster, pod_template, until};

pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

/// Registers a node that posts its status once, and is never heard from again.
pub async fn silent_node(cluster: &Cluster, name: &str, zone: &str, ready: &str) -> Result<()> {
    let node = json!({
        "metadata": {"name": name, "labels": {"topology.kubernetes.io/zone": zone}},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    });
    cluster.create::<Node>("", &node).await.map(drop)
}

/// A pod on `node` that tolerates every taint for that many seconds, or for ever.
pub fn pod_on(node: &str, name: &str, seconds: Option<u32>) -> Value {
    let mut pod = pod_template(name);
    pod["metadata"]["name"] = name.into();
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["tolerations"] =
        json!([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}]);
    pod
}

/// Waits until a node has a taint, and returns that taint.
pub async fn wait_for_taint(cluster: &Cluster, node: &str, key: &str, effect: &str) -> Result<Value> {
    until(&format!("{node} to have the taint {key}:{effect}"), async || {
        let taints = cluster.get::<Node>("", node).await?["spec"]["taints"].take();
        let found =
            taints.as_array().into_iter().flatten().find(|it| it["key"] == key && it["effect"] == effect);
        found.cloned().ok_or_else(|| anyhow::anyhow!("{taints}"))
    })
    .await
}

/// Waits until a field of one of a pod's conditions has that value.
pub async fn wait_for_condition(
    cluster: &Cluster,
    ns: &str,
    pod: &str,
    [kind, field, value]: [&str; 3],
) -> Result<()> {
    until(&format!("{kind} of {pod} to have the {field} {value}"), async || {
        let conditions = cluster.get::<Pod>(ns, pod).await?["status"]["conditions"].take();
        let found =
            conditions.as_array().into_iter().flatten().any(|it| it["type"] == kind && it[field] == value);
        ensure!(found, "{conditions}");
        Ok(())
    })
    .await
}
