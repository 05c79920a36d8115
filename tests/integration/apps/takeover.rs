//! StatefulSets and DaemonSets pass between KCM and shoal with their pods and their history.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet, StatefulSet};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::Cluster;
use shoal_sandbox::{Manifest, Signal};

use super::sets::{annotate, settled, uids};

const KCM: &[&str] =
    &["--leader-elect=false", "--controllers=statefulset,daemonset,nodelifecycle,serviceaccount"];
const NAMESPACES: [&str; 2] = ["by-kcm", "by-shoal"];

#[tokio::test]
async fn sets_change_managers_with_no_new_revision_and_no_restart() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox()).await?;
    let [by_kcm, by_shoal] = NAMESPACES;
    let kcm = cluster.start_kcm(KCM).await?;
    install(cluster, by_kcm).await?;
    kcm.stop(Signal::Kill).await?;

    let before = census(cluster, by_kcm).await?;
    cluster.start_mesh(2, &[]).await?;
    install(cluster, by_shoal).await?;
    let writes =
        Vec::from_iter(cluster.writes()?.into_iter().filter(|(_, it)| it.object.namespace == by_kcm));
    let ours = ["pods", "controllerrevisions", "statefulsets", "daemonsets"];
    ensure!(writes.iter().all(|(_, it)| !ours.contains(&it.object.resource.as_str())), "{writes:?}");
    nudge(cluster, by_kcm, 20).await?;
    ensure!(census(cluster, by_kcm).await? == before, "shoal disturbed what KCM made");
    tokio::try_join!(undo(cluster, by_kcm, ["2", "3"]), undo(cluster, by_shoal, ["2", "3"]))?;
    cluster.stop_mesh().await?;

    let before = [census(cluster, by_kcm).await?, census(cluster, by_shoal).await?];
    let _kcm = cluster.start_kcm(KCM).await?;
    for (namespace, before) in NAMESPACES.into_iter().zip(before) {
        nudge(cluster, namespace, 30).await?;
        ensure!(census(cluster, namespace).await? == before, "KCM disturbed {namespace}");
    }
    // Only equal bytes let KCM find a revision that is not the newest.
    undo(cluster, by_shoal, ["3", "4"]).await
}

/// Rolls out two revisions.
async fn install(cluster: &Cluster, namespace: &str) -> Result<()> {
    cluster.namespace(namespace).await?;
    // Server-side apply would parse the text as YAML once more, and refuse some of it.
    for set in Manifest::parse(include_str!("takeover.yaml"))?.objects() {
        match set["kind"].as_str() {
            Some("DaemonSet") => cluster.create::<DaemonSet>(namespace, set).await?,
            _ => cluster.create::<StatefulSet>(namespace, set).await?,
        };
    }
    both_settled(cluster, namespace).await?;
    annotate::<StatefulSet>(cluster, namespace, "ledger", json!({"second": "<ü>"})).await?;
    annotate::<DaemonSet>(cluster, namespace, "agent", json!({"second": "<ü>"})).await?;
    both_settled(cluster, namespace).await
}

async fn both_settled(cluster: &Cluster, namespace: &str) -> Result<()> {
    settled::<StatefulSet>(cluster, namespace, "ledger", 2).await?;
    settled::<DaemonSet>(cluster, namespace, "agent", 3).await
}

/// Changes the specs and not the templates, and waits for the manager to have seen that.
async fn nudge(cluster: &Cluster, namespace: &str, limit: u32) -> Result<()> {
    let patch = json!({"spec": {"revisionHistoryLimit": limit}});
    cluster.patch::<StatefulSet>(namespace, "ledger", &patch).await?;
    cluster.patch::<DaemonSet>(namespace, "agent", &patch).await?;
    both_settled(cluster, namespace).await
}

async fn census(cluster: &Cluster, namespace: &str) -> Result<impl PartialEq + use<>> {
    Ok((uids::<Pod>(cluster, namespace).await?, uids::<ControllerRevision>(cluster, namespace).await?))
}

/// Goes back by one revision, which must reuse that revision and replace every pod.
async fn undo(cluster: &Cluster, namespace: &str, history: [&str; 2]) -> Result<()> {
    let (pods, revisions) =
        (uids::<Pod>(cluster, namespace).await?, uids::<ControllerRevision>(cluster, namespace).await?);
    for set in ["statefulset/ledger", "daemonset/agent"] {
        cluster.kubectl(&["-n", namespace, "rollout", "undo", set]).await?;
        cluster.kubectl(&["-n", namespace, "rollout", "status", set, "--timeout=180s"]).await?;
        let said = cluster.kubectl(&["-n", namespace, "rollout", "history", set]).await?;
        let rows = said.lines().filter(|it| it.contains("first <draft> & más"));
        ensure!(rows.filter_map(|it| it.split(' ').next()).eq(history), "{said}");
    }
    both_settled(cluster, namespace).await?;
    ensure!(uids::<ControllerRevision>(cluster, namespace).await? == revisions, "a revision came or went");
    ensure!(uids::<Pod>(cluster, namespace).await?.is_disjoint(&pods), "a pod was not rolled back");
    Ok(())
}
