//! Tells missing permissions from the `403`s of an API server that has just started. Until it has loaded its RBAC
//! roles, it refuses everyone.

use std::time::{Duration, Instant};

const MIN_DURATION: Duration = Duration::from_secs(5);
/// A refusal this long after the first one starts a new series.
const RESET_AFTER: Duration = Duration::from_secs(60);

/// Tracks how long the API server has been answering `403`. Start a new one after each outage.
#[derive(Debug, Default)]
pub struct Refusals {
    first: Option<Instant>,
}

impl Refusals {
    /// Records a refusal, which starts a series unless one is going on.
    pub fn note(&mut self, now: Instant) {
        self.first = self.first.filter(|first| now - *first < RESET_AFTER).or(Some(now));
    }

    /// Whether the refusals have lasted long enough to mean that a permission is really missing.
    pub fn persist(&self, now: Instant) -> bool {
        self.first.is_some_and(|first| (MIN_DURATION..RESET_AFTER).contains(&(now - first)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_refusals_that_last_count_as_missing_permissions() {
        let (start, mut refusals) = (Instant::now(), Refusals::default());
        for (second, believed) in [(0, false), (4, false), (5, true), (100, false), (105, true)] {
            let now = start + Duration::from_secs(second);
            refusals.note(now);
            assert_eq!(refusals.persist(now), believed, "at {second} s");
        }
    }
}
