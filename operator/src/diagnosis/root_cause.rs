//! Follows what an object waits for, from object to object, to the causes at the end.

use std::rc::Rc;

use shoal_actors::Key;
use shoal_proto::v1::Health;

use super::finding::Wait;
use super::{Cluster, Diagnosis, Examined, diagnose, truncate_line};

/// Users can make chains of owners of any length.
const MAX_DEPTH: usize = 12;
const MAX_CAUSES: usize = 12;

/// How an object is doing, given how those that it waits for are.
pub struct Assessment {
    pub health: Health,
    /// See [`Diagnosis::state`].
    pub state: Option<String>,
    /// See [`Diagnosis::is_left_over`].
    pub is_left_over: bool,
    /// What makes it as bad as it is.
    pub causes: Vec<Rc<RootCause>>,
}

/// A wait that no other object's trouble explains.
pub struct RootCause {
    /// Equal for causes that are one.
    pub id: String,
    /// A sentence that stands by itself.
    pub text: String,
    /// The object that waits.
    pub object: Key,
    /// Completes "It waits for".
    pub what: String,
}

impl Cluster {
    /// Assesses the cached object of `key`. `None` if there is none, or if it is among those that wait for the caller.
    pub fn assess(&self, key: &Key) -> Option<Rc<Assessment>> {
        if let Some(known) = self.assessments.borrow().get(key) {
            return known.clone();
        }
        let object = Examined::from(self.cached(key).filter(|_| self.depth.get() < MAX_DEPTH)?);
        self.assessments.borrow_mut().insert(key.clone(), None);
        self.depth.update(|depth| depth + 1);
        let assessment = Rc::new(self.trace(key, diagnose(&object, self)));
        self.depth.update(|depth| depth - 1);
        // Nearly all objects are healthy, and few of those are asked about twice.
        match assessment.health >= Health::Waiting {
            true => self.assessments.borrow_mut().insert(key.clone(), Some(assessment.clone())),
            false => self.assessments.borrow_mut().remove(key),
        };
        Some(assessment)
    }

    pub(super) fn health(&self, key: &Key) -> Health {
        self.assess(key).map_or(Health::Unknown, |it| it.health)
    }

    pub(super) fn trace(&self, key: &Key, diagnosis: Diagnosis) -> Assessment {
        let Diagnosis { mut health, state, waits, is_left_over, .. } = diagnosis;
        let mut found = Vec::new();
        for wait in waits {
            let troubled = wait.on.iter().filter_map(|key| self.assess(key));
            let troubled = Vec::from_iter(troubled.filter(|it| it.health >= Health::Waiting));
            let Some(worst) = troubled.iter().map(|it| it.health).max() else {
                found.push((wait.health, Rc::new(self.own_cause(key, wait))));
                continue;
            };
            let causes = troubled.iter().filter(|it| it.health == worst).flat_map(|it| &it.causes);
            found.extend(causes.map(|cause| (wait.health.max(worst), cause.clone())));
            health = health.max(worst);
        }
        let mut causes = Vec::<Rc<RootCause>>::new();
        for (_, cause) in found.into_iter().filter(|(of_cause, _)| *of_cause == health) {
            if causes.len() < MAX_CAUSES && causes.iter().all(|known| known.id != cause.id) {
                causes.push(cause);
            }
        }
        Assessment { health, state, is_left_over, causes }
    }

    fn own_cause(&self, key: &Key, Wait { what, shared, .. }: Wait) -> RootCause {
        let (id, text) = shared.map(|it| (it.id, it.text)).unwrap_or_else(|| {
            // So the pods of one workload, which mostly fail alike, have one cause.
            let subject = match self.cached(key).and_then(|it| self.controllers(it.meta()).last()) {
                Some(top) => format!("A {} of {top}", key.kind),
                None => key.to_string(),
            };
            let text = truncate_line(format!("{subject} waits for {what}"));
            (text.clone(), text)
        });
        RootCause { id, text, object: key.clone(), what }
    }
}
