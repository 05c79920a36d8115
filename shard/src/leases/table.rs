//! The ownership table, and the changes that a member may make to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use super::MemberSlot;
use crate::ids::{
    ControllerName, Epoch, HandoverRevisions, Identity, Incarnation, Revision, RingError, RingId,
    merge_revisions,
};
use crate::leases::content::UnknownFields;
use crate::placement::{HASH_VERSION, PARTITIONS, Partition};

/// How much of a Lease's 256 KiB of annotations the handover revisions may take. Those of deleted CRDs stay.
const MAX_REVISIONS_BYTES: usize = 160 << 10;
/// The pods of a Deployment never come back under the same name, so nothing else would bound their entries.
const MAX_REVOKED_NAMES: usize = 64;

/// What all members must agree on. Every future format keeps these three fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RingSettings {
    pub format: u32,
    pub partitions: usize,
    pub hash: u32,
}

impl RingSettings {
    pub const OURS: Self = Self { format: 1, partitions: PARTITIONS, hash: HASH_VERSION };

    pub fn to_error(self, ring: &RingId) -> RingError {
        RingError::OtherSettings {
            ring: ring.clone(),
            found: self.to_string(),
            needed: Self::OURS.to_string(),
        }
    }
}

impl fmt::Display for RingSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "format {}, {} partitions and hash version {}", self.format, self.partitions, self.hash)
    }
}

/// Who owns each partition. It is stored in one Lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwnershipTable {
    #[serde(flatten)]
    pub settings: RingSettings,
    /// Random, so that a table made after a deletion is not mistaken for the old one.
    pub id: Incarnation,
    /// The controllers that the ring runs.
    pub controllers: BTreeSet<ControllerName>,
    /// The slot of every owner.
    #[serde(rename = "seats")]
    pub slots: Vec<TableOwner>,
    #[serde(rename = "marks")]
    pub revisions: HandoverRevisions,
    /// The hold of KCM's Lease under which the clean releases were made.
    #[serde(rename = "tenure")]
    pub kcm_hold: Option<Incarnation>,
    /// How often members of each name were revoked while they owned partitions, since they were last stable.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub revocations: BTreeMap<Identity, u32>,
    /// Indexed by partition.
    pub entries: Vec<PartitionEntry>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

/// The slot of a member that owns partitions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableOwner {
    #[serde(flatten)]
    pub slot: MemberSlot,
    #[serde(flatten)]
    unknown: UnknownFields,
}

/// The owner of one partition, and how it was last released.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PartitionEntry {
    pub owner: Option<Incarnation>,
    pub epoch: Epoch,
    /// The table's handover revisions cover all that earlier owners saw or wrote.
    pub clean: bool,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl OwnershipTable {
    pub fn new(id: Incarnation, controllers: BTreeSet<ControllerName>) -> Self {
        Self {
            settings: RingSettings::OURS,
            id,
            controllers,
            slots: Vec::new(),
            revisions: HandoverRevisions::new(),
            kcm_hold: None,
            revocations: BTreeMap::new(),
            entries: vec![PartitionEntry::default(); PARTITIONS],
            unknown: UnknownFields::new(),
        }
    }

    /// Whether a table from outside keeps the invariants that the rest of the crate relies on.
    pub fn is_valid(&self) -> bool {
        self.entries.len() == PARTITIONS && self.owners().flatten().all(|owner| self.lists(owner))
    }

    pub fn owners(&self) -> impl Iterator<Item = Option<Incarnation>> {
        self.entries.iter().map(|entry| entry.owner)
    }

    pub fn lists(&self, incarnation: Incarnation) -> bool {
        self.slots.iter().any(|listed| listed.slot.incarnation == incarnation)
    }

    /// Records the handover revisions of clean releases made under `kcm_hold`, if they fit. If not, those
    /// releases are not clean.
    pub fn record_handover(&mut self, revisions: &HandoverRevisions, kcm_hold: Option<Incarnation>) -> bool {
        let new = revisions.keys().filter(|resource| !self.revisions.contains_key(resource));
        // Each has its quotes and up to 20 digits.
        if self.revisions.keys().chain(new).map(|it| it.to_string().len() + 24).sum::<usize>()
            > MAX_REVISIONS_BYTES
        {
            return false;
        }
        if self.kcm_hold != kcm_hold {
            // Stock KCM may have acted since the earlier releases.
            self.entries.iter_mut().for_each(|entry| entry.clean = false);
            self.kcm_hold = kcm_hold;
        }
        merge_revisions(&mut self.revisions, revisions);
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

    pub fn count_revocation(&mut self, identity: &Identity) {
        if self.revocations.len() >= MAX_REVOKED_NAMES && !self.revocations.contains_key(identity) {
            let least = self.revocations.values().copied().min();
            self.revocations.retain(|_, count| Some(*count) != least);
        }
        let count = self.revocations.entry(identity.clone()).or_default();
        *count = count.saturating_add(1);
    }

    /// An epoch is never above the revision of the write that sets it. So starting from the revision `seen`
    /// also passes the epochs of a table that was deleted, or lost in a restore that bumped the revision.
    pub fn assign(&mut self, partition: Partition, slot: MemberSlot, seen: Revision) {
        let entry = &mut self.entries[partition.index()];
        (entry.owner, entry.epoch) =
            (Some(slot.incarnation), Epoch(entry.epoch.0.max(seen.0).wrapping_add(1)));
        if !self.lists(slot.incarnation) {
            self.slots.push(TableOwner { slot, unknown: UnknownFields::new() });
        }
    }

    pub fn drop_idle_slots(&mut self) {
        let owners: BTreeSet<_> = self.owners().flatten().collect();
        self.slots.retain(|listed| owners.contains(&listed.slot.incarnation));
    }
}
