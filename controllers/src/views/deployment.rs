//! Deployments.

use k8s_openapi::api::apps::v1 as apps;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Kind, Object, Resource, Selector, Terms, Text, Whole};

use super::int_or_percent::IntOrPercent;
use super::replica_set::FAILING;
use super::template::TemplateView;
use crate::condition::Conditions;

/// The type of the condition that follows a rollout.
pub(crate) const PROGRESSING: &str = "Progressing";
/// Its reason while the new ReplicaSet is refused.
pub(crate) const CREATE_ERROR: &str = "ReplicaSetCreateError";

/// A Deployment.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    /// Its spec.
    pub spec: DeploymentSpec,
    /// Its status.
    pub status: DeploymentStatus,
}

/// A Deployment's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentSpec {
    /// How many pods it wants.
    pub replicas: i32,
    /// Which ReplicaSets are its own.
    pub selector: Selector,
    /// What its pods are made from.
    pub template: TemplateView,
    /// How it replaces them.
    pub strategy: Strategy,
    /// How long a pod must be ready to count as available.
    pub min_ready_seconds: i32,
    /// How many old ReplicaSets it keeps.
    pub revision_history_limit: Option<i32>,
    /// Whether rollouts are held.
    pub paused: bool,
    /// How long a rollout may make no progress. The largest value means for ever.
    pub progress_deadline_seconds: Option<i32>,
}

/// How a Deployment replaces its pods.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    /// `RollingUpdate` or `Recreate`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// The bounds of a rolling update.
    pub rolling_update: Option<RollingUpdate>,
}

/// The bounds of a rolling update.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many pods it may have above its size.
    pub max_surge: Option<IntOrPercent>,
    /// How many it may lack.
    pub max_unavailable: Option<IntOrPercent>,
}

/// A Deployment's status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    /// The generation that this status is about.
    pub observed_generation: i64,
    /// The active pods of all its ReplicaSets.
    pub replicas: i32,
    /// Those made from its current template.
    pub updated_replicas: i32,
    /// Those that are ready.
    pub ready_replicas: i32,
    /// Those that have been ready for long enough.
    pub available_replicas: i32,
    /// The pods that its ReplicaSets want and that are not available.
    pub unavailable_replicas: i32,
    /// Their pods that were deleted and have not ended; unset if they are not counted.
    pub terminating_replicas: Option<i32>,
    /// How often the name of a new ReplicaSet was taken.
    pub collision_count: Option<i32>,
    /// Its conditions.
    pub conditions: Conditions,
}

impl Strategy {
    /// Whether all old pods end before a new one starts.
    pub fn is_recreate(&self) -> bool {
        self.kind == "Recreate"
    }
}

impl Kind for Deployment {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<apps::Deployment>()
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.spec.selector)
    }

    fn index(deployment: &Object<Self>, terms: &mut Terms) {
        if deployment.status.conditions.get(PROGRESSING).is_some_and(|it| it.has_reason(CREATE_ERROR)) {
            terms.add(&FAILING, &deployment.meta.namespace);
        }
    }
}

impl HasStatus for Deployment {
    type Status = DeploymentStatus;

    fn status(&self) -> &DeploymentStatus {
        &self.status
    }
}
