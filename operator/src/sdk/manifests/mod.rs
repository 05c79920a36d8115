//! The objects that install an operator.

mod crds;
mod deployment;
mod rbac;
mod webhooks;

use anyhow::Result;
use serde_json::{Value, json};
use shoal_actors::{Namespace, RingId};

pub use self::deployment::Replicas;

/// Where and how an operator is installed.
pub struct Installation {
    /// The operator's name, which its ServiceAccount has too.
    pub name: &'static str,
    pub ring: RingId,
    /// Empty for all namespaces.
    pub watch_namespace: Namespace,
    /// Where the API server calls the webhooks, if not through their Service.
    pub webhook_url: Option<String>,
}

impl Installation {
    /// One for all namespaces, whose webhooks are behind a Service.
    pub fn new(name: &'static str, ring: RingId) -> Self {
        Self { name, ring, watch_namespace: Namespace::default(), webhook_url: None }
    }

    fn pod_labels(&self) -> Value {
        json!({"app.kubernetes.io/name": self.name, "app.kubernetes.io/instance": self.ring.name()})
    }
}

pub fn yaml(objects: &[Value]) -> Result<String> {
    objects.iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?))).collect()
}
