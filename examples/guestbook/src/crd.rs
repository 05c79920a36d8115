//! The custom resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A guestbook that visitors reach through a Service of its name.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Guestbook", namespaced, status = "GuestbookStatus")]
#[kube(
    doc = "A guestbook",
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas")
)]
pub struct GuestbookSpec {
    /// The image that serves it on port 80.
    pub image: String,
    /// How many pods serve it.
    pub replicas: i32,
}

/// How far a guestbook has come.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GuestbookStatus {
    /// The generation that this status speaks of.
    pub observed_generation: i64,
    /// How many pods are ready.
    pub ready_replicas: i32,
    /// `Ready`, and `Stalled` if the spec cannot be served.
    pub conditions: Vec<Condition>,
}
