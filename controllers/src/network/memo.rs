//! What one pass hands to the next so as not to repeat itself. Losing it costs one write or one Event.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;
use shoal_actors::{Event, Kind, Meta, Object, Pass, RequestError, Revision, Whole, Writer};

use crate::events::EventDeduplicator;

#[derive(Clone, Debug, Default)]
struct Notes {
    /// The Events that describe the present, and were sent.
    events: EventDeduplicator,
    /// Versions that admission made of our writes, each with a digest of what we had asked for.
    rewritten: Vec<(Revision, u64)>,
}

#[derive(Debug, Default)]
pub struct Memo {
    last: Notes,
    next: RefCell<Notes>,
}

impl Memo {
    pub fn of(pass: &Pass) -> Self {
        Self { last: pass.memory().cloned().unwrap_or_default(), next: RefCell::default() }
    }

    /// The Events that held at the last pass.
    pub fn had_event(&self, object: &Meta, event: impl FnOnce() -> Event) -> bool {
        !self.last.events.is_empty() && self.last.events.contains(object, event())
    }

    /// Records an Event about a lasting state, unless the last pass did.
    pub fn add_event(&self, object: &Meta, event: Event) {
        self.next.borrow_mut().events.add(Some(&self.last.events), object, event);
    }

    /// Updates an object towards `wanted`, unless it is what a webhook made of this very update.
    /// Otherwise the two would take turns for ever.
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

    /// Hands on what this pass noted.
    pub fn save(self, writer: &Writer) {
        let next = self.next.into_inner();
        keep(Notes { events: next.events.emit(writer), ..next }, writer);
    }

    /// Hands on what the last pass noted, as this one did nothing.
    pub fn carry_over(self, writer: &Writer) {
        keep(self.last, writer);
    }
}

fn keep(notes: Notes, writer: &Writer) {
    if !notes.events.is_empty() || !notes.rewritten.is_empty() {
        writer.remember(notes);
    }
}
