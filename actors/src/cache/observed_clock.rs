//! Measures time as one cache observed it, and how long to distrust that cache after a gap.
//!
//! Leaving an outage out of a wait is not enough. The kubelets were cut off too, and need a while to report
//! again, so a wait that was nearly over before the outage must not end just after it. Each gap is therefore
//! followed by a *recovery*, during which no wait ends. It is longer after a longer gap, so that brief gaps
//! which recur cannot hold every wait up for good.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Informer;

/// An informer's observed time advances in steps of about this.
pub(crate) const STEP: Duration = Duration::from_millis(500);
/// Less missing time than this may be due to those steps.
const MIN_GAP: Duration = Duration::from_secs(2);
/// How much longer a recovery is than its gap. An outage takes some seconds to notice, so its gap is too short.
const RECOVERY_FACTOR: u32 = 4;
const MAX_RECOVERY: Duration = Duration::from_mins(2);

#[derive(Default)]
pub(super) struct ObservedClock {
    /// It is weak because the informer's handlers own the clock. A test's clock has none.
    informer: Weak<Informer>,
    now: Duration,
    /// The real and the observed time at the end of the last gap, or when the clock was first seen to run.
    resumed: Option<(Instant, Duration)>,
    /// The observed time at which the recovery ends.
    recovered: Duration,
}

impl ObservedClock {
    pub fn of(informer: &Arc<Informer>) -> Self {
        Self { informer: Arc::downgrade(informer), ..Self::default() }
    }

    /// The observed time. A gap is dated by the first call after it, so calls must be frequent.
    pub fn now(&mut self) -> Duration {
        if let Some(informer) = self.informer.upgrade() {
            self.update(Instant::now(), informer.observed_time());
        }
        self.now
    }

    /// How far ahead of [`ObservedClock::now`] the present may be.
    pub fn uncertainty(&self) -> Duration {
        if self.informer.strong_count() > 0 { STEP } else { Duration::ZERO }
    }

    /// What is left of the recovery, for a caller that needs no more than `longest` after any gap.
    pub fn recovery_left(&mut self, longest: Duration) -> Duration {
        let now = self.now();
        let since_gap = self.resumed.map_or(Duration::ZERO, |(_, resumed)| now - resumed);
        self.recovered.saturating_sub(now).min(longest.saturating_sub(since_gap))
    }

    fn update(&mut self, real: Instant, observed: Duration) {
        self.now = observed;
        // The time before the first list is no gap, as nothing had been observed.
        if observed.is_zero() {
            return;
        }
        let (real_before, observed_before) = *self.resumed.get_or_insert((real, observed));
        let gap = (real - real_before).saturating_sub(observed - observed_before);
        if gap >= MIN_GAP {
            self.note_gap(real, gap);
        }
    }

    fn note_gap(&mut self, real: Instant, gap: Duration) {
        self.resumed = Some((real, self.now));
        self.recovered = (self.recovered.max(self.now) + gap * RECOVERY_FACTOR).min(self.now + MAX_RECOVERY);
    }

    /// Lets `gap` pass unobserved, and then `observed` observed, on a clock that has no informer.
    #[cfg(any(test, feature = "testing"))]
    pub fn simulate(&mut self, gap: Duration, observed: Duration) {
        if !gap.is_zero() {
            self.note_gap(Instant::now(), gap);
        }
        self.now += observed;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_gap_needs_a_longer_recovery() {
        // Each second is observed (`o`) or not (`.`). Then what is left of a recovery of at most 50 s.
        let cases = [
            ("..........ooo".to_owned(), 0),
            ("ooo.".to_owned(), 0),
            ("ooo..".to_owned(), 8),
            ("ooo....oo".to_owned(), 14),
            (format!("ooo{}ooooo", ".".repeat(3600)), 45),
            (format!("ooo{}{}", ".".repeat(3600), "o".repeat(50)), 0),
            // The API server is up too briefly for a kubelet to get through.
            ("ooo..........".repeat(20) + "ooo", 47),
            ("ooooooooo.".repeat(20) + "oooooooo", 0),
        ];
        for (seconds, expected) in cases {
            let (mut clock, mut observed, start) = (ObservedClock::default(), Duration::ZERO, Instant::now());
            for (second, state) in (1..).zip(seconds.chars()) {
                observed += Duration::from_secs((state == 'o').into());
                clock.update(start + Duration::from_secs(second), observed);
            }
            assert_eq!(clock.recovery_left(Duration::from_secs(50)).as_secs(), expected, "{seconds}");
        }
    }
}
