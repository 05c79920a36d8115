//! The remaining kinds, and what holds for any kind.

use shoal_proto::v1::Health::{Stuck, Waiting};

use super::diagnosis::{Diagnosis, ExaminedObject, count};

/// A deletion that is this many seconds overdue is not likely to end by itself.
const OVERDUE: i64 = 60;

pub fn deletion(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let Some(due) = object.metadata.deletion_timestamp else { return };
    let health = if object.now.duration_since(due).as_secs() > OVERDUE { Stuck } else { Waiting };
    diagnosis.note(match object.ago(object.metadata.deletion_timestamp).filter(|_| due <= object.now) {
        Some(ago) => format!("It is being deleted, and was due to go {ago}."),
        None => "It is being deleted, and its grace period is running.".into(),
    });
    let finalizers = &object.metadata.finalizers;
    for finalizer in finalizers {
        let what = match finalizer.as_str() {
            "foregroundDeletion" => "its dependents to be deleted first".into(),
            "orphan" => "the garbage collector to release its dependents".into(),
            "kubernetes.io/pvc-protection" => "every pod that uses it to go".into(),
            "kubernetes.io/pv-protection" => "its claim to go".into(),
            "batch.kubernetes.io/job-tracking" => "its Job to count it".into(),
            other => format!("whoever set the finalizer {other} to remove it"),
        };
        diagnosis.wait(health, what);
    }
    if finalizers.is_empty() {
        match object.spec.node_name.as_str() {
            "" if object.key.kind == "Namespace" => diagnosis.wait(health, "everything in it to be deleted"),
            "" => diagnosis.wait(health, "its deletion to end"),
            node => diagnosis.wait(health, format!("the kubelet on {node} to stop it")),
        }
    }
}

pub fn namespace(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    if !object.is_terminating() {
        return diagnosis.note("It is active.");
    }
    for condition in object.status.conditions.iter().filter(|it| it.status == "True") {
        match condition.r#type.ends_with("Failure") {
            true => diagnosis.wait(Stuck, format!("a fault to be mended ({})", condition.why())),
            false => diagnosis.note(format!("{}.", condition.message)),
        }
    }
    for finalizer in object.spec.finalizers.iter().filter(|it| *it != "kubernetes") {
        diagnosis.wait(Waiting, format!("whoever set the finalizer {finalizer} to remove it"));
    }
}

pub fn quota(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let Some(limits) = &object.status.hard else {
        return diagnosis.note("Its usage has not been counted yet.");
    };
    for (resource, limit) in limits {
        let used = object.status.used.get(resource).map_or("an unknown amount", String::as_str);
        diagnosis.note(format!("{resource}: {used} of {limit} in use."));
    }
}

pub fn service(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let kind = object.spec.r#type.as_str();
    diagnosis.note(format!("Its type is {kind}."));
    if kind != "ExternalName" && object.spec.selector.is_none() {
        diagnosis.note("It has no selector, so no endpoints are made for it.");
    }
    if kind == "LoadBalancer" && object.status.load_balancer.ingress.is_empty() {
        diagnosis.wait(Waiting, "a load balancer to give it an address");
    }
}

pub fn autoscaler(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let target = &object.spec.scale_target_ref;
    let group = target.api_version.split_once('/').map_or("", |(group, _)| group);
    let target = object.sibling(group, &target.kind, &target.name);
    let (least, most) = (object.spec.min_replicas, object.spec.max_replicas);
    let wanted = object.status.desired_replicas;
    diagnosis.note(format!("It keeps {target} between {least} and {most} pods, and now wants {wanted}."));
    diagnosis.relate(target);
    for (kind, what) in
        [("AbleToScale", "a way to scale its target"), ("ScalingActive", "metrics to scale by")]
    {
        match object.condition(kind, "False") {
            Some(off) if off.reason == "ScalingDisabled" => diagnosis.note("Its target is scaled to zero."),
            Some(fault) => diagnosis.wait(Stuck, format!("{what} ({})", fault.why())),
            None => {}
        }
    }
    if let Some(limit) = object.condition("ScalingLimited", "True") {
        diagnosis.note(format!("It is at a limit ({}).", limit.why()));
    }
}

pub fn budget(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (healthy, needed) = (object.status.current_healthy, object.status.desired_healthy);
    let allowed = count(object.status.disruptions_allowed, "eviction");
    diagnosis.note(format!(
        "It needs {}, and has {healthy}, so it allows {allowed}.",
        count(needed, "healthy pod")
    ));
    if let Some(fault) = object.condition("DisruptionAllowed", "False").filter(|it| it.reason == "SyncFailed")
    {
        diagnosis.wait(Stuck, format!("its pods to be countable ({})", fault.why()));
    } else if healthy < needed {
        diagnosis.wait(Waiting, format!("{} to be healthy", count(needed - healthy, "more pod")));
    }
}

/// Of an unknown kind's status, only the conditions are read.
pub fn any(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    diagnosis.note(
        object
            .ago(object.metadata.creation_timestamp)
            .map_or("It exists.".into(), |ago| format!("It was made {ago}.")),
    );
    let seen = object.status.observed_generation;
    if seen.is_some_and(|seen| seen < object.metadata.generation) {
        diagnosis.wait(Waiting, "its controller to act on its latest change");
    }
    for condition in &object.status.conditions {
        match (condition.r#type.as_str(), condition.status.as_str()) {
            (kind @ ("Ready" | "Available" | "Established"), "False" | "Unknown") => {
                diagnosis.wait(Waiting, format!("its condition {kind} to hold ({})", condition.why()));
            }
            (kind @ ("Failed" | "Degraded" | "Stalled" | "Denied"), "True") => {
                diagnosis.wait(Stuck, format!("its condition {kind} to clear ({})", condition.why()));
            }
            (kind, status) => diagnosis.note(format!("Its condition {kind} is {status}.")),
        }
    }
}
