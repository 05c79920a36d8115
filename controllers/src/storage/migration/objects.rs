//! StorageVersionMigrations, and what the migrator reads of a CRD.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1 as apiextensions;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Kind, Resource, Slim, Text, Whole};

use crate::condition::Conditions;

pub const RUNNING: &str = "Running";
pub const SUCCEEDED: &str = "Succeeded";
pub const FAILED: &str = "Failed";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Migration {
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub resource: Target,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Target {
    pub group: Text,
    /// Only `v1alpha1` has it.
    pub version: Text,
    pub resource: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub conditions: Conditions,
    /// An object with a later version was written after the migration began, and so needs no rewrite.
    pub resource_version: Option<String>,
}

impl Migration {
    /// Whether it has succeeded, once it has ended.
    pub fn outcome(&self) -> Option<bool> {
        let conditions = &self.status.conditions;
        (conditions.holds(SUCCEEDED) || conditions.holds(FAILED)).then(|| conditions.holds(SUCCEEDED))
    }

    pub fn is_running(&self) -> bool {
        self.status.conditions.holds(RUNNING)
    }

    pub fn has_target_of(&self, other: &Self) -> bool {
        let [own, other] = [&self.spec.resource, &other.spec.resource];
        (&own.group, &own.resource) == (&other.group, &other.resource)
    }
}

impl Kind for Migration {
    type Keep = Whole;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::new(
            "storagemigration.k8s.io",
            "v1",
            "StorageVersionMigration",
            "storageversionmigrations",
            false,
        )
    }
}

impl HasStatus for Migration {
    type Status = Status;

    fn status(&self) -> &Status {
        &self.status
    }
}

/// It is only ever read live.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Crd {
    pub spec: CrdSpec,
    pub status: CrdStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CrdSpec {
    pub versions: Vec<CrdVersion>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CrdVersion {
    pub name: Text,
    pub storage: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CrdStatus {
    pub conditions: Conditions,
}

impl Kind for Crd {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<apiextensions::CustomResourceDefinition>()
    }
}
