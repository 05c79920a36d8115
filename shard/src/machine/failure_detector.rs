//! Decides which other incarnations can no longer act.
//!
//! Silence is measured on this replica's own monotonic clock, so clocks need not agree. It counts only while
//! this replica's own renewals succeed, so an outage of the API server revokes nobody.

use std::{collections::BTreeMap, time::Instant};

use crate::ids::{Incarnation, Revision};
use crate::leases::{LeaseKey, LeaseSnapshot, MemberSlot};

#[derive(Debug, Default)]
pub(super) struct FailureDetector {
    /// Every slot that we have seen and that has not provably ended.
    slots: BTreeMap<Incarnation, ObservedSlot>,
}

/// A member's Lease as it was last seen, and since when it has been so.
#[derive(Debug)]
struct ObservedSlot {
    slot: MemberSlot,
    /// The revision of its Lease, or `None` if that was deleted or overwritten.
    revision: Option<Revision>,
    since: Instant,
}

impl ObservedSlot {
    /// A member cannot renew a Lease that has vanished, so its gate closes within a duration.
    fn has_expired(&self, now: Instant) -> bool {
        self.revision.is_none() && now.duration_since(self.since) >= self.slot.duration()
    }
}

impl FailureDetector {
    pub fn update(&mut self, now: Instant, snapshot: &LeaseSnapshot) {
        let table = snapshot.table();
        let owners = table.iter().flat_map(|table| &table.slots).map(|listed| &listed.slot);
        for &slot in snapshot.members().map(|(slot, _)| slot).chain(owners) {
            self.slots.entry(slot.incarnation).or_insert(ObservedSlot { slot, revision: None, since: now });
        }
        self.slots.retain(|&incarnation, observed| {
            let stored = snapshot.leases.get(&LeaseKey::Slot(observed.slot.number));
            let its_own = stored.filter(|stored| {
                stored.member_lease().is_some_and(|member_lease| member_lease.slot == observed.slot)
            });
            let revision = its_own.map(|stored| stored.revision);
            if revision != observed.revision {
                (observed.revision, observed.since) = (revision, now);
            }
            let forgettable =
                observed.has_expired(now) && !table.is_some_and(|table| table.lists(incarnation));
            !snapshot.has_ended(&observed.slot) && !forgettable
        });
    }

    /// Whether the gate of an owner in the last snapshot's table is closed for good.
    pub fn is_gone(&self, now: Instant, owner: Incarnation) -> bool {
        self.slots.get(&owner).is_none_or(|observed| observed.has_expired(now))
    }

    /// Whether someone may still be acting under a table other than this one.
    pub fn outlives_table(&self, now: Instant, table: Incarnation) -> bool {
        self.slots.values().any(|observed| observed.slot.table != table && !observed.has_expired(now))
    }

    /// A member that has been silent for its own duration, all of it while our renewals succeeded.
    pub fn expired(&self, now: Instant, steady_since: Instant) -> Option<MemberSlot> {
        let silent = |observed: &&ObservedSlot| {
            let silence = now.duration_since(observed.since.max(steady_since));
            observed.revision.is_some() && silence >= observed.slot.duration()
        };
        self.slots.values().find(silent).map(|observed| observed.slot)
    }
}
