use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, name, until};
use shoal_sandbox::Signal;
use shoal_sandbox::annotations::{EXIT_CODE, HOLD_TERMINATION};

use super::rollouts::{edit, reports, rolled_out, version};
use super::webhook::{MIRROR, annotate_kinds, image, rewrite_images};

#[tokio::test]
async fn rollouts() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        kubectl_drives_a_rollout(&cluster),
        recreate_waits_for_the_last_live_pod(&cluster),
        an_edited_replica_set_gives_way(&cluster, "edited"),
        an_edit_is_told_from_a_webhook(&cluster, "edited-and-rewritten"),
        an_overruled_annotation_is_not_sent_again(&cluster, "overruled"),
    )?;
    // Last, as it restarts the ring.
    a_rewritten_template_is_no_collision(&cluster).await
}

async fn kubectl_drives_a_rollout(cluster: &Cluster) -> Result<()> {
    let ns = "kubectl";
    let rollout = async |verb: &[&str]| {
        cluster.kubectl(&[&["-n", ns, "rollout"], verb, &["deploy/web"]].concat()).await
    };
    cluster.namespace(ns).await?;
    let mut web = deployment("web", 2);
    web["metadata"]["annotations"] = json!({"kubernetes.io/change-cause": "the first"});
    cluster.create::<Deployment>(ns, &web).await?;
    ensure!(rollout(&["status", "--timeout=90s"]).await?.contains("successfully rolled out"));

    rollout(&["pause"]).await?;
    cluster.kubectl(&["-n", ns, "annotate", "deploy/web", "kubernetes.io/change-cause-"]).await?;
    edit(cluster, ns, "web", version(2)).await?;
    edit(cluster, ns, "web", json!({"replicas": 3})).await?;
    cluster.wait_for::<Deployment>(ns, "web", "/status/availableReplicas", 3).await?;
    reports(cluster, ns, "web", "DeploymentPaused").await?;
    ensure!(cluster.created("replicasets", ns)? == 1, "a paused Deployment began a rollout");

    for (verb, revision) in [(&["resume"][..], 2), (&["restart"], 3), (&["undo", "--to-revision=1"], 4)] {
        rollout(verb).await?;
        rollout(&["status", "--timeout=90s"]).await?;
        rolled_out(cluster, ns, "web", revision).await?;
    }
    let history = rollout(&["history"]).await?;
    let words: Vec<_> = history.lines().skip(2).flat_map(str::split_whitespace).collect();
    ensure!(words.join(" ") == "2 <none> 3 <none> 4 the first", "{history}");
    let made = (cluster.created("replicasets", ns)?, cluster.created("pods", ns)?);
    ensure!(made == (3, 12), "{made:?}");
    Ok(())
}

async fn recreate_waits_for_the_last_live_pod(cluster: &Cluster) -> Result<()> {
    let ns = "recreate";
    let annotate = async |pod: &str, key: &str, value: Option<&str>| {
        cluster.patch::<Pod>(ns, pod, &json!({"metadata": {"annotations": {key: value}}})).await
    };
    cluster.namespace(ns).await?;
    let mut web = deployment("web", 1);
    web["spec"]["strategy"] = json!({"type": "Recreate"});
    cluster.create::<Deployment>(ns, &web).await?;
    rolled_out(cluster, ns, "web", 1).await?;
    let failed = cluster.list::<Pod>(ns, "").await?.remove(0);
    annotate(name(&failed), EXIT_CODE, Some("1")).await?;
    let slow = until("a replacement", async || {
        let mut pods = cluster.list::<Pod>(ns, "").await?;
        pods.retain(|pod| name(pod) != name(&failed) && pod["status"]["phase"] == "Running");
        pods.pop().ok_or_else(|| anyhow::anyhow!("none runs"))
    })
    .await?;
    annotate(name(&slow), HOLD_TERMINATION, Some("true")).await?;

    edit(cluster, ns, "web", version(2)).await?;
    cluster.wait_for::<Pod>(ns, name(&slow), "/metadata/deletionGracePeriodSeconds", 30).await?;
    cluster.wait_for::<Deployment>(ns, "web", "/status/replicas", json!(null)).await?;
    // A whole reconcile has seen the old set empty, and the pod still terminating.
    let poked = cluster.patch::<Deployment>(ns, "web", &json!({"spec": {"revisionHistoryLimit": 5}})).await?;
    let generation = poked["metadata"]["generation"].clone();
    cluster.wait_for::<Deployment>(ns, "web", "/status/observedGeneration", generation).await?;
    ensure!(cluster.created("replicasets", ns)? == 1 && cluster.created("pods", ns)? == 2, "it did not wait");

    // The only timer is the deadline of ten minutes, so nothing but the pod's end can start the new one.
    annotate(name(&slow), HOLD_TERMINATION, None).await?;
    rolled_out(cluster, ns, "web", 2).await?;
    ensure!(cluster.exists::<Pod>(ns, name(&failed)).await?, "the failed pod was to stay");
    Ok(())
}

