//! Decides the changes to Leases that all members share: revocations, and the next table.
//!
//! Every member works out the same changes from the same snapshot, and the first compare-and-swap wins.
//! One write both releases partitions and assigns them, so a handover takes a single round trip.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::failure_detector::FailureDetector;
use super::lease_cache::RETRY;
use super::owned::OwnedPartitions;
use crate::ids::{ControllerName, Incarnation, Revision};
use crate::leases::{
    LeaseContent, LeaseKey, LeaseReply, LeaseRequest, LeaseSnapshot, MemberInfo, MemberLease, MemberSlot,
    OwnershipTable,
};
use crate::placement::{Partition, Placement};

/// The ring gives a controller up once no member has had it for this long, which outlasts a restart.
const CONTROLLER_MEMORY: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub(super) struct Rebalancer {
    pub failure_detector: FailureDetector,
    pub writing: bool,
    /// A write decided on an older snapshot would only conflict.
    awaited: Revision,
    retry_at: Option<Instant>,
    targets_revision: Option<Revision>,
    placement: Placement,
    /// The table's revision, for which `targets` was worked out.
    placed: Option<Revision>,
    targets: Vec<Option<Incarnation>>,
    /// The controllers that are served, and that the table lacks.
    new_controllers: Vec<ControllerName>,
    /// The table's controllers that no member has, and since when.
    lost_controllers: BTreeMap<ControllerName, Instant>,
}

impl Rebalancer {
    pub fn awaited(&self) -> Revision {
        self.awaited
    }

    pub fn wait_for(&mut self, revision: Revision) {
        self.awaited = self.awaited.max(revision);
    }

    pub fn may_write(&self, now: Instant, snapshot: &LeaseSnapshot) -> bool {
        !self.writing && snapshot.revision >= self.awaited && self.retry_at.is_none_or(|at| now >= at)
    }

    pub fn reply(&mut self, now: Instant, decided_on: Revision, reply: &LeaseReply) {
        self.writing = false;
        match reply {
            LeaseReply::Written(stored) => self.wait_for(stored.revision),
            LeaseReply::Conflict => self.wait_for(Revision(decided_on.0.saturating_add(1))),
            _ => self.retry_at = Some(now + RETRY),
        }
    }

    /// Who should own each partition, as of the last call of `update_targets`.
    pub fn targets(&self) -> &[Option<Incarnation>] {
        &self.targets
    }

    /// Brings the targets up to date with a new snapshot, and returns the controllers to serve under it.
    pub fn update_targets(
        &mut self,
        now: Instant,
        snapshot: &LeaseSnapshot,
        changed_at: Revision,
    ) -> Option<BTreeSet<ControllerName>> {
        let table = snapshot.table()?;
        if self.targets_revision.replace(changed_at) == Some(changed_at) {
            return None;
        }
        let active = snapshot.members().filter(|(slot, member)| member.active && slot.table == table.id);
        let active: Vec<_> = active.map(|(slot, member)| (slot.incarnation, &member.identity)).collect();
        if !active.iter().map(|(incarnation, _)| incarnation).eq(self.placement.members()) {
            (self.placement, self.placed) = (Placement::new(&active), None);
        }
        let revision = snapshot.leases.get(&LeaseKey::Table).map(|stored| stored.revision);
        if self.placed != revision {
            (self.targets, self.placed) = (self.placement.targets(table.owners()), revision);
        }
        let is_lost =
            |name: &&ControllerName| snapshot.members().all(|(_, member)| !member.controllers.contains(name));
        let since =
            |name: &ControllerName| (name.clone(), self.lost_controllers.get(name).copied().unwrap_or(now));
        self.lost_controllers = table.controllers.iter().filter(is_lost).map(since).collect();
        let served = snapshot.served_controllers();
        // One member may be the only active one for a moment, and must not make its own controllers the ring's.
        let is_usual = |name: &&ControllerName| {
            snapshot.members().filter(|(_, member)| member.controllers.contains(name)).count() * 2
                > snapshot.members().count()
        };
        let new = served.iter().flat_map(|served| served.difference(&table.controllers));
        self.new_controllers = new.filter(is_usual).cloned().collect();
        served
    }

