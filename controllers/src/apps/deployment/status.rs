//! Computes a Deployment's status and conditions.

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Cache, Meta, Name, Object};

use super::history::{REVISION, REVISION_HISTORY, ReplicaSetHistory, number};
use super::sizes::RolloutBounds;
use crate::apps::progress;
use crate::condition::{Condition, Conditions};
use crate::features::{Features, Gate};
use crate::pods::availability::Availability;
use crate::pods::{PodRef, count, is_active};
use crate::views::deployment::{CREATE_ERROR, Deployment, DeploymentStatus, PROGRESSING};
use crate::views::pod::Pod;
use crate::views::replica_set::{REPLICA_FAILURE, SetStatus};

const AVAILABLE: &str = "Available";
const COMPLETE: &str = "NewReplicaSetAvailable";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";
const PAUSED: &str = "DeploymentPaused";

#[derive(Debug)]
pub struct StatusUpdate {
    pub status: DeploymentStatus,
    /// The new value of the Deployment's revision annotation, if that must change.
    pub revision: Option<i64>,
    /// Whether it has exactly its pods, all current and available.
    pub is_complete: bool,
    /// Whether the write only reports progress, so that status coalescing may delay it.
    pub may_defer: bool,
    /// When the progress deadline ends.
    pub requeue: Option<Timestamp>,
    pub now: Timestamp,
}

/// The status after a reconcile that created the set `created` and left all sets wanting `wanted` pods in total.
pub fn report(
    deployment: &Object<Deployment>,
    history: &ReplicaSetHistory,
    pods: &Cache<Pod>,
    created: Option<&Name>,
    wanted: i64,
    features: Features,
    now: Timestamp,
) -> StatusUpdate {
    let (before, bounds) = (&deployment.status, RolloutBounds::of(&deployment.spec));
    let sum =
        |part: fn(&SetStatus) -> i32| history.all().map(|set| part(&set.status)).fold(0, i32::saturating_add);
    let available = sum(|it| it.available_replicas);
    let mut status = DeploymentStatus {
        observed_generation: deployment.meta.generation,
        replicas: sum(|it| it.replicas),
        updated_replicas: history.current.as_ref().map_or(0, |set| set.status.replicas),
        ready_replicas: sum(|it| it.ready_replicas),
        available_replicas: available,
        unavailable_replicas: (wanted - i64::from(available)).max(0).try_into().unwrap_or(i32::MAX),
        terminating_replicas: terminating(history)
            .filter(|_| features.has(Gate::DeploymentReplicaSetTerminatingReplicas)),
        ..before.clone()
    };
    status.conditions.set(if i64::from(available) >= bounds.min_available {
        condition(AVAILABLE, true, "MinimumReplicasAvailable", "Deployment has minimum availability.", now)
    } else {
        let message = "Deployment does not have minimum availability.";
        condition(AVAILABLE, false, "MinimumReplicasUnavailable", message, now)
    });

    let current = created.or(history.current.as_ref().map(|set| &set.meta.name));
    let is_live = !deployment.meta.is_terminating();
    let revision = (is_live && current.is_some()).then(|| history.current_revision());
    let revision = revision.filter(|due| number(&deployment.meta, REVISION) != Some(*due));
    let is_complete = [status.replicas, status.updated_replicas, available] == [deployment.spec.replicas; 3];
    let mut requeue = None;
    match deadline(deployment) {
        _ if !is_live => {}
        None => status.conditions.remove(PROGRESSING),
        Some(deadline) => {
            note_pause(&mut status.conditions, deployment.spec.paused, now);
            if !deployment.spec.paused {
                let begins = created.is_some() || revision.is_some();
                let progress =
                    ProgressCheck { deployment, history, pods, current, begins, is_complete, deadline, now };
                requeue = progress.note(&mut status);
            }
        }
    }
    if is_live && !deployment.spec.paused {
        copy_failure(&mut status.conditions, history);
    }

    let (old, new) = (&before.conditions, &status.conditions);
    let may_defer = !is_complete
        && old.holds(AVAILABLE) == new.holds(AVAILABLE)
        && old.get(REPLICA_FAILURE) == new.get(REPLICA_FAILURE)
        && new.get(PROGRESSING).is_none_or(Condition::holds)
        && !history.current.as_ref().is_some_and(|set| progress::are_stuck(&active_pods(pods, &set.meta)));
    StatusUpdate { status, revision, is_complete, may_defer, requeue, now }
}

/// The sum over all sets, unless one has reported its status without a count.
fn terminating(history: &ReplicaSetHistory) -> Option<i32> {
    history.all().map(|set| &set.status).try_fold(0_i32, |sum, status| {
        Some(
            sum.saturating_add(
                status.terminating_replicas.or((status.observed_generation == 0).then_some(0))?,
            ),
        )
    })
}

fn active_pods(pods: &Cache<Pod>, set: &Meta) -> Vec<PodRef> {
    pods.controlled_by(set).into_iter().filter(|pod| is_active(pod)).collect()
}

/// The status of a Deployment whose new ReplicaSet was refused.
pub fn after_refusal(deployment: &Deployment, message: &str, now: Timestamp) -> DeploymentStatus {
    let mut status = deployment.status.clone();
    if deadline(deployment).is_some() {
        status.conditions.set(condition(PROGRESSING, false, CREATE_ERROR, message, now));
    }
    status
}

fn deadline(deployment: &Deployment) -> Option<SignedDuration> {
    let seconds = deployment.spec.progress_deadline_seconds.filter(|seconds| *seconds != i32::MAX)?;
    Some(SignedDuration::from_secs(seconds.into()))
}

fn condition(kind: &str, holds: bool, reason: &str, message: &str, now: Timestamp) -> Condition {
    let condition = Condition::new(kind, holds, reason, message, now);
    Condition { last_update_time: condition.last_transition_time, ..condition }
}

