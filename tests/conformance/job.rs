//! 13 of the 14 tests of upstream's `test/e2e/apps/job.go`. The other needs containers that restart.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::batch::v1::Job;
use serde_json::{Value, json};
use shoal_harness::{name, pod_template};
use shoal_sandbox::annotations::{EXIT_AFTER, EXIT_CODE};

use crate::support::{Object, Scene, Watch, expect, fits, owned_by, ready, scenarios, workload};

scenarios! {
    Parallel: gives_each_index_a_hostname, fails_at_a_fatal_exit_code, forgives_evictions, succeeds_with_all_indexes,
        succeeds_with_a_named_index, succeeds_with_enough_indexes, retries_each_index_apart,
        stops_at_too_many_failed_indexes, gives_up_an_index_at_an_exit_code, takes_its_pods_along,
        adopts_and_releases_a_pod, keeps_a_foreign_condition, lives_through_edits;
}

const INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// The type and the reason of the condition that ends a Job.
type End = [&'static str; 2];
const COMPLETE: End = ["Complete", "CompletionsReached"];

/// A Job whose pods run until a scenario ends them.
pub fn endless_job(parallelism: u32, completions: u32) -> Value {
    let mut template = pod_template("work");
    template["metadata"]["annotations"] = json!({EXIT_AFTER: "never"});
    template["spec"]["restartPolicy"] = "Never".into();
    let spec = json!({"parallelism": parallelism, "completions": completions, "template": template});
    json!({"metadata": {"name": "work"}, "spec": spec})
}

/// The same with indexes, and with more fields in its spec.
fn indexed(parallelism: u32, completions: u32, more: Value) -> Value {
    let mut job = endless_job(parallelism, completions);
    job["spec"]["completionMode"] = "Indexed".into();
    for (key, value) in more.as_object().into_iter().flatten() {
        job["spec"][key] = value.clone();
    }
    job
}

fn on_exit_code_one(action: &str) -> Value {
    json!({"rules": [{"action": action, "onExitCodes": {"operator": "In", "values": [1]}}]})
}

fn odd_ones_fail(index: u8) -> u8 {
    index % 2
}

/// Ends each new pod with the exit code for its index, until the Job has the condition `end`. Returns its status.
async fn finish(job: &Object, mut pods: Watch, mut code: impl FnMut(u8) -> u8, end: End) -> Result<Value> {
    let containers = async {
        loop {
            let pod = pods.sees("ADDED", &json!({})).await?;
            let index = pod["metadata"]["annotations"][INDEX].as_str().unwrap_or("0").parse()?;
            let exit = json!({EXIT_AFTER: "200ms", EXIT_CODE: code(index).to_string()});
            pods.collection.named(name(&pod)).steer(exit).await?;
        }
    };
    let ended = json!({"status": {"conditions": [{"type": end[0], "reason": end[1], "status": "True"}]}});
    tokio::select! {
        job = job.wait(&ended) => Ok(job?["status"].take()),
        broken = containers => broken,
    }
}

async fn run(scene: &Scene, job: Value, code: impl FnMut(u8) -> u8, end: End) -> Result<Value> {
    let pods = scene.pods().watch().await?;
    finish(&scene.create::<Job>(job).await?, pods, code, end).await
}

/// Creates a Job, and returns it and one of its two pods once both run.
async fn start(scene: &Scene) -> Result<(Object, Object)> {
    let job = scene.create::<Job>(endless_job(2, 4)).await?;
    Ok((job, scene.pods().named(name(&scene.pods().wait(2, &ready()).await?[0]))))
}

/// An indexed Job completes with one pod for each index, whose hostname ends in that index.
async fn gives_each_index_a_hostname(scene: &Scene) -> Result<()> {
    expect(&run(scene, indexed(2, 4, json!({})), |_| 0, COMPLETE).await?, &json!({"succeeded": 4}))?;
    let pods = scene.pods().expect(4, &json!({"status": {"phase": "Succeeded"}})).await?;
    let spec = |index| json!({"hostname": format!("work-{index}")});
    let pod = |index| json!({"metadata": {"annotations": {INDEX: index}}, "spec": spec(index)});
    expect(&pods.into(), &["0", "1", "2", "3"].map(pod).into())
}

/// One exit code that matches `FailJob` fails the Job, long before its back-off limit.
async fn fails_at_a_fatal_exit_code(scene: &Scene) -> Result<()> {
    let (mut job, mut next_code) = (endless_job(2, 4), 1);
    job["spec"]["podFailurePolicy"] = on_exit_code_one("FailJob");
    run(scene, job, |_| std::mem::take(&mut next_code), ["Failed", "PodFailurePolicy"]).await.map(drop)
}

/// Three evictions that the policy ignores do not count against a back-off limit of two.
async fn forgives_evictions(scene: &Scene) -> Result<()> {
    let rule =
        json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
    let job = indexed(3, 3, json!({"backoffLimit": 2, "podFailurePolicy": {"rules": [rule]}}));
    let job = scene.create::<Job>(job).await?;
    job.wait(&json!({"status": {"ready": 3}})).await?;
    let (pods, successors) = (scene.pods().expect(3, &ready()).await?, scene.pods().watch().await?);
    let evict = async |pod: &Value| {
        let pod = scene.pods().named(name(pod));
        pod.evict().await?;
        pod.gone().await
    };
    try_join_all(pods.iter().map(&evict)).await?;
    expect(&finish(&job, successors, |_| 0, COMPLETE).await?, &json!({"succeeded": 3, "failed": 0}))
}

/// Runs a Job until its success policy is met. It must then have this status, and no pod left running.
async fn succeeds(scene: &Scene, indexes: u32, rule: Value, code: fn(u8) -> u8, wanted: Value) -> Result<()> {
    let job = indexed(2, indexes, json!({"successPolicy": {"rules": [rule]}}));
    let status = run(scene, job, code, ["Complete", "SuccessPolicy"]).await?;
    let met = json!({"type": "SuccessCriteriaMet", "reason": "SuccessPolicy", "status": "True"});
    expect(&status, &json!({"conditions": [met], "active": 0}))?;
    // Unlike the other counts, these two must be written even when they are zero.
    ensure!(status["ready"] == 0 && status["terminating"] == 0, "{status}");
    expect(&status, &wanted)
}

/// A success policy that asks for all indexes is met when they have all succeeded.
async fn succeeds_with_all_indexes(scene: &Scene) -> Result<()> {
    succeeds(scene, 2, json!({"succeededCount": 2}), |_| 0, json!({"succeeded": 2, "failed": 0})).await
}

/// A success policy that names index 0 ends the Job with that index alone.
async fn succeeds_with_a_named_index(scene: &Scene) -> Result<()> {
    let wanted = json!({"succeeded": 1, "completedIndexes": "0"});
    succeeds(scene, 5, json!({"succeededIndexes": "0"}), odd_ones_fail, wanted).await
}

/// A success policy that asks for any one index ends the Job with the first.
async fn succeeds_with_enough_indexes(scene: &Scene) -> Result<()> {
    let wanted = json!({"succeeded": 1, "completedIndexes": "0"});
    succeeds(scene, 5, json!({"succeededCount": 1}), odd_ones_fail, wanted).await
}

/// With a back-off limit for each index, failing indexes get one retry each, and the others still run.
async fn retries_each_index_apart(scene: &Scene) -> Result<()> {
    let job = indexed(2, 4, json!({"backoffLimitPerIndex": 1}));
    let status = run(scene, job, odd_ones_fail, ["Failed", "FailedIndexes"]).await?;
    expect(&status, &json!({"failedIndexes": "1,3", "completedIndexes": "0,2", "failed": 4, "succeeded": 2}))
}

/// A Job that allows no failed index ends with the first, and starts no other.
async fn stops_at_too_many_failed_indexes(scene: &Scene) -> Result<()> {
    let job = indexed(1, 4, json!({"backoffLimitPerIndex": 0, "maxFailedIndexes": 0}));
    let status = run(scene, job, |_| 1, ["Failed", "MaxFailedIndexesExceeded"]).await?;
    expect(&status, &json!({"failedIndexes": "0", "failed": 1}))
}

/// An exit code that matches `FailIndex` fails the index without the retry that it has left.
async fn gives_up_an_index_at_an_exit_code(scene: &Scene) -> Result<()> {
    let job =
        indexed(2, 2, json!({"backoffLimitPerIndex": 1, "podFailurePolicy": on_exit_code_one("FailIndex")}));
    let status = run(scene, job, odd_ones_fail, ["Failed", "FailedIndexes"]).await?;
    expect(&status, &json!({"failedIndexes": "1", "completedIndexes": "0", "failed": 1, "succeeded": 1}))
}

/// Deleting a running Job removes it and its pods.
async fn takes_its_pods_along(scene: &Scene) -> Result<()> {
    let (job, _) = start(scene).await?;
    job.delete_with(json!({"propagationPolicy": "Background"})).await?;
    scene.pods().emptied().await?;
    job.collection.expect_listed(0).await
}

/// A Job takes back a pod that has lost its owner, and lets go of one that has lost its labels.
async fn adopts_and_releases_a_pod(scene: &Scene) -> Result<()> {
    let (job, pod) = start(scene).await?;
    pod.merge(&json!({"metadata": {"ownerReferences": null}})).await?;
    pod.wait(&owned_by(&job.get().await?)).await?;
    workload::releases(&pod).await
}

/// A condition that a client patches into a running Job's status is still there for it to update.
async fn keeps_a_foreign_condition(scene: &Scene) -> Result<()> {
    let status = start(scene).await?.0.part("status");
    let own = |time| json!([{"type": "Custom", "status": "True", "lastTransitionTime": time}]);
    let (first, second) = (own("2025-01-01T00:00:00Z"), own("2025-01-02T00:00:00Z"));
    let patch = json!({"metadata": {"annotations": {"patched": "yes"}}, "status": {"conditions": first}});
    expect(&status.merge(&patch).await?, &patch)?;
    let edit = |job: &mut Value| {
        // If the controller has dropped the condition, the update must not bring it back.
        if fits(job, &patch) {
            job["status"]["conditions"] = second.clone();
        }
    };
    expect(&status.update(edit).await?["status"]["conditions"], &second)
}

/// A suspended Job can be patched, is resumed by an update, completes, and goes with its collection.
async fn lives_through_edits(scene: &Scene) -> Result<()> {
    let (jobs, mut job) = (scene.all::<Job>(), endless_job(2, 4));
    let (mut watch, pods) = (jobs.watch().await?, scene.pods().watch().await?);
    job["spec"]["suspend"] = true.into();
    let job = jobs.create(job).await?;
    watch.sees("MODIFIED", &workload::takes_a_label(&job).await?).await?;
    job.update(|it| it["spec"]["suspend"] = false.into()).await?;
    watch.sees("MODIFIED", &json!({"spec": {"suspend": false}})).await?;
    jobs.expect_listed(1).await?;
    expect(&finish(&job, pods, |_| 0, COMPLETE).await?, &json!({"succeeded": 4}))?;
    jobs.delete_created(json!({"propagationPolicy": "Background"})).await?;
    watch.sees("DELETED", &json!({})).await?;
    jobs.expect_listed(0).await
}
