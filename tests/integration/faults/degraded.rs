//! The faults in which something fails halfway. Each lasts until a canary in each share has been served, so waiting
//! for it to end does not pass.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::json;
use shoal_harness::{Canaries, Replica, replica_set, until};
use shoal_sandbox::Signal;
use shoal_sandbox::faults::{ExtraApiServer, ProxyAction};

use super::progress::lease_lengthening;
use super::proxied::{Front, ProxiedCluster, ReplicaSlot};
use super::round::{put, remove};
use super::slow_webhook::with_slow_webhook;

/// How long a canary may wait during a fault.
const LIMIT: Duration = Duration::from_secs(20);
const LIMIT_ON_SLOW_ETCD: Duration = Duration::from_secs(35);
/// Long enough for the replicas to react to a change that should not stop them.
const REACTION: Duration = Duration::from_secs(4);
/// The suite `degraded` has these faults at their full size, which is too slow to repeat in every round.
const CRDS: usize = 40;
const JOINING: usize = 4;
const SLOW_PODS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DegradedFault {
    SilenceEtcdLink,
    LosePower,
    SlowEtcd,
    UndecryptableSecret,
    LimitPodWatch,
    Flap,
    SlowWebhookInOneNamespace,
    JoinWithFewerControllers,
    JoinWithOtherRange,
    ManyCrds,
    ManyJoin,
    RefuseLeaseWrites,
    PanicInWatch,
    PanicInController,
    HangRuntime,
}

use DegradedFault::*;

impl DegradedFault {
    pub const ALL: &[Self] = &[
        SilenceEtcdLink,
        LosePower,
        SlowEtcd,
        UndecryptableSecret,
        LimitPodWatch,
        Flap,
        SlowWebhookInOneNamespace,
        JoinWithFewerControllers,
        JoinWithOtherRange,
        ManyCrds,
        ManyJoin,
        RefuseLeaseWrites,
        PanicInWatch,
        PanicInController,
        HangRuntime,
    ];

    /// Returns when the fault is over, with the longest wait of a canary, unless no replica could work.
    pub async fn inject(self, cluster: &ProxiedCluster, seed: u64) -> Result<Option<Duration>> {
        // The first slot's replica is never stopped, and the last slot may be empty.
        let stoppable = &cluster.slots[1..cluster.slots.len() - 1];
        let injection = Injection {
            cluster,
            slot: stoppable.choose(&mut StdRng::seed_from_u64(seed)).context("no slots")?,
            // A new name each time, as a member that has crashed before would wait for partitions.
            guest: format!("guest-{:x}", seed as u32),
            canaries: Canaries::in_each_share(cluster, 1).await?,
        };
        cluster.note(format_args!("{self:?} begins (slot {})", injection.slot.identity));
        let longest = match self {
            SilenceEtcdLink => Some(injection.silence_etcd_link().await?),
            LosePower => Some(injection.lose_power().await?),
            SlowEtcd => Some(injection.slow_etcd().await?),
            UndecryptableSecret => Some(injection.undecryptable_secret(stoppable).await?),
            LimitPodWatch => Some(injection.limit_pod_watch().await?),
            Flap => Some(injection.flap().await?),
            SlowWebhookInOneNamespace => Some(injection.slow_webhook().await?),
            JoinWithFewerControllers => Some(injection.join_with("--controllers=*,-replicaset").await?),
            JoinWithOtherRange => Some(injection.join_with("--cluster-cidr=172.16.0.0/12").await?),
            ManyCrds => Some(injection.many_crds().await?),
            ManyJoin => Some(injection.many_join().await?),
            RefuseLeaseWrites => injection.refuse_lease_writes().await.map(|()| None)?,
            PanicInWatch => Some(injection.set_off("panic-watch").await?),
            PanicInController => Some(injection.set_off("panic-controller").await?),
            HangRuntime => Some(injection.set_off("hang").await?),
        };
        cluster.note(format_args!("{self:?} ends"));
        Ok(longest)
    }
}

