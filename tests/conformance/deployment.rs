//! The 8 tests of upstream's `test/e2e/apps/deployment.go`.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use serde_json::{Value, json};
use shoal_harness::{deployment, name, replica_set};
use shoal_sandbox::annotations::PENDING;

use crate::support::{NEW, OLD, Object, Scene, fits, owned_by, running, scenarios, template, workload};

scenarios! {
    Parallel: rolls_on_from_an_adopted_set, recreates_without_overlap, prunes_its_history, rolls_over_when_stuck,
        scales_a_rollout_in_proportion, has_a_scale, takes_foreign_conditions, lives_through_edits;
}

const REVISION: &str = "deployment.kubernetes.io/revision";
/// An image that never starts.
const BROKEN: &str = "app.example/app:missing";

fn rolled_out(count: u32) -> Value {
    json!({
        "replicas": count, "updatedReplicas": count, "readyReplicas": count, "availableReplicas": count,
        "unavailableReplicas": 0,
    })
}

fn sized(count: u32) -> Value {
    json!({"spec": {"replicas": count}, "status": {"replicas": count}})
}

/// Gives a Deployment, or a patch for one, this image.
fn with_image(mut object: Value, image: &str) -> Value {
    let pod = &mut object["spec"]["template"];
    pod["spec"]["containers"] = json!([{"name": "app", "image": image}]);
    pod["metadata"]["annotations"][PENDING] = (image == BROKEN).to_string().into();
    object
}

/// The ReplicaSet with this image. It and the Deployment must both have this revision now.
async fn at_revision(scene: &Scene, web: &Object, revision: &str, image: &str) -> Result<Object> {
    let (sets, pattern) =
        (scene.all::<ReplicaSet>(), json!({"metadata": {"annotations": {REVISION: revision}}}));
    web.expect(&pattern).await?;
    let set = sets.list().await?.into_iter().find(|it| fits(it, &template(image)) && fits(it, &pattern));
    Ok(sets.named(name(&set.with_context(|| format!("no ReplicaSet has {image} at revision {revision}"))?)))
}

/// Creates a Deployment, and returns it and its ReplicaSet once they are complete.
async fn start(scene: &Scene, replicas: u32, strategy: Value) -> Result<(Object, Object)> {
    let mut web = deployment("web", replicas);
    web["spec"]["strategy"] = strategy;
    let web = scene.create::<Deployment>(web).await?;
    web.reports(rolled_out(replicas)).await?;
    let set = at_revision(scene, &web, "1", OLD).await?;
    Ok((web, set))
}

/// A ReplicaSet with one available pod, for a Deployment to adopt.
async fn orphan(scene: &Scene, annotations: Value) -> Result<Object> {
    let mut set = replica_set("web", 1);
    set["metadata"] = json!({"name": "web", "labels": {"app": "web"}, "annotations": annotations});
    set["spec"]["selector"]["matchLabels"]["made"] = "by-hand".into();
    set["spec"]["template"]["metadata"]["labels"]["made"] = "by-hand".into();
    let set = scene.create::<ReplicaSet>(set).await?;
    set.reports(json!({"availableReplicas": 1})).await?;
    Ok(set)
}

/// A Deployment adopts a ReplicaSet, replaces its pod, and counts on from its revision, however high.
async fn rolls_on_from_an_adopted_set(scene: &Scene) -> Result<()> {
    orphan(scene, json!({REVISION: "3546343826724305832"})).await?;
    let web = scene.create::<Deployment>(with_image(deployment("web", 1), NEW)).await?;
    let owner = web.reports(rolled_out(1)).await?;
    at_revision(scene, &web, "3546343826724305833", NEW).await?;
    scene.all::<ReplicaSet>().expect(2, &owned_by(&owner)).await.map(drop)
}

/// Under `Recreate`, the status never counts old and new pods together.
async fn recreates_without_overlap(scene: &Scene) -> Result<()> {
    let (web, _) = start(scene, 1, json!({"type": "Recreate"})).await?;
    let mut watch = web.collection.watch().await?;
    let generation = web.patch(&template(NEW)).await?["metadata"]["generation"].take();
    let recreated = |event: &Value, _: &[&Value]| {
        let status = &event["object"]["status"];
        let updated = &status["updatedReplicas"];
        ensure!(updated.is_null() || *updated == status["replicas"], "old and new pods overlap: {status}");
        Ok(*updated == 1 && status["observedGeneration"] == generation)
    };
    watch.follow("the new pod", recreated).await?;
    scene.pods().wait(1, &running(NEW)).await.map(drop)
}

