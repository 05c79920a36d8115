//! The oracles can fail: each safeguard is switched off in turn, in a play that passes while it is on.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::{Cluster, replica_set, until};
use shoal_sandbox::Signal;
use shoal_sandbox::faults::Fate;

use super::oracles::{GROWS, Oracle};
use super::rig::Rig;

const SETS: usize = 12;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_oracle_notices_each_safeguard_that_is_missing() -> Result<()> {
    let flags = ["--controllers=replicaset,serviceaccount", "--leader-elect=false"];
    let rig = &Rig::start(Cluster::sandbox().nodes(0), 2, &flags).await?;
    let cases = [
        ("NoGate", Oracle::OneOwner),
        ("NoBarrier", Oracle::NoSurplus),
        ("NoReadYourWrites", Oracle::NoSurplus),
    ];
    for (index, (safeguard, oracle)) in cases.into_iter().enumerate() {
        for sabotage in ["", safeguard] {
            let play = Play { rig, ns: format!("play-{index}-{}", sabotage.len()) };
            let caught = play.run(safeguard, sabotage, oracle).await;
            caught.with_context(|| format!("the play for {safeguard}, with SHOAL_TEST_RIG={sabotage:?}"))?;
        }
    }
    Ok(())
}

struct Play<'a> {
    rig: &'a Rig,
    ns: String,
}

impl Play<'_> {
    async fn run(&self, safeguard: &str, sabotage: &'static str, oracle: Oracle) -> Result<()> {
        let Self { rig, ns } = self;
        rig.sabotage.set(sabotage);
        rig.flags.borrow_mut().push(format!("--ring={ns}"));
        rig.seats.iter().try_for_each(|seat| rig.fill(seat))?;
        self.owns([128.0, 128.0]).await?;
        rig.namespace(ns).await?;
        try_join_all(names().map(async |name| rig.create::<ReplicaSet>(ns, &replica_set(&name, 1)).await))
            .await?;
        self.settled(1).await?;
        rig.read_audit()?;
        rig.history.take();

        let [first, second] = &rig.seats[..] else { unreachable!() };
        match safeguard {
            // The first loses its partitions, and can still reach everything else.
            "NoGate" => {
                first
                    .proxy
                    .set_rule(|call| if call.path.contains("/leases") { Fate::Drop } else { Fate::Pass });
                self.owns([0.0, 256.0]).await?;
                self.scale(2).await?;
                self.settled(2).await?;
                self.scale(3).await?;
            }
            // The second inherits pods that its ReplicaSets do not ask for yet.
            "NoBarrier" => {
                second.proxy.hold_watches("/replicasets");
                self.scale(3).await?;
                self.pods_reach(SETS + 2 * self.sets_of(&first.identity)?).await?;
                first.vacate(Signal::Term).await?;
                let acted = async || {
                    second.replica().context("gone")?.metric("shoal_barrier_wait_seconds_count").await
                };
                until("the second to act", async || {
                    ensure!(
                        self.deletions()? > 0
                            || sabotage.is_empty() && acted().await? > 0.0 && self.pods().await? == 3 * SETS
                    );
                    Ok(())
                })
                .await?;
            }
            // Each sees that its sets have changed again, and not the pods that it has made.
            _ => {
                rig.seats.iter().for_each(|seat| seat.proxy.hold_watches("/pods"));
                self.scale(2).await?;
                self.pods_reach(2 * SETS).await?;
                self.scale(3).await?;
                self.pods_reach(3 * SETS + usize::from(!sabotage.is_empty())).await?;
            }
        }
        rig.seats.iter().for_each(|seat| seat.proxy.heal());
        self.settled(3).await?;
        until("the verdict", async || {
            rig.read_audit()?;
            let verdict = rig.history.borrow().judge(ns);
            let caught = verdict.violations.iter().any(|(by, _)| *by == oracle);
            ensure!(
                if sabotage.is_empty() {
                    verdict.writes > 0 && verdict.violations.is_empty()
                } else {
                    caught
                },
                "{verdict:#?}"
            );
            Ok(())
        })
        .await?;
        try_join_all(rig.seats.iter().map(|seat| seat.vacate(Signal::Kill))).await.map(drop)
    }

    async fn owns(&self, shares: [f64; 2]) -> Result<()> {
        until("the partitions to move", async || {
            for (seat, share) in self.rig.seats.iter().zip(shares).filter(|(_, share)| *share > 0.0) {
                let owned = seat.replica().context("gone")?.metric("shoal_partitions_owned").await?;
                ensure!(owned == share, "{} has {owned}", seat.identity);
            }
            Ok(())
        })
        .await
    }

    /// How many sets a replica gave their first pod.
    fn sets_of(&self, identity: &str) -> Result<usize> {
        let mut writes = self.rig.writes()?;
        writes.retain(|(by, it)| by.replica == identity && it.object.namespace == self.ns && it.succeeded());
        let owners = writes.into_iter().filter_map(|(_, it)| Some(it.owner?.name));
        Ok(std::collections::BTreeSet::from_iter(owners).len())
    }

    fn deletions(&self) -> Result<usize> {
        Ok(self
            .rig
            .audit()?
            .iter()
            .filter(|it| it.verb == "delete" && it.object.namespace == self.ns)
            .count())
    }

    async fn scale(&self, replicas: usize) -> Result<()> {
        let patch = json!({"spec": {"replicas": replicas}});
        try_join_all(names().map(async |name| self.rig.patch::<ReplicaSet>(&self.ns, &name, &patch).await))
            .await
            .map(drop)
    }

    async fn pods(&self) -> Result<usize> {
        Ok(self.rig.list::<Pod>(&self.ns, "").await?.len())
    }

    async fn pods_reach(&self, least: usize) -> Result<()> {
        until(&format!("{least} pods"), async || {
            let pods = self.pods().await?;
            ensure!(pods >= least, "{pods}");
            Ok(())
        })
        .await
    }

    async fn settled(&self, replicas: usize) -> Result<()> {
        for name in names() {
            self.rig.wait_for::<ReplicaSet>(&self.ns, &name, "/status/replicas", replicas).await?;
        }
        until("no pod too many", async || {
            let pods = self.pods().await?;
            ensure!(pods == SETS * replicas, "{pods}");
            Ok(())
        })
        .await
    }
}

fn names() -> impl Iterator<Item = String> {
    (0..SETS).map(|index| format!("{GROWS}{index}"))
}
