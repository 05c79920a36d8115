//! Fills an informer that has no watch, for a test or a simulation.

use std::time::{Duration, Instant};

use shoal_shard::Revision;

use super::informer::StoreUpdate;
use super::{CachedObject, Informer};
use crate::object::Meta;
use crate::object::decode::{DecodeError, Encoded};

/// Longer than any test or simulation runs.
pub(super) const FOR_GOOD: Duration = Duration::from_hours(24);

impl Informer {
    /// Adds an object to an informer that no watch fills.
    pub fn seed(&self, entry: CachedObject) {
        self.apply(vec![StoreUpdate::Put(entry)], Revision(0));
        self.mark_seeded();
    }

    /// Lets an informer that no watch fills count as current for good, so that nobody waits for it.
    pub fn mark_seeded(&self) {
        self.sync_state.send_modify(|sync_state| {
            (sync_state.synced_at, sync_state.unserved) = (Some(Instant::now() + FOR_GOOD), false);
        });
    }

    /// Says that an informer that no watch fills may lack objects.
    pub fn mark_unlistable(&self) {
        self.sync_state.send_modify(|sync_state| sync_state.unlistable = true);
    }

    /// Like [`Informer::seed`], for an object that is yet to be decoded.
    pub fn seed_json(&self, json: &str) -> Result<CachedObject, DecodeError> {
        self.decode(&self.resource, Encoded::Json(json)).inspect(|entry| self.seed(entry.clone()))
    }

    /// Like [`Informer::seed_json`], but an object outside the scope leaves the cache, as a watch would have it.
    pub fn seed_within_scope(&self, json: &str) -> Result<Option<CachedObject>, DecodeError> {
        let entry = self.decode(&self.resource, Encoded::Json(json))?;
        let is_held = self.scope().holds(entry.meta());
        if is_held {
            self.seed(entry.clone())
        } else {
            self.unseed(entry.meta())
        }
        Ok(is_held.then_some(entry))
    }

    /// Removes an object from an informer that no watch fills.
    pub fn unseed(&self, object: &Meta) {
        self.apply(vec![StoreUpdate::Remove(object.namespace.clone(), object.name.clone())], Revision(0));
    }
}
