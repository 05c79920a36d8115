//! Keeps the number of pods that a ReplicaSet or a ReplicationController asks for.
//!
//! The counterpart of KCM's `replicaset-controller` and `replicationcontroller-controller`. It differs on
//! purpose in these ways:
//!
//! - A scale-down keeps the pods spread as the template's `topologySpreadConstraints` ask.
//! - Pods that end soon after they were made are replaced with back-off.
//! - A set whose pods are refused tries again as soon as a quota or its namespace changes, and at least
//!   once a minute.
//! - A set that asks for more pods than a cluster supports grows only as fast as they become ready.
//! - A status that the same reconcile makes out of date is not written, and under backlog one that only shows progress
//!   is written late.

mod plan;
mod reasons;
#[cfg(test)]
mod tests;

use std::iter::repeat_n;

use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Failure, ReconcileRequest, RequestError, Setup, Verb,
    Writer,
};

use self::plan::{Plan, Scaling, Step};
use super::{create_retry, progress};
use crate::condition::Condition;
use crate::features::FeatureGates;
use crate::pods::claim::enqueue_owners;
use crate::pods::control::{create_pods, delete_pods};
use crate::pods::replica_limit;
use crate::pods::template::Template;
use crate::unknown;
use crate::views::node::Node;
use crate::views::pod::Pod;
use crate::views::replica_set::{PodSet, REPLICA_FAILURE, ReplicaSet, ReplicationController};

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("replicaset-controller", move |setup| {
        ReplicaSets::<ReplicaSet>::new(setup, gates)
    })
}

pub fn replication_controller_definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("replicationcontroller-controller", move |setup| {
        ReplicaSets::<ReplicationController>::new(setup, gates)
    })
    .account("replication-controller")
    .event_source("replication-controller")
}

struct ReplicaSets<K> {
    sets: Cache<K>,
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    gates: FeatureGates,
}

impl<K: PodSet> ReplicaSets<K> {
    fn new(setup: &mut Setup, gates: FeatureGates) -> Self {
        setup.requires::<K>(&[Verb::GET, Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::CREATE, Verb::DELETE, Verb::PATCH]);
        let sets = setup.reconciles::<K>();

        let owners = sets.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            if change.alters(|pod| (&pod.meta.labels, &pod.meta.owners, pod.meta.is_terminating()))
                || change.alters(|pod| (pod.is_finished(), pod.is_ready(), pod.ready_since()))
            {
                enqueue_owners(&owners, &change, keys);
            }
        });
        create_retry::watch(setup, &sets);
        Self { sets, pods, nodes: setup.reads(), gates }
    }
}

impl<K: PodSet> Controller for ReplicaSets<K> {
    type Facts = ();
    type Plan = Option<Plan<K>>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(set) = self.sets.at(&request.key) else { return Ok(None) };
        unknown::check_selector(&set)?;
        Ok(Some(plan::plan(set, &self.sets, &self.pods, &self.nodes, self.gates.of(request), request.now)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => Ok(()),
            Some(Plan::Claim(claims)) => Ok(claims.execute(writer).await?),
            Some(Plan::Scale(scaling)) => scale(scaling, writer).await,
        }
    }
}

async fn scale<K: PodSet>(scaling: Scaling<K>, writer: &Writer) -> Result<(), Error> {
    let Scaling { set, step, mut status, is_last_step, may_defer, requeue, now } = scaling;
    if let Some(time) = requeue {
        writer.requeue_at(time);
    }
    if status.observed_generation != set.status().observed_generation
        && let Some(warning) =
            replica_limit::warning(set.spec().replicas.try_into().unwrap_or(0), "spec.replicas")
    {
        writer.record_event(&set.meta, warning);
    }
    let (outcome, reason) = match &step {
        None => (Ok(()), ""),
        Some(Step::Create(count)) => {
            let pod = Template::of(&set)?.pod(&set.meta);
            let writer = &writer.because(reasons::for_scaling(&set, status.replicas));
            (create_pods(writer, &set.meta, repeat_n(pod, *count)).await, "FailedCreate")
        }
        Some(Step::Delete(pods)) => {
            let why = reasons::for_scaling(&set, status.replicas);
            let reasoned = pods.iter().map(|(pod, choice)| {
                (&pod.meta, choice.map_or(why.clone(), |it| format!("{why}; chosen as {it}")))
            });
            (delete_pods(writer, &set.meta, reasoned).await, "FailedDelete")
        }
    };
    let failure: Option<RequestError> = match outcome {
        Err(error) if error.is(Failure::NamespaceTerminating) => None,
        Err(error) if error.is_routine() => return Err(error.into()),
        Err(error) => Some(error),
        // The pods' watch events trigger the next reconcile, which writes the status.
        Ok(()) if step.is_some() && is_last_step => return Ok(()),
        Ok(()) => None,
    };
    match &failure {
        Some(error) => {
            status.conditions.set(Condition::new(REPLICA_FAILURE, true, reason, error.message(), now))
        }
        None => status.conditions.remove(REPLICA_FAILURE),
    }
    let may_defer = may_defer && status.conditions == set.status().conditions;
    let [before, after] = [set.status(), &status].map(|it| (it.ready_replicas, it.available_replicas));
    if status != *set.status() && !(may_defer && progress::defers(writer, before, after)) {
        writer.update_status(&set, &status).await?;
    }
    failure.map_or(Ok(()), |error| Err(create_retry::retry(error)))
}
