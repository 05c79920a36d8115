//! The objects that keep pods running.

use shoal_proto::v1::Health::{Held, Stuck, Waiting};

use super::causes;
use super::reading::{Object, Reading, count, text, why};

pub fn deployment(it: &Object, reading: &mut Reading) {
    let (wanted, updated) = (it.number("/spec/replicas"), it.number("/status/updatedReplicas"));
    let (exist, available) = (it.number("/status/replicas"), it.number("/status/availableReplicas"));
    reading.see(format!(
        "It wants {}, and has {exist}: {updated} up to date, {available} available.",
        count(wanted, "pod")
    ));
    replica_failure(it, reading);
    if it.at("/spec/paused") == true {
        reading.wait(Held, "someone to resume it, with `kubectl rollout resume`");
    }
    if it.condition("Progressing", "False").is_some_and(|it| it["reason"] == "ProgressDeadlineExceeded") {
        reading.wait(Stuck, "its rollout, which has made no progress within its deadline");
    }
    if exist > updated {
        reading
            .wait(Waiting, format!("{} of an older template to be replaced", count(exist - updated, "pod")));
    }
    availability(it, reading, wanted, available);
}

pub fn replica_set(it: &Object, reading: &mut Reading) {
    let (wanted, exist) = (it.number("/spec/replicas"), it.number("/status/replicas"));
    let available = it.number("/status/availableReplicas");
    reading.see(match (wanted, exist) {
        (0, 0) => "It is scaled to zero.".into(),
        _ => format!("It wants {}, and has {exist}: {available} available.", count(wanted, "pod")),
    });
    replica_failure(it, reading);
    surplus(reading, wanted, exist);
    availability(it, reading, wanted, available);
}

pub fn stateful_set(it: &Object, reading: &mut Reading) {
    let (wanted, updated) = (it.number("/spec/replicas"), it.number("/status/updatedReplicas"));
    let (exist, available) = (it.number("/status/replicas"), it.number("/status/availableReplicas"));
    reading.see(format!(
        "It wants {}, and has {exist}: {updated} up to date, {available} available.",
        count(wanted, "pod")
    ));
    if available < exist && exist < wanted && it.text("/spec/podManagementPolicy") != "Parallel" {
        reading.see("It starts each pod only once those before it are available.");
    }
    if updated < exist && it.at("/status/currentRevision") != it.at("/status/updateRevision") {
        let partition = it.number("/spec/updateStrategy/rollingUpdate/partition");
        if partition > 0 && updated >= wanted - partition {
            reading.wait(
                Held,
                format!("someone to lower its partition, which keeps {} old", count(partition, "pod")),
            );
        } else {
            outdated(it, reading, exist - updated);
        }
    }
    surplus(reading, wanted, exist);
    availability(it, reading, wanted, available);
}

pub fn daemon_set(it: &Object, reading: &mut Reading) {
    let (wanted, available) =
        (it.number("/status/desiredNumberScheduled"), it.number("/status/numberAvailable"));
    let (exist, updated) =
        (it.number("/status/currentNumberScheduled"), it.number("/status/updatedNumberScheduled"));
    reading.see(match wanted {
        0 => "No node matches its selector, affinity and tolerations.".into(),
        _ => format!(
            "It wants a pod on {}, and has {exist}: {updated} up to date, {available} available.",
            count(wanted, "node")
        ),
    });
    if updated < exist {
        outdated(it, reading, exist - updated);
    }
    surplus(reading, 0, it.number("/status/numberMisscheduled"));
    availability(it, reading, wanted, available);
}

pub fn job(it: &Object, reading: &mut Reading) {
    let [active, succeeded, failed] =
        ["active", "succeeded", "failed"].map(|n| it.number(&format!("/status/{n}")));
    let wanted = it.at("/spec/completions").as_u64().unwrap_or(1);
    reading.see(format!("{succeeded} of {wanted} completions; pods running: {active}, failed: {failed}."));
    let manager = it.text("/spec/managedBy");
    if it.condition("Complete", "True").is_some() {
        reading.see("It is complete.");
    } else if let Some(failure) = it.condition("Failed", "True").or(it.condition("FailureTarget", "True")) {
        reading.wait(Stuck, format!("someone to replace it, as it has failed for good ({})", why(failure)));
    } else if it.at("/spec/suspend") == true {
        reading.wait(Held, "someone to set spec.suspend to false");
    } else if !["", "kubernetes.io/job-controller"].contains(&manager) {
        reading.wait(Waiting, format!("the controller {manager}, which manages it"));
    } else if it.at("/spec/parallelism") == 0 {
        reading.wait(Held, "someone to raise spec.parallelism above 0");
    } else if active > 0 {
        reading.wait(Waiting, format!("{} to finish", count(active, "pod")));
    } else if failed > 0 {
        reading.wait(Waiting, "the end of the pause that follows a failed pod");
    } else {
        reading.wait(Waiting, "its pods to be created");
    }
}

pub fn cron_job(it: &Object, reading: &mut Reading) {
    let zone =
        Some(it.text("/spec/timeZone")).filter(|zone| !zone.is_empty()).map(|zone| format!(" in {zone}"));
    reading.see(format!("Its schedule is \"{}\"{}.", it.text("/spec/schedule"), zone.unwrap_or_default()));
    reading.see(match (it.ago("/status/lastScheduleTime"), it.ago("/status/lastSuccessfulTime")) {
        (None, _) => "It has not started a Job yet.".into(),
        (Some(started), None) => format!("It last started a Job {started}, and none has succeeded."),
        (Some(started), Some(succeeded)) => {
            format!("It last started a Job {started}; one succeeded {succeeded}.")
        }
    });
    if it.at("/spec/suspend") == true {
        reading.wait(Held, "someone to set spec.suspend to false");
    }
    if let (Some(job), "Forbid") = (it.list("/status/active").first(), it.text("/spec/concurrencyPolicy")) {
        reading.wait(Waiting, format!("Job {} to finish, before it starts another", text(&job["name"])));
    }
}

fn replica_failure(it: &Object, reading: &mut Reading) {
    if let Some(failure) = it.condition("ReplicaFailure", "True") {
        causes::add_refusal(reading, it.key, text(&failure["message"]));
    }
}

fn outdated(it: &Object, reading: &mut Reading, pods: i64) {
    let pods = count(pods, "pod");
    match it.text("/spec/updateStrategy/type") {
        "OnDelete" => reading.wait(Held, format!("someone to delete {pods} of an older template (OnDelete)")),
        _ => reading.wait(Waiting, format!("{pods} of an older template to be replaced")),
    }
}

fn surplus(reading: &mut Reading, wanted: i64, exist: i64) {
    if exist > wanted {
        reading.wait(Waiting, format!("{} to go", count(exist - wanted, "surplus pod")));
    }
}

fn availability(it: &Object, reading: &mut Reading, wanted: i64, available: i64) {
    if it.is_terminating() {
        return;
    }
    if it.number("/status/observedGeneration") < it.number("/metadata/generation") {
        reading.wait(Waiting, "its controller to act on its latest change");
    }
    if available < wanted {
        reading.wait(Waiting, format!("{} to be available", count(wanted - available, "more pod")));
    }
}
