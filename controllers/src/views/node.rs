//! Nodes.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Resource, Slim};

use super::SeenCondition;

/// A node.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    /// Its status.
    pub status: NodeStatus,
}

/// A node's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// Its conditions.
    pub conditions: Box<[SeenCondition]>,
}

impl Kind for Node {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<core::Node>()
    }
}
