//! How many requests one controller may have on their way, and how often it may start one.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::sleep_until;

const NARROWEST: usize = 4;
const WIDEST: usize = 64;

/// A fixed limit on the requests of each controller in this replica.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    interval: Duration,
    burst: u32,
}

impl RateLimit {
    /// Allows `qps` requests a second, and `burst` at once after a rest.
    /// `None` unless `burst` is positive and `qps` is at least one a day.
    pub fn new(qps: f64, burst: u32) -> Option<Self> {
        let interval = Duration::try_from_secs_f64(qps.recip()).ok()?;
        (burst > 0 && interval <= Duration::from_hours(24)).then_some(Self { interval, burst })
    }
}

/// Paces requests: a window that adapts to the API server, and the operator's rate if one is set.
pub(crate) struct Flow {
    permits: Semaphore,
    state: Mutex<Pace>,
}

/// The arithmetic of [`Flow`], with time as an argument.
struct Pace {
    window: f64,
    /// Permits in existence. It follows `window` as they come back.
    issued: usize,
    /// Roughly the lowest recent latency: what a request costs when it does not queue.
    floor: Duration,
    paused_until: Instant,
    rate: Option<RateLimit>,
    /// When the rate's bucket will be full again.
    refilled: Instant,
}

/// A place in the window.
pub(crate) struct Turn<'a> {
    flow: &'a Flow,
    permit: Option<SemaphorePermit<'a>>,
}

impl Flow {
    pub fn new(rate: Option<RateLimit>) -> Self {
        let pace = Pace::new(rate, Instant::now());
        Self { permits: Semaphore::new(pace.issued), state: Mutex::new(pace) }
    }

    pub async fn turn(&self) -> Turn<'_> {
        let permit = self.permits.acquire().await.ok();
        let now = Instant::now();
        let start = self.state.lock().reserve(now);
        if start > now {
            sleep_until(start.into()).await;
        }
        Turn { flow: self, permit }
    }
}

impl Turn<'_> {
    /// Reports how long the answer took, and the pause that it asked for, if any.
    pub fn finish(self, latency: Duration, pause: Option<Duration>) {
        let mut pace = self.flow.state.lock();
        pace.observe(Instant::now(), latency, pause);
        let wanted = pace.window as usize;
        if pace.issued < wanted {
            pace.issued += 1;
            self.flow.permits.add_permits(1);
        } else if let Some(permit) = self.permit.filter(|_| pace.issued > wanted) {
            pace.issued -= 1;
            permit.forget();
        }
    }
}

impl Pace {
    fn new(rate: Option<RateLimit>, now: Instant) -> Self {
        let issued = 4 * NARROWEST;
        Self {
            window: issued as f64,
            issued,
            floor: Duration::from_secs(1),
            paused_until: now,
            rate,
            refilled: now,
        }
    }

    /// When the next request may start.
    fn reserve(&mut self, now: Instant) -> Instant {
        let start = now.max(self.paused_until);
        let Some(rate) = self.rate else { return start };
        self.refilled = self.refilled.max(start) + rate.interval;
        start + (self.refilled - start).saturating_sub(rate.interval.saturating_mul(rate.burst))
    }

    fn observe(&mut self, now: Instant, latency: Duration, pause: Option<Duration>) {
        // The floor creeps up, so that a webhook which is always slow does not pass for congestion.
        self.floor = latency.min(self.floor.mul_f64(1.01) + Duration::from_micros(10));
        let window = if let Some(pause) = pause {
            self.paused_until = self.paused_until.max(now + pause);
            self.window / 2.0
        } else if latency > self.floor * 4 + Duration::from_millis(50) {
            self.window * 0.95
        } else {
            self.window + self.window.recip()
        };
        self.window = window.clamp(NARROWEST as f64, WIDEST as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_rate_allows_its_burst_and_then_spaces_requests() {
        let now = Instant::now();
        let mut pace = Pace::new(RateLimit::new(10.0, 2), now);
        let waits: Vec<_> = (0..4).map(|_| (pace.reserve(now) - now).as_millis()).collect();
        assert_eq!(waits, [0, 0, 100, 200]);
        let rested = now + 10_000 * MS;
        assert_eq!([pace.reserve(rested), pace.reserve(rested)], [rested; 2]);
        assert_eq!(pace.reserve(rested), rested + 100 * MS);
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
        let mut pace = Pace::new(None, now);
        let mut run = |count, latency| {
            (0..count).for_each(|_| pace.observe(now, latency, None));
            pace.window as usize
        };
        assert_eq!(run(3000, 2 * MS), WIDEST);
        assert_eq!(run(100, 500 * MS), NARROWEST);
        assert_eq!(run(3000, 500 * MS), WIDEST);
    }

    #[test]
    fn retry_after_pauses_everyone_and_halves_the_window() {
        let now = Instant::now();
        let mut pace = Pace::new(None, now);
        pace.observe(now, MS, Some(1000 * MS));
        assert_eq!((pace.reserve(now), pace.window), (now + 1000 * MS, 8.0));
    }
}
