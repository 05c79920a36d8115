//! An object as it is now, cut down to what says how it fares.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::api::{Failure, Request, RequestError};
use crate::{Key, Meta, Monitor, Namespace, Resource};

/// Someone is waiting for the answer.
const PATIENCE: Duration = Duration::from_secs(8);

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
        let Some(feed) = self.feeds.by_kind(&key.group, &key.kind) else { return Ok(None) };
        if feed.resource.is_namespaced() == key.namespace.is_empty() {
            return Ok(None);
        }
        // The caches' credentials may list everything that they watch, but not get it.
        let name = key.name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        let request =
            list(&feed.resource, &key.namespace).query("fieldSelector", format!("metadata.name={name}"));
        let (found, _) = self.page(&request).await?;
        Ok(found.iter().find(|it| it["metadata"]["name"] == key.name.as_str()).map(harmless))
    }

    /// As [`read`](Self::read), for up to 1,000 objects of the resource and namespace of `sample`.
    pub async fn read_alike(&self, sample: &Meta, labels: &str) -> Result<Vec<Value>, RequestError> {
        let request =
            list(&sample.resource, &sample.namespace).query("labelSelector", labels).query("limit", 200);
        let (mut objects, mut next) = (Vec::new(), String::new());
        for _ in 0..5 {
            let page;
            (page, next) = self.page(&request.clone().query("continue", &next)).await?;
            objects.extend(page.iter().map(harmless));
            if next.is_empty() {
                break;
            }
        }
        Ok(objects)
    }

    /// The Warning Events about an object that was read.
    pub async fn warnings(&self, object: &Value) -> Result<Vec<Value>, RequestError> {
        let [namespace, uid] = ["namespace", "uid"].map(|field| object["metadata"][field].as_str());
        let request = Request::list(&Resource::of::<Event>(), &namespace.unwrap_or("default").into())
            .query("fieldSelector", format!("type=Warning,involvedObject.uid={}", uid.unwrap_or("none")))
            .query("limit", 100);
        Ok(self.page(&request).await?.0)
    }

    /// The kind that a reference names, as the API server spells it.
    pub fn served_kind(&self, group: &str, kind: &str) -> String {
        let feed = self.feeds.resolve(group, &kind.into());
        feed.map_or_else(|| kind.to_owned(), |feed| feed.resource.kind().to_string())
    }

    /// The cached objects in a namespace that are `wanted`.
    pub fn contents(&self, namespace: &str, wanted: impl Fn(&Meta) -> bool) -> Vec<Meta> {
        let (namespace, mut found) = (namespace.into(), Vec::new());
        for feed in self.feeds.all() {
            let store = feed.store.read();
            found.extend(store.in_namespace(&namespace).map(|it| it.meta()).filter(|it| wanted(it)).cloned());
        }
        found
    }

    /// A list's items, and the token for its next page.
    async fn page(&self, request: &Request) -> Result<(Vec<Value>, String), RequestError> {
        let Some(started) = self.started().first() else {
            return Err(request.error(Failure::Unanswered, "the replica is still starting"));
        };
        let answer = timeout(PATIENCE, started.site.explorer.api.call(request)).await;
        let answer =
            answer.map_err(|_| request.error(Failure::Unanswered, "the API server does not answer"))??;
        let mut list: Value = request.parse(&answer)?;
        let items = list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take);
        Ok((items.unwrap_or_default(), list["metadata"]["continue"].as_str().unwrap_or_default().into()))
    }
}

/// Of a kind that holds data and has no status, the data is not even fetched.
fn list(resource: &Resource, namespace: &Namespace) -> Request {
    let request = Request::list(resource, namespace);
    let is_data = resource.group().is_empty() && ["Secret", "ConfigMap"].contains(&resource.kind().as_str());
    if is_data { request.metadata_only() } else { request }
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
