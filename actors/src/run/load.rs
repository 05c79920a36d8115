//! How busy the replica is, which decides whether writes that can wait do so.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// More keys than this waiting for a worker, in all controllers together, make a backlog.
const BACKLOG: usize = 16;
/// One controller may empty its queue just before the next fills its own. A shorter gap ends no backlog.
const LULL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Load {
    waiting: AtomicUsize,
    eased: Mutex<Option<Instant>>,
}

impl Load {
    pub fn is_backlog(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > BACKLOG
    }

    /// Whether the writes that were put off should go now.
    pub fn is_calm(&self, now: Instant) -> bool {
        // The lock comes first, so that the count is not read between the two halves of a shift.
        let eased = self.eased.lock();
        !self.is_backlog() && eased.is_none_or(|at| now >= at + LULL)
    }

    /// Reports that one controller's queue went from one length to another.
    pub fn shift(&self, from: usize, to: usize, now: Instant) {
        let mut eased = self.eased.lock();
        if self.waiting.fetch_add(to.wrapping_sub(from), Ordering::Relaxed) > BACKLOG {
            *eased = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_between_two_queues_is_no_calm() {
        let (load, start) = (Load::default(), Instant::now());
        load.shift(0, BACKLOG, start);
        assert!(load.is_calm(start));
        load.shift(0, 500, start);
        let emptied = start + LULL * 4;
        assert!(load.is_backlog() && !load.is_calm(emptied));
        load.shift(500, 0, emptied);
        load.shift(BACKLOG, 0, emptied + LULL / 2);
        assert!(!load.is_backlog() && !load.is_calm(emptied + LULL / 2));
        assert!(load.is_calm(emptied + LULL));
    }
}
