//! What a newer API server may send: fields that no view has, and values that no enum has.

use serde_json::{Value, json};
use shoal_actors::{Kind, Object};

use super::*;

/// Gives every object a new field, and every word that starts with a capital a new spelling.
fn newer(value: &mut Value) {
    match value {
        Value::String(word) if word.starts_with(char::is_uppercase) => *word = "Novel".into(),
        Value::Array(items) => items.iter_mut().for_each(newer),
        Value::Object(fields) => {
            fields.values_mut().for_each(newer);
            fields.insert("novel".into(), json!({"a": [1, null]}));
        }
        _ => {}
    }
}

fn check<K: Kind>(spec: Value, mut status: Value) {
    status["conditions"] = json!([{"type": "Ready", "status": "True", "reason": "Because"}]);
    let mut json = json!({"metadata": {"name": "a"}, "spec": spec, "status": status});
    newer(&mut json);
    assert!(Object::<K>::from_json(&json).inspect_err(|error| eprintln!("{error}")).is_ok(), "{json}");
}

#[test]
fn objects_from_a_newer_api_server_are_read() {
    let rules = json!([{"key": "a", "operator": "In", "values": ["b"]}]);
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": rules}]});
    let pod = json!({
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        "tolerations": [{"operator": "Exists", "effect": "NoExecute"}],
        "securityContext": {"seLinuxChangePolicy": "Recursive"},
        "containers": [{"name": "a", "restartPolicy": "Always", "ports": [{"protocol": "TCP"}]}],
        "volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "c"}}, {"name": "b"}],
    });
    let (selector, strategy) =
        (json!({"matchExpressions": rules}), json!({"type": "RollingUpdate", "rollingUpdate": {}}));
    let workload = json!({
        "selector": selector, "template": {"metadata": {}, "spec": pod}, "strategy": strategy, "updateStrategy": strategy,
        "podManagementPolicy": "Parallel", "persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"},
    });
    let storage = json!({"accessModes": ["ReadWriteOnce"], "volumeMode": "Block", "persistentVolumeReclaimPolicy": "Delete"});
    check::<pod::Pod>(pod, json!({"phase": "Running", "containerStatuses": [{"name": "a", "state": {}}]}));
    check::<deployment::Deployment>(workload.clone(), json!({}));
    check::<replica_set::ReplicaSet>(workload.clone(), json!({}));
    check::<stateful_set::StatefulSet>(workload.clone(), json!({}));
    check::<daemon_set::DaemonSet>(workload, json!({}));
    check::<volume::PersistentVolume>(storage.clone(), json!({"phase": "Bound"}));
    check::<claim::PersistentVolumeClaim>(storage, json!({"phase": "Bound"}));
    check::<namespace::NamespaceView>(json!({}), json!({"phase": "Active"}));
    check::<quota::ResourceQuota>(json!({"scopes": ["BestEffort"]}), json!({}));
    let addresses = json!([{"type": "InternalIP", "address": "192.0.2.1"}]);
    check::<node::Node>(
        json!({"taints": [{"key": "a", "effect": "NoExecute"}]}),
        json!({"addresses": addresses}),
    );
    let ports = json!([{"port": 80, "protocol": "TCP"}]);
    let service = json!({"type": "NodePort", "ipFamilies": ["IPv4"], "ports": ports, "trafficDistribution": "PreferClose"});
    check::<service::Service>(service, json!({}));
}
