//! What an unfinished Job does next.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use shoal_actors::{Event, Object};

use super::BURST;
use super::backoff::{FailureBackoff, retry_time};
use super::counts::{PodCounts, UnfinishedPods};
use super::outcome::{self, condition};
use super::pod::{IndexFailures, NewPod, ended, index, is_tracked};
use super::policy::{FailureAction, action, met_success_rule};
use super::view::{FAILURE_TARGET, Job, JobSpec, JobStatus, SUSPENDED};
use crate::batch::after;
use crate::condition::whole_seconds;
use crate::features::{Features, Gate};
use crate::pods::{PodRef, replica_limit};
use crate::views::pod::Phase;

/// The writes of one reconcile, in the order in which they are made.
#[derive(Debug)]
pub struct JobPlan {
    pub job: Arc<Object<Job>>,
    pub create: Vec<NewPod>,
    /// It does not count the pods of `create`.
    pub status: JobStatus,
    /// Events to emit once `status` is written.
    pub events: Vec<Event>,
    /// The pods whose finalizer is removed once `status`, which records their results, is written.
    pub release: Vec<PodRef>,
    /// Active pods to delete. They lose their finalizer first, so as not to count as failures.
    pub stop: Vec<PodRef>,
    pub requeue: Option<Timestamp>,
    pub failure_backoff: FailureBackoff,
}

pub fn plan(
    job: &Arc<Object<Job>>,
    pods: &[PodRef],
    is_namespace_terminating: bool,
    failure_backoff: Option<&FailureBackoff>,
    features: Features,
    now: Timestamp,
) -> JobPlan {
    let (spec, mut counts) = (&job.spec, PodCounts::of(job, pods));
    if is_namespace_terminating {
        // No replacement can be created in a terminating namespace, and the Job is deleted only after its last pod has
        // gone.
        counts.awaiting_replacement.retain(|_, pod| !pod.meta.is_terminating());
    }
    let mut next = JobPlan {
        job: job.clone(),
        create: Vec::new(),
        status: job.status.clone(),
        events: Vec::new(),
        release: Vec::new(),
        stop: Vec::new(),
        requeue: None,
        failure_backoff: FailureBackoff::of(job, pods, failure_backoff),
    };
    let is_wanted = !job.meta.is_terminating();

    let outcome = outcome::recorded(&job.status).cloned().or_else(|| {
        let deadline = next.start_deadline(now);
        let is_overdue =
            deadline.is_some_and(|deadline| deadline <= now && !succeeded_before(deadline, job, pods));
        let outcome = outcome::evaluate(spec, &counts, is_overdue, now);
        match &outcome {
            Some(outcome) => next.status.conditions.replace_last(outcome.clone()),
            None => next.requeue = deadline,
        }
        outcome
    });
    let unfinished = match &outcome {
        Some(outcome) if outcome.kind == FAILURE_TARGET => UnfinishedPods::CountAsFailed,
        None if is_wanted => UnfinishedPods::Keep,
        _ => UnfinishedPods::Forget,
    };
    next.release = counts.record(&mut next.status, unfinished);

    if let Some(outcome) = outcome {
        let released: HashSet<_> = next.release.iter().map(|pod| &pod.meta.uid).collect();
        let settled = counts.active.iter().filter(|pod| !is_tracked(pod) || released.contains(&pod.meta.uid));
        next.stop = settled.take(BURST).map(|&pod| pod.clone()).collect();
        if counts.tracked.is_empty() && counts.active.is_empty() && counts.terminating.is_empty() {
            next.events.extend(outcome::finish(spec, &mut next.status, &outcome, now));
        }
    } else if is_wanted {
        if spec.suspend && !next.status.conditions.holds(SUSPENDED) {
            next.status.conditions.replace_last(condition(
                SUSPENDED,
                true,
                "JobSuspended",
                "Job suspended",
                now,
            ));
            next.events.push(Event::normal("Suspended", "Job suspended"));
            if features.has(Gate::MutableSchedulingDirectivesForSuspendedJobs) {
                next.status.start_time = None;
            }
        }
        next.scale(spec, &counts, now);
    }
    next
}

/// Whether the Job had met its goal by `deadline`. No controller may have been running at the time.
fn succeeded_before(deadline: Timestamp, job: &Object<Job>, pods: &[PodRef]) -> bool {
    let (late, others): (Vec<_>, Vec<_>) =
        pods.iter().cloned().partition(|pod| pod.is_finished() && ended(pod) >= deadline);
    let counts = PodCounts::of(job, &others);
    met_success_rule(&job.spec, &counts.completed_indexes).is_some()
        || !late.iter().any(|pod| is_tracked(pod)) && outcome::has_completions(&job.spec, &counts)
}

