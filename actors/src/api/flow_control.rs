//! Limits how many requests one controller has in flight, and how often it starts one.
//!
//! A request waits for room in the [`Windows`], which adapt to the API server, and then for the end of any
//! pause that a `429` or the operator's rate asks for. A request that is cancelled gives its room back.

mod windows;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep_until;

use self::windows::{FlowKey, Outcome, Ticket, Windows};
use super::{Failure, Request, RequestError};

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

/// Paces requests: windows that adapt to the API server, and the operator's rate if one is set.
pub(crate) struct FlowControl(Mutex<FlowState>);

/// The state of [`FlowControl`], with time as an argument.
struct FlowState {
    windows: Windows,
    /// Wakes each request that waits for room.
    waiters: HashMap<Ticket, oneshot::Sender<()>>,
    paused_until: Instant,
    rate: Option<RateLimit>,
    /// When the rate's bucket will be full again.
    bucket_full_at: Instant,
}

/// Permission to have one request in flight.
pub(crate) struct FlowPermit<'a> {
    control: &'a FlowControl,
    flow: FlowKey,
    ticket: Ticket,
    is_write: bool,
}

impl FlowControl {
    pub fn new(rate: Option<RateLimit>) -> Self {
        Self(Mutex::new(FlowState::new(rate, Instant::now())))
    }

    pub async fn acquire(&self, request: &Request) -> FlowPermit<'_> {
        let (flow, (wake, admitted)) = (FlowKey::of(request), oneshot::channel());
        let ticket = self.0.lock().enqueue(&flow, wake, Instant::now());
        // The permit exists before the wait, so that cancelling the wait drops it.
        let permit = FlowPermit { control: self, flow, ticket, is_write: request.is_write };
        let _ = admitted.await;
        let now = Instant::now();
        let start = self.0.lock().reserve(now);
        if start > now {
            sleep_until(start.into()).await;
        }
        permit
    }
}

impl FlowPermit<'_> {
    /// Reports how the request that was sent at `sent` ended.
    pub fn finish(self, sent: Instant, error: Option<&RequestError>) {
        let (mut state, now) = (self.control.0.lock(), Instant::now());
        let outcome = match error {
            Some(error) if error.is(Failure::Throttled) => {
                state.pause(now + error.retry_after.unwrap_or(Duration::from_secs(1)));
                Outcome::Throttled
            }
            None if self.is_write => Outcome::Stored,
            _ => Outcome::Other,
        };
        state.windows.observe(&self.flow, sent, now, outcome);
    }
}

impl Drop for FlowPermit<'_> {
    fn drop(&mut self) {
        let mut state = self.control.0.lock();
        state.waiters.remove(&self.ticket);
        state.windows.release(&self.flow, self.ticket, Instant::now());
        state.wake_admitted();
    }
}

impl FlowState {
    fn new(rate: Option<RateLimit>, now: Instant) -> Self {
        Self {
            windows: Windows::new(),
            waiters: HashMap::new(),
            paused_until: now,
            rate,
            bucket_full_at: now,
        }
    }

    fn enqueue(&mut self, flow: &FlowKey, wake: oneshot::Sender<()>, now: Instant) -> Ticket {
        let ticket = self.windows.enqueue(flow, now);
        self.waiters.insert(ticket, wake);
        self.wake_admitted();
        ticket
    }

    fn wake_admitted(&mut self) {
        while !self.waiters.is_empty()
            && let Some(ticket) = self.windows.admit()
        {
            self.waiters.remove(&ticket).into_iter().for_each(|wake| _ = wake.send(()));
        }
    }

    fn pause(&mut self, until: Instant) {
        self.paused_until = self.paused_until.max(until);
    }

    /// When the next request may start.
    fn reserve(&mut self, now: Instant) -> Instant {
        let start = now.max(self.paused_until);
        let Some(rate) = self.rate else { return start };
        self.bucket_full_at = self.bucket_full_at.max(start) + rate.interval;
        start + (self.bucket_full_at - start).saturating_sub(rate.interval.saturating_mul(rate.burst))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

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
    fn retry_after_pauses_everyone() {
        let now = Instant::now();
        let mut state = FlowState::new(None, now);
        state.pause(now + 1000 * MS);
        assert_eq!(state.reserve(now), now + 1000 * MS);
    }

    #[test]
    fn a_cancelled_request_gives_its_room_back() {
        let (control, request) = (FlowControl::new(None), Request::path("/api"));
        // Each of these but the first 16 is dropped while it waits.
        let fill = || Vec::from_iter((0..100).filter_map(|_| control.acquire(&request).now_or_never()));
        let permits = fill();
        assert_eq!(permits.len(), 16);
        let mut waiting = Box::pin(control.acquire(&request));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(permits);
        drop(waiting);
        assert_eq!(fill().len(), 16);
    }
}
