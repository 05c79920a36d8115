//! Many replicas start at once, and compete for the Leases and for the CPU.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shoal_harness::{Canaries, Cluster, optimised_shoal, shoal_at, until};

use crate::setup::{report, report_time, secs};

const AT_ONCE: usize = 16;

/// Starts replicas up to `count`, and waits until the shares differ by 1 at most.
async fn grow_to(cluster: &Cluster, program: &Path, count: usize) -> Result<Duration> {
    let began = Instant::now();
    for index in cluster.replicas().len()..count {
        cluster.start_replica_from(shoal_at(program), &format!("shoal-{index}"), &[])?;
    }
    until("even shares", async || {
        let ring = cluster.ring().await?;
        let mut shares = Vec::from_iter(ring.members.iter().map(|member| member.partitions.len()));
        shares.sort_unstable();
        let is_whole = shares.len() == count && ring.unowned.is_empty();
        ensure!(is_whole && shares[count - 1] - shares[0] <= 1, "{shares:?}");
        Ok(began.elapsed())
    })
    .await
}

#[tokio::test]
async fn sixteen_start_at_once_and_one_more_gets_its_share() -> Result<()> {
    // Seventeen replicas of a debug build would fill two cores with renewals alone.
    let program = optimised_shoal(env!("CARGO_TARGET_TMPDIR"))?;
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let sixteen = grow_to(&cluster, &program, AT_ONCE).await;
    report_time("16 replicas start at once: even shares", "shoal", &sixteen);
    sixteen?;
    let one_more = grow_to(&cluster, &program, AT_ONCE + 1).await;
    report_time("a 17th joins: even shares", "shoal", &one_more);
    Canaries::in_each_share(&cluster, 1).await?.served_within(secs(20)).await?;
    let mut lost = 0.0;
    for replica in cluster.replicas() {
        // The series exists only once a partition has been lost.
        lost += replica.series("shoal_partition_handovers_total", &["\"lost\""]).await.unwrap_or(0.0);
        replica.ready().await?;
    }
    report("17 replicas: partitions lost", "shoal", lost);
    ensure!(lost == 0.0, "{lost} partitions were lost");
    one_more.map(drop)
}
