//! A budget's status, from its pods and their owners.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Event, Meta, Object, ReconcileRequest};

use super::budget::{BudgetStatus, DisruptionBudget};
use super::{DisruptionBudgets, Facts, Step};
use crate::condition::Condition;
use crate::condition::whole_seconds;
use crate::events::EventDeduplicator;
use crate::pods::count;
use crate::pods::is_active;
use crate::policy::workloads::ScaleError;
use crate::views::ConditionStatus;
use crate::views::int_or_percent::IntOrPercent;
use crate::views::pod::DISRUPTION_TARGET;
use crate::views::pod::Pod;

/// How long after an eviction was granted, or a pod was marked for disruption, its deletion may come.
const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
/// How often a scale that no watch shows is read again.
const SCALE_POLL: SignedDuration = SignedDuration::from_secs(30);
/// The most pods of one budget that get a Warning for matching several budgets.
const MAX_OVERLAP_EVENTS: usize = 16;

type Pods = [Arc<Object<Pod>>];

/// What the cache shows of an eviction that the API server granted.
#[derive(Debug, PartialEq)]
pub enum EvictionState {
    /// The pod is still there.
    Pending,
    /// It is terminating, or has been replaced.
    Done,
    /// The pod may be gone, or the cache may be so far behind that it will still show it as healthy.
    Unclear,
}

pub fn eviction_state(pod: Option<&Object<Pod>>, granted: Timestamp) -> EvictionState {
    let Some(Meta { created, deleted, grace_seconds, .. }) = pod.map(|pod| &pod.meta) else {
        return EvictionState::Unclear;
    };
    match deleted {
        _ if *created > granted => EvictionState::Done,
        None => EvictionState::Pending,
        // A pod that was deleted before the grant is an earlier one of the same name.
        Some(end) if end.duration_since(granted).as_secs() < grace_seconds.unwrap_or(0) => {
            EvictionState::Unclear
        }
        Some(_) => EvictionState::Done,
    }
}

/// Since when a pod that is not terminating has had `DisruptionTarget`. The kubelet's own is ignored, as it may take
/// any time.
pub fn disruption_target_since(pod: &Object<Pod>) -> Option<Timestamp> {
    let mark = pod.condition(DISRUPTION_TARGET).filter(|it| it.status == ConditionStatus::True)?;
    let is_ending = pod.meta.is_terminating() || pod.is_finished();
    (!is_ending && mark.reason.as_deref() != Some("TerminationByKubelet"))
        .then(|| mark.last_transition_time.unwrap_or_default())
}

pub fn plan_stale_condition(pod: &Object<Pod>, now: Timestamp) -> Option<Step> {
    let stale = later(disruption_target_since(pod)?, DELETION_TIMEOUT);

    Some(if stale <= now {
        Step::ClearDisruptionTarget(pod.meta.clone(), whole_seconds(now))
    } else {
        Step::RequeueAt(stale)
    })
}

fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

enum ExpectedCountError {
    /// A pod appeared after the scales were read, and has triggered another reconcile.
    ScaleNotRead,
    Failed(String),
}

impl DisruptionBudgets {
    pub(super) fn plan_budget(
        &self,
        budget: Arc<Object<DisruptionBudget>>,
        facts: &Facts,
        request: &ReconcileRequest,
    ) -> Vec<Step> {
        let (pods, spec, now) = (self.selected(&budget), &budget.spec, request.now);
        let mut lasting_events = self.lasting_events(&budget, &pods);
        let mut steps = Vec::new();
        let mut status = budget.status.clone();
        let total = match spec.min_available {
            _ if spec.needs_total() => self.total(&pods, facts),
            Some(_) => Ok(count(&pods)),
            None => Ok(0),
        };
        let (reason, message) = match total {
            Err(ExpectedCountError::ScaleNotRead) => return vec![Step::RequeueAt(now)],
            Err(ExpectedCountError::Failed(cause)) => {
                let message = format!("Failed to calculate the number of expected pods: {cause}");
                lasting_events
                    .push((budget.meta.clone(), Event::warning("CalculateExpectedPodCountFailed", message)));
                status.disruptions_allowed = 0;
                ("SyncFailed", cause)
            }
            Ok(total) => {
                self.prune_disrupted_pods(&budget, &mut status, facts, now, &mut lasting_events);
                steps.extend(
                    status
                        .disrupted_pods
                        .values()
                        .min()
                        .map(|at| Step::RequeueAt(later(*at, DELETION_TIMEOUT))),
                );
                let healthy = pods.iter().filter(|pod| {
                    pod.is_ready()
                        && !pod.meta.is_terminating()
                        && !status.disrupted_pods.contains_key(&pod.meta.name)
                });
                status.current_healthy = count(healthy);
                status.desired_healthy = match (spec.max_unavailable, spec.min_available) {
                    (Some(most), _) => total.saturating_sub(most.ceil_of(total)).max(0),
                    (None, least) => least.unwrap_or(IntOrPercent::Int(0)).ceil_of(total),
                };
                let spare = status.current_healthy.saturating_sub(status.desired_healthy);
                status.disruptions_allowed = if total > 0 { spare.max(0) } else { 0 };
                (status.expected_pods, status.observed_generation) = (total, budget.meta.generation);
                (
                    if status.disruptions_allowed > 0 { "SufficientPods" } else { "InsufficientPods" },
                    String::new(),
                )
            }
        };
        let mut condition =
            Condition::new("DisruptionAllowed", status.disruptions_allowed > 0, reason, "", now);
        // This type of condition has a message even when it is empty.
        condition.message = Some(message.into());
        if status.observed_generation != 0 {
            condition.other.insert("observedGeneration".into(), status.observed_generation.into());
        }
        status.conditions.replace_in_place(condition);

        if !facts.scales.is_empty() || reason == "SyncFailed" {
            steps.push(Step::RequeueAt(later(now, SCALE_POLL)));
        }
        let changed = status != budget.status;
        let (previous, mut events) = (request.memory(), EventDeduplicator::default());
        for (object, event) in lasting_events {
            events.add(previous, &object, event);
        }
        let unsent = events.take_unsent();
        // If the status is right already, the replica that held this key before has emitted these Events.
        if previous.is_some() || changed {
            steps.extend(unsent.into_iter().map(|(object, event)| Step::Emit(object, event)));
        }
        steps.push(Step::Remember(events));
        steps.extend(changed.then(|| Step::Write(budget, status)));
        steps
    }

