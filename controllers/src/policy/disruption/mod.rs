//! Works out how many evictions each PodDisruptionBudget allows, and clears `DisruptionTarget` conditions
//! that no deletion followed.
//!
//! The counterpart of KCM's `disruption-controller`. It differs on purpose in these ways:
//!
//! - An entry of `disruptedPods` is removed only once the pod cache is known to have seen its pod.
//! - A pod that replaces an evicted one under the same name counts as soon as it is ready.
//! - A change of an owner's replicas takes effect at once, without waiting for a pod to change.
//! - When a pod's owner has no scale, the condition names the pod and says what to do.
//! - A pod that is terminating or has ended, and whose owner is gone, does not make the total unknown.
//! - An Event is recorded when its cause arises, not on every reconcile.

mod budget;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Kind, Meta, Name, Object, Reader,
    ReconcileRequest, Scale, Setup, Uid, Verb, Writer,
};

use self::budget::{BudgetStatus, DisruptionBudget};
use super::workloads::{ScaleError, Workloads, read_scale};
use crate::events::EventDeduplicator;
use crate::patch::ConditionPatch;
use crate::views::ConditionStatus;
use crate::views::pod::DISRUPTION_TARGET;
use crate::views::pod::Pod;

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("disruption-controller", DisruptionBudgets::new)
        .event_source("controllermanager")
}

#[derive(Default)]
struct DisruptionBudgets {
    budgets: Cache<DisruptionBudget>,
    pods: Cache<Pod>,
    workloads: Workloads,
}

#[derive(Default)]
struct Facts {
    /// The scales of the owners that no cache holds.
    scales: BTreeMap<Uid, Result<Scale, ScaleError>>,
    /// The granted evictions that the pod cache has since caught up with.
    caught_up: BTreeSet<(Name, Timestamp)>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Emit(Meta, Event),
    Write(Arc<Object<DisruptionBudget>>, BudgetStatus),
    /// Sets a pod's `DisruptionTarget` to false.
    ClearDisruptionTarget(Meta, Timestamp),
    RequeueAt(Timestamp),
    Remember(EventDeduplicator),
}

impl DisruptionBudgets {
    fn new(setup: &mut Setup) -> Self {
        setup.requires::<DisruptionBudget>(&[Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::PATCH_STATUS]);
        let budgets = setup.reconciles::<DisruptionBudget>();
        let all = budgets.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            if change.alters(|it| (&it.meta.labels, &it.meta.owners, it.meta.deleted))
                || change.alters(|it| (it.is_ready(), it.is_finished()))
            {
                let selecting =
                    change.sides().flat_map(|it| all.selecting(&it.meta.namespace, &it.meta.labels));
                keys.extend(selecting.map(|budget| budget.meta.key()));
            }
            keys.extend(
                change
                    .new
                    .filter(|pod| plan::disruption_target_since(pod).is_some())
                    .map(|pod| pod.meta.key()),
            );
        });
        let workloads = Workloads {
            deployments: on_rescale(setup, &budgets, |it| it.spec.replicas),
            replica_sets: on_rescale(setup, &budgets, |it| it.spec.replicas),
            replication_controllers: on_rescale(setup, &budgets, |it| it.spec.replicas),
            stateful_sets: on_rescale(setup, &budgets, |it| it.spec.replicas),
        };
        Self { budgets, pods, workloads }
    }

    fn budget(&self, request: &ReconcileRequest) -> Option<Arc<Object<DisruptionBudget>>> {
        self.budgets.at(&request.key).filter(|_| request.key.kind == *self.budgets.resource().kind())
    }

    fn selected(&self, budget: &Object<DisruptionBudget>) -> Vec<Arc<Object<Pod>>> {
        budget.selector().map(|it| self.pods.select(&budget.meta.namespace, it)).unwrap_or_default()
    }
}

/// A new workload is left out, as its pods will trigger their budgets.
fn on_rescale<K: Kind>(
    setup: &mut Setup,
    budgets: &Cache<DisruptionBudget>,
    replicas: fn(&Object<K>) -> i32,
) -> Cache<K> {
    let budgets = budgets.clone();
    setup.watches::<K>(move |change, keys| {
        if let Some(old) = change.old.filter(|_| change.alters(|it| (replicas(it), &it.meta.owners))) {
            let near = budgets.in_namespace(&old.meta.namespace);
            keys.extend(near.iter().filter(|it| it.spec.needs_total()).map(|it| it.meta.key()));
        }
    })
}

impl Controller for DisruptionBudgets {
    type Facts = Facts;
    type Plan = Vec<Step>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Facts, Error> {
        let mut facts = Facts::default();
        let Some(budget) = self.budget(request) else { return Ok(facts) };
        let namespace = &budget.meta.namespace;
        let disrupted_pods = &budget.status.disrupted_pods;
        let is_unclear = |(name, at): (&Name, &Timestamp)| {
            plan::eviction_state(self.pods.get(namespace, name).as_deref(), *at)
                == plan::EvictionState::Unclear
        };
        if disrupted_pods.iter().any(is_unclear) {
            live.catch_up_in(self.pods.resource(), namespace).await?;
            facts.caught_up = disrupted_pods.clone().into_iter().collect();
        }
        let pods = if budget.spec.needs_total() { self.selected(&budget) } else { Vec::new() };
        for owner in pods.iter().filter_map(|pod| pod.meta.controller()) {
            if !facts.scales.contains_key(&owner.uid)
                && self.workloads.top_level_workload(namespace, owner).is_none()
            {
                let scale =
                    read_scale(live, (owner.serving_group(), &owner.kind), namespace, &owner.name).await;
                let failed = scale.as_ref().is_err_and(|error| !error.is_missing());
                facts.scales.insert(owner.uid.clone(), scale);
                if failed {
                    break;
                }
            }
        }
        Ok(facts)
    }

    fn plan(&self, request: &ReconcileRequest, facts: Facts) -> Result<Vec<Step>, Error> {
        if request.key.kind == *self.pods.resource().kind() {
            return Ok(self
                .pods
                .at(&request.key)
                .and_then(|pod| plan::plan_stale_condition(&pod, request.now))
                .into_iter()
                .collect());
        }
        Ok(self.budget(request).map(|budget| self.plan_budget(budget, &facts, request)).unwrap_or_default())
    }

    async fn execute(&self, steps: Vec<Step>, writer: &Writer) -> Result<(), Error> {
        for step in steps {
            match step {
                Step::Emit(about, event) => writer.record_event(&about, event),
                Step::Write(budget, status) => drop(writer.update_status(&budget, &status).await?),
                Step::ClearDisruptionTarget(pod, now) => {
                    let condition = ConditionPatch::new(DISRUPTION_TARGET, ConditionStatus::False)
                        .clear_reason()
                        .last_transition_time(now)
                        .observed_generation(pod.generation);
                    writer
                        .because("it was marked for a disruption that never came")
                        .patch(&pod, ConditionPatch::status_patch(&[condition]).if_unchanged())
                        .await?;
                }
                Step::RequeueAt(time) => writer.requeue_at(time),
                Step::Remember(events) => writer.remember(events),
            }
        }
        Ok(())
    }
}
