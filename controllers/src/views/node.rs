//! Nodes.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Resource, SharedList, Slim, Text};

use super::Truth;
use super::quantity::Quantity;
use super::taint::Taint;

/// The annotation that says for how many seconds a kubelet may cache Secrets and ConfigMaps.
pub(crate) const TTL: &str = "node.alpha.kubernetes.io/ttl";

/// A node.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    /// Its spec.
    pub spec: NodeSpec,
    /// Its status.
    pub status: NodeStatus,
}

/// A node's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    /// Its taints.
    pub taints: SharedList<Taint>,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// The ranges of its pods' addresses, at most one of each family.
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: SharedList<Text>,
}

/// A node's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// Its conditions.
    pub conditions: Box<[NodeCondition]>,
    /// What pods may use.
    pub allocatable: Allocatable,
}

/// One of a node's conditions.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    /// Its `type`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// Whether it holds.
    pub status: Truth,
    /// When `status` last changed.
    pub last_transition_time: Option<Timestamp>,
    /// When the kubelet last posted it.
    pub last_heartbeat_time: Option<Timestamp>,
}

/// What the pods of a node may use.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Allocatable {
    /// Cores.
    pub cpu: Quantity,
}

impl Node {
    /// Its condition of that type.
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// The status of its `Ready` condition, if it has one.
    pub fn readiness(&self) -> Option<Truth> {
        self.condition("Ready").map(|ready| ready.status)
    }

    /// Whether its `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.readiness() == Some(Truth::True)
    }
}

impl Kind for Node {
    type Keep = Slim;
    const ANNOTATIONS: &[&str] = &[TTL];

    fn resource() -> Resource {
        Resource::of::<core::Node>()
    }
}
