//! Objects, patches and patterns that several areas use.

use serde_json::{Value, json};
use shoal_harness::{pod_template, replica_set};

use super::condition;

/// The image that all fixtures start with.
pub const OLD: &str = "app.example/app:1";
pub const NEW: &str = "app.example/app:2";

/// A pod with the label `app=web`.
pub fn pod(name: &str) -> Value {
    let mut pod = pod_template("web");
    pod["metadata"]["name"] = name.into();
    pod
}

pub fn replication_controller(name: &str, replicas: u32) -> Value {
    let mut spec = replica_set(name, replicas)["spec"].take();
    spec["selector"] = json!({"app": name});
    spec["template"]["spec"]["terminationGracePeriodSeconds"] = 0.into();
    json!({"metadata": {"name": name}, "spec": spec})
}

/// A Service for the pods with the label `app=web`.
pub fn service(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}})
}

/// The patch that gives a workload this image, and the pattern of one that has it.
pub fn template(image: &str) -> Value {
    json!({"spec": {"template": {"spec": {"containers": [{"name": "app", "image": image}]}}}})
}

/// The pattern of a pod that is ready and not being deleted.
pub fn ready() -> Value {
    let mut pattern = condition("Ready");
    pattern["metadata"] = json!({"deletionTimestamp": null});
    pattern
}

/// The same, with this image.
pub fn running(image: &str) -> Value {
    let mut pattern = ready();
    pattern["spec"] = json!({"containers": [{"image": image}]});
    pattern
}

/// The patch that makes `owner` an object's controller, and the pattern of an object that it controls.
pub fn owned_by(owner: &Value) -> Value {
    json!({"metadata": {"ownerReferences": [{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": true, "blockOwnerDeletion": true,
        "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
    }]}})
}
