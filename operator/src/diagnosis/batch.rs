//! Jobs and CronJobs.

use shoal_proto::v1::Health::{Held, Stuck, Waiting};

use super::pods::WorkloadPods;
use super::{Cluster, Diagnosis, Examined, count};

pub fn job(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (active, succeeded, failed) = (object.status.active, object.status.succeeded, object.status.failed);
    let wanted = object.spec.completions.unwrap_or(1);
    diagnosis.note(format!("{succeeded} of {wanted} completions; pods running: {active}, failed: {failed}."));
    let (manager, pods) = (object.spec.managed_by.as_str(), || WorkloadPods::of(object.meta(), cluster));
    if object.condition("Complete", "True").is_some() {
        diagnosis.note("It is complete.");
    } else if let Some(failure) =
        object.condition("Failed", "True").or(object.condition("FailureTarget", "True"))
    {
        diagnosis.is_left_over = object.meta().controller().is_some_and(|owner| owner.kind == "CronJob");
        // At its deadline, its pods fail only because it ends them.
        let cause = pods().last_failed.filter(|_| failure.reason != "DeadlineExceeded");
        diagnosis
            .wait(Stuck, format!("someone to replace it, as it has failed for good ({})", failure.why()))
            .on(cause);
    } else if object.spec.suspend {
        diagnosis.wait(Held, "someone to set spec.suspend to false");
    } else if !["", "kubernetes.io/job-controller"].contains(&manager) {
        diagnosis.wait(Waiting, format!("the controller {manager}, which manages it"));
    } else if object.spec.parallelism == Some(0) {
        diagnosis.wait(Held, "someone to raise spec.parallelism above 0");
    } else if active > 0 {
        diagnosis.wait(Waiting, format!("{} to finish", count(active, "pod"))).on(pods().unready);
    } else if failed > 0 {
        diagnosis.wait(Waiting, "the end of the pause that follows a failed pod").on(pods().failing);
    } else {
        diagnosis.wait(Waiting, "its pods to be created");
    }
}

pub fn cron_job(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let zone = Some(&object.spec.time_zone).filter(|zone| !zone.is_empty()).map(|zone| format!(" in {zone}"));
    diagnosis.note(format!("Its schedule is \"{}\"{}.", object.spec.schedule, zone.unwrap_or_default()));
    diagnosis.note(
        match (cluster.ago(object.status.last_schedule_time), cluster.ago(object.status.last_successful_time))
        {
            (None, _) => "It has not started a Job yet.".into(),
            (Some(started), None) => format!("It last started a Job {started}, and none has succeeded."),
            (Some(started), Some(succeeded)) => {
                format!("It last started a Job {started}; one succeeded {succeeded}.")
            }
        },
    );
    if object.spec.suspend {
        diagnosis.wait(Held, "someone to set spec.suspend to false");
        return;
    }
    match cluster.caches.outlook(object.meta(), cluster.now) {
        Some(outlook) => {
            diagnosis.set_state(outlook.state);
            if let Some(what) = outlook.obstacle {
                let cause = format!("{} can never start: it waits for {what}", object.key());
                diagnosis.wait(Stuck, what).shared(cause);
            }
        }
        None => {
            diagnosis.unknown("This ring does not follow its schedule, or has yet to see its latest change.")
        }
    }
    let jobs = cluster.controlled(("batch", "Job"), object.meta()).into_iter().map(Examined::from);
    let is_finished =
        |job: &Examined| ["Complete", "Failed"].iter().any(|it| job.condition(it, "True").is_some());
    let (finished, running): (Vec<_>, Vec<_>) = jobs.partition(is_finished);
    let last = finished.iter().max_by_key(|job| job.meta().created);
    // Jobs that succeed may be deleted sooner than those that fail.
    let is_latest = |job: &&Examined| Some(job.meta().created) > object.status.last_successful_time;
    if let Some(failed) = last.filter(|job| job.condition("Failed", "True").is_some()).filter(is_latest) {
        diagnosis.wait(Stuck, "a Job that succeeds, as its last one failed").on([failed.key()]);
    }
    for job in running.iter().map(Examined::key) {
        if object.spec.concurrency_policy == "Forbid" {
            diagnosis
                .wait(Waiting, format!("Job {} to finish, before it starts another", job.name))
                .on([job]);
        } else if cluster.health(&job) == Stuck {
            diagnosis.wait(Waiting, format!("Job {} to finish", job.name)).on([job]);
        }
    }
}
