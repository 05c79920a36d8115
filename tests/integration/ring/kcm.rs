use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{deployment, until};
use shoal_sandbox::Signal;
use shoal_shard::KcmHolder;

use super::*;

async fn scale(cluster: &Cluster, replicas: u32) -> Result<()> {
    cluster.patch::<Deployment>("default", "web", &json!({"spec": {"replicas": replicas}})).await?;
    cluster.wait_for::<Deployment>("default", "web", "/status/availableReplicas", replicas).await.map(drop)
}

#[tokio::test]
async fn shoal_and_stock_kcm_take_turns() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let kcm = cluster.start_kcm(&[]).await?;
    cluster.create::<Deployment>("default", &deployment("web", 1)).await?;
    scale(&cluster, 1).await?;

    let replica = cluster.start_replica("shoal-0", &["--controllers=*,-garbagecollector"])?;
    until("the waiting replica to be ready", async || {
        ensure!(replica.http("/readyz").await?.0 == 200);
        Ok(())
    })
    .await?;
    scale(&cluster, 2).await?;
    assert!(matches!(cluster.ring().await?.kcm, KcmHolder::Other(_)));
    assert!(cluster.writes()?.is_empty(), "shoal acted beside KCM");
    for report in [replica.log(), inspect(&cluster, &["shards"]).await?] {
        assert!(report.contains("garbage-collector-controller"), "the unserved are not named in:\n{report}");
    }

    kcm.stop(Signal::Kill).await?;
    // Spares the test the 15 s in which KCM's Lease would lapse.
    cluster
        .patch::<Lease>(
            "kube-system",
            "kube-controller-manager",
            &json!({"spec": {"leaseDurationSeconds": 1}}),
        )
        .await?;
    cluster.wait_for_log(&["the ring holds kube-controller-manager's Lease"]).await?;
    let taken = json!({"spec": {"holderIdentity": "another", "leaseDurationSeconds": 1}});
    cluster.patch::<Lease>("kube-system", "kube-controller-manager", &taken).await?;
    cluster.wait_for_log(&["the ring has lost kube-controller-manager's Lease"]).await?;
    scale(&cluster, 3).await?;
    assert_eq!(replica.log().matches("shoal is in charge").count(), 2);
    cluster.wait_for_log(&["acquired partitions", "count="]).await?;
    let since = Timestamp::now();
    let _standby = cluster.start_standby_kcm(&[]).await?;
    scale(&cluster, 4).await?;
    let by_kcm = |event: &shoal_sandbox::AuditEvent| event.user_agent.starts_with("kube-controller-manager");
    assert!(
        !cluster.audit()?.iter().any(|it| it.received > since && by_kcm(it) && it.object.resource == "pods")
    );

    cluster.stop_ring().await?;
    cluster.wait_for_log(&["kube-controller-manager's Lease is released"]).await?;
    scale(&cluster, 5).await?;
    assert_eq!((cluster.created("pods", "default")?, cluster.created("replicasets", "default")?), (5, 1));
    Ok(())
}
