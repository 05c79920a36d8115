//! How long a member's Lease lasts, and how that follows the API server's latency.
//!
//! Each renewal is a compare-and-swap on the one before, and keeps the gate open from the moment it was sent. So
//! a gate stays open only if its term exceeds two round trips. When it does not, the member goes on as a new
//! incarnation with a longer duration, which members of every release honour.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::ids::KCM_DURATION;

/// How long renewals must have been quick before a lengthened Lease gets its usual duration again.
const RECOVERY_PERIOD: Duration = Duration::from_secs(300);
/// It is longer by this for each slot, so that the members do not all hand over at once.
const RECOVERY_STAGGER: Duration = Duration::from_secs(5);
/// One step suits any latency below the usual duration. Each step makes the member check its caches anew, and
/// on a slow server those lists would call for the next.
const LENGTHENING: u32 = 3;
const SAMPLES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LeaseTiming {
    /// How long others wait before they revoke us.
    pub duration: Duration,
    /// How long one renewal keeps the gate open. The margin absorbs clocks that run at different rates.
    pub term: Duration,
    pub kcm_term: Duration,
    pub renew: Duration,
}

impl LeaseTiming {
    pub fn new(duration: Duration) -> Self {
        let renew = (duration / 6).min(Duration::from_secs(1));
        Self { duration, term: duration * 5 / 6, kcm_term: KCM_DURATION * 4 / 5, renew }
    }

    /// How long a request about a Lease may take.
    pub fn request_timeout(&self) -> Duration {
        (self.duration * 7 / 6).clamp(Duration::from_secs(5), Duration::from_secs(60))
    }

    /// A longer pause between our own renewals may be an outage, which others have suffered too.
    pub(super) fn gap(&self, latency: Duration) -> Duration {
        self.term.min(self.renew * 3 + latency * 2)
    }

    fn times(self, factor: u32) -> Self {
        Self { duration: self.duration * factor, term: self.term * factor, ..self }
    }
}

/// How long this member's last renewals took.
#[derive(Clone, Debug, Default)]
pub(super) struct RenewalLatency {
    samples: VecDeque<Duration>,
    slow_at: Option<Instant>,
}

impl RenewalLatency {
    pub fn add(&mut self, latency: Duration) {
        self.samples.truncate(SAMPLES - 1);
        self.samples.push_front(latency);
    }

    /// The second longest. An outage or a freeze delays just one renewal that succeeds.
    pub fn typical(&self) -> Duration {
        let top_two = |(longest, second): (Duration, Duration), &next| {
            (longest.max(next), second.max(longest.min(next)))
        };
        self.samples.iter().fold(Default::default(), top_two).1
    }

    /// The timing that suits the latency, for a member that was `configured` with one and has `present`.
    pub fn suitable(
        &mut self,
        now: Instant,
        slot: u16,
        configured: LeaseTiming,
        present: LeaseTiming,
    ) -> LeaseTiming {
        let latency = self.typical();
        if latency * 8 > configured.term {
            self.slow_at = Some(now);
        }
        if latency * 5 > present.term * 2 {
            configured.times(LENGTHENING)
        } else if self
            .slow_at
            .is_none_or(|at| now.duration_since(at) >= RECOVERY_PERIOD + RECOVERY_STAGGER * slot.into())
        {
            configured
        } else {
            present
        }
    }
}
