//! A replica that starts together with its API server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use shoal_harness::{Cluster, until};
use shoal_sandbox::faults::Fate;

use super::rig::Rig;

const LOADING_ROLES: Duration = Duration::from_secs(2);

#[tokio::test]
async fn passing_refusals_end_no_replica() -> Result<()> {
    let rig = Rig::start(Cluster::sandbox().nodes(0), 1, &["--controllers=replicaset"]).await?;
    let mut first_calls = HashMap::new();
    rig.seats[0].proxy.set_rule(move |call| {
        let Some(stage) = ["/version", "/leases"].into_iter().find(|it| call.path.contains(it)) else {
            return Fate::Pass;
        };
        let first = first_calls.entry(stage).or_insert_with(Instant::now);
        if first.elapsed() < LOADING_ROLES { Fate::Refuse(403) } else { Fate::Pass }
    });
    rig.fill(&rig.seats[0])?;
    until("the replica to join", async || {
        rig.nobody_has_exited()?;
        rig.ring().await
    })
    .await?;
    rig.balanced().await.map(drop)
}
