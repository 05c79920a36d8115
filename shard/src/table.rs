//! The partition table, and the changes that a member may make to it.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::{
    ControllerName, Epoch, Incarnation, Marks, MeshError, PARTITIONS, Partition, Revision, RingId,
    names::merge_marks,
    placement::HASH_VERSION,
    record::{Seat, Unknown},
};

/// The marks' share of the 256 KiB that a Lease's annotations may have. Those of deleted CRDs stay.
const MARKS_BYTES: usize = 160 << 10;

/// What all members must agree on. Every future format keeps these three fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub format: u32,
    pub partitions: usize,
    pub hash: u32,
}

impl Settings {
    pub const OURS: Self = Self { format: 1, partitions: PARTITIONS, hash: HASH_VERSION };

    pub fn refusal(self, ring: &RingId) -> MeshError {
        MeshError::OtherSettings {
            ring: ring.clone(),
            found: self.to_string(),
            needed: Self::OURS.to_string(),
        }
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "format {}, {} partitions and hash version {}", self.format, self.partitions, self.hash)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Table {
    #[serde(flatten)]
    pub settings: Settings,
    /// Random, so that a table made after a deletion is not mistaken for the old one.
    pub id: Incarnation,
    /// The last controller set that all members agreed on.
    pub controllers: BTreeSet<ControllerName>,
    /// The seat of every owner.
    pub seats: Vec<Listed>,
    pub marks: Marks,
    /// The hold of KCM's Lease under which the clean releases were made.
    pub tenure: Option<Incarnation>,
    /// Indexed by partition.
    pub entries: Vec<Entry>,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    #[serde(flatten)]
    pub seat: Seat,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub owner: Option<Incarnation>,
    pub epoch: Epoch,
    /// The table's marks cover all that earlier owners saw or wrote.
    pub clean: bool,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Table {
    pub fn new(id: Incarnation, controllers: BTreeSet<ControllerName>) -> Self {
        Self {
            settings: Settings::OURS,
            id,
            controllers,
            seats: Vec::new(),
            marks: Marks::new(),
            tenure: None,
            entries: vec![Entry::default(); PARTITIONS],
            unknown: Unknown::new(),
        }
    }

    /// Whether a table from outside keeps the invariants that the rest of the crate relies on.
    pub fn is_sound(&self) -> bool {
        self.entries.len() == PARTITIONS && self.owners().flatten().all(|owner| self.lists(owner))
    }

    pub fn owners(&self) -> impl Iterator<Item = Option<Incarnation>> {
        self.entries.iter().map(|entry| entry.owner)
    }

    pub fn lists(&self, incarnation: Incarnation) -> bool {
        self.seats.iter().any(|listed| listed.seat.incarnation == incarnation)
    }

    /// Records the marks of clean releases made under `tenure`, if they fit. If not, those releases are not clean.
    pub fn mark(&mut self, marks: &Marks, tenure: Option<Incarnation>) -> bool {
        let new = marks.keys().filter(|resource| !self.marks.contains_key(resource));
        // Each has its quotes and up to 20 digits.
        if self.marks.keys().chain(new).map(|it| it.to_string().len() + 24).sum::<usize>() > MARKS_BYTES {
            return false;
        }
        if self.tenure != tenure {
            // Stock KCM may have acted since the earlier releases.
            self.entries.iter_mut().for_each(|entry| entry.clean = false);
            self.tenure = tenure;
        }
        merge_marks(&mut self.marks, marks);
        true
    }

    pub fn release(&mut self, partition: Partition, clean: bool) {
        let entry = &mut self.entries[partition.index()];
        (entry.owner, entry.clean) = (None, clean);
    }

    pub fn evict(&mut self, owner: Incarnation) {
        for entry in self.entries.iter_mut().filter(|entry| entry.owner == Some(owner)) {
            (entry.owner, entry.clean) = (None, false);
        }
    }

    /// An epoch is never above the revision of the write that sets it. So starting from the revision `seen`
    /// also passes the epochs of a table that was deleted, or lost in a restore that bumped the revision.
    pub fn assign(&mut self, partition: Partition, seat: Seat, seen: Revision) {
        let entry = &mut self.entries[partition.index()];
        (entry.owner, entry.epoch) =
            (Some(seat.incarnation), Epoch(entry.epoch.0.max(seen.0).wrapping_add(1)));
        if !self.lists(seat.incarnation) {
            self.seats.push(Listed { seat, unknown: Unknown::new() });
        }
    }

    pub fn drop_idle_seats(&mut self) {
        let owners: BTreeSet<_> = self.owners().flatten().collect();
        self.seats.retain(|listed| owners.contains(&listed.seat.incarnation));
    }
}
