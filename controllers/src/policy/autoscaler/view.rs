//! The view of a HorizontalPodAutoscaler.

use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2 as api;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Index, Kind, Name, Namespace, Object, Resource, Terms, Text, Whole};

use crate::condition::Conditions;
use crate::views::quantity::Quantity;

/// Finds the autoscalers of a target, by its namespace, kind and name.
pub const BY_TARGET: Index<(Namespace, Text, Name)> = Index::new("target");

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Autoscaler {
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub scale_target_ref: ScaleTargetRef,
    pub min_replicas: Option<i32>,
    pub max_replicas: i32,
    pub metrics: Vec<api::MetricSpec>,
    pub behavior: Option<Behavior>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScaleTargetRef {
    pub api_version: Text,
    pub kind: Text,
    pub name: Name,
}

/// The API server fills in what is left out, apart from the window for scaling down.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Behavior {
    pub scale_up: ScalingRules,
    pub scale_down: ScalingRules,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScalingRules {
    pub stabilization_window_seconds: Option<i32>,
    /// `Max`, `Min` or `Disabled`.
    pub select_policy: Text,
    pub policies: Vec<ScalingPolicy>,
    pub tolerance: Option<Quantity>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScalingPolicy {
    /// `Pods` or `Percent`.
    #[serde(rename = "type")]
    pub unit: Text,
    pub value: i32,
    pub period_seconds: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: Option<i64>,
    pub last_scale_time: Option<Timestamp>,
    pub current_replicas: i32,
    pub desired_replicas: i32,
    pub current_metrics: Option<Vec<api::MetricStatus>>,
    pub conditions: Conditions,
}

/// The group of an `apiVersion`.
pub fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

impl Kind for Autoscaler {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<api::HorizontalPodAutoscaler>()
    }

    fn index(autoscaler: &Object<Self>, terms: &mut Terms) {
        let ScaleTargetRef { kind, name, .. } = &autoscaler.spec.scale_target_ref;
        terms.add(&BY_TARGET, &(autoscaler.meta.namespace.clone(), kind.clone(), name.clone()));
    }
}

impl HasStatus for Autoscaler {
    type Status = Status;

    fn status(&self) -> &Status {
        &self.status
    }
}
