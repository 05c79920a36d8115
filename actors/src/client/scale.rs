//! The `scale` subresource, which has one shape for every kind.

use serde::Deserialize;
use serde_json::json;
use shoal_shard::Revision;

use super::{Reader, Writer};
use crate::api::{Request, RequestError};
use crate::object::{Meta, Name, Namespace, Resource, decode};

/// How many replicas an object wants and has.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scale {
    /// The object, with no more than its names, UID and revision.
    pub meta: Meta,
    /// How many it wants.
    pub wanted: i32,
    /// How many it has.
    pub actual: i32,
    /// The selector of its pods, spelled as in a query; empty if it has none.
    pub selector: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ScaleJson {
    spec: ScaleSpecOrStatus,
    status: ScaleSpecOrStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ScaleSpecOrStatus {
    replicas: i32,
    selector: String,
}

impl Scale {
    /// Decodes an `autoscaling/v1` Scale of an object of `resource`.
    pub fn from_json(resource: &Resource, json: &str) -> serde_json::Result<Self> {
        let ScaleJson { spec, status } = serde_json::from_str(json)?;
        let meta = decode::meta(resource, json)?;
        Ok(Self { meta, wanted: spec.replicas, actual: status.replicas, selector: status.selector })
    }
}

impl Reader {
    /// An object's scale as it is now.
    pub async fn scale(
        &self,
        resource: &Resource,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Scale, RequestError> {
        let request = Request::get(resource, namespace, name).subresource(Some("scale"));
        request.decode(&self.send(&request).await?, |json| Scale::from_json(resource, json))
    }
}

impl Writer {
    /// Sets how many replicas an object wants, unless it changed after `scale` was read.
    pub async fn rescale(&self, scale: &Scale, replicas: i32) -> Result<(), RequestError> {
        let Meta { resource, namespace, name, uid, revision, .. } = &scale.meta;
        let version = (*revision != Revision(0)).then(|| revision.0.to_string());
        let request = Request::for_object(&scale.meta).subresource(Some("scale")).update(&json!({
            "apiVersion": "autoscaling/v1",
            "kind": "Scale",
            "metadata": {"namespace": namespace, "name": name, "uid": uid, "resourceVersion": version},
            "spec": {"replicas": replicas},
        }));
        let response = self.send(resource, Some(&scale.meta), &request).await?;
        let written = request.decode(&response, |json| decode::meta(resource, json));
        self.note_response(resource, None, &request, written.as_ref().ok());
        Ok(())
    }
}
