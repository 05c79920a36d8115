//! Which pods a scale-down deletes first.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use shoal_actors::Text;

use super::PodRef;
use super::spread::TopologySpread;
use crate::views::pod::{DELETION_COST, Phase, Pod};

/// Sorts `pods` so that the least valuable come first.
///
/// Their state and deletion cost decide. Among equals, pods go first from the fullest domains of `spread`,
/// and then from the nodes that run most of `related`, the active pods of the same application. Ages count
/// by their power of two, so that a scale-down does not just undo the last scale-up, whose pods may be the
/// ones that balanced the zones.
pub fn sort_for_deletion(pods: &mut [PodRef], related: &[PodRef], spread: &TopologySpread, now: Timestamp) {
    let mut pods_per_node = HashMap::<&Text, usize>::new();
    for node in related.iter().filter_map(|pod| pod.spec.node_name.as_ref()) {
        *pods_per_node.entry(node).or_default() += 1;
    }
    let age = |since: Timestamp| now.duration_since(since).as_nanos().checked_ilog2();
    pods.sort_by_cached_key(|pod| {
        (
            deletion_rank(pod),
            Reverse(pod.spec.node_name.as_ref().and_then(|node| pods_per_node.get(node)).copied()),
            pod.ready_since().and_then(age),
            Reverse(restarts(pod)),
            age(pod.meta.created),
            pod.meta.uid.clone(),
        )
    });
    even_out(pods, related, spread);
}

/// Why `pod` goes while `kept` stays, which is the next in the order of deletion. It completes "chosen as".
pub fn why_before(pod: &PodRef, kept: &PodRef, spread: &TopologySpread) -> &'static str {
    let [(is_scheduled, phase, is_ready, cost), (.., kept_cost)] = [pod, kept].map(deletion_rank);
    match () {
        () if !is_scheduled => "it had no node",
        () if phase < 2 => "it had not started",
        () if !is_ready => "it was not ready",
        () if cost < kept_cost => "its deletion cost was lower",
        () if !spread.constraints.is_empty() => "that keeps the others spread most evenly",
        () => "it came first by the pods on its node, then by its youth and its restarts",
    }
}

/// Whether it is scheduled, how far it has started, whether it is ready, and its deletion cost.
fn deletion_rank(pod: &PodRef) -> (bool, u8, bool, i32) {
    let phase = match pod.status.phase {
        Phase::Running => 2,
        Phase::Unknown => 1,
        _ => 0,
    };
    let cost = pod.meta.annotations.get(DELETION_COST).and_then(|cost| cost.parse::<i32>().ok());
    (pod.spec.node_name.is_some(), phase, pod.is_ready(), cost.unwrap_or(0))
}

/// Reorders sorted `pods` of equal rank, so that each comes from the domain that is fullest after the deletions before
/// it.
fn even_out(pods: &mut [PodRef], related: &[PodRef], spread: &TopologySpread) {
    let mut counted = Vec::from_iter(spread.constraints.iter().map(|constraint| {
        let (mut sizes, mut seen) = (HashMap::<Text, usize>::new(), HashSet::new());
        let all = pods.iter().chain(related).filter(|pod| seen.insert(&pod.meta.uid));
        for domain in all.filter_map(|pod| spread.domain(constraint, pod)) {
            *sizes.entry(domain).or_default() += 1;
        }
        (constraint, sizes)
    }));
    // The last sort decides most. So zones come after nodes, and a zone's pods keep the order of its nodes.
    counted.sort_by_key(|(_, sizes)| Reverse(sizes.len()));
    for (constraint, mut sizes) in counted {
        let mut ranked = Vec::with_capacity(pods.len());
        for pod in pods.iter() {
            let size = spread.domain(constraint, pod).and_then(|domain| sizes.get_mut(&domain));
            let at_its_turn = size.map_or(0, |size| std::mem::replace(size, size.saturating_sub(1)));
            ranked.push(((deletion_rank(pod), Reverse(at_its_turn)), pod.clone()));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        pods.iter_mut().zip(ranked).for_each(|(place, (_, pod))| *place = pod);
    }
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
    use shoal_actors::Cache;

    use super::*;
    use crate::pods::template::Template;
    use crate::testing::{object, time};

    #[test]
    fn each_rule_takes_precedence_over_the_next() {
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
        let nodes = Cache::default();
        sort_for_deletion(
            &mut sorted,
            &expected[5..6],
            &TopologySpread::new(&Template(Value::Null), &nodes),
            time(1000),
        );
        assert_eq!(sorted, expected);
    }
}
