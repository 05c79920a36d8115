//! Reads and writes objects as the administrator. They are plain JSON, which keeps assertions short.

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::api::core::v1::{Event, Namespace, ServiceAccount};
use serde_json::{Value, json};

use crate::{Cluster, until};

/// A `k8s-openapi` type, used only to name a resource.
pub trait Kind: kube::Resource<DynamicType = ()> {}
impl<K: kube::Resource<DynamicType = ()>> Kind for K {}

/// An object's name.
pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn path<K: Kind>(namespace: &str) -> String {
    K::url_path(&(), Some(namespace).filter(|namespace| !namespace.is_empty()))
}

/// In all of these, an empty namespace means the cluster scope, or all namespaces. A name may be followed
/// by a subresource, as in `web/status`.
impl Cluster {
    /// Any request.
    pub async fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(&method).uri(path).header("content-type", kind);
        let request = request.body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default())?;
        self.client().request(request).await.with_context(|| format!("{method} {path}"))
    }

    /// One object, which must exist.
    pub async fn get<K: Kind>(&self, namespace: &str, name: &str) -> Result<Value> {
        self.request(Method::GET, &format!("{}/{name}", path::<K>(namespace)), None).await
    }

    /// Whether an object exists.
    pub async fn exists<K: Kind>(&self, namespace: &str, name: &str) -> Result<bool> {
        match self.get::<K>(namespace, name).await {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 404) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// The objects that match a label selector such as `app=web`; all, if it is empty.
    pub async fn list<K: Kind>(&self, namespace: &str, selector: &str) -> Result<Vec<Value>> {
        let path = format!("{}?labelSelector={}", path::<K>(namespace), selector.replace('=', "%3D"));
        let mut list = self.request(Method::GET, &path, None).await?;
        Ok(serde_json::from_value::<Option<_>>(list["items"].take())?.unwrap_or_default())
    }

    /// Creates an object.
    pub async fn create<K: Kind>(&self, namespace: &str, object: &Value) -> Result<Value> {
        self.request(Method::POST, &path::<K>(namespace), Some(object)).await
    }

    /// Sends a merge patch.
    pub async fn patch<K: Kind>(&self, namespace: &str, name: &str, patch: &Value) -> Result<Value> {
        self.request(Method::PATCH, &format!("{}/{name}", path::<K>(namespace)), Some(patch)).await
    }

    /// Deletes an object in the default way.
    pub async fn delete<K: Kind>(&self, namespace: &str, name: &str) -> Result<()> {
        self.request(Method::DELETE, &format!("{}/{name}", path::<K>(namespace)), None).await.map(drop)
    }

    /// Creates a namespace, and waits until a controller has given it the `default` ServiceAccount that pods need.
    pub async fn namespace(&self, name: &str) -> Result<()> {
        self.create::<Namespace>("", &json!({"metadata": {"name": name}})).await?;
        until("a default ServiceAccount", async || {
            self.get::<ServiceAccount>(name, "default").await.map(drop)
        })
        .await
    }

    /// Waits until the value at a JSON pointer is `expected`, and returns the object. Absent counts as null.
    pub async fn wait_for<K: Kind>(
        &self,
        namespace: &str,
        name: &str,
        pointer: &str,
        expected: impl Into<Value>,
    ) -> Result<Value> {
        let expected = expected.into();
        until(&format!("{pointer} of {} {namespace}/{name} to be {expected}", K::kind(&())), async || {
            let object = self.get::<K>(namespace, name).await?;
            let found = object.pointer(pointer).unwrap_or(&Value::Null);
            ensure!(*found == expected, "{found}, with status {}", object["status"]);
            Ok(object)
        })
        .await
    }

    /// Waits until an object is gone.
    pub async fn wait_gone<K: Kind>(&self, namespace: &str, name: &str) -> Result<()> {
        until(&format!("{} {namespace}/{name} to go", K::kind(&())), async || {
            ensure!(!self.exists::<K>(namespace, name).await?, "it exists");
            Ok(())
        })
        .await
    }

    /// Waits for an Event with that reason about the object of that name, and returns its message.
    pub async fn wait_for_event(&self, namespace: &str, name: &str, reason: &str) -> Result<String> {
        until(&format!("a {reason} Event about {name}"), async || {
            let mut events = self.list::<Event>(namespace, "").await?;
            events.retain(|event| event["involvedObject"]["name"] == name);
            let reasons: Vec<_> = events.iter().filter_map(|event| event["reason"].as_str()).collect();
            let event =
                events.iter().find(|event| event["reason"] == reason).context(format!("{reasons:?}"))?;
            Ok(event["message"].as_str().unwrap_or_default().to_owned())
        })
        .await
    }
}
