//! A pod watch gets 100 KB a second while pods change four times as fast, so its cache falls ever further behind.

use anyhow::{Result, ensure};
use shoal_harness::{Cluster, until};
use shoal_sandbox::eventually;
use shoal_shard::{Partition, RingView};

use crate::setup::{
    EVENTUALLY, KCM_LIMIT, proxy, report, secs, share, start_leading_kcm, start_proxied_ring, through,
};

const FAULT: &str = "one pod watch gets 100 KB/s: deleted pods are replaced";
const BYTES_A_SECOND: u32 = 100_000;
const LAG: &str = "shoal_cache_lag_seconds";

#[tokio::test]
async fn a_peer_serves_the_keys_of_a_replica_that_lags() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let (proxies, canaries) = start_proxied_ring(&cluster).await?;
    let slow = cluster.replicas().remove(0);
    proxies[0].limit_watches("/pods", BYTES_A_SECOND);
    let handed_over = async || {
        ensure!(cluster.ring().await?.members[0].partitions.is_empty(), "it holds partitions");
        let member = cluster.member(&slow.identity).await?;
        ensure!(share(&member) == 0 && member["standby"].is_string(), "{member}");
        ensure!(member["lagging"]["pods"].is_number(), "{member}");
        ensure!(slow.series(LAG, &["\"pods\""]).await? > 0.0);
        Ok(())
    };
    let (waits, handed_over) = cluster
        .with_pod_events(async {
            let handed_over =
                eventually("the replica that lags to hand over, and to say why", secs(30), handed_over);
            Ok(tokio::join!(canaries.probe_pod_watch(secs(20)), handed_over))
        })
        .await?;
    let waits = waits?;
    report(FAULT, "shoal", &waits);
    waits.longest()?;
    handed_over?;

    proxies[0].heal();
    cluster.balanced().await?;
    canaries.served_within(secs(10)).await.map(drop)
}

#[tokio::test]
async fn nothing_moves_when_all_lag_alike() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let (proxies, canaries) = start_proxied_ring(&cluster).await?;
    let epochs =
        |ring: RingView| Vec::from_iter(Partition::all().map(|it| ring.owner(it).map(|it| it.epoch)));
    let before = epochs(cluster.ring().await?);
    proxies.iter().for_each(|proxy| proxy.limit_watches("/pods", BYTES_A_SECOND));
    let far_behind = until("each replica to be twice as far behind as a handover takes", async || {
        for replica in cluster.replicas() {
            let lag = replica.series(LAG, &["\"pods\""]).await?;
            ensure!(lag >= 16.0, "{} lags by {lag} s", replica.identity);
        }
        Ok(())
    });
    cluster.with_pod_events(far_behind).await?;
    ensure!(epochs(cluster.ring().await?) == before, "partitions moved: {}", cluster.shards(&[]).await?);

    proxies.iter().for_each(|proxy| proxy.heal());
    canaries.served_within(secs(20)).await.map(drop)
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_when_its_leader_lags() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let proxy = proxy(&cluster).await?;
    let (_leader, canaries) = start_leading_kcm(&cluster, &[&through(&proxy)]).await?;
    let _standby = cluster.start_standby_kcm(&[]).await?;
    proxy.limit_watches("/pods", BYTES_A_SECOND);
    report(FAULT, "KCM", cluster.with_pod_events(canaries.probe_pod_watch(KCM_LIMIT)).await?);
    proxy.heal();
    canaries.served_within(EVENTUALLY).await.map(drop)
}
