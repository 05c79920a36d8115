//! The view of a PodDisruptionBudget.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::policy::v1 as policy;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Kind, Name, Resource, Selector, Whole};

use crate::condition::Conditions;
use crate::views::int_or_percent::IntOrPercent;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DisruptionBudget {
    pub spec: BudgetSpec,
    pub status: BudgetStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetSpec {
    /// None selects no pod, and an empty one every pod.
    pub selector: Option<Selector>,
    pub min_available: Option<IntOrPercent>,
    pub max_unavailable: Option<IntOrPercent>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub observed_generation: i64,
    /// The evictions that the API server granted, and when. It adds one as it lowers `disruptions_allowed`.
    pub disrupted_pods: BTreeMap<Name, Timestamp>,
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: i32,
    pub conditions: Conditions,
}

impl BudgetSpec {
    /// Whether it is relative to the number of pods that their owners want.
    pub fn needs_total(&self) -> bool {
        self.max_unavailable.is_some() || matches!(self.min_available, Some(IntOrPercent::Percent(_)))
    }
}

impl Kind for DisruptionBudget {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<policy::PodDisruptionBudget>()
    }

    fn selector(&self) -> Option<&Selector> {
        self.spec.selector.as_ref()
    }
}

impl HasStatus for DisruptionBudget {
    type Status = BudgetStatus;

    fn status(&self) -> &BudgetStatus {
        &self.status
    }
}
