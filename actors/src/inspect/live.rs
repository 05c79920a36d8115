//! An object as it is now, cut down to what says how it fares.

use serde_json::{Value, json};

use crate::api::{Request, RequestError};
use crate::{Key, Monitor};

const METADATA: &[&str] = &[
    "creationTimestamp",
    "deletionTimestamp",
    "finalizers",
    "generation",
    "labels",
    "name",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "uid",
];

/// A spec may hold anything, such as a password in a template, so only these fields are let through.
const SPEC: &[&str] = &[
    "backoffLimit",
    "claimRef",
    "completions",
    "concurrencyPolicy",
    "finalizers",
    "managedBy",
    "maxReplicas",
    "maxUnavailable",
    "minAvailable",
    "minReadySeconds",
    "minReplicas",
    "nodeName",
    "parallelism",
    "paused",
    "podManagementPolicy",
    "replicas",
    "scaleTargetRef",
    "schedule",
    "schedulingGates",
    "selector",
    "storageClassName",
    "strategy",
    "suspend",
    "taints",
    "timeZone",
    "type",
    "unschedulable",
    "updateStrategy",
    "volumeName",
];

#[doc(hidden)]
impl Monitor {
    /// An object's status, and the harmless parts of its metadata and spec. Of a pod's volumes, only those
    /// with claims are kept. `None` if it does not exist, or the replica does not watch its kind.
    pub async fn read(&self, key: &Key) -> Result<Option<Value>, RequestError> {
        let (Some(feed), Some(started)) = (self.feeds.by_kind(&key.group, &key.kind), self.started().first())
        else {
            return Ok(None);
        };
        // The caches' credentials may list everything that they watch, but not get it.
        let mut request = Request::list(&feed.resource, &key.namespace)
            .query("fieldSelector", format!("metadata.name={}", key.name));
        if key.group.is_empty() && key.kind == "Secret" {
            request = request.metadata_only();
        }
        let list: Value = request.parse(&started.site.explorer.api.call(&request).await?)?;
        let found = list["items"].get(0).filter(|it| it["metadata"]["name"] == key.name.as_str());
        Ok(found.map(|object| {
            let mut object = harmless(object);
            object["apiVersion"] = feed.resource.api_version().as_str().into();
            object["kind"] = key.kind.as_str().into();
            object
        }))
    }
}

fn harmless(object: &Value) -> Value {
    let pick = |part: &str, fields: &[&str]| -> Value {
        let present = fields.iter().filter_map(|field| Some((*field, object[part].get(field)?.clone())));
        present.collect()
    };
    let mut spec = pick("spec", SPEC);
    if let Some(volumes) = object["spec"]["volumes"].as_array() {
        let claims = volumes.iter().filter(|volume| volume["persistentVolumeClaim"].is_object());
        spec["volumes"] = claims.cloned().collect();
    }
    json!({"metadata": pick("metadata", METADATA), "spec": spec, "status": object["status"]})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_could_hold_a_secret_is_kept() {
        let claim = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
        let object = json!({
            "metadata": {"name": "a", "annotations": {"applied": "hunter2"}},
            "data": {"password": "hunter2"},
            "spec": {"replicas": 2, "template": "hunter2", "volumes": [{"flexVolume": "hunter2"}, claim]},
            "status": {"phase": "Pending"},
        });
        let spec = json!({"replicas": 2, "volumes": [claim]});
        assert_eq!(
            harmless(&object),
            json!({"metadata": {"name": "a"}, "spec": spec, "status": object["status"]})
        );
    }
}
