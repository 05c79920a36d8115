//! The earlier version of the custom resource, and its conversions.

use std::collections::BTreeMap;

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shoal_operator::Error;

use crate::v1::{self, DatabaseStatus};

/// This version has no field for the class, which must survive an edit that is made in it.
const CLASS: &str = "example.com/storage-class";

/// MySQL servers that clients reach through a Service of their name.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1alpha1", kind = "Database", namespaced, status = "DatabaseStatus")]
#[kube(doc = "A database")]
pub struct DatabaseSpec {
    /// How many servers there are.
    pub servers: i32,
    /// The image of a server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The CPU that each server asks for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<String>,
    /// The size of each server's disk.
    pub disk: String,
    /// The options under `[mysqld]`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
}

/// The same database in `v1`.
pub fn to_v1(mut old: Database) -> Result<v1::Database, Error> {
    let class = old.annotations_mut().remove(CLASS);
    let DatabaseSpec { servers, image, cpu, disk, settings } = old.spec;
    let spec = v1::DatabaseSpec {
        replicas: servers,
        image,
        cpu,
        storage: v1::Storage { size: disk, class },
        settings,
    };
    Ok(v1::Database { metadata: old.metadata, spec, status: old.status })
}

/// The same database in this version.
pub fn from_v1(new: v1::Database) -> Result<Database, Error> {
    let v1::DatabaseSpec { replicas, image, cpu, storage, settings } = new.spec;
    let spec = DatabaseSpec { servers: replicas, image, cpu, disk: storage.size, settings };
    let mut old = Database { metadata: new.metadata, spec, status: new.status };
    old.annotations_mut().extend(storage.class.map(|class| (CLASS.into(), class)));
    Ok(old)
}
