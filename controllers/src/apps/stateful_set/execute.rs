//! Carries out a StatefulSet's plan, with KCM's Events.

use serde_json::{Map, Value, json};
use shoal_actors::{Deletion, Error, Event, Name, Object, Patch, RequestError, Writer};

use super::identity::{self, Ordinal};
use super::plan::{Birth, Mend, NewClaim, Steps, Work};
use crate::apps::refusals;
use crate::apps::revision::{do_chores, template_of};
use crate::parallel::in_parallel;
use crate::patch::OwnerReferences;
use crate::pods::PodRef;
use crate::pods::control::slow_start;
use crate::pods::template::Template;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::stateful_set::StatefulSet;

/// A verb, and the reasons of the Events for its success and its failure.
type Action = (&'static str, &'static str, &'static str);
const CREATE: Action = ("create", "SuccessfulCreate", "FailedCreate");
const UPDATE: Action = ("update", "SuccessfulUpdate", "FailedUpdate");
const DELETE: Action = ("delete", "SuccessfulDelete", "FailedDelete");

pub async fn execute(Work { set, steps, status, strikes, wake }: Work, writer: &Writer) -> Result<(), Error> {
    strikes.keep(writer);
    if let Some(time) = wake {
        writer.requeue_at(time);
    }
    steps.warnings.iter().for_each(|event| writer.record(&set.meta, event.clone()));
    let chores = do_chores(writer, &steps.chores).await;
    let outcome = act(&set, &steps, &status.update_revision, writer).await;

    let old = &set.status;
    let only_counts = (old.observed_generation, &old.current_revision, &old.update_revision)
        == (status.observed_generation, &status.current_revision, &status.update_revision);
    // The pod's own change brings the next pass, which reports the result.
    let is_overtaken = outcome.is_ok() && steps.create.len() + steps.delete.len() + steps.ended.len() == 1;
    let is_midway =
        status.available_replicas < set.spec.replicas && status.ready_replicas >= old.ready_replicas;
    if status != *old && !(only_counts && (is_overtaken || is_midway && writer.defer())) {
        writer.update_status(&set, &status).await?;
    }
    outcome.and(chores.map_err(Error::from))
}

async fn act(set: &Object<StatefulSet>, steps: &Steps, update: &Name, writer: &Writer) -> Result<(), Error> {
    let needs_spec = !steps.create.is_empty() || !steps.mends.is_empty();
    let spec = if needs_spec { set.json()?["spec"].take() } else { Value::Null };
    let latest = Template(spec["template"].clone());
    let is_held_back = |birth: &Birth| birth.revision.meta.name != *update;
    let earlier = match steps.create.iter().find(|it| is_held_back(it)) {
        Some(birth) => Some(template_of(writer, &birth.revision).await?),
        None => None,
    };
    let hands = Hands { set, spec, writer };

    let mut outcome = slow_start(steps.mends.iter().map(|mend| hands.mend(mend))).await;
    if outcome.is_ok() {
        outcome = hands.delete(&steps.ended).await;
    }
    let births = steps.create.iter().map(|birth| {
        hands.create(birth, earlier.as_ref().filter(|_| is_held_back(birth)).unwrap_or(&latest))
    });
    slow_start(births).await.and(outcome).map_err(refusals::retry)?;
    hands.delete(&steps.delete).await.map_err(refusals::retry)
}

/// The message of an Event about a pod that could not be created, updated or deleted.
pub fn failure(verb: &str, set: &Object<StatefulSet>, pod: &Name, cause: &str) -> String {
    format!("{verb} Pod {pod} in StatefulSet {} failed error: {cause}", set.meta.name)
}

struct Hands<'a> {
    set: &'a Object<StatefulSet>,
    spec: Value,
    writer: &'a Writer,
}

impl Hands<'_> {
    async fn create(&self, birth: &Birth, template: &Template) -> Result<(), RequestError> {
        let created = async {
            for claim in &birth.claims {
                self.create_claim(birth.ordinal, claim).await?;
            }
            let pod = identity::pod(self.set, birth.ordinal, template, &birth.revision.meta.name);
            self.writer.create::<Pod>(&self.set.meta.namespace, pod).await
        };
        self.report(CREATE, &identity::pod_name(self.set, birth.ordinal), created.await)
    }

    async fn create_claim(&self, ordinal: Ordinal, claim: &NewClaim) -> Result<(), RequestError> {
        let (set, name, pod) = (&self.set.meta, &claim.name, identity::pod_name(self.set, ordinal));
        let body = identity::claim(self.set, &self.spec, claim.position, name);
        let created = self.writer.create::<PersistentVolumeClaim>(&set.namespace, body).await;
        let place = format!("Pod {pod} in StatefulSet {}", set.name);
        match &created {
            Ok(_) => self
                .writer
                .record(set, Event::normal(CREATE.1, format!("create Claim {name} {place} success"))),
            Err(error) if error.is_routine() => {}
            Err(error) => {
                let message = format!("create Claim {name} for {place} failed error: {}", error.message());
                self.writer.record(set, Event::warning(CREATE.2, message));
            }
        }
        created.map(drop)
    }

    async fn mend(&self, mend: &Mend) -> Result<(), RequestError> {
        match mend {
            Mend::Claim(ordinal, claim) => self.create_claim(*ordinal, claim).await,
            Mend::Labels(ordinal, pod) => {
                let labels =
                    identity::labels(self.set, *ordinal).map(|(key, value)| (key.into(), value.into()));
                let patch = Patch::merge(json!({"metadata": {"labels": Map::from_iter(labels)}}));
                self.report(UPDATE, &pod.meta.name, self.writer.patch(&pod.meta, patch).await)
            }
            Mend::Owners { claim, owners, pod } => {
                let updated = self.writer.update(claim, |json| OwnerReferences(owners).apply_to(json)).await;
                match pod {
                    Some(ordinal) => self.report(UPDATE, &identity::pod_name(self.set, *ordinal), updated),
                    None => updated.map(drop),
                }
            }
        }
    }

    async fn delete(&self, pods: &[PodRef]) -> Result<(), RequestError> {
        in_parallel(pods.iter().map(
            async |pod| match self.writer.delete(&pod.meta, Deletion::default()).await {
                Ok(false) => Ok(()),
                deleted => self.report(DELETE, &pod.meta.name, deleted),
            },
        ))
        .await
    }

    fn report<T>(
        &self,
        action: Action,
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
        self.writer.record(&self.set.meta, event);
        outcome.map(drop)
    }
}
