//! Nodes.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Resource, SharedList, Slim};

use super::quantity::Quantity;
use super::taint::Taint;
use super::{SeenCondition, Truth};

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
}

/// A node's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// Its conditions.
    pub conditions: Box<[SeenCondition]>,
    /// What pods may use.
    pub allocatable: Allocatable,
}

/// What the pods of a node may use.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Allocatable {
    /// Cores.
    pub cpu: Quantity,
}

impl Node {
    /// Whether its `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|it| it.kind == "Ready" && it.status == Truth::True)
    }
}

impl Kind for Node {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<core::Node>()
    }
}
