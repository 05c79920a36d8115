//! Decides what a StatefulSet does next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Backoff, Error, Event, Name, Object, Owner, ReconcileRequest};

use super::StatefulSets;
use super::identity::{self, NAME_LABEL, Ordinal};
use crate::apps::revision::{
    self, HasRevisions, Plan, RevisionHistory, RevisionRef, RevisionWrite, label_of,
};
use crate::features::Features;
use crate::pods::availability::Availability;
use crate::pods::claim::{Membership, claim};
use crate::pods::failed_pod_backoff::FailedPodBackoff;
use crate::pods::replica_limit::MAX_CLUSTER_PODS;
use crate::pods::{PodRef, count, is_active};
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::{Phase, Pod};
use crate::views::stateful_set::{RetentionPolicy, StatefulSet, StatefulStatus};

/// The most pods that one reconcile creates or deletes.
pub(super) const BURST: usize = 500;
const REPLACEMENT_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

type SetRef = Arc<Object<StatefulSet>>;
pub type CachedClaim = Arc<Object<PersistentVolumeClaim>>;

impl HasRevisions for StatefulSet {
    const HASH_LABEL: &str = "controller.kubernetes.io/hash";
    /// Its pods carry the whole name in a label.
    const MAX_NAME_LEN: usize = 63;

    fn update_revision_in_status(set: &Object<Self>) -> Option<&Name> {
        let name = &set.status.update_revision;
        (set.status.observed_generation == set.meta.generation && !name.is_empty()).then_some(name)
    }
}

#[derive(Debug)]
pub struct PodPlan {
    pub set: SetRef,
    pub steps: Steps,
    /// The status before the steps.
    pub status: StatefulStatus,
    pub failed_pod_backoff: FailedPodBackoff,
    pub requeue: Option<Timestamp>,
}

/// In the order of their execution.
#[derive(Debug, Default)]
pub struct Steps {
    pub warnings: Vec<Event>,
    pub revision_writes: Vec<RevisionWrite>,
    /// No pod is deleted unless these succeed. With the wrong owner references, its claims could be wrongly deleted or
    /// kept.
    pub repairs: Vec<Repair>,
    /// Pods that have ended, and are deleted so that their names can be used again.
    pub ended: Vec<PodRef>,
    pub create: Vec<NewPod>,
    /// Running pods, which are deleted only if all of the above succeeds.
    pub delete: Vec<PodRef>,
}

#[derive(Debug, PartialEq)]
pub enum Repair {
    Labels(Ordinal, PodRef),
    /// Creates a claim that a pending pod waits for.
    Claim(Ordinal, NewClaim),
    /// Gives a claim other owners. KCM reports that as an update of the pod, unless the pod is surplus.
    Owners {
        claim: CachedClaim,
        owners: Vec<Owner>,
        pod: Option<Ordinal>,
    },
}

#[derive(Debug, PartialEq)]
pub struct NewClaim {
    /// Which of the templates it is made from.
    pub position: usize,
    pub name: Name,
}

#[derive(Debug, PartialEq)]
pub struct NewPod {
    pub ordinal: Ordinal,
    pub revision: RevisionRef,
    pub claims: Vec<NewClaim>,
}

pub fn plan(
    caches: &StatefulSets,
    set: &SetRef,
    request: &ReconcileRequest,
) -> Result<Plan<StatefulSet, PodPlan>, Error> {
    let membership = |pod: &Object<Pod>| match identity::ordinal(set, &pod.meta) {
        Some(_) => Membership::Member,
        None => Membership::Excluded,
    };
    let (pods, claims) = claim(set, &caches.pods, membership);
    if let Some(claims) = claims {
        return Ok(Plan::Claim(claims));
    }
    let mut availability = Availability::new(set.spec.min_ready_seconds, request.now);
    let mut replica = |pod: &PodRef| {
        let is_available = is_ready(pod) && availability.check(pod);
        Some((identity::ordinal(set, &pod.meta)?, Replica { pod: pod.clone(), is_available }))
    };
    let replicas_by_ordinal: BTreeMap<_, _> = pods.iter().filter_map(&mut replica).collect();
    let mut work = PodPlan {
        set: set.clone(),
        steps: Steps::default(),
        status: status(set, &replicas_by_ordinal, &set.status.current_revision, &set.status.update_revision),
        failed_pod_backoff: FailedPodBackoff::from_memory(request, &set.meta),
        requeue: availability.next_change,
    };
    if set.meta.is_terminating() {
        return Ok(Plan::Pods(Box::new(work)));
    }
    revision::with_history(set, &pods, &caches.revisions, |history| {
        let update = &history.update;
        let current = history.all.iter().find(|it| it.meta.name == set.status.current_revision);
        let current = current.filter(|it| StatefulSet::can_use(&it.meta.name)).unwrap_or(update);
        work.status = status(set, &replicas_by_ordinal, &current.meta.name, &update.meta.name);
        work.steps.revision_writes = revision_writes(set, &history, &pods, current);
        let start = Ordinal::from(set.spec.ordinals.start);
        let wanted = start..start + Ordinal::from(set.spec.replicas.max(0));
        Planner {
            caches,
            set,
            replicas_by_ordinal: &replicas_by_ordinal,
            wanted,
            current,
            update,
            features: caches.gates.of(request),
            now: request.now,
            work: &mut work,
        }
        .run();
        work
    })
}

