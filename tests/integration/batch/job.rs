use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Pod, ResourceQuota};
use serde_json::{Value, json};
use shoal_harness::{Cluster, pod_template, until};
use shoal_sandbox::{Release, Signal};

use super::{ENDLESS, end_pod, job, reaches, running_pod};

const TRACKING: &str = "batch.kubernetes.io/job-tracking";

#[tokio::test]
async fn two_hundred_completions_count_exactly_while_owners_stop_and_die() -> Result<()> {
    let (ns, cluster) = ("default", Cluster::start().await?);
    let spec = json!({"completions": 200, "parallelism": 12, "backoffLimit": 0});
    cluster.create::<Job>(ns, &job("count", spec, &[])).await?;

    let counted = async || -> Result<u64> {
        Ok(cluster.get::<Job>(ns, "count").await?["status"]["succeeded"].as_u64().unwrap_or(0))
    };
    let mut seen = 0;
    for (round, signal) in [Signal::Kill, Signal::Term].into_iter().cycle().enumerate() {
        // Progress shows that the key has a live owner, and that it is busy when the signal lands.
        seen = until("more completions", async || {
            let now = counted().await?;
            ensure!(now >= (seen + 30).min(200), "{now}");
            Ok(now)
        })
        .await?;
        if seen >= 200 {
            break;
        }
        cluster.owner("batch", "Job", ns, "count").await?.stop(signal).await?;
        cluster.start_replica(&format!("successor-{round}"), &[])?;
        seen = counted().await?;
    }

    let status = reaches(&cluster, ns, "count", "Complete", "CompletionsReached").await?["status"].take();
    assert_eq!((&status["succeeded"], &status["failed"]), (&json!(200), &Value::Null));
    let pods = cluster.list::<Pod>(ns, "app=count").await?;
    let done =
        |pod: &&Value| pod["status"]["phase"] == "Succeeded" && pod["metadata"]["finalizers"].is_null();
    assert_eq!((pods.iter().filter(done).count(), pods.len()), (200, 200));
    let mut writers: Vec<_> =
        cluster.writes()?.into_iter().filter(|(_, it)| it.object.name == "count").collect();
    writers.dedup_by(|(a, _), (b, _)| a.replica == b.replica);
    assert!(writers.len() >= 3, "the key hardly moved: {writers:?}");
    Ok(())
}

#[tokio::test]
async fn jobs_in_trouble() -> Result<()> {
    // 1.31 drops `managedBy` by default.
    let cluster =
        Cluster::bare(Cluster::sandbox().api_server_arg("--feature-gates=JobManagedBy=true")).await?;
    cluster.start_ring(3, &[]).await?;
    tokio::try_join!(
        an_absurd_job_under_a_quota_says_why_and_goes_on(&cluster, "absurd"),
        pods_that_no_job_will_count_lose_the_finalizer(&cluster, "orphans"),
        the_deadline_restarts_on_resumption(&cluster, "resumed"),
        a_ttl_can_be_shortened(&cluster, "ttl"),
        a_job_with_a_limit_per_index_lets_its_namespace_go(&cluster, "per-index"),
    )?;
    back_off_outlasts_the_owner(&cluster, "back-off").await?;
    a_success_before_the_deadline_counts_when_it_is_seen_after(&cluster, "unseen").await?;
    let writes = cluster.writes()?;
    let invalid: Vec<_> =
        writes.iter().filter(|(_, it)| it.code == 422 && it.object.resource == "jobs").collect();
    // 1.31 is among the API servers that refuse a resumed Job its new `startTime`.
    let expected = usize::from(cluster.release() == Release::V1_31);
    assert!(
        invalid.len() == expected && invalid.iter().all(|(_, it)| it.object.name == "nap"),
        "{invalid:?}"
    );
    Ok(())
}

async fn an_absurd_job_under_a_quota_says_why_and_goes_on(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let hard = |pods: &str| json!({"hard": {"pods": pods}});
    cluster.create::<ResourceQuota>(ns, &json!({"metadata": {"name": "q"}, "spec": hard("2")})).await?;
    let status = json!({"status": {"hard": {"pods": "2"}, "used": {"pods": "0"}}});
    cluster.patch::<ResourceQuota>(ns, "q/status", &status).await?;

    let spec = json!({"parallelism": i32::MAX, "completions": i32::MAX});
    cluster.create::<Job>(ns, &job("huge", spec, &[ENDLESS])).await?;
    let message = cluster.wait_for_event(ns, "huge", "FailedCreate").await?;
    assert!(message.contains("quota"), "{message}");
    cluster.wait_for::<Job>(ns, "huge", "/status/ready", 2).await?;
    end_pod(cluster, ns, "huge", None, 0).await?;
    cluster.wait_for::<Job>(ns, "huge", "/status/succeeded", 1).await.map(drop)
}

