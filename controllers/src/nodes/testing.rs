//! Nodes and pods for the table tests.

use serde_json::{Value, json};

use super::NodeRef;
use crate::pods::PodRef;
use crate::testing::{merged, object, time};

/// A node whose `Ready` condition has that status, with the fields of `more` laid over it.
pub fn node(name: &str, ready: &str, more: Value) -> NodeRef {
    let ready = json!({"type": "Ready", "status": ready, "lastHeartbeatTime": time(0), "lastTransitionTime": time(0)});
    object(merged(json!({"metadata": {"name": name, "uid": name}, "status": {"conditions": [ready]}}), more))
}

/// A ready pod on node `n`, with the fields of `more` laid over it.
pub fn pod(name: &str, more: Value) -> PodRef {
    let pod = json!({
        "metadata": {"namespace": "shop", "name": name, "uid": name, "creationTimestamp": time(-1000)},
        "spec": {"nodeName": "n"},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    object(merged(pod, more))
}

/// A node's taints, each given as `key:effect`. Keys without a domain get `node.kubernetes.io`.
pub fn tainted(taints: &[&str]) -> Value {
    let taint = |(key, effect)| json!({"key": format!("node.kubernetes.io/{key}"), "effect": effect});
    json!({"spec": {"taints": Vec::from_iter(taints.iter().filter_map(|it| it.split_once(':')).map(taint))}})
}
