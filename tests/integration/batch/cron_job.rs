use anyhow::{Result, ensure};
use jiff::Timestamp;
use jiff::tz::Offset;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use serde_json::json;
use shoal_harness::{Cluster, name, until};
use shoal_sandbox::Signal;

use super::{back_date, cron_job, daily, hours_before};

#[tokio::test]
async fn cron_jobs_in_trouble() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        three_hundred_missed_starts_make_one_job(&cluster, "missed"),
        a_start_whose_record_is_lost_is_not_repeated(&cluster, "lost"),
        what_cannot_start_says_why(&cluster, "never"),
        the_timer_starts_a_job(&cluster, "timer"),
    )?;
    // Last, as it ends the ring.
    a_replica_that_holds_nothing_notes_a_start(&cluster, "successor").await
}

async fn three_hundred_missed_starts_make_one_job(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let start = hours_before(Timestamp::now(), 1);
    cluster
        .create::<CronJob>(ns, &cron_job("late", json!({"schedule": daily(start, Offset::UTC)}), &[]))
        .await?;
    back_date(cluster, ns, "late", hours_before(start, 300 * 24)).await?;
    cluster.wait_for_event(ns, "late", "TooManyMissedTimes").await?;
    cluster.wait_for_event(ns, "late", "SawCompletedJob").await?;
    let jobs = cluster.list::<Job>(ns, "").await?;
    assert_eq!(jobs.iter().map(name).collect::<Vec<_>>(), [format!("late-{}", start.as_second() / 60)]);
    Ok(())
}

/// As if the replica that made the Job had died before it wrote the status, and the Job had gone before the key
/// moved.
async fn a_start_whose_record_is_lost_is_not_repeated(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let start = hours_before(Timestamp::now(), 1);
    let spec = json!({"schedule": daily(start, Offset::UTC), "successfulJobsHistoryLimit": 0});
    cluster.create::<CronJob>(ns, &cron_job("once", spec, &[])).await?;
    for _ in 0..2 {
        back_date(cluster, ns, "once", hours_before(start, 1)).await?;
        cluster.wait_for::<CronJob>(ns, "once", "/status/lastScheduleTime", start.to_string()).await?;
        cluster.wait_gone::<Job>(ns, &format!("once-{}", start.as_second() / 60)).await?;
    }
    cluster.wait_for_event(ns, "once", "SuccessfulDelete").await?;
    assert_eq!(cluster.created("jobs", ns)?, 1);
    Ok(())
}

async fn what_cannot_start_says_why(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<CronJob>(ns, &cron_job("february", json!({"schedule": "0 0 30 2 *"}), &[])).await?;
    let start = hours_before(Timestamp::now(), 1);
    let spec = json!({"schedule": daily(start, Offset::UTC), "startingDeadlineSeconds": 60});
    cluster.create::<CronJob>(ns, &cron_job("strict", spec, &[])).await?;
    back_date(cluster, ns, "strict", hours_before(start, 1)).await?;
    cluster.wait_for_event(ns, "february", "InvalidSchedule").await?;
    cluster.wait_for_event(ns, "strict", "MissSchedule").await?;
    assert_eq!(cluster.created("jobs", ns)?, 0);
    Ok(())
}

async fn the_timer_starts_a_job(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<CronJob>(ns, &cron_job("soon", json!({"schedule": "@every 3s"}), &[])).await?;
    cluster.wait_for_event(ns, "soon", "SawCompletedJob").await.map(drop)
}

async fn a_replica_that_holds_nothing_notes_a_start(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let start = hours_before(Timestamp::now(), 1);
    let spec = json!({"schedule": daily(start, Offset::UTC)});
    let cron = cluster.create::<CronJob>(ns, &cron_job("once", spec, &[])).await?;
    for replica in cluster.replicas() {
        replica.stop(Signal::Kill).await?;
    }

    // This is what an owner leaves that dies between the Job and the status.
    back_date(cluster, ns, "once", hours_before(start, 1)).await?;
    let job_name = format!("once-{}", start.as_second() / 60);
    let metadata = json!({
        "name": job_name, "annotations": {"batch.kubernetes.io/cronjob-scheduled-timestamp": start},
        "ownerReferences": [{
            "apiVersion": "batch/v1", "kind": "CronJob", "name": "once", "uid": cron["metadata"]["uid"],
            "controller": true,
        }],
    });
    cluster
        .create::<Job>(ns, &json!({"metadata": metadata, "spec": cron["spec"]["jobTemplate"]["spec"]}))
        .await?;

    // It gets no partition until the killed replicas have been silent for six seconds.
    let successor = cluster.start_replica("successor", &[])?;
    until("the successor's caches to fill", async || {
        ensure!(successor.http("/readyz").await?.0 == 200);
        Ok(())
    })
    .await?;
    cluster.kubectl(&["-n", ns, "delete", "job", &job_name, "--wait=false"]).await?;
    cluster.wait_for::<CronJob>(ns, "once", "/status/lastScheduleTime", start.to_string()).await?;
    ensure!(cluster.created("jobs", ns)? == 1, "the start was repeated");
    Ok(())
}
