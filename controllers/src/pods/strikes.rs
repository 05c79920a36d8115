//! Paces the replacement of pods that keep ending in one place: on a node, or under a name.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Backoff, Meta, Pass, Uid, Writer};

/// A place whose pod lasts this long beyond its back-off starts afresh.
const FORGIVEN: SignedDuration = SignedDuration::from_mins(15);

/// The recent replacements of one workload. They are soft memory: without it the next one comes at once.
#[derive(Clone, Debug)]
pub struct Strikes {
    /// A change of the spec may be the cure, so it wipes the record.
    spec: (Uid, i64),
    /// How many replacements there were in a row, and when the next may be.
    places: HashMap<Box<str>, (u32, Timestamp)>,
    now: Timestamp,
    /// When the first of the replacements that this pass holds back is due.
    pub due: Option<Timestamp>,
}

impl Strikes {
    /// What the last pass for `owner` kept.
    pub fn recall(pass: &Pass, owner: &Meta) -> Self {
        let spec = (owner.uid.clone(), owner.generation);
        let earlier = pass.memory::<Self>().filter(|it| it.spec == spec);
        let mut places = earlier.map(|it| it.places.clone()).unwrap_or_default();
        places.retain(|_, (_, until)| pass.now.duration_since(*until) < FORGIVEN);
        Self { spec, places, now: pass.now, due: None }
    }

    /// Whether the ended pod in `place` may be replaced now. If so, that is counted.
    pub fn strike(&mut self, place: &str, pace: Backoff) -> bool {
        let (count, until) = self.places.entry(place.into()).or_insert((0, self.now));
        if *until > self.now {
            self.due = Some(self.due.map_or(*until, |other| other.min(*until)));
            return false;
        }
        *count = count.saturating_add(1);
        *until = self.now.checked_add(pace.after(*count)).unwrap_or(self.now);
        true
    }

    /// Hands the record to the next pass, and has one run when a replacement is due.
    pub fn keep(self, writer: &Writer) {
        if let Some(time) = self.due {
            writer.requeue_at(time);
        }
        if !self.places.is_empty() {
            writer.remember(self);
        }
    }
}
