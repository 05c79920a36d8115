//! Events that explain a wait. Each is recorded once, however many passes find the same cause.

use std::collections::HashSet;

use shoal_actors::{Event, Meta, Uid, Writer};

/// What a pass has to say. As a key's memory, it is what has been said.
#[derive(Clone, Debug, Default)]
pub struct Notices {
    all: HashSet<(Uid, Event)>,
    /// Those that the pass before did not have.
    pub fresh: Vec<(Meta, Event)>,
}

impl Notices {
    pub fn add(&mut self, said: Option<&Self>, about: &Meta, event: Event) {
        let id = (about.uid.clone(), event.clone());
        let known = said.is_some_and(|said| said.all.contains(&id));
        if self.all.insert(id) && !known {
            self.fresh.push((about.clone(), event));
        }
    }

    /// Records the fresh ones, and returns what to remember, if anything.
    pub fn record(mut self, writer: &Writer) -> Option<Self> {
        std::mem::take(&mut self.fresh).into_iter().for_each(|(about, event)| writer.record(&about, event));
        (!self.all.is_empty()).then_some(self)
    }

    /// Records the fresh ones, and makes these the key's memory.
    pub fn record_and_remember(self, writer: &Writer) {
        if let Some(said) = self.record(writer) {
            writer.remember(said);
        }
    }
}
