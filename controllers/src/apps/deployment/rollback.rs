//! The rollback that an annotation asks for. `kubectl rollout undo` needs none: it edits the template.

use std::sync::Arc;

use serde_json::json;
use shoal_actors::{Error, Event, Labels, Object, Writer};

use super::SetRef;
use super::history::{ROLLBACK_TO, ReplicaSetHistory, is_copied, number, revision, template_of};
use crate::views::deployment::Deployment;

/// Takes the annotation off, and goes back to `target` if there is one.
#[derive(Debug)]
pub struct Rollback {
    deployment: Arc<Object<Deployment>>,
    pub target: Option<SetRef>,
    pub event: Event,
}

impl Rollback {
    pub fn plan(deployment: &Arc<Object<Deployment>>, history: &ReplicaSetHistory) -> Option<Self> {
        let asked = number(&deployment.meta, ROLLBACK_TO)?;
        let name = &deployment.meta.name;
        let not_found = |message| (None, Event::warning("DeploymentRollbackRevisionNotFound", message));
        let found = match asked {
            0 => history.old.iter().filter(|set| revision(set) > 0).max_by_key(|set| revision(set)),
            _ => history.all().find(|set| revision(set) == asked),
        };
        let (target, event) = match found {
            None if asked == 0 => not_found("Unable to find last revision."),
            None => not_found("Unable to find the revision to rollback to."),
            Some(_) if found == history.current.as_ref() => {
                let message = format!(
                    "The rollback revision contains the same template as current deployment \"{name}\""
                );
                (None, Event::warning("DeploymentRollbackTemplateUnchanged", message))
            }
            Some(set) => {
                let message = format!("Rolled back deployment \"{name}\" to revision {}", revision(set));
                (Some(set.clone()), Event::normal("DeploymentRollback", message))
            }
        };
        Some(Self { deployment: deployment.clone(), target, event })
    }

    pub async fn execute(self, writer: &Writer) -> Result<(), Error> {
        let Self { deployment, target, event } = self;
        let template = target.as_ref().map(template_of).transpose()?;
        let source = target.as_ref().map_or(&deployment.meta, |set| &set.meta);
        let own =
            deployment.meta.annotations.iter().filter(|(key, _)| !is_copied(key) && *key != ROLLBACK_TO);
        let annotations: Labels =
            own.chain(source.annotations.iter().filter(|(key, _)| is_copied(key))).collect();
        let writer = writer.because("its annotation asked for a rollback");
        let write = writer.update(&deployment, |json| {
            json["metadata"]["annotations"] = json!(annotations);
            if let Some(template) = template {
                json["spec"]["template"] = template;
            }
        });
        write.await?;
        writer.record_event(&deployment.meta, event);
        Ok(())
    }
}
