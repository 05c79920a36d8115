//! Events that explain a wait. Each is recorded once, however many passes find the same cause, and then only often
//! enough that it does not expire.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use shoal_actors::{Event, Meta, Uid, Writer};

/// Half of the time for which an API server keeps an Event by default.
const REPEAT: Duration = Duration::from_mins(30);

/// What a pass has to say. As a key's memory, it is what has been said.
#[derive(Clone, Debug, Default)]
pub struct Notices {
    all: HashMap<(Uid, Event), Meta>,
    /// Those that the pass before did not have.
    pub fresh: Vec<(Meta, Event)>,
    /// When all are to be recorded again.
    repeat_at: Option<Instant>,
}

impl Notices {
    pub fn add(&mut self, said: Option<&Self>, about: &Meta, event: Event) {
        let id = (about.uid.clone(), event.clone());
        let known = said.is_some_and(|said| said.all.contains_key(&id));
        self.repeat_at = said.and_then(|said| said.repeat_at);
        if self.all.insert(id, about.clone()).is_none() && !known {
            self.fresh.push((about.clone(), event));
        }
    }

    /// Records those that are due, and returns what to remember, if anything.
    pub fn record(mut self, writer: &Writer) -> Option<Self> {
        if self.all.is_empty() {
            return None;
        }
        let now = Instant::now();
        self.take_due(now).into_iter().for_each(|(about, event)| writer.record(&about, event));
        writer.requeue_after(self.repeat_at?.saturating_duration_since(now));
        Some(self)
    }

    /// Records those that are due, and makes these the key's memory.
    pub fn record_and_remember(self, writer: &Writer) {
        if let Some(said) = self.record(writer) {
            writer.remember(said);
        }
    }

    fn take_due(&mut self, now: Instant) -> Vec<(Meta, Event)> {
        let fresh = std::mem::take(&mut self.fresh);
        if now < *self.repeat_at.get_or_insert(now + REPEAT) {
            return fresh;
        }
        self.repeat_at = Some(now + REPEAT);
        self.all.iter().map(|((_, event), about)| (about.clone(), event.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::fixtures::claim;
    use crate::testing::object;
    use crate::views::claim::PersistentVolumeClaim;

    #[test]
    fn a_cause_that_lasts_is_recorded_again_before_its_event_expires() {
        let (claim, start) = (object::<PersistentVolumeClaim>(claim("c", "1")), Instant::now());
        let mut said = None;
        for (minutes, recorded) in [(0, 1), (1, 0), (29, 0), (30, 1), (59, 0), (60, 1)] {
            let mut notices = Notices::default();
            notices.add(said.as_ref(), &claim.meta, Event::normal("Waiting", "for a volume"));
            assert_eq!(notices.take_due(start + Duration::from_mins(minutes)).len(), recorded, "{minutes}");
            said = Some(notices);
        }
    }
}
