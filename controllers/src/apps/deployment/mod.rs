//! Rolls a Deployment's template out through ReplicaSets, one for each revision.
//!
//! The counterpart of KCM's `deployment-controller`. It differs on purpose in these ways:
//!
//! - A ReplicaSet that is named after the current template is the current one, even if a webhook rewrote its own
//!   template. KCM calls that a collision, and makes another, as both do when a user edits it.
//! - An annotation that a webhook overrides on the current ReplicaSet is sent once, and not at every reconcile.
//! - The hash in that name is not KCM's. Neither controller needs the other's to know a ReplicaSet.
//! - `Recreate` goes on as soon as the last old pod has ended, whatever ended pods remain, and starts no
//!   new pod before then, not even while paused.
//! - A change of size never stalls a rollout, and a return to an old revision restarts the deadline.
//! - A refused ReplicaSet is tried again as soon as a quota or the namespace changes.
//! - One reconcile writes the status once at most; under backlog, late if it only shows progress.

mod admission;
mod history;
mod plan;
mod rollback;
mod sizes;
mod status;
mod template_edits;
#[cfg(test)]
mod tests;

pub(super) use self::history::DESIRED_REPLICAS;
use std::sync::Arc;

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Event, Meta, Object, Patch, Reader,
    ReconcileRequest, RequestError, Setup, Verb, Writer,
};

use self::admission::{AdmissionState, TemplateCheck};
use self::history::{NewReplicaSet, REVISION};
use self::plan::{Plan, ReplicaSetEdit, Rollout};
use super::{create_retry, progress};
use crate::features::FeatureGates;
use crate::pods::claim::{controller_of, enqueue_owners};
use crate::pods::template::Template;
use crate::unknown;
use crate::views::deployment::{CREATE_ERROR, Deployment};
use crate::views::pod::Pod;
use crate::views::replica_set::ReplicaSet;

type SetRef = Arc<Object<ReplicaSet>>;

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("deployment-controller", move |setup| Deployments::new(setup, gates))
}

struct Deployments {
    deployments: Cache<Deployment>,
    sets: Cache<ReplicaSet>,
    pods: Cache<Pod>,
    gates: FeatureGates,
}

impl Deployments {
    fn new(setup: &mut Setup, gates: FeatureGates) -> Self {
        setup.requires::<Deployment>(&[Verb::GET, Verb::UPDATE, Verb::UPDATE_STATUS]);
        setup.requires::<ReplicaSet>(&[Verb::CREATE, Verb::PATCH, Verb::DELETE]);
        let deployments = setup.reconciles::<Deployment>();
        create_retry::watch(setup, &deployments);

        let owners = deployments.clone();
        let sets = setup.watches::<ReplicaSet>(move |change, keys| enqueue_owners(&owners, &change, keys));

        // Only the `Recreate` strategy must wake for pods, and only for their ending. A ReplicaSet's status tells of the rest.
        let (owners, parents) = (deployments.clone(), sets.clone());
        let pods = setup.watches::<Pod>(move |change, keys| {
            let ended = change.old.filter(|_| change.alters(|pod| (pod.is_finished(), &pod.meta.owners)));
            let set = ended.and_then(|pod| controller_of(&parents, &pod.meta));
            let deployment = set.and_then(|set| controller_of(&owners, &set.meta));
            keys.extend(deployment.filter(|it| it.spec.strategy.is_recreate()).map(|it| it.meta.key()));
        });
        Self { deployments, sets, pods, gates }
    }
}

impl Controller for Deployments {
    type Facts = Vec<TemplateCheck>;
    type Plan = Option<Plan>;

    /// If no ReplicaSet has the Deployment's template, finds out who changed those that were created from it.
    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Vec<TemplateCheck>, Error> {
        let mut template_checks = Vec::new();
        let Some(deployment) = self.deployments.at(&request.key) else { return Ok(template_checks) };
        let sets = self.sets.controlled_by(&deployment.meta);
        if sets.iter().any(|set| set.spec.template.fingerprint == deployment.spec.template.fingerprint) {
            return Ok(template_checks);
        }
        for set in history::named_after(&deployment, &sets) {
            let is_edited = match request.memory::<AdmissionState>().and_then(|memory| memory.is_edited(set))
            {
                Some(known) => known,
                // The set has never been edited, since any edit of the spec raises the generation.
                None if set.meta.generation == 1 => false,
                None => template_edits::is_edited(live, &set.meta, &Template::of(&deployment)?.0).await?,
            };
            template_checks.push(TemplateCheck::new(set, is_edited));
            if !is_edited {
                break;
            }
        }
        Ok(template_checks)
    }