/// With no history allowed, an adopted ReplicaSet is deleted, and only the one new pod is ever created.
async fn prunes_its_history(scene: &Scene) -> Result<()> {
    let old = orphan(scene, json!({})).await?;
    let (mut pods, mut web) = (scene.pods().watch().await?, with_image(deployment("web", 1), NEW));
    web["spec"]["revisionHistoryLimit"] = 0.into();
    scene.create::<Deployment>(web).await?;
    old.gone().await?;
    let kept = scene.pods().wait(1, &running(NEW)).await?;
    pods.sees_in_order("ADDED", &[name(&kept[0])]).await?;
    pods.never(2, json!({"type": "ADDED"})).await
}

/// A new image overtakes a stuck rollout, within the surge and without losing availability.
async fn rolls_over_when_stuck(scene: &Scene) -> Result<()> {
    let (old, mut web) = (orphan(scene, json!({})).await?, with_image(deployment("web", 1), BROKEN));
    web["spec"]["strategy"] = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    web["spec"]["minReadySeconds"] = 10.into();
    let web = scene.create::<Deployment>(web).await?;
    web.reports(json!({"updatedReplicas": 1})).await?;
    let stuck = at_revision(scene, &web, "1", BROKEN).await?;
    old.expect(&sized(1)).await?;
    stuck.expect(&sized(1)).await?;

    let mut sets = old.collection.watch().await?;
    web.patch(&with_image(json!({}), NEW)).await?;
    web.within(60).reports(json!({})).await?;
    let within_bounds = |_: &Value, sets: &[&Value]| {
        let sum = |pointer| sets.iter().filter_map(|it| it.pointer(pointer)?.as_u64()).sum::<u64>();
        let (wanted, available) = (sum("/spec/replicas"), sum("/status/availableReplicas"));
        ensure!(wanted <= 2 && available >= 1, "{wanted} pods are wanted, and {available} available");
        Ok(sets.iter().any(|it| name(it) == old.name && fits(it, &sized(0))))
    };
    sets.follow("the end of the old pod", within_bounds).await?;
    web.reports(rolled_out(1)).await?;
    at_revision(scene, &web, "2", NEW).await?;
    stuck.expect(&sized(0)).await.map(drop)
}

/// Scaling from 10 to 30 takes a rollout that is stuck at 8 old and 5 new pods to 20 and 13.
async fn scales_a_rollout_in_proportion(scene: &Scene) -> Result<()> {
    let (web, old) = start(scene, 10, json!({"rollingUpdate": {"maxSurge": 3, "maxUnavailable": 2}})).await?;
    web.patch(&with_image(json!({}), BROKEN)).await?;
    web.within(60).reports(json!({})).await?;
    let new = at_revision(scene, &web, "2", BROKEN).await?.within(60);
    old.reports(json!({"replicas": 8, "availableReplicas": 8})).await?;
    new.wait(&sized(5)).await?;
    new.expect(&json!({"status": {"availableReplicas": 0}})).await?;
    old.expect(&sized(8)).await?;
    web.patch(&json!({"spec": {"replicas": 30}})).await?;
    old.within(60).reports(json!({"replicas": 20})).await?;
    new.wait(&sized(13)).await.map(drop)
}

/// The scale subresource reports the pods, and changes their number.
async fn has_a_scale(scene: &Scene) -> Result<()> {
    workload::scales(&start(scene, 1, json!({})).await?.0).await
}

/// A client can update and patch the status of a complete Deployment.
async fn takes_foreign_conditions(scene: &Scene) -> Result<()> {
    workload::takes_foreign_conditions(&start(scene, 1, json!({})).await?.0).await
}

/// A watch shows a Deployment complete after its creation, a patch, an update and a false status, and then gone.
async fn lives_through_edits(scene: &Scene) -> Result<()> {
    let complete = |count, image| json!({"spec": template(image)["spec"], "status": rolled_out(count)});
    let mut watch = scene.all::<Deployment>().watch().await?;
    let web = scene.create::<Deployment>(deployment("web", 2)).await?;
    let mut first = watch.sees("ADDED", &template(OLD)).await?;
    watch.sees("MODIFIED", &complete(2, OLD)).await?;
    web.patch(&with_image(json!({"spec": {"replicas": 1}}), NEW)).await?;
    watch.sees("MODIFIED", &complete(1, NEW)).await?;

    // This update also erases the revision that the controller noted.
    first["metadata"]["resourceVersion"].take();
    web.put(&with_image(first, "app.example/app:3")).await?;
    watch.sees("MODIFIED", &complete(2, "app.example/app:3")).await?;
    let unready = json!({"status": {"readyReplicas": 0, "availableReplicas": 0}});
    web.part("status").patch(&unready).await?;
    watch.sees("MODIFIED", &unready).await?;
    watch.sees("MODIFIED", &complete(2, "app.example/app:3")).await?;
    workload::goes_with_its_collection(&web).await?;
    watch.sees("DELETED", &json!({})).await.map(drop)
}
