//! The objects that keep pods running.

use shoal_proto::v1::Health::{Held, Stuck, Waiting};

use super::causes;
use super::diagnosis::{Diagnosis, ExaminedObject, count};
use super::fields::ActiveStatus;

pub fn deployment(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (wanted, updated) = (object.spec.replicas, object.status.updated_replicas);
    let (exist, available) = (object.status.replicas, object.status.available_replicas);
    diagnosis.note(format!(
        "It wants {}, and has {exist}: {updated} up to date, {available} available.",
        count(wanted, "pod")
    ));
    replica_failure(object, diagnosis);
    if object.spec.paused {
        diagnosis.wait(Held, "someone to resume it, with `kubectl rollout resume`");
    }
    if object.condition("Progressing", "False").is_some_and(|it| it.reason == "ProgressDeadlineExceeded") {
        diagnosis.wait(Stuck, "its rollout, which has made no progress within its deadline");
    }
    if exist > updated {
        diagnosis
            .wait(Waiting, format!("{} of an older template to be replaced", count(exist - updated, "pod")));
    }
    availability(object, diagnosis, wanted, available);
}

pub fn replica_set(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (wanted, exist) = (object.spec.replicas, object.status.replicas);
    let available = object.status.available_replicas;
    diagnosis.note(match (wanted, exist) {
        (0, 0) => "It is scaled to zero.".into(),
        _ => format!("It wants {}, and has {exist}: {available} available.", count(wanted, "pod")),
    });
    replica_failure(object, diagnosis);
    surplus(diagnosis, wanted, exist);
    availability(object, diagnosis, wanted, available);
}

pub fn stateful_set(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (wanted, updated) = (object.spec.replicas, object.status.updated_replicas);
    let (exist, available) = (object.status.replicas, object.status.available_replicas);
    diagnosis.note(format!(
        "It wants {}, and has {exist}: {updated} up to date, {available} available.",
        count(wanted, "pod")
    ));
    if available < exist && exist < wanted && object.spec.pod_management_policy != "Parallel" {
        diagnosis.note("It starts each pod only once those before it are available.");
    }
    if updated < exist && object.status.current_revision != object.status.update_revision {
        let partition = object.spec.update_strategy.rolling_update.partition;
        if partition > 0 && updated >= wanted.saturating_sub(partition) {
            diagnosis.wait(
                Held,
                format!("someone to lower its partition, which keeps {} old", count(partition, "pod")),
            );
        } else {
            outdated(object, diagnosis, exist - updated);
        }
    }
    surplus(diagnosis, wanted, exist);
    availability(object, diagnosis, wanted, available);
}

pub fn daemon_set(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (wanted, available) = (object.status.desired_number_scheduled, object.status.number_available);
    let (exist, updated) = (object.status.current_number_scheduled, object.status.updated_number_scheduled);
    diagnosis.note(match wanted {
        0 => "No node matches its selector, affinity and tolerations.".into(),
        _ => format!(
            "It wants a pod on {}, and has {exist}: {updated} up to date, {available} available.",
            count(wanted, "node")
        ),
    });
    if updated < exist {
        outdated(object, diagnosis, exist - updated);
    }
    surplus(diagnosis, 0, object.status.number_misscheduled);
    availability(object, diagnosis, wanted, available);
}

pub fn job(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let active = if let ActiveStatus::Pods(pods) = object.status.active { pods } else { 0 };
    let (succeeded, failed) = (object.status.succeeded, object.status.failed);
    let wanted = object.spec.completions.unwrap_or(1);
    diagnosis.note(format!("{succeeded} of {wanted} completions; pods running: {active}, failed: {failed}."));
    let manager = object.spec.managed_by.as_str();
    if object.condition("Complete", "True").is_some() {
        diagnosis.note("It is complete.");
    } else if let Some(failure) =
        object.condition("Failed", "True").or(object.condition("FailureTarget", "True"))
    {
        diagnosis
            .wait(Stuck, format!("someone to replace it, as it has failed for good ({})", failure.why()));
    } else if object.spec.suspend {
        diagnosis.wait(Held, "someone to set spec.suspend to false");
    } else if !["", "kubernetes.io/job-controller"].contains(&manager) {
        diagnosis.wait(Waiting, format!("the controller {manager}, which manages it"));
    } else if object.spec.parallelism == Some(0) {
        diagnosis.wait(Held, "someone to raise spec.parallelism above 0");
    } else if active > 0 {
        diagnosis.wait(Waiting, format!("{} to finish", count(active, "pod")));
    } else if failed > 0 {
        diagnosis.wait(Waiting, "the end of the pause that follows a failed pod");
    } else {
        diagnosis.wait(Waiting, "its pods to be created");
    }
}

pub fn cron_job(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let zone = Some(object.spec.time_zone.as_str())
        .filter(|zone| !zone.is_empty())
        .map(|zone| format!(" in {zone}"));
    diagnosis.note(format!("Its schedule is \"{}\"{}.", object.spec.schedule, zone.unwrap_or_default()));
    diagnosis.note(
        match (object.ago(object.status.last_schedule_time), object.ago(object.status.last_successful_time)) {
            (None, _) => "It has not started a Job yet.".into(),
            (Some(started), None) => format!("It last started a Job {started}, and none has succeeded."),
            (Some(started), Some(succeeded)) => {
                format!("It last started a Job {started}; one succeeded {succeeded}.")
            }
        },
    );
    if object.spec.suspend {
        diagnosis.wait(Held, "someone to set spec.suspend to false");
    }
    if let ActiveStatus::Jobs(jobs) = &object.status.active
        && let Some(job) = jobs.first().filter(|_| object.spec.concurrency_policy == "Forbid")
    {
        diagnosis.wait(Waiting, format!("Job {} to finish, before it starts another", job.name));
    }
}

fn replica_failure(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    if let Some(failure) = object.condition("ReplicaFailure", "True") {
        causes::add_write_error(diagnosis, object.key, failure.message.as_str());
    }
}

fn outdated(object: &ExaminedObject, diagnosis: &mut Diagnosis, pods: u32) {
    let pods = count(pods, "pod");
    match object.spec.update_strategy.r#type.as_str() {
        "OnDelete" => {
            diagnosis.wait(Held, format!("someone to delete {pods} of an older template (OnDelete)"))
        }
        _ => diagnosis.wait(Waiting, format!("{pods} of an older template to be replaced")),
    }
}

fn surplus(diagnosis: &mut Diagnosis, wanted: u32, exist: u32) {
    if exist > wanted {
        diagnosis.wait(Waiting, format!("{} to go", count(exist - wanted, "surplus pod")));
    }
}

fn availability(object: &ExaminedObject, diagnosis: &mut Diagnosis, wanted: u32, available: u32) {
    if object.is_terminating() {
        return;
    }
    if object.status.observed_generation.unwrap_or(0) < object.metadata.generation {
        diagnosis.wait(Waiting, "its controller to act on its latest change");
    }
    if available < wanted {
        diagnosis.wait(Waiting, format!("{} to be available", count(wanted - available, "more pod")));
    }
}
