//! Lets the thread of the watches rest during a backlog, so that it takes events in batches.
//!
//! Every replica receives every event. One that comes alone costs a wake-up, a read from the socket, a message to each
//! controller and cold CPU caches, which together take several times as long as decoding it. While the thread sleeps, the
//! events wait in the kernel, and all that is paid once for the lot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::cache::Backlog;

/// The time from one batch to the next. It must stay well below the silence after which a waiter causes a list.
const INTERVAL: Duration = Duration::from_millis(50);
/// After a batch of this size the thread stays awake for an interval, and all that comes in it counts as the next batch.
/// Pausing would fill HTTP/2's window, and so limit the rate.
const LARGE_BATCH_BYTES: usize = 512 << 10;

/// Decides when the thread that runs all watches rests.
pub(crate) struct Pacer {
    pub backlog: Arc<Backlog>,
    state: Mutex<PacerState>,
}

#[derive(Default)]
struct PacerState {
    /// Those of the present batch of events.
    bytes: usize,
    lists: usize,
    last_batch: Option<Instant>,
    awake_until: Option<Instant>,
}

/// Keeps the thread awake until it is dropped, since each pause would hold a list up.
pub(super) struct Listing<'a>(&'a Pacer);

impl Pacer {
    pub fn new(backlog: Arc<Backlog>) -> Self {
        Self { backlog, state: Mutex::default() }
    }

    pub(super) fn on_events(&self, bytes: usize) {
        self.state.lock().bytes += bytes;
    }

    pub(super) fn begin_list(&self) -> Listing<'_> {
        self.state.lock().lists += 1;
        Listing(self)
    }

    /// How long the thread should sleep, now that it has run out of work.
    pub fn pause(&self, now: Instant) -> Duration {
        let mut state = self.state.lock();
        if state.awake_until > Some(now) {
            return Duration::ZERO;
        }
        let bytes = std::mem::take(&mut state.bytes);
        state.awake_until = (bytes >= LARGE_BATCH_BYTES).then(|| now + INTERVAL);
        if !(1..LARGE_BATCH_BYTES).contains(&bytes) || state.lists > 0 || !self.backlog.is_active(now) {
            return Duration::ZERO;
        }
        let next = state.last_batch.map_or(now, |last| now.max(last + INTERVAL));
        *state.last_batch.insert(next) - now
    }
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.0.state.lock().lists -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rests_only_between_small_batches_during_a_backlog() {
        let (pacer, now) = (Pacer::new(Arc::default()), Instant::now());
        let after = |bytes, at| {
            pacer.on_events(bytes);
            pacer.pause(at)
        };
        assert_eq!([after(100, now), after(100, now)], [Duration::ZERO; 2], "no backlog");
        pacer.backlog.on_queue_length(0, 1000, now);
        assert_eq!([after(100, now), after(100, now + INTERVAL / 5)], [Duration::ZERO, INTERVAL * 4 / 5]);

        let now = now + INTERVAL;
        assert_eq!(after(0, now), Duration::ZERO);
        let listing = pacer.begin_list();
        assert_eq!(after(100, now), Duration::ZERO);
        drop(listing);
        assert_eq!(after(100, now), INTERVAL);
    }

    #[test]
    fn it_stays_awake_while_a_fast_stream_comes_in_small_pieces() {
        let (pacer, start) = (Pacer::new(Arc::default()), Instant::now());
        pacer.backlog.on_queue_length(0, 1000, start);
        pacer.on_events(LARGE_BATCH_BYTES);
        let pauses = |steps: std::ops::Range<u32>, bytes| -> Duration {
            let pause = |step| {
                pacer.on_events(bytes);
                pacer.pause(start + INTERVAL / 10 * step)
            };
            steps.map(pause).sum()
        };
        assert_eq!(pauses(0..100, LARGE_BATCH_BYTES / 8), Duration::ZERO);
        assert_ne!(pauses(100..130, 100), Duration::ZERO);
    }
}
