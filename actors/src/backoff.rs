//! Exponential back-off.

use std::time::Duration;

/// An exponential back-off between two bounds.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// Waits `first` after one failure, and never more than `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The delay after that many failures in a row; zero for none.
    pub fn after(&self, failures: u32) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
        self.first.saturating_mul(2_u32.saturating_pow(doublings)).min(self.longest)
    }

    /// Up to a quarter shorter, so that replicas do not retry in step.
    pub(crate) fn jittered(&self, failures: u32) -> Duration {
        self.after(failures).mul_f64(rand::random_range(0.75..=1.0))
    }
}
