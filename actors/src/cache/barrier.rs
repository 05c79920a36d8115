//! The freshness barrier: the new owner of a partition waits until its caches show all that the last owner
//! saw or wrote.
//!
//! Suppose that A scales a ReplicaSet from 3 to 10 and hands it over, while B's cache still says 3. Without
//! the barrier, B would delete seven pods. After a clean handover B waits for the revisions that A recorded.
//! After any other, it waits for a consistent read that began after it got the partition.

use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use shoal_shard::{Freshness, Revision};

use super::{Informer, ReadSet, SyncTarget};
use crate::failpoints::Failpoint;

/// What the caches must show before the keys of newly acquired partitions may run.
#[derive(Debug)]
pub(crate) struct FreshnessBarrier {
    freshness: Freshness,
    acquired_at: Instant,
}

impl FreshnessBarrier {
    pub fn new(freshness: Freshness) -> Self {
        Self { freshness, acquired_at: Instant::now() }
    }

    fn target(&self, informer: &Informer) -> SyncTarget {
        let revision = match &self.freshness {
            _ if Failpoint::NoBarrier.is_on() => Some(Revision(0)),
            Freshness::Marks(revisions) => {
                Some(revisions.get(&informer.resource.name()).copied().unwrap_or_default())
            }
            Freshness::Unknown => None,
        };
        SyncTarget { revision, since: self.acquired_at }
    }

    /// Waits for those of `informers` whose resources can be listed.
    pub async fn wait_for(&self, informers: &[Arc<Informer>]) {
        join_all(informers.iter().map(|informer| informer.sync_to_if_listable(self.target(informer)))).await;
    }

    /// Waits for one controller's caches, and also until its essential resources are served.
    pub async fn wait_for_controller(&self, reads: &ReadSet) {
        let essential = join_all(reads.essential().map(|informer| informer.sync_to(self.target(informer))));
        let awaited = reads.awaited().map(|informer| informer.sync_to_if_served(self.target(informer)));
        tokio::join!(essential, join_all(awaited), self.wait_for(reads.declared()));
    }

    /// Whether the handover revisions of `informers` would cover all that the last owner knew. Revisions that
    /// it recorded itself stay in the ownership table, so they are always covered.
    pub fn is_covered_by(&self, informers: &[Arc<Informer>]) -> bool {
        let covers = |informer: &Arc<Informer>| {
            let sync_state = informer.sync_state();
            self.target(informer).is_met(&sync_state) || sync_state.unserved && sync_state.synced_at.is_none()
        };
        matches!(self.freshness, Freshness::Marks(_)) || informers.iter().all(covers)
    }
}
