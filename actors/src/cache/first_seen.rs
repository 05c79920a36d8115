//! Notes since when the watches have shown something, on every replica, so that a wait outlives a move of its
//! key.
//!
//! Only observed time counts. A replica that has just started takes over its peers' ages, but only for facts
//! that its own caches show too, at the same revision. So a peer can make a wait shorter only by time in which
//! it observed the same, and without peers a wait just starts anew.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use parking_lot::Mutex;
use shoal_shard::Revision;

use super::Informer;
use super::observed_clock::{ObservedClock, STEP};

/// How long one fact has been observed, as a replica tells its peers.
#[derive(Clone, Debug, PartialEq)]
pub struct Observation {
    /// What the fact is about.
    pub subject: Box<str>,
    /// The revision at which the subject was last seen; zero if it is not one object.
    pub revision: Revision,
    /// The fact.
    pub fact: Box<str>,
    /// For how long it has been observed.
    pub age: Duration,
}

/// For each subject, such as an object's UID, the facts that hold of it and since when.
///
/// The default has no cache behind it, and its clock stands still. That is for tests of plans.
#[derive(Clone, Default)]
pub struct FirstSeen(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    clock: ObservedClock,
    subjects: HashMap<Box<str>, Facts>,
}

struct Facts {
    revision: Revision,
    /// Each with the observed time at which it began. That is negative if a peer saw it before this replica ran.
    since: Vec<(Box<str>, SignedDuration)>,
}

impl Facts {
    fn since(&self, fact: &str) -> Option<SignedDuration> {
        self.since.iter().find(|(known, _)| **known == *fact).map(|(_, since)| *since)
    }
}

fn signed(time: Duration) -> SignedDuration {
    time.try_into().unwrap_or(SignedDuration::MAX)
}

fn age(since: SignedDuration, now: Duration) -> Duration {
    signed(now).saturating_sub(since).try_into().unwrap_or_default()
}

impl FirstSeen {
    pub(crate) fn of(informer: &Arc<Informer>) -> Self {
        Self(Arc::new(Mutex::new(Table { clock: ObservedClock::of(informer), subjects: HashMap::new() })))
    }

    /// Sets the facts about `subject`. Those that held before keep their age.
    ///
    /// `facts` runs under the table's lock. So if it reads caches, the latest reading wins, even between a mapping
    /// and its replay on another thread.
    pub fn update(&self, subject: &str, facts: impl FnOnce() -> Vec<String>) {
        self.update_at(subject, Revision(0), facts);
    }

    pub(crate) fn update_at(&self, subject: &str, revision: Revision, facts: impl FnOnce() -> Vec<String>) {
        let mut table = self.0.lock();
        let (facts, before) = (facts(), table.subjects.remove(subject));
        if facts.is_empty() {
            return;
        }
        let now = signed(table.clock.now() + table.clock.uncertainty());
        let dated = |fact: String| {
            let since = before.as_ref().and_then(|before| before.since(&fact)).unwrap_or(now);
            (fact.into(), since)
        };
        table
            .subjects
            .insert(subject.into(), Facts { revision, since: facts.into_iter().map(dated).collect() });
    }

    /// For how long a fact has been observed; zero if it is not known.
    pub fn age(&self, subject: &str, fact: &str) -> Duration {
        let mut table = self.0.lock();
        let now = table.clock.now();
        table
            .subjects
            .get(subject)
            .and_then(|it| it.since(fact))
            .map_or(Duration::ZERO, |since| age(since, now))
    }

    /// What is left of a wait that began with a fact. After an outage the wait goes on for a while in any case,
    /// though for no more than `recovery`, so that whoever could end the fact has time to.
    pub fn left(&self, subject: &str, fact: &str, wait: Duration, recovery: Duration) -> Duration {
        let left = wait.saturating_sub(self.age(subject, fact));
        let left = left.max(self.0.lock().clock.recovery_left(recovery.min(wait)));
        // Asking again any sooner would give the same answer.
        if left.is_zero() { left } else { left.max(STEP) }
    }

    /// Dates any gap since the last call, and frees the room of subjects that are gone.
    pub(crate) fn maintain(&self) {
        let mut table = self.0.lock();
        table.clock.now();
        let room = table.subjects.len() * 4;
        table.subjects.shrink_to(room);
    }

    /// What to tell a peer. That is nothing during a recovery, since the peer would not wait for its end.
    pub(crate) fn observations(&self) -> Vec<Observation> {
        let mut table = self.0.lock();
        if !table.clock.recovery_left(Duration::MAX).is_zero() {
            return Vec::new();
        }
        let (now, mut observations) = (table.clock.now(), Vec::new());
        for (subject, Facts { revision, since }) in &table.subjects {
            observations.extend(since.iter().map(|(fact, since)| Observation {
                subject: subject.clone(),
                revision: *revision,
                fact: fact.clone(),
                age: age(*since, now),
            }));
        }
        observations
    }

    /// Takes over the age that a peer has told, if it is greater.
    pub(crate) fn merge(&self, told: &Observation) {
        let mut table = self.0.lock();
        let began = signed(table.clock.now() + table.clock.uncertainty()).saturating_sub(signed(told.age));
        // At another revision, the fact may have ended and begun again in between.
        let facts = table.subjects.get_mut(&told.subject).filter(|facts| facts.revision == told.revision);
        for (_, since) in facts.into_iter().flat_map(|it| &mut it.since).filter(|it| it.0 == told.fact) {
            *since = began.min(*since);
        }
    }

    /// Lets `gap` pass unobserved, and then `observed` observed, in a table that no cache is behind.
    #[cfg(any(test, feature = "testing"))]
    pub fn simulate(&self, gap: Duration, observed: Duration) {
        self.0.lock().clock.simulate(gap, observed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn seen(revision: u64, fact: &str, seconds: u32) -> FirstSeen {
        let table = FirstSeen::default();
        table.update_at("node", Revision(revision), || vec![fact.into()]);
        table.simulate(Duration::ZERO, SECOND * seconds);
        table
    }

    #[test]
    fn a_fact_keeps_its_age_only_while_it_holds() {
        let table = seen(1, "a", 10);
        table.update("node", || vec!["b".into(), "a".into()]);
        table.simulate(Duration::ZERO, SECOND);
        assert_eq!(["a", "b", "c"].map(|fact| table.age("node", fact).as_secs()), [11, 1, 0]);
        table.update("node", Vec::new);
        table.update("node", || vec!["a".into()]);
        assert_eq!(table.age("node", "a"), Duration::ZERO);
    }

    #[test]
    fn a_peer_is_believed_only_about_what_this_replica_sees_too() {
        let recovering = seen(7, "a", 40);
        recovering.simulate(SECOND * 60, SECOND);
        let cases = [
            ("it saw the same for longer", seen(7, "a", 40), 40),
            ("it saw the same for less long", seen(7, "a", 1), 2),
            ("it saw another revision", seen(6, "a", 40), 2),
            ("it saw another fact", seen(7, "b", 40), 2),
            ("it has just had an outage", recovering, 2),
        ];
        for (name, peer, expected) in cases {
            let own = seen(7, "a", 2);
            peer.observations().iter().for_each(|told| own.merge(told));
            assert_eq!(
                [own.age("node", "a"), own.age("node", "b")],
                [SECOND * expected, Duration::ZERO],
                "{name}"
            );
        }
    }
}
