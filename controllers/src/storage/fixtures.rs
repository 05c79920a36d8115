//! Objects for the table tests of the storage controllers. An object's UID is its name.

use serde_json::{Value, json};
use shoal_actors::{Cache, Kind};

use crate::testing::{merged, object, time};

pub fn spec(base: Value, spec: Value) -> Value {
    merged(base, json!({"spec": spec}))
}

pub fn phase(base: Value, phase: &str) -> Value {
    merged(base, json!({"status": {"phase": phase}}))
}

pub fn annotated(base: Value, key: &str, value: &str) -> Value {
    merged(base, json!({"metadata": {"annotations": {key: value}}}))
}

pub fn deleted(base: Value) -> Value {
    merged(base, json!({"metadata": {"deletionTimestamp": time(0)}}))
}

pub fn owned(base: Value, pod: &str) -> Value {
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": pod, "controller": true});
    merged(base, json!({"metadata": {"ownerReferences": [owner]}}))
}

/// An object in the namespace `shop`.
pub fn namespaced(name: &str) -> Value {
    json!({"metadata": {"namespace": "shop", "name": name, "uid": name}})
}

pub fn claim(name: &str, size: &str) -> Value {
    spec(
        namespaced(name),
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}),
    )
}

/// An available CSI volume.
pub fn volume(name: &str, size: &str) -> Value {
    json!({
        "metadata": {"name": name, "uid": name},
        "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": size},
            "persistentVolumeReclaimPolicy": "Retain", "csi": {"driver": "x.io", "volumeHandle": name},
        },
        "status": {"phase": "Available"},
    })
}

/// The claim `c`, bound to the volume `v`.
pub fn bound_claim() -> Value {
    let claim = annotated(claim("c", "1Gi"), "pv.kubernetes.io/bind-completed", "yes");
    let status = json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}});
    merged(claim, json!({"spec": {"volumeName": "v"}, "status": status}))
}

/// The volume `v`, bound to the claim `c`.
pub fn bound_volume() -> Value {
    phase(
        spec(volume("v", "1Gi"), json!({"claimRef": {"namespace": "shop", "name": "c", "uid": "c"}})),
        "Bound",
    )
}

/// A pod that uses the claim `c`.
pub fn pod(name: &str, node: Option<&str>) -> Value {
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}]);
    spec(namespaced(name), json!({"nodeName": node, "volumes": volumes}))
}

pub fn cache<K: Kind>(objects: impl IntoIterator<Item = Value>) -> Cache<K> {
    objects.into_iter().map(object::<K>).collect()
}
