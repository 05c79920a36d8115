//! The objects that keep pods running.

use std::cell::LazyCell;

use shoal_actors::Key;
use shoal_proto::v1::Health::{Held, Stuck, Waiting};

use super::cluster::keys;
use super::pods::WorkloadPods;
use super::{Cluster, Diagnosis, Examined, count, refusals};

pub fn deployment(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (wanted, updated) = (object.spec.replicas, object.status.updated_replicas);
    let (exist, available) = (object.status.replicas, object.status.available_replicas);
    diagnosis.note(format!(
        "It wants {}, and has {exist}: {updated} up to date, {available} available.",
        count(wanted, "pod")
    ));
    let sets = cluster.controlled(("apps", "ReplicaSet"), object.meta());
    let blockers = || {
        // It makes no new pod while an old one terminates.
        let awaited = sets.iter().filter(|_| object.spec.strategy.r#type == "Recreate");
        [keys(&sets), awaited.flat_map(|set| WorkloadPods::of(set.meta(), cluster).terminating).collect()]
            .concat()
    };
    refusals::add_replica_failure(object, cluster, diagnosis);
    // It only repeats that condition of a ReplicaSet.
    if let Some(refusal) = diagnosis.waits.last_mut().filter(|_| diagnosis.shows_refusal) {
        refusal.on(keys(&sets));
    }
    if object.spec.paused {
        diagnosis.wait(Held, "someone to resume it, with `kubectl rollout resume`");
    }
    if exist > updated {
        let pods = count(exist - updated, "pod");
        diagnosis.wait(Waiting, format!("{pods} of an older template to be replaced")).on(blockers());
    }
    availability(object, diagnosis, wanted, available, blockers);
    // The deadline says only how long the trouble has lasted, and must not take the place of its cause.
    if object.condition("Progressing", "False").is_some_and(|it| it.reason == "ProgressDeadlineExceeded") {
        diagnosis.note("Its rollout has made no progress within its deadline.");
        if !cluster.failures.has(&object.key()) && !diagnosis.shows_refusal {
            diagnosis
                .wait(Stuck, "its rollout, which has made no progress within its deadline")
                .on(blockers());
        }
    }
}

pub fn replica_set(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (wanted, exist, available) =
        (object.spec.replicas, object.status.replicas, object.status.available_replicas);
    diagnosis.note(match (wanted, exist) {
        (0, 0) => "It is scaled to zero.".into(),
        _ => format!("It wants {}, and has {exist}: {available} available.", count(wanted, "pod")),
    });
    refusals::add_replica_failure(object, cluster, diagnosis);
    surplus(diagnosis, exist.saturating_sub(wanted), Vec::new);
    let is_refused = diagnosis.shows_refusal;
    availability(object, diagnosis, wanted, available, || {
        let pods = WorkloadPods::of(object.meta(), cluster);
        pods.unready.into_iter().chain(pods.failing.filter(|_| !is_refused)).collect()
    });
}

pub fn stateful_set(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (wanted, updated) = (object.spec.replicas, object.status.updated_replicas);
    let (exist, available) = (object.status.replicas, object.status.available_replicas);
    diagnosis.note(format!(
        "It wants {}, and has {exist}: {updated} up to date, {available} available.",
        count(wanted, "pod")
    ));
    if available < exist && exist < wanted && object.spec.pod_management_policy != "Parallel" {
        diagnosis.note("It starts each pod only once those before it are available.");
    }
    let blockers = LazyCell::new(|| blocking_pods(object, cluster));
    if updated < exist && object.status.current_revision != object.status.update_revision {
        let partition = object.spec.update_strategy.rolling_update.partition;
        if partition > 0 && updated >= wanted.saturating_sub(partition) {
            diagnosis.wait(
                Held,
                format!("someone to lower its partition, which keeps {} old", count(partition, "pod")),
            );
        } else {
            outdated(object, diagnosis, exist - updated, || blockers.to_vec());
        }
    }
    surplus(diagnosis, exist.saturating_sub(wanted), || blockers.to_vec());
    availability(object, diagnosis, wanted, available, || blockers.to_vec());
}

pub fn daemon_set(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (wanted, available) = (object.status.desired_number_scheduled, object.status.number_available);
    let (exist, updated) = (object.status.current_number_scheduled, object.status.updated_number_scheduled);
    match wanted {
        0 => diagnosis.set_state("runs nowhere, as no node matches its selector, affinity and tolerations"),
        _ => diagnosis.note(format!(
            "It wants a pod on {}, and has {exist}: {updated} up to date, {available} available.",
            count(wanted, "node")
        )),
    }
    let blockers = LazyCell::new(|| blocking_pods(object, cluster));
    if updated < exist {
        outdated(object, diagnosis, exist - updated, || blockers.to_vec());
    }
    surplus(diagnosis, object.status.number_misscheduled, Vec::new);
    availability(object, diagnosis, wanted, available, || blockers.to_vec());
}

/// For a workload that replaces a pod only once it is gone.
fn blocking_pods(object: &Examined, cluster: &Cluster) -> Vec<Key> {
    let pods = WorkloadPods::of(object.meta(), cluster);
    pods.unready.into_iter().chain(pods.terminating).chain(pods.failing).collect()
}

fn outdated(object: &Examined, diagnosis: &mut Diagnosis, pods: u32, blockers: impl Fn() -> Vec<Key>) {
    let pods = count(pods, "pod");
    match object.spec.update_strategy.r#type.as_str() {
        "OnDelete" => {
            diagnosis.wait(Held, format!("someone to delete {pods} of an older template (OnDelete)"))
        }
        _ => diagnosis.wait(Waiting, format!("{pods} of an older template to be replaced")).on(blockers()),
    };
}

fn surplus(diagnosis: &mut Diagnosis, pods: u32, blockers: impl Fn() -> Vec<Key>) {
    if pods > 0 {
        diagnosis.wait(Waiting, format!("{} to go", count(pods, "surplus pod"))).on(blockers());
    }
}

fn availability(
    object: &Examined,
    diagnosis: &mut Diagnosis,
    wanted: u32,
    available: u32,
    blockers: impl Fn() -> Vec<Key>,
) {
    if object.is_terminating() {
        return;
    }
    if available < wanted {
        diagnosis
            .wait(Waiting, format!("{} to be available", count(wanted - available, "more pod")))
            .on(blockers());
    }
    if object.status.observed_generation.unwrap_or(0) < object.meta().generation {
        diagnosis.wait(Waiting, "its controller to act on its latest change");
    }
}
