//! How a template's `topologySpreadConstraints` divide pods into domains, such as zones.

use serde::Deserialize;
use shoal_actors::{Cache, Labels, Object, Selector, Text};

use super::template::Template;
use crate::views::node::Node;
use crate::views::pod::Pod;

/// One constraint. Its `maxSkew` does not matter to a scale-down, which evens the domains out as far as it can.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Constraint {
    topology_key: Text,
    /// Unset, it selects no pod.
    label_selector: Option<Selector>,
    match_label_keys: Vec<Text>,
}

/// The constraints of one template, and the nodes whose labels they name.
pub struct TopologySpread<'a> {
    pub constraints: Vec<Constraint>,
    /// The template's.
    labels: Labels,
    nodes: &'a Cache<Node>,
}

impl<'a> TopologySpread<'a> {
    pub fn new(Template(template): &Template, nodes: &'a Cache<Node>) -> Self {
        Self {
            constraints: Vec::deserialize(&template["spec"]["topologySpreadConstraints"]).unwrap_or_default(),
            labels: Labels::deserialize(&template["metadata"]["labels"]).unwrap_or_default(),
            nodes,
        }
    }

    /// The domain in which `constraint` counts `pod`, if it counts it. The nodes that lack the label, or that
    /// the cache does not show, make up one domain with an empty name.
    pub fn domain(&self, constraint: &Constraint, pod: &Object<Pod>) -> Option<Text> {
        let (node, labels) = (pod.spec.node_name.as_ref()?, &pod.meta.labels);
        let is_shared = |key: &Text| self.labels.get(key).is_none_or(|value| labels.get(key) == Some(value));
        if !constraint.label_selector.as_ref()?.matches(labels)
            || !constraint.match_label_keys.iter().all(is_shared)
        {
            return None;
        }
        let node = self.nodes.get(&pod.meta.namespace, &node.as_str().into());
        Some(
            node.as_ref()
                .and_then(|it| it.meta.labels.get(&constraint.topology_key))
                .unwrap_or_default()
                .into(),
        )
    }
}
