//! What a reconcile hands to the next, so that it does not repeat writes and Events. Losing it costs one write or one
//! Event.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;
use shoal_actors::{Event, Kind, Meta, Object, ReconcileRequest, RequestError, Revision, Whole, Writer};

use crate::events::EventDeduplicator;

#[derive(Clone, Debug, Default)]
struct ReconcileNotes {
    /// The Events that apply now.
    events: EventDeduplicator,
    /// The versions that a webhook made of our writes, each with a hash of what we had sent.
    rewritten: Vec<(Revision, u64)>,
}

#[derive(Debug, Default)]
pub struct WriteHistory {
    last: ReconcileNotes,
    next: RefCell<ReconcileNotes>,
}

impl WriteHistory {
    pub fn of(request: &ReconcileRequest) -> Self {
        Self { last: request.memory().cloned().unwrap_or_default(), next: RefCell::default() }
    }

    /// Whether the previous reconcile had this Event. The closure saves building it for the many Services that have
    /// none.
    pub fn had_event(&self, object: &Meta, event: impl FnOnce() -> Event) -> bool {
        !self.last.events.is_empty() && self.last.events.contains(object, event())
    }

    /// Adds an Event about a lasting state, which [`Self::save`] emits unless the previous reconcile had it.
    pub fn add_event(&self, object: &Meta, event: Event) {
        self.next.borrow_mut().events.add(Some(&self.last.events), object, event);
    }

    /// Updates an object towards `wanted`, unless it is what a webhook made of this same update. Otherwise the
    /// controller and the webhook would overwrite each other for ever.
    pub async fn update<K: Kind<Keep = Whole>>(
        &self,
        writer: &Writer,
        object: &Object<K>,
        wanted: &impl Hash,
        edit: impl FnOnce(&mut Value),
        is_right: impl FnOnce(&Object<K>) -> bool,
    ) -> Result<(), RequestError> {
        let mut hasher = DefaultHasher::new();
        wanted.hash(&mut hasher);
        let mut outcome = (object.meta.revision, hasher.finish());
        if !self.last.rewritten.contains(&outcome) {
            match writer.update(object, edit).await? {
                Some(stored) if !is_right(&stored) => outcome.0 = stored.meta.revision,
                _ => return Ok(()),
            }
        }
        self.next.borrow_mut().rewritten.push(outcome);
        Ok(())
    }

    /// Emits the new Events, and remembers this reconcile's notes for the next.
    pub fn save(self, writer: &Writer) {
        let next = self.next.into_inner();
        keep(ReconcileNotes { events: next.events.emit(writer), ..next }, writer);
    }

    /// Keeps the previous reconcile's notes, because this one wrote nothing.
    pub fn carry_over(self, writer: &Writer) {
        keep(self.last, writer);
    }
}

fn keep(notes: ReconcileNotes, writer: &Writer) {
    if !notes.events.is_empty() || !notes.rewritten.is_empty() {
        writer.remember(notes);
    }
}
