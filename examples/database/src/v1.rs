//! The version of the custom resource that is stored and reconciled.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// MySQL servers that clients reach through a Service of their name.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Database", namespaced, status = "DatabaseStatus")]
#[kube(
    doc = "A database",
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas")
)]
pub struct DatabaseSpec {
    /// How many servers there are.
    pub replicas: i32,
    /// The image of a server. A new database gets the one that this operator recommends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The CPU that each server asks for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<String>,
    /// The disk of each server. It cannot be changed.
    pub storage: Storage,
    /// The options under `[mysqld]`. A change restarts the servers, one at a time.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
}

/// The disk of a server.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Storage {
    /// Its size, such as `10Gi`.
    pub size: String,
    /// Its StorageClass, if not the default one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
}

/// How far a database has come.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DatabaseStatus {
    /// The generation that this status speaks of.
    pub observed_generation: i64,
    /// How many servers are ready.
    pub ready_replicas: i32,
    /// `Ready`, and `Applied`, which is false while the API server refuses a child.
    pub conditions: Vec<Condition>,
}
