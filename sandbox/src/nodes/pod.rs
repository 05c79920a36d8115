//! The parts of a pod that a simulated kubelet reads.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::NodeSelector;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    pub(super) metadata: Metadata,
    pub(super) spec: Spec,
    pub(super) status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) name: String,
    pub(super) namespace: String,
    pub(super) uid: String,
    pub(super) resource_version: String,
    pub(super) annotations: BTreeMap<String, String>,
    pub(super) finalizers: Vec<String>,
    /// Set exactly when the pod is being deleted.
    pub(super) deletion_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub(super) node_name: String,
    pub(super) restart_policy: String,
    pub(super) host_network: bool,
    pub(super) containers: Vec<Container>,
    pub(super) init_containers: Vec<Container>,
    pub(super) readiness_gates: Vec<ReadinessGate>,
    volumes: Vec<Volume>,
    scheduling_gates: Vec<serde::de::IgnoredAny>,
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Container {
    pub(super) name: String,
    pub(super) image: String,
    pub(super) restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<serde::de::IgnoredAny>,
    ephemeral: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReadinessGate {
    pub(super) condition_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeAffinity {
    required_during_scheduling_ignored_during_execution: NodeSelector,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub(super) phase: String,
    pub(super) message: String,
    pub(super) start_time: Option<String>,
    #[serde(rename = "podIP")]
    pub(super) pod_ip: Option<String>,
    pub(super) conditions: Vec<Condition>,
    pub(super) container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Condition {
    #[serde(rename = "type")]
    pub(super) kind: String,
    pub(super) status: String,
    pub(super) last_transition_time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerStatus {
    pub(super) restart_count: i32,
}

impl Pod {
    /// Whether it cannot start before its claims are mounted.
    pub(super) fn needs_mounts(&self) -> bool {
        self.status.phase == "Pending"
            && self.spec.volumes.iter().any(|it| it.persistent_volume_claim.or(it.ephemeral).is_some())
            && self.metadata.deletion_grace_period_seconds.is_none()
    }

    pub(super) fn is_finished(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub(super) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub(super) fn is(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    /// As much scheduling as DaemonSets need: gates, the node selector, and affinity to a node's name.
    pub(super) fn fits(&self, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let required = &self.spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution;
        let mut terms = required.node_selector_terms.iter().peekable();
        let named = terms.peek().is_none()
            || terms.any(|term| {
                let mut fields = term.match_fields.iter().flatten();
                fields.all(|field| {
                    field.values.iter().flatten().any(|name| name == node) == (field.operator == "In")
                })
            });
        named
            && self.spec.scheduling_gates.is_empty()
            && self.spec.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}
