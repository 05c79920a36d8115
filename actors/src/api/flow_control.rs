//! Limits how many requests one controller has in flight, and how often it starts one.
//!
//! The limit is a window, as in TCP. It grows while latency stays near the lowest seen, shrinks when requests
//! queue, and halves on a `429`. So a controller uses an idle API server fully, and backs off from a busy
//! one.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::sleep_until;

const MIN_WINDOW: usize = 4;
const MAX_WINDOW: usize = 64;

/// A fixed limit on the requests of each controller in this replica.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    interval: Duration,
    burst: u32,
}

impl RateLimit {
    /// Allows `qps` requests a second, and `burst` at once after an idle time. `None` unless `burst` is
    /// positive and `qps` is at least one a day.
    pub fn new(qps: f64, burst: u32) -> Option<Self> {
        let interval = Duration::try_from_secs_f64(qps.recip()).ok()?;
        (burst > 0 && interval <= Duration::from_hours(24)).then_some(Self { interval, burst })
    }
}

/// Paces requests: a window that adapts to the API server, and the operator's rate if one is set.
pub(crate) struct FlowControl {
    permits: Semaphore,
    state: Mutex<FlowState>,
}

/// The arithmetic of [`FlowControl`], with time as an argument.
struct FlowState {
    window: f64,
    /// Permits in existence. It follows `window` as they come back.
    issued: usize,
    /// Roughly the lowest recent latency: what a request costs when it does not queue.
    base_latency: Duration,
    paused_until: Instant,
    rate: Option<RateLimit>,
    /// When the rate's bucket will be full again.
    bucket_full_at: Instant,
}

/// Permission to have one request in flight.
pub(crate) struct FlowPermit<'a> {
    flow: &'a FlowControl,
    permit: Option<SemaphorePermit<'a>>,
}

impl FlowControl {
    pub fn new(rate: Option<RateLimit>) -> Self {
        let state = FlowState::new(rate, Instant::now());
        Self { permits: Semaphore::new(state.issued), state: Mutex::new(state) }
    }

    pub async fn acquire(&self) -> FlowPermit<'_> {
        let permit = self.permits.acquire().await.ok();
        let now = Instant::now();
        let start = self.state.lock().reserve(now);
        if start > now {
            sleep_until(start.into()).await;
        }
        FlowPermit { flow: self, permit }
    }
}

impl FlowPermit<'_> {
    /// Reports how long the response took, and the pause that it asked for, if any.
    pub fn finish(self, latency: Duration, pause: Option<Duration>) {
        let mut state = self.flow.state.lock();
        state.observe(Instant::now(), latency, pause);
        let wanted = state.window as usize;
        if state.issued < wanted {
            state.issued += 1;
            self.flow.permits.add_permits(1);
        } else if let Some(permit) = self.permit.filter(|_| state.issued > wanted) {
            state.issued -= 1;
            permit.forget();
        }
    }
}

impl FlowState {
    fn new(rate: Option<RateLimit>, now: Instant) -> Self {
        let issued = 4 * MIN_WINDOW;
        Self {
            window: issued as f64,
            issued,
            base_latency: Duration::from_secs(1),
            paused_until: now,
            rate,
            bucket_full_at: now,
        }
    }

    /// When the next request may start.
    fn reserve(&mut self, now: Instant) -> Instant {
        let start = now.max(self.paused_until);
        let Some(rate) = self.rate else { return start };
        self.bucket_full_at = self.bucket_full_at.max(start) + rate.interval;
        start + (self.bucket_full_at - start).saturating_sub(rate.interval.saturating_mul(rate.burst))
    }

    fn observe(&mut self, now: Instant, latency: Duration, pause: Option<Duration>) {
        // The base latency creeps up, so that a webhook that is always slow is not taken for congestion.
        self.base_latency = latency.min(self.base_latency.mul_f64(1.01) + Duration::from_micros(10));
        let window = if let Some(pause) = pause {
            self.paused_until = self.paused_until.max(now + pause);
            self.window / 2.0
        } else if latency > self.base_latency * 4 + Duration::from_millis(50) {
            self.window * 0.95
        } else {
            self.window + self.window.recip()
        };
        self.window = window.clamp(MIN_WINDOW as f64, MAX_WINDOW as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_rate_allows_its_burst_and_then_spaces_requests() {
        let now = Instant::now();
        let mut state = FlowState::new(RateLimit::new(10.0, 2), now);
        let waits: Vec<_> = (0..4).map(|_| (state.reserve(now) - now).as_millis()).collect();
        assert_eq!(waits, [0, 0, 100, 200]);
        let rested = now + 10_000 * MS;
        assert_eq!([state.reserve(rested), state.reserve(rested)], [rested; 2]);
        assert_eq!(state.reserve(rested), rested + 100 * MS);
    }

    #[test]
    fn senseless_rates_are_refused() {
        for (qps, burst) in [(0.0, 1), (-1.0, 1), (f64::NAN, 1), (1e-300, 1), (5.0, 0)] {
            assert!(RateLimit::new(qps, burst).is_none(), "{qps} {burst}");
        }
    }

    #[test]
    fn the_window_follows_queueing_and_not_a_steady_delay() {
        let now = Instant::now();
        let mut state = FlowState::new(None, now);
        let mut run = |count, latency| {
            (0..count).for_each(|_| state.observe(now, latency, None));
            state.window as usize
        };
        assert_eq!(run(3000, 2 * MS), MAX_WINDOW);
        assert_eq!(run(100, 500 * MS), MIN_WINDOW);
        assert_eq!(run(3000, 500 * MS), MAX_WINDOW);
    }

    #[test]
    fn retry_after_pauses_everyone_and_halves_the_window() {
        let now = Instant::now();
        let mut state = FlowState::new(None, now);
        state.observe(now, MS, Some(1000 * MS));
        assert_eq!((state.reserve(now), state.window), (now + 1000 * MS, 8.0));
    }
}
