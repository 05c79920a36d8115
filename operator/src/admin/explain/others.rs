//! The remaining kinds, and what holds for any kind.

use shoal_proto::v1::Health::{Stuck, Waiting};

use super::reading::{Object, Reading, count, text, why};

/// A deletion that is this many seconds overdue is not likely to end by itself.
const OVERDUE: i64 = 60;

pub fn deletion(it: &Object, reading: &mut Reading) {
    let Some(due) = it.time("/metadata/deletionTimestamp") else { return };
    let health = if it.now.duration_since(due).as_secs() > OVERDUE { Stuck } else { Waiting };
    reading.see(match it.ago("/metadata/deletionTimestamp").filter(|_| due <= it.now) {
        Some(ago) => format!("It is being deleted, and was due to go {ago}."),
        None => "It is being deleted, and its grace period is running.".into(),
    });
    let finalizers = it.list("/metadata/finalizers");
    for finalizer in finalizers {
        let what = match text(finalizer) {
            "foregroundDeletion" => "its dependents to be deleted first".into(),
            "orphan" => "the garbage collector to release its dependents".into(),
            "kubernetes.io/pvc-protection" => "every pod that uses it to go".into(),
            "kubernetes.io/pv-protection" => "its claim to go".into(),
            "batch.kubernetes.io/job-tracking" => "its Job to count it".into(),
            other => format!("whoever set the finalizer {other} to remove it"),
        };
        reading.wait(health, what);
    }
    if finalizers.is_empty() {
        match it.text("/spec/nodeName") {
            "" if it.key.kind == "Namespace" => reading.wait(health, "everything in it to be deleted"),
            "" => reading.wait(health, "its deletion to end"),
            node => reading.wait(health, format!("the kubelet on {node} to stop it")),
        }
    }
}

pub fn namespace(it: &Object, reading: &mut Reading) {
    if !it.is_terminating() {
        return reading.see("It is active.");
    }
    for condition in it.list("/status/conditions").iter().filter(|it| it["status"] == "True") {
        match text(&condition["type"]).ends_with("Failure") {
            true => reading.wait(Stuck, format!("a fault to be mended ({})", why(condition))),
            false => reading.see(format!("{}.", text(&condition["message"]))),
        }
    }
    for finalizer in it.list("/spec/finalizers").iter().map(text).filter(|it| *it != "kubernetes") {
        reading.wait(Waiting, format!("whoever set the finalizer {finalizer} to remove it"));
    }
}

pub fn quota(it: &Object, reading: &mut Reading) {
    let Some(limits) = it.at("/status/hard").as_object() else {
        return reading.see("Its usage has not been counted yet.");
    };
    for (resource, limit) in limits {
        let used = it.at("/status/used")[resource].as_str().unwrap_or("an unknown amount");
        reading.see(format!("{resource}: {used} of {} in use.", text(limit)));
    }
}

pub fn service(it: &Object, reading: &mut Reading) {
    let kind = it.text("/spec/type");
    reading.see(format!("Its type is {kind}."));
    if kind != "ExternalName" && it.at("/spec/selector").is_null() {
        reading.see("It has no selector, so no endpoints are made for it.");
    }
    if kind == "LoadBalancer" && it.list("/status/loadBalancer/ingress").is_empty() {
        reading.wait(Waiting, "a load balancer to give it an address");
    }
}

pub fn autoscaler(it: &Object, reading: &mut Reading) {
    let group = it.text("/spec/scaleTargetRef/apiVersion").split_once('/').map_or("", |(group, _)| group);
    let target =
        it.sibling(group, it.text("/spec/scaleTargetRef/kind"), it.text("/spec/scaleTargetRef/name"));
    let [least, most] = ["/spec/minReplicas", "/spec/maxReplicas"].map(|field| it.number(field));
    let wanted = it.number("/status/desiredReplicas");
    reading.see(format!("It keeps {target} between {least} and {most} pods, and now wants {wanted}."));
    reading.relate(target);
    for (kind, what) in
        [("AbleToScale", "a way to scale its target"), ("ScalingActive", "metrics to scale by")]
    {
        match it.condition(kind, "False") {
            Some(off) if off["reason"] == "ScalingDisabled" => reading.see("Its target is scaled to zero."),
            Some(fault) => reading.wait(Stuck, format!("{what} ({})", why(fault))),
            None => {}
        }
    }
    if let Some(limit) = it.condition("ScalingLimited", "True") {
        reading.see(format!("It is at a limit ({}).", why(limit)));
    }
}

pub fn budget(it: &Object, reading: &mut Reading) {
    let (healthy, needed) = (it.number("/status/currentHealthy"), it.number("/status/desiredHealthy"));
    let allowed = count(it.number("/status/disruptionsAllowed"), "eviction");
    reading.see(format!(
        "It needs {}, and has {healthy}, so it allows {allowed}.",
        count(needed, "healthy pod")
    ));
    if let Some(fault) = it.condition("DisruptionAllowed", "False").filter(|it| it["reason"] == "SyncFailed")
    {
        reading.wait(Stuck, format!("its pods to be countable ({})", why(fault)));
    } else if healthy < needed {
        reading.wait(Waiting, format!("{} to be healthy", count(needed - healthy, "more pod")));
    }
}

/// Of an unknown kind's status, only the conditions are read.
pub fn any(it: &Object, reading: &mut Reading) {
    reading.see(
        it.ago("/metadata/creationTimestamp")
            .map_or("It exists.".into(), |ago| format!("It was made {ago}.")),
    );
    let seen = it.at("/status/observedGeneration").as_i64();
    if seen.is_some_and(|seen| seen < it.number("/metadata/generation")) {
        reading.wait(Waiting, "its controller to act on its latest change");
    }
    for condition in it.list("/status/conditions") {
        match (text(&condition["type"]), text(&condition["status"])) {
            (kind @ ("Ready" | "Available" | "Established"), "False" | "Unknown") => {
                reading.wait(Waiting, format!("its condition {kind} to hold ({})", why(condition)));
            }
            (kind @ ("Failed" | "Degraded" | "Stalled" | "Denied"), "True") => {
                reading.wait(Stuck, format!("its condition {kind} to clear ({})", why(condition)));
            }
            (kind, status) => reading.see(format!("Its condition {kind} is {status}.")),
        }
    }
}
