//! Live reads for `explain`, made with the replica's own credentials.
//!
//! The data of Secrets and ConfigMaps is not even fetched.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use super::InspectedObject;
use crate::api::{Failure, Request, RequestError};
use crate::object::{Key, Resource};
use crate::runtime::RuntimeHandle;

/// Someone is waiting for the response.
const READ_TIMEOUT: Duration = Duration::from_secs(8);

#[doc(hidden)]
impl RuntimeHandle {
    /// An object as it is now. `None` if it does not exist, or the replica does not watch its kind.
    pub async fn read_object(&self, key: &Key) -> Result<Option<InspectedObject>, RequestError> {
        let Some(informer) = self.informers.by_kind(&key.group, &key.kind) else { return Ok(None) };
        if informer.resource.is_namespaced() == key.namespace.is_empty() {
            return Ok(None);
        }
        // The caches' credentials may list everything that they watch, but not get it.
        let request = without_data(Request::named(&informer.served(), &key.namespace, &key.name), key);
        let found =
            self.items(&request).await?.into_iter().find(|it| it["metadata"]["name"] == key.name.as_str());
        let object = found.map(|json| InspectedObject::from_json(&informer.served(), &json));
        object.transpose().map_err(|error| request.malformed(error))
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
        Ok(self.items(&request).await?.into_iter().filter_map(|it| serde_json::from_value(it).ok()).collect())
    }

    /// The kind that a reference names, as the API server spells it.
    pub fn served_kind(&self, group: &str, kind: &str) -> String {
        let informer = self.informers.resolve(group, &kind.into());
        informer.map_or_else(|| kind.to_owned(), |informer| informer.resource.kind().to_string())
    }

    /// The items of a list's first page.
    async fn items(&self, request: &Request) -> Result<Vec<Value>, RequestError> {
        let Some(api) = self.api() else {
            return Err(request.error(Failure::Unanswered, "the replica is still starting"));
        };
        let response = timeout(READ_TIMEOUT, api.call(request)).await;
        let response =
            response.map_err(|_| request.error(Failure::Unanswered, "the API server does not answer"))??;
        let mut list: Value = request.parse(&response)?;
        let items = list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take);
        Ok(items.unwrap_or_default())
    }
}

/// Of a kind that holds data and has no status, the data is not even fetched.
fn without_data(request: Request, key: &Key) -> Request {
    let is_data = key.group.is_empty() && ["Secret", "ConfigMap"].contains(&key.kind.as_str());
    if is_data { request.metadata_only() } else { request }
}
