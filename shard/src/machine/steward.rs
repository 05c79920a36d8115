//! Decides the changes to Leases that all members share: revocations, and the next table.
//!
//! Every member works out the same changes from the same snapshot, and the first compare-and-swap wins.
//! One write both releases partitions and assigns them, so a handover takes a single round trip.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use super::{Reply, Request, holdings::Holdings, roster::Roster, view::RETRY};
use crate::{
    ControllerName, Incarnation, Partition, Revision,
    placement::Placement,
    record::{LeaseKey, Record, Seat, Slot, Snapshot},
    table::Table,
};

#[derive(Debug, Default)]
pub(super) struct Steward {
    pub roster: Roster,
    pub writing: bool,
    /// A write decided on an older snapshot would only conflict.
    awaited: Revision,
    retry_at: Option<Instant>,
    surveyed: Option<Revision>,
    placement: Placement,
    /// The table's revision, for which `targets` was worked out.
    placed: Option<Revision>,
    targets: Vec<Option<Incarnation>>,
    /// The controller set, if all members run the same.
    agreed: Option<BTreeSet<ControllerName>>,
}

impl Steward {
    pub fn awaited(&self) -> Revision {
        self.awaited
    }

    pub fn wait_for(&mut self, revision: Revision) {
        self.awaited = self.awaited.max(revision);
    }

    pub fn may_write(&self, now: Instant, snapshot: &Snapshot) -> bool {
        !self.writing && snapshot.revision >= self.awaited && self.retry_at.is_none_or(|at| now >= at)
    }

    pub fn reply(&mut self, now: Instant, decided_on: Revision, reply: &Reply) {
        self.writing = false;
        match reply {
            Reply::Written(stored) => self.wait_for(stored.revision),
            Reply::Conflict => self.wait_for(Revision(decided_on.0.saturating_add(1))),
            _ => self.retry_at = Some(now + RETRY),
        }
    }

    /// Who should own each partition, as of the last survey.
    pub fn targets(&self) -> &[Option<Incarnation>] {
        &self.targets
    }

    /// Brings the targets up to date with a new snapshot, and returns the controllers to serve under it.
    pub fn survey(&mut self, snapshot: &Snapshot) -> Option<BTreeSet<ControllerName>> {
        let table = snapshot.table()?;
        if self.surveyed.replace(snapshot.revision) == Some(snapshot.revision) {
            return None;
        }
        let active = snapshot.members().filter(|(seat, member)| member.active && seat.table == table.id);
        let active: Vec<_> = active.map(|(seat, member)| (seat.incarnation, &member.identity)).collect();
        if !active.iter().map(|(incarnation, _)| incarnation).eq(self.placement.members()) {
            (self.placement, self.placed) = (Placement::new(&active), None);
        }
        let revision = snapshot.leases.get(&LeaseKey::Table).map(|stored| stored.revision);
        if self.placed != revision {
            (self.targets, self.placed) = (self.placement.targets(table.owners()), revision);
        }
        let common = snapshot.common_controllers()?;
        self.agreed =
            snapshot.members().all(|(_, member)| member.controllers == common).then(|| common.clone());
        Some(common)
    }

    /// Frees the slot of a member that has expired. If it has renewed after all, the write conflicts.
    pub fn revoke(&self, now: Instant, steady_since: Instant, snapshot: &Snapshot) -> Option<Request> {
        let seat = self.roster.expired(now, steady_since)?;
        let key = LeaseKey::Slot(seat.slot);
        let base = snapshot.leases.get(&key)?;
        let identity = &base.slot()?.member.as_ref()?.identity;
        tracing::warn!(%identity, incarnation = %seat.incarnation, "revoking a member that stopped renewing");
        let record = Record::Slot(Arc::new(Slot { seat, member: None }));
        Some(Request::Put { key, base: Some(base.clone()), record })
    }

    /// The next table, if it differs: without what we released or the dead owned, and with that reassigned.
    pub fn revise(
        &self,
        now: Instant,
        snapshot: &Snapshot,
        holdings: &Holdings,
        tenure: Option<Incarnation>,
    ) -> Option<Request> {
        let mut table = Arc::clone(snapshot.table()?);
        let released = Vec::from_iter(holdings.released());
        let is_marked = released.iter().any(|(_, clean)| *clean)
            && Arc::make_mut(&mut table).mark(holdings.marks(), tenure);
        for (partition, clean) in released {
            Arc::make_mut(&mut table).release(partition, clean && is_marked);
        }
        let owners = table.seats.iter().map(|listed| listed.seat.incarnation);
        for gone in owners.filter(|&owner| self.roster.is_gone(now, owner)).collect::<Vec<_>>() {
            Arc::make_mut(&mut table).evict(gone);
        }
        if table.owners().any(|owner| owner.is_none()) && !self.roster.outlives_table(now, table.id) {
            self.fill(&mut table, snapshot);
        }
        if let Some(agreed) = self.agreed.as_ref().filter(|agreed| **agreed != table.controllers) {
            Arc::make_mut(&mut table).controllers = agreed.clone();
        }
        if Arc::ptr_eq(&table, snapshot.table()?) {
            return None;
        }
        Arc::make_mut(&mut table).drop_idle_seats();
        let base = snapshot.leases.get(&LeaseKey::Table).cloned();
        Some(Request::Put { key: LeaseKey::Table, base, record: Record::Table(table) })
    }

    fn fill(&self, table: &mut Arc<Table>, snapshot: &Snapshot) {
        let seats: BTreeMap<_, &Seat> =
            snapshot.members().map(|(seat, _)| (seat.incarnation, seat)).collect();
        for (partition, target) in Partition::all().zip(&self.targets) {
            if table.entries[partition.index()].owner.is_none()
                && let Some(seat) = target.and_then(|target| seats.get(&target))
            {
                Arc::make_mut(table).assign(partition, **seat, snapshot.revision);
            }
        }
    }
}
