use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{ControllerRevision, StatefulSet};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde_json::json;
use shoal_harness::{Cluster, name, pod_template, stateful_set, until};
use shoal_sandbox::annotations::{PENDING, READY};
use shoal_sandbox::faults::{Proxy, ProxyAction};

use super::sets::{annotate, end_a_pod, settled, uids};

#[tokio::test]
async fn stateful_sets_explain_and_outlast_trouble() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        a_reverted_template_waits_for_a_person(&cluster),
        an_absurd_count_is_reported(&cluster),
        a_refused_pod_is_reported_and_retried(&cluster),
        a_taken_name_is_reported(&cluster),
        pods_outlive_their_set_and_its_revision(&cluster),
        sets_with_long_names_get_their_pods(&cluster, "long"),
        the_current_revision_follows_deleted_pods(&cluster, "on-delete"),
    )?;
    // Last, as it ends the ring.
    a_restored_pod_outlasts_a_cache_that_lacks_its_revision(&cluster, "restored").await
}

async fn a_reverted_template_waits_for_a_person(cluster: &Cluster) -> Result<()> {
    let ns = "reverted";
    cluster.namespace(ns).await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 2)).await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await?;
    annotate::<StatefulSet>(cluster, ns, "db", json!({READY: "false"})).await?;
    cluster.wait_for::<StatefulSet>(ns, "db", "/status/updatedReplicas", 1).await?;
    cluster.wait_for::<StatefulSet>(ns, "db", "/status/readyReplicas", 1).await?;
    cluster.wait_for::<Pod>(ns, "db-1", "/metadata/annotations", json!({READY: "false"})).await?;
    let stuck = uids::<Pod>(cluster, ns).await?;

    annotate::<StatefulSet>(cluster, ns, "db", json!(null)).await?;
    let message = cluster.wait_for_event(ns, "db", "RolloutBlocked").await?;
    ensure!(message.contains("delete pod db-1"), "{message}");
    cluster.wait_for::<StatefulSet>(ns, "db", "/status/observedGeneration", 3).await?;
    ensure!(uids::<Pod>(cluster, ns).await? == stuck, "a pod was replaced");
    cluster.delete::<Pod>(ns, "db-1").await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await?;
    end_a_pod(cluster, ns, 0).await
}

async fn an_absurd_count_is_reported(cluster: &Cluster) -> Result<()> {
    let (ns, mut set) = ("absurd", stateful_set("db", i32::MAX as u32));
    set["spec"]["podManagementPolicy"] = "Parallel".into();
    set["spec"]["template"]["metadata"]["annotations"] = json!({PENDING: "true"});
    cluster.namespace(ns).await?;
    cluster.create::<StatefulSet>(ns, &set).await?;
    let message = cluster.wait_for_event(ns, "db", "TooManyReplicas").await?;
    ensure!(message.contains("lower spec.replicas"), "{message}");
    cluster.wait_for::<StatefulSet>(ns, "db", "/status/replicas", 1).await.map(drop)
}

async fn a_refused_pod_is_reported_and_retried(cluster: &Cluster) -> Result<()> {
    let ns = "refused";
    let enforce =
        |level: &str| json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
    cluster.namespace(ns).await?;
    cluster.patch::<Namespace>("", ns, &enforce("restricted")).await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 1)).await?;
    let message = cluster.wait_for_event(ns, "db", "FailedCreate").await?;
    ensure!(message.starts_with("create Pod db-0 in StatefulSet db failed error: "), "{message}");
    ensure!(message.contains("PodSecurity"), "{message}");
    cluster.patch::<Namespace>("", ns, &enforce("privileged")).await?;
    settled::<StatefulSet>(cluster, ns, "db", 1).await
}

async fn a_taken_name_is_reported(cluster: &Cluster) -> Result<()> {
    let (ns, mut pod) = ("taken", pod_template("other"));
    pod["metadata"]["name"] = "db-1".into();
    cluster.namespace(ns).await?;
    cluster.create::<Pod>(ns, &pod).await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 2)).await?;
    let message = cluster.wait_for_event(ns, "db", "PodNameTaken").await?;
    ensure!(message.contains("db-1"), "{message}");
    cluster.delete::<Pod>(ns, "db-1").await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await
}

