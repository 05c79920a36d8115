//! Takes each partition that the table gives to this member from granted, through draining, to released.
//!
//! A partition is released only after its grant has left the gate, and is never granted again in that epoch,
//! because the write that releases it may land at any later time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::events::{Freshness, RingEvent};
use crate::gate::{GateState, Grant};
use crate::ids::{Epoch, HandoverRevisions, Incarnation, merge_revisions};
use crate::leases::OwnershipTable;
use crate::placement::{PARTITIONS, Partition};

/// How long the host may take to answer a `Drain`.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum PartitionPhase {
    /// Ours, and not yet granted in this epoch.
    Assigned,
    Granted(Grant),
    Draining(Grant, Instant),
    /// Was granted, until the gate closed.
    Lapsed,
    /// Never granted again in this epoch, because a release may land at any time.
    Released {
        clean: bool,
    },
}

impl PartitionPhase {
    fn grant(self) -> Option<Grant> {
        match self {
            Self::Granted(grant) | Self::Draining(grant, _) => Some(grant),
            _ => None,
        }
    }
}

/// What decides whether each of this member's partitions is granted, drained or released.
pub(super) struct GrantInputs<'a> {
    pub me: Incarnation,
    pub table: &'a OwnershipTable,
    pub targets: &'a [Option<Incarnation>],
    pub active: bool,
    pub may_grant: bool,
    pub kcm_hold: Option<Incarnation>,
}

/// The phase of each partition that the table gives to this member.
#[derive(Debug, Default)]
pub(super) struct OwnedPartitions {
    /// Indexed by partition, once there has been a table.
    phases: Vec<Option<(Epoch, PartitionPhase)>>,
    revisions: HandoverRevisions,
    terms: u64,
    /// The grants in `phases`, indexed by partition.
    gate_state: GateState,
}

impl OwnedPartitions {
    pub fn is_empty(&self) -> bool {
        self.phases.iter().all(Option::is_none)
    }

    pub fn gate_state(&self, until: Option<Instant>) -> GateState {
        GateState { until, grants: self.gate_state.grants.clone() }
    }

    fn index_grants(&mut self) {
        let grant = |partition: Partition| self.phases.get(partition.index())?.and_then(|(_, it)| it.grant());
        self.gate_state.grants = Arc::new(Partition::all().map(grant).collect());
    }

    /// Takes back every grant.
    pub fn revoke_grants(&mut self) -> Option<RingEvent> {
        let mut lost = Vec::new();
        for (_, phase) in self.phases.iter_mut().flatten() {
            if let Some(grant) = phase.grant() {
                lost.push(grant);
                *phase = PartitionPhase::Lapsed;
            } else if let PartitionPhase::Released { clean } = phase {
                *clean = false;
            }
        }
        self.index_grants();
        (!lost.is_empty()).then_some(RingEvent::Lost(lost))
    }

    /// Forgets everything, as the incarnation has ended.
    pub fn clear(&mut self) -> Option<RingEvent> {
        let lost = self.revoke_grants();
        *self = Self { terms: self.terms, ..Self::default() };
        lost
    }

    pub fn finish_handover(&mut self, grants: &[Grant], revisions: Option<&HandoverRevisions>) {
        for grant in grants {
            if let Some(Some((_, phase))) = self.phases.get_mut(grant.partition.index())
                && phase.grant() == Some(*grant)
            {
                *phase = PartitionPhase::Released { clean: revisions.is_some() };
                // Revisions that come with stale grants may be from before etcd was restored.
                merge_revisions(&mut self.revisions, revisions.unwrap_or(&HandoverRevisions::new()));
            }
        }
        self.index_grants();
    }

    /// Moves every partition one step towards where it should be, and says what the host must know.
    pub fn advance(&mut self, now: Instant, state: &GrantInputs) -> Vec<RingEvent> {
        let GrantInputs { me, table, .. } = *state;
        let (mut lost, mut drain, mut clean_grants, mut unknown) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        self.terms += 1;
        self.phases.resize(PARTITIONS, None);
        for ((hold, entry), partition) in self.phases.iter_mut().zip(&table.entries).zip(Partition::all()) {
            let ours = entry.owner == Some(me);
            if let Some((_, phase)) = hold.take_if(|(epoch, _)| !ours || entry.epoch != *epoch) {
                lost.extend(phase.grant());
            }
            if !ours {
                continue;
            }
            let (_, phase) = hold.get_or_insert((entry.epoch, PartitionPhase::Assigned));
            let wanted = state.active && state.targets[partition.index()] == Some(me);
            let clean = *phase == PartitionPhase::Assigned && entry.clean && table.kcm_hold == state.kcm_hold;
            *phase = match *phase {
                PartitionPhase::Assigned | PartitionPhase::Lapsed if !wanted => {
                    PartitionPhase::Released { clean }
                }
                PartitionPhase::Assigned | PartitionPhase::Lapsed if state.may_grant => {
                    let grant = Grant { partition, epoch: entry.epoch, incarnation: me, term: self.terms };
                    if clean { &mut clean_grants } else { &mut unknown }.push(grant);
                    PartitionPhase::Granted(grant)
                }
                PartitionPhase::Granted(grant) if !wanted => {
                    drain.push(grant);
                    PartitionPhase::Draining(grant, now + DRAIN_DEADLINE)
                }
                PartitionPhase::Draining(grant, deadline) if now >= deadline => {
                    lost.push(grant);
                    PartitionPhase::Released { clean: false }
                }
                unchanged => unchanged,
            };
        }
        let mut events = Vec::new();
        if !lost.is_empty() {
            events.push(RingEvent::Lost(lost));
        }
        if !drain.is_empty() {
            events.push(RingEvent::Drain(drain));
        }
        if !clean_grants.is_empty() {
            events.push(RingEvent::Acquired {
                grants: clean_grants,
                freshness: Freshness::Marks(table.revisions.clone()),
            });
        }
        if !unknown.is_empty() {
            events.push(RingEvent::Acquired { grants: unknown, freshness: Freshness::Unknown });
        }
        if !events.is_empty() {
            self.index_grants();
        }
        events
    }

    /// The partitions that are ready to be released, and whether each is clean.
    pub fn released(&self) -> impl Iterator<Item = (Partition, bool)> {
        self.phases.iter().zip(Partition::all()).filter_map(|(hold, partition)| match hold {
            Some((_, PartitionPhase::Released { clean })) => Some((partition, *clean)),
            _ => None,
        })
    }

    pub fn revisions(&self) -> &HandoverRevisions {
        &self.revisions
    }
}
