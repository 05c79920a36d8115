use anyhow::Result;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use serde_json::json;
use shoal_harness::name;

use crate::batch::{ENDLESS, back_date, cron_job, daily, end_pod, hours_before, reaches};
use crate::differential::{Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    // Both sides go by one reading of the clock.
    let now = Timestamp::now();
    vec![
        Scenario::new("cron-job-concurrency", async move |side| concurrency(side, now).await),
        Scenario::new("cron-job-history", async move |side| history(side, now).await),
        Scenario::new("cron-job-schedules", async move |side| schedules(side, now).await),
    ]
}

/// Brings on a start at `time`, which is in the past. An edit of the schedule alone starts nothing.
async fn reschedule(side: &Side<'_>, cron: &str, time: Timestamp) -> Result<()> {
    side.patch::<CronJob>(side.ns, cron, &json!({"spec": {"schedule": daily(time, Offset::UTC)}})).await?;
    back_date(side, side.ns, cron, time - SignedDuration::from_mins(1)).await
}

async fn started(side: &Side<'_>, cron: &str, time: Timestamp) -> Result<String> {
    side.wait_for::<CronJob>(side.ns, cron, "/status/lastScheduleTime", time.to_string()).await?;
    Ok(format!("{cron}-{}", time.as_second() / 60))
}

async fn concurrency(side: &Side<'_>, now: Timestamp) -> Result<()> {
    let (first, second) = (hours_before(now, 3), hours_before(now, 2));
    for (name, policy) in [("allow", "Allow"), ("forbid", "Forbid"), ("replace", "Replace")] {
        let spec = json!({"schedule": daily(first, Offset::UTC), "concurrencyPolicy": policy});
        side.create::<CronJob>(side.ns, &cron_job(name, spec, &[ENDLESS])).await?;
        back_date(side, side.ns, name, hours_before(now, 4)).await?;
        let job = started(side, name, first).await?;
        side.wait_for::<Job>(side.ns, &job, "/status/ready", 1).await?;
        reschedule(side, name, second).await?;
    }
    for name in ["allow", "replace"] {
        let job = started(side, name, second).await?;
        side.wait_for::<Job>(side.ns, &job, "/status/ready", 1).await?;
    }
    side.wait_for_event(side.ns, "forbid", "JobAlreadyActive").await?;
    side.checkpoint("the second start").await?;
    end_pod(side, side.ns, "forbid", None, 0).await?;
    let job = started(side, "forbid", second).await?;
    side.wait_for::<Job>(side.ns, &job, "/status/ready", 1).await.map(drop)
}

async fn history(side: &Side<'_>, now: Timestamp) -> Result<()> {
    let spec = json!({
        "schedule": daily(hours_before(now, 6), Offset::UTC),
        "successfulJobsHistoryLimit": 1, "failedJobsHistoryLimit": 0,
    });
    side.create::<CronJob>(side.ns, &cron_job("report", spec, &[ENDLESS])).await?;
    let mut jobs = Vec::new();
    for (hours, code) in [(4, 0), (3, 1), (2, 0)] {
        reschedule(side, "report", hours_before(now, hours)).await?;
        jobs.push(started(side, "report", hours_before(now, hours)).await?);
        end_pod(side, side.ns, "report", None, code).await?;
        side.wait_for::<CronJob>(side.ns, "report", "/status/active", json!(null)).await?;
    }
    for job in &jobs[..2] {
        side.wait_gone::<Job>(side.ns, job).await?;
    }
    reaches(side, side.ns, &jobs[2], "Complete", "CompletionsReached").await.map(drop)
}

async fn schedules(side: &Side<'_>, now: Timestamp) -> Result<()> {
    let start = hours_before(now, 2);
    let local = Offset::UTC.to_datetime(start);
    let weekday = local.strftime("%a");
    let other_day = (local.day() + 13) % 28 + 1;
    let (minute, hour) = (local.minute(), local.hour());
    let runs = [
        (
            "zoned",
            json!({"schedule": daily(start, Offset::from_seconds(19_800)?), "timeZone": "Asia/Kolkata"}),
        ),
        ("either-day", json!({"schedule": format!("{minute} {hour} {other_day} ? {weekday}")})),
        ("every", json!({"schedule": "@every 1.5h90m"})),
        ("in-time", json!({"schedule": daily(start, Offset::UTC), "startingDeadlineSeconds": 36_000})),
    ];
    let rests = [
        ("paused", json!({"schedule": "* * * * *", "suspend": true})),
        ("never", json!({"schedule": "0 0 30 2 *"})),
        ("other-day", json!({"schedule": format!("{minute} {hour} {other_day} * *")})),
        ("too-late", json!({"schedule": daily(start, Offset::UTC), "startingDeadlineSeconds": 60})),
    ];
    for (cron, spec) in rests.iter().chain(&runs) {
        side.create::<CronJob>(side.ns, &cron_job(cron, spec.clone(), &[ENDLESS])).await?;
        back_date(side, side.ns, cron, hours_before(start, 3)).await?;
    }
    for (cron, _) in &runs {
        let job = started(side, cron, start).await?;
        let job = side.wait_for::<Job>(side.ns, &job, "/status/ready", 1).await?;
        let scheduled =
            job["metadata"]["annotations"]["batch.kubernetes.io/cronjob-scheduled-timestamp"].to_string();
        // In pieces, or they would be masked as a time and a generated name.
        side.note(cron, json!([scheduled.split('T').collect::<Vec<_>>(), name(&job).rsplit('-').next()]));
    }
    side.wait_for_event(side.ns, "never", "InvalidSchedule").await.map(drop)
}
