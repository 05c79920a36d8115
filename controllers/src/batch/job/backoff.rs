//! How long a Job waits before it replaces a failed pod.

use std::cmp::Reverse;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Backoff, Object, Uid};

use super::pod::{ended, has_failed, has_succeeded, is_tracked};
use super::view::Job;
use crate::pods::PodRef;

const DELAY: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(600));
/// More failures than this make the delay no longer.
const MAX_FAILURES_KEPT: usize = 7;

/// When to try again after so many failures, of which the last was at `last`.
pub fn retry_time(failures: u32, last: Timestamp) -> Timestamp {
    last.checked_add(DELAY.after(failures)).unwrap_or(Timestamp::MAX)
}

/// The failures since a Job's last success.
///
/// It is rebuilt from the pods at each reconcile, so it survives a handover. The key's memory adds only the pods that
/// have been deleted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FailureBackoff {
    job: Uid,
    last_success: Option<Timestamp>,
    /// The latest first.
    failures: Vec<(Timestamp, Uid)>,
}

impl FailureBackoff {
    pub fn of(job: &Object<Job>, pods: &[PodRef], remembered: Option<&Self>) -> Self {
        let known = remembered.filter(|it| it.job == job.meta.uid).cloned().unwrap_or_default();
        let successes = pods.iter().filter(|pod| has_succeeded(pod)).map(|pod| ended(pod));
        let last_success = successes.max().max(known.last_success);
        // A terminating pod without the finalizer may be one that the controller deleted, which is not a failure.
        let failed = pods.iter().filter(|pod| {
            has_failed(&job.spec, pod)
                && (is_tracked(pod) || !pod.meta.is_terminating())
                && known.failures.iter().all(|(_, uid)| *uid != pod.meta.uid)
        });
        let mut failures: Vec<_> = failed.map(|pod| (ended(pod), pod.meta.uid.clone())).collect();
        failures.extend(known.failures);
        failures.retain(|(at, _)| Some(*at) > last_success);
        failures.sort_by_key(|(at, _)| Reverse(*at));
        failures.truncate(MAX_FAILURES_KEPT);
        failures.shrink_to_fit();
        Self { job: job.meta.uid.clone(), last_success, failures }
    }

    /// When the next pod may be made; `None` if nothing has failed.
    pub fn retry_time(&self) -> Option<Timestamp> {
        let (last, _) = self.failures.first()?;
        Some(retry_time(self.failures.len().try_into().ok()?, *last))
    }
}
