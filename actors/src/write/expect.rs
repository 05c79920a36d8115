//! Read-your-writes: what the caches must show before a key plans again.

use std::sync::Arc;
use std::time::Duration;

use shoal_shard::Revision;
use tokio::time::timeout;

use crate::Meta;
use crate::cache::{Feed, Need};
use crate::rig::Switch;

/// How long a watch gets to deliver a write by itself.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) enum Expect {
    /// The change made at this revision.
    Revision(Revision),
    /// That this version is no longer the latest: it was deleted, or someone else changed it.
    Superseded(Meta),
    /// That this object is gone or terminating.
    Deleted(Meta),
    /// Whatever became of a write whose outcome is unknown.
    Everything,
}

#[derive(Default)]
pub(crate) struct Expectations(Vec<(Arc<Feed>, Expect)>);

impl Expectations {
    pub fn add(&mut self, feed: Arc<Feed>, expect: Expect) {
        if !Switch::NoReadYourWrites.is_on() {
            self.0.push((feed, expect));
        }
    }

    /// Returns once the caches show all of it.
    pub async fn settle(self) {
        let everything = Need::everything();
        for (feed, expect) in self.0 {
            let shown = feed
                .until(|progress| everything.is_met(progress) || expect.is_shown(&feed, progress.current));
            if matches!(expect, Expect::Everything) || timeout(PATIENCE, shown).await.is_err() {
                feed.reach(everything).await;
            }
        }
    }
}

impl Expect {
    fn is_shown(&self, feed: &Feed, current: Revision) -> bool {
        let gone_or = |read: &Meta, moved: fn(&Meta, &Meta) -> bool| {
            let store = feed.store.read();
            let cached = store.get(&read.namespace, &read.name).map(|entry| entry.meta());
            cached.is_none_or(|cached| cached.uid != read.uid || moved(cached, read))
        };
        match self {
            Self::Revision(revision) => current >= *revision,
            Self::Superseded(read) => gone_or(read, |cached, read| cached.revision > read.revision),
            Self::Deleted(read) => gone_or(read, |cached, _| cached.is_terminating()),
            Self::Everything => false,
        }
    }
}
