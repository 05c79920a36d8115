//! Shows that the oracles can fail: a failpoint switches each safeguard off in turn, in a scenario that otherwise
//! passes.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::{Cluster, replica_set, until};
use shoal_sandbox::Signal;
use shoal_sandbox::faults::ProxyAction;

use super::oracles::{GROWS, Oracle};
use super::proxied::ProxiedCluster;

const SETS: usize = 12;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_oracle_notices_each_safeguard_that_is_missing() -> Result<()> {
    let flags = ["--controllers=replicaset,serviceaccount", "--leader-elect=false"];
    let cluster = &ProxiedCluster::start(Cluster::sandbox().nodes(0), 2, &flags).await?;
    let cases = [
        ("NoGate", Oracle::OneOwner),
        ("NoBarrier", Oracle::NoSurplus),
        ("NoReadYourWrites", Oracle::NoSurplus),
    ];
    for (index, (safeguard, oracle)) in cases.into_iter().enumerate() {
        for failpoint in ["", safeguard] {
            let scenario = FailpointScenario { cluster, ns: format!("scenario-{index}-{}", failpoint.len()) };
            let caught = scenario.run(safeguard, failpoint, oracle).await;
            caught.with_context(|| {
                format!("the scenario for {safeguard}, with SHOAL_FAILPOINTS={failpoint:?}")
            })?;
        }
    }
    Ok(())
}

struct FailpointScenario<'a> {
    cluster: &'a ProxiedCluster,
    ns: String,
}

impl FailpointScenario<'_> {
    async fn run(&self, safeguard: &str, failpoint: &'static str, oracle: Oracle) -> Result<()> {
        let Self { cluster, ns } = self;
        cluster.failpoint.set(failpoint);
        cluster.flags.borrow_mut().push(format!("--ring={ns}"));
        cluster.slots.iter().try_for_each(|slot| cluster.start_in(slot))?;
        self.owns([128.0, 128.0]).await?;
        cluster.namespace(ns).await?;
        try_join_all(
            names().map(async |name| cluster.create::<ReplicaSet>(ns, &replica_set(&name, 1)).await),
        )
        .await?;
        self.settled(1).await?;
        cluster.read_audit()?;
        cluster.history.take();

        let [first, second] = &cluster.slots[..] else { unreachable!() };
        match safeguard {
            // The first replica cannot renew its Lease and loses its partitions, but can still reach everything else.
            "NoGate" => {
                first.proxy.set_rule(|call| {
                    if call.path.contains("/leases") { ProxyAction::Drop } else { ProxyAction::Pass }
                });
                self.owns([0.0, 256.0]).await?;
                self.scale(2).await?;
                self.settled(2).await?;
                self.scale(3).await?;
            }
            // The second replica takes over pods that the ReplicaSets in its stale cache do not ask for yet.
            "NoBarrier" => {
                second.proxy.hold_watches("/replicasets");
                self.scale(3).await?;
                self.pods_reach(SETS + 2 * self.sets_of(&first.identity)?).await?;
                first.stop_replica(Signal::Term).await?;
                let acted = async || {
                    second.replica().context("gone")?.metric("shoal_barrier_wait_seconds_count").await
                };
                until("the second to act", async || {
                    ensure!(
                        self.deletions()? > 0
                            || failpoint.is_empty() && acted().await? > 0.0 && self.pods().await? == 3 * SETS
                    );
                    Ok(())
                })
                .await?;
            }
            // Each replica sees that its sets have changed again, but not the pods that it has made.
            _ => {
                cluster.slots.iter().for_each(|slot| slot.proxy.hold_watches("/pods"));
                self.scale(2).await?;
                self.pods_reach(2 * SETS).await?;
                self.scale(3).await?;
                self.pods_reach(3 * SETS + usize::from(!failpoint.is_empty())).await?;
            }
        }
        cluster.slots.iter().for_each(|slot| slot.proxy.heal());
        self.settled(3).await?;
        until("the verdict", async || {
            cluster.read_audit()?;
            let verdict = cluster.history.borrow().judge(ns);
            let caught = verdict.violations.iter().any(|(by, _)| *by == oracle);
            ensure!(
                if failpoint.is_empty() {
                    verdict.writes > 0 && verdict.violations.is_empty()
                } else {
                    caught
                },
                "{verdict:#?}"
            );
            Ok(())
        })
        .await?;
        try_join_all(cluster.slots.iter().map(|slot| slot.stop_replica(Signal::Kill))).await.map(drop)
    }

    async fn owns(&self, shares: [f64; 2]) -> Result<()> {
        until("the partitions to move", async || {
            for (slot, share) in self.cluster.slots.iter().zip(shares).filter(|(_, share)| *share > 0.0) {
                let owned = slot.replica().context("gone")?.metric("shoal_partitions_owned").await?;
                ensure!(owned == share, "{} has {owned}", slot.identity);
            }
            Ok(())
        })
        .await
    }

    /// How many sets a replica gave their first pod.
    fn sets_of(&self, identity: &str) -> Result<usize> {
        let mut writes = self.cluster.writes()?;
        writes.retain(|(by, it)| by.replica == identity && it.object.namespace == self.ns && it.succeeded());
        let owners = writes.into_iter().filter_map(|(_, it)| Some(it.owner?.name));
        Ok(std::collections::BTreeSet::from_iter(owners).len())
    }

    fn deletions(&self) -> Result<usize> {
        Ok(self
            .cluster
            .audit()?
            .iter()
            .filter(|it| it.verb == "delete" && it.object.namespace == self.ns)
            .count())
    }

    async fn scale(&self, replicas: usize) -> Result<()> {
        let patch = json!({"spec": {"replicas": replicas}});
        try_join_all(
            names().map(async |name| self.cluster.patch::<ReplicaSet>(&self.ns, &name, &patch).await),
        )
        .await
        .map(drop)
    }

    async fn pods(&self) -> Result<usize> {
        Ok(self.cluster.list::<Pod>(&self.ns, "").await?.len())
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
            self.cluster.wait_for::<ReplicaSet>(&self.ns, &name, "/status/replicas", replicas).await?;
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
