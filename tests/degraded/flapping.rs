//! A replica is killed each time that it has been given partitions.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shoal_harness::{Cluster, until};
use shoal_sandbox::{Signal, eventually};

use crate::setup::{report_time, secs, start_ring};

const FLAPPING: &str = "shoal-0";
/// A wait counts from the revocation, which the test sees a little later.
const SEEN_LATE: Duration = secs(2);
/// The time to start, to fill the caches and to be handed partitions.
const JOINING: Duration = secs(12);

/// Kills the replica, and starts it again once it is revoked. Returns the time of that.
async fn crash(cluster: &Cluster) -> Result<Instant> {
    for replica in cluster.replicas().iter().filter(|it| it.identity == FLAPPING) {
        replica.stop(Signal::Kill).await?;
    }
    until("the replica to be revoked", async || {
        ensure!(cluster.ring().await?.members.iter().all(|it| it.identity.to_string() != FLAPPING));
        Ok(())
    })
    .await?;
    cluster.start_replica(FLAPPING, &[])?;
    Ok(Instant::now())
}

async fn holds_partitions(cluster: &Cluster, limit: Duration) -> Result<()> {
    let holds = eventually("the replica to get partitions", limit, async || {
        let ring = cluster.ring().await?;
        ensure!(
            ring.members.iter().any(|it| it.identity.to_string() == FLAPPING && !it.partitions.is_empty())
        );
        Ok(())
    });
    Ok(holds.await?)
}

#[tokio::test]
async fn a_flapping_member_waits_ever_longer() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let canaries = start_ring(&cluster, |_| Vec::new()).await?;
    for (crashes, expected) in [(1, secs(0)), (2, secs(15)), (3, secs(30))] {
        let revoked = crash(&cluster).await?;
        let waited =
            async { holds_partitions(&cluster, expected + JOINING).await.map(|()| revoked.elapsed()) };
        let (waited, served) = tokio::join!(waited, canaries.served_within(secs(10)));
        report_time(&format!("the wait for partitions after crash {crashes}"), "shoal", &waited);
        ensure!(waited? + SEEN_LATE >= expected, "after crash {crashes} it did not wait for {expected:?}");
        served?;
        cluster.balanced().await?;
    }

    // It would now wait for a minute, but not while nobody else can work.
    crash(&cluster).await?;
    until("the replica to be ready, and to say why it waits", async || {
        let member = cluster.member(FLAPPING).await?;
        ensure!(member["ready"] == true && member["standby"].is_string(), "{member}");
        Ok(())
    })
    .await?;
    for replica in cluster.replicas().iter().filter(|it| it.identity != FLAPPING) {
        replica.stop(Signal::Term).await?;
    }
    canaries.served_within(secs(10)).await.map(drop)
}
