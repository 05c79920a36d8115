//! Work outside the cluster runs only on the replica that holds its key.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{name, until};
use shoal_sandbox::Signal;

use crate::cluster::{NS, OperatorCluster};
use crate::operators::{Gadget, RING_NAMESPACE, Widget};

pub async fn a_dry_run_does_nothing_outside(cluster: &OperatorCluster) -> Result<()> {
    let shadows =
        [cluster.start("widgets", "w-s", &["--shadow"])?, cluster.start("gadgets", "g-s", &["--shadow"])?];
    // The plan for this object always has a status to write.
    until("the shadows to plan", async || {
        ensure!(
            shadows[0].log().contains("update the status of Widget default/count"),
            "{}",
            shadows[0].log()
        );
        ensure!(shadows[1].log().contains("may act outside the cluster"), "{}", shadows[1].log());
        Ok(())
    })
    .await?;
    let explained = cluster.run_command("widgets", &["explain", "widget", "default/count"]).await?;
    ensure!(explained.contains("status"), "{explained}");
    cluster.run_command("gadgets", &["explain", "gadget", "default/slow-1"]).await?;
    let from_dry_runs: Vec<_> =
        cluster.journal_entries("").into_iter().filter(|entry| entry.epoch == 0).collect();
    ensure!(from_dry_runs.is_empty(), "{from_dry_runs:?}");
    Ok(())
}

pub async fn a_frozen_owner_does_not_go_on(cluster: &OperatorCluster) -> Result<()> {
    cluster.make::<Widget>("hold", json!({"mode": "hold"})).await?;
    let old = cluster.wait_for_entry("hold", "step", |_| true).await?;
    let owner = cluster.replicas.iter().find(|it| it.pid() == old.pid).context("no such replica")?;
    owner.signal(Signal::Stop)?;
    let new = cluster.wait_for_entry("hold", "step", |entry| entry.pid != old.pid).await?;
    ensure!(new.epoch > old.epoch, "{old:?}, then {new:?}");
    let frozen = cluster.journal_entries("hold").len();
    owner.signal(Signal::Cont)?;
    cluster.wait_for_entry("hold", "dropped", |entry| entry.epoch == old.epoch).await?;
    cluster.ring_of("widgets", &["w-0", "w-1"]).await?;
    // The freeze may have come in the middle of one step.
    let late = cluster.journal_entries("hold")[frozen..]
        .iter()
        .filter(|it| it.epoch == old.epoch && it.what == "step")
        .count();
    ensure!(late <= 1, "{late} steps under an old epoch");
    Ok(())
}

pub async fn a_closed_gate_cancels(cluster: &OperatorCluster) -> Result<()> {
    cluster.make::<Gadget>("leaks", json!({"mode": "leaks"})).await?;
    cluster.wait_for::<Gadget>(NS, "leaks", "/status/passes", 1).await?;
    cluster.wait_for_repeats("hold", "step", 2).await?;
    let server = cluster.api_server().context("no API server")?;
    server.signal(Signal::Stop)?;
    until("all work outside to be dropped", async || {
        ensure!(cluster.count("hold", "dropped") == cluster.count("hold", "act"));
        Ok(())
    })
    .await?;
    cluster.wait_for_entry("leaks", "refused", |_| true).await?;
    server.signal(Signal::Cont)?;
    cluster.wait_for_repeats("hold", "step", 2).await?;
    ensure!(cluster.count("leaks", "sent") == 0);
    Ok(())
}

pub async fn the_epoch_outlives_the_ring(cluster: &OperatorCluster) -> Result<()> {
    let highest =
        cluster.journal_entries("hold").iter().map(|entry| entry.epoch).max().context("no notes")?;
    for lease in
        cluster.list::<Lease>(RING_NAMESPACE, "").await?.iter().filter(|it| name(it).starts_with("widgets-"))
    {
        cluster.delete::<Lease>(RING_NAMESPACE, name(lease)).await?;
    }
    cluster.wait_for_entry("hold", "step", |entry| entry.epoch > highest).await?;
    let epochs: Vec<_> =
        cluster.journal_entries("hold").iter().filter(|it| it.what == "act").map(|it| it.epoch).collect();
    ensure!(epochs.is_sorted(), "{epochs:?}");
    Ok(())
}
