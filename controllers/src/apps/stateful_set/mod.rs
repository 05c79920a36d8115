//! Keeps a StatefulSet's numbered pods, and their claims.
//!
//! The counterpart of KCM's `statefulset-controller`. Beyond what [`revision`] lists, it differs on purpose:
//!
//! - A Warning names the pod on which an ordered rollout is stuck, and any pod that has taken a name.
//! - A pod that keeps ending is replaced with back-off.
//! - A set larger than any cluster gets a Warning, and grows by one pod at a time whatever its policy.
//! - A `Parallel` rollout waits while a pod is missing.
//! - Under a strategy that it does not know, or whose gate is off, it replaces no pod but still creates missing ones.
//! - `currentRevision` advances under `OnDelete` before 1.37 too, once every pod is replaced and ready.
//! - A pod that lacks a volume of the templates is left as it is, since no update could give it one.
//! - New claims have their owner from the start, and the claims of pods that are not ready are kept in line
//!   with the retention policy too.
//! - A refused creation is retried as soon as a quota or the namespace changes; see [`create_retry`].

mod execute;
mod identity;
mod plan;
#[cfg(test)]
mod tests;
mod update;

use shoal_actors::{Cache, Controller, ControllerDefinition, Error, ReconcileRequest, Setup, Verb, Writer};

use self::plan::PodPlan;
use super::create_retry;
use super::revision::{self, Plan};
use crate::features::FeatureGates;
use crate::pods::claim::enqueue_owners;
use crate::unknown;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::revision::ControllerRevision;
use crate::views::stateful_set::{CLAIM_PREFIX, StatefulSet};

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("statefulset-controller", move |setup| StatefulSets::new(setup, gates))
}

#[derive(Default)]
struct StatefulSets {
    sets: Cache<StatefulSet>,
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    revisions: Cache<ControllerRevision>,
    gates: FeatureGates,
}

impl StatefulSets {
    fn new(setup: &mut Setup, gates: FeatureGates) -> Self {
        setup.requires::<StatefulSet>(&[Verb::GET, Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::CREATE, Verb::DELETE, Verb::PATCH]);
        setup.shares_memory();
        setup.requires::<PersistentVolumeClaim>(&[Verb::CREATE, Verb::UPDATE]);
        let sets = setup.reconciles::<StatefulSet>();
        create_retry::watch(setup, &sets);

        let owners = sets.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            if change.alters(|pod| (&pod.meta.labels, &pod.meta.owners, pod.meta.is_terminating()))
                || change.alters(|pod| (pod.status.phase, pod.is_ready(), pod.ready_since()))
            {
                enqueue_owners(&owners, &change, keys);
            }
            // A pod that the set does not own may have held a name that the set needs.
            if let (Some(pod), None) = (change.old, change.new)
                && let Some((name, _)) = identity::split(&pod.meta.name)
            {
                keys.extend(owners.get(&pod.meta.namespace, &name.into()).map(|set| set.meta.key()));
            }
        });
        let owners = sets.clone();
        let claims = setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            if change.alters(|claim| (&claim.meta.owners, claim.meta.is_terminating()))
                && let Some(meta) = change.sides().next().map(|claim| &claim.meta)
                && let Some((prefix, _)) = identity::split(&meta.name)
            {
                let sets = owners.find(&CLAIM_PREFIX, &format!("{}/{prefix}", meta.namespace));
                keys.extend(sets.iter().map(|set| set.meta.key()));
            }
        });
        Self { revisions: revision::watch(setup, &sets), sets, pods, claims, gates }
    }
}

impl Controller for StatefulSets {
    type Facts = ();
    type Plan = Option<Plan<StatefulSet, PodPlan>>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        self.sets
            .at(&request.key)
            .map(|set| unknown::check_selector(&set).and_then(|()| plan::plan(self, &set, request)))
            .transpose()
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => Ok(()),
            Some(Plan::Claim(claims)) => Ok(claims.execute(writer).await?),
            Some(Plan::CreateRevision(new_revision)) => new_revision.execute(writer).await,
            Some(Plan::Pods(work)) => execute::execute(*work, writer).await,
        }
    }
}
