//! Shows that the oracle for progress, on which this suite and the soak rely, can fail.

use anyhow::{Result, ensure};
use http::Method;
use shoal_harness::Cluster;
use shoal_sandbox::faults::ProxyAction;

use crate::setup::{EVENTUALLY, secs, start_proxied_ring};

#[tokio::test]
async fn the_canaries_notice_a_replica_that_holds_keys_and_serves_none() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let (proxies, canaries) = start_proxied_ring(&cluster).await?;
    proxies[0].set_rule(|call| match call.method != Method::GET && call.path.contains("/pods") {
        true => ProxyAction::Refuse(500),
        false => ProxyAction::Pass,
    });
    let waits = canaries.probe(secs(8)).await?;
    ensure!(!cluster.ring().await?.members[0].partitions.is_empty(), "the replica has handed over");
    ensure!(waits.longest().is_err(), "the canaries were served in {waits}");
    waits.in_shares(|share| share != "shoal-0").longest()?;

    proxies[0].heal();
    canaries.served_within(EVENTUALLY).await.map(drop)
}
