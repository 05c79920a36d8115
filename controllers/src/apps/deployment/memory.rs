//! What a Deployment's passes learn about admission. Forgetting it costs one read or one write.

use shoal_actors::{Name, Uid};

use super::SetRef;
use super::history::Annotations;
use crate::views::template::Fingerprint;

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub verdicts: Vec<Verdict>,
    /// What the current ReplicaSet has been sent. If it lacks any of that, admission has overruled it.
    pub sent: Option<Sent>,
}

impl Memory {
    pub fn is_empty(&self) -> bool {
        self.verdicts.is_empty() && self.sent.is_none()
    }

    /// Whether someone has edited the template that `set` has now, if that is known.
    pub fn is_edited(&self, set: &SetRef) -> Option<bool> {
        let is_about = |it: &&Verdict| it.set == set.meta.uid && it.template == set.spec.template.fingerprint;
        self.verdicts.iter().find(is_about).map(|it| it.is_edited)
    }
}

/// Why a ReplicaSet that is named after the Deployment's template has another.
#[derive(Clone, Debug)]
pub struct Verdict {
    set: Uid,
    template: Fingerprint,
    is_edited: bool,
}

impl Verdict {
    pub fn new(set: &SetRef, is_edited: bool) -> Self {
        Self { set: set.meta.uid.clone(), template: set.spec.template.fingerprint, is_edited }
    }
}

/// What was copied from the Deployment to a ReplicaSet.
#[derive(Clone, Debug)]
pub struct Sent {
    pub set: Name,
    pub annotations: Annotations,
    pub min_ready_seconds: Option<i32>,
}
