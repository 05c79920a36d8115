//! The controllers of volumes, and of the claims by which pods get volumes and devices.

pub mod attach;
pub mod binder;
pub mod device_claim;
pub mod device_taints;
pub mod ephemeral;
pub mod expand;
#[cfg(test)]
mod fixtures;

pub mod migration;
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

/// The longest back-off. Some refusals, such as a quota's, end without any watch event here.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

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

/// A claim for `pod` from a template of labels, annotations and a spec. It still lacks a name.
fn claim_from(template: &Value, pod: &Meta) -> Value {
    let given = &template["metadata"];
    let metadata = json!({
        "labels": given["labels"], "annotations": given["annotations"], "ownerReferences": [pod.as_controller()],
    });
    json!({"metadata": metadata, "spec": template["spec"]})
}
