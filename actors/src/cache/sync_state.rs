//! How far a cache is known to have synced, and how far a waiter needs it to be.
//!
//! Progress is known by revision, from the watch, or by time, from a consistent read. A target is met by
//! either, so a revision that the watch of a quiet resource never reports cannot block anyone for good.

use std::time::Instant;

use parking_lot::RwLock;
use shoal_shard::Revision;

use super::Store;

/// How far one cache has synced, and whether it can go on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SyncState {
    /// The cache shows every change up to this revision.
    pub synced_revision: Revision,
    /// Its content has not changed since this revision. A handover passes this on, and not `synced_revision`,
    /// which spares the next owner the relist of a quiet resource.
    pub last_change: Revision,
    /// The cache shows every change made before this moment. Unset until the first list.
    pub synced_at: Option<Instant>,
    /// When the cache last got ahead by a list. Changes that undid each other before that may have reached no handler.
    pub listed_at: Option<Instant>,
    /// Its lists keep failing, or it was discovered and is not served. Only the controllers that have a view of it
    /// wait for it.
    pub unlistable: bool,
    /// The API server does not have its resource, as before an upgrade or without the CRD. The cache keeps
    /// what it last showed, and only the controllers that need it wait for it.
    pub unserved: bool,
    /// When its resource was last served, lists or watches of it kept failing.
    pub broken: bool,
    /// The last request of a list or a watch failed. A list whose pages are coming has not failed, however long it takes.
    pub failing: bool,
    /// Its watch was stopped for good, so nobody waits for it.
    pub retired: bool,
    /// A watch of it is open.
    pub watching: bool,
}

impl SyncState {
    /// Whether the first list has come, or none can come because the resource is not served.
    pub fn has_synced(&self) -> bool {
        self.synced_at.is_some() || self.unserved
    }

    /// Whether the resource is not served, and may have objects. One that was last seen empty, as before the
    /// deletion of its CRD, counts as empty: it may never come back, and a cleanup must not wait for that.
    pub fn is_unserved_with_objects(&self, store: &RwLock<Store>) -> bool {
        self.unserved && (self.synced_at.is_none() || store.read().len() > 0)
    }

    /// Whether the cache was filled, and can still follow its resource.
    pub fn is_synced_and_served(&self) -> bool {
        self.synced_at.is_some() && !self.unserved && !self.unlistable
    }
}

/// Changes that a cache must show, all of them made before `since`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SyncTarget {
    /// The revision of the last of them, if known.
    pub revision: Option<Revision>,
    pub since: Instant,
}

impl SyncTarget {
    /// Everything that has happened so far.
    pub fn now() -> Self {
        Self { revision: None, since: Instant::now() }
    }

    /// Whether the cache has reached the revision, or was confirmed by a consistent read since.
    pub fn is_met(&self, sync_state: &SyncState) -> bool {
        sync_state.synced_at.is_some_and(|synced_at| {
            synced_at >= self.since
                || self.revision.is_some_and(|revision| sync_state.synced_revision >= revision)
        })
    }

    /// A target that is met only when both are.
    pub fn and(self, other: Self) -> Self {
        let revision = self.revision.zip(other.revision).map(|(a, b)| a.max(b));
        Self { revision, since: self.since.max(other.since) }
    }
}
