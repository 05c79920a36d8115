//! Which pods to give up first.

use std::cmp::Reverse;
use std::collections::HashMap;

use jiff::Timestamp;
use shoal_actors::Text;

use super::PodRef;
use crate::views::pod::{DELETION_COST, Phase, Pod};

/// Sorts `pods` so that the least valuable come first.
///
/// Among equals, pods go first from the nodes that run most of `related`, the active pods of the same
/// application. Ages count by their power of two, so that a scale-down does not just undo the last
/// scale-up, whose pods may be the ones that balanced the zones.
pub fn sort_for_deletion(pods: &mut [PodRef], related: &[PodRef], now: Timestamp) {
    let mut crowds = HashMap::<&Text, usize>::new();
    for node in related.iter().filter_map(|pod| pod.spec.node_name.as_ref()) {
        *crowds.entry(node).or_default() += 1;
    }
    let age = |since: Timestamp| now.duration_since(since).as_nanos().checked_ilog2();
    pods.sort_by_cached_key(|pod| {
        let node = pod.spec.node_name.as_ref();
        let phase = match pod.status.phase {
            Phase::Running => 2,
            Phase::Unknown => 1,
            _ => 0,
        };
        let cost = pod.meta.annotations.get(DELETION_COST).and_then(|cost| cost.parse::<i32>().ok());
        (
            (node.is_some(), phase, pod.is_ready()),
            cost.unwrap_or(0),
            Reverse(node.and_then(|node| crowds.get(node)).copied()),
            pod.ready_since().and_then(age),
            Reverse(restarts(pod)),
            age(pod.meta.created),
            pod.meta.uid.clone(),
        )
    });
}

/// The most restarts of any container, and of any sidecar.
fn restarts(pod: &Pod) -> (i32, i32) {
    let is_sidecar =
        |name: &Text| pod.spec.init_containers.iter().any(|it| it.name == *name && it.is_sidecar());
    let main = pod.status.container_statuses.iter().map(|it| it.restart_count);
    let sidecars = pod.status.init_container_statuses.iter().filter(|it| is_sidecar(&it.name));
    (main.max().unwrap_or(0), sidecars.map(|it| it.restart_count).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{object, time};

    #[test]
    fn each_rule_outranks_the_next() {
        let ready = |since| json!([{"type": "Ready", "status": "True", "lastTransitionTime": time(since)}]);
        let flaws = [
            ("/spec/nodeName", Value::Null),
            ("/status/phase", json!("Pending")),
            ("/status/phase", json!("Unknown")),
            ("/status/conditions", json!([])),
            ("/metadata/annotations", json!({DELETION_COST: "-1"})),
            ("/spec/nodeName", json!("crowded")),
            ("/status/conditions", ready(990)),
            ("/status/containerStatuses", json!([{"restartCount": 1}])),
            ("/status/initContainerStatuses", json!([{"name": "proxy", "restartCount": 9}])),
            ("/metadata/creationTimestamp", json!(time(900))),
            ("/metadata/annotations", json!({DELETION_COST: "not a number"})),
            ("/metadata/annotations", json!({DELETION_COST: "1"})),
        ];
        let pods = flaws.into_iter().enumerate().map(|(at, (path, flaw))| {
            let mut pod = json!({
                "metadata": {
                    "name": at.to_string(), "uid": (99 - at).to_string(), "creationTimestamp": time(0),
                    "annotations": {},
                },
                "spec": {"nodeName": "a", "initContainers": [{"name": "proxy", "restartPolicy": "Always"}]},
                "status": {
                    "phase": "Running", "conditions": ready(0), "containerStatuses": [],
                    "initContainerStatuses": [],
                },
            });
            *pod.pointer_mut(path).unwrap() = flaw;
            object(pod)
        });
        let expected: Vec<PodRef> = pods.collect();
        let mut sorted: Vec<_> = expected.iter().rev().cloned().collect();
        sort_for_deletion(&mut sorted, &expected[5..6], time(1000));
        assert_eq!(sorted, expected);
    }
}
