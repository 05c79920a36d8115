//! Detects a rollout or a change of scale, during which the number of pods says little about the load.

use std::collections::HashSet;
use std::sync::Arc;

use shoal_actors::{Object, Scale};

use crate::policy::workloads::Workloads;
use crate::views::deployment::Deployment;
use crate::views::pod::Pod;

/// Whether pods are being replaced, added or removed. A pod cache that is behind the scale looks the same.
pub fn is_in_progress(workloads: &Workloads, scale: &Scale, pods: &[Arc<Object<Pod>>]) -> bool {
    let unfinished = pods.iter().filter(|pod| !pod.is_finished());
    let active = unfinished.clone().filter(|pod| !pod.meta.is_terminating()).count();
    let revisions: HashSet<_> = unfinished
        .filter_map(|pod| {
            Some((&pod.meta.controller()?.uid, pod.meta.labels.get("controller-revision-hash")))
        })
        .collect();
    // Once the last old pod is gone, only the target's status tells that the new ones are still starting.
    let target = &scale.meta;
    let deployment = workloads.deployments.get(&target.namespace, &target.name);
    let stateful_set = workloads.stateful_sets.get(&target.namespace, &target.name);
    i32::try_from(active) != Ok(scale.wanted)
        || revisions.len() > 1
        || deployment.is_some_and(|it| it.meta.uid == target.uid && is_updating(&it))
        || stateful_set.is_some_and(|set| {
            set.meta.uid == target.uid && set.status.current_revision != set.status.update_revision
        })
}

fn is_updating(deployment: &Object<Deployment>) -> bool {
    let revision = deployment.meta.annotations.get("deployment.kubernetes.io/revision");
    let progress = deployment.status.conditions.get("Progressing");
    revision.is_some_and(|it| it != "1")
        && progress.is_some_and(|it| !it.has_reason("NewReplicaSetAvailable"))
}
