//! The faults of processes and of the network. Each is over when [`Fault::inject`] returns.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use shoal_harness::name;
use shoal_sandbox::Signal;
use shoal_sandbox::faults::{ExtraApiServer, ProxiedRequest, ProxyAction, WatchEnd};
use tokio::time::sleep;

use super::proxied::{ProxiedCluster, ReplicaSlot};
use super::slow_webhook::with_slow_webhook;

/// Longer than a member's Lease, and than the soak's grace period for nodes.
const LONG: Duration = Duration::from_secs(12);
/// A fault begins at a random time up to this long after its step.
pub const LATEST_BEGINNING: Duration = Duration::from_millis(1200);
const LAGGING: &[&str] =
    &["/pods", "/replicasets", "/configmaps", "/nodes", "/leases", "/persistentvolumes", "/jobs"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Terminate,
    Kill,
    Freeze,
    JoinOrLeave,
    RestartApiServer,
    DeleteRing,
    GarbleRing,
    DeleteMember,
    GarbleMember,
    RestoreEtcd,
    CutPeers,
    IsolateOne,
    IsolateAll,
    DelayWatches,
    DropWatches,
    ExpireWatches,
    LagOneResource,
    LoseReplies,
    Throttle,
    ServerErrors,
    SlowWebhook,
}

use Fault::*;

/// The soak injects one fault of each list at a time. `RestoreEtcd` is in neither, as it runs alone.
pub const OF_PROCESSES: &[Fault] = &[
    Terminate,
    Kill,
    Freeze,
    JoinOrLeave,
    RestartApiServer,
    DeleteRing,
    GarbleRing,
    DeleteMember,
    GarbleMember,
    Terminate,
    Kill,
    JoinOrLeave,
];
pub const OF_THE_NETWORK: &[Fault] = &[
    CutPeers,
    IsolateOne,
    IsolateAll,
    DelayWatches,
    DropWatches,
    ExpireWatches,
    LagOneResource,
    LoseReplies,
    Throttle,
    ServerErrors,
    SlowWebhook,
    LagOneResource,
];

impl Fault {
    /// The replica in the first slot is never stopped, so that its memory shows any leak. The last slot joins and
    /// leaves.
    pub async fn inject(self, cluster: &ProxiedCluster, seed: u64) -> Result<()> {
        let random = &mut StdRng::seed_from_u64(seed);
        let (spare, regulars) = cluster.slots.split_last().context("no slots")?;
        let slot = match self {
            JoinOrLeave => spare,
            Terminate | Kill => regulars[1..].choose(random).context("no slots")?,
            _ => regulars.choose(random).context("no slots")?,
        };
        let short = Duration::from_millis(random.random_range(1000..5000));
        sleep(Duration::from_millis(random.random_range(0..LATEST_BEGINNING.as_millis() as u64))).await;
        cluster.note(format_args!("{self:?} begins (slot {})", slot.identity));
        match self {
            Terminate | Kill => {
                slot.stop_replica(if self == Kill { Signal::Kill } else { Signal::Term }).await?;
                sleep(short).await;
                cluster.start_in(slot)?;
            }
            Freeze => {
                let replica = slot.replica().context("an empty slot")?;
                replica.signal(Signal::Stop)?;
                sleep(LONG).await;
                replica.signal(Signal::Cont)?;
            }
            JoinOrLeave if slot.replica().is_some() => slot.stop_replica(Signal::Term).await?,
            JoinOrLeave => cluster.start_in(slot)?,
            RestartApiServer => cluster.restart_api_server().await?,
            DeleteRing | GarbleRing | DeleteMember | GarbleMember => {
                self.destroy_lease(cluster, random).await?
            }
            RestoreEtcd => restore_etcd(cluster, short).await?,
            SlowWebhook => {
                let registered = async { sleep(short * 2 + Duration::from_secs(2)).await };
                with_slow_webhook(cluster, None, short * 2, registered).await?
            }
            CutPeers => {
                cluster.slots.iter().for_each(|slot| slot.peers.set_cut(true));
                sleep(short * 2).await;
                cluster.slots.iter().for_each(|slot| slot.peers.set_cut(false));
            }
            _ => {
                let all = matches!(self, IsolateAll | LoseReplies | Throttle | ServerErrors);
                let slots = if all { &cluster.slots[..] } else { std::slice::from_ref(slot) };
                self.disturb(slots, random, short).await;
            }
        }
        cluster.note(format_args!("{self:?} ends"));
        Ok(())
    }

