//! Decides what a StatefulSet does next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Backoff, Error, Event, Name, Object, Owner, Pass};

use super::StatefulSets;
use super::identity::{self, NAME_LABEL, Ordinal};
use crate::apps::revision::{self, Chore, History, Plan, RevisionRef, Versioned, label_of};
use crate::pods::availability::Availability;
use crate::pods::claim::{Interest, claim};
use crate::pods::flood::MOST_PODS;
use crate::pods::strikes::Strikes;
use crate::pods::{PodRef, count, is_active};
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::{Phase, Pod};
use crate::views::stateful_set::{Fate, StatefulSet, StatefulStatus};

/// The most pods that one pass creates or deletes.
const BURST: usize = 500;
const REPLACEMENT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

type SetRef = Arc<Object<StatefulSet>>;
pub type ClaimRef = Arc<Object<PersistentVolumeClaim>>;

impl Versioned for StatefulSet {
    const HASH_LABEL: &str = "controller.kubernetes.io/hash";
    /// Its pods carry the whole name in a label.
    const LONGEST_NAME: usize = 63;

    fn vouched(set: &Object<Self>) -> Option<&Name> {
        let name = &set.status.update_revision;
        (set.status.observed_generation == set.meta.generation && !name.is_empty()).then_some(name)
    }
}

#[derive(Debug)]
pub struct Work {
    pub set: SetRef,
    pub steps: Steps,
    /// The status before the steps.
    pub status: StatefulStatus,
    pub strikes: Strikes,
    pub wake: Option<Timestamp>,
}

/// In the order of their execution.
#[derive(Debug, Default)]
pub struct Steps {
    pub warnings: Vec<Event>,
    pub chores: Vec<Chore>,
    /// No pod is deleted unless these succeed, as its claims might go with it, or fail to.
    pub mends: Vec<Mend>,
    /// Pods that have ended, to make room for their successors.
    pub ended: Vec<PodRef>,
    pub create: Vec<Birth>,
    /// Live pods, which are given up only if all of the above succeeds.
    pub delete: Vec<PodRef>,
}

