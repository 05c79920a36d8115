use anyhow::{Result, ensure};
use http::Method;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::{pod_template, until};

use crate::batch::{ENDLESS, end_pod, job, reaches, running_pod};
use crate::differential::{Scenario, Side};

const HELD: (&str, &str) = ("hold-termination", "true");

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("job-completion", completion),
        Scenario::new("job-failure", failure),
        Scenario::new("job-per-index", per_index),
        Scenario::new("job-success-policy", success_policy),
        Scenario::new("job-suspend", suspend),
        Scenario::new("job-replacement", replacement),
        Scenario::new("job-elastic", elastic),
        Scenario::new("job-ownership", ownership),
    ]
}

fn indexed(count: u32, mut spec: Value) -> Value {
    (spec["completions"], spec["parallelism"]) = (count.into(), count.into());
    spec["completionMode"] = "Indexed".into();
    spec
}

fn on_exit(action: &str, code: u8) -> Value {
    json!({"action": action, "onExitCodes": {"operator": "In", "values": [code]}})
}

async fn create(side: &Side<'_>, jobs: &[Value]) -> Result<()> {
    for job in jobs {
        side.create::<Job>(side.ns, job).await?;
    }
    Ok(())
}

async fn status(side: &Side<'_>, job: &str, field: &str, value: impl Into<Value>) -> Result<()> {
    side.wait_for::<Job>(side.ns, job, &format!("/status/{field}"), value).await.map(drop)
}

async fn edit(side: &Side<'_>, job: &str, spec: Value) -> Result<()> {
    side.patch::<Job>(side.ns, job, &json!({"spec": spec})).await.map(drop)
}

async fn let_go(side: &Side<'_>, pod: &str) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {"sandbox.shoal.dev/hold-termination": null}}});
    side.patch::<Pod>(side.ns, pod, &patch).await.map(drop)
}

async fn completion(side: &Side<'_>) -> Result<()> {
    let long = "l".repeat(60);
    let mut shards = job(&long, indexed(3, json!({})), &[]);
    let own = json!({"name": "own", "image": "a", "env": [{"name": "JOB_COMPLETION_INDEX", "value": "7"}]});
    shards["spec"]["template"]["spec"]["initContainers"] = json!([own, {"name": "plain", "image": "a"}]);
    let jobs = [
        job("delegated", json!({"managedBy": "example.com/queue"}), &[]),
        job("fixed", json!({"completions": 3, "parallelism": 2}), &[]),
        job("empty", json!({"completions": 0}), &[]),
        job("fleeting", json!({"ttlSecondsAfterFinished": 1}), &[]),
        job("queue", json!({"parallelism": 2}), &[ENDLESS]),
        shards,
    ];
    create(side, &jobs).await?;
    for name in ["fixed", "empty", &long] {
        reaches(side, side.ns, name, "Complete", "CompletionsReached").await?;
    }
    side.wait_gone::<Job>(side.ns, "fleeting").await?;
    end_pod(side, side.ns, "queue", None, 0).await?;
    status(side, "queue", "succeeded", 1).await?;
    side.checkpoint("a work queue drains").await?;
    end_pod(side, side.ns, "queue", None, 1).await?;
    reaches(side, side.ns, "queue", "Complete", "CompletionsReached").await.map(drop)
}

