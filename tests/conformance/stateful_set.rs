//! The 8 tests of upstream's `test/e2e/apps/statefulset.go`.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::StatefulSet;
use serde_json::{Value, json};
use shoal_harness::stateful_set;
use shoal_sandbox::annotations::{PENDING, READY};

use crate::support::{NEW, OLD, Object, Scene, expect, ready, running, scenarios, template, workload};

scenarios! {
    Parallel: scales_in_order_and_halts_when_unready, scales_in_parallel_even_when_unready, rolls_forward_and_back,
        rolls_down_to_its_partition, recreates_a_rejected_pod, has_a_scale, follows_a_patch_and_goes,
        takes_foreign_conditions;
}

const PODS: [&str; 3] = ["db-0", "db-1", "db-2"];
const PODS_REVERSED: [&str; 3] = ["db-2", "db-1", "db-0"];

/// Creates a StatefulSet, and returns it and its revision once all its pods are ready.
async fn start(scene: &Scene, replicas: u32, policy: &str) -> Result<(Object, Value)> {
    let mut set = stateful_set("db", replicas);
    set["spec"]["podManagementPolicy"] = policy.into();
    let set = scene.create::<StatefulSet>(set).await?;
    let mut status = set.reports(json!({"readyReplicas": replicas})).await?["status"].take();
    expect(&status, &json!({"currentRevision": status["updateRevision"]}))?;
    Ok((set, status["updateRevision"].take()))
}

/// Makes these pods pass or fail their readiness probes.
async fn probe(scene: &Scene, pods: &[&str], passes: bool) -> Result<()> {
    for pod in pods {
        let pod = scene.pods().named(pod);
        pod.steer(json!({READY: passes.to_string()})).await?;
        if !passes {
            pod.wait(&json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})).await?;
        }
    }
    Ok(())
}

/// Makes all the set's pods unready, and scales it once its status shows that.
async fn scale_unready(scene: &Scene, set: &Object, pods: &[&str], replicas: u32) -> Result<()> {
    probe(scene, pods, false).await?;
    set.reports(json!({"readyReplicas": 0})).await?;
    set.patch(&json!({"spec": {"replicas": replicas}})).await.map(drop)
}

fn pod_of(image: &str, revision: &Value) -> Value {
    let mut pattern = running(image);
    pattern["metadata"]["labels"] = json!({"controller-revision-hash": revision});
    pattern
}

/// Changes the image. The first status after that must still name `current`, and the other revision is returned.
async fn begin_rollout(set: &Object, image: &str, current: &Value) -> Result<Value> {
    set.patch(&template(image)).await?;
    let mut status = set.reports(json!({})).await?["status"].take();
    ensure!(status["currentRevision"] == *current && status["updateRevision"] != *current, "{status}");
    Ok(status["updateRevision"].take())
}

/// Pods come in order and go in reverse, and none comes or goes for 10 s while the others are unready.
async fn scales_in_order_and_halts_when_unready(scene: &Scene) -> Result<()> {
    let (set, _) = start(scene, 1, "OrderedReady").await?;
    let steps = [(&PODS[..1], 3, "ADDED", &PODS[1..]), (&PODS[..], 0, "DELETED", &PODS_REVERSED[..])];
    for (present, replicas, change, order) in steps {
        let mut watch = scene.pods().watch().await?;
        scale_unready(scene, &set, present, replicas).await?;
        watch.never(10, json!({"type": change})).await?;
        probe(scene, present, true).await?;
        watch.sees_in_order(change, order).await?;
        set.reports(json!({"replicas": replicas, "readyReplicas": replicas})).await?;
    }
    Ok(())
}

/// Under `Parallel`, unready pods hold up neither scaling up nor scaling down.
async fn scales_in_parallel_even_when_unready(scene: &Scene) -> Result<()> {
    let (set, _) = start(scene, 1, "Parallel").await?;
    scale_unready(scene, &set, &PODS[..1], 3).await?;
    scene.pods().wait(3, &json!({})).await?;
    probe(scene, &PODS[..1], true).await?;
    scene.pods().wait(3, &ready()).await?;
    scale_unready(scene, &set, &PODS, 0).await?;
    scene.pods().emptied().await?;
    set.reports(json!({"replicas": 0})).await.map(drop)
}

