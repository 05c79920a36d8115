//! Which pods have been ready for `minReadySeconds`.

use jiff::{SignedDuration, Timestamp};

use crate::views::pod::Pod;

/// Checks pods at one moment, and finds when the next becomes available, since no watch event shows that.
#[derive(Debug)]
pub struct Availability {
    min_ready: SignedDuration,
    now: Timestamp,
    /// When the first of the pods checked so far will become available; for `Writer::requeue_at`.
    pub next_change: Option<Timestamp>,
}

impl Availability {
    pub fn new(min_ready_seconds: i32, now: Timestamp) -> Self {
        Self { min_ready: SignedDuration::from_secs(min_ready_seconds.into()), now, next_change: None }
    }

    /// Whether `pod` is available.
    pub fn check(&mut self, pod: &Pod) -> bool {
        if !self.min_ready.is_positive() {
            return pod.is_ready();
        }
        let Some(from) = pod.ready_since().and_then(|since| since.checked_add(self.min_ready).ok()) else {
            return false;
        };
        if from > self.now {
            self.next_change = Some(self.next_change.map_or(from, |other| other.min(from)));
        }
        from <= self.now
    }
}