/// Why a plan deletes `pod`, for `shoal history`.
pub fn deletion_reason(set: &Object<StatefulSet>, pod: &Object<Pod>) -> String {
    let (key, start, replicas) =
        (set.meta.key(), Ordinal::from(set.spec.ordinals.start), set.spec.replicas.max(0));
    let is_wanted = |ordinal: Ordinal| (start..start + Ordinal::from(replicas)).contains(&ordinal);
    match identity::ordinal(set, &pod.meta).is_some_and(is_wanted) {
        false => format!("{key} wants {replicas} from ordinal {start}, and it is not among those"),
        true if pod.is_finished() => "it has ended, and its name is needed for its replacement".into(),
        true => format!("{key} is rolling out another template"),
    }
}

pub(super) struct Replica {
    pub pod: PodRef,
    is_available: bool,
}

impl Replica {
    pub fn is_healthy(&self) -> bool {
        self.is_available && !self.pod.meta.is_terminating()
    }

    pub fn is_of(&self, revision: &Name) -> bool {
        label_of(&self.pod) == Some(revision)
    }
}

fn is_ready(pod: &Pod) -> bool {
    pod.status.phase == Phase::Running && pod.is_ready()
}

fn is_rolling(set: &StatefulSet) -> bool {
    set.spec.update_strategy.kind == "RollingUpdate"
}

fn status(
    set: &SetRef,
    replicas_by_ordinal: &BTreeMap<Ordinal, Replica>,
    current: &Name,
    update: &Name,
) -> StatefulStatus {
    let those =
        |wanted: &dyn Fn(&Replica) -> bool| count(replicas_by_ordinal.values().filter(|it| wanted(it)));
    let of = |revision: &Name| those(&|it| it.is_of(revision) && !it.pod.meta.is_terminating());
    let (replicas, ready_replicas, updated_replicas) =
        (count(replicas_by_ordinal), those(&|it| is_ready(&it.pod)), of(update));
    let is_complete = [replicas, ready_replicas, updated_replicas] == [set.spec.replicas; 3];
    let current = if is_complete { update } else { current };
    StatefulStatus {
        observed_generation: set.meta.generation,
        replicas,
        ready_replicas,
        available_replicas: those(&|it| it.is_available),
        current_replicas: of(current),
        updated_replicas,
        current_revision: current.clone(),
        update_revision: update.clone(),
        collision_count: set.status.collision_count.or(Some(0)),
        conditions: set.status.conditions.clone(),
    }
}

fn revision_writes(
    set: &SetRef,
    history: &RevisionHistory,
    pods: &[PodRef],
    current: &RevisionRef,
) -> Vec<RevisionWrite> {
    let in_use = revision::in_use(pods);
    let unused =
        Vec::from_iter(history.past().filter(|it| *it != current && !in_use.contains(&*it.meta.name)));
    let excess = revision::excess(unused.len(), set.spec.revision_history_limit);
    unused.into_iter().take(excess).cloned().map(RevisionWrite::Delete).chain(history.renumbering()).collect()
}

pub(super) struct Planner<'a> {
    caches: &'a StatefulSets,
    pub set: &'a SetRef,
    pub replicas_by_ordinal: &'a BTreeMap<Ordinal, Replica>,
    /// The ordinals that should have a pod. The range may be huge, so a loop over it must stop soon after the existing
    /// pods.
    pub wanted: Range<Ordinal>,
    pub current: &'a RevisionRef,
    pub update: &'a RevisionRef,
    pub features: Features,
    pub now: Timestamp,
    pub work: &'a mut PodPlan,
}

