//! The 7 tests of upstream's `test/e2e/apimachinery/garbage_collector.go`.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::ReplicationController;
use serde_json::{Value, json};
use shoal_harness::{deployment, name};

use crate::support::{Collection, Object, Scene, items, owned_by, pod, replication_controller, scenarios};

scenarios! {
    Parallel: takes_pods_with_their_owner, takes_sets_with_their_owner, spares_an_orphaned_set, breaks_a_cycle;
    Serial: spares_orphaned_pods, keeps_an_owner_until_its_pods_are_gone, spares_pods_with_a_second_owner;
}

fn policy(policy: &str) -> Value {
    json!({"propagationPolicy": policy})
}

async fn hundred_pods(scene: &Scene) -> Result<Object> {
    let owner = scene.create::<ReplicationController>(replication_controller("web", 100)).await?;
    owner.reports(json!({"replicas": 100})).await?;
    Ok(owner)
}

/// Deletes the owner at the sight of its first dependent, while its controller may still be creating more.
async fn cascades(owner: &Object, dependents: &Collection) -> Result<()> {
    let begun = async || {
        ensure!(!dependents.list().await?.is_empty(), "no dependent exists");
        Ok(())
    };
    dependents.within(30).until(begun).await?;
    owner.delete_with(policy("Background")).await?;
    dependents.within(60).emptied().await?;
    owner.collection.expect_listed(0).await
}

/// Deletes the owner alone. Its dependents must lose their reference to it, and be there 30 s later.
async fn orphans(owner: &Object, dependents: &Collection, count: usize) -> Result<()> {
    let mut watch = dependents.watch().await?;
    owner.delete_with(policy("Orphan")).await?;
    owner.gone().await?;
    watch.never(30, json!({"type": "DELETED"})).await?;
    let unowned = json!({"metadata": {"ownerReferences": [], "deletionTimestamp": null}});
    dependents.expect(count, &unowned).await.map(drop)
}

/// Deleting a ReplicationController in the background removes its pods within a minute.
async fn takes_pods_with_their_owner(scene: &Scene) -> Result<()> {
    let owner = scene.create::<ReplicationController>(replication_controller("web", 2)).await?;
    cascades(&owner, &scene.pods()).await
}

/// Deleting a Deployment in the background removes its ReplicaSet and pods within a minute.
async fn takes_sets_with_their_owner(scene: &Scene) -> Result<()> {
    cascades(&scene.create::<Deployment>(deployment("web", 2)).await?, &scene.all::<ReplicaSet>()).await?;
    scene.pods().within(60).emptied().await
}

/// A Deployment that is deleted with `Orphan` leaves its ReplicaSet and pods.
async fn spares_an_orphaned_set(scene: &Scene) -> Result<()> {
    let (owner, sets) = (scene.create::<Deployment>(deployment("web", 2)).await?, scene.all::<ReplicaSet>());
    sets.within(60).wait(1, &json!({"status": {"replicas": 2}})).await?;
    orphans(&owner, &sets, 1).await?;
    scene.pods().expect(2, &json!({})).await.map(drop)
}

/// A ReplicationController that is deleted with `Orphan` leaves all its 100 pods.
async fn spares_orphaned_pods(scene: &Scene) -> Result<()> {
    orphans(&hundred_pods(scene).await?, &scene.pods(), 100).await
}

/// An owner that is deleted in the foreground goes within a minute, and after the last of its 100 pods.
async fn keeps_an_owner_until_its_pods_are_gone(scene: &Scene) -> Result<()> {
    let owner = hundred_pods(scene).await?;
    owner.delete_with(policy("Foreground")).await?;
    owner.within(60).gone().await?;
    scene.pods().expect(0, &json!({})).await.map(drop)
}

/// A foreground deletion leaves the 50 pods that have another owner, and removes only its own reference.
async fn spares_pods_with_a_second_owner(scene: &Scene) -> Result<()> {
    let first = hundred_pods(scene).await?;
    let second = first.collection.create(replication_controller("other", 0)).await?;
    let uid = second.get().await?["metadata"]["uid"].take();
    let reference = json!({"apiVersion": "v1", "kind": "ReplicationController", "name": "other", "uid": uid});
    let shared = json!({"metadata": {"ownerReferences": [reference], "deletionTimestamp": null}});
    for pod in scene.pods().list().await?.iter().take(50) {
        scene.pods().named(name(pod)).patch(&shared).await?;
    }
    first.delete_with(policy("Foreground")).await?;
    first.within(90).gone().await?;
    for pod in scene.pods().expect(50, &shared).await? {
        ensure!(items(&pod["metadata"]["ownerReferences"]).len() == 1, "{} has both owners", name(&pod));
    }
    Ok(())
}

/// Three pods that own each other in a ring all go when one is deleted in the foreground.
async fn breaks_a_cycle(scene: &Scene) -> Result<()> {
    let pods = scene.pods().within(90);
    for name in ["a", "b", "c"] {
        let mut pod = pod(name);
        pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
        pods.create(pod).await?;
    }
    for (dependent, owner) in [("a", "c"), ("b", "a"), ("c", "b")] {
        pods.named(dependent).patch(&owned_by(&pods.named(owner).get().await?)).await?;
    }
    pods.named("a").delete_with(policy("Foreground")).await?;
    pods.emptied().await
}
