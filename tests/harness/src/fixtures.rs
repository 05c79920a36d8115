//! Small objects to start from. Each has the label `app=NAME`.

use serde_json::{Value, json};

/// A pod template with one container, `app`.
pub fn pod_template(name: &str) -> Value {
    json!({
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "app", "image": "app.example/app:1"}]},
    })
}

/// A ReplicaSet.
pub fn replica_set(name: &str, replicas: u32) -> Value {
    json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": pod_template(name)},
    })
}

/// A Deployment.
pub fn deployment(name: &str, replicas: u32) -> Value {
    let mut deployment = replica_set(name, replicas);
    deployment["kind"] = "Deployment".into();
    deployment
}

/// A StatefulSet with no claims.
pub fn stateful_set(name: &str, replicas: u32) -> Value {
    let mut set = replica_set(name, replicas);
    set["kind"] = "StatefulSet".into();
    set["spec"]["serviceName"] = name.into();
    set
}

/// A DaemonSet.
pub fn daemon_set(name: &str) -> Value {
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": pod_template(name)},
    })
}
