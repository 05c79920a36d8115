//! Decides whether the watch will satisfy a waiter, or a new list is needed.
//!
//! Waiting for the watch is free, but a quiet resource's watch may never report the revision that is wanted.
//! So the watch gets its chance while it keeps delivering, and a list follows as soon as it falls silent.

use std::time::{Duration, Instant};

use tokio::time::{sleep_until, timeout};

use super::Reflector;
use crate::api::PAGE_SIZE;
use crate::cache::SyncTarget;

/// A watch that is silent this long is taken to have nothing more to deliver.
const QUIET_PERIOD: Duration = Duration::from_millis(100);
/// A watch that keeps delivering gets this long to catch up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

impl Reflector {
    /// Returns when only a relist can satisfy the waiters, but not before `earliest`. It returns at once if
    /// the cache is invalidated.
    pub(super) async fn until_relist_is_needed(&self, earliest: Instant) {
        let mut sync_requests = self.informer.sync_requests.subscribe();
        loop {
            let target = sync_requests.borrow_and_update().target;
            if self.is_invalidated() {
                return;
            }
            match target.filter(|target| !target.is_met(&self.informer.sync_state())) {
                Some(target) if self.watch_meets(target, earliest).await => {}
                Some(_) => return,
                None => drop(sync_requests.changed().await),
            }
        }
    }

    /// Whether the watch meets `target` by itself.
    async fn watch_meets(&self, target: SyncTarget, earliest: Instant) -> bool {
        let began = Instant::now();
        let revision = match target.revision {
            Some(revision) => Some(revision),
            // For one page, a list costs little more than asking for the revision.
            None if self.informer.store.read().len() <= PAGE_SIZE => None,
            None => self.latest_revision().await,
        };
        let Some(revision) = revision else {
            sleep_until(earliest.into()).await;
            return false;
        };
        let mut sync_state = self.informer.sync_state.subscribe();
        while sync_state.borrow_and_update().synced_revision < revision {
            let quiet = QUIET_PERIOD.max(earliest.saturating_duration_since(Instant::now()));
            if began.elapsed() > CATCH_UP_TIMEOUT || timeout(quiet, sync_state.changed()).await.is_err() {
                return false;
            }
        }
        if target.revision.is_none() && !self.is_invalidated() {
            self.informer.sync_state.send_modify(|sync_state| sync_state.synced_at = Some(began));
        }
        true
    }
}