    fn plan(
        &self,
        request: &ReconcileRequest,
        template_checks: Vec<TemplateCheck>,
    ) -> Result<Option<Plan>, Error> {
        let memory = AdmissionState {
            template_checks,
            sent: request.memory::<AdmissionState>().and_then(|it| it.sent.clone()),
        };
        let Some(deployment) = self.deployments.at(&request.key) else { return Ok(None) };
        unknown::check_selector(&deployment)?;
        Ok(Some(plan::plan(deployment, &self.sets, &self.pods, memory, self.gates.of(request), request.now)))
    }

    async fn execute(&self, plan: Option<Plan>, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => Ok(()),
            Some(Plan::Claim(claims)) => Ok(claims.execute(writer).await?),
            Some(Plan::RollBack(rollback)) => rollback.execute(writer).await,
            Some(Plan::CountCollision(deployment)) => {
                let mut status = deployment.status.clone();
                status.collision_count = Some(status.collision_count.unwrap_or(0).saturating_add(1));
                Ok(writer.update_status(&deployment, &status).await.map(drop)?)
            }
            Some(Plan::Roll(rollout)) => roll(&rollout, writer).await,
            Some(Plan::UnknownStrategy(status_only, error)) => {
                roll(&status_only, writer).await.and(Err(error))
            }
        }
    }
}

async fn roll(rollout: &Rollout, writer: &Writer) -> Result<(), Error> {
    let Rollout { deployment, create, edits, prune, report, memory } = rollout;
    if let Some(time) = report.requeue {
        writer.requeue_at(time);
    }
    if let Some(set) = create {
        match writer
            .because(format!("{} has a template that no ReplicaSet has", deployment.meta.key()))
            .create::<ReplicaSet>(&deployment.meta.namespace, set.body(deployment)?)
            .await
        {
            Ok(_) => record_scaling(writer, &deployment.meta, &set.name, 0, set.size),
            Err(error) if error.is_routine() => return Err(error.into()),
            Err(error) => return Err(report_create_failure(rollout, set, error, writer).await),
        }
    }
    for edit in edits {
        let writer = if edit.is_scale_down() {
            writer.destroying_because(edit.reason(deployment))
        } else {
            writer.because(edit.reason(deployment))
        };
        apply(edit, &deployment.meta, &writer).await?;
    }
    if !memory.is_empty() {
        writer.remember(memory.clone());
    }
    let is_due = report.revision.is_some() || report.status != deployment.status;
    let [before, after] =
        [&deployment.status, &report.status].map(|it| (it.ready_replicas, it.available_replicas));
    if is_due && !(report.may_defer && progress::defers(writer, before, after)) {
        // A Deployment's status endpoint takes annotations too, and does not count them as a generation.
        let write = writer.update_subresource(deployment, "status", |json| {
            if let Some(revision) = report.revision {
                json["metadata"]["annotations"][REVISION] = revision.to_string().into();
            }
            deployment.write_status(json, &report.status)
        });
        write.await?;
    }
    for set in prune {
        writer
            .because(format!(
                "{} has more old ReplicaSets than its revisionHistoryLimit",
                deployment.meta.key()
            ))
            .delete(&set.meta, Deletion::default().if_unchanged())
            .await?;
    }
    Ok(())
}

/// Uses a patch, because an update would keep conflicting with writes of the ReplicaSet's status.
async fn apply(edit: &ReplicaSetEdit, deployment: &Meta, writer: &Writer) -> Result<(), RequestError> {
    let mut patch = json!({"metadata": {"annotations": edit.annotations}});
    if let Some(size) = edit.size {
        patch["spec"]["replicas"] = size.into();
    }
    if let Some(seconds) = edit.min_ready_seconds {
        patch["spec"]["minReadySeconds"] = seconds.into();
    }
    writer.patch(&edit.set.meta, Patch::merge(patch)).await?;
    let from = edit.set.spec.replicas.into();
    record_scaling(writer, deployment, &edit.set.meta.name, from, edit.size.unwrap_or(from));
    Ok(())
}

async fn report_create_failure(
    rollout: &Rollout,
    set: &NewReplicaSet,
    error: RequestError,
    writer: &Writer,
) -> Error {
    let deployment = &rollout.deployment;
    let message = format!("Failed to create new replica set \"{}\": {}", set.name, error.message());
    let status = status::after_refusal(deployment, &message, rollout.report.now);
    writer.record_event(&deployment.meta, Event::warning(CREATE_ERROR, message));
    match writer.update_status(deployment, &status).await {
        Ok(_) => create_retry::retry(error),
        Err(other) => other.into(),
    }
}

fn record_scaling(writer: &Writer, deployment: &Meta, set: &str, from: i64, to: i64) {
    if from != to {
        let way = if to > from { "up" } else { "down" };
        let message = format!("Scaled {way} replica set {set} from {from} to {to}");
        writer.record_event(deployment, Event::normal("ScalingReplicaSet", message));
    }
}