/// A new image replaces the pods from the last to the first, and the old image brings the old revision back.
async fn rolls_forward_and_back(scene: &Scene) -> Result<()> {
    let (set, first) = start(scene, 3, "OrderedReady").await?;
    scene.pods().expect(3, &pod_of(OLD, &first)).await?;
    let mut revision = first.clone();
    for image in [NEW, OLD] {
        let mut watch = scene.pods().watch().await?;
        // An unready pod holds the rollout, so that its first status can be read.
        probe(scene, &PODS[1..2], false).await?;
        revision = begin_rollout(&set, image, &revision).await?;
        probe(scene, &PODS[1..2], true).await?;
        watch.sees_in_order("DELETED", &PODS_REVERSED).await?;
        set.reports(json!({"currentRevision": revision, "readyReplicas": 3})).await?;
        scene.pods().expect(3, &pod_of(image, &revision)).await?;
    }
    expect(&revision, &first)
}

/// Only the pods at or above the partition get a new image, even when pods on both sides are deleted.
async fn rolls_down_to_its_partition(scene: &Scene) -> Result<()> {
    let (set, old) = start(scene, 3, "OrderedReady").await?;
    let at = |partition| json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": partition}}}});
    set.patch(&at(3)).await?;
    let new = begin_rollout(&set, NEW, &old).await?;
    let (pods, old_pod, new_pod) = (scene.pods(), pod_of(OLD, &old), pod_of(NEW, &new));
    for (partition, deleted) in [(3, &[][..]), (2, &[]), (2, &["db-0", "db-2"]), (1, &[]), (0, &[])] {
        set.patch(&at(partition)).await?;
        for pod in deleted {
            pods.named(pod).delete_with(json!({"gracePeriodSeconds": 0})).await?;
        }
        set.reports(json!({"updatedReplicas": 3 - partition})).await?;
        for (ordinal, pod) in pods.wait(3, &ready()).await?.iter().enumerate() {
            expect(pod, if ordinal < partition { &old_pod } else { &new_pod })?;
        }
    }
    set.reports(json!({"currentRevision": new})).await.map(drop)
}

/// A pod that its node rejects is deleted and made anew, until one can run.
async fn recreates_a_rejected_pod(scene: &Scene) -> Result<()> {
    let (mut set, mut watch) = (stateful_set("db", 1), scene.pods().watch().await?);
    set["spec"]["template"]["metadata"]["annotations"] = json!({PENDING: "true"});
    set["spec"]["template"]["spec"]["nodeName"] = scene.nodes[0].as_str().into();
    scene.create::<StatefulSet>(set).await?;
    let pod = scene.pods().named(PODS[0]);
    for _ in 0..2 {
        watch.sees("ADDED", &json!({})).await?;
        // A kubelet reports this for a pod whose host port is taken.
        pod.part("status").merge(&json!({"status": {"phase": "Failed", "reason": "NodePorts"}})).await?;
        watch.sees("DELETED", &json!({})).await?;
    }
    watch.sees("ADDED", &json!({})).await?;
    pod.steer(json!({PENDING: null})).await?;
    pod.wait(&ready()).await.map(drop)
}

/// The scale subresource reports the pods, and changes their number.
async fn has_a_scale(scene: &Scene) -> Result<()> {
    workload::scales(&start(scene, 1, "OrderedReady").await?.0).await
}

/// One patch changes the image and the number of pods, and the set can then be listed and deleted by label.
async fn follows_a_patch_and_goes(scene: &Scene) -> Result<()> {
    let ((set, _), mut patch) = (start(scene, 1, "OrderedReady").await?, template(NEW));
    patch["spec"]["replicas"] = 2.into();
    set.patch(&patch).await?;
    scene.pods().wait(2, &running(NEW)).await?;
    set.reports(json!({"replicas": 2})).await?;
    workload::goes_with_its_collection(&set).await
}

/// A client can update and patch the status of a running StatefulSet.
async fn takes_foreign_conditions(scene: &Scene) -> Result<()> {
    workload::takes_foreign_conditions(&start(scene, 1, "OrderedReady").await?.0).await
}
