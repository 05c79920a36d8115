//! What became of one controller's passes, for the admin API. A key that is well is soon forgotten.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use jiff::Timestamp;
use lru::LruCache;

use super::queue::Queue;
use crate::Key;
use crate::inspect::{KeyReport, KeyState, LastPass};

/// A pass that takes longer counts as failing, and no longer against the controller's workers.
pub(super) const OVERDUE: Duration = Duration::from_secs(10);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Being overtaken is routine, but not this many times in a row.
const OVERTAKEN: u32 = 5;

pub(super) struct Ledger {
    running: HashMap<Key, Timestamp>,
    /// With how many passes in a row have failed.
    failed: HashMap<Key, (u32, LastPass)>,
    succeeded: LruCache<Key, LastPass>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { running: HashMap::new(), failed: HashMap::new(), succeeded: LruCache::sparse(REMEMBERED) }
    }
}

impl Ledger {
    pub fn begin(&mut self, key: Key, now: Timestamp) {
        self.running.insert(key, now);
    }

    /// `last` is `None` for a pass that was cancelled.
    pub fn end(&mut self, key: &Key, last: Option<LastPass>) {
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
        let keys: Vec<_> =
            self.succeeded.iter().map(|(key, _)| key).filter(|key| lost(key)).cloned().collect();
        keys.iter().for_each(|key| drop(self.succeeded.pop(key)));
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

    pub fn report(&self, controller: &'static str, key: &Key, queue: &Queue, now: Timestamp) -> KeyReport {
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
            || self.failed.get(key).is_some_and(|(failures, last)| !last.overtaken || *failures >= OVERTAKEN)
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry::TraceId;

    use super::*;

    #[test]
    fn a_key_fails_by_an_error_by_hanging_or_by_always_being_overtaken() {
        let (mut ledger, key, now) = (Ledger::default(), Key::synthetic("Zone", "a"), Timestamp::UNIX_EPOCH);
        let state = |ledger: &Ledger, at| {
            let report = ledger.report("test", &key, &Queue::default(), at);
            assert_eq!(ledger.failing(at), usize::from(report.state == KeyState::Failing));
            (report.state, report.failures)
        };
        let ended = |error: Option<&str>, overtaken| {
            let (error, trace_id) = (error.map(Into::into), TraceId::INVALID);
            Some(LastPass { at: now, took: Duration::ZERO, error, overtaken, trace_id })
        };
        ledger.begin(key.clone(), now);
        assert_eq!(state(&ledger, now + OVERDUE), (KeyState::Running, 0));
        assert_eq!(state(&ledger, now + OVERDUE * 2), (KeyState::Failing, 0));
        ledger.end(&key, ended(Some("quota"), false));
        assert_eq!(state(&ledger, now), (KeyState::Failing, 1));
        ledger.end(&key, ended(None, false));
        assert_eq!(state(&ledger, now), (KeyState::Idle, 0));
        (1..OVERTAKEN).for_each(|_| ledger.end(&key, ended(Some("conflict"), true)));
        assert_eq!(state(&ledger, now), (KeyState::Idle, 4));
        ledger.end(&key, ended(Some("conflict"), true));
        assert_eq!(state(&ledger, now), (KeyState::Failing, 5));
        ledger.forget(|_| true);
        assert_eq!(ledger.keys().count(), 0);
    }
}
