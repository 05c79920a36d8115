//! Every kind of workload passes between KCM and shoal with its pods and its history.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ControllerRevision;
use k8s_openapi::api::core::v1::Pod;
use shoal_harness::Cluster;

use super::handover::{KCM, managers_in_order, to_shoal};
use super::sets::uids;
use super::workloads::{install, settled, touch_workloads, undisturbed};

#[tokio::test]
async fn workloads_change_managers_and_nothing_comes_or_goes() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox()).await?;
    let (by_kcm, by_shoal) = ("by-kcm", "by-shoal");
    let kcm = cluster.start_kcm(KCM).await?;
    install(cluster, by_kcm).await?;

    let since = Timestamp::now();
    to_shoal(cluster, kcm, &[]).await?;
    let _kcm = cluster.start_standby_kcm(KCM).await?;
    install(cluster, by_shoal).await?;
    let writes =
        Vec::from_iter(cluster.writes()?.into_iter().filter(|(_, it)| it.object.namespace == by_kcm));
    let ours = ["pods", "controllerrevisions", "statefulsets", "daemonsets"];
    ensure!(writes.iter().all(|(_, it)| !ours.contains(&it.object.resource.as_str())), "{writes:?}");
    touch_workloads(cluster, by_kcm, 2).await?;
    undisturbed(cluster, by_kcm, since)?;
    tokio::try_join!(undo(cluster, by_kcm, ["2", "3"]), undo(cluster, by_shoal, ["2", "3"]))?;

    let since = Timestamp::now();
    cluster.stop_ring().await?;
    for namespace in [by_kcm, by_shoal] {
        touch_workloads(cluster, namespace, 3).await?;
        undisturbed(cluster, namespace, since)?;
    }
    // Only equal bytes let KCM find a revision that is not the newest.
    undo(cluster, by_shoal, ["3", "4"]).await?;
    assert_eq!(managers_in_order(cluster)?, ["KCM", "shoal", "KCM"]);
    Ok(())
}

/// Takes the sets back by one revision, which must reuse that revision and replace each of their pods.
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
    settled(cluster, namespace).await?;
    ensure!(uids::<ControllerRevision>(cluster, namespace).await? == revisions, "a revision came or went");
    let replaced = uids::<Pod>(cluster, namespace).await?.difference(&pods).count();
    ensure!(replaced == 5, "{replaced} pods were rolled back");
    Ok(())
}
