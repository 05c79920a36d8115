//! The back-off after a failed list or watch.
//!
//! During an outage of the API server retries stay frequent, so that recovery is quick. Only when the server
//! answers and one resource keeps failing does that resource count as broken, and its retries slow down.

use std::time::{Duration, Instant};

use crate::api::Failure;
use crate::backoff::Backoff;

const OUTAGE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
/// For a resource that fails while the API server answers, such as one with a dead conversion webhook.
const BROKEN: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// An API server that has just started turns everyone away until it has loaded its roles and caches.
const SERVER_STARTUP: Duration = Duration::from_secs(20);
/// How long any other failure must last before the resource counts as broken.
const BROKEN_AFTER: Duration = Duration::from_secs(2);
/// A request that goes unanswered for this long did reach a server.
const HANG: Duration = Duration::from_secs(10);

/// Failures in a row of one resource's lists or watches.
#[derive(Default)]
pub(super) struct WatchBackoff {
    unanswered: u32,
    refusals: u32,
    refused_since: Option<Instant>,
    /// The failures have outlasted a warm-up, and are this resource's own.
    pub is_broken: bool,
}

impl WatchBackoff {
    /// Notes that a request sent at `began` failed, and returns how long to wait.
    pub fn fail(&mut self, failure: Failure, began: Instant, now: Instant) -> Duration {
        if failure == Failure::Unanswered && now - began < HANG {
            *self = Self { unanswered: self.unanswered.saturating_add(1), ..Self::default() };
            return OUTAGE.jittered(self.unanswered);
        }
        self.refusals = self.refusals.saturating_add(1);
        let may_be_starting =
            matches!(failure, Failure::NotAllowed | Failure::Unauthenticated | Failure::Throttled);
        let lasted = now - *self.refused_since.get_or_insert(began);
        self.is_broken |= lasted > if may_be_starting { SERVER_STARTUP } else { BROKEN_AFTER };
        if self.is_broken { BROKEN } else { OUTAGE }.jittered(self.refusals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_long_outage_does_not_slow_the_recovery() {
        let (mut backoff, now) = (WatchBackoff::default(), Instant::now());
        backoff.fail(Failure::ServerError, now, now);
        assert!((0..100).all(|_| backoff.fail(Failure::Unanswered, now, now) <= 2 * SECOND));
        let back = now + 60 * SECOND;
        assert!(backoff.fail(Failure::Throttled, back, back) <= SECOND / 10);
        let starting = (0..15).map(|n| back + n * SECOND);
        assert!(starting.map(|at| backoff.fail(Failure::NotAllowed, at, at)).max() <= Some(2 * SECOND));
        assert!(!backoff.is_broken);
    }

    #[test]
    fn lasting_refusals_and_hangs_mean_a_broken_resource() {
        let (mut backoff, now) = (WatchBackoff::default(), Instant::now());
        let waits = (0..20).map(|n| backoff.fail(Failure::ServerError, now + n * SECOND, now + n * SECOND));
        assert!(waits.last() > Some(20 * SECOND) && backoff.is_broken);
        let mut backoff = WatchBackoff::default();
        backoff.fail(Failure::Unanswered, now, now + 30 * SECOND);
        assert!(backoff.is_broken);
    }
}