    /// Frees the slot of a member that has expired. If it has renewed after all, the write conflicts.
    pub fn revoke(
        &self,
        now: Instant,
        steady_since: Instant,
        snapshot: &LeaseSnapshot,
    ) -> Option<LeaseRequest> {
        revocation(self.failure_detector.expired(now, steady_since)?, snapshot, "it stopped renewing")
    }

    /// The next table, if it differs: released partitions and those of dead members are reassigned. If this
    /// member `is_stable`, its revocations are forgotten.
    pub fn next_table(
        &self,
        now: Instant,
        snapshot: &LeaseSnapshot,
        owned: &OwnedPartitions,
        kcm_hold: Option<Incarnation>,
        me: &MemberInfo,
        is_stable: bool,
    ) -> Option<LeaseRequest> {
        let mut table = Arc::clone(snapshot.table()?);
        let released = Vec::from_iter(owned.released());
        // A member that lacks a controller may lack its caches, and so cannot vouch for their revisions.
        let has_revisions = released.iter().any(|(_, clean)| *clean)
            && me.controllers.is_superset(&table.controllers)
            && Arc::make_mut(&mut table).record_handover(owned.revisions(), kcm_hold);
        for (partition, clean) in released {
            Arc::make_mut(&mut table).release(partition, clean && has_revisions);
        }
        let owners = table.slots.iter().map(|listed| listed.slot);
        for gone in
            owners.filter(|owner| self.failure_detector.is_gone(now, owner.incarnation)).collect::<Vec<_>>()
        {
            let table = Arc::make_mut(&mut table);
            table.evict(gone.incarnation);
            let lease = snapshot.member_lease(gone.number).filter(|lease| lease.slot == gone);
            lease
                .iter()
                .flat_map(|lease| &lease.revoked)
                .for_each(|identity| table.count_revocation(identity));
        }
        if is_stable && table.revocations.contains_key(&me.identity) {
            Arc::make_mut(&mut table).revocations.remove(&me.identity);
        }
        if table.owners().any(|owner| owner.is_none()) && !self.failure_detector.outlives_table(now, table.id)
        {
            self.fill(&mut table, snapshot);
        }
        for name in &self.new_controllers {
            Arc::make_mut(&mut table).controllers.insert(name.clone());
        }
        for (name, _) in self.lost_controllers.iter().filter(|(_, since)| now >= **since + CONTROLLER_MEMORY)
        {
            Arc::make_mut(&mut table).controllers.remove(name);
        }
        if Arc::ptr_eq(&table, snapshot.table()?) {
            return None;
        }
        Arc::make_mut(&mut table).drop_idle_slots();
        let base = snapshot.leases.get(&LeaseKey::Table).cloned();
        Some(LeaseRequest::Put { key: LeaseKey::Table, base, content: LeaseContent::Table(table) })
    }

    fn fill(&self, table: &mut Arc<OwnershipTable>, snapshot: &LeaseSnapshot) {
        let slots: BTreeMap<_, &MemberSlot> =
            snapshot.members().map(|(slot, _)| (slot.incarnation, slot)).collect();
        for (partition, target) in Partition::all().zip(&self.targets) {
            if table.entries[partition.index()].owner.is_none()
                && let Some(slot) = target.and_then(|target| slots.get(&target))
            {
                Arc::make_mut(table).assign(partition, **slot, snapshot.revision);
            }
        }
    }
}

/// Frees an occupied slot, unless its Lease has changed since `snapshot`.
pub(super) fn revocation(slot: MemberSlot, snapshot: &LeaseSnapshot, why: &str) -> Option<LeaseRequest> {
    let key = LeaseKey::Slot(slot.number);
    let base = snapshot.leases.get(&key)?;
    let identity = &base.member_lease()?.member.as_ref()?.identity;
    tracing::warn!(%identity, incarnation = %slot.incarnation, "revoking a member, as {why}");
    let free = MemberLease { slot, member: None, revoked: Some(identity.clone()) };
    Some(LeaseRequest::Put { key, base: Some(base.clone()), content: LeaseContent::Member(Arc::new(free)) })
}
