//! Backs off the replacement of pods that keep ending in the same place: on one node, or under one name.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use shoal_actors::{Backoff, Meta, ReconcileRequest, Uid, Writer};

/// The back-off of a place is reset when its pod lasts this long beyond it.
const RESET_AFTER: SignedDuration = SignedDuration::from_mins(15);

/// The recent replacements of one workload's pods. It is shared with the key's next owner, and is safe to lose: the
/// next replacement then comes at once.
#[derive(Clone, Debug)]
pub struct FailedPodBackoff {
    /// The owner's UID and generation. A change of the spec may fix the pods, so it resets the back-off.
    spec: (Uid, i64),
    /// How many replacements there were in a row, and when the next may be.
    places: HashMap<Box<str>, (u32, Timestamp)>,
    now: Timestamp,
    /// When the first of the replacements that this reconcile holds back is due.
    pub due: Option<Timestamp>,
    /// Whether this reconcile has counted a replacement.
    has_changed: bool,
}

/// A [`FailedPodBackoff`] for the key's next owner, with milliseconds from now in place of times.
#[derive(Deserialize, Serialize)]
struct SharedBackoff {
    spec: (Uid, i64),
    places: Vec<(Box<str>, u32, i64)>,
}

impl FailedPodBackoff {
    /// The back-off that the previous reconcile of `owner` remembered, or else the last one that was shared.
    pub fn from_memory(request: &ReconcileRequest, owner: &Meta) -> Self {
        let spec = (owner.uid.clone(), owner.generation);
        let earlier = request.memory::<Self>().filter(|it| it.spec == spec);
        let inherited = || {
            let (shared, age) = request.shared::<SharedBackoff>().filter(|(it, _)| it.spec == spec)?;
            let shared_at = request.now.checked_sub(age).ok()?;
            let dated = |(place, count, millis)| {
                Some((place, (count, shared_at.checked_add(SignedDuration::from_millis(millis)).ok()?)))
            };
            shared.places.into_iter().map(dated).collect()
        };
        let mut places: HashMap<_, _> =
            earlier.map(|it| it.places.clone()).or_else(inherited).unwrap_or_default();
        places.retain(|_, (_, until)| request.now.duration_since(*until) < RESET_AFTER);
        Self { spec, places, now: request.now, due: None, has_changed: false }
    }

    /// Whether the ended pod in `place` may be replaced now. If so, that is counted.
    pub fn try_replace(&mut self, place: &str, backoff: Backoff) -> bool {
        let (count, until) = self.places.entry(place.into()).or_insert((0, self.now));
        if *until > self.now {
            self.due = Some(self.due.map_or(*until, |other| other.min(*until)));
            return false;
        }
        *count = count.saturating_add(1);
        *until = self.now.checked_add(backoff.after(*count)).unwrap_or(self.now);
        self.has_changed = true;
        true
    }

    /// Remembers the back-off for the next reconcile, and requeues the key for when a replacement is due.
    pub fn remember(self, writer: &Writer) {
        if let Some(time) = self.due {
            writer.requeue_at(time);
        }
        if self.has_changed {
            writer.share(&self.to_shared());
        }
        if !self.places.is_empty() {
            writer.remember(self);
        }
    }

    fn to_shared(&self) -> SharedBackoff {
        let from_now = |until: &Timestamp| until.as_millisecond() - self.now.as_millisecond();
        let places =
            self.places.iter().map(|(place, (count, until))| (place.clone(), *count, from_now(until)));
        SharedBackoff { spec: self.spec.clone(), places: places.collect() }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::testing::{object, time};
    use crate::views::pod::Pod;

    #[test]
    fn the_back_off_goes_on_after_a_move_unless_the_spec_has_changed() {
        let backoff = Backoff::new(Duration::from_secs(60), Duration::from_secs(600));
        let owner =
            |generation: i64| object::<Pod>(json!({"metadata": {"name": "a", "generation": generation}}));
        let request = |second| ReconcileRequest::new(owner(1).meta.key(), time(second));
        let mut first = FailedPodBackoff::from_memory(&request(0), &owner(1).meta);
        assert!(first.try_replace("node", backoff));
        // The next owner's clock is 1000 s ahead.
        let moved = request(1010).sharing(&first.to_shared(), Duration::from_secs(10));
        for (generation, due) in [(1, Some(time(1060))), (2, None)] {
            let mut next = FailedPodBackoff::from_memory(&moved, &owner(generation).meta);
            assert_eq!((next.try_replace("node", backoff), next.due), (due.is_none(), due));
        }
    }
}