    /// How many pods the owners of these pods want.
    fn total(&self, pods: &Pods, facts: &Facts) -> Result<i32, ExpectedCountError> {
        let mut scales = BTreeMap::new();
        for (pod, owner) in pods.iter().filter_map(|pod| Some((pod, pod.meta.controller()?))) {
            let is_owner_gone = facts.scales.get(&owner.uid).is_some_and(|scale| match scale {
                Ok(scale) => scale.meta.uid != owner.uid,
                Err(error) => error.is_missing(),
            });
            // A pruned ReplicaSet leaves such pods behind. They serve no traffic, and nothing will replace them.
            if is_owner_gone && !is_active(pod) {
                continue;
            }
            let pod = &pod.meta;
            let orphaned = || format!("found no controllers for pod {:?}", pod.name);
            let (uid, replicas) = match (self.workloads.top_level_workload(&pod.namespace, owner), facts.scales.get(&owner.uid)) {
                (Some((workload, replicas)), _) => Ok((workload.uid, replicas)),
                (None, Some(Ok(scale))) if scale.meta.uid == owner.uid => Ok((owner.uid.clone(), scale.wanted)),
                (None, Some(Ok(_))) => Err(orphaned()),
                (None, Some(Err(error))) if error.is_missing() => Err(orphaned()),
                (None, Some(Err(error @ ScaleError::NotScalable(_)))) => Err(format!(
                    "{error}, so the total is unknown: pod {:?} belongs to {} {:?}; leave that pod out of the \
                     selector, or use a whole number in minAvailable",
                    pod.name, owner.kind, owner.name
                )),
                (None, Some(Err(error))) => Err(error.to_string()),
                (None, None) => return Err(ExpectedCountError::ScaleNotRead),
            }
            .map_err(ExpectedCountError::Failed)?;
            scales.insert(uid, replicas);
        }
        Ok(scales.into_values().fold(0, i32::saturating_add))
    }

    /// Removes from `disruptedPods` the evictions that have happened, or that never will.
    fn prune_disrupted_pods(
        &self,
        budget: &Object<DisruptionBudget>,
        status: &mut BudgetStatus,
        facts: &Facts,
        now: Timestamp,
        lasting_events: &mut Vec<(Meta, Event)>,
    ) {
        status.disrupted_pods.retain(|name, granted| {
            let pod = self.pods.get(&budget.meta.namespace, name);
            let awaited = now < later(*granted, DELETION_TIMEOUT);
            match (eviction_state(pod.as_deref(), *granted), pod) {
                (EvictionState::Done, _) => false,
                (EvictionState::Unclear, _) => {
                    awaited && !facts.caught_up.contains(&(name.clone(), *granted))
                }
                (EvictionState::Pending, Some(pod)) if !awaited => {
                    let Meta { namespace, name, .. } = &budget.meta;
                    let message =
                        format!("Pod was expected by PDB {namespace}/{name} to be deleted but it wasn't");
                    lasting_events.push((pod.meta.clone(), Event::warning("NotDeleted", message)));
                    false
                }
                (EvictionState::Pending, _) => true,
            }
        });
    }

    /// The Events about problems with the budget's selector.
    fn lasting_events(&self, budget: &Object<DisruptionBudget>, pods: &Pods) -> Vec<(Meta, Event)> {
        let mut lasting_events = Vec::new();
        if pods.is_empty() {
            lasting_events.push((budget.meta.clone(), Event::normal("NoPods", "No matching pods found")));
        }
        if let Some(pod) = pods.iter().find(|it| budget.spec.needs_total() && it.meta.controller().is_none())
        {
            let message = format!(
                "Pods selected by this PodDisruptionBudget, such as {:?}, have no controller, so the total \
                 leaves them out; to count them, use a whole number in minAvailable",
                pod.meta.name
            );
            lasting_events.push((budget.meta.clone(), Event::warning("UnmanagedPods", message)));
        }
        let mut by_labels = HashMap::new();
        let overlaps = pods.iter().filter_map(|pod| {
            let Meta { namespace, name, labels, .. } = &pod.meta;
            let budgets = by_labels.entry(labels).or_insert_with(|| self.budgets.selecting(namespace, labels));
            let [first, second, ..] = budgets.as_slice() else { return None };
            let message = format!(
                "Pod {namespace:?}/{name:?} matches multiple PodDisruptionBudgets, such as {:?} and {:?}, so it \
                 cannot be evicted",
                first.meta.name, second.meta.name
            );
            Some((pod.meta.clone(), Event::warning("MultiplePodDisruptionBudgets", message)))
        });
        lasting_events.extend(overlaps.take(MAX_OVERLAP_EVENTS));
        lasting_events
    }
}
