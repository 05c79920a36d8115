//! The record of owners that were deleted with the policy `Orphan`.
//!
//! When the `orphan` finalizer is removed, a slow watch may still hide a dependent, which would then look like garbage.
//! Ruling that out would take a list of every resource. So the owner's UID is first stored in a Lease, and the
//! collector reads that after it has found an owner missing. The lists are needed only to prune the record when it is
//! full.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use futures::lock::Mutex as AsyncMutex;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shoal_actors::{CacheFreshness, Failure, MetadataCache, Reader, RequestError, Uid, Writer};

const RECORD: &str = "orphaning-owners";
/// This many UIDs take 16 KB. Pruning them costs one list of every resource.
const CAPACITY: usize = 400;
/// While a resource cannot be listed, its dependents are not known, so the record grows until it nearly fills the Lease.
const MAX_CAPACITY: usize = 4000;
/// Pruning always keeps this many of the newest, for the dependents of a resource that cannot be listed just then.
const ALWAYS_KEPT: usize = 50;
/// How often a write is tried, as the other replicas compete for the record.
const MAX_ATTEMPTS: usize = 8;

/// The content of the Lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OrphaningRecord {
    /// The oldest first.
    pub owners: Vec<Uid>,
}

impl OrphaningRecord {
    fn is_due_for_pruning(&self, has_unlistable: bool) -> bool {
        self.owners.len() >= if has_unlistable { MAX_CAPACITY } else { CAPACITY }
    }

    /// Drops the owners that no object refers to. The caches must have caught up since it was read.
    pub fn prune(&mut self, cache: &MetadataCache) {
        let newest = self.owners.split_off(self.owners.len().saturating_sub(ALWAYS_KEPT));
        self.owners.retain(|owner| cache.has_dependents(owner));
        self.owners.extend(newest);
    }
}

/// One replica's access to the record. Reconciles that run at the same time share their requests.
#[derive(Default)]
pub struct OrphaningOwners {
    /// The last read, and when it was sent.
    read: AsyncMutex<Option<(Instant, Arc<OrphaningRecord>)>>,
    /// The UIDs that reconciles wait to have stored.
    pending: Mutex<HashSet<Uid>>,
    writing: AsyncMutex<()>,
}

impl OrphaningOwners {
    /// The record as it was at some moment after this call began.
    pub async fn read(&self, live: &Reader) -> Result<Arc<OrphaningRecord>, RequestError> {
        let asked = Instant::now();
        let mut last = self.read.lock().await;
        if let Some((_, stored)) = last.as_ref().filter(|(sent, _)| *sent > asked) {
            return Ok(stored.clone());
        }
        let sent = Instant::now();
        let stored = Arc::new(live.load_record::<OrphaningRecord>(RECORD).await?.value);
        *last = Some((sent, stored.clone()));
        Ok(stored)
    }

    /// Returns once the record holds `owner`.
    pub async fn add(&self, owner: &Uid, cache: &MetadataCache, writer: &Writer) -> Result<(), RequestError> {
        // A dry run stores nothing, so it must not take the UIDs that real reconciles are waiting to have stored.
        if writer.live().is_dry_run() {
            return Ok(());
        }
        self.pending.lock().insert(owner.clone());
        let _turn = self.writing.lock().await;
        let mut tries = 0;
        while self.pending.lock().contains(owner) {
            tries += 1;
            match self.store_pending(cache, writer).await {
                Err(error) if tries < MAX_ATTEMPTS && is_lost_race(&error) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn store_pending(&self, cache: &MetadataCache, writer: &Writer) -> Result<(), RequestError> {
        let record = writer.live().load_record::<OrphaningRecord>(RECORD).await?;
        let mut stored = record.value.clone();
        if stored.is_due_for_pruning(cache.has_unlistable()) {
            writer.live().catch_up(CacheFreshness::Now).await?;
            // Catching up may have shown that a resource cannot be listed.
            if stored.is_due_for_pruning(cache.has_unlistable()) {
                stored.prune(cache);
            }
        }
        let batch = self.pending.lock().clone();
        stored.owners.retain(|owner| !batch.contains(owner));
        stored.owners.extend(batch.iter().cloned());
        if stored != record.value {
            writer.store_record(&record, stored).await?;
        }
        self.pending.lock().retain(|owner| !batch.contains(owner));
        Ok(())
    }
}

fn is_lost_race(error: &RequestError) -> bool {
    error.is(Failure::Conflict) || error.is(Failure::AlreadyExists)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_owner_is_forgotten_while_a_resource_cannot_be_listed_and_the_lease_has_room() {
        let uid = Uid::from("00000000-0000-0000-0000-000000000000");
        let record = |owners| OrphaningRecord { owners: vec![uid.clone(); owners] };
        let is_due =
            |owners| [false, true].map(|has_unlistable| record(owners).is_due_for_pruning(has_unlistable));
        assert_eq!([399, 400, MAX_CAPACITY].map(is_due), [[false, false], [true, false], [true, true]]);
        assert!(serde_json::to_string(&record(MAX_CAPACITY)).unwrap().len() < 200 << 10);
    }
}