    async fn disturb(self, slots: &[ReplicaSlot], random: &mut StdRng, short: Duration) {
        for ReplicaSlot { proxy, .. } in slots {
            let mut rng = StdRng::seed_from_u64(random.random());
            let mut sometimes = |actions: &'static [ProxyAction]| {
                let mut rng = StdRng::seed_from_u64(rng.random());
                move |_: &ProxiedRequest| {
                    *actions.get(rng.random_range(0..actions.len() * 3)).unwrap_or(&ProxyAction::Pass)
                }
            };
            match self {
                IsolateOne | IsolateAll if random.random() => {
                    proxy.set_rule(|_| ProxyAction::Drop);
                    proxy.cut_watches(WatchEnd::Broken);
                }
                IsolateOne | IsolateAll => {
                    proxy.set_rule(|_| ProxyAction::Hang);
                    proxy.hold_watches("");
                }
                LoseReplies => proxy.set_rule(sometimes(&[ProxyAction::LoseReply])),
                Throttle => proxy.set_rule(sometimes(&[ProxyAction::Refuse(429)])),
                ServerErrors => proxy.set_rule(sometimes(&[
                    ProxyAction::Refuse(500),
                    ProxyAction::Refuse(503),
                    ProxyAction::Misreport(504),
                ])),
                LagOneResource => proxy.hold_watches(LAGGING.choose(random).unwrap_or(&"")),
                _ => proxy.hold_watches(""),
            }
        }
        sleep(if matches!(self, IsolateOne | IsolateAll | LagOneResource) { LONG } else { short }).await;
        for ReplicaSlot { proxy, .. } in slots {
            match self {
                DropWatches => proxy.cut_watches(WatchEnd::Broken),
                ExpireWatches => proxy.cut_watches(WatchEnd::Expired),
                _ => {}
            }
            proxy.heal();
        }
    }

    async fn destroy_lease(self, cluster: &ProxiedCluster, random: &mut StdRng) -> Result<()> {
        const RECORD: &str = "shoal.dev/record";
        let mut leases = cluster.list::<Lease>("kube-system", "shoal.dev/ring=shoal").await?;
        let is_table = matches!(self, DeleteRing | GarbleRing);
        leases.retain(|it| (name(it) == "shoal-ring") == is_table);
        let victim = name(leases.choose(random).context("no such Lease")?);
        cluster.history.borrow_mut().table_losses.extend(is_table.then(Timestamp::now));
        let nonsense = ["", "null", "[1, 2]", "{\"format\":", "{\"entries\":7,\"seat\":7}"].choose(random);
        cluster.note(format_args!("the victim is {victim}"));
        if matches!(self, DeleteRing | DeleteMember) {
            return cluster.delete::<Lease>("kube-system", victim).await;
        }
        let patch = json!({"metadata": {"annotations": {RECORD: nonsense}}});
        cluster.patch::<Lease>("kube-system", victim, &patch).await.map(drop)
    }
}

async fn restore_etcd(cluster: &ProxiedCluster, lost: Duration) -> Result<()> {
    let (taken, snapshot) = (Timestamp::now(), cluster.snapshot_etcd()?);
    sleep(lost).await;
    cluster.second_server.iter().for_each(ExtraApiServer::stop);
    cluster.restore_etcd(snapshot).await?;
    cluster.history.borrow_mut().undone.push((taken, Timestamp::now()));
    cluster.history.borrow_mut().table_losses.push(Timestamp::now());
    // No real restore is over before the Leases have expired.
    sleep(Duration::from_secs(6)).await;
    cluster.restart_api_server().await?;
    if let Some(second) = &cluster.second_server {
        second.restart(cluster).await?;
    }
    Ok(())
}