struct Injection<'a> {
    cluster: &'a ProxiedCluster,
    /// The slot whose replica the fault hits, if it hits one.
    slot: &'a ReplicaSlot,
    /// The identity of a replica that joins for this fault alone.
    guest: String,
    canaries: Canaries<'a>,
}

impl Injection<'_> {
    /// Moves every connection to the second API server, since earlier faults have driven the replicas off it.
    async fn use_only_second_server(&self) -> Result<&ExtraApiServer> {
        for front in self.fronts() {
            front.balancer.set_servers(&front.servers[1..]);
            front.balancer.close_connections();
        }
        self.canaries.served_within(LIMIT).await.context("after every connection was closed")?;
        self.cluster.second_server.as_ref().context("no second API server")
    }

    fn use_both_servers(&self) {
        self.fronts().for_each(|front| front.balancer.set_servers(&front.servers));
    }

    fn fronts(&self) -> impl Iterator<Item = &Front> {
        self.cluster.slots.iter().flat_map(|slot| &slot.front)
    }

    async fn restart(&self, slot: &ReplicaSlot, signal: Signal) -> Result<()> {
        slot.stop_replica(signal).await?;
        self.cluster.start_in(slot)
    }

    async fn silence_etcd_link(&self) -> Result<Duration> {
        let link = self.use_only_second_server().await?.etcd_link();
        self.use_both_servers();
        link.set_silent(true);
        let longest = self.canaries.served_within(LIMIT).await?;
        link.set_silent(false);
        Ok(longest)
    }

    async fn lose_power(&self) -> Result<Duration> {
        let server = self.use_only_second_server().await?;
        self.use_both_servers();
        let limit = LIMIT + lease_lengthening(self.cluster).await?;
        self.slot.replica().context("an empty slot")?.signal(Signal::Stop)?;
        server.lose_power()?;
        self.fronts().for_each(|front| front.second_link.set_silent(true));
        let longest = self.canaries.served_within(limit).await?;
        self.slot.stop_replica(Signal::Kill).await?;
        server.restart(self.cluster).await?;
        self.fronts().for_each(|front| front.second_link.set_silent(false));
        self.cluster.start_in(self.slot).map(|()| longest)
    }

    async fn slow_etcd(&self) -> Result<Duration> {
        let link = self.use_only_second_server().await?.etcd_link();
        let limit = LIMIT_ON_SLOW_ETCD + lease_lengthening(self.cluster).await?;
        link.set_round_trip(Duration::from_millis(1600));
        self.slot.stop_replica(Signal::Kill).await?;
        let longest = self.canaries.served_within(limit).await?;
        link.set_round_trip(Duration::ZERO);
        self.use_both_servers();
        self.cluster.start_in(self.slot).map(|()| longest)
    }

    async fn undecryptable_secret(&self, restarted: &[ReplicaSlot]) -> Result<Duration> {
        let cluster = self.cluster;
        cluster.store_undecryptable_secret().await?;
        for slot in restarted {
            self.restart(slot, Signal::Term).await?;
        }
        cluster.settled().await?;
        let longest = Canaries::in_each_share(cluster, 1).await?.served_within(LIMIT).await?;
        cluster.remove_undecryptable_secret().await?;
        until("Secrets to be listed", async || cluster.list::<Secret>("", "").await).await.map(|_| longest)
    }

    async fn limit_pod_watch(&self) -> Result<Duration> {
        // The first slot's replica is the likeliest to hold partitions.
        let proxy = &self.cluster.slots[0].proxy;
        self.canaries.served_within(LIMIT).await?;
        proxy.limit_watches("/pods", 100_000);
        let longest = self.cluster.with_pod_events(self.canaries.probe_pod_watch(LIMIT)).await?.longest()?;
        proxy.heal();
        Ok(longest)
    }

    async fn flap(&self) -> Result<Duration> {
        let mut longest = Duration::ZERO;
        for _ in 0..2 {
            self.cluster.settled().await?;
            let limit = LIMIT + lease_lengthening(self.cluster).await?;
            self.restart(self.slot, Signal::Kill).await?;
            longest = longest.max(self.canaries.served_within(limit).await?);
        }
        Ok(longest)
    }

    async fn slow_webhook(&self) -> Result<Duration> {
        let mut set = replica_set("slow", SLOW_PODS);
        set["spec"]["template"]["spec"]["schedulingGates"] = json!([{"name": "shoal.example/load"}]);
        let probe = async {
            put::<ReplicaSet>(self.cluster, "default", set).await?;
            self.canaries.always_served_within(LIMIT, REACTION * 2).await
        };
        let longest =
            with_slow_webhook(self.cluster, Some("default"), Duration::from_secs(3), probe).await??;
        remove::<ReplicaSet>(self.cluster, "default", "slow", "Background").await.map(|()| longest)
    }

    async fn join_with(&self, flag: &str) -> Result<Duration> {
        let guest = self.cluster.start_guest(&self.guest, &[flag], "")?;
        self.cluster.settled().await?;
        let longest = self.canaries.always_served_within(LIMIT, REACTION).await?;
        ensure!(!self.holds_partitions(&guest).await?, "a member with {flag} holds partitions");
        guest.stop(Signal::Term).await?;
        Ok(longest)
    }

    async fn many_crds(&self) -> Result<Duration> {
        let groups = Vec::from_iter((0..CRDS).map(|index| format!("g{index}.many.example")));
        for group in &groups {
            self.cluster.define_things(group).await?;
        }
        let longest = self.canaries.always_served_within(LIMIT, REACTION).await?;
        for group in &groups {
            remove::<Crd>(self.cluster, "", &format!("things.{group}"), "Background").await?;
        }
        for group in &groups {
            self.cluster.wait_gone::<Crd>("", &format!("things.{group}")).await?;
        }
        Ok(longest)
    }

    async fn many_join(&self) -> Result<Duration> {
        let start = |index| self.cluster.start_guest(&format!("{}-{index}", self.guest), &[], "");
        let guests: Vec<Arc<Replica>> = (0..JOINING).map(start).collect::<Result<_>>()?;
        let (meanwhile, ()) = tokio::try_join!(self.canaries.served_within(LIMIT), self.cluster.settled())?;
        let afterwards = Canaries::in_each_share(self.cluster, 1).await?.served_within(LIMIT).await?;
        futures::future::try_join_all(guests.iter().map(|guest| guest.stop(Signal::Term))).await?;
        Ok(meanwhile.max(afterwards))
    }

    /// No replica may work meanwhile, so each must say so.
    async fn refuse_lease_writes(&self) -> Result<()> {
        for ReplicaSlot { proxy, .. } in &self.cluster.slots {
            proxy.set_rule(
                |call| if call.writes_lease() { ProxyAction::Refuse(500) } else { ProxyAction::Pass },
            );
        }
        for replica in self.cluster.replicas() {
            until("/readyz to fail", async || {
                ensure!(replica.http("/readyz").await?.0 == 503, "that of {} passes", replica.identity);
                Ok(())
            })
            .await?;
        }
        self.cluster.slots.iter().for_each(|slot| slot.proxy.heal());
        Ok(())
    }

    /// A guest gets its share, and then meets a failpoint.
    async fn set_off(&self, failpoint: &str) -> Result<Duration> {
        let cluster = self.cluster;
        let guest = cluster.start_guest(&self.guest, &[], failpoint)?;
        guest.allow_panic();
        cluster.settled().await?;
        let canaries = Canaries::in_each_share(cluster, 1).await?;
        put::<ServiceAccount>(cluster, "default", json!({"metadata": {"name": "failpoint"}})).await?;
        let longest = canaries.always_served_within(LIMIT, REACTION).await?;
        until("the guest to lose its partitions", async || {
            ensure!(!self.holds_partitions(&guest).await?, "it holds some");
            Ok(())
        })
        .await?;
        guest.stop(Signal::Kill).await?;
        remove::<ServiceAccount>(cluster, "default", "failpoint", "Background").await.map(|()| longest)
    }

    async fn holds_partitions(&self, replica: &Replica) -> Result<bool> {
        let members = self.cluster.ring().await?.members;
        Ok(members.iter().any(|it| it.identity.to_string() == replica.identity && !it.partitions.is_empty()))
    }
}
