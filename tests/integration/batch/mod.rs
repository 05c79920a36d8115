//! Jobs and CronJobs. The differential scenarios cover each policy, and share these fixtures.

mod cron_job;
mod job;

use anyhow::{Context, Result};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, pod_template, until};

/// Keeps a pod running until [`end_pod`].
pub const ENDLESS: (&str, &str) = ("exit-after", "never");

/// A Job with that `spec`, whose pods carry these annotations of the sandbox.
pub fn job(name: &str, mut spec: Value, script: &[(&str, &str)]) -> Value {
    spec["template"] = pod_template(name);
    spec["template"]["spec"]["restartPolicy"] = "Never".into();
    for (key, value) in script {
        spec["template"]["metadata"]["annotations"][format!("sandbox.shoal.dev/{key}")] = (*value).into();
    }
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

/// A CronJob with that `spec`, in UTC unless it says otherwise.
pub fn cron_job(name: &str, mut spec: Value, script: &[(&str, &str)]) -> Value {
    spec["jobTemplate"] = json!({
        "metadata": {"labels": {"app": name}, "annotations": {"note": "<kept>"}},
        "spec": job(name, json!({"backoffLimit": 0}), script)["spec"],
    });
    if spec["timeZone"].is_null() {
        spec["timeZone"] = "Etc/UTC".into();
    }
    json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": name}, "spec": spec})
}

/// The whole minute so many hours before `now`.
pub fn hours_before(now: Timestamp, hours: i64) -> Timestamp {
    now - SignedDuration::new(hours * 3600 + now.as_second() % 60, now.subsec_nanosecond())
}

/// The schedule that starts at that time of each day.
pub fn daily(time: Timestamp, offset: Offset) -> String {
    offset.to_datetime(time).strftime("%M %H * * *").to_string()
}

/// Makes a CronJob believe that it last started at `time`.
pub async fn back_date(cluster: &Cluster, ns: &str, cron: &str, time: Timestamp) -> Result<()> {
    let patch = json!({"status": {"lastScheduleTime": time}});
    cluster.patch::<CronJob>(ns, &format!("{cron}/status"), &patch).await.map(drop)
}

/// Waits for a running pod of a Job, with that index if one is given, and returns its name.
pub async fn running_pod(cluster: &Cluster, ns: &str, job: &str, index: Option<u32>) -> Result<String> {
    let index = index.map(|index| format!(",batch.kubernetes.io/job-completion-index={index}"));
    let selector = format!("app={job}{}", index.unwrap_or_default());
    until(&format!("a running pod with {selector}"), async || {
        let pods = cluster.list::<Pod>(ns, &selector).await?;
        let is_running = |pod: &&Value| {
            pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
        };
        Ok(name(pods.iter().find(is_running).context("there is none")?).to_owned())
    })
    .await
}

/// Makes such a pod exit with `code`, and waits until it has.
pub async fn end_pod(cluster: &Cluster, ns: &str, job: &str, index: Option<u32>, code: u8) -> Result<()> {
    let pod = running_pod(cluster, ns, job, index).await?;
    let script =
        json!({"sandbox.shoal.dev/exit-after": "0s", "sandbox.shoal.dev/exit-code": code.to_string()});
    cluster.patch::<Pod>(ns, &pod, &json!({"metadata": {"annotations": script}})).await?;
    let phase = if code == 0 { "Succeeded" } else { "Failed" };
    cluster.wait_for::<Pod>(ns, &pod, "/status/phase", phase).await.map(drop)
}

/// Waits until a Job has a true condition of that type and reason, and returns the Job.
pub async fn reaches(cluster: &Cluster, ns: &str, job: &str, kind: &str, reason: &str) -> Result<Value> {
    until(&format!("Job {job} to be {kind} for {reason}"), async || {
        let job = cluster.get::<Job>(ns, job).await?;
        let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
        let found =
            conditions.any(|it| it["type"] == kind && it["reason"] == reason && it["status"] == "True");
        anyhow::ensure!(found, "{}", job["status"]);
        Ok(job)
    })
    .await
}
