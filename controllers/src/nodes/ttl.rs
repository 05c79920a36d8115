//! Tells kubelets how long they may cache Secrets and ConfigMaps: the larger the cluster, the longer.
//!
//! The counterpart of KCM's `ttl-controller`. Unlike KCM, it updates all nodes as soon as the cluster's size
//! calls for it, and a restart does not change the value.

use std::ops::RangeInclusive;

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Key, Object, Patch, ReconcileRequest, Verb, Writer,
};

use super::NodeRef;
use crate::parallel::in_parallel;
use crate::views::node::{Node, TTL};

/// Seconds, and the numbers of nodes that they suit. The overlaps keep the value from flapping.
const STEPS: [(&str, RangeInclusive<usize>); 5] =
    [("0", 0..=100), ("15", 90..=500), ("30", 450..=1000), ("60", 900..=2000), ("300", 1800..=usize::MAX)];

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("ttl-controller", |setup| {
        setup.requires::<Node>(&[Verb::PATCH]);
        NodeTtl(setup.watches::<Node>(|change, keys| {
            if change.alters(ttl) {
                keys.push(Key::synthetic("NodeTtl", "all"));
            }
        }))
    })
}

fn ttl(node: &Object<Node>) -> Option<&str> {
    node.meta.annotations.get(TTL)
}

struct NodeTtl(Cache<Node>);

impl Controller for NodeTtl {
    type Facts = ();
    /// The value, and the nodes that lack it.
    type Plan = (&'static str, Vec<NodeRef>);

    fn plan(&self, _: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let mut nodes = self.0.all();
        let suited = STEPS.iter().filter(|(_, sizes)| sizes.contains(&nodes.len())).map(|(value, _)| *value);
        let writes = |value: &&str| nodes.iter().filter(|node| ttl(node) != Some(*value)).count();
        let value = suited.min_by_key(writes).unwrap_or("0");
        nodes.retain(|node| ttl(node) != Some(value));
        Ok((value, nodes))
    }

    async fn execute(&self, (value, nodes): Self::Plan, writer: &Writer) -> Result<(), Error> {
        let patch = Patch::merge(json!({"metadata": {"annotations": {TTL: value}}}));
        let writer = writer.because("the size of the cluster sets for how long kubelets cache objects");
        let write = async |node: &NodeRef| writer.patch(&node.meta, patch.clone()).await.map(drop);
        Ok(in_parallel(nodes.iter().map(write)).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::node_key;
    use crate::nodes::testing::node;
    use crate::testing::time;

    #[test]
    fn the_value_follows_the_size_and_does_not_flap() {
        let cases = [
            // The nodes, their annotation, the new value, and the writes.
            (3, "soon", "0", 3),
            (100, "0", "0", 0),
            (101, "0", "15", 101),
            (95, "", "0", 95),
            (90, "15", "15", 0),
            (89, "15", "0", 89),
            (2001, "60", "300", 2001),
        ];
        for (size, old, new, writes) in cases {
            let annotated = json!({"metadata": {"annotations": {TTL: old}}});
            let nodes = (0..size).map(|it| node(&format!("n{it}"), "True", annotated.clone())).collect();
            let (value, nodes) =
                NodeTtl(nodes).plan(&ReconcileRequest::new(node_key(""), time(0)), ()).unwrap();
            assert_eq!((value, nodes.len()), (new, writes), "{size} {old}");
        }
    }
}
