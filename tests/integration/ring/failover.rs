use std::time::Duration;

use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::{replica_set, until};
use shoal_sandbox::Signal;

use super::*;

const SETS: usize = 60;
const NS: &str = "default";

fn names() -> impl Iterator<Item = String> {
    (0..SETS).map(|n| format!("set-{n}"))
}

async fn scale(cluster: &Cluster, replicas: usize) -> Result<()> {
    let patch = json!({"spec": {"replicas": replicas}});
    try_join_all(names().map(async |name| cluster.patch::<ReplicaSet>(NS, &name, &patch).await))
        .await
        .map(drop)
}

/// Waits until every set has its pods, and checks that no other pod ever existed.
async fn settled(cluster: &Cluster, replicas: usize) -> Result<()> {
    for name in names() {
        cluster.wait_for::<ReplicaSet>(NS, &name, "/status/availableReplicas", replicas).await?;
    }
    // Creates are not counted: one whose sender was killed can be stored, and yet audited as failed.
    let pods = cluster.list::<Pod>(NS, "").await?.len();
    let deleted =
        cluster.audit()?.iter().filter(|it| it.verb == "delete" && it.object.resource == "pods").count();
    ensure!(
        (pods, deleted) == (SETS * replicas, 0),
        "{pods} pods and {deleted} deleted, for sets of {replicas}"
    );
    Ok(())
}

#[tokio::test]
async fn keys_move_without_a_pod_too_many() -> Result<()> {
    let cluster = Cluster::start().await?;
    try_join_all(names().map(async |name| cluster.create::<ReplicaSet>(NS, &replica_set(&name, 1)).await))
        .await?;
    settled(&cluster, 1).await?;

    // Each signal lands while pods are being created.
    for (replicas, signal) in [(2, Signal::Term), (3, Signal::Kill)] {
        let victim = cluster.replicas().remove(0);
        scale(&cluster, replicas).await?;
        victim.stop(signal).await?;
        settled(&cluster, replicas).await?;
        cluster.start_replica(&victim.identity, &[])?;
        cluster.balanced().await?;
    }

    // A replica that wakes after its keys have moved sees old triggers, and must not act on them.
    let frozen = cluster.replicas().remove(0);
    let before =
        cluster.ring().await?.members.into_iter().map(|member| member.incarnation).collect::<Vec<_>>();
    frozen.signal(Signal::Stop)?;
    let freeze = tokio::time::sleep(Duration::from_secs(12));
    scale(&cluster, 4).await?;
    settled(&cluster, 4).await?;
    freeze.await;
    frozen.signal(Signal::Cont)?;
    let ring = cluster.balanced().await?;
    let woken = ring.members.iter().find(|member| member.identity.as_str() == frozen.identity);
    assert!(woken.is_some_and(|member| !before.contains(&member.incarnation)));

    cluster.restart_api_server().await?;
    until("the API server to take writes", async || scale(&cluster, 5).await).await?;
    settled(&cluster, 5).await?;
    assert_eq!(cluster.replicas().len(), 3, "a replica exited");
    Ok(())
}

#[tokio::test]
async fn a_lock_file_proves_a_replica_dead_only_once_it_is() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let lock = format!("--lock-file={}", cluster.dir().join("lock").display());
    // No Lease expires during this test.
    let flags = [lock.as_str(), "--member-lease-duration=1h"];
    let first = cluster.start_replica("shoal-0", &flags)?;
    cluster.balanced().await?;
    let second = cluster.start_replica("shoal-1", &flags)?;
    cluster.balanced().await?;
    assert!(second.log().contains("another process holds it"));

    first.stop(Signal::Kill).await?;
    cluster.start_replica("shoal-2", &flags)?;
    cluster.balanced().await.map(drop)
}
