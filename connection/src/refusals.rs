//! Tells missing permissions from an API server that has just started, which refuses everyone until it has its roles.

use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(5);
/// A refusal this much later has another cause.
const FORGOTTEN: Duration = Duration::from_secs(60);

/// A run of refusals. Start a new one after each outage.
#[derive(Debug, Default)]
pub struct Refusals {
    first: Option<Instant>,
}

impl Refusals {
    /// Notes one. It begins a run, unless one is going on.
    pub fn note(&mut self, now: Instant) {
        self.first = self.first.filter(|first| now - *first < FORGOTTEN).or(Some(now));
    }

    /// Whether a refusal at this time should be believed.
    pub fn persist(&self, now: Instant) -> bool {
        self.first.is_some_and(|first| (PATIENCE..FORGOTTEN).contains(&(now - first)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_of_refusals_is_believed() {
        let (start, mut refusals) = (Instant::now(), Refusals::default());
        for (second, believed) in [(0, false), (4, false), (5, true), (100, false), (105, true)] {
            let now = start + Duration::from_secs(second);
            refusals.note(now);
            assert_eq!(refusals.persist(now), believed, "at {second} s");
        }
    }
}
