//! Namespaces, kinds without rules of their own, and deletions of any kind.

use shoal_actors::inspect::InspectedObject;
use shoal_proto::v1::Health::{Stuck, Waiting};

use super::cluster::keys;
use super::finding::some_of;
use super::warnings::ANY_WARNING;
use super::{Cluster, Diagnosis, Examined, LONG_OVERDUE, OVERDUE, pods};

pub fn deletion(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (meta, node) = (object.meta(), &object.spec.node_name);
    let Some(due) = meta.deleted else { return };
    diagnosis.note(match cluster.ago(meta.deleted).filter(|_| due <= cluster.now) {
        Some(ago) => format!("It is being deleted, and was due to go {ago}."),
        None => "It is being deleted, and its grace period is running.".into(),
    });
    let (health, kind) = (cluster.health_after(due, OVERDUE), meta.resource.kind().as_str());
    let terminating =
        |objects: Vec<InspectedObject>| keys(objects.iter().filter(|it| it.meta().is_terminating()));
    // What waits for others to go is late only if they are, as they may have long grace periods.
    let mut wait_for_others = |what: String, mut others: Vec<_>| {
        others.retain(|other| cluster.assess(other).is_some());
        diagnosis.wait(if others.is_empty() { health } else { Waiting }, what).on(others);
    };
    let mut foreign =
        Vec::from_iter(object.spec.finalizers.iter().map(String::as_str).filter(|it| *it != "kubernetes"));
    for finalizer in meta.finalizers.iter() {
        match finalizer.as_str() {
            "foregroundDeletion" => wait_for_others(
                "its dependents to be deleted first".into(),
                terminating(cluster.dependents(meta)),
            ),
            "orphan" => wait_for_others("the garbage collector to release its dependents".into(), Vec::new()),
            "kubernetes.io/pvc-protection" => {
                let users = cluster.users_of(meta);
                let names = Vec::from_iter(users.iter().map(|pod| &pod.meta().name));
                let names = if names.is_empty() { String::new() } else { format!(": {}", some_of(&names)) };
                wait_for_others(format!("every pod that uses it to go{names}"), terminating(users));
            }
            "kubernetes.io/pv-protection" => wait_for_others("its claim to go".into(), Vec::new()),
            "batch.kubernetes.io/job-tracking" => wait_for_others("its Job to count it".into(), Vec::new()),
            other => foreign.push(other),
        }
    }
    if kind == "Namespace" && object.spec.finalizers.iter().any(|it| it == "kubernetes") {
        wait_for_others("everything in it to be deleted".into(), terminating(cluster.contents(&meta.name)));
    }
    for finalizer in foreign {
        let cause = format!("Nobody removes the finalizer {finalizer}");
        diagnosis.wait(health, format!("whoever set the finalizer {finalizer} to remove it")).shared(cause);
    }
    // Once its containers have stopped, the kubelet sets the grace period to zero.
    if kind == "Pod" && !node.is_empty() && meta.grace_seconds != Some(0) {
        let unready = pods::unready_node(object, cluster);
        unready.iter().for_each(|node| diagnosis.relate(node.clone()));
        let cause = format!("The kubelet on {node} does not stop pods that were deleted");
        diagnosis
            .wait(health, format!("the kubelet on {node} to stop it"))
            .on(unready)
            .shared(cause)
            .detailed_by(&["FailedKillPod"]);
    } else if diagnosis.waits.is_empty() {
        diagnosis.wait(health, "its deletion to end");
    }
}

pub fn namespace(object: &Examined, _: &Cluster, diagnosis: &mut Diagnosis) {
    if !object.is_terminating() {
        return diagnosis.note("It is active.");
    }
    for condition in object.status.conditions.iter().filter(|it| it.status == "True") {
        if condition.r#type.ends_with("Failure") {
            let said = condition.why();
            diagnosis
                .wait(Stuck, format!("a fault to be mended ({said})"))
                .shared(format!("Namespaces cannot be emptied ({said})"));
            diagnosis.shows_refusal = true;
        } else {
            diagnosis.note(format!("{}.", condition.message));
        }
    }
}

/// Of another kind's status, only the usual conditions are understood.
pub fn any(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let meta = object.meta();
    diagnosis.note(format!("It was made {}.", cluster.ago(Some(meta.created)).unwrap_or_default()));
    let is_behind = |seen: Option<i64>| seen.is_some_and(|seen| seen < meta.generation);
    let conditions = &object.status.conditions;
    let mut is_understood = false;
    for condition in conditions {
        let said = || condition.why();
        match (condition.r#type.as_str(), condition.status.as_str()) {
            (kind @ ("Ready" | "Available" | "Established"), "False" | "Unknown") => {
                let health = cluster
                    .health_after(condition.last_transition_time.unwrap_or(meta.created), LONG_OVERDUE);
                diagnosis
                    .wait(health, format!("its condition {kind} to hold ({})", said()))
                    .on(keys(&cluster.dependents(meta)))
                    .detailed_by(ANY_WARNING);
            }
            (kind @ ("Failed" | "Degraded" | "Stalled" | "Denied"), "True") => {
                diagnosis
                    .wait(Stuck, format!("its condition {kind} to clear ({})", said()))
                    .detailed_by(ANY_WARNING);
            }
            (kind, status) => {
                if status == "True"
                    && ["Ready", "Available", "Established", "Complete", "Succeeded"].contains(&kind)
                {
                    is_understood = true;
                    if is_behind(condition.observed_generation) {
                        diagnosis.wait(Waiting, "its controller to act on its latest change");
                    }
                }
                diagnosis.note(format!("Its condition {kind} is {status}."));
            }
        }
    }
    if is_behind(object.status.observed_generation) {
        diagnosis.wait(Waiting, "its controller to act on its latest change");
    }
    if !is_understood && diagnosis.waits.is_empty() {
        diagnosis.unknown("There are no rules for its kind, and it has no condition such as Ready.");
    }
}
