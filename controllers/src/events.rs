//! Emits an Event about a lasting state once, and not at every reconcile that finds that state.
//!
//! Each reconcile adds the Events that apply now, and keeps the set as its key's memory. An Event is emitted only if
//! the previous reconcile did not add it. The memory is lost when the key moves to another replica, which then emits
//! each Event once more.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use shoal_actors::{Event, Meta, Uid, Writer};

/// Half of the time for which an API server keeps an Event by default.
const REPEAT_INTERVAL: Duration = Duration::from_mins(30);

/// The Events that apply at one reconcile, and which of them have yet to be emitted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EventDeduplicator {
    all: HashMap<(Uid, Event), Meta>,
    /// The Events that the previous reconcile did not have, each with its object.
    pub unsent: Vec<(Meta, Event)>,
    /// When [`Self::emit_repeating`] next emits all of them.
    repeat_at: Option<Instant>,
}

impl EventDeduplicator {
    /// Adds an Event about `object`, and returns whether it is new since the `previous` reconcile.
    pub fn add(&mut self, previous: Option<&Self>, object: &Meta, event: Event) -> bool {
        let id = (object.uid.clone(), event.clone());
        let was_sent = previous.is_some_and(|previous| previous.all.contains_key(&id));
        self.repeat_at = previous.and_then(|previous| previous.repeat_at);
        let is_new = self.all.insert(id, object.clone()).is_none() && !was_sent;
        self.unsent.extend(is_new.then(|| (object.clone(), event)));
        is_new
    }

    pub fn contains(&self, object: &Meta, event: Event) -> bool {
        self.all.contains_key(&(object.uid.clone(), event))
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Hands the new Events to a caller that emits them itself.
    pub fn take_unsent(&mut self) -> Vec<(Meta, Event)> {
        std::mem::take(&mut self.unsent)
    }

    /// Emits the new Events, and returns what the next reconcile needs as its `previous`.
    #[must_use]
    pub fn emit(mut self, writer: &Writer) -> Self {
        self.take_unsent().into_iter().for_each(|(object, event)| writer.record_event(&object, event));
        self
    }

    /// Like [`Self::emit`], but also emits all Events again before the API server expires them, and requeues the key
    /// for that. Use it for an Event that explains why an object is still waiting.
    #[must_use]
    pub fn emit_repeating(mut self, writer: &Writer) -> Self {
        if !self.is_empty() {
            let now = Instant::now();
            self.unsent = self.take_due(now);
            self.repeat_at.inspect(|time| writer.requeue_after(time.saturating_duration_since(now)));
        }
        self.emit(writer)
    }

    /// Makes this the key's memory, in a controller that remembers nothing else.
    pub fn remember(self, writer: &Writer) {
        if !self.is_empty() {
            writer.remember(self);
        }
    }

    fn take_due(&mut self, now: Instant) -> Vec<(Meta, Event)> {
        let unsent = self.take_unsent();
        if now < *self.repeat_at.get_or_insert(now + REPEAT_INTERVAL) {
            return unsent;
        }
        self.repeat_at = Some(now + REPEAT_INTERVAL);
        self.all.iter().map(|((_, event), object)| (object.clone(), event.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;
    use crate::views::claim::PersistentVolumeClaim;

    #[test]
    fn a_cause_that_lasts_is_recorded_again_before_its_event_expires() {
        let (claim, start) =
            (object::<PersistentVolumeClaim>(json!({"metadata": {"name": "c"}})), Instant::now());
        let mut previous = None;
        for (minutes, recorded) in [(0, 1), (1, 0), (29, 0), (30, 1), (59, 0), (60, 1)] {
            let mut events = EventDeduplicator::default();
            events.add(previous.as_ref(), &claim.meta, Event::normal("Waiting", "for a volume"));
            assert_eq!(events.take_due(start + Duration::from_mins(minutes)).len(), recorded, "{minutes}");
            previous = Some(events);
        }
    }

    #[test]
    fn an_event_is_new_for_each_object_and_again_after_its_cause_ended() {
        let meta = |uid: &str| {
            object::<PersistentVolumeClaim>(json!({"metadata": {"name": "c", "uid": uid}})).meta.clone()
        };
        let mut previous = EventDeduplicator::default();
        for (uids, new) in [(&["a"][..], 1), (&["a", "b", "b"], 1), (&["b"], 0), (&["a", "b"], 1)] {
            let mut events = EventDeduplicator::default();
            for uid in uids {
                events.add(Some(&previous), &meta(uid), Event::normal("Waiting", "for a volume"));
            }
            assert_eq!(events.take_unsent().len(), new, "{uids:?}");
            previous = events;
        }
    }
}
