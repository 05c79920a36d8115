//! Acts on the ring's events: starts, drains and stops the partitions of this replica.
//!
//! A partition is handed over with revisions only if its work has ended and the caches cover all that earlier
//! owners knew. Otherwise it goes without them, and the next owner waits for a consistent read.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use actix::Addr;
use shoal_shard::{ControllerName, Freshness, Grant, Identity, Membership, Partition, RingError, RingEvent};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_local;
use tracing::info;

use super::controller_actor::{AcquirePartitions, ControllerActor, ReleasePartitions};
use crate::cache::{FreshnessBarrier, Informer, Informers};
use crate::client::HeldPartition;
use crate::failpoints::Failpoint;
use crate::metrics::{HandoverKind, Metrics};

/// Tells the controller actors which partitions to serve.
pub(super) struct PartitionManager {
    pub identity: Identity,
    pub membership: Membership,
    pub informers: Arc<Informers>,
    pub metrics: Arc<Metrics>,
    /// The informers that some controller cannot work without.
    pub required: Vec<Arc<Informer>>,
    pub controllers: Vec<(ControllerName, Addr<ControllerActor>)>,
    pub serving: BTreeSet<ControllerName>,
    pub held_partitions: HashMap<Partition, Arc<HeldPartition>>,
}

impl PartitionManager {
    pub fn handle(&mut self, event: RingEvent) -> Result<(), RingError> {
        let moved = match &event {
            RingEvent::Acquired { grants, .. } => Some((HandoverKind::Acquired, grants.len())),
            RingEvent::Drain(grants) => Some((HandoverKind::Released, grants.len())),
            RingEvent::Lost(grants) => Some((HandoverKind::Lost, grants.len())),
            _ => None,
        };
        if let Some((handover, count)) = moved.filter(|(_, count)| *count > 0) {
            self.metrics.count_handover(handover, count);
            info!(count, "{} partitions", handover.name());
        }
        match event {
            RingEvent::Controllers(serving) => self.serve(serving),
            RingEvent::Acquired { grants, freshness } => self.acquire(grants, freshness),
            RingEvent::Drain(grants) => self.drain(grants),
            RingEvent::Lost(_) if Failpoint::NoGate.is_on() => {}
            RingEvent::Lost(grants) => self.release(&grants).iter().for_each(|held| held.end()),
            RingEvent::Rewound => self.on_etcd_restore(),
            RingEvent::Failed(error) => return Err(error),
        }
        Ok(())
    }

    /// Handles events up to the first grant.
    pub async fn until_acquired(
        &mut self,
        events: &mut UnboundedReceiver<RingEvent>,
    ) -> Result<(), RingError> {
        while self.held_partitions.is_empty()
            && let Some(event) = events.recv().await
        {
            self.handle(event)?;
        }
        Ok(())
    }

    fn serve(&mut self, serving: BTreeSet<ControllerName>) {
        // Another process ran the controllers that are new here, and left no handover revisions.
        let barrier = Arc::new(FreshnessBarrier::new(Freshness::Unknown));
        for (name, actor) in &self.controllers {
            match (self.serving.contains(name), serving.contains(name)) {
                (true, false) => actor.do_send(ReleasePartitions(Partition::all().collect())),
                (false, true) if !self.held_partitions.is_empty() => {
                    let held_partitions =
                        self.held_partitions.values().filter(|held| held.is_active()).cloned().collect();
                    actor.do_send(AcquirePartitions { held_partitions, barrier: barrier.clone() });
                }
                _ => {}
            }
        }
        self.serving = serving;
    }

    fn acquire(&mut self, grants: Vec<Grant>, freshness: Freshness) {
        let barrier = Arc::new(FreshnessBarrier::new(freshness));
        let begin = |grant| {
            Arc::new(HeldPartition::new(&self.identity, grant, self.membership.gate(), barrier.clone()))
        };
        let held_partitions: Vec<_> = grants.into_iter().map(begin).collect();
        self.held_partitions.extend(held_partitions.iter().map(|held| (held.partition, held.clone())));
        for (_, actor) in self.controllers.iter().filter(|(name, _)| self.serving.contains(name)) {
            actor.do_send(AcquirePartitions {
                held_partitions: held_partitions.clone(),
                barrier: barrier.clone(),
            });
        }
    }

    /// Stops new reconciles under `grants`. The partitions stay listed, so that a loss can still cut a drain
    /// short.
    fn release(&self, grants: &[Grant]) -> Vec<Arc<HeldPartition>> {
        let held = |grant: &Grant| {
            self.held_partitions.get(&grant.partition()).filter(|held| held.grant() == Some(*grant))
        };
        let held_partitions: Vec<_> = grants.iter().filter_map(held).cloned().collect();
        let partitions: HashSet<_> = held_partitions.iter().map(|held| held.partition).collect();
        self.controllers.iter().for_each(|(_, actor)| actor.do_send(ReleasePartitions(partitions.clone())));
        held_partitions
    }

    fn drain(&self, grants: Vec<Grant>) {
        let held_partitions = self.release(&grants);
        let drained = HeldPartition::drain(held_partitions.clone());
        let (membership, informers, required) =
            (self.membership.clone(), self.informers.clone(), self.required.clone());
        spawn_local(async move {
            let settled = drained.await;
            let if_clean = |(held, settled): (&Arc<HeldPartition>, bool)| {
                held.grant().filter(|_| settled && held.barrier.is_covered_by(&required))
            };
            let clean: Vec<_> = held_partitions.iter().zip(settled).filter_map(if_clean).collect();
            let unclean: Vec<_> = grants.into_iter().filter(|grant| !clean.contains(grant)).collect();
            for (grants, revisions) in [(clean, Some(informers.handover_revisions())), (unclean, None)] {
                if !grants.is_empty() {
                    membership.finish_handover(grants, revisions);
                }
            }
        });
    }

    /// Lists everything anew after etcd was restored, and then reports ready again.
    fn on_etcd_restore(&self) {
        let membership = self.membership.clone();
        self.informers.all().iter().for_each(|informer| informer.invalidate());
        let required = self.required.clone();
        let barrier = FreshnessBarrier::new(Freshness::Unknown);
        spawn_local(async move {
            barrier.wait_for(&required).await;
            membership.set_ready(true);
        });
    }
}
