//! The recent results of one controller's reconciles, for the admin API and metrics.
//!
//! Every failing key is kept, and only a bounded number of those that succeeded. The key of a deleted object is soon
//! forgotten, as its name would keep the allocator from reusing the memory around it.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use jiff::Timestamp;
use lru::LruCache;

use super::queue::WorkQueue;
use super::{KeyReport, KeyState, LastReconcile};
use crate::object::Key;

/// A reconcile that takes longer counts as failing, and no longer against the controller's workers.
pub(super) const OVERDUE: Duration = Duration::from_secs(10);
const HISTORY_SIZE: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How long the last success of a key without an object stays, so that whoever asked for that reconcile can see it.
pub(super) const DELETED_RETENTION: Duration = Duration::from_mins(1);
/// A conflict with another writer is routine, but a key counts as failing after this many in a row.
const MAX_CONFLICTS: u32 = 5;

pub(super) struct ReconcileHistory {
    running: HashMap<Key, Timestamp>,
    /// Each with its count of consecutive failures.
    failed: HashMap<Key, (u32, LastReconcile)>,
    succeeded: LruCache<Key, LastReconcile>,
}

impl Default for ReconcileHistory {
    fn default() -> Self {
        Self { running: HashMap::new(), failed: HashMap::new(), succeeded: LruCache::sparse(HISTORY_SIZE) }
    }
}

impl ReconcileHistory {
    pub fn begin(&mut self, key: Key, now: Timestamp) {
        self.running.insert(key, now);
    }

    /// `last` is `None` for a reconcile that was cancelled.
    pub fn end(&mut self, key: &Key, last: Option<LastReconcile>) {
        self.running.remove(key);
        let Some(last) = last else { return };
        let failures = self.failed.remove(key).map_or(0, |(failures, _)| failures);
        if last.error.is_some() {
            self.succeeded.pop(key);
            self.failed.insert(key.clone(), (failures.saturating_add(1), last));
        } else {
            self.succeeded.put(key.clone(), last);
        }
    }

    pub fn forget(&mut self, lost: impl Fn(&Key) -> bool) {
        self.running.retain(|key, _| !lost(key));
        self.failed.retain(|key, _| !lost(key));
        self.forget_successes(|key, _| lost(key));
    }

    /// Forgets the successes of keys whose object does not exist, once they are old enough.
    pub fn forget_deleted(&mut self, now: Timestamp, exists: impl Fn(&Key) -> bool) {
        self.forget_successes(|key, last| {
            let is_old = now.duration_since(last.at).as_secs_f64() >= DELETED_RETENTION.as_secs_f64();
            is_old && !key.is_synthetic() && !exists(key)
        });
    }

    fn forget_successes(&mut self, matches: impl Fn(&Key, &LastReconcile) -> bool) {
        let found = self.succeeded.iter().filter(|(key, last)| matches(key, last));
        for key in Vec::from_iter(found.map(|(key, _)| key.clone())) {
            self.succeeded.pop(&key);
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// How many keys are failing.
    pub fn failing(&self, now: Timestamp) -> usize {
        let only_running = self.running.keys().filter(|key| !self.failed.contains_key(key));
        self.failed.keys().chain(only_running).filter(|key| self.is_failing(key, now)).count()
    }

    /// The keys that it knows of, some of them twice.
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.running.keys().chain(self.failed.keys()).chain(self.succeeded.iter().map(|(key, _)| key))
    }

    pub fn report(
        &self,
        controller: &'static str,
        key: &Key,
        queue: &WorkQueue,
        now: Timestamp,
    ) -> KeyReport {
        let (running_since, failed) = (self.running.get(key).copied(), self.failed.get(key));
        let next_run = queue
            .timer(key)
            .and_then(|at| now.checked_add(at.saturating_duration_since(std::time::Instant::now())).ok());
        let state = match () {
            () if self.is_failing(key, now) => KeyState::Failing,
            () if running_since.is_some() => KeyState::Running,
            () if queue.is_pending(key) => KeyState::Queued,
            () if next_run.is_some() => KeyState::Scheduled,
            () => KeyState::Idle,
        };
        KeyReport {
            controller,
            key: key.clone(),
            state,
            failures: failed.map_or(0, |(failures, _)| *failures),
            last: failed.map(|(_, last)| last).or(self.succeeded.peek(key)).cloned(),
            next_run,
            running_since,
        }
    }

    fn is_failing(&self, key: &Key, now: Timestamp) -> bool {
        let hangs = |since: &Timestamp| now.duration_since(*since).as_secs_f64() > OVERDUE.as_secs_f64();
        self.running.get(key).is_some_and(hangs)
            || self
                .failed
                .get(key)
                .is_some_and(|(failures, last)| !last.conflicted || *failures >= MAX_CONFLICTS)
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry::TraceId;

    use super::*;

    fn ended(error: Option<&str>, conflicted: bool) -> Option<LastReconcile> {
        let (at, error, trace_id) = (Timestamp::UNIX_EPOCH, error.map(Into::into), TraceId::INVALID);
        Some(LastReconcile { at, took: Duration::ZERO, error, conflicted, trace_id })
    }

    #[test]
    fn only_the_old_success_of_a_deleted_object_is_forgotten() {
        let pod = |name: &str| Key { group: "".into(), ..Key::synthetic("Pod", name) };
        let mut history = ReconcileHistory::default();
        for key in [pod("deleted"), pod("exists"), Key::synthetic("Zone", "synthetic")] {
            history.end(&key, ended(None, false));
        }
        history.end(&pod("failing"), ended(Some("quota"), false));
        let mut left_after = |time| {
            history.forget_deleted(Timestamp::UNIX_EPOCH + time, |key| key.name == "exists");
            let mut names = Vec::from_iter(history.keys().map(|key| key.name.to_string()));
            names.sort();
            names
        };
        assert_eq!(left_after(DELETED_RETENTION / 2), ["deleted", "exists", "failing", "synthetic"]);
        assert_eq!(left_after(DELETED_RETENTION), ["exists", "failing", "synthetic"]);
    }

    #[test]
    fn a_key_fails_by_an_error_by_hanging_or_by_repeated_conflicts() {
        let (mut history, key, now) =
            (ReconcileHistory::default(), Key::synthetic("Zone", "a"), Timestamp::UNIX_EPOCH);
        let state = |history: &ReconcileHistory, at| {
            let report = history.report("test", &key, &WorkQueue::default(), at);
            assert_eq!(history.failing(at), usize::from(report.state == KeyState::Failing));
            (report.state, report.failures)
        };
        history.begin(key.clone(), now);
        assert_eq!(state(&history, now + OVERDUE), (KeyState::Running, 0));
        assert_eq!(state(&history, now + OVERDUE * 2), (KeyState::Failing, 0));
        history.end(&key, ended(Some("quota"), false));
        assert_eq!(state(&history, now), (KeyState::Failing, 1));
        history.end(&key, ended(None, false));
        assert_eq!(state(&history, now), (KeyState::Idle, 0));
        (1..MAX_CONFLICTS).for_each(|_| history.end(&key, ended(Some("conflict"), true)));
        assert_eq!(state(&history, now), (KeyState::Idle, 4));
        history.end(&key, ended(Some("conflict"), true));
        assert_eq!(state(&history, now), (KeyState::Failing, 5));
        history.forget(|_| true);
        assert_eq!(history.keys().count(), 0);
    }
}
