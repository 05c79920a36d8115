//! Counts each pod's end exactly once, wherever the process stops.
//!
//! A pod takes three steps, each only after the one before is stored: its UID enters
//! `status.uncountedTerminatedPods`; it loses its finalizer; its UID leaves that list as a counter rises.
//! The success of an index needs no such care, as it adds to a set.

use std::collections::{BTreeMap, HashSet};

use shoal_actors::{Object, Uid};

use super::BURST;
use super::indexes::Indexes;
use super::pod::{Failures, ended, has_failed, has_succeeded, index, is_terminating, is_tracked};
use super::policy::{Action, action};
use super::view::{Job, JobSpec, JobStatus, Uncounted};
use crate::pods::{PodRef, count, is_active};

/// Where a Job stands, with the ends that its status does not show yet.
pub struct Tally<'a> {
    spec: &'a JobSpec,
    pub active: Vec<&'a PodRef>,
    pub terminating: Vec<&'a PodRef>,
    /// The pods that have the finalizer.
    pub tracked: Vec<&'a PodRef>,
    /// The failed pods that are not on record, also those that the policy ignores.
    pub newly_failed: Vec<&'a PodRef>,
    pub succeeded: i32,
    pub failed: i32,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// For each index that awaits another try, its last pod. That keeps its finalizer until it is
    /// replaced, as it alone knows how often the index has failed.
    pub predecessors: BTreeMap<i32, &'a PodRef>,
    on_record: HashSet<&'a Uid>,
}

/// Which pods to stop tracking although they have not ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Unfinished {
    Keep,
    Forget,
    CountAsFailed,
}

impl<'a> Tally<'a> {
    pub fn of(job: &'a Object<Job>, pods: &'a [PodRef]) -> Self {
        let (spec, status) = (&job.spec, &job.status);
        let none: (&[Uid], &[Uid]) = (&[], &[]);
        let uncounted = status.uncounted_terminated_pods.as_ref();
        let (succeeded, failed) = uncounted.map_or(none, |it| (&it.succeeded, &it.failed));
        let on_record: HashSet<_> = succeeded.iter().chain(failed).collect();
        let tracked: Vec<_> = pods.iter().filter(|pod| is_tracked(pod)).collect();
        let news =
            tracked.iter().copied().filter(|pod| !on_record.contains(&pod.meta.uid) && fits(spec, pod));
        let newly_failed: Vec<_> = news.clone().filter(|pod| has_failed(spec, pod)).collect();
        let new_failures = count(newly_failed.iter().filter(|pod| action(spec, pod) != Action::Ignore));
        let new_successes = count(news.filter(|pod| has_succeeded(pod)));
        let mut tally = Self {
            spec,
            active: pods.iter().filter(|pod| is_active(pod)).collect(),
            terminating: pods.iter().filter(|pod| is_terminating(pod)).collect(),
            succeeded: status.succeeded.saturating_add(count(succeeded)).saturating_add(new_successes),
            failed: status.failed.saturating_add(count(failed)).saturating_add(new_failures),
            completed_indexes: Indexes::default(),
            failed_indexes: Indexes::default(),
            predecessors: BTreeMap::new(),
            tracked,
            newly_failed,
            on_record,
        };
        if let Some(limit) = spec.indexes() {
            tally.count_indexes(status, limit);
        }
        tally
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
                Action::FailIndex => true,
                Action::Ignore => false,
                _ => Failures::before(pod).counted >= allowed,
            };
            self.failed_indexes = failed.with(open.iter().filter(|(_, pod)| is_final(pod)).map(|it| it.0));
            let closed = self.failed_indexes.with(self.active.iter().filter_map(|pod| index(spec, pod)));
            open.retain(|(index, _)| !closed.contains(*index));
            open.sort_by_key(|(_, pod)| (Failures::before(pod).total(), ended(pod)));
            self.predecessors.extend(open);
        }
        self.succeeded = completed.count();
        self.completed_indexes = completed;
    }

    /// Takes every pod one step on in `status`, and returns those that lose their finalizer once that is
    /// stored.
    pub fn record(&self, status: &mut JobStatus, unfinished: Unfinished) -> Vec<PodRef> {
        let spec = self.spec;
        let tracked: HashSet<_> = self.tracked.iter().map(|pod| &pod.meta.uid).collect();
        let Uncounted { succeeded, failed } = status.uncounted_terminated_pods.get_or_insert_default();
        for (list, counter) in [(&mut *succeeded, &mut status.succeeded), (&mut *failed, &mut status.failed)]
        {
            *counter = counter.saturating_add(count(list.extract_if(.., |uid| !tracked.contains(&*uid))));
        }

        let (mut release, rest): (Vec<_>, Vec<_>) =
            self.tracked.iter().copied().partition(|pod| self.on_record.contains(&pod.meta.uid));
        let is_predecessor = |pod: &PodRef| {
            index(spec, pod)
                .and_then(|it| self.predecessors.get(&it))
                .is_some_and(|it| it.meta.uid == pod.meta.uid)
        };
        let due = rest.into_iter().filter(|pod| {
            unfinished != Unfinished::Keep
                || has_succeeded(pod)
                || (has_failed(spec, pod) && !is_predecessor(pod))
        });
        for pod in due.take(BURST.saturating_sub(release.len())) {
            release.push(pod);
            if has_succeeded(pod) {
                succeeded.extend(spec.indexes().is_none().then(|| pod.meta.uid.clone()));
            } else if (has_failed(spec, pod) || unfinished == Unfinished::CountAsFailed)
                && fits(spec, pod)
                && action(spec, pod) != Action::Ignore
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
fn fits(spec: &JobSpec, pod: &PodRef) -> bool {
    spec.indexes().is_none() || index(spec, pod).is_some()
}
