//! Runs one case under the caps on memory and time, beside a canary workload.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use shoal_harness::{Cluster, replica_set};
use shoal_sandbox::{Builder, eventually};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

/// The most anonymous memory that a replica may have, in MiB.
const MEMORY: u64 = 384;
const TIME: Duration = Duration::from_mins(25);
const CANARY: &str = "canary";

/// `full`, or the share of it that is asked for.
pub fn scaled(full: usize) -> usize {
    let percent = std::env::var("SHOAL_LIMITS_PERCENT").map_or(Ok(100), |it| it.parse::<usize>());
    (full * percent.expect("SHOAL_LIMITS_PERCENT must be a whole number")).div_ceil(100).max(2)
}

/// Runs `case` on two replicas. It fails if one passes the cap on memory, or if the canary waits for 90 s.
pub async fn run_capped(
    name: &str,
    sandbox: Builder,
    case: impl AsyncFnOnce(&Cluster) -> Result<()>,
) -> Result<()> {
    static ALONE: Mutex<()> = Mutex::const_new(());
    let _alone = ALONE.lock().await;
    let cluster = Cluster::bare(sandbox.audit(false)).await?;
    cluster.start_ring(2, &[]).await?;
    cluster.namespace(CANARY).await?;
    let (began, peak, slowest, rounds) =
        (Instant::now(), Cell::new(0), Cell::new(Duration::ZERO), Cell::new(0));
    let memory = async {
        loop {
            for replica in cluster.replicas() {
                peak.set(peak.get().max(replica.usage().map_or(0, |it| it.rss_anon >> 20)));
                ensure!(peak.get() <= MEMORY, "{} has {} MiB", replica.identity, peak.get());
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    let canary = async {
        loop {
            let began = Instant::now();
            probe_canary(&cluster, &format!("c-{}", rounds.get())).await.context("the canary is stuck")?;
            slowest.set(slowest.get().max(began.elapsed()));
            rounds.set(rounds.get() + 1);
            sleep(Duration::from_secs(1)).await;
        }
    };
    let outcome: Result<()> = tokio::select! {
        outcome = timeout(TIME, case(&cluster)) => outcome.context("it ran out of time").flatten(),
        outcome = memory => outcome,
        outcome = canary => outcome,
    };
    let (time, peak, slowest, rounds) = (began.elapsed(), peak.get(), slowest.get(), rounds.get());
    println!("{name}: {time:.0?}, {peak} MiB at most, the slowest of {rounds} canaries {slowest:.1?}");
    outcome?;
    ensure!(cluster.replicas().len() == 2, "a replica has exited");
    probe_canary(&cluster, "last").await
}

/// Checks that a new ReplicaSet gets its pod, and that the pod is collected with it. Each name is another key.
async fn probe_canary(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.create::<ReplicaSet>(CANARY, &replica_set(name, 1)).await?;
    cluster.wait_for::<ReplicaSet>(CANARY, name, "/status/replicas", 1).await?;
    cluster.delete::<ReplicaSet>(CANARY, name).await?;
    shoal_harness::until("the canary's pod to go", async || {
        let pods = cluster.list::<Pod>(CANARY, &format!("app={name}")).await?;
        ensure!(pods.iter().all(|it| it["metadata"]["deletionTimestamp"].is_string()), "it is there");
        Ok(())
    })
    .await
}

/// Replaces a replica, so that one hands its keys over and one lists everything from nothing.
pub async fn restart_one(cluster: &Cluster) -> Result<()> {
    let oldest = cluster.replicas().remove(0);
    ensure!(oldest.stop(shoal_sandbox::Signal::Term).await?.success());
    cluster.start_replica(&oldest.identity, &[])?;
    poll_slowly("the ring to balance", async || cluster.balanced().await).await.map(drop)
}

/// Waits for work that may take the whole of a case's time, and polls once a second.
pub async fn poll_slowly<T>(what: &str, check: impl AsyncFn() -> Result<T>) -> Result<T> {
    let seldom = async || {
        sleep(Duration::from_secs(1)).await;
        check().await
    };
    let began = Instant::now();
    let found = eventually(what, TIME, seldom).await?;
    println!("  waited {:.0?} for {what}", began.elapsed());
    Ok(found)
}

/// Makes that many objects, several at a time.
pub async fn create_many(count: usize, make: impl AsyncFn(usize) -> Result<Value>) -> Result<()> {
    stream::iter(0..count).map(|at| make(at)).buffer_unordered(8).try_for_each(async |_| Ok(())).await
}