async fn pods_that_no_job_will_count_lose_the_finalizer(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let elsewhere = json!({"managedBy": "example.com/queue"});
    let delegated = cluster.create::<Job>(ns, &job("delegated", elsewhere, &[])).await?;
    let owner = |name: &str, uid: &Value| json!([{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid, "controller": true}]);
    let pods = [
        ("theirs", owner("delegated", &delegated["metadata"]["uid"])),
        ("ownerless", json!([])),
        ("of-a-lost-job", owner("lost", &json!("1"))),
        ("of-a-namesake", owner("delegated", &json!("2"))),
    ];
    for (name, owners) in &pods {
        let mut pod = pod_template(name);
        // The second finalizer keeps it from the garbage collector.
        pod["metadata"] =
            json!({"name": name, "ownerReferences": owners, "finalizers": [TRACKING, "example.com/a"]});
        cluster.create::<Pod>(ns, &pod).await?;
    }
    for (name, _) in &pods[1..] {
        cluster.wait_for::<Pod>(ns, name, "/metadata/finalizers", json!(["example.com/a"])).await?;
    }
    let touched =
        |name: &str| Ok::<_, anyhow::Error>(cluster.writes()?.iter().any(|(_, it)| it.object.name == name));
    assert!(!touched("theirs")? && !touched("delegated")?);
    Ok(())
}

async fn the_deadline_restarts_on_resumption(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let spec = json!({"suspend": true, "activeDeadlineSeconds": 3600});
    cluster.create::<Job>(ns, &job("nap", spec, &[])).await?;
    reaches(cluster, ns, "nap", "Suspended", "JobSuspended").await?;
    cluster.patch::<Job>(ns, "nap/status", &json!({"status": {"startTime": "2020-01-01T00:00:00Z"}})).await?;
    cluster.patch::<Job>(ns, "nap", &json!({"spec": {"suspend": false}})).await?;
    reaches(cluster, ns, "nap", "Complete", "CompletionsReached").await?;

    cluster.create::<Job>(ns, &job("empty", json!({"suspend": true, "completions": 0}), &[])).await?;
    reaches(cluster, ns, "empty", "Complete", "CompletionsReached").await.map(drop)
}

async fn a_ttl_can_be_shortened(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    for name in ["kept", "short"] {
        cluster.create::<Job>(ns, &job(name, json!({"ttlSecondsAfterFinished": i32::MAX}), &[])).await?;
        reaches(cluster, ns, name, "Complete", "CompletionsReached").await?;
    }
    cluster.patch::<Job>(ns, "short", &json!({"spec": {"ttlSecondsAfterFinished": 2}})).await?;
    cluster.wait_gone::<Job>(ns, "short").await?;
    assert!(cluster.list::<Pod>(ns, "app=short").await?.is_empty());
    assert!(cluster.get::<Job>(ns, "kept").await?["metadata"]["deletionTimestamp"].is_null());
    Ok(())
}

async fn back_off_outlasts_the_owner(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<Job>(ns, &job("flaky", json!({}), &[ENDLESS])).await?;
    let first = running_pod(cluster, ns, "flaky", None).await?;
    end_pod(cluster, ns, "flaky", None, 1).await?;
    cluster.wait_for::<Job>(ns, "flaky", "/status/failed", 1).await?;
    cluster.owner("batch", "Job", ns, "flaky").await?.stop(Signal::Term).await?;

    let second = running_pod(cluster, ns, "flaky", None).await?;
    let time = async |pod: &str, pointer: &str| -> Result<Timestamp> {
        let pod = cluster.get::<Pod>(ns, pod).await?;
        Ok(pod.pointer(pointer).and_then(Value::as_str).unwrap_or_default().parse()?)
    };
    let failed = time(&first, "/status/containerStatuses/0/state/terminated/finishedAt").await?;
    let replaced = time(&second, "/metadata/creationTimestamp").await?;
    assert!(replaced.duration_since(failed).as_secs() >= 10, "failed at {failed}, replaced at {replaced}");
    Ok(())
}

async fn a_job_with_a_limit_per_index_lets_its_namespace_go(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let spec =
        json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimitPerIndex": 1});
    cluster.create::<Job>(ns, &job("shards", spec, &[ENDLESS])).await?;
    cluster.wait_for::<Job>(ns, "shards", "/status/ready", 2).await?;
    cluster.delete::<Namespace>("", ns).await?;
    cluster.wait_gone::<Namespace>("", ns).await
}

async fn a_success_before_the_deadline_counts_when_it_is_seen_after(
    cluster: &Cluster,
    ns: &str,
) -> Result<()> {
    let time = |value: &Value| value.as_str().unwrap_or_default().parse::<Timestamp>();
    cluster.namespace(ns).await?;
    cluster.create::<Job>(ns, &job("quick", json!({}), &[ENDLESS])).await?;
    let start =
        time(&cluster.wait_for::<Job>(ns, "quick", "/status/ready", 1).await?["status"]["startTime"])?;
    let pod = running_pod(cluster, ns, "quick", None).await?;
    cluster.stop_ring().await?;
    end_pod(cluster, ns, "quick", None, 0).await?;

    // The deadline is set afterwards, so that no machine is too slow to meet it.
    let status = cluster.get::<Pod>(ns, &pod).await?["status"].take();
    let ended = time(&status["containerStatuses"][0]["state"]["terminated"]["finishedAt"])?;
    let deadline = ended + SignedDuration::from_secs(1);
    let limit = json!({"spec": {"activeDeadlineSeconds": deadline.duration_since(start).as_secs()}});
    cluster.patch::<Job>(ns, "quick", &limit).await?;
    until("the deadline to pass", async || {
        ensure!(Timestamp::now() > deadline);
        Ok(())
    })
    .await?;
    cluster.start_ring(1, &[]).await?;
    reaches(cluster, ns, "quick", "Complete", "CompletionsReached").await.map(drop)
}
