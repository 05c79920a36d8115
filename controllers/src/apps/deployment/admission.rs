//! What a Deployment's reconciles have learned about mutating webhooks. Losing it costs one read or one write.

use shoal_actors::{Name, Uid};

use super::SetRef;
use super::history::Annotations;
use crate::views::template::Fingerprint;

#[derive(Clone, Debug, Default)]
pub struct AdmissionState {
    pub template_checks: Vec<TemplateCheck>,
    /// The fields last sent to the current ReplicaSet. If it lacks any of them, a webhook has overridden it.
    pub sent: Option<SentFields>,
}

impl AdmissionState {
    pub fn is_empty(&self) -> bool {
        self.template_checks.is_empty() && self.sent.is_none()
    }

    /// Whether someone has edited the template that `set` has now, if that is known.
    pub fn is_edited(&self, set: &SetRef) -> Option<bool> {
        let is_about =
            |it: &&TemplateCheck| it.set == set.meta.uid && it.template == set.spec.template.fingerprint;
        self.template_checks.iter().find(is_about).map(|it| it.is_edited)
    }
}

/// Whether a user or a webhook changed the template of a ReplicaSet that is named after the Deployment's template.
#[derive(Clone, Debug)]
pub struct TemplateCheck {
    set: Uid,
    template: Fingerprint,
    is_edited: bool,
}

impl TemplateCheck {
    pub fn new(set: &SetRef, is_edited: bool) -> Self {
        Self { set: set.meta.uid.clone(), template: set.spec.template.fingerprint, is_edited }
    }
}

/// What was copied from the Deployment to a ReplicaSet.
#[derive(Clone, Debug)]
pub struct SentFields {
    pub set: Name,
    pub annotations: Annotations,
    pub min_ready_seconds: Option<i32>,
}
