//! The Service of the webhooks, and the configurations that have the API server call them.

use serde_json::{Value, json};

use super::{Installation, crds};
use crate::webhook::{AdmissionWebhook, Phase, Webhooks, service_name};

/// The name of the container's port.
pub(super) const PORT_NAME: &str = "webhooks";
const SERVICE_PORT: u16 = 443;

impl Installation {
    /// `crds` are the operator's own.
    pub fn webhooks(&self, webhooks: &Webhooks, crds: &[Value]) -> Vec<Value> {
        let service = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": service_name(&self.ring), "namespace": self.ring.namespace()},
            "spec": {"selector": self.pod_labels(), "ports": [{"name": "https", "port": SERVICE_PORT, "targetPort": PORT_NAME}]},
        });
        let mut objects =
            Vec::from_iter((!webhooks.is_empty() && self.webhook_url.is_none()).then_some(service));
        for phase in Phase::ALL {
            let entries = Vec::from_iter(
                webhooks.admission.iter().filter(|it| it.phase == phase).map(|it| self.entry(it, crds)),
            );
            let configuration = phase.configuration(&self.ring);
            objects.extend((!entries.is_empty()).then(|| {
                json!({
                    "apiVersion": format!("{}/v1", configuration.group), "kind": configuration.kind,
                    "metadata": {"name": configuration.name}, "webhooks": entries,
                })
            }));
        }
        objects
    }

    /// It has no `caBundle`, which the replicas fill in.
    pub(super) fn client_config(&self, path: &str) -> Value {
        match &self.webhook_url {
            Some(url) => json!({"url": format!("{}{path}", url.trim_end_matches('/'))}),
            None => {
                let (name, namespace) = (service_name(&self.ring), self.ring.namespace());
                json!({"service": {"name": name, "namespace": namespace, "port": SERVICE_PORT, "path": path}})
            }
        }
    }

    fn entry(&self, webhook: &AdmissionWebhook, crds: &[Value]) -> Value {
        let resource = &webhook.resource;
        let namespaces = |operator, names: &[&str]| json!({"key": "kubernetes.io/metadata.name", "operator": operator, "values": names});
        let mut selector = Vec::new();
        if !self.watch_namespace.is_empty() && resource.is_namespaced() {
            selector.push(namespaces("In", &[&self.watch_namespace]));
        }
        // A webhook that is down must not keep its own pods, or the cluster's, from being made.
        if crds.iter().all(|crd| crds::name(crd) != resource.to_string()) {
            selector.push(namespaces("NotIn", &["kube-system", self.ring.namespace()]));
        }
        json!({
            "name": webhook.name(), "clientConfig": self.client_config(&format!("/{}", webhook.name())),
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Fail",
            "namespaceSelector": {"matchExpressions": selector},
            "rules": [{
                "apiGroups": [resource.group()], "apiVersions": [resource.version()], "resources": [resource.plural()],
                "operations": ["CREATE", "UPDATE"],
            }],
        })
    }
}
