//! How far a cache is behind the API server, in time.
//!
//! A cache is behind in one of two ways. Its watch may be down, and then the lag is the time since it stopped.
//! Or the watch delivers late. To see that, the API server is now and then asked for its present revision: an
//! event at or below a revision that it reported ten seconds ago is at least ten seconds late. Both measures use
//! only this replica's monotonic clock, and compare revisions of one resource alone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use shoal_shard::Revision;

/// A watch that has delivered nothing for this long has caught up.
const CAUGHT_UP_AFTER: Duration = Duration::from_secs(2);
/// A watch that ends sooner than this, without an event, did not work.
const MIN_WATCH_LIFE: Duration = Duration::from_secs(1);
/// Samples are too rare to tell a shorter lag from none.
const MAX_CURRENT_LAG: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 1024;

/// The lag of one cache, with time as an argument.
#[derive(Debug, Default)]
pub(super) struct LagEstimate {
    /// Revisions that the API server had reached by these times, and that no event has passed yet.
    samples: VecDeque<(Instant, Revision)>,
    /// When the last event came, and how late it was.
    last_event: Option<(Instant, Duration)>,
    stopped_at: Option<Instant>,
    /// The watch was current when it was paused for a list, which is still running.
    was_paused_while_current: bool,
    /// When the watch last opened, and when the one before it had stopped.
    opened: Option<(Instant, Instant)>,
}

impl LagEstimate {
    pub fn lag(&self, now: Instant) -> Duration {
        let stopped_for = self.stopped_at.map(|at| now.saturating_duration_since(at));
        let is_recent =
            |(at, _): &(Instant, Duration)| self.stopped_at.unwrap_or(now) < *at + CAUGHT_UP_AFTER;
        stopped_for.unwrap_or_default()
            + self.last_event.filter(is_recent).map_or(Duration::ZERO, |(_, late)| late)
    }

    /// Whether the lag is only due to a list that a waiter asked for. New partitions cause such lists, so handing
    /// them on would only make the next owner list too.
    pub fn is_excused(&self) -> bool {
        self.was_paused_while_current
    }

    /// Whether an event has come since the last sample. A quiet resource costs no requests.
    pub fn needs_sample(&self) -> bool {
        let sampled_at = self.samples.back().map(|(at, _)| *at);
        self.last_event.map(|(at, _)| at) > sampled_at && self.samples.len() < MAX_SAMPLES
    }

    pub fn on_sample(&mut self, now: Instant, revision: Revision) {
        self.samples.push_back((now, revision));
    }

    /// A change of an object has come. A bookmark does not count, as that of a quiet resource may be old.
    pub fn on_event(&mut self, now: Instant, revision: Revision) {
        while self.samples.pop_front_if(|(_, sampled)| *sampled < revision).is_some() {}
        let late = self.samples.front().map(|(at, _)| now.saturating_duration_since(*at));
        (self.last_event, self.opened) = (Some((now, late.unwrap_or_default())), None);
    }

    pub fn on_watch_opened(&mut self, now: Instant) {
        self.opened = self.stopped_at.take().map(|stopped_at| (now, stopped_at));
    }

    /// The watch works, but is not read during a list.
    pub fn on_watch_paused(&mut self, now: Instant) {
        let is_current = self.stopped_at.is_none() && self.lag(now) < MAX_CURRENT_LAG;
        self.on_watch_stopped(now);
        self.was_paused_while_current = is_current;
    }

    pub fn on_watch_stopped(&mut self, now: Instant) {
        self.was_paused_while_current = false;
        let short_lived = self.opened.take().filter(|(at, _)| now < *at + MIN_WATCH_LIFE);
        self.stopped_at.get_or_insert(short_lived.map_or(now, |(_, stopped_at)| stopped_at));
    }

    /// The cache equals a list. Earlier samples may be from before etcd was restored.
    pub fn on_list(&mut self, now: Instant, is_watching: bool) {
        *self = Self { stopped_at: (!is_watching).then_some(now), ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn an_event_is_as_late_as_the_first_sample_that_covers_it() {
        let (at, mut estimate) = (clock(), LagEstimate::default());
        assert!(!estimate.needs_sample());
        estimate.on_event(at(0), Revision(10));
        assert!(estimate.needs_sample());
        estimate.on_sample(at(1), Revision(100));
        estimate.on_sample(at(3), Revision(200));
        assert!(!estimate.needs_sample());
        for (second, revision, lag) in [(9, 100, 8), (10, 101, 7), (11, 201, 0)] {
            estimate.on_event(at(second), Revision(revision));
            assert_eq!(estimate.lag(at(second)).as_secs(), lag, "at revision {revision}");
        }
    }

    #[test]
    fn a_list_beside_a_current_watch_is_excused_until_it_fails() {
        for (revision, excused) in [(101, true), (50, false)] {
            let (at, mut estimate) = (clock(), LagEstimate::default());
            estimate.on_sample(at(0), Revision(100));
            estimate.on_event(at(5), Revision(revision));
            estimate.on_watch_paused(at(5));
            assert!(estimate.lag(at(25)).as_secs() >= 20);
            assert_eq!(estimate.is_excused(), excused, "at revision {revision}");
            estimate.on_watch_stopped(at(25));
            assert!(!estimate.is_excused());
        }
    }

    #[test]
    fn a_quiet_watch_does_not_lag() {
        let (at, mut estimate) = (clock(), LagEstimate::default());
        estimate.on_sample(at(0), Revision(100));
        estimate.on_event(at(5), Revision(50));
        assert_eq!([6, 7, 3600].map(|second| estimate.lag(at(second)).as_secs()), [5, 0, 0]);
    }

    #[test]
    fn watches_that_end_at_once_do_not_hide_the_lag() {
        let (at, mut estimate) = (clock(), LagEstimate::default());
        estimate.on_watch_stopped(at(0));
        for second in 1..10 {
            estimate.on_watch_opened(at(second));
            estimate.on_watch_stopped(at(second));
        }
        assert_eq!(estimate.lag(at(10)).as_secs(), 10);
        estimate.on_watch_opened(at(10));
        estimate.on_watch_stopped(at(20));
        assert_eq!(estimate.lag(at(23)).as_secs(), 3);
        estimate.on_list(at(23), true);
        assert_eq!(estimate.lag(at(60)), Duration::ZERO);
    }
}
