//! Which nodes a DaemonSet fits, and the pod that it puts on them.

use serde_json::{Value, json};
use shoal_actors::{Name, Object};

use crate::apps::revision::POD_LABEL;
use crate::pods::template::Template;
use crate::views::daemon_set::{DaemonSet, Placement};
use crate::views::node::Node;
use crate::views::taint::{self, NO_EXECUTE, NO_SCHEDULE, Taint};

/// The API server counts a set's templates in this annotation.
pub const GENERATION_ANNOTATION: &str = "deprecated.daemonset.template.generation";
/// Pods repeat that count in this label.
pub const GENERATION_LABEL: &str = "pod-template-generation";

/// Whether a DaemonSet's pod belongs on a node, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeFit {
    /// It should have a pod.
    ShouldRun,
    /// It may keep a pod, but gets no new one.
    MayKeepRunning,
    /// It must not have one.
    MustNotRun,
}

/// The keys and effects of the taints that every daemon pod tolerates, because the pod may be what fixes the node.
fn default_tolerations(placement: &Placement) -> impl Iterator<Item = (&'static str, &'static str)> {
    let always = [
        (taint::NOT_READY, NO_EXECUTE),
        (taint::UNREACHABLE, NO_EXECUTE),
        (taint::DISK_PRESSURE, NO_SCHEDULE),
        (taint::MEMORY_PRESSURE, NO_SCHEDULE),
        (taint::PID_PRESSURE, NO_SCHEDULE),
        (taint::UNSCHEDULABLE, NO_SCHEDULE),
    ];
    always.into_iter().chain(placement.host_network.then_some((taint::NETWORK_UNAVAILABLE, NO_SCHEDULE)))
}

pub fn fit(placement: &Placement, node: &Object<Node>) -> NodeFit {
    let is_chosen = (placement.node_name.is_empty() || placement.node_name == *node.meta.name)
        && placement.node_selector.iter().all(|(key, value)| node.meta.labels.get(key) == Some(value));
    let is_admitted = placement.affinity.admits(&node.meta);
    if !is_chosen || !is_admitted && placement.affinity.is_understood() {
        return NodeFit::MustNotRun;
    }
    let is_tolerated = |taint: &Taint| {
        default_tolerations(placement).any(|(key, effect)| taint.key == key && taint.effect == effect)
            || placement.tolerations.iter().any(|it| it.tolerates(taint))
    };
    let fits =
        node.spec.taints.iter().filter(|it| !is_tolerated(it)).map(|taint| match taint.effect.as_str() {
            NO_EXECUTE if !placement.tolerations.iter().any(|it| it.is_undecided_about(taint)) => {
                NodeFit::MustNotRun
            }
            NO_EXECUTE | NO_SCHEDULE => NodeFit::MayKeepRunning,
            _ => NodeFit::ShouldRun,
        });
    fits.chain((!is_admitted).then_some(NodeFit::MayKeepRunning)).max().unwrap_or(NodeFit::ShouldRun)
}

/// The body of a pod of the revision `hash`, not yet tied to a node.
pub fn pod(set: &Object<DaemonSet>, template: &Template, hash: &str) -> Value {
    let mut pod = template.pod(&set.meta);
    let labels = &mut pod["metadata"]["labels"];
    labels[POD_LABEL] = hash.into();
    if let Some(generation) = generation(set) {
        labels[GENERATION_LABEL] = generation.into();
    }
    let mut tolerations = pod["spec"]["tolerations"].as_array().cloned().unwrap_or_default();
    for (key, effect) in default_tolerations(&set.spec.template.spec) {
        let toleration = json!({"key": key, "operator": "Exists", "effect": effect});
        let is_same = |existing: &&mut Value| {
            ["key", "operator", "effect"].iter().all(|field| existing[field] == toleration[field])
        };
        tolerations.iter_mut().filter(is_same).for_each(|it| *it = toleration.clone());
        if !tolerations.contains(&toleration) {
            tolerations.push(toleration);
        }
    }
    pod["spec"]["tolerations"] = tolerations.into();
    pod
}

/// A copy of `pod` that the scheduler can put only on `node`.
pub fn pin(pod: &Value, node: &Name) -> Value {
    let mut pod = pod.clone();
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
        json!({"nodeSelectorTerms": [term]});
    pod
}

/// The generation of the set's current template.
pub fn generation(set: &Object<DaemonSet>) -> Option<String> {
    Some(set.meta.annotations.get(GENERATION_ANNOTATION)?.parse::<i64>().ok()?.to_string())
}