/// The time of a pause must not count against the deadline.
fn note_pause(conditions: &mut Conditions, is_paused: bool, now: Timestamp) {
    let has_reason = |reason| conditions.get(PROGRESSING).is_some_and(|it| it.has_reason(reason));
    if has_reason(TIMED_OUT) || has_reason(PAUSED) == is_paused {
        return;
    }
    let (reason, message) = if is_paused {
        (PAUSED, "Deployment is paused")
    } else {
        ("DeploymentResumed", "Deployment is resumed")
    };
    conditions
        .set(Condition { status: "Unknown".into(), ..condition(PROGRESSING, false, reason, message, now) });
}

fn copy_failure(conditions: &mut Conditions, history: &ReplicaSetHistory) {
    match history
        .current
        .iter()
        .chain(&history.old)
        .find_map(|set| set.status.conditions.get(REPLICA_FAILURE))
    {
        Some(it) => conditions.set(Condition { last_update_time: it.last_transition_time, ..it.clone() }),
        None => conditions.remove(REPLICA_FAILURE),
    }
}

struct ProgressCheck<'a> {
    deployment: &'a Object<Deployment>,
    history: &'a ReplicaSetHistory,
    pods: &'a Cache<Pod>,
    current: Option<&'a Name>,
    /// Whether this is the first status for the current ReplicaSet.
    begins: bool,
    is_complete: bool,
    deadline: SignedDuration,
    now: Timestamp,
}

impl ProgressCheck<'_> {
    /// Brings the `Progressing` condition up to date, and returns when it will time out.
    fn note(&self, status: &mut DeploymentStatus) -> Option<Timestamp> {
        // A first status that was written late is compared with the last rollout's, in which all pods were updated.
        let has_advanced =
            self.begins && status.updated_replicas > 0 || has_advanced(&self.deployment.status, status);
        let is_uniform = status.replicas == status.updated_replicas;
        let conditions = &mut status.conditions;
        if let Some(initial_condition) = self.initial_condition(conditions) {
            conditions.replace_last(initial_condition);
        }
        let has_reason = |conditions: &Conditions, reason| {
            conditions.get(PROGRESSING).is_some_and(|it| it.has_reason(reason))
        };
        // Once a rollout is complete, later changes of its pods do not affect this condition.
        if is_uniform && has_reason(conditions, COMPLETE) {
            return None;
        }
        if self.is_complete {
            conditions.set(self.progressing_condition(true, COMPLETE, "has successfully progressed"));
        } else if has_advanced {
            conditions.replace_last(self.advancing());
        }
        if has_reason(conditions, COMPLETE) || has_reason(conditions, TIMED_OUT) {
            return None;
        }
        // The stored time is cut to whole seconds, so the deadline may end up to a second later.
        let since = conditions.get(PROGRESSING)?.last_update_time?;
        let end = since.checked_add(self.deadline + SignedDuration::from_secs(1)).ok()?;
        if end > self.now {
            return Some(end);
        }
        // The write of that status triggers this key. If it never comes, the deadline counts all the same.
        let overdue = end.checked_add(progress::MAX_DELAY * 2).ok()?;
        if overdue > self.now && self.has_unreported_progress() {
            return Some(overdue);
        }
        conditions.set(self.progressing_condition(false, TIMED_OUT, "has timed out progressing"));
        None
    }

    /// Whether the current ReplicaSet has more pods, or more that are ready or available, than its status says. During a
    /// backlog that status is written late.
    fn has_unreported_progress(&self) -> bool {
        self.history.current.as_ref().is_some_and(|set| {
            let active = active_pods(self.pods, &set.meta);
            let mut availability = Availability::new(set.spec.min_ready_seconds, self.now);
            count(&active) > set.status.replicas
                || count(active.iter().filter(|pod| pod.is_ready())) > set.status.ready_replicas
                || count(active.iter().filter(|pod| availability.check(pod))) > set.status.available_replicas
        })
    }

    /// The condition that starts the progress deadline. It is derived from the objects, because the reconcile that
    /// created the set may have failed before it wrote the status.
    fn initial_condition(&self, conditions: &Conditions) -> Option<Condition> {
        let name = self.current?;
        let is_fresh = self.history.current.as_ref().is_none_or(|set| {
            set.meta.created >= self.deployment.meta.created
                && set.meta.annotations.get(REVISION_HISTORY).is_none()
        });
        let (reason, verb) = match conditions.get(PROGRESSING) {
            _ if self.begins && is_fresh => ("NewReplicaSetCreated", "Created"),
            None => ("FoundNewReplicaSet", "Found"),
            Some(_) => return self.begins.then(|| self.advancing()),
        };
        Some(condition(PROGRESSING, true, reason, &format!("{verb} new replica set \"{name}\""), self.now))
    }

    fn advancing(&self) -> Condition {
        self.progressing_condition(true, "ReplicaSetUpdated", "is progressing")
    }

    fn progressing_condition(&self, holds: bool, reason: &str, what: &str) -> Condition {
        let message = match self.current {
            Some(set) => format!("ReplicaSet \"{set}\" {what}."),
            None => format!("Deployment \"{}\" {what}.", self.deployment.meta.name),
        };
        condition(PROGRESSING, holds, reason, &message, self.now)
    }
}

fn has_advanced(before: &DeploymentStatus, after: &DeploymentStatus) -> bool {
    let outdated = |status: &DeploymentStatus| status.replicas.saturating_sub(status.updated_replicas);
    after.updated_replicas > before.updated_replicas
        || after.ready_replicas > before.ready_replicas
        || after.available_replicas > before.available_replicas
        || outdated(after) < outdated(before)
}