/// Gives the ReplicaSet that has pods this container, and waits until the Deployment has replaced it.
async fn edit_current_set(cluster: &Cluster, ns: &str, container: Value, next_revision: u32) -> Result<()> {
    let sets = cluster.list::<ReplicaSet>(ns, "").await?;
    let current = sets.iter().find(|set| set["spec"]["replicas"] == 1).context("no set has a pod")?;
    let patch = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
    cluster.patch::<ReplicaSet>(ns, name(current), &patch).await?;
    rolled_out(cluster, ns, "web", next_revision).await?;
    cluster.wait_for::<ReplicaSet>(ns, name(current), "/spec/replicas", 0).await.map(drop)
}

async fn an_edited_replica_set_gives_way(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let mut web = deployment("web", 1);
    web["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "MODE", "value": "safe"}]);
    let container = web["spec"]["template"]["spec"]["containers"][0].clone();
    cluster.create::<Deployment>(ns, &web).await?;
    rolled_out(cluster, ns, "web", 1).await?;
    for (revision, field, value) in [(2, "image", json!("app.example/other:1")), (3, "env", json!([]))] {
        let mut edited = container.clone();
        edited[field] = value;
        edit_current_set(cluster, ns, edited, revision).await?;
        let sets = cluster.list::<ReplicaSet>(ns, "").await?;
        let current = sets.iter().find(|set| set["spec"]["replicas"] == 1).context("no set has a pod")?;
        ensure!(current["spec"]["template"]["spec"]["containers"][0][field] == container[field], "{current}");
    }
    ensure!(cluster.created("replicasets", ns)? == 3);
    Ok(())
}

async fn an_edit_is_told_from_a_webhook(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    rewrite_images(cluster, ns).await?;
    cluster.create::<Deployment>(ns, &deployment("web", 1)).await?;
    rolled_out(cluster, ns, "web", 1).await?;
    edit_current_set(cluster, ns, json!({"name": "app", "image": "app.example/other:1"}), 2).await?;
    edit(cluster, ns, "web", json!({"replicas": 2})).await?;
    rolled_out(cluster, ns, "web", 2).await?;
    ensure!(cluster.list::<ReplicaSet>(ns, "").await?.len() == 2);
    Ok(())
}

async fn an_overruled_annotation_is_not_sent_again(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    annotate_kinds(cluster, ns).await?;
    let mut web = deployment("web", 1);
    web["spec"]["revisionHistoryLimit"] = 1.into();
    cluster.create::<Deployment>(ns, &web).await?;
    for revision in 1..=4 {
        edit(cluster, ns, "web", version(revision)).await?;
        rolled_out(cluster, ns, "web", revision).await?;
    }
    until("the history to be pruned", async || {
        let sets = cluster.list::<ReplicaSet>(ns, "").await?.len();
        ensure!(sets == 2, "{sets} sets");
        Ok(())
    })
    .await?;
    // Each of these makes a whole reconcile, which has nothing to tell a ReplicaSet.
    for seconds in [601, 602] {
        edit(cluster, ns, "web", json!({"progressDeadlineSeconds": seconds})).await?;
        rolled_out(cluster, ns, "web", 4).await?;
    }
    let mut patches = cluster.writes()?;
    patches.retain(|(_, event)| {
        event.object.namespace == ns && event.object.resource == "replicasets" && event.verb == "patch"
    });
    ensure!(patches.len() == 3, "only three sets were scaled down: {patches:#?}");
    Ok(())
}

async fn a_rewritten_template_is_no_collision(cluster: &Cluster) -> Result<()> {
    let ns = "rewritten";
    let check = async |revision: u32, sets: usize| {
        rolled_out(cluster, ns, "web", revision).await?;
        let found = cluster.list::<ReplicaSet>(ns, "").await?;
        ensure!(found.iter().all(|set| image(set).starts_with(MIRROR)), "the webhook missed a set");
        ensure!(found.len() == sets, "{} sets at revision {revision}", found.len());
        ensure!(cluster.get::<Deployment>(ns, "web").await?["status"]["collisionCount"].is_null());
        Ok(())
    };
    cluster.namespace(ns).await?;
    rewrite_images(cluster, ns).await?;
    // What the webhook removes must not be taken for a user's edit either.
    let limited = |tag: u32| {
        let mut spec = version(tag);
        spec["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "1"}});
        spec["template"]["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80}]);
        spec
    };
    let mut web = deployment("web", 1);
    web["spec"]["template"]["spec"] = limited(1)["template"]["spec"].take();
    cluster.create::<Deployment>(ns, &web).await?;
    check(1, 1).await?;

    cluster.stop_ring().await?;
    cluster.start_ring(3, &[]).await?;
    edit(cluster, ns, "web", json!({"replicas": 2})).await?;
    check(1, 1).await?;
    edit(cluster, ns, "web", limited(2)).await?;
    check(2, 2).await?;
    cluster.kubectl(&["-n", ns, "rollout", "undo", "deploy/web"]).await?;
    check(3, 2).await?;
    // The undo copied the rewritten template. Going back to the user's own changes no pod.
    edit(cluster, ns, "web", limited(1)).await?;
    check(3, 2).await?;
    ensure!(cluster.created("pods", ns)? == 6);
    Ok(())
}

#[tokio::test]
async fn each_manager_takes_over_from_the_other_without_a_rollout() -> Result<()> {
    const BACKLOG: usize = 20;
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let flags = ["--leader-elect=false", "--controllers=deployment,replicaset,serviceaccount"];
    let with_memory = |amount: &str| {
        let container =
            json!({"name": "app", "image": "app.example/app:1", "resources": {"limits": {"memory": amount}}});
        json!({"template": {"spec": {"containers": [container]}}})
    };
    let kcm = cluster.start_kcm(&flags).await?;
    cluster.namespace("theirs").await?;
    cluster.namespace("ours").await?;
    cluster.create::<Deployment>("theirs", &deployment("web", 1)).await?;
    rolled_out(&cluster, "theirs", "web", 1).await?;
    // To KCM the second is the same template, so its set keeps the first spelling.
    for amount in ["1Gi", "1073741824"] {
        edit(&cluster, "theirs", "web", with_memory(amount)).await?;
        rolled_out(&cluster, "theirs", "web", 2).await?;
    }
    kcm.stop(Signal::Kill).await?;

    let names: Vec<_> = (0..BACKLOG).map(|at| format!("web-{at}")).collect();
    try_join_all(names.iter().map(async |it| cluster.create::<Deployment>("ours", &deployment(it, 2)).await))
        .await?;
    cluster.start_ring(1, &[]).await?;
    for name in &names {
        rolled_out(&cluster, "ours", name, 1).await?;
    }
    let writes = |namespace: &str, resource: &str, subresource: &str| -> Result<usize> {
        let objects = cluster.writes()?.into_iter().map(|(_, event)| event.object);
        Ok(objects
            .filter(|it| [&it.namespace, &it.resource, &it.subresource] == [namespace, resource, subresource])
            .count())
    };
    for (resource, each) in [("deployments", 0), ("replicasets", 1), ("pods", 2)] {
        ensure!(writes("ours", resource, "")? == each * BACKLOG, "needless writes to {resource}");
        ensure!(writes("theirs", resource, "")? + writes("theirs", resource, "status")? == 0, "{resource}");
    }
    edit(&cluster, "theirs", "web", json!({"replicas": 2})).await?;
    rolled_out(&cluster, "theirs", "web", 2).await?;
    cluster.stop_ring().await?;

    let _kcm = cluster.start_kcm(&flags).await?;
    edit(&cluster, "ours", "web-0", json!({"replicas": 3})).await?;
    rolled_out(&cluster, "ours", "web-0", 1).await?;
    for (namespace, expected) in [("theirs", (2, 3)), ("ours", (BACKLOG, 2 * BACKLOG + 1))] {
        let made = (cluster.created("replicasets", namespace)?, cluster.created("pods", namespace)?);
        ensure!(made == expected, "{namespace}: {made:?}");
    }
    Ok(())
}