impl Planner<'_> {
    fn run(&mut self) {
        let (spec, replicas_by_ordinal) = (&self.set.spec, self.replicas_by_ordinal);
        let exceeds_cluster_limit = usize::try_from(spec.replicas).is_ok_and(|it| it > MAX_CLUSTER_PODS);
        if exceeds_cluster_limit {
            let message = format!(
                "{} replicas are more than the {MAX_CLUSTER_PODS} pods that a cluster supports, so pods are created \
                 one at a time; lower spec.replicas",
                spec.replicas
            );
            self.warn("TooManyReplicas", message);
        }
        for (ordinal, replica) in replicas_by_ordinal.range(self.wanted.clone()) {
            self.repair(*ordinal, &replica.pod);
        }
        if self.recreate() {
            return;
        }
        let is_ordered = spec.pod_management_policy != "Parallel" || exceeds_cluster_limit;
        let is_healthy =
            |ordinal: &Ordinal| replicas_by_ordinal.get(ordinal).is_some_and(Replica::is_healthy);
        let mut is_whole = true;
        for ordinal in self.wanted.clone().filter(|it| !is_healthy(it)) {
            match replicas_by_ordinal.get(&ordinal) {
                None => self.create(ordinal),
                Some(replica) if replica.pod.is_finished() => self.delete_finished(&replica.pod),
                Some(replica) if is_ordered => self.warn_if_blocking(ordinal, replica),
                Some(_) => continue,
            }
            is_whole = false;
            if is_ordered {
                return;
            }
            if self.work.steps.create.len() + self.work.steps.ended.len() == BURST {
                break;
            }
        }
        let surplus =
            Vec::from_iter(replicas_by_ordinal.iter().rev().filter(|(it, _)| !self.wanted.contains(it)));
        self.scale_down(&surplus, is_ordered);
        if is_whole && is_rolling(self.set) && (surplus.is_empty() || !is_ordered) {
            self.roll(is_ordered);
        }
    }

    pub fn warn(&mut self, reason: &'static str, message: String) {
        self.work.steps.warnings.push(Event::warning(reason, message));
    }

    /// The lowest ordinal that a rollout updates.
    pub fn partition(&self) -> Ordinal {
        let bound = self.set.spec.update_strategy.rolling_update.as_ref();
        self.wanted.start + bound.map_or(0, |it| it.partition.into())
    }

    /// A pod's claims that exist, and those that do not.
    fn claims(&self, ordinal: Ordinal) -> (Vec<CachedClaim>, Vec<NewClaim>) {
        let (mut found, mut missing) = (Vec::new(), Vec::<NewClaim>::new());
        for (position, name) in identity::claim_names(self.set, ordinal).enumerate() {
            match self.caches.claims.get(&self.set.meta.namespace, &name) {
                // Two templates with the same name share one claim.
                Some(claim) if found.contains(&claim) => {}
                Some(claim) => found.push(claim),
                None if missing.iter().any(|it| it.name == name) => {}
                None => missing.push(NewClaim { position, name }),
            }
        }
        (found, missing)
    }

    pub fn repair(&mut self, ordinal: Ordinal, pod: &PodRef) {
        let is_surplus = !self.wanted.contains(&ordinal);
        let (claims, missing) = self.claims(ordinal);
        for claim in claims {
            if let Some(owners) = identity::desired_owners(self.set, &claim.meta, &pod.meta, is_surplus) {
                self.warn_of_other_controller(&claim, &pod.meta.name);
                self.work.steps.repairs.push(Repair::Owners {
                    claim,
                    owners,
                    pod: (!is_surplus).then_some(ordinal),
                });
            }
        }
        if is_surplus || !is_active(pod) {
            return;
        }
        let repairs = &mut self.work.steps.repairs;
        if pod.status.phase == Phase::Pending {
            repairs.extend(missing.into_iter().map(|claim| Repair::Claim(ordinal, claim)));
        }
        if pod.meta.labels.get(NAME_LABEL) != Some(&pod.meta.name) {
            repairs.push(Repair::Labels(ordinal, pod.clone()));
        }
    }

    fn warn_of_other_controller(&mut self, claim: &CachedClaim, pod: &Name) {
        if identity::has_other_controller(self.set, &claim.meta, pod) {
            let name = &claim.meta.name;
            let message =
                format!("PersistentVolumeClaim {name} has another controller, so it is always retained");
            self.warn("ConflictingController", message);
        }
    }

    fn create(&mut self, ordinal: Ordinal) {
        let (set, name) = (self.set, identity::pod_name(self.set, ordinal));
        if let Some(other) = self.caches.pods.get(&set.meta.namespace, &name) {
            let is_leaving = other.meta.is_terminating()
                || other.meta.controller_key(&set.meta.resource) == Some(set.meta.key());
            if !is_leaving {
                let message =
                    format!("Pod {name} is not this StatefulSet's; delete it, or make it match the selector");
                self.warn("PodNameTaken", message);
            }
            return;
        }
        let (found, claims) = self.claims(ordinal);
        // The garbage collector is about to delete the claims of the pod that a scale-down removed, so wait for that.
        let is_owned_by_old_pod =
            |claim: &CachedClaim| claim.meta.owners.iter().any(|it| identity::names_pod(it, &name));
        if set.spec.retention.when_scaled == RetentionPolicy::Delete && found.iter().any(is_owned_by_old_pod)
        {
            return;
        }
        if let Some(claim) = found.iter().find(|it| it.meta.is_terminating()) {
            let cause = format!("pvc {} is being deleted", claim.meta.name);
            return self.warn("FailedCreate", super::execute::failure("create", set, &name, &cause));
        }
        found.iter().for_each(|claim| self.warn_of_other_controller(claim, &name));
        let revision = if self.stays_current(ordinal) { self.current } else { self.update };
        self.work.steps.create.push(NewPod { ordinal, revision: revision.clone(), claims });
    }

    /// Whether a new pod is made from the template of the last complete rollout.
    fn stays_current(&self, ordinal: Ordinal) -> bool {
        if self.set.spec.update_strategy.rolling_update.is_some() || !is_rolling(self.set) {
            return ordinal < self.partition();
        }
        // With no partition, a pod keeps its revision until the rollout has passed all above it.
        let is_behind = |it: &Replica| it.is_of(&self.current.meta.name);
        self.current != self.update
            && self.replicas_by_ordinal.range(ordinal..self.wanted.end).any(|(_, it)| is_behind(it))
    }

    fn delete_finished(&mut self, pod: &PodRef) {
        if !pod.meta.is_terminating()
            && self.work.failed_pod_backoff.try_replace(&pod.meta.name, REPLACEMENT_BACKOFF)
        {
            self.work.steps.ended.push(pod.clone());
        }
    }

    /// Warns that an unready pod blocks the rollout. It may hold the only copy of some data, so only a person may
    /// decide to replace it.
    fn warn_if_blocking(&mut self, ordinal: Ordinal, replica: &Replica) {
        let (pod, update) = (&replica.pod, &self.update.meta.name);
        let is_due = is_rolling(self.set) && ordinal >= self.partition() && !replica.is_of(update);
        if is_due && !is_ready(pod) && !pod.meta.is_terminating() {
            let name = &pod.meta.name;
            let message = format!(
                "Pod {name} is of an outdated revision, and is replaced only once it is ready; if it cannot \
                 become ready, delete pod {name} to go on to revision {update}"
            );
            self.warn("RolloutBlocked", message);
        }
    }

    /// Deletes from `surplus`, which has the highest ordinal first.
    fn scale_down(&mut self, surplus: &[(&Ordinal, &Replica)], is_ordered: bool) {
        surplus.iter().for_each(|(ordinal, replica)| self.repair(**ordinal, &replica.pod));
        let mut to_delete = surplus;
        if is_ordered {
            // If two of them are unhealthy, deleting either might destroy the last copy of some data.
            let is_down = |(_, replica): &(_, &Replica)| !replica.is_healthy();
            to_delete = match surplus {
                [top, rest @ ..] if !is_down(top) || !rest.iter().any(is_down) => std::slice::from_ref(top),
                _ => &[],
            };
        }
        let live = to_delete.iter().map(|(_, replica)| &replica.pod).filter(|pod| !pod.meta.is_terminating());
        self.work.steps.delete.extend(live.take(BURST).cloned());
    }
}
