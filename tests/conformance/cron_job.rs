//! The 4 tests of upstream's `test/e2e/apps/cronjob.go`.

use anyhow::{Result, ensure};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use serde_json::{Value, json};
use shoal_harness::name;

use crate::job::endless_job;
use crate::support::{Object, Scene, items, scenarios};

scenarios! {
    Waiting: runs_jobs_side_by_side, starts_nothing_while_suspended, forbids_a_second_job, replaces_the_running_job;
}

/// How many seconds upstream waits for a Job, or for none.
const PATIENCE: u64 = 300;

async fn every_minute(scene: &Scene, policy: &str, suspend: bool) -> Result<Object> {
    let spec = json!({
        "schedule": "*/1 * * * ?", "concurrencyPolicy": policy, "suspend": suspend,
        "jobTemplate": {"spec": endless_job(1, 1)["spec"]},
    });
    scene.all::<CronJob>().within(PATIENCE).create(json!({"metadata": {"name": "tick"}, "spec": spec})).await
}

/// Waits until the status lists `count` Jobs, which must then be all that exist, and be unfinished.
async fn active(scene: &Scene, cron: &Object, count: usize) -> Result<Vec<Value>> {
    let listed = async || {
        let status = cron.get().await?["status"].take();
        ensure!(items(&status["active"]).len() == count, "{status}");
        Ok(())
    };
    cron.collection.until(listed).await?;
    scene.all::<Job>().expect(count, &json!({"status": {"conditions": []}})).await
}

/// Under `Allow`, a second Job starts while the first still runs.
async fn runs_jobs_side_by_side(scene: &Scene) -> Result<()> {
    active(scene, &every_minute(scene, "Allow", false).await?, 2).await.map(drop)
}

/// A suspended CronJob starts no Job for five minutes.
async fn starts_nothing_while_suspended(scene: &Scene) -> Result<()> {
    let mut jobs = scene.all::<Job>().watch().await?;
    let cron = every_minute(scene, "Allow", true).await?;
    jobs.never(PATIENCE, json!({"type": "ADDED"})).await?;
    cron.expect(&json!({"status": {"active": []}})).await.map(drop)
}

/// Under `Forbid`, the first Job stays the only one for five minutes.
async fn forbids_a_second_job(scene: &Scene) -> Result<()> {
    let cron = every_minute(scene, "Forbid", false).await?;
    active(scene, &cron, 1).await?;
    scene.all::<Job>().watch().await?.never(PATIENCE, json!({"type": "ADDED"})).await?;
    active(scene, &cron.within(5), 1).await.map(drop)
}

/// Under `Replace`, the next Job takes the place of the first, and the two never run together.
async fn replaces_the_running_job(scene: &Scene) -> Result<()> {
    let first = active(scene, &every_minute(scene, "Replace", false).await?, 1).await?.remove(0);
    let replaced = |_: &Value, jobs: &[&Value]| {
        let live = Vec::from_iter(jobs.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null()));
        ensure!(live.len() <= 1, "{} Jobs run at once", live.len());
        Ok(live.iter().any(|it| name(it) != name(&first)))
    };
    scene.all::<Job>().within(PATIENCE).watch().await?.follow("another Job", replaced).await.map(drop)
}
