//! Whether the replica has a backlog of keys. While it has, writes that can wait are put off.
//!
//! Work often moves from one controller's queue to the next, which leaves all queues short for a moment. The
//! backlog counts as ended only after a quiet period, so that deferred writes do not flood the API server in
//! such a gap.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// More keys than this waiting for a worker, in all controllers together, make a backlog.
const THRESHOLD: usize = 16;
/// How long the queues must stay short before a backlog has ended.
const QUIET_PERIOD: Duration = Duration::from_millis(250);

/// The number of keys that wait in all controllers' queues.
#[derive(Default)]
pub(crate) struct Backlog {
    waiting: AtomicUsize,
    last_backlogged: Mutex<Option<Instant>>,
}

impl Backlog {
    pub fn is_active(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > THRESHOLD
    }

    /// Whether the writes that were put off should go now.
    pub fn has_ended(&self, now: Instant) -> bool {
        // The lock comes first, so that the count is not read in the middle of a report.
        let last_backlogged = self.last_backlogged.lock();
        !self.is_active() && last_backlogged.is_none_or(|at| now >= at + QUIET_PERIOD)
    }

    /// Reports that one controller's queue went from one length to another.
    pub fn report(&self, from: usize, to: usize, now: Instant) {
        let mut last_backlogged = self.last_backlogged.lock();
        if self.waiting.fetch_add(to.wrapping_sub(from), Ordering::Relaxed) > THRESHOLD {
            *last_backlogged = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_between_two_queues_does_not_end_the_backlog() {
        let (backlog, start) = (Backlog::default(), Instant::now());
        backlog.report(0, THRESHOLD, start);
        assert!(backlog.has_ended(start));
        backlog.report(0, 500, start);
        let emptied = start + QUIET_PERIOD * 4;
        assert!(backlog.is_active() && !backlog.has_ended(emptied));
        backlog.report(500, 0, emptied);
        backlog.report(THRESHOLD, 0, emptied + QUIET_PERIOD / 2);
        assert!(!backlog.is_active() && !backlog.has_ended(emptied + QUIET_PERIOD / 2));
        assert!(backlog.has_ended(emptied + QUIET_PERIOD));
    }
}
