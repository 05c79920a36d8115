//! 5 of the 6 tests in each of upstream's `test/e2e/apps/rc.go` and `replica_set.go`. The others need containers
//! that serve.

use anyhow::Result;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{ReplicationController, ResourceQuota};
use serde_json::{Value, json};
use shoal_harness::{name, replica_set};

use crate::support::{Collection, NEW, Object, Scene, condition, expect, owned_by, pod, ready};
use crate::support::{replication_controller, scenarios, template, workload};

scenarios! {
    Parallel: controller_adopts_a_pod, controller_releases_a_pod, controller_reports_a_full_quota,
        controller_has_a_scale, controller_lives_through_edits, set_adopts_and_releases_a_pod, set_has_a_scale,
        set_follows_an_update_and_a_patch, set_goes_with_its_collection, set_takes_foreign_conditions;
}

/// Creates a ReplicationController. Upstream gives most of its steps a minute.
async fn controller(scene: &Scene, replicas: u32) -> Result<Object> {
    scene.all::<ReplicationController>().within(60).create(replication_controller("web", replicas)).await
}

/// Creates a ReplicaSet, and waits for its pods but not for its status, which may thus still be changing.
async fn set(scene: &Scene, replicas: u32) -> Result<Object> {
    let set = scene.create::<ReplicaSet>(replica_set("web", replicas)).await?;
    scene.pods().wait(replicas as usize, &ready()).await?;
    Ok(set)
}

/// Runs a pod, and returns it once a later owner has adopted it.
async fn adopted(scene: &Scene, kind: Collection, owner: Value) -> Result<Object> {
    let pod = scene.pods().create(pod("stray")).await?;
    pod.wait(&ready()).await?;
    let (pod, owner) = (pod.within(60), kind.create(owner).await?.get().await?);
    pod.wait(&owned_by(&owner)).await?;
    Ok(pod)
}

/// A new ReplicationController adopts a matching pod within a minute.
async fn controller_adopts_a_pod(scene: &Scene) -> Result<()> {
    adopted(scene, scene.all::<ReplicationController>(), replication_controller("web", 1)).await.map(drop)
}

/// A ReplicationController lets go of a pod that no longer matches, within a minute.
async fn controller_releases_a_pod(scene: &Scene) -> Result<()> {
    let (owner, pods) = (controller(scene, 1).await?.get().await?, scene.pods().within(60));
    workload::releases(&pods.named(name(&pods.wait(1, &owned_by(&owner)).await?[0]))).await
}

/// A ReplicationController has a failure condition for as long as it wants more pods than the quota allows.
async fn controller_reports_a_full_quota(scene: &Scene) -> Result<()> {
    let limit = json!({"hard": {"pods": "2"}});
    let quota = scene.create::<ResourceQuota>(json!({"metadata": {"name": "two"}, "spec": limit})).await?;
    quota.within(60).wait(&json!({"status": limit})).await?;
    let web = controller(scene, 3).await?;
    web.reports(condition("ReplicaFailure")["status"].take()).await?;
    web.patch(&json!({"spec": {"replicas": 2}})).await?;
    web.reports(json!({"conditions": []})).await.map(drop)
}

/// A ReplicationController's scale reports its pods, and changes their number.
async fn controller_has_a_scale(scene: &Scene) -> Result<()> {
    let web = controller(scene, 1).await?;
    web.reports(json!({"replicas": 1})).await?;
    workload::scales(&web).await
}

/// A watch shows a ReplicationController through its creation, edits of its status and scale, and its deletion.
async fn controller_lives_through_edits(scene: &Scene) -> Result<()> {
    let counts =
        |all, ready| json!({"status": {"replicas": all, "readyReplicas": ready, "availableReplicas": ready}});
    let mut watch = scene.all::<ReplicationController>().within(60).watch().await?;
    let web = controller(scene, 1).await?;
    watch.sees("ADDED", &json!({})).await?;
    watch.sees("MODIFIED", &counts(1, 1)).await?;
    let label = workload::takes_a_label(&web).await?;
    watch.sees("MODIFIED", &label).await?;
    expect(&web.part("status").patch(&counts(1, 0)).await?, &counts(1, 0))?;
    watch.sees("MODIFIED", &counts(1, 0)).await?;
    watch.sees("MODIFIED", &counts(1, 1)).await?;
    web.part("scale").patch(&json!({"spec": {"replicas": 2}})).await?;
    watch.sees("MODIFIED", &counts(2, 2)).await?;

    // Upstream does not retry this update, so the controller must have nothing more to write.
    let mut object = web.expect(&label).await?;
    (object["status"]["readyReplicas"], object["status"]["availableReplicas"]) = (1.into(), 1.into());
    web.part("status").put(&object).await?;
    watch.sees("MODIFIED", &counts(2, 1)).await?;
    web.collection.expect_listed(1).await?;
    web.collection.delete_created(Value::Null).await?;
    watch.sees("DELETED", &label).await.map(drop)
}

/// A new ReplicaSet adopts a matching pod, and lets go of it when it no longer matches, each within a minute.
async fn set_adopts_and_releases_a_pod(scene: &Scene) -> Result<()> {
    workload::releases(&adopted(scene, scene.all::<ReplicaSet>(), replica_set("web", 1)).await?).await
}

/// A ReplicaSet's scale reports its pods, and changes their number.
async fn set_has_a_scale(scene: &Scene) -> Result<()> {
    let web = set(scene, 1).await?;
    web.reports(json!({"availableReplicas": 1})).await?;
    workload::scales(&web).await
}

/// After an update to two pods and a patch to three with a new image, a watch shows three available.
async fn set_follows_an_update_and_a_patch(scene: &Scene) -> Result<()> {
    let (web, mut patch) = (set(scene, 1).await?, template(NEW));
    let mut watch = web.collection.watch().await?;
    web.collection.until(async || web.update(|it| it["spec"]["replicas"] = 2.into()).await).await?;
    patch["spec"]["replicas"] = 3.into();
    web.patch(&patch).await?;
    patch["status"] = json!({"readyReplicas": 3, "availableReplicas": 3});
    watch.sees("MODIFIED", &patch).await.map(drop)
}

/// A ReplicaSet with three pods can be listed and deleted by label.
async fn set_goes_with_its_collection(scene: &Scene) -> Result<()> {
    workload::goes_with_its_collection(&set(scene, 3).await?).await
}

/// A client can update and patch the status of a running ReplicaSet.
async fn set_takes_foreign_conditions(scene: &Scene) -> Result<()> {
    workload::takes_foreign_conditions(&set(scene, 1).await?).await
}
