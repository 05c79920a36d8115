//! The controllers of volumes, and of the claims by which pods get volumes and devices.

pub mod attach;
pub mod binder;
pub mod device_claim;
pub mod ephemeral;
pub mod expand;
#[cfg(test)]
mod fixtures;
mod notices;
pub mod protection;
pub mod selinux;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use shoal_actors::{Cache, Key, Kind, Meta, Namespace, Object};

pub use self::binder::recycler::{Recycler, RecyclerTemplateError};
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::pod_claims::USING_CLAIM;
use crate::views::volume::PersistentVolume;

type Claim = Arc<Object<PersistentVolumeClaim>>;
type Volume = Arc<Object<PersistentVolume>>;

/// The size that a volume had before an expansion which its file system has yet to follow.
const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";

/// The longest wait after a refusal, such as a quota's, whose end no watch shows.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// What the operator can tune in the storage controllers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StorageSettings {
    /// Whether claims are handed to provisioners.
    pub dynamic_provisioning: bool,
    /// The longest wait before the binder repeats a write that failed.
    pub binder_retry: Duration,
    /// Whether a volume that a node which is deleted or not ready still uses is detached after six minutes.
    pub force_detach_on_timeout: bool,
    /// How NFS volumes are recycled. With `None` they fail instead, and keep their data.
    pub nfs_recycler: Option<Recycler>,
    /// The same for host path volumes.
    pub host_path_recycler: Option<Recycler>,
}

impl Default for StorageSettings {
    fn default() -> Self {
        Self {
            dynamic_provisioning: true,
            binder_retry: Duration::from_secs(15),
            force_detach_on_timeout: true,
            nfs_recycler: Some(Recycler::new(300, 30)),
            host_path_recycler: Some(Recycler::new(60, 30)),
        }
    }
}

/// The object of that name, of a cluster-scoped kind.
fn named<K: Kind>(cache: &Cache<K>, name: &str) -> Option<Arc<Object<K>>> {
    cache.get(&Namespace::default(), &name.into())
}

fn key_of<K: Kind>(namespace: &Namespace, name: &str) -> Key {
    Key::new(&K::resource(), namespace, &name.into())
}

/// The pods that have `claim` as a volume.
fn users(pods: &Cache<Pod>, claim: &Meta) -> Vec<Arc<Object<Pod>>> {
    let mut found = pods.find(&USING_CLAIM, &(claim.namespace.clone(), claim.name.clone()));
    found.retain(|pod| pod.spec.volumes.iter().any(|volume| volume.uses(&pod.meta, claim)));
    found
}

/// Sets or removes a field of an object's JSON, or of a part of it.
fn set_field(json: &mut Value, field: &str, value: Option<Value>) {
    match (value, json.as_object_mut()) {
        (Some(value), _) => json[field] = value,
        (None, Some(fields)) => drop(fields.remove(field)),
        (None, None) => {}
    }
}

fn annotate(json: &mut Value, key: &str, value: Option<&str>) {
    if value.is_some() || json["metadata"]["annotations"].is_object() {
        set_field(&mut json["metadata"]["annotations"], key, value.map(Value::from));
    }
}

/// Adds or removes a finalizer in the JSON of `object`.
fn set_finalizer(json: &mut Value, object: &Meta, finalizer: &str, present: bool) {
    if object.has_finalizer(finalizer) != present {
        let others = object.finalizers.iter().map(|it| it.as_str()).filter(|it| *it != finalizer);
        json["metadata"]["finalizers"] = json!(Vec::from_iter(others.chain(present.then_some(finalizer))));
    }
}

/// A claim for `pod` from a template of labels, annotations and a spec. It still lacks a name.
fn claim_from(template: &Value, pod: &Meta) -> Value {
    let given = &template["metadata"];
    let metadata = json!({
        "labels": given["labels"], "annotations": given["annotations"], "ownerReferences": [pod.as_controller()],
    });
    json!({"metadata": metadata, "spec": template["spec"]})
}
