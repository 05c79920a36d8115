//! Carries out a StatefulSet's plan, with KCM's Events.

use serde_json::{Map, Value, json};
use shoal_actors::{Deletion, Error, Event, Name, Object, Patch, RequestError, Writer};

use super::identity::{self, Ordinal};
use super::plan::{NewClaim, NewPod, PodPlan, Repair, Steps, deletion_reason};
use crate::apps::create_retry;
use crate::apps::revision::{template_of, write_revisions};
use crate::parallel::in_parallel;
use crate::patch::OwnerReferences;
use crate::pods::PodRef;
use crate::pods::control::slow_start;
use crate::pods::template::Template;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::stateful_set::StatefulSet;

/// A verb, and the reasons of the Events for its success and its failure.
type PodAction = (&'static str, &'static str, &'static str);
const CREATE: PodAction = ("create", "SuccessfulCreate", "FailedCreate");
const UPDATE: PodAction = ("update", "SuccessfulUpdate", "FailedUpdate");
const DELETE: PodAction = ("delete", "SuccessfulDelete", "FailedDelete");

pub async fn execute(
    PodPlan { set, steps, status, failed_pod_backoff, requeue }: PodPlan,
    writer: &Writer,
) -> Result<(), Error> {
    failed_pod_backoff.remember(writer);
    if let Some(time) = requeue {
        writer.requeue_at(time);
    }
    steps.warnings.iter().for_each(|event| writer.record_event(&set.meta, event.clone()));
    let revision_writes = write_revisions(writer, &steps.revision_writes).await;
    let outcome = write_pods(&set, &steps, &status.update_revision, writer).await;

    let old = &set.status;
    let only_counts = (old.observed_generation, &old.current_revision, &old.update_revision)
        == (status.observed_generation, &status.current_revision, &status.update_revision)
        && old.conditions == status.conditions;
    // The pod's watch event triggers the next reconcile, which writes the status.
    let will_be_outdated =
        outcome.is_ok() && steps.create.len() + steps.delete.len() + steps.ended.len() == 1;
    let is_midway =
        status.available_replicas < set.spec.replicas && status.ready_replicas >= old.ready_replicas;
    if status != *old && !(only_counts && (will_be_outdated || is_midway && writer.defer())) {
        writer.update_status(&set, &status).await?;
    }
    outcome.and(revision_writes.map_err(Error::from))
}

async fn write_pods(
    set: &Object<StatefulSet>,
    steps: &Steps,
    update: &Name,
    writer: &Writer,
) -> Result<(), Error> {
    let needs_spec = !steps.create.is_empty() || !steps.repairs.is_empty();
    let spec = if needs_spec { set.json()?["spec"].take() } else { Value::Null };
    let latest = Template(spec["template"].clone());
    let is_held_back = |new_pod: &NewPod| new_pod.revision.meta.name != *update;
    let earlier = match steps.create.iter().find(|it| is_held_back(it)) {
        Some(new_pod) => Some(template_of(writer, &new_pod.revision).await?),
        None => None,
    };
    let control = PodControl { set, spec, writer };

    let mut outcome = slow_start(steps.repairs.iter().map(|repair| control.repair(repair))).await;
    if outcome.is_ok() {
        outcome = control.delete(&steps.ended).await;
    }
    let creations = steps.create.iter().map(|new_pod| {
        control.create(new_pod, earlier.as_ref().filter(|_| is_held_back(new_pod)).unwrap_or(&latest))
    });
    slow_start(creations).await.and(outcome).map_err(create_retry::retry)?;
    control.delete(&steps.delete).await.map_err(create_retry::retry)
}

/// The message of an Event about a pod that could not be created, updated or deleted.
pub fn failure(verb: &str, set: &Object<StatefulSet>, pod: &Name, cause: &str) -> String {
    format!("{verb} Pod {pod} in StatefulSet {} failed error: {cause}", set.meta.name)
}

struct PodControl<'a> {
    set: &'a Object<StatefulSet>,
    spec: Value,
    writer: &'a Writer,
}

