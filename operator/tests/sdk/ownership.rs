//! Work outside the cluster runs only on the replica that holds its key.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{name, until};
use shoal_sandbox::Signal;

use crate::operators::{Gadget, HOME, Widget};
use crate::rig::{NS, Rig};

pub async fn a_rehearsal_does_nothing_outside(rig: &Rig) -> Result<()> {
    let shadows = [rig.start("widgets", "w-s", &["--shadow"])?, rig.start("gadgets", "g-s", &["--shadow"])?];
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
    let explained = rig.ask("widgets", &["explain", "widget", "default/count"]).await?;
    ensure!(explained.contains("status"), "{explained}");
    rig.ask("gadgets", &["explain", "gadget", "default/slow-1"]).await?;
    let rehearsed: Vec<_> = rig.notes("").into_iter().filter(|note| note.epoch == 0).collect();
    ensure!(rehearsed.is_empty(), "{rehearsed:?}");
    Ok(())
}

pub async fn a_frozen_owner_does_not_go_on(rig: &Rig) -> Result<()> {
    rig.make::<Widget>("hold", json!({"mode": "hold"})).await?;
    let old = rig.noted("hold", "step", |_| true).await?;
    let owner = rig.replicas.iter().find(|it| it.pid() == old.pid).context("no such replica")?;
    owner.signal(Signal::Stop)?;
    let new = rig.noted("hold", "step", |note| note.pid != old.pid).await?;
    ensure!(new.epoch > old.epoch, "{old:?}, then {new:?}");
    let frozen = rig.notes("hold").len();
    owner.signal(Signal::Cont)?;
    rig.noted("hold", "dropped", |note| note.epoch == old.epoch).await?;
    rig.ring_of("widgets", &["w-0", "w-1"]).await?;
    // The freeze may have come in the middle of one step.
    let late =
        rig.notes("hold")[frozen..].iter().filter(|it| it.epoch == old.epoch && it.what == "step").count();
    ensure!(late <= 1, "{late} steps under an old epoch");
    Ok(())
}

pub async fn a_closed_gate_cancels(rig: &Rig) -> Result<()> {
    rig.make::<Gadget>("leaks", json!({"mode": "leaks"})).await?;
    rig.wait_for::<Gadget>(NS, "leaks", "/status/passes", 1).await?;
    rig.repeats("hold", "step", 2).await?;
    let server = rig.api_server().context("no API server")?;
    server.signal(Signal::Stop)?;
    until("all work outside to be dropped", async || {
        ensure!(rig.count("hold", "dropped") == rig.count("hold", "act"));
        Ok(())
    })
    .await?;
    rig.noted("leaks", "refused", |_| true).await?;
    server.signal(Signal::Cont)?;
    rig.repeats("hold", "step", 2).await?;
    ensure!(rig.count("leaks", "sent") == 0);
    Ok(())
}

pub async fn the_epoch_outlives_the_ring(rig: &Rig) -> Result<()> {
    let highest = rig.notes("hold").iter().map(|note| note.epoch).max().context("no notes")?;
    for lease in rig.list::<Lease>(HOME, "").await?.iter().filter(|it| name(it).starts_with("widgets-")) {
        rig.delete::<Lease>(HOME, name(lease)).await?;
    }
    rig.noted("hold", "step", |note| note.epoch > highest).await?;
    let epochs: Vec<_> = rig.notes("hold").iter().filter(|it| it.what == "act").map(|it| it.epoch).collect();
    ensure!(epochs.is_sorted(), "{epochs:?}");
    Ok(())
}
