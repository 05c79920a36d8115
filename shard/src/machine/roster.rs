//! Judges, on this replica's clock, which other incarnations can no longer act.

use std::{collections::BTreeMap, time::Instant};

use crate::{
    Incarnation, Revision,
    record::{LeaseKey, Seat, Snapshot},
};

#[derive(Debug, Default)]
pub(super) struct Roster {
    /// Every seat that we have seen and that has not provably ended.
    seats: BTreeMap<Incarnation, Sighting>,
}

#[derive(Debug)]
struct Sighting {
    seat: Seat,
    /// The revision of its Lease, or `None` if that was deleted or overwritten.
    revision: Option<Revision>,
    since: Instant,
}

impl Sighting {
    /// A member cannot renew a Lease that has vanished, so its gate closes within a duration.
    fn ran_out(&self, now: Instant) -> bool {
        self.revision.is_none() && now.duration_since(self.since) >= self.seat.duration()
    }
}

impl Roster {
    pub fn update(&mut self, now: Instant, snapshot: &Snapshot) {
        let table = snapshot.table();
        let owners = table.iter().flat_map(|table| &table.seats).map(|listed| &listed.seat);
        for &seat in snapshot.members().map(|(seat, _)| seat).chain(owners) {
            self.seats.entry(seat.incarnation).or_insert(Sighting { seat, revision: None, since: now });
        }
        self.seats.retain(|&incarnation, sighting| {
            let stored = snapshot.leases.get(&LeaseKey::Slot(sighting.seat.slot));
            let its_own =
                stored.filter(|stored| stored.slot().is_some_and(|slot| slot.seat == sighting.seat));
            let revision = its_own.map(|stored| stored.revision);
            if revision != sighting.revision {
                (sighting.revision, sighting.since) = (revision, now);
            }
            let forgettable = sighting.ran_out(now) && !table.is_some_and(|table| table.lists(incarnation));
            !snapshot.has_ended(&sighting.seat) && !forgettable
        });
    }

    /// Whether the gate of an owner in the last snapshot's table is closed for good.
    pub fn is_gone(&self, now: Instant, owner: Incarnation) -> bool {
        self.seats.get(&owner).is_none_or(|sighting| sighting.ran_out(now))
    }

    /// Whether someone may still be acting on the word of a table other than this one.
    pub fn outlives_table(&self, now: Instant, table: Incarnation) -> bool {
        self.seats.values().any(|sighting| sighting.seat.table != table && !sighting.ran_out(now))
    }

    /// A member that has been silent for its own duration, all of it while our renewals succeeded.
    pub fn expired(&self, now: Instant, steady_since: Instant) -> Option<Seat> {
        let silent = |sighting: &&Sighting| {
            let silence = now.duration_since(sighting.since.max(steady_since));
            sighting.revision.is_some() && silence >= sighting.seat.duration()
        };
        self.seats.values().find(silent).map(|sighting| sighting.seat)
    }
}
