//! Plays what the Kubernetes 1.34 conformance suite requires of controllers, on a sandbox.
//!
//! Each scenario stands for one upstream test. The run under KCM shows that the scenarios ask for nothing that
//! KCM does not do. `SHOAL_SCENARIO` picks the scenarios whose names contain it.

mod cron_job;
mod daemon_set;
mod deployment;
mod disruption;
mod endpoints;
mod garbage;
mod job;
mod namespace;
mod quota;
mod replicas;
mod stateful_set;
mod support;
mod taints;
mod volumes;

use std::time::Duration;

use anyhow::Result;
use shoal_harness::Cluster;
use shoal_sandbox::Sandbox;
use shoal_sandbox::faults::TcpProxy;

use crate::support::{Scenario, choose, play};

fn scenarios() -> Result<Vec<Scenario>> {
    let areas = [
        cron_job::SCENARIOS,
        daemon_set::SCENARIOS,
        deployment::SCENARIOS,
        disruption::SCENARIOS,
        endpoints::SCENARIOS,
        garbage::SCENARIOS,
        job::SCENARIOS,
        namespace::SCENARIOS,
        quota::SCENARIOS,
        replicas::SCENARIOS,
        stateful_set::SCENARIOS,
        taints::SCENARIOS,
        volumes::SCENARIOS,
    ];
    let all = areas.concat();
    assert_eq!(all.len(), 86, "upstream has 94 such tests, of which 8 need real containers");
    choose(all)
}

async fn ring() -> Result<Cluster> {
    let cluster = Cluster::bare(Sandbox::builder()).await?;
    cluster.start_ring(3, &cluster.key_flags().each_ref().map(String::as_str)).await?;
    Ok(cluster)
}

#[tokio::test(flavor = "multi_thread")]
async fn under_kcm() -> Result<()> {
    let scenarios = scenarios()?;
    let cluster = Cluster::bare(Sandbox::builder()).await?;
    let _kcm = cluster.start_kcm(&["--leader-elect=false"]).await?;
    play(&scenarios, &cluster, cluster.api_server_address()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn under_shoal() -> Result<()> {
    let (scenarios, cluster) = (scenarios()?, ring().await?);
    play(&scenarios, &cluster, cluster.api_server_address()).await
}

/// The suite usually runs outside the cluster, where a controller can act between any two of its requests.
#[tokio::test(flavor = "multi_thread")]
async fn under_shoal_with_a_slow_client() -> Result<()> {
    let (scenarios, cluster) = (scenarios()?, ring().await?);
    let link = TcpProxy::to(cluster.api_server_address()).await?;
    link.set_round_trip(Duration::from_millis(40));
    play(&scenarios, &cluster, link.address()).await
}
