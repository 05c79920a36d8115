//! A ring rolls from the released program to the current one and back, one replica at a time, under load.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use shoal_harness::{Cluster, name, shoal_at, until};
use shoal_sandbox::Signal;

use crate::ONE_AT_A_TIME;
use crate::allocations::{self, Allocations};
use crate::load::Load;
use crate::release::Release;
use crate::workloads::{install, touch_workloads, undisturbed};

const REPLICAS: [&str; 3] = ["shoal-0", "shoal-1", "shoal-2"];
/// It holds a workload of every kind, which the release brings up and no later step may disturb.
const NS: &str = "shop";

#[tokio::test]
async fn a_ring_rolls_from_the_release_and_back_under_load() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (released, current) = (&*Release::unpack()?.program()?, Path::new(env!("CARGO_BIN_EXE_shoal")));
    let cluster = &Cluster::bare(Cluster::sandbox()).await?;
    let flags = [cluster.key_flags().into(), allocations::flags(cluster)?].concat();
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let start = |program, identity| cluster.start_replica_from(shoal_at(program), identity, &flags);
    for identity in REPLICAS {
        start(released, identity)?;
    }
    let controllers = cluster.balanced().await?.controllers;
    install(cluster, NS).await?;
    let (since, pods) = (Timestamp::now(), pod_uids(cluster).await?);
    let (mut load, mut allocations) = (Load::start(cluster).await?, Allocations::start(cluster).await?);

    let steps =
        [current, released].into_iter().flat_map(|program| REPLICAS.map(|identity| (identity, program)));
    // `install` has used the first round.
    for ((identity, program), round) in steps.zip(2..) {
        let step = async {
            stop(cluster, identity).await?;
            start(program, identity)?;
            let served = cluster.balanced().await?.controllers;
            ensure!(served.is_superset(&controllers), "the ring serves only {served:?}");
            every_replica_writes(cluster).await?;
            touch_workloads(cluster, NS, round).await?;
            allocations.add().await?;
            for client in [released, current] {
                explains(cluster, client).await?;
            }
            undisturbed(cluster, NS, since)
        };
        let context = || format!("after {identity} was restarted as {}", program.display());
        load.during(step).await.with_context(context)?;
        // This mix of versions must finish its own work, with no pod too many, before the next takes over.
        load.check().await.with_context(context)?;
    }

    assert_eq!(pod_uids(cluster).await?, pods);
    undisturbed(cluster, NS, since)?;
    allocations.check().await?;
    cluster.stop_ring().await
}

/// Stops a replica as a rolling update does.
async fn stop(cluster: &Cluster, identity: &str) -> Result<()> {
    let replica =
        cluster.replicas().into_iter().find(|it| it.identity == identity).context("it has exited")?;
    let status = replica.stop(Signal::Term).await?;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}

/// Waits until each replica has made a write, so that neither version merely holds its partitions.
async fn every_replica_writes(cluster: &Cluster) -> Result<()> {
    let since = Timestamp::now();
    until("every replica to write", async || {
        let mut writes = cluster.writes()?;
        writes.retain(|(_, event)| event.received > since && event.succeeded());
        for identity in REPLICAS {
            ensure!(writes.iter().any(|(by, _)| by.replica == identity), "{identity} has not");
        }
        Ok(())
    })
    .await
}

/// The `explain` command of `program` gets its answer, whichever version the replicas that it reaches run.
async fn explains(cluster: &Cluster, program: &Path) -> Result<()> {
    until(&format!("{} to explain a Deployment", program.display()), async || {
        let mut command = tokio::process::Command::from(shoal_at(program));
        command.args(["explain", "deploy/web", "-n", NS]).env("KUBECONFIG", cluster.admin().kubeconfig());
        let output = command.kill_on_drop(true).output().await?;
        ensure!(output.stdout.starts_with(b"Deployment shop/web is healthy."), "{output:?}");
        Ok(())
    })
    .await
}

async fn pod_uids(cluster: &Cluster) -> Result<BTreeMap<String, Value>> {
    let pods = cluster.list::<Pod>(NS, "").await?;
    Ok(pods.iter().map(|pod| (name(pod).to_owned(), pod["metadata"]["uid"].clone())).collect())
}
