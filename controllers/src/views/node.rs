//! Nodes.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use shoal_actors::protobuf::Schema;
use shoal_actors::{Kind, Name, Object, Resource, SharedList, Slim, Terms, Text};

use super::ConditionStatus;
use super::disk::BY_DISK;
use super::quantity::Quantity;
use super::taint::Taint;

/// The annotation that says for how many seconds a kubelet may cache Secrets and ConfigMaps.
pub(crate) const TTL: &str = "node.alpha.kubernetes.io/ttl";

/// The annotation by which a kubelet leaves attaching volumes to a controller.
pub(crate) const CONTROLLER_ATTACHES: &str = "volumes.kubernetes.io/controller-managed-attach-detach";

/// The annotation in which a kubelet passes its `--node-ip` to the cloud provider.
pub(crate) const PROVIDED_IPS: &str = "alpha.kubernetes.io/provided-node-ip";

/// The annotation of a Node that lists, with commas between, the addresses through which its pod ranges are
/// reached: at most one of each family.
pub const NEXT_HOPS: &str = "shoal.dev/next-hops";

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
    /// The cloud provider's name for its machine; empty if unset.
    #[serde(rename = "providerID")]
    pub provider_id: Text,
}

/// A node's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    /// Its conditions.
    pub conditions: Box<[NodeCondition]>,
    /// Its addresses, the preferred first.
    pub addresses: SharedList<NodeAddress>,
    /// What pods may use.
    pub allocatable: Allocatable,
    /// The disks that its kubelet may mount.
    pub volumes_attached: SharedList<AttachedVolume>,
    /// The disks that its kubelet has mounted, or is about to.
    pub volumes_in_use: SharedList<Name>,
}

/// One of a node's addresses. It holds every field, so a list of them can be written back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeAddress {
    /// Its `type`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// An IP address or a name.
    pub address: Text,
}

/// One of a node's conditions.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    /// Its `type`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// Why.
    pub reason: Text,
    /// The same in words.
    pub message: Text,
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

/// An entry of `volumesAttached`. It holds every field, so a list of them can be written back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachedVolume {
    /// The disk's name.
    pub name: Name,
    /// Where the node finds it; empty for a CSI volume.
    pub device_path: Text,
}

impl Node {
    /// Its condition of that type.
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// The status of its `Ready` condition, if it has one.
    pub fn readiness(&self) -> Option<ConditionStatus> {
        self.condition("Ready").map(|ready| ready.status)
    }

    /// Whether its `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.readiness() == Some(ConditionStatus::True)
    }
}

impl Kind for Node {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(super::schemas::NODE);
    const ANNOTATIONS: &[&str] = &[TTL, CONTROLLER_ATTACHES, PROVIDED_IPS, NEXT_HOPS];

    fn resource() -> Resource {
        Resource::of::<core::Node>()
    }

    fn diagnostic_json(node: &Object<Self>) -> Option<serde_json::Value> {
        Some(super::diagnostic_json::node(node))
    }

    fn index(node: &Object<Self>, terms: &mut Terms) {
        node.status.volumes_attached.iter().for_each(|volume| terms.add(&BY_DISK, &volume.name));
    }
}