#[derive(Debug, PartialEq)]
pub enum Mend {
    Labels(Ordinal, PodRef),
    /// Creates a claim that a pending pod waits for.
    Claim(Ordinal, NewClaim),
    /// Gives a claim other owners. KCM reports that as an update of the pod, unless the pod is surplus.
    Owners {
        claim: ClaimRef,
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
pub struct Birth {
    pub ordinal: Ordinal,
    pub revision: RevisionRef,
    pub claims: Vec<NewClaim>,
}

pub fn plan(caches: &StatefulSets, set: &SetRef, pass: &Pass) -> Result<Plan<StatefulSet, Work>, Error> {
    let interest = |pod: &Object<Pod>| match identity::ordinal(set, &pod.meta) {
        Some(_) => Interest::Member,
        None => Interest::Stranger,
    };
    let (pods, claims) = claim(set, &caches.pods, interest);
    if let Some(claims) = claims {
        return Ok(Plan::Claim(claims));
    }
    let mut availability = Availability::new(set.spec.min_ready_seconds, pass.now);
    let mut member = |pod: &PodRef| {
        let is_available = is_ready(pod) && availability.check(pod);
        Some((identity::ordinal(set, &pod.meta)?, Member { pod: pod.clone(), is_available }))
    };
    let members: BTreeMap<_, _> = pods.iter().filter_map(&mut member).collect();
    let mut work = Work {
        set: set.clone(),
        steps: Steps::default(),
        status: status(set, &members, &set.status.current_revision, &set.status.update_revision),
        strikes: Strikes::recall(pass, &set.meta),
        wake: availability.next_change,
    };
    if set.meta.is_terminating() {
        return Ok(Plan::Work(Box::new(work)));
    }
    revision::with_history(set, &pods, &caches.revisions, |history| {
        let update = &history.update;
        let current = history.all.iter().find(|it| it.meta.name == set.status.current_revision);
        let current = current.filter(|it| StatefulSet::can_use(&it.meta.name)).unwrap_or(update);
        work.status = status(set, &members, &current.meta.name, &update.meta.name);
        work.steps.chores = chores(set, &history, &pods, current);
        let start = Ordinal::from(set.spec.ordinals.start);
        let wanted = start..start + Ordinal::from(set.spec.replicas.max(0));
        Planner { caches, set, members: &members, wanted, current, update, work: &mut work }.run();
        work
    })
}

struct Member {
    pod: PodRef,
    is_available: bool,
}

impl Member {
    fn is_healthy(&self) -> bool {
        self.is_available && !self.pod.meta.is_terminating()
    }

    fn is_of(&self, revision: &Name) -> bool {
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
    members: &BTreeMap<Ordinal, Member>,
    current: &Name,
    update: &Name,
) -> StatefulStatus {
    let those = |wanted: &dyn Fn(&Member) -> bool| count(members.values().filter(|it| wanted(it)));
    let of = |revision: &Name| those(&|it| it.is_of(revision) && !it.pod.meta.is_terminating());
    let (replicas, ready_replicas, updated_replicas) =
        (count(members), those(&|it| is_ready(&it.pod)), of(update));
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
    }
}

fn chores(set: &SetRef, history: &History, pods: &[PodRef], current: &RevisionRef) -> Vec<Chore> {
    let in_use = revision::in_use(pods);
    let unused =
        Vec::from_iter(history.past().filter(|it| *it != current && !in_use.contains(&*it.meta.name)));
    let excess = revision::excess(unused.len(), set.spec.revision_history_limit);
    unused.into_iter().take(excess).cloned().map(Chore::Delete).chain(history.promotion()).collect()
}

struct Planner<'a> {
    caches: &'a StatefulSets,
    set: &'a SetRef,
    members: &'a BTreeMap<Ordinal, Member>,
    /// This may be vast, so a walk over it must stop soon after it passes the members.
    wanted: Range<Ordinal>,
    current: &'a RevisionRef,
    update: &'a RevisionRef,
    work: &'a mut Work,
}

impl Planner<'_> {
    fn run(&mut self) {
        let (spec, members) = (&self.set.spec, self.members);
        let is_absurd = usize::try_from(spec.replicas).is_ok_and(|it| it > MOST_PODS);
        if is_absurd {
            let message = format!(
                "{} replicas are more than the {MOST_PODS} pods that a cluster supports, so pods are created \
                 one at a time; lower spec.replicas",
                spec.replicas
            );
            self.warn("TooManyReplicas", message);
        }
        for (ordinal, member) in members.range(self.wanted.clone()) {
            self.mend(*ordinal, &member.pod);
        }
        let is_ordered = spec.pod_management_policy != "Parallel" || is_absurd;
        let is_healthy = |ordinal: &Ordinal| members.get(ordinal).is_some_and(Member::is_healthy);
        let mut is_whole = true;
        for ordinal in self.wanted.clone().filter(|it| !is_healthy(it)) {
            match members.get(&ordinal) {
                None => self.create(ordinal),
                Some(member) if member.pod.is_finished() => self.clear(&member.pod),
                Some(member) if is_ordered => self.explain_wait(ordinal, member),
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
        let surplus = Vec::from_iter(members.iter().rev().filter(|(it, _)| !self.wanted.contains(it)));
        self.shed(&surplus, is_ordered);
        if is_whole && is_rolling(self.set) && (surplus.is_empty() || !is_ordered) {
            self.roll();
        }
    }

    fn warn(&mut self, reason: &'static str, message: String) {
        self.work.steps.warnings.push(Event::warning(reason, message));
    }

    /// The first ordinal that a rollout reaches.
    fn partition(&self) -> Ordinal {
        let bound = self.set.spec.update_strategy.rolling_update.as_ref();
        self.wanted.start + bound.map_or(0, |it| it.partition.into())
    }

    /// A pod's claims that exist, and those that do not.
    fn claims(&self, ordinal: Ordinal) -> (Vec<ClaimRef>, Vec<NewClaim>) {
        let (mut found, mut missing) = (Vec::new(), Vec::<NewClaim>::new());
        for (position, name) in identity::claim_names(self.set, ordinal).enumerate() {
            match self.caches.claims.get(&self.set.meta.namespace, &name) {
                // Two templates may share a name, and then a claim.
                Some(claim) if found.contains(&claim) => {}
                Some(claim) => found.push(claim),
                None if missing.iter().any(|it| it.name == name) => {}
                None => missing.push(NewClaim { position, name }),
            }
        }
        (found, missing)
    }

    fn mend(&mut self, ordinal: Ordinal, pod: &PodRef) {
        let is_surplus = !self.wanted.contains(&ordinal);
        let (claims, missing) = self.claims(ordinal);
        for claim in claims {
            if let Some(owners) = identity::due_owners(self.set, &claim.meta, &pod.meta, is_surplus) {
                self.warn_if_contested(&claim, &pod.meta.name);
                self.work.steps.mends.push(Mend::Owners {
                    claim,
                    owners,
                    pod: (!is_surplus).then_some(ordinal),
                });
            }
        }
        if is_surplus || !is_active(pod) {
            return;
        }
        let mends = &mut self.work.steps.mends;
        if pod.status.phase == Phase::Pending {
            mends.extend(missing.into_iter().map(|claim| Mend::Claim(ordinal, claim)));
        }
        if pod.meta.labels.get(NAME_LABEL) != Some(&pod.meta.name) {
            mends.push(Mend::Labels(ordinal, pod.clone()));
        }
    }

    fn warn_if_contested(&mut self, claim: &ClaimRef, pod: &Name) {
        if identity::is_contested(self.set, &claim.meta, pod) {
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
        // The collector is about to delete the claims of a pod that a scale-down removed.
        let is_doomed = |claim: &ClaimRef| claim.meta.owners.iter().any(|it| identity::names_pod(it, &name));
        if set.spec.retention.when_scaled == Fate::Delete && found.iter().any(is_doomed) {
            return;
        }
        if let Some(claim) = found.iter().find(|it| it.meta.is_terminating()) {
            let cause = format!("pvc {} is being deleted", claim.meta.name);
            return self.warn("FailedCreate", super::execute::failure("create", set, &name, &cause));
        }
        found.iter().for_each(|claim| self.warn_if_contested(claim, &name));
        let revision = if self.stays_current(ordinal) { self.current } else { self.update };
        self.work.steps.create.push(Birth { ordinal, revision: revision.clone(), claims });
    }

    /// Whether a new pod is made from the template of the last complete rollout.
    fn stays_current(&self, ordinal: Ordinal) -> bool {
        if self.set.spec.update_strategy.rolling_update.is_some() || !is_rolling(self.set) {
            return ordinal < self.partition();
        }
        // With no partition, a pod keeps its revision until the rollout has passed all above it.
        let is_behind = |it: &Member| it.is_of(&self.current.meta.name);
        self.current != self.update
            && self.members.range(ordinal..self.wanted.end).any(|(_, it)| is_behind(it))
    }

    fn clear(&mut self, pod: &PodRef) {
        if !pod.meta.is_terminating() && self.work.strikes.strike(&pod.meta.name, REPLACEMENT) {
            self.work.steps.ended.push(pod.clone());
        }
    }

    /// A broken pod may hold data that no other has, so only a person may decide to replace it.
    fn explain_wait(&mut self, ordinal: Ordinal, member: &Member) {
        let (pod, update) = (&member.pod, &self.update.meta.name);
        let is_due = is_rolling(self.set) && ordinal >= self.partition() && !member.is_of(update);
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
    fn shed(&mut self, surplus: &[(&Ordinal, &Member)], is_ordered: bool) {
        surplus.iter().for_each(|(ordinal, member)| self.mend(**ordinal, &member.pod));
        let mut doomed = surplus;
        if is_ordered {
            // With two of them down, deleting either might take the last copy of something.
            let is_down = |(_, member): &(_, &Member)| !member.is_healthy();
            doomed = match surplus {
                [top, rest @ ..] if !is_down(top) || !rest.iter().any(is_down) => std::slice::from_ref(top),
                _ => &[],
            };
        }
        let live = doomed.iter().map(|(_, member)| &member.pod).filter(|pod| !pod.meta.is_terminating());
        self.work.steps.delete.extend(live.take(BURST).cloned());
    }

    /// Replaces the highest outdated pod, once all above it are healthy.
    fn roll(&mut self) {
        let reached = self.partition().min(self.wanted.end)..self.wanted.end;
        let mut members = self.members.range(reached).rev().map(|(_, member)| member);
        let next = members.find(|it| !it.is_of(&self.update.meta.name) || !it.is_healthy());
        let outdated = next.filter(|it| !it.is_of(&self.update.meta.name) && !it.pod.meta.is_terminating());
        self.work.steps.delete.extend(outdated.map(|it| it.pod.clone()));
    }
}
