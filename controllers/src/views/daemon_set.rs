//! DaemonSets.

use k8s_openapi::api::apps::v1 as apps;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Kind, Labels, Object, Resource, Selector, SharedList, Terms, Text, Whole};

use super::affinity::Affinity;
use super::deployment::Strategy;
use super::replica_set::FAILING;
use super::taint::Toleration;

/// A DaemonSet.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    /// Its spec.
    pub spec: DaemonSpec,
    /// Its status.
    pub status: DaemonStatus,
}

/// A DaemonSet's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonSpec {
    /// Which pods and revisions are its own.
    pub selector: Selector,
    /// What its pods are made from.
    pub template: DaemonTemplate,
    /// How it replaces them: `RollingUpdate` or `OnDelete`.
    pub update_strategy: Strategy,
    /// How long a pod must be ready to count as available.
    pub min_ready_seconds: i32,
    /// How many old revisions it keeps.
    pub revision_history_limit: Option<i32>,
}

/// A DaemonSet's pod template, as far as plans read it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DaemonTemplate {
    /// Its spec.
    pub spec: Placement,
}

/// The fields of a pod's spec that decide where it may run.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    /// The only node; empty for any.
    pub node_name: Text,
    /// The labels that a node must have.
    pub node_selector: Labels,
    /// Further rules for nodes.
    pub affinity: Affinity,
    /// Its tolerations.
    pub tolerations: SharedList<Toleration>,
    /// Whether it needs no pod network.
    pub host_network: bool,
}

/// A DaemonSet's status. Each number counts nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonStatus {
    /// The generation that this status is about.
    pub observed_generation: i64,
    /// Those that should have a pod.
    pub desired_number_scheduled: i32,
    /// Those of them that have one.
    pub current_number_scheduled: i32,
    /// Those whose pod is of the current template.
    pub updated_number_scheduled: i32,
    /// Those whose pod is ready.
    pub number_ready: i32,
    /// Those whose pod has been ready for long enough.
    pub number_available: i32,
    /// Those that should have such a pod and do not.
    pub number_unavailable: i32,
    /// Those that have a pod and would not get one now.
    pub number_misscheduled: i32,
}

impl Kind for DaemonSet {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<apps::DaemonSet>()
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.spec.selector)
    }

    fn index(set: &Object<Self>, terms: &mut Terms) {
        let status = &set.status;
        if status.updated_number_scheduled < status.desired_number_scheduled
            || status.observed_generation < set.meta.generation
        {
            terms.add(&FAILING, &set.meta.namespace);
        }
    }
}

impl HasStatus for DaemonSet {
    type Status = DaemonStatus;

    fn status(&self) -> &DaemonStatus {
        &self.status
    }
}
