//! What an unfinished Job does next.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use shoal_actors::{Event, Object};

use super::BURST;
use super::backoff::{Streak, retry_time};
use super::pod::{Failures, NewPod, ended, index, is_tracked};
use super::policy::{Action, action, met_success_rule};
use super::tally::{Tally, Unfinished};
use super::verdict::{self, condition};
use super::view::{FAILURE_TARGET, Job, JobSpec, JobStatus, SUSPENDED};
use crate::batch::after;
use crate::condition::whole_seconds;
use crate::pods::{PodRef, flood};
use crate::views::pod::Phase;

/// The writes of one pass, in the order in which they are made.
#[derive(Debug)]
pub struct Progress {
    pub job: Arc<Object<Job>>,
    pub create: Vec<NewPod>,
    /// It does not count the pods of `create`.
    pub status: JobStatus,
    /// They tell of `status`.
    pub events: Vec<Event>,
    /// The pods that lose their finalizer, as `status` has all that it needs of them.
    pub release: Vec<PodRef>,
    /// Active pods to delete. They lose their finalizer first, so as not to count as failures.
    pub stop: Vec<PodRef>,
    pub wake: Option<Timestamp>,
    pub streak: Streak,
}

pub fn plan(
    job: &Arc<Object<Job>>,
    pods: &[PodRef],
    is_namespace_terminating: bool,
    streak: Option<&Streak>,
    now: Timestamp,
) -> Progress {
    let (spec, mut tally) = (&job.spec, Tally::of(job, pods));
    if is_namespace_terminating {
        // No replacement can be made there, and the Job is deleted only after the last pod has gone.
        tally.predecessors.retain(|_, pod| !pod.meta.is_terminating());
    }
    let mut next = Progress {
        job: job.clone(),
        create: Vec::new(),
        status: job.status.clone(),
        events: Vec::new(),
        release: Vec::new(),
        stop: Vec::new(),
        wake: None,
        streak: Streak::of(job, pods, streak),
    };
    let is_wanted = !job.meta.is_terminating();

    let verdict = verdict::recorded(&job.status).cloned().or_else(|| {
        let deadline = next.run_clock(now);
        let is_overdue =
            deadline.is_some_and(|deadline| deadline <= now && !succeeded_before(deadline, job, pods));
        let verdict = verdict::judge(spec, &tally, is_overdue, now);
        match &verdict {
            Some(verdict) => next.status.conditions.renew(verdict.clone()),
            None => next.wake = deadline,
        }
        verdict
    });
    let unfinished = match &verdict {
        Some(verdict) if verdict.kind == FAILURE_TARGET => Unfinished::CountAsFailed,
        None if is_wanted => Unfinished::Keep,
        _ => Unfinished::Forget,
    };
    next.release = tally.record(&mut next.status, unfinished);

    if let Some(verdict) = verdict {
        let released: HashSet<_> = next.release.iter().map(|pod| &pod.meta.uid).collect();
        let settled = tally.active.iter().filter(|pod| !is_tracked(pod) || released.contains(&pod.meta.uid));
        next.stop = settled.take(BURST).map(|&pod| pod.clone()).collect();
        if tally.tracked.is_empty() && tally.active.is_empty() && tally.terminating.is_empty() {
            next.events.extend(verdict::finish(spec, &mut next.status, &verdict, now));
        }
    } else if is_wanted {
        if spec.suspend && !next.status.conditions.holds(SUSPENDED) {
            next.status.conditions.renew(condition(SUSPENDED, true, "JobSuspended", "Job suspended", now));
            next.events.push(Event::normal("Suspended", "Job suspended"));
        }
        next.scale(spec, &tally, now);
    }
    next
}

/// Whether the Job had met its goal by `deadline`. No manager may have been there to see it.
fn succeeded_before(deadline: Timestamp, job: &Object<Job>, pods: &[PodRef]) -> bool {
    let (late, others): (Vec<_>, Vec<_>) =
        pods.iter().cloned().partition(|pod| pod.is_finished() && ended(pod) >= deadline);
    let tally = Tally::of(job, &others);
    met_success_rule(&job.spec, &tally.completed_indexes).is_some()
        || !late.iter().any(|pod| is_tracked(pod)) && verdict::has_completions(&job.spec, &tally)
}

impl Progress {
    /// Whether the status only shows progress, so that nothing is lost if it is written later.
    pub fn may_defer(&self) -> bool {
        let (old, new) = (&self.job.status, &self.status);
        self.release.is_empty() && (&old.conditions, old.start_time) == (&new.conditions, new.start_time)
    }

    /// Starts the Job's clock, anew if it resumes, and returns its deadline.
    fn run_clock(&mut self, now: Timestamp) -> Option<Timestamp> {
        if self.job.spec.suspend {
            return None;
        }
        if self.status.conditions.holds(SUSPENDED) {
            self.status.conditions.renew(condition(SUSPENDED, false, "JobResumed", "Job resumed", now));
            self.events.push(Event::normal("Resumed", "Job resumed"));
            self.status.start_time = None;
        }
        let start = self.status.start_time.get_or_insert(whole_seconds(now));
        // Some API servers do not let `startTime` move.
        let resumed = self.status.conditions.get(SUSPENDED).and_then(|it| it.last_transition_time);
        Some(after(resumed.map_or(*start, |at| at.max(*start)), self.job.spec.active_deadline_seconds?))
    }

    fn scale(&mut self, spec: &JobSpec, tally: &Tally, now: Timestamp) {
        // Once a pod of a work queue has succeeded, the others finish and none is added.
        let is_draining = spec.completions.is_none() && tally.succeeded > 0 && !spec.suspend;
        let wanted =
            if is_draining { tally.active.len() } else { spec.room(tally.succeeded).try_into().unwrap_or(0) };
        self.stop = surplus(spec, &tally.active, wanted);
        if !self.stop.is_empty() {
            return;
        }

        let lingering = if spec.awaits_termination() { &tally.terminating[..] } else { &[] };
        let lacking = wanted.saturating_sub(tally.active.len() + lingering.len()).min(BURST);
        let lacking = lacking.min(flood::room(wanted, tally.active.iter().copied()));
        self.events.extend(flood::warning(wanted, "spec.parallelism").filter(|_| lacking > 0));
        let indexes: Vec<_> = match spec.indexes() {
            None => vec![None; lacking],
            Some(limit) => {
                let running = tally.active.iter().chain(lingering).filter_map(|pod| index(spec, pod));
                let taken = tally.completed_indexes.union(&tally.failed_indexes).with(running);
                taken.missing(limit).take(lacking).map(Some).collect()
            }
        };
        for index in indexes {
            let (failures, due) = match index.and_then(|index| tally.predecessors.get(&index)) {
                Some(pod) => {
                    let failures = Failures::before(pod).and_one(action(spec, pod) == Action::Ignore);
                    (Some(failures), Some(retry_time(failures.total(), ended(pod))))
                }
                None if spec.backoff_limit_per_index.is_some() => (Some(Failures::default()), None),
                None => (None, self.streak.retry_time()),
            };
            match due.filter(|due| *due > now) {
                Some(due) => self.wake = Some(self.wake.map_or(due, |wake| wake.min(due))),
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
        // A pod without the finalizer was already given up, by a pass that did not get to delete it.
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
