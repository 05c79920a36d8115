//! Whether a pod costs the same in a large cluster as in a small one. A shadow replica plans a replayed cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use shoal_harness::{Replica, until};
use shoal_sandbox::{Signal, Usage};

use crate::apps::Apps;
use crate::replay::{Recording, Replay};
use crate::report::{compare, measurement};

const APP: Apps = Apps::tiny(1, 20, 1);
const EVENTS: usize = 30_000;

#[derive(Clone, Copy, Debug)]
struct PodCount(usize);

pub async fn run(rounds: u32) -> Result<()> {
    let cluster = &APP.conditions.start_cluster().await?;
    APP.populate(cluster).await?;
    let recording = Arc::new(Recording::take(cluster).await?);
    let start = async |pods: usize| {
        let replay = Replay::start(cluster, recording.clone(), pods / APP.pods as usize).await?;
        let kubeconfig = format!("--kubeconfig={}", replay.kubeconfig.display());
        let replica = cluster
            .start_replica("shadow", &["--shadow", "--use-service-account-credentials=false", &kubeconfig])?;
        let usage = until("every pod to be cached and planned", async || {
            let cached = replica.metric("shoal_cache_objects{resource=\"pods\"}").await?;
            ensure!(cached == pods as f64 && replica.http("/readyz").await?.0 == 200, "{cached} pods");
            idle(&replica).await
        });
        anyhow::Ok((usage.await?, replay, replica))
    };
    compare(
        "Beyond a replica with 20 pods",
        rounds,
        &[PodCount(1000), PodCount(10_000), PodCount(100_000)],
        async |PodCount(pods)| {
            let (base, _, replica) = start(APP.pods as usize).await?;
            replica.stop(Signal::Kill).await?;
            let (filled, replay, replica) = start(pods).await?;
            replay.change_pods(EVENTS);
            let changed = until("the events to be worked off", async || idle(&replica).await).await?;
            replica.stop(Signal::Kill).await?;
            let micros = |from: &Usage, to: &Usage| (to.cpu.as_secs_f64() - from.cpu.as_secs_f64()) * 1e6;
            Ok(vec![
                measurement(
                    "Memory a pod, bytes",
                    0,
                    (filled.rss_anon as f64 - base.rss_anon as f64) / pods as f64,
                ),
                measurement("CPU to list and plan a pod, µs", 0, micros(&base, &filled) / pods as f64),
                measurement(
                    "CPU a pod event, with its plans, µs",
                    0,
                    micros(&filled, &changed) / EVENTS as f64,
                ),
            ])
        },
    )
    .await
}

/// Fails unless the replica is idle for a second.
async fn idle(replica: &Replica) -> Result<Usage> {
    let before = replica.usage()?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let busy = replica.usage()?.cpu - before.cpu;
    ensure!(busy <= Duration::from_millis(10), "busy for {busy:?}");
    Ok(before)
}
