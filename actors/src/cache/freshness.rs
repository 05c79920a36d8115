//! How new a cache is known to be, and how new someone needs it to be.

use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use parking_lot::RwLock;
use shoal_shard::{Freshness, Revision};

use super::{Feed, Store};
use crate::Setup;
use crate::rig::Switch;

/// What is known of one cache's age.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// The cache shows every change up to this revision.
    pub current: Revision,
    /// Its content has not changed since this revision. Handing over this mark, rather than
    /// `current`, spares a successor the relist of a quiet resource.
    pub changed: Revision,
    /// The cache shows every change made before this moment. Unset until the first list.
    pub as_of: Option<Instant>,
    /// Nobody waits for it: its resource was discovered, and is not served or cannot be listed.
    pub given_up: bool,
    /// The API server does not have its resource, as before an upgrade or without the CRD. The cache keeps
    /// what it last showed, and only the controllers that need it wait for it.
    pub unserved: bool,
    /// When its resource was last served, lists or watches of it kept failing.
    pub broken: bool,
    /// Its watch was stopped for good, so nobody waits for it.
    pub retired: bool,
    /// A watch of it is open.
    pub watching: bool,
}

impl Progress {
    /// Whether the first list has come, or none can.
    pub fn is_filled(&self) -> bool {
        self.as_of.is_some() || self.unserved
    }

    /// Whether the resource is not served, and may have objects. One that was last seen empty, as before the
    /// deletion of its CRD, counts as empty: it may never come back, and a cleanup must not wait for that.
    pub fn is_out_of_sight(&self, store: &RwLock<Store>) -> bool {
        self.unserved && (self.as_of.is_none() || store.read().len() > 0)
    }

    /// Whether the cache was filled, and can still follow its resource.
    pub fn is_in_sight(&self) -> bool {
        self.as_of.is_some() && !self.unserved && !self.given_up
    }
}

/// A demand that a cache show certain changes, all made before `since`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    /// The revision of the last of them, if known.
    pub revision: Option<Revision>,
    pub since: Instant,
}

impl Need {
    /// Everything that has happened so far.
    pub fn everything() -> Self {
        Self { revision: None, since: Instant::now() }
    }

    /// A consistent read meets any earlier need, so a revision that will never come blocks nobody.
    pub fn is_met(&self, progress: &Progress) -> bool {
        progress.as_of.is_some_and(|as_of| {
            as_of >= self.since || self.revision.is_some_and(|revision| progress.current >= revision)
        })
    }

    /// A need that is met only when both are.
    pub fn and(self, other: Self) -> Self {
        let revision = self.revision.zip(other.revision).map(|(a, b)| a.max(b));
        Self { revision, since: self.since.max(other.since) }
    }
}

/// What a partition's new owner must see before it acts: all that its predecessor saw or did.
#[derive(Debug)]
pub(crate) struct Barrier {
    freshness: Freshness,
    raised: Instant,
}

impl Barrier {
    pub fn new(freshness: Freshness) -> Self {
        Self { freshness, raised: Instant::now() }
    }

    pub fn need(&self, feed: &Feed) -> Need {
        let revision = match &self.freshness {
            _ if Switch::NoBarrier.is_on() => Some(Revision(0)),
            Freshness::Marks(marks) => Some(marks.get(&feed.resource.name()).copied().unwrap_or_default()),
            Freshness::Unknown => None,
        };
        Need { revision, since: self.raised }
    }

    pub async fn pass(&self, feeds: &[Arc<Feed>]) {
        join_all(feeds.iter().map(|feed| feed.reach_if_served(self.need(feed)))).await;
    }

    /// The same for one controller, which also waits for the resources that it needs to be served.
    pub async fn admit(&self, setup: &Setup) {
        let essential = join_all(setup.essential().map(|feed| feed.reach(self.need(feed))));
        tokio::join!(essential, self.pass(&setup.reads));
    }

    /// Whether the marks of `feeds` cover what the predecessor knew. Its own marks stay in the table.
    pub fn is_covered_by(&self, feeds: &[Arc<Feed>]) -> bool {
        let covers = |feed: &Arc<Feed>| {
            let progress = feed.progress();
            self.need(feed).is_met(&progress) || progress.unserved && progress.as_of.is_none()
        };
        matches!(self.freshness, Freshness::Marks(_)) || feeds.iter().all(covers)
    }
}