async fn failure(side: &Side<'_>) -> Result<()> {
    let mut restarting = job("restarting", json!({"backoffLimit": 2}), &[ENDLESS, ("restarts", "2")]);
    restarting["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure".into();
    let policy = |rules: Value| json!({"parallelism": 2, "podFailurePolicy": {"rules": rules}});
    let by_condition =
        json!({"action": "FailJob", "onPodConditions": [{"type": "Ready", "status": "False"}]});
    let jobs = [
        job("retried", json!({"backoffLimit": 1}), &[("exit-code", "1")]),
        job("slow", json!({"parallelism": 2}), &[ENDLESS]),
        job("by-code", policy(json!([on_exit("Ignore", 3), on_exit("FailJob", 42)])), &[ENDLESS]),
        job("by-condition", policy(json!([by_condition])), &[ENDLESS]),
        restarting,
    ];
    create(side, &jobs).await?;
    for name in ["slow", "by-code", "by-condition"] {
        status(side, name, "ready", 2).await?;
    }
    edit(side, "slow", json!({"activeDeadlineSeconds": 1})).await?;
    end_pod(side, side.ns, "by-code", None, 42).await?;
    end_pod(side, side.ns, "by-condition", None, 1).await?;
    for (name, reason) in [
        ("retried", "BackoffLimitExceeded"),
        ("restarting", "BackoffLimitExceeded"),
        ("slow", "DeadlineExceeded"),
        ("by-code", "PodFailurePolicy"),
        ("by-condition", "PodFailurePolicy"),
    ] {
        reaches(side, side.ns, name, "Failed", reason).await?;
    }
    Ok(())
}

async fn per_index(side: &Side<'_>) -> Result<()> {
    let rules = json!({"rules": [on_exit("Ignore", 3), on_exit("FailIndex", 42)]});
    let jobs = [
        job("each", indexed(3, json!({"backoffLimitPerIndex": 1, "podFailurePolicy": rules})), &[ENDLESS]),
        job("few", indexed(2, json!({"backoffLimitPerIndex": 0, "maxFailedIndexes": 0})), &[ENDLESS]),
    ];
    create(side, &jobs).await?;
    status(side, "few", "ready", 2).await?;
    end_pod(side, side.ns, "few", Some(1), 1).await?;
    for (index, code) in [(0, 1), (1, 42), (2, 3)] {
        end_pod(side, side.ns, "each", Some(index), code).await?;
    }
    reaches(side, side.ns, "few", "Failed", "MaxFailedIndexesExceeded").await?;
    for index in [0, 2] {
        running_pod(side, side.ns, "each", Some(index)).await?;
    }
    side.checkpoint("second tries").await?;
    end_pod(side, side.ns, "each", Some(0), 1).await?;
    end_pod(side, side.ns, "each", Some(2), 0).await?;
    reaches(side, side.ns, "each", "Failed", "FailedIndexes").await.map(drop)
}

async fn success_policy(side: &Side<'_>) -> Result<()> {
    let rules = json!([{"succeededIndexes": "0"}, {"succeededIndexes": "1,2", "succeededCount": 1}]);
    create(side, &[job("any", indexed(3, json!({"successPolicy": {"rules": rules}})), &[ENDLESS, HELD])])
        .await?;
    status(side, "any", "ready", 3).await?;
    let others = [
        running_pod(side, side.ns, "any", Some(0)).await?,
        running_pod(side, side.ns, "any", Some(1)).await?,
    ];
    end_pod(side, side.ns, "any", Some(2), 0).await?;
    status(side, "any", "terminating", 2).await?;
    side.checkpoint("the others terminate").await?;
    for pod in others {
        let_go(side, &pod).await?;
    }
    reaches(side, side.ns, "any", "Complete", "SuccessPolicy").await.map(drop)
}

async fn suspend(side: &Side<'_>) -> Result<()> {
    create(side, &[job("nap", json!({"suspend": true, "parallelism": 2, "completions": 2}), &[ENDLESS])])
        .await?;
    for round in ["first", "second"] {
        reaches(side, side.ns, "nap", "Suspended", "JobSuspended").await?;
        side.checkpoint(&format!("the {round} suspension")).await?;
        edit(side, "nap", json!({"suspend": false})).await?;
        status(side, "nap", "ready", 2).await?;
        edit(
            side,
            "nap",
            if round == "first" { json!({"suspend": true}) } else { json!({"parallelism": 1}) },
        )
        .await?;
    }
    status(side, "nap", "ready", 1).await
}

async fn replacement(side: &Side<'_>) -> Result<()> {
    let mut deleted = Vec::new();
    for (name, policy) in [("patient", "Failed"), ("eager", "TerminatingOrFailed")] {
        create(side, &[job(name, json!({"podReplacementPolicy": policy}), &[ENDLESS, HELD])]).await?;
        let pod = running_pod(side, side.ns, name, None).await?;
        side.delete::<Pod>(side.ns, &pod).await?;
        status(side, name, "terminating", 1).await?;
        deleted.push(pod);
    }
    status(side, "eager", "ready", 1).await?;
    side.checkpoint("only one is replaced").await?;
    for pod in deleted {
        let_go(side, &pod).await?;
    }
    status(side, "patient", "ready", 1).await
}

async fn elastic(side: &Side<'_>) -> Result<()> {
    create(side, &[job("flex", indexed(4, json!({})), &[ENDLESS])]).await?;
    for index in [0, 3] {
        end_pod(side, side.ns, "flex", Some(index), 0).await?;
    }
    status(side, "flex", "completedIndexes", "0,3").await?;
    edit(side, "flex", indexed(2, json!({}))).await?;
    status(side, "flex", "completedIndexes", "0").await?;
    side.checkpoint("shrunk").await?;
    edit(side, "flex", indexed(4, json!({}))).await?;
    status(side, "flex", "ready", 3).await
}

async fn ownership(side: &Side<'_>) -> Result<()> {
    let mut stray = pod_template("host");
    stray["metadata"]["name"] = "stray".into();
    side.create::<Pod>(side.ns, &stray).await?;
    side.wait_for::<Pod>(side.ns, "stray", "/status/phase", "Running").await?;
    let manual = json!({"manualSelector": true, "selector": {"matchLabels": {"app": "host"}}});
    for (name, spec) in [("host", manual), ("left", json!({})), ("doomed", json!({}))] {
        create(side, &[job(name, spec, &[ENDLESS])]).await?;
        status(side, name, "ready", 1).await?;
    }
    side.checkpoint("adopted").await?;

    side.patch::<Pod>(side.ns, "stray", &json!({"metadata": {"labels": {"app": "other"}}})).await?;
    for (name, policy) in [("left", "Orphan"), ("doomed", "Background")] {
        let path = format!("/apis/batch/v1/namespaces/{}/jobs/{name}", side.ns);
        side.request(Method::DELETE, &path, Some(&json!({"propagationPolicy": policy}))).await?;
    }
    running_pod(side, side.ns, "host", None).await?;
    until("only the new pod to be tracked", async || {
        let pods = side.list::<Pod>(side.ns, "").await?;
        let tracked = pods.iter().filter(|pod| pod["metadata"]["finalizers"].is_array()).count();
        ensure!((tracked, pods.len()) == (1, 3), "{tracked} of {}", pods.len());
        Ok(())
    })
    .await
}
