//! A replica that cannot work says so in its probes, or ends.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::json;
use shoal_harness::{Cluster, shoal, until};
use shoal_sandbox::eventually;
use shoal_sandbox::faults::ProxyAction;
use tokio::time::sleep;

use crate::setup::{REPLICAS, report_time, secs, start_proxied_ring, working_canaries};

const REFUSED_FOR: Duration = secs(35);

/// Fails unless each replica is alive, and unready because of its Lease.
async fn blames_its_lease(cluster: &Cluster) -> Result<()> {
    let replicas = cluster.replicas();
    ensure!(replicas.len() == REPLICAS, "a replica has exited");
    for replica in replicas {
        let (status, body) = replica.http("/readyz").await?;
        ensure!(
            status == 503 && body.contains("Lease"),
            "/readyz of {} says {status}: {body}",
            replica.identity
        );
        ensure!(replica.http("/healthz").await?.0 == 200, "/healthz fails, although a restart cannot help");
    }
    Ok(())
}

#[tokio::test]
async fn readyz_fails_with_the_reason_while_lease_writes_are_refused() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let (proxies, canaries) = start_proxied_ring(&cluster).await?;
    let began = Instant::now();
    for proxy in &proxies {
        proxy.set_rule(|call| if call.writes_lease() { ProxyAction::Refuse(500) } else { ProxyAction::Pass });
    }
    let failed = eventually("/readyz to fail", REFUSED_FOR, async || blames_its_lease(&cluster).await).await;
    let failed = failed.map(|()| began.elapsed()).map_err(Into::into);
    report_time("Lease writes are refused: until /readyz fails", "shoal", &failed);
    failed?;
    while began.elapsed() < REFUSED_FOR {
        blames_its_lease(&cluster).await?;
        sleep(secs(1)).await;
    }

    proxies.iter().for_each(|proxy| proxy.heal());
    let longest = canaries.served_within(secs(20)).await;
    report_time("Lease writes are accepted again", "shoal", &longest);
    longest?;
    for replica in cluster.replicas() {
        until("/readyz to pass", async || replica.ready().await).await?;
    }
    Ok(())
}

/// Sets off a failpoint in one replica, which must end or fail `/healthz`, while its peers take over its keys.
async fn is_noticed(failpoint: &str, limit: Duration) -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let mut command = shoal();
    command.env("SHOAL_FAILPOINTS", failpoint);
    let faulty = cluster.start_replica_from(command, "shoal-0", &[])?;
    faulty.allow_panic();
    for index in 1..REPLICAS {
        cluster.start_replica(&format!("shoal-{index}"), &[])?;
    }
    let canaries = working_canaries(&cluster).await?;
    ensure!(faulty.http("/healthz").await?.0 == 200);

    let began = Instant::now();
    cluster.create::<ServiceAccount>("default", &json!({"metadata": {"name": "failpoint"}})).await?;
    let noticed = eventually("the replica to end, or /healthz to fail", limit, async || {
        match faulty.exit_status()? {
            Some(status) => ensure!(!status.success(), "it ended as if nothing was wrong"),
            None => ensure!(faulty.http("/healthz").await?.0 != 200, "/healthz passes"),
        }
        Ok(began.elapsed())
    });
    let (noticed, served) = tokio::join!(noticed, canaries.always_served_within(secs(20), secs(5)));
    let noticed = noticed.map_err(Into::into);
    report_time(&format!("{failpoint}: until the process ends or /healthz fails"), "shoal", &noticed);
    report_time(&format!("{failpoint}: the longest wait"), "shoal", &served);
    noticed.and(served).map(drop)
}

#[tokio::test]
async fn a_panic_in_a_watch_is_noticed() -> Result<()> {
    is_noticed("panic-watch", secs(15)).await
}

#[tokio::test]
async fn a_panic_in_a_controller_actor_is_noticed() -> Result<()> {
    is_noticed("panic-controller", secs(15)).await
}

#[tokio::test]
async fn a_runtime_that_hangs_is_noticed() -> Result<()> {
    is_noticed("hang", secs(45)).await
}
