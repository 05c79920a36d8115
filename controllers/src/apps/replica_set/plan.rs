//! Decides what a set does next.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use shoal_actors::{Cache, Object};

use crate::apps::progress;
use crate::features::{Features, Gate};
use crate::pods::availability::Availability;
use crate::pods::claim::{Membership, OwnershipChanges, claim};
use crate::pods::ranking::{sort_for_deletion, why_before};
use crate::pods::spread::TopologySpread;
use crate::pods::template::Template;
use crate::pods::{PodRef, count, is_active, replica_limit};
use crate::views::node::Node;
use crate::views::pod::Pod;
use crate::views::replica_set::{PodSet, SetStatus};

/// The most pods that one reconcile creates or deletes.
const BURST: usize = 500;
/// Pods that are older than this do not count towards the back-off.
const FAILURE_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// The back-off after failed pods doubles from one second up to 2 to this power.
const MAX_DOUBLINGS: usize = 6;

#[derive(Debug)]
pub enum Plan<K: PodSet> {
    Claim(OwnershipChanges),
    Scale(Scaling<K>),
}

#[derive(Debug)]
pub struct Scaling<K: PodSet> {
    pub set: Arc<Object<K>>,
    pub step: Option<Step>,
    /// Whether the step brings the set to its size.
    pub is_last_step: bool,
    /// The status before the step.
    pub status: SetStatus,
    /// Whether the status only reports progress, so that status coalescing may delay it.
    pub may_defer: bool,
    pub requeue: Option<Timestamp>,
    pub now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Create(usize),
    /// Each pod with why it was chosen, unless all go.
    Delete(Vec<(PodRef, Option<&'static str>)>),
}

pub fn plan<K: PodSet>(
    set: Arc<Object<K>>,
    sets: &Cache<K>,
    pods: &Cache<Pod>,
    nodes: &Cache<Node>,
    features: Features,
    now: Timestamp,
) -> Plan<K> {
    let membership =
        |pod: &Object<Pod>| if is_active(pod) { Membership::Member } else { Membership::Inactive };
    let (owned, claims) = claim(&set, pods, membership);
    if let Some(claims) = claims {
        return Plan::Claim(claims);
    }
    let (mut active, inactive): (Vec<_>, Vec<_>) = owned.into_iter().partition(|pod| is_active(pod));
    let spec = set.spec();
    let mut availability = Availability::new(spec.min_ready_seconds, now);
    let labels = &spec.template.metadata.labels;
    let is_labeled =
        |pod: &&PodRef| labels.iter().all(|(key, value)| pod.meta.labels.get(key) == Some(value));
    let status = SetStatus {
        replicas: count(&active),
        fully_labeled_replicas: count(active.iter().filter(is_labeled)),
        ready_replicas: count(active.iter().filter(|pod| pod.is_ready())),
        available_replicas: count(active.iter().filter(|pod| availability.check(pod))),
        terminating_replicas: (K::COUNTS_TERMINATING
            && features.has(Gate::DeploymentReplicaSetTerminatingReplicas))
        .then(|| count(inactive.iter().filter(|pod| !pod.is_finished()))),
        observed_generation: set.meta.generation,
        conditions: set.status().conditions.clone(),
    };

    let is_stuck = progress::are_stuck(&active);
    let mut requeue = availability.next_change;
    let wanted = usize::try_from(spec.replicas).unwrap_or(0);
    let gap = wanted.abs_diff(active.len());
    let mut size = gap.min(BURST);
    let step = if gap == 0 || set.meta.is_terminating() {
        None
    } else if wanted > active.len() {
        if let Some((held, until)) = back_off(&active, &inactive, now) {
            size = gap.saturating_sub(held).min(BURST);
            requeue = Some(requeue.map_or(until, |other| other.min(until)));
        }
        size = size.min(replica_limit::room(wanted, &active));
        (size > 0).then_some(Step::Create(size))
    } else {
        let mut spread = None;
        if size < active.len() {
            let sibling_sets = sibling_sets(&set, sets);
            let related = sibling_sets.iter().flat_map(|set| pods.controlled_by(&set.meta));
            let related = Vec::from_iter(related.filter(|pod| is_active(pod)));
            let template = Template::of(&set).unwrap_or(Template(Value::Null));
            sort_for_deletion(
                &mut active,
                &related,
                spread.insert(TopologySpread::new(&template, nodes)),
                now,
            );
        }
        let choice = |pod: &PodRef| Some(why_before(pod, active.get(gap)?, spread.as_ref()?));
        Some(Step::Delete(active[..size].iter().map(|pod| (pod.clone(), choice(pod))).collect()))
    };

    // A Deployment's rollout waits for `availableReplicas`, so a change of it is delayed only if it is a rise and no
    // other ReplicaSet has pods to give up.
    let (before, after) = (set.status().available_replicas, status.available_replicas);
    let is_alone = || sibling_sets(&set, sets).iter().all(|it| *it == set || it.spec().replicas == 0);
    let may_defer = !is_stuck && after < spec.replicas && (after == before || after > before && is_alone());
    let is_draining = status.terminating_replicas > Some(0)
        && status == SetStatus { terminating_replicas: status.terminating_replicas, ..set.status().clone() };
    let may_defer = may_defer || is_draining;
    Plan::Scale(Scaling { set, step, is_last_step: size == gap, status, may_defer, requeue, now })
}

/// The sets that share this one's controller, itself among them.
fn sibling_sets<K: PodSet>(set: &Object<K>, sets: &Cache<K>) -> Vec<Arc<Object<K>>> {
    let Some(owner) = set.meta.controller() else { return Vec::new() };
    let mut parent = set.meta.clone();
    parent.uid = owner.uid.clone();
    sets.controlled_by(&parent)
}

/// How many replacement pods are held back, and until when, because the latest pods ended by themselves.
///
/// It is computed from the ended pods, so it survives a restart. It counts from their creation, so a pod that ran for a
/// while is replaced at once.
fn back_off(active: &[PodRef], inactive: &[PodRef], now: Timestamp) -> Option<(usize, Timestamp)> {
    let last_success = active.iter().filter(|pod| pod.is_ready()).map(|pod| pod.meta.created).max();
    let ended = inactive.iter().filter(|pod| !pod.meta.is_terminating()).map(|pod| pod.meta.created);
    let recent_failures: Vec<_> = ended
        .filter(|made| Some(*made) >= last_success && now.duration_since(*made) < FAILURE_WINDOW)
        .collect();
    // Pods that were created in the same second count as one attempt.
    let tries = BTreeSet::from_iter(&recent_failures);
    let latest = **tries.last()?;
    let delay = SignedDuration::from_secs(1 << (tries.len() - 1).min(MAX_DOUBLINGS));
    let until = latest.checked_add(delay).ok()?;
    (until > now).then_some((recent_failures.len(), until))
}
