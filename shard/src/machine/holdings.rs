//! Takes each partition that the table gives us from granted, through draining, to released.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Epoch, Freshness, Grant, Incarnation, Marks, MeshEvent, PARTITIONS, Partition, gate::Permit,
    names::merge_marks, table::Table,
};

/// How long the host may take to answer a `Drain`.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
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

impl Phase {
    fn grant(self) -> Option<Grant> {
        match self {
            Self::Granted(grant) | Self::Draining(grant, _) => Some(grant),
            _ => None,
        }
    }
}

/// What decides the fate of our partitions.
pub(super) struct Standing<'a> {
    pub me: Incarnation,
    pub table: &'a Table,
    pub targets: &'a [Option<Incarnation>],
    pub active: bool,
    pub may_grant: bool,
    pub tenure: Option<Incarnation>,
}

#[derive(Debug, Default)]
pub(super) struct Holdings {
    /// Indexed by partition, once there has been a table.
    holds: Vec<Option<(Epoch, Phase)>>,
    marks: Marks,
    terms: u64,
    /// The grants in `holds`, indexed by partition.
    permit: Permit,
}

impl Holdings {
    pub fn is_empty(&self) -> bool {
        self.holds.iter().all(Option::is_none)
    }

    pub fn permit(&self, until: Option<Instant>) -> Permit {
        Permit { until, grants: self.permit.grants.clone() }
    }

    fn index_grants(&mut self) {
        let grant = |partition: Partition| self.holds.get(partition.index())?.and_then(|(_, it)| it.grant());
        self.permit.grants = Arc::new(Partition::all().map(grant).collect());
    }

    /// Takes back every grant.
    pub fn lapse(&mut self) -> Option<MeshEvent> {
        let mut lost = Vec::new();
        for (_, phase) in self.holds.iter_mut().flatten() {
            if let Some(grant) = phase.grant() {
                lost.push(grant);
                *phase = Phase::Lapsed;
            } else if let Phase::Released { clean } = phase {
                *clean = false;
            }
        }
        self.index_grants();
        (!lost.is_empty()).then_some(MeshEvent::Lost(lost))
    }

    /// Forgets everything, as the incarnation has ended.
    pub fn clear(&mut self) -> Option<MeshEvent> {
        let lost = self.lapse();
        *self = Self { terms: self.terms, ..Self::default() };
        lost
    }

    pub fn drained(&mut self, grants: &[Grant], marks: Option<&Marks>) {
        for grant in grants {
            if let Some(Some((_, phase))) = self.holds.get_mut(grant.partition.index())
                && phase.grant() == Some(*grant)
            {
                *phase = Phase::Released { clean: marks.is_some() };
                // Marks that come with stale grants may be from before etcd was restored.
                merge_marks(&mut self.marks, marks.unwrap_or(&Marks::new()));
            }
        }
        self.index_grants();
    }

    /// Moves every partition one step towards where it should be, and says what the host must know.
    pub fn align(&mut self, now: Instant, standing: &Standing) -> Vec<MeshEvent> {
        let Standing { me, table, .. } = *standing;
        let (mut lost, mut drain, mut marked, mut unknown) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        self.terms += 1;
        self.holds.resize(PARTITIONS, None);
        for ((hold, entry), partition) in self.holds.iter_mut().zip(&table.entries).zip(Partition::all()) {
            let ours = entry.owner == Some(me);
            if let Some((_, phase)) = hold.take_if(|(epoch, _)| !ours || entry.epoch != *epoch) {
                lost.extend(phase.grant());
            }
            if !ours {
                continue;
            }
            let (_, phase) = hold.get_or_insert((entry.epoch, Phase::Assigned));
            let wanted = standing.active && standing.targets[partition.index()] == Some(me);
            let clean = *phase == Phase::Assigned && entry.clean && table.tenure == standing.tenure;
            *phase = match *phase {
                Phase::Assigned | Phase::Lapsed if !wanted => Phase::Released { clean },
                Phase::Assigned | Phase::Lapsed if standing.may_grant => {
                    let grant = Grant { partition, epoch: entry.epoch, incarnation: me, term: self.terms };
                    if clean { &mut marked } else { &mut unknown }.push(grant);
                    Phase::Granted(grant)
                }
                Phase::Granted(grant) if !wanted => {
                    drain.push(grant);
                    Phase::Draining(grant, now + DRAIN_DEADLINE)
                }
                Phase::Draining(grant, deadline) if now >= deadline => {
                    lost.push(grant);
                    Phase::Released { clean: false }
                }
                unchanged => unchanged,
            };
        }
        let mut events = Vec::new();
        if !lost.is_empty() {
            events.push(MeshEvent::Lost(lost));
        }
        if !drain.is_empty() {
            events.push(MeshEvent::Drain(drain));
        }
        if !marked.is_empty() {
            events.push(MeshEvent::Acquired {
                grants: marked,
                freshness: Freshness::Marks(table.marks.clone()),
            });
        }
        if !unknown.is_empty() {
            events.push(MeshEvent::Acquired { grants: unknown, freshness: Freshness::Unknown });
        }
        if !events.is_empty() {
            self.index_grants();
        }
        events
    }

    /// The partitions that are ready to be released, and whether each is clean.
    pub fn released(&self) -> impl Iterator<Item = (Partition, bool)> {
        self.holds.iter().zip(Partition::all()).filter_map(|(hold, partition)| match hold {
            Some((_, Phase::Released { clean })) => Some((partition, *clean)),
            _ => None,
        })
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }
}
