//! The 7 tests of upstream's `test/e2e/apps/daemon_set.go`, and the 1 of `controller_revision.go` beside it.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use shoal_harness::{daemon_set, name};
use shoal_sandbox::annotations::PENDING;

use crate::support::{NEW, OLD, Object, Scene, expect, fits, owned_by, ready, running, scenarios};
use crate::support::{template, workload};

scenarios! {
    Serial: revives_a_deleted_pod, replaces_a_failed_pod, follows_node_labels, updates_one_node_at_a_time,
        rolls_back_without_touching_old_pods, goes_with_its_collection, takes_foreign_conditions,
        keeps_its_history_through_edits;
}

const HASH: &str = "controller-revision-hash";

/// Waits until each of `nodes` has one ready pod, no other pod exists, and the status says so.
async fn runs_on(scene: &Scene, set: &Object, nodes: &[String]) -> Result<Vec<Value>> {
    let count = nodes.len();
    let pods = scene.pods().wait(count, &ready()).await?;
    let used = Value::from_iter(pods.iter().map(|it| it["spec"]["nodeName"].clone()));
    expect(&used, &json!(nodes))?;
    // Upstream polls for the pods every second, and then reads this count only once.
    set.within(2).wait(&json!({"status": {"currentNumberScheduled": count}})).await?;
    let status = json!({"desiredNumberScheduled": count, "numberReady": count});
    set.reports(status).await?;
    Ok(pods)
}

async fn start(scene: &Scene) -> Result<(Object, Vec<Value>)> {
    let set = scene.create::<DaemonSet>(daemon_set(&scene.id)).await?;
    let pods = runs_on(scene, &set, &scene.nodes).await?;
    Ok((set, pods))
}

/// Applies a patch, and waits for `image` on every node. At no time may two of the pods be unready.
async fn roll(scene: &Scene, set: &Object, patch: &Value, image: &str) -> Result<Vec<Value>> {
    let mut watch = scene.pods().watch().await?;
    set.patch(patch).await?;
    let rolled = |_: &Value, pods: &[&Value]| {
        let count = |pattern: Value| pods.iter().filter(|it| fits(it, &pattern)).count();
        ensure!(count(ready()) + 1 >= scene.nodes.len(), "only {} pods are ready", count(ready()));
        Ok(count(running(image)) == scene.nodes.len())
    };
    watch.follow("the rollout", rolled).await?;
    runs_on(scene, set, &scene.nodes).await
}

/// Waits for `number` revisions, of which the last must hold `image` and give its hash to every pod.
async fn is_at_revision(scene: &Scene, number: usize, image: &str) -> Result<()> {
    let history = scene.all::<ControllerRevision>().wait(number, &json!({})).await?;
    let last = history.iter().find(|it| it["revision"] == number).context("no revision has that number")?;
    expect(&last["data"], &template(image))?;
    let hash = last["metadata"]["labels"][HASH].as_str().context("the revision has no hash")?;
    scene.pods().expect(scene.nodes.len(), &json!({"metadata": {"labels": {HASH: hash}}})).await.map(drop)
}

/// Every node gets a pod, and a deleted pod gets a successor.
async fn revives_a_deleted_pod(scene: &Scene) -> Result<()> {
    let (set, pods) = start(scene).await?;
    scene.pods().named(name(&pods[0])).delete().await?;
    runs_on(scene, &set, &scene.nodes).await.map(drop)
}

/// A failed pod is deleted, and gets a successor.
async fn replaces_a_failed_pod(scene: &Scene) -> Result<()> {
    let (set, pods) = start(scene).await?;
    let pod = scene.pods().named(name(&pods[0]));
    pod.part("status").merge(&json!({"status": {"phase": "Failed"}})).await?;
    pod.gone().await?;
    runs_on(scene, &set, &scene.nodes).await.map(drop)
}

