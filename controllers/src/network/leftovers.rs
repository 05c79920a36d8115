//! Tells Endpoints that outlived their Service from those whose Service has not been created yet.
//!
//! The API server deletes a Service's Endpoints with it, so one is left behind only if this controller creates it just
//! afterwards. But a restore from backup also creates Endpoints with this controller's label, and may take long to get
//! to the Services. Those must not be deleted.

use std::num::NonZeroUsize;

use jiff::{SignedDuration, Timestamp};
use lru::LruCache;
use parking_lot::Mutex;
use shoal_actors::{Change, Key, Meta, Object, Uid};

use crate::views::service::Service;

/// How long after a Service's deletion a write for it can land.
const LATE_WRITE: SignedDuration = SignedDuration::from_mins(1);
/// How long to wait for a Service before deleting Endpoints that look orphaned, and that this replica did not create.
const GRACE: SignedDuration = SignedDuration::from_secs(10);
const CAPACITY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// What this replica knows of recently deleted Services.
pub struct OrphanedEndpoints {
    started: Timestamp,
    /// When each Service with a selector was seen to go.
    deletions: Mutex<LruCache<Key, Timestamp>>,
    /// The Endpoints that it made last.
    made: Mutex<LruCache<Uid, ()>>,
}

impl OrphanedEndpoints {
    pub fn new(started: Timestamp) -> Self {
        Self {
            started,
            deletions: LruCache::sparse(CAPACITY).into(),
            made: LruCache::sparse(CAPACITY).into(),
        }
    }

    pub fn note_made(&self, endpoints: &Meta) {
        self.made.lock().put(endpoints.uid.clone(), ());
    }

    pub fn note(&self, change: &Change<'_, Object<Service>>, now: Timestamp) {
        match (change.old, change.new) {
            (Some(old), None) if old.spec.selector.is_some() => {
                _ = self.deletions.lock().put(old.meta.key(), now)
            }
            (None, Some(new)) => _ = self.deletions.lock().pop(&new.meta.key()),
            _ => {}
        }
    }

    /// From when Endpoints without their `service` count as orphaned; `None` if they never do.
    pub fn due(&self, service: &Key, endpoints: &Meta) -> Option<Timestamp> {
        if self.made.lock().contains(&endpoints.uid) {
            return Some(Timestamp::MIN);
        }
        let deleted = self.deletions.lock().peek(service).copied();
        let since = match deleted.filter(|deleted| endpoints.created.duration_since(*deleted) < LATE_WRITE) {
            Some(deleted) => deleted.max(endpoints.created),
            // The deletion may have come while no replica ran. KCM looks for such Endpoints when it starts, too.
            None if endpoints.created <= self.started => self.started,
            None => return None,
        };
        since.checked_add(GRACE).ok()
    }
}
