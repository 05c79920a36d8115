//! Flags whose effect shows only on a cluster.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::json;
use shoal_harness::{Cluster, replica_set, until};

#[tokio::test]
async fn another_lease_one_worker_and_a_short_resync() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let lease = json!({"metadata": {"name": "other.lock"}, "spec": {"holderIdentity": "kcm", "leaseDurationSeconds": 999}});
    cluster.create::<Lease>("kube-public", &lease).await?;
    cluster.create::<ServiceAccount>("default", &json!({"metadata": {"name": "default"}})).await?;
    let sets = ["a", "b", "c", "d", "e", "f"];
    for name in sets {
        cluster.create::<ReplicaSet>("default", &replica_set(name, 4)).await?;
    }
    let line = format!(
        "--kubeconfig={} --controllers=replicaset --concurrent-replicaset-syncs=1 --min-resync-period=200ms \
         --leader-elect-resource-namespace=kube-public --leader-elect-resource-name=other.lock \
         --leader-elect-lease-duration=2m17s",
        cluster.admin().kubeconfig().display()
    );
    let replica = cluster.start_replica("shoal-0", &Vec::from_iter(line.split(' ')))?;
    until("the replica to wait for that Lease", async || {
        ensure!(replica.log().contains("waiting for kube-controller-manager's Lease"));
        Ok(())
    })
    .await?;
    assert!(cluster.writes()?.is_empty());
    assert!(matches!(cluster.ring().await?.kcm, shoal_shard::KcmHolder::Other(holder) if holder == "kcm"));

    cluster.patch::<Lease>("kube-public", "other.lock", &json!({"spec": {"holderIdentity": null}})).await?;
    cluster.wait_for::<Lease>("kube-public", "other.lock", "/spec/leaseDurationSeconds", 137).await?;
    for name in sets {
        cluster.wait_for::<ReplicaSet>("default", name, "/status/availableReplicas", 4).await?;
    }
    assert!(!cluster.exists::<Lease>("kube-system", "kube-controller-manager").await?);

    // With more workers, the sets' batches of pods would be mixed.
    let mut creations = cluster.audit()?;
    creations.retain(|it| it.verb == "create" && it.object.resource == "pods" && it.owner.is_some());
    creations.sort_by_key(|it| it.received);
    let mut owners: Vec<_> = creations.into_iter().filter_map(|it| Some(it.owner?.name)).collect();
    owners.dedup();
    assert_eq!(owners.len(), sets.len(), "{owners:?}");

    let reconciles = replica.metric("controller_runtime_reconcile_total").await?;
    until("reconciles that nothing caused", async || {
        ensure!(replica.metric("controller_runtime_reconcile_total").await? > reconciles + 40.0);
        Ok(())
    })
    .await
}
