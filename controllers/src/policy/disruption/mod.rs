//! Works out how many evictions each PodDisruptionBudget allows, and clears `DisruptionTarget` conditions
//! that no deletion followed.
//!
//! The counterpart of KCM's `disruption-controller`. It differs on purpose in these ways:
//!
//! - A granted eviction is forgotten only once the cache is known to have seen its pod.
//! - A pod that replaces an evicted one under the same name counts as soon as it is ready.
//! - A change of an owner's replicas takes effect at once, without waiting for a pod to change.
//! - When a pod's owner has no scale, the condition names the pod and the cure.
//! - A pod that is terminating or has ended, and whose owner is gone, does not make the total unknown.
//! - An Event is recorded when its cause arises, not on every pass.

mod budget;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use shoal_actors::{
    Cache, Controller, Definition, Error, Event, Kind, Meta, Name, Object, Pass, Reader, Scale, Setup, Uid,
    Writer,
};

use self::budget::{Budget, BudgetStatus};
use super::workloads::{NoScale, Workloads, read_scale};
use crate::events::EventDeduplicator;
use crate::patch::ConditionPatch;
use crate::views::Truth;
use crate::views::pod::DISRUPTION_TARGET;
use crate::views::pod::Pod;

pub fn definition() -> Definition {
    Definition::new("disruption-controller", Budgets::new).event_source("controllermanager")
}

#[derive(Default)]
struct Budgets {
    budgets: Cache<Budget>,
    pods: Cache<Pod>,
    workloads: Workloads,
}

#[derive(Default)]
struct Facts {
    /// The scales of the owners that no cache holds.
    scales: BTreeMap<Uid, Result<Scale, NoScale>>,
    /// The granted evictions that the pod cache has since caught up with.
    caught_up: BTreeSet<(Name, Timestamp)>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Record(Meta, Event),
    Write(Arc<Object<Budget>>, BudgetStatus),
    /// Sets a pod's `DisruptionTarget` to false.
    Reprieve(Meta, Timestamp),
    Wake(Timestamp),
    Remember(EventDeduplicator),
}

impl Budgets {
    fn new(setup: &mut Setup) -> Self {
        setup.needs::<Budget>(&["update status"]);
        setup.needs::<Pod>(&["patch status"]);
        let budgets = setup.reconciles::<Budget>();
        let all = budgets.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            if change.alters(|it| (&it.meta.labels, &it.meta.owners, it.meta.deleted))
                || change.alters(|it| (it.is_ready(), it.is_finished()))
            {
                let selecting =
                    change.sides().flat_map(|it| all.selecting(&it.meta.namespace, &it.meta.labels));
                keys.extend(selecting.map(|budget| budget.meta.key()));
            }
            keys.extend(change.new.filter(|pod| plan::doomed_since(pod).is_some()).map(|pod| pod.meta.key()));
        });
        let workloads = Workloads {
            deployments: on_rescale(setup, &budgets, |it| it.spec.replicas),
            replica_sets: on_rescale(setup, &budgets, |it| it.spec.replicas),
            replication_controllers: on_rescale(setup, &budgets, |it| it.spec.replicas),
            stateful_sets: on_rescale(setup, &budgets, |it| it.spec.replicas),
        };
        Self { budgets, pods, workloads }
    }

    fn budget(&self, pass: &Pass) -> Option<Arc<Object<Budget>>> {
        self.budgets.at(&pass.key).filter(|_| pass.key.kind == *self.budgets.resource().kind())
    }

    fn selected(&self, budget: &Object<Budget>) -> Vec<Arc<Object<Pod>>> {
        budget.selector().map(|it| self.pods.select(&budget.meta.namespace, it)).unwrap_or_default()
    }
}

/// A new workload is left out, as its pods will trigger their budgets.
fn on_rescale<K: Kind>(
    setup: &mut Setup,
    budgets: &Cache<Budget>,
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

impl Controller for Budgets {
    type Facts = Facts;
    type Plan = Vec<Step>;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<Facts, Error> {
        let mut facts = Facts::default();
        let Some(budget) = self.budget(pass) else { return Ok(facts) };
        let namespace = &budget.meta.namespace;
        let grants = &budget.status.disrupted_pods;
        let is_unclear = |(name, at): (&Name, &Timestamp)| {
            plan::outcome(self.pods.get(namespace, name).as_deref(), *at) == plan::Outcome::Unclear
        };
        if grants.iter().any(is_unclear) {
            live.catch_up_in(self.pods.resource(), namespace).await?;
            facts.caught_up = grants.clone().into_iter().collect();
        }
        let pods = if budget.spec.needs_total() { self.selected(&budget) } else { Vec::new() };
        for owner in pods.iter().filter_map(|pod| pod.meta.controller()) {
            if !facts.scales.contains_key(&owner.uid) && self.workloads.behind(namespace, owner).is_none() {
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

    fn plan(&self, pass: &Pass, facts: Facts) -> Result<Vec<Step>, Error> {
        if pass.key.kind == *self.pods.resource().kind() {
            return Ok(self
                .pods
                .at(&pass.key)
                .and_then(|pod| plan::reprieve(&pod, pass.now))
                .into_iter()
                .collect());
        }
        Ok(self.budget(pass).map(|budget| self.plan_budget(budget, &facts, pass)).unwrap_or_default())
    }

    async fn execute(&self, steps: Vec<Step>, writer: &Writer) -> Result<(), Error> {
        for step in steps {
            match step {
                Step::Record(about, event) => writer.record(&about, event),
                Step::Write(budget, status) => drop(writer.update_status(&budget, &status).await?),
                Step::Reprieve(pod, now) => {
                    let condition = ConditionPatch::new(DISRUPTION_TARGET, Truth::False)
                        .clear_reason()
                        .last_transition_time(now)
                        .observed_generation(pod.generation);
                    writer.patch(&pod, ConditionPatch::status_patch(&[condition]).if_unchanged()).await?;
                }
                Step::Wake(time) => writer.requeue_at(time),
                Step::Remember(events) => writer.remember(events),
            }
        }
        Ok(())
    }
}
