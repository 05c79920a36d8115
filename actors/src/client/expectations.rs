//! Read-your-writes: what the caches must show before a key plans again.
//!
//! A plan that did not see the pods that the last one created would create them again. So a reconcile ends
//! only when the caches show its writes. If the watch is slow, or a write's outcome is unknown, a consistent
//! read settles the matter, where KCM's expectations would simply expire.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shoal_shard::Revision;
use tokio::time::timeout;

use crate::cache::{Informer, SyncTarget};
use crate::failpoints::Failpoint;
use crate::object::Meta;

/// How long a watch gets to deliver a write by itself.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// What a cache must show because of one write.
pub(crate) enum Expectation {
    /// The change made at this revision.
    Revision(Revision),
    /// That this version is no longer the latest: it was deleted, or someone else changed it.
    Superseded(Meta),
    /// That this object is gone or terminating.
    Deleted(Meta),
    /// All changes so far, because the outcome of a write is unknown.
    FullSync,
}

#[derive(Default)]
pub(crate) struct Expectations(Vec<(Arc<Informer>, Expectation)>);

impl Expectations {
    pub fn add(&mut self, informer: Arc<Informer>, expect: Expectation) {
        if !Failpoint::NoReadYourWrites.is_on() {
            self.0.push((informer, expect));
        }
    }

    /// Whether a cache of something written was listed after `time`. If someone undid a write just then, as by deleting
    /// what it created, the list shows no change that would trigger the key.
    pub fn were_listed_since(&self, time: Instant) -> bool {
        self.0.iter().any(|(informer, _)| informer.sync_state().listed_at >= Some(time))
    }

    /// Returns once the caches show all of it.
    pub async fn settle(&self) {
        let now = SyncTarget::now();
        for (informer, expect) in &self.0 {
            let shown = informer.wait_until(|sync_state| {
                now.is_met(sync_state) || expect.is_shown(informer, sync_state.synced_revision)
            });
            if matches!(expect, Expectation::FullSync) || timeout(WATCH_TIMEOUT, shown).await.is_err() {
                informer.sync_to(now).await;
            }
        }
    }
}

impl Expectation {
    fn is_shown(&self, informer: &Informer, current: Revision) -> bool {
        let gone_or = |read: &Meta, moved: fn(&Meta, &Meta) -> bool| {
            let store = informer.store.read();
            let cached = store.get(&read.namespace, &read.name).map(|entry| entry.meta());
            cached.is_none_or(|cached| cached.uid != read.uid || moved(cached, read))
        };
        match self {
            Self::Revision(revision) => current >= *revision,
            Self::Superseded(read) => gone_or(read, |cached, read| cached.revision > read.revision),
            Self::Deleted(read) => gone_or(read, |cached, _| cached.is_terminating()),
            Self::FullSync => false,
        }
    }
}
