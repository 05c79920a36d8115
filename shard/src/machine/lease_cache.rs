//! The newest snapshot, and when to stop waiting for the watch and list instead.

use std::time::{Duration, Instant};

use crate::ids::Revision;
use crate::leases::LeaseSnapshot;

/// How long the watch gets to deliver a change that we know of.
const WATCH_GRACE: Duration = Duration::from_millis(100);
/// How long it may stay silent otherwise.
const WATCH_SILENCE: Duration = Duration::from_secs(2);
pub(super) const RETRY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct LeaseCache {
    pub snapshot: Option<LeaseSnapshot>,
    /// The highest revision that etcd is known to have reached.
    pub min_revision: Revision,
    /// The revision of the last snapshot that brought more than renewals. In a large ring nearly all bring only
    /// those, and need no new comparison or placement.
    pub changed_at: Revision,
    /// How long this member's renewals take.
    pub latency: Duration,
    expected: Revision,
    list_at: Instant,
    earliest_list: Instant,
    pub listing: bool,
}

impl LeaseCache {
    pub fn new(now: Instant) -> Self {
        let none = Revision::default();
        Self {
            snapshot: None,
            min_revision: none,
            changed_at: none,
            latency: Duration::ZERO,
            expected: none,
            list_at: now,
            earliest_list: now,
            listing: false,
        }
    }

    pub fn revision(&self) -> Revision {
        self.snapshot.as_ref().map(|snapshot| snapshot.revision).unwrap_or_default()
    }

    /// Keeps `snapshot` if it is newer than what we have.
    pub fn accept(&mut self, now: Instant, snapshot: LeaseSnapshot) -> bool {
        if self.snapshot.is_some() && snapshot.revision <= self.revision() {
            return false;
        }
        if snapshot.revision >= self.expected {
            self.list_at = self.after(now, WATCH_SILENCE);
        }
        self.min_revision = self.min_revision.max(snapshot.revision);
        if !self.snapshot.as_ref().is_some_and(|earlier| snapshot.has_only_renewals_since(earlier)) {
            self.changed_at = snapshot.revision;
        }
        self.snapshot = Some(snapshot);
        true
    }

    /// Lists soon, unless the watch reaches `revision` first.
    pub fn expect(&mut self, now: Instant, revision: Revision) {
        if revision > self.revision() {
            self.expected = self.expected.max(revision);
            self.list_at = self.list_at.min(self.after(now, WATCH_GRACE));
        }
    }

    /// Lists soon, whatever the watch says.
    pub fn force_list(&mut self, now: Instant) {
        self.expect(now, Revision(u64::MAX));
    }

    pub fn start_list(&mut self, now: Instant) -> bool {
        let due = !self.listing && now >= self.list_at.max(self.earliest_list);
        if due {
            (self.listing, self.expected, self.list_at) =
                (true, Revision::default(), self.after(now, WATCH_SILENCE));
        }
        due
    }

    /// On a slow server, lists take at most a quarter of the time, so that they leave room for the renewals.
    pub fn list_ended(&mut self, now: Instant, sent: Instant) {
        self.listing = false;
        self.earliest_list = now + (now.duration_since(sent) * 3).min(self.latency * 8);
    }

    pub fn list_failed(&mut self, now: Instant) {
        (self.expected, self.list_at) = (Revision(u64::MAX), self.after(now, RETRY));
    }

    /// On a slow server a list is no quicker than the watch, and frequent ones would make it slower still.
    fn after(&self, now: Instant, wait: Duration) -> Instant {
        now + wait + self.latency * 2
    }
}
