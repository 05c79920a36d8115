//! Backs off the replacement of pods that keep ending in the same place: on one node, or under one name.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Backoff, Meta, ReconcileRequest, Uid, Writer};

/// The back-off of a place is reset when its pod lasts this long beyond it.
const RESET_AFTER: SignedDuration = SignedDuration::from_mins(15);

/// The recent replacements of one workload's pods. It is safe to lose: the next replacement then comes at once.
#[derive(Clone, Debug)]
pub struct FailedPodBackoff {
    /// The owner's UID and generation. A change of the spec may fix the pods, so it resets the back-off.
    spec: (Uid, i64),
    /// How many replacements there were in a row, and when the next may be.
    places: HashMap<Box<str>, (u32, Timestamp)>,
    now: Timestamp,
    /// When the first of the replacements that this reconcile holds back is due.
    pub due: Option<Timestamp>,
}

impl FailedPodBackoff {
    /// The back-off that the previous reconcile of `owner` remembered.
    pub fn from_memory(request: &ReconcileRequest, owner: &Meta) -> Self {
        let spec = (owner.uid.clone(), owner.generation);
        let earlier = request.memory::<Self>().filter(|it| it.spec == spec);
        let mut places = earlier.map(|it| it.places.clone()).unwrap_or_default();
        places.retain(|_, (_, until)| request.now.duration_since(*until) < RESET_AFTER);
        Self { spec, places, now: request.now, due: None }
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
        true
    }

    /// Remembers the back-off for the next reconcile, and requeues the key for when a replacement is due.
    pub fn remember(self, writer: &Writer) {
        if let Some(time) = self.due {
            writer.requeue_at(time);
        }
        if !self.places.is_empty() {
            writer.remember(self);
        }
    }
}