/// Pods come and go as a node's label and the node selector change.
async fn follows_node_labels(scene: &Scene) -> Result<()> {
    let (node, mut set) = (scene.cluster_wide::<Node>().named(&scene.nodes[0]), daemon_set("agent"));
    set["spec"]["template"]["spec"]["nodeSelector"] = json!({"colour": "blue"});
    let set = scene.create::<DaemonSet>(set).await?;
    runs_on(scene, &set, &[]).await?;
    for (colour, nodes) in [("blue", &scene.nodes[..1]), ("green", &[])] {
        node.merge(&json!({"metadata": {"labels": {"colour": colour}}})).await?;
        runs_on(scene, &set, nodes).await?;
    }
    set.patch(&json!({"spec": {"template": {"spec": {"nodeSelector": {"colour": "green"}}}}})).await?;
    runs_on(scene, &set, &scene.nodes[..1]).await.map(drop)
}

/// A new image reaches all nodes in turn, under a second revision.
async fn updates_one_node_at_a_time(scene: &Scene) -> Result<()> {
    let (set, _) = start(scene).await?;
    is_at_revision(scene, 1, OLD).await?;
    roll(scene, &set, &template(NEW), NEW).await?;
    is_at_revision(scene, 2, NEW).await
}

/// Undoing a stuck rollout keeps the pods that it had not reached.
async fn rolls_back_without_touching_old_pods(scene: &Scene) -> Result<()> {
    let ((set, _), mut watch) = (start(scene).await?, scene.pods().watch().await?);
    let (mut broken, mut mended) = (template(NEW), template(OLD));
    broken["spec"]["template"]["metadata"] = json!({"annotations": {PENDING: "true"}});
    mended["spec"]["template"]["metadata"] = json!({"annotations": null});
    set.patch(&broken).await?;
    watch.sees("ADDED", &json!({"spec": {"containers": [{"image": NEW}]}})).await?;
    let mut untouched = scene.pods().list().await?;
    untouched.retain(|it| fits(it, &running(OLD)));
    ensure!(!untouched.is_empty(), "the stuck rollout left no old pod");
    let pods = roll(scene, &set, &mended, OLD).await?;
    let uids = |pods: &[Value]| Value::from_iter(pods.iter().map(|it| it["metadata"]["uid"].clone()));
    expect(&uids(&pods), &uids(&untouched))
}

/// A running DaemonSet can be listed and deleted by label.
async fn goes_with_its_collection(scene: &Scene) -> Result<()> {
    workload::goes_with_its_collection(&start(scene).await?.0).await
}

/// A client can update and patch the status of a running DaemonSet.
async fn takes_foreign_conditions(scene: &Scene) -> Result<()> {
    workload::takes_foreign_conditions(&start(scene).await?.0).await
}

/// A client can copy, edit and delete revisions, and the next one is numbered after its copy.
async fn keeps_its_history_through_edits(scene: &Scene) -> Result<()> {
    let ((set, _), history) = (start(scene).await?, scene.all::<ControllerRevision>().within(60));
    let mut copy = history.expect(1, &owned_by(&set.get().await?)).await?.remove(0);
    ensure!(history.labelled("app", &scene.id).await?.len() == 1, "the revision lacks the pods' label");
    let original = history.named(name(&copy));
    workload::takes_a_label(&original).await?;

    let owners = copy["metadata"]["ownerReferences"].take();
    copy["metadata"] =
        json!({"name": "copy", "labels": {"app": scene.id, HASH: "copy"}, "ownerReferences": owners});
    copy["revision"] = 2.into();
    let copy = history.create(copy).await?;
    // This races with the controller, which may remove one of two equal revisions.
    history.wait(2, &json!({})).await?;
    original.delete().await?;
    history.wait(1, &json!({"revision": 2})).await?;
    copy.update(|it| it["metadata"]["labels"]["updated"] = "yes".into()).await?;

    set.patch(&json!({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": 1}}}})).await?;
    history.wait(2, &json!({})).await?;
    history.delete_created(Value::Null).await?;
    history.wait(1, &json!({"revision": 3})).await.map(drop)
}