impl PodControl<'_> {
    async fn create(&self, new_pod: &NewPod, template: &Template) -> Result<(), RequestError> {
        let created = async {
            for claim in &new_pod.claims {
                self.create_claim(new_pod.ordinal, claim).await?;
            }
            let pod = identity::pod(self.set, new_pod.ordinal, template, &new_pod.revision.meta.name);
            self.writer
                .because(format!("{} has no pod of ordinal {}", self.set.meta.key(), new_pod.ordinal))
                .create::<Pod>(&self.set.meta.namespace, pod)
                .await
        };
        self.report(CREATE, &identity::pod_name(self.set, new_pod.ordinal), created.await)
    }

    async fn create_claim(&self, ordinal: Ordinal, claim: &NewClaim) -> Result<(), RequestError> {
        let (set, name, pod) = (&self.set.meta, &claim.name, identity::pod_name(self.set, ordinal));
        let body = identity::claim(self.set, &self.spec, claim.position, name);
        let created = self
            .writer
            .because(format!("Pod {pod} of {} needs it", set.key()))
            .create::<PersistentVolumeClaim>(&set.namespace, body)
            .await;
        let place = format!("Pod {pod} in StatefulSet {}", set.name);
        match &created {
            Ok(_) => self
                .writer
                .record_event(set, Event::normal(CREATE.1, format!("create Claim {name} {place} success"))),
            Err(error) if error.is_routine() => {}
            Err(error) => {
                let message = format!("create Claim {name} for {place} failed error: {}", error.message());
                self.writer.record_event(set, Event::warning(CREATE.2, message));
            }
        }
        created.map(drop)
    }

    async fn repair(&self, repair: &Repair) -> Result<(), RequestError> {
        match repair {
            Repair::Claim(ordinal, claim) => self.create_claim(*ordinal, claim).await,
            Repair::Labels(ordinal, pod) => {
                let labels =
                    identity::labels(self.set, *ordinal).map(|(key, value)| (key.into(), value.into()));
                let patch = Patch::merge(json!({"metadata": {"labels": Map::from_iter(labels)}}));
                self.report(
                    UPDATE,
                    &pod.meta.name,
                    self.writer.because("it lacked the labels that name it").patch(&pod.meta, patch).await,
                )
            }
            Repair::Owners { claim, owners, pod } => {
                let updated = self
                    .writer
                    .because(format!(
                        "its owners must suit the claim retention policy of {}",
                        self.set.meta.key()
                    ))
                    .update(claim, |json| OwnerReferences(owners).apply_to(json))
                    .await;
                match pod {
                    Some(ordinal) => self.report(UPDATE, &identity::pod_name(self.set, *ordinal), updated),
                    None => updated.map(drop),
                }
            }
        }
    }

    async fn delete(&self, pods: &[PodRef]) -> Result<(), RequestError> {
        in_parallel(pods.iter().map(async |pod| {
            match self
                .writer
                .because(deletion_reason(self.set, pod))
                .delete(&pod.meta, Deletion::default())
                .await
            {
                Ok(false) => Ok(()),
                deleted => self.report(DELETE, &pod.meta.name, deleted),
            }
        }))
        .await
    }

    fn report<T>(
        &self,
        action: PodAction,
        pod: &Name,
        outcome: Result<T, RequestError>,
    ) -> Result<(), RequestError> {
        let (verb, succeeded, failed) = action;
        let event = match &outcome {
            Ok(_) => Event::normal(
                succeeded,
                format!("{verb} Pod {pod} in StatefulSet {} successful", self.set.meta.name),
            ),
            Err(error) if error.is_routine() => return outcome.map(drop),
            Err(error) => Event::warning(failed, failure(verb, self.set, pod, error.message())),
        };
        self.writer.record_event(&self.set.meta, event);
        outcome.map(drop)
    }
}
