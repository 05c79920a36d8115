//! StorageClasses.

use std::cmp::Reverse;
use std::sync::Arc;

use k8s_openapi::api::storage::v1 as storage;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_actors::{Cache, Index, Kind, Object, Resource, Slim, Terms, Text};

const DEFAULTS: Index<()> = Index::new("default");

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    pub provisioner: Text,
    volume_binding_mode: Option<Text>,
}

impl StorageClass {
    /// Whether the scheduler, and not the binder, chooses the volumes of its claims.
    pub fn waits_for_consumer(&self) -> bool {
        self.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer")
    }
}

impl Kind for StorageClass {
    type Keep = Slim;
    const ANNOTATIONS: &[&str] =
        &["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];

    fn resource() -> Resource {
        Resource::of::<storage::StorageClass>()
    }

    fn diagnostic_json(class: &Object<Self>) -> Option<Value> {
        Some(json!({"provisioner": class.provisioner, "volumeBindingMode": class.volume_binding_mode}))
    }

    fn index(class: &Object<Self>, terms: &mut Terms) {
        if Self::ANNOTATIONS.iter().any(|key| class.meta.annotations.get(key) == Some("true")) {
            terms.add(&DEFAULTS, &());
        }
    }
}

/// The newest of the default classes, and of those the first by name, as admission chooses too.
pub fn default_class(classes: &Cache<StorageClass>) -> Option<Arc<Object<StorageClass>>> {
    classes.find(&DEFAULTS, &()).into_iter().min_by_key(|class| Reverse(class.meta.created))
}