async fn pods_outlive_their_set_and_its_revision(cluster: &Cluster) -> Result<()> {
    let ns = "orphaned";
    cluster.namespace(ns).await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 2)).await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await?;
    let pods = uids::<Pod>(cluster, ns).await?;
    cluster.kubectl(&["-n", ns, "delete", "statefulset", "db", "--cascade=orphan"]).await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 2)).await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await?;

    let revisions = cluster.list::<ControllerRevision>(ns, "").await?;
    ensure!(revisions.len() == 1, "{revisions:?}");
    cluster.delete::<ControllerRevision>(ns, name(&revisions[0])).await?;
    cluster.wait_for::<ControllerRevision>(ns, name(&revisions[0]), "/revision", 1).await?;
    ensure!(uids::<Pod>(cluster, ns).await? == pods, "a pod was replaced");
    Ok(())
}

async fn sets_with_long_names_get_their_pods(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    // With one more character, the pod's own name would be too long for its host name.
    for name in ["a".repeat(53), "b".repeat(61)] {
        cluster.create::<StatefulSet>(ns, &stateful_set(&name, 1)).await?;
        settled::<StatefulSet>(cluster, ns, &name, 1).await?;
        annotate::<StatefulSet>(cluster, ns, &name, json!({"version": "2"})).await?;
        cluster.wait_for::<Pod>(ns, &format!("{name}-0"), "/metadata/annotations/version", "2").await?;
    }
    Ok(())
}

async fn the_current_revision_follows_deleted_pods(cluster: &Cluster, ns: &str) -> Result<()> {
    let mut set = stateful_set("db", 2);
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    cluster.namespace(ns).await?;
    cluster.create::<StatefulSet>(ns, &set).await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await?;
    annotate::<StatefulSet>(cluster, ns, "db", json!({"version": "2"})).await?;
    cluster.wait_for::<StatefulSet>(ns, "db", "/status/observedGeneration", 2).await?;
    cluster.delete::<Pod>(ns, "db-0").await?;
    let status =
        cluster.wait_for::<StatefulSet>(ns, "db", "/status/updatedReplicas", 1).await?["status"].take();
    ensure!(status["currentRevision"] != status["updateRevision"], "{status}");
    cluster.delete::<Pod>(ns, "db-1").await?;
    cluster
        .wait_for::<StatefulSet>(ns, "db", "/status/currentRevision", status["updateRevision"].clone())
        .await
        .map(drop)
}

async fn a_restored_pod_outlasts_a_cache_that_lacks_its_revision(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.stop_ring().await?;
    let proxy = Proxy::start(cluster).await?;
    let kubeconfig = format!("--kubeconfig={}", proxy.kubeconfig().display());
    cluster.start_ring(1, &[&kubeconfig, "--controllers=statefulset"]).await?;
    // This one shows that keys run, and has the template with its defaults.
    let mut template =
        cluster.create::<StatefulSet>(ns, &stateful_set("db", 0)).await?["spec"]["template"].take();
    settled::<StatefulSet>(cluster, ns, "db", 0).await?;
    template["metadata"]["labels"]["app"] = "kept".into();

    proxy.hold_watches("/controllerrevisions");
    let has_asked = Arc::new(AtomicBool::new(false));
    let (asked, path) = (has_asked.clone(), format!("/namespaces/{ns}/controllerrevisions"));
    proxy.set_rule(move |call| {
        asked.fetch_or(call.path.ends_with(&path), Ordering::Relaxed);
        ProxyAction::Pass
    });
    let mut pod = template.clone();
    pod["metadata"]["name"] = "kept-0".into();
    pod["metadata"]["labels"]["controller-revision-hash"] = "kept-before".into();
    template["$patch"] = "replace".into();
    let metadata = json!({"name": "kept-before", "labels": {"app": "kept"}});
    let revision = json!({"metadata": metadata, "revision": 1, "data": {"spec": {"template": template}}});
    cluster.create::<ControllerRevision>(ns, &revision).await?;
    cluster.create::<Pod>(ns, &pod).await?;
    cluster.wait_for::<Pod>(ns, "kept-0", "/status/phase", "Running").await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("kept", 1)).await?;
    until("a request about the revisions", async || {
        ensure!(has_asked.load(Ordering::Relaxed));
        Ok(())
    })
    .await?;

    proxy.heal();
    settled::<StatefulSet>(cluster, ns, "kept", 1).await?;
    let made =
        (cluster.list::<ControllerRevision>(ns, "app=kept").await?.len(), cluster.created("pods", ns)?);
    ensure!(made == (1, 1), "revisions and pods: {made:?}");
    Ok(())
}
