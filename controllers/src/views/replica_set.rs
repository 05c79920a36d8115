//! ReplicaSets and ReplicationControllers, which differ only in how they spell their selector.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Index, Kind, Labels, Namespace, Object, Resource, Selector, Terms, Whole};

use super::template::TemplateView;
use crate::condition::Conditions;

/// The type of the condition that says why pods cannot be created or deleted.
pub(crate) const REPLICA_FAILURE: &str = "ReplicaFailure";

/// Finds the workloads of a namespace whose status shows that a creation was or may have been refused.
pub(crate) const FAILING: Index<Namespace> = Index::new("failing");

/// A ReplicaSet.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ReplicaSet {
    /// Its spec.
    pub spec: SetSpec,
    /// Its status.
    pub status: SetStatus,
}

/// A ReplicationController.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ReplicationController {
    /// Its spec.
    #[serde(deserialize_with = "with_plain_selector")]
    pub spec: SetSpec,
    /// Its status.
    pub status: SetStatus,
}

/// The spec of either kind.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SetSpec<S = Selector> {
    /// How many pods it wants.
    pub replicas: i32,
    /// How long a pod must be ready to count as available.
    pub min_ready_seconds: i32,
    /// Which pods are its own.
    pub selector: S,
    /// What its pods are made from.
    pub template: TemplateView,
}

/// The status of either kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SetStatus {
    /// Its pods that have neither ended nor been deleted.
    pub replicas: i32,
    /// Those of them with all the template's labels.
    pub fully_labeled_replicas: i32,
    /// Those that are ready.
    pub ready_replicas: i32,
    /// Those that have been ready for long enough.
    pub available_replicas: i32,
    /// Its pods that were deleted and have not ended; unset if they are not counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminating_replicas: Option<i32>,
    /// The generation that this status is about.
    pub observed_generation: i64,
    /// Its conditions.
    pub conditions: Conditions,
}

/// A kind that keeps a number of like pods running.
pub(crate) trait PodSet: HasStatus<Status = SetStatus> {
    /// Whether its status has `terminatingReplicas`.
    const COUNTS_TERMINATING: bool;

    fn spec(&self) -> &SetSpec;
}

fn with_plain_selector<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<SetSpec, D::Error> {
    let SetSpec::<Labels> { replicas, min_ready_seconds, selector, template } =
        SetSpec::deserialize(deserializer)?;
    Ok(SetSpec { replicas, min_ready_seconds, selector: selector.into(), template })
}

macro_rules! pod_set {
    ($view:ty, $api:ty, counts_terminating: $counts_terminating:literal) => {
        impl Kind for $view {
            type Keep = Whole;

            fn resource() -> Resource {
                Resource::of::<$api>()
            }

            fn selector(&self) -> Option<&Selector> {
                Some(&self.spec.selector)
            }

            fn index(set: &Object<Self>, terms: &mut Terms) {
                if set.status.conditions.get(REPLICA_FAILURE).is_some() {
                    terms.add(&FAILING, &set.meta.namespace);
                }
            }
        }

        impl HasStatus for $view {
            type Status = SetStatus;

            fn status(&self) -> &SetStatus {
                &self.status
            }
        }

        impl PodSet for $view {
            const COUNTS_TERMINATING: bool = $counts_terminating;

            fn spec(&self) -> &SetSpec {
                &self.spec
            }
        }
    };
}

pod_set!(ReplicaSet, apps::ReplicaSet, counts_terminating: true);
pod_set!(ReplicationController, core::ReplicationController, counts_terminating: false);
