//! Counts each pod's end exactly once, wherever the process stops.
//!
//! A pod takes three steps, each only after the one before is stored: its UID enters `status.uncountedTerminatedPods`;
//! its finalizer is removed; its UID leaves that list as a counter rises. The successes of an Indexed Job skip the
//! list, because adding an index to a set twice does no harm.

use std::collections::{BTreeMap, HashSet};

use shoal_actors::{Object, Uid};

use super::BURST;
use super::indexes::Indexes;
use super::pod::{IndexFailures, ended, has_failed, has_succeeded, index, is_terminating, is_tracked};
use super::policy::{FailureAction, action};
use super::view::{Job, JobSpec, JobStatus, UncountedTerminatedPods};
use crate::pods::{PodRef, count, is_active};

/// A Job's pods by state, and its counters including the results that its status does not show yet.
pub struct PodCounts<'a> {
    spec: &'a JobSpec,
    pub active: Vec<&'a PodRef>,
    pub terminating: Vec<&'a PodRef>,
    /// The pods that have the finalizer.
    pub tracked: Vec<&'a PodRef>,
    /// The failed pods that the status does not list yet, including those that the failure policy ignores.
    pub newly_failed: Vec<&'a PodRef>,
    pub succeeded: i32,
    pub failed: i32,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// The last pod of each index that will be retried. It keeps its finalizer until it is replaced, because only its
    /// annotations say how often the index has failed.
    pub awaiting_replacement: BTreeMap<i32, &'a PodRef>,
    uncounted_uids: HashSet<&'a Uid>,
}

/// What to do with the tracked pods that have not ended.
#[derive(Clone, Copy, PartialEq)]
pub enum UnfinishedPods {
    Keep,
    Forget,
    CountAsFailed,
}

impl<'a> PodCounts<'a> {
    pub fn of(job: &'a Object<Job>, pods: &'a [PodRef]) -> Self {
        let (spec, status) = (&job.spec, &job.status);
        let none: (&[Uid], &[Uid]) = (&[], &[]);
        let uncounted = status.uncounted_terminated_pods.as_ref();
        let (succeeded, failed) = uncounted.map_or(none, |it| (&it.succeeded, &it.failed));
        let uncounted_uids: HashSet<_> = succeeded.iter().chain(failed).collect();
        let tracked: Vec<_> = pods.iter().filter(|pod| is_tracked(pod)).collect();
        let unrecorded = tracked
            .iter()
            .copied()
            .filter(|pod| !uncounted_uids.contains(&pod.meta.uid) && has_valid_index(spec, pod));
        let newly_failed: Vec<_> = unrecorded.clone().filter(|pod| has_failed(spec, pod)).collect();
        let new_failures =
            count(newly_failed.iter().filter(|pod| action(spec, pod) != FailureAction::Ignore));
        let new_successes = count(unrecorded.filter(|pod| has_succeeded(pod)));
        let mut counts = Self {
            spec,
            active: pods.iter().filter(|pod| is_active(pod)).collect(),
            terminating: pods.iter().filter(|pod| is_terminating(pod)).collect(),
            succeeded: status.succeeded.saturating_add(count(succeeded)).saturating_add(new_successes),
            failed: status.failed.saturating_add(count(failed)).saturating_add(new_failures),
            completed_indexes: Indexes::default(),
            failed_indexes: Indexes::default(),
            awaiting_replacement: BTreeMap::new(),
            tracked,
            newly_failed,
            uncounted_uids,
        };
        if let Some(limit) = spec.indexes() {
            counts.count_indexes(status, limit);
        }
        counts
    }

    /// An index keeps its first outcome: the API server refuses a status that has it in both sets.
    fn count_indexes(&mut self, status: &JobStatus, limit: i32) {
        let spec = self.spec;
        let failed = Indexes::parse(status.failed_indexes.as_deref().unwrap_or_default(), limit);
        let successes =
            self.tracked.iter().filter(|pod| has_succeeded(pod)).filter_map(|pod| index(spec, pod));
        let completed = Indexes::parse(&status.completed_indexes, limit)
            .with(successes.filter(|it| !failed.contains(*it)));
        if let Some(allowed) = spec.backoff_limit_per_index {
            let open = self.newly_failed.iter().filter_map(|&pod| Some((index(spec, pod)?, pod)));
            let mut open: Vec<_> = open.filter(|(index, _)| !completed.contains(*index)).collect();
            let is_final = |pod: &PodRef| match action(spec, pod) {
                FailureAction::FailIndex => true,
                FailureAction::Ignore => false,
                _ => IndexFailures::before(pod).counted >= allowed,
            };
            self.failed_indexes = failed.with(open.iter().filter(|(_, pod)| is_final(pod)).map(|it| it.0));
            let closed = self.failed_indexes.with(self.active.iter().filter_map(|pod| index(spec, pod)));
            open.retain(|(index, _)| !closed.contains(*index));
            open.sort_by_key(|(_, pod)| (IndexFailures::before(pod).total(), ended(pod)));
            self.awaiting_replacement.extend(open);
        }
        self.succeeded = completed.count();
        self.completed_indexes = completed;
    }

    /// Advances each pod by one of the three steps in `status`, and returns the pods whose finalizer is removed once
    /// that is stored.
    pub fn record(&self, status: &mut JobStatus, unfinished: UnfinishedPods) -> Vec<PodRef> {
        let spec = self.spec;
        let tracked: HashSet<_> = self.tracked.iter().map(|pod| &pod.meta.uid).collect();
        let UncountedTerminatedPods { succeeded, failed } =
            status.uncounted_terminated_pods.get_or_insert_default();
        for (list, counter) in [(&mut *succeeded, &mut status.succeeded), (&mut *failed, &mut status.failed)]
        {
            *counter = counter.saturating_add(count(list.extract_if(.., |uid| !tracked.contains(&*uid))));
        }

        let (mut release, rest): (Vec<_>, Vec<_>) =
            self.tracked.iter().copied().partition(|pod| self.uncounted_uids.contains(&pod.meta.uid));
        let awaits_replacement = |pod: &PodRef| {
            index(spec, pod)
                .and_then(|it| self.awaiting_replacement.get(&it))
                .is_some_and(|it| it.meta.uid == pod.meta.uid)
        };
        let due = rest.into_iter().filter(|pod| {
            unfinished != UnfinishedPods::Keep
                || has_succeeded(pod)
                || (has_failed(spec, pod) && !awaits_replacement(pod))
        });
        for pod in due.take(BURST.saturating_sub(release.len())) {
            release.push(pod);
            if has_succeeded(pod) {
                succeeded.extend(spec.indexes().is_none().then(|| pod.meta.uid.clone()));
            } else if (has_failed(spec, pod) || unfinished == UnfinishedPods::CountAsFailed)
                && has_valid_index(spec, pod)
                && action(spec, pod) != FailureAction::Ignore
            {
                failed.push(pod.meta.uid.clone());
            }
        }

        if spec.indexes().is_some() {
            status.succeeded = self.succeeded;
            status.completed_indexes = self.completed_indexes.to_string();
            status.failed_indexes = spec.backoff_limit_per_index.map(|_| self.failed_indexes.to_string());
        }
        status.active = count(&self.active);
        status.ready = Some(count(self.active.iter().filter(|pod| pod.is_ready())));
        status.terminating = Some(count(&self.terminating));
        release.into_iter().cloned().collect()
    }
}

/// Whether its outcome matters: in an Indexed Job, only if it has one of the indexes.
fn has_valid_index(spec: &JobSpec, pod: &PodRef) -> bool {
    spec.indexes().is_none() || index(spec, pod).is_some()
}
