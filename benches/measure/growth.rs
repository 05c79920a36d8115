//! What one replica needs in a very large cluster. A shadow replica plans its share of a replayed one.
//!
//! It sends no writes and joins no ring, so what those cost is not in these figures.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use shoal_harness::{Cluster, Replica, shoal};
use shoal_sandbox::{Signal, Usage, eventually};

use crate::apps::Apps;
use crate::conditions::{Conditions, NODES};
use crate::recording::Recording;
use crate::replay::Replay;
use crate::report::{Measurement, compare, measurement};

const APP: Apps = Apps { deployments: 1, pods: 20, namespaces: 1, conditions: Conditions::PRODUCTION };
/// As with 150,000 pods on 5,000 nodes.
const PODS_A_NODE: usize = 30;
/// How many events come as fast as the replica takes them, and how many come one by one.
const BURST: usize = 100_000;
const TRICKLE: usize = 2000;
const TRICKLE_INTERVAL: Duration = Duration::from_millis(4);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The sizes of the cluster
    #[arg(long, default_value = "10000,150000,1000000", value_delimiter = ',')]
    pods: Vec<usize>,
    /// The sizes of the ring whose share of the keys the replica takes; 0 for no keys
    #[arg(long, default_value = "1,4,16,0", value_delimiter = ',')]
    replicas: Vec<usize>,
}

/// The replica holds one part in so many of the keys.
#[derive(Clone, Copy)]
struct Share(usize);

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { f.write_str("No keys") } else { write!(f, "1 of {}", self.0) }
    }
}

pub async fn run(args: Args, rounds: u32) -> Result<()> {
    let cluster = &APP.conditions.start_cluster().await?;
    APP.populate(cluster).await?;
    let recording = &Arc::new(Recording::take(cluster, &APP).await?);
    let shares = Vec::from_iter(args.replicas.into_iter().map(Share));
    for pods in args.pods {
        let round = async |share| round(cluster, recording, pods, share).await;
        compare(&format!("{pods} production pods"), rounds, &shares, round).await?;
    }
    Ok(())
}

async fn round(
    cluster: &Cluster,
    recording: &Arc<Recording>,
    pods: usize,
    share: Share,
) -> Result<Vec<Measurement>> {
    let (apps, node_copies) =
        (pods.div_ceil(APP.pods as usize).max(1), pods.div_ceil(PODS_A_NODE * NODES).max(1));
    let mut replay = Replay::start(cluster, recording.clone(), apps, node_copies).await?;
    let mut command = shoal();
    command.env("SHOAL_SHADOW_SHARE", share.0.to_string()).env("RUST_LOG", "warn");
    let kubeconfig = format!("--kubeconfig={}", replay.kubeconfig.display());
    let flags = [
        "--shadow",
        "--use-service-account-credentials=false",
        // The replayed nodes send no heartbeats, and never get the annotation that suits their number.
        "--node-monitor-grace-period=1h",
        "--controllers=*,-ttl-controller",
        &kubeconfig,
    ];
    let began = Instant::now();
    let replica = cluster.start_replica_from(command, "shadow", &flags)?;
    let until_ready = eventually("the caches to be filled", Duration::from_mins(10), async || {
        ensure!(replica.http("/readyz").await?.0 == 200, "it is not ready");
        Ok(())
    });
    tokio::select! {
        ready = until_ready => ready?,
        _ = replica.wait() => bail!("the replica exited:\n{}", replica.log_tail(20)),
    }
    let ready = began.elapsed();
    let filled = idle(&replica).await?;
    let cached = replica.metric("shoal_cache_objects{resource=\"pods\"}").await? as usize;
    ensure!(cached == apps * APP.pods as usize, "{cached} pods are cached");

    let burst_began = Instant::now();
    replay.change_pods(BURST, Duration::ZERO).await?;
    let rate = BURST as f64 / burst_began.elapsed().as_secs_f64();
    let after_burst = idle(&replica).await?;
    replay.change_pods(TRICKLE, TRICKLE_INTERVAL).await?;
    let after_trickle = idle(&replica).await?;
    let reconciles = replica.metric("controller_runtime_reconcile_total").await?;
    replica.stop(Signal::Kill).await?;
    let micros = |from: &Usage, to: &Usage| (to.cpu - from.cpu).as_secs_f64() * 1e6;
    Ok(vec![
        measurement("Memory, MiB", 0, filled.rss_anon as f64 / f64::from(1 << 20)),
        measurement("Memory a pod, bytes", 0, filled.rss_anon as f64 / cached as f64),
        measurement("Until the caches are filled, s", 1, ready.as_secs_f64()),
        measurement("CPU to list and plan a pod, µs", 0, filled.cpu.as_secs_f64() * 1e6 / cached as f64),
        measurement("CPU a pod event in a burst, µs", 0, micros(&filled, &after_burst) / BURST as f64),
        measurement("Pod events a second in that burst", 0, rate),
        measurement(
            "CPU a pod event that comes alone, µs",
            0,
            micros(&after_burst, &after_trickle) / TRICKLE as f64,
        ),
        measurement("Reconciles", 0, reconciles),
    ])
}

/// Waits for a second in which the replica is idle, and returns what it had used before.
async fn idle(replica: &Replica) -> Result<Usage> {
    let idle = eventually("the replica to be idle", Duration::from_mins(10), async || {
        let before = replica.usage()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        let busy = replica.usage()?.cpu - before.cpu;
        ensure!(busy.is_zero(), "busy for {busy:?}");
        Ok(before)
    });
    Ok(idle.await?)
}
