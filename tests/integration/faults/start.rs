//! A replica that starts together with its API server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use shoal_harness::{Cluster, until};
use shoal_sandbox::faults::ProxyAction;

use super::proxied::ProxiedCluster;

const LOADING_ROLES: Duration = Duration::from_secs(2);

#[tokio::test]
async fn brief_refusals_at_start_end_no_replica() -> Result<()> {
    let cluster =
        ProxiedCluster::start(Cluster::sandbox().nodes(0), 1, &["--controllers=replicaset"]).await?;
    let mut first_calls = HashMap::new();
    cluster.slots[0].proxy.set_rule(move |call| {
        let Some(path) = ["/version", "/leases"].into_iter().find(|it| call.path.contains(it)) else {
            return ProxyAction::Pass;
        };
        let first = first_calls.entry(path).or_insert_with(Instant::now);
        if first.elapsed() < LOADING_ROLES { ProxyAction::Refuse(403) } else { ProxyAction::Pass }
    });
    cluster.start_in(&cluster.slots[0])?;
    until("the replica to join", async || {
        cluster.nobody_has_exited()?;
        cluster.ring().await
    })
    .await?;
    cluster.balanced().await.map(drop)
}