impl JobPlan {
    /// Whether the status only shows progress, so that nothing is lost if it is written later.
    pub fn may_defer(&self) -> bool {
        let (old, new) = (&self.job.status, &self.status);
        self.release.is_empty() && (&old.conditions, old.start_time) == (&new.conditions, new.start_time)
    }

    /// Why the pods of `stop` are deleted, for `shoal history`.
    pub fn stop_reason(&self) -> String {
        let key = self.job.meta.key();
        match outcome::recorded(&self.status) {
            Some(end) if end.kind == FAILURE_TARGET => {
                format!("{key} has failed ({})", end.reason.as_deref().unwrap_or_default())
            }
            Some(_) => format!("{key} has succeeded"),
            None if self.job.spec.suspend => format!("{key} is suspended"),
            None => format!("{key} runs more pods than it needs"),
        }
    }

    /// Sets `startTime`, again if the Job resumes, and returns the Job's deadline.
    fn start_deadline(&mut self, now: Timestamp) -> Option<Timestamp> {
        if self.job.spec.suspend {
            return None;
        }
        if self.status.conditions.holds(SUSPENDED) {
            self.status.conditions.replace_last(condition(
                SUSPENDED,
                false,
                "JobResumed",
                "Job resumed",
                now,
            ));
            self.events.push(Event::normal("Resumed", "Job resumed"));
            self.status.start_time = None;
        }
        let start = self.status.start_time.get_or_insert(whole_seconds(now));
        // Some API servers do not let `startTime` move.
        let resumed = self.status.conditions.get(SUSPENDED).and_then(|it| it.last_transition_time);
        Some(after(resumed.map_or(*start, |at| at.max(*start)), self.job.spec.active_deadline_seconds?))
    }

    fn scale(&mut self, spec: &JobSpec, counts: &PodCounts, now: Timestamp) {
        // Once a pod of a work queue has succeeded, the others finish and none is added.
        let is_draining = spec.completions.is_none() && counts.succeeded > 0 && !spec.suspend;
        let wanted = if is_draining {
            counts.active.len()
        } else {
            spec.max_active(counts.succeeded).try_into().unwrap_or(0)
        };
        self.stop = surplus(spec, &counts.active, wanted);
        if !self.stop.is_empty() {
            return;
        }

        let terminating = if spec.awaits_termination() { &counts.terminating[..] } else { &[] };
        let lacking = wanted.saturating_sub(counts.active.len() + terminating.len()).min(BURST);
        let lacking = lacking.min(replica_limit::room(wanted, counts.active.iter().copied()));
        self.events.extend(replica_limit::warning(wanted, "spec.parallelism").filter(|_| lacking > 0));
        let indexes: Vec<_> = match spec.indexes() {
            None => vec![None; lacking],
            Some(limit) => {
                let running = counts.active.iter().chain(terminating).filter_map(|pod| index(spec, pod));
                let taken = counts.completed_indexes.union(&counts.failed_indexes).with(running);
                taken.missing(limit).take(lacking).map(Some).collect()
            }
        };
        for index in indexes {
            let (failures, due) = match index.and_then(|index| counts.awaiting_replacement.get(&index)) {
                Some(pod) => {
                    let failures =
                        IndexFailures::before(pod).and_one(action(spec, pod) == FailureAction::Ignore);
                    (Some(failures), Some(retry_time(failures.total(), ended(pod))))
                }
                None if spec.backoff_limit_per_index.is_some() => (Some(IndexFailures::default()), None),
                None => (None, self.failure_backoff.retry_time()),
            };
            match due.filter(|due| *due > now) {
                Some(due) => self.requeue = Some(self.requeue.map_or(due, |requeue| requeue.min(due))),
                None => self.create.push(NewPod { index, failures }),
            }
        }
    }
}

/// The pods beyond `wanted`, and those whose index is not the Job's or has a better pod.
fn surplus(spec: &JobSpec, active: &[&PodRef], wanted: usize) -> Vec<PodRef> {
    let mut best_first = active.to_vec();
    best_first.sort_by_cached_key(|pod| {
        let restarts = pod.container_statuses().map(|it| it.restart_count).max();
        // A pod without the finalizer was chosen for deletion by an earlier reconcile, which did not get to delete it.
        let progress = (
            is_tracked(pod),
            pod.spec.node_name.is_some(),
            pod.status.phase == Phase::Running,
            pod.is_ready(),
        );
        (Reverse(progress), pod.ready_since(), restarts, pod.meta.created)
    });
    let (mut kept, mut indexes) = (0, HashSet::new());
    best_first.retain(|pod| {
        let is_useful =
            spec.indexes().is_none() || index(spec, pod).is_some_and(|index| indexes.insert(index));
        kept += usize::from(is_useful);
        !is_useful || kept > wanted
    });
    best_first.into_iter().rev().take(BURST).cloned().collect()
}
