//! Live reads for `explain`, made with the replica's own credentials.
//!
//! The caller's type says which fields are decoded. The data of Secrets and ConfigMaps is not even fetched.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use crate::api::{Failure, Request, RequestError};
use crate::object::{Key, Meta, Namespace, Resource};
use crate::runtime::RuntimeHandle;

/// Someone is waiting for the response.
const READ_TIMEOUT: Duration = Duration::from_secs(8);

#[doc(hidden)]
impl RuntimeHandle {
    /// An object as it is now. `None` if it does not exist, or the replica does not watch its kind.
    pub async fn read_object<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, RequestError> {
        let Some(informer) = self.informers.by_kind(&key.group, &key.kind) else { return Ok(None) };
        if informer.resource.is_namespaced() == key.namespace.is_empty() {
            return Ok(None);
        }
        // The caches' credentials may list everything that they watch, but not get it.
        let name = key.name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        let request =
            list(&informer.served(), &key.namespace).query("fieldSelector", format!("metadata.name={name}"));
        let (found, _) = self.page(&request).await?;
        Ok(found.into_iter().find(|it| it["metadata"]["name"] == key.name.as_str()).and_then(decode))
    }

    /// As [`read_object`](Self::read_object), for up to 1,000 objects of the resource and namespace of `sample`.
    pub async fn list_like<T: DeserializeOwned>(
        &self,
        sample: &Meta,
        labels: &str,
    ) -> Result<Vec<T>, RequestError> {
        let request =
            list(&sample.resource, &sample.namespace).query("labelSelector", labels).query("limit", 200);
        let (mut objects, mut next) = (Vec::new(), String::new());
        for _ in 0..5 {
            let page;
            (page, next) = self.page(&request.clone().query("continue", &next)).await?;
            objects.extend(page.into_iter().filter_map(decode));
            if next.is_empty() {
                break;
            }
        }
        Ok(objects)
    }

    /// The Warning Events about the object with this UID.
    pub async fn warning_events<T: DeserializeOwned>(
        &self,
        namespace: &str,
        uid: &str,
    ) -> Result<Vec<T>, RequestError> {
        let namespace = if namespace.is_empty() { "default" } else { namespace };
        let uid = if uid.is_empty() { "none" } else { uid };
        let request = Request::list(&Resource::of::<Event>(), &namespace.into())
            .query("fieldSelector", format!("type=Warning,involvedObject.uid={uid}"))
            .query("limit", 100);
        Ok(self.page(&request).await?.0.into_iter().filter_map(decode).collect())
    }

    /// The kind that a reference names, as the API server spells it.
    pub fn served_kind(&self, group: &str, kind: &str) -> String {
        let informer = self.informers.resolve(group, &kind.into());
        informer.map_or_else(|| kind.to_owned(), |informer| informer.resource.kind().to_string())
    }

    /// The cached objects in a namespace that are `wanted`.
    pub fn cached_in_namespace(&self, namespace: &str, wanted: impl Fn(&Meta) -> bool) -> Vec<Meta> {
        let (namespace, mut found) = (namespace.into(), Vec::new());
        for informer in self.informers.all() {
            let store = informer.store.read();
            found.extend(store.in_namespace(&namespace).map(|it| it.meta()).filter(|it| wanted(it)).cloned());
        }
        found
    }

    /// A list's items, and the token for its next page.
    async fn page(&self, request: &Request) -> Result<(Vec<Value>, String), RequestError> {
        let Some(api) = self.api() else {
            return Err(request.error(Failure::Unanswered, "the replica is still starting"));
        };
        let response = timeout(READ_TIMEOUT, api.call(request)).await;
        let response =
            response.map_err(|_| request.error(Failure::Unanswered, "the API server does not answer"))??;
        let mut list: Value = request.parse(&response)?;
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

fn decode<T: DeserializeOwned>(object: Value) -> Option<T> {
    serde_json::from_value(object).ok()
}
