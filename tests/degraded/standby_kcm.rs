//! When no replica can work, the ring lets go of KCM's Lease, so that a stock KCM that stands by takes over.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shoal_harness::Cluster;
use shoal_sandbox::faults::{Proxy, ProxyAction, WatchEnd};
use shoal_sandbox::{Signal, eventually};
use shoal_shard::KcmHolder;

use crate::setup::{EVENTUALLY, report, secs, start_proxied_ring};

async fn takes_over(fault: &str, limit: Duration, inject: impl Fn(&Proxy)) -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let (proxies, canaries) = start_proxied_ring(&cluster).await?;
    let standby = cluster.start_standby_kcm(&[]).await?;
    proxies.iter().for_each(inject);
    // Work that comes sooner could still pass the write gate.
    let stopped = eventually("the canaries to wait", secs(30), async || {
        ensure!(canaries.probe(secs(2)).await?.longest().is_err(), "they are served");
        Ok(())
    });
    let began = std::time::Instant::now();
    stopped.await?;
    let waits = canaries.probe(limit.saturating_sub(began.elapsed())).await?;
    let served = waits.longest().map(|_| format!("{:.1} s", began.elapsed().as_secs_f64()));
    report(
        &format!("{fault}: until a standby KCM serves"),
        "shoal",
        served.as_ref().unwrap_or(&waits.to_string()),
    );
    served?;
    ensure!(matches!(cluster.ring().await?.kcm, KcmHolder::Other(_)), "KCM does not hold its Lease");

    // Replicas that are well again leave the work to KCM for as long as it leads.
    proxies.iter().for_each(Proxy::heal);
    canaries.always_served_within(secs(10), secs(10)).await?;
    let audit = cluster.audit()?;
    let by_kcm =
        audit.iter().find(|it| it.user_agent.starts_with("kube-controller-manager") && it.succeeded());
    let led_from = by_kcm.context("KCM wrote nothing")?.received;
    let beside = Vec::from_iter(cluster.writes()?.into_iter().filter(|(_, it)| it.received > led_from));
    ensure!(beside.is_empty(), "shoal acted beside KCM: {beside:#?}");

    standby.stop(Signal::Kill).await?;
    canaries.served_within(EVENTUALLY).await.map(drop)
}

#[tokio::test]
async fn a_standby_takes_over_when_the_rings_leases_cannot_be_written() -> Result<()> {
    takes_over("the ring's Lease writes are refused", secs(60), |proxy| {
        proxy.set_rule(|call| {
            match call.writes_lease() && !call.path.ends_with("/kube-controller-manager") {
                true => ProxyAction::Refuse(500),
                false => ProxyAction::Pass,
            }
        });
    })
    .await
}

#[tokio::test]
async fn a_standby_takes_over_when_no_replica_can_read_pods() -> Result<()> {
    takes_over("no replica can list or watch pods", secs(120), |proxy| {
        proxy.set_rule(|call| match call.method == http::Method::GET && call.path.ends_with("/pods") {
            true => ProxyAction::Refuse(500),
            false => ProxyAction::Pass,
        });
        proxy.cut_watches(WatchEnd::Broken);
    })
    .await
}
