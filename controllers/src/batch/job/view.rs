//! Jobs, as the controllers of this area read them.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1 as batch;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Index, Kind, Namespace, Object, Resource, Selector, Terms, Text, Uid, Whole};

use super::policy::{FailureRule, SuccessRule};
use crate::condition::{Condition, Conditions};

pub const COMPLETE: &str = "Complete";
pub const FAILED: &str = "Failed";
pub const SUCCESS_CRITERIA_MET: &str = "SuccessCriteriaMet";
pub const FAILURE_TARGET: &str = "FailureTarget";
pub const SUSPENDED: &str = "Suspended";

/// The Jobs of a namespace that run fewer pods than they could.
pub const SHORT_OF_PODS: Index<Namespace> = Index::new("short of pods");

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Job {
    pub spec: JobSpec,
    pub status: JobStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobSpec {
    pub parallelism: i32,
    /// Unset for a work queue, which is done when one pod has succeeded and all have ended.
    pub completions: Option<i32>,
    pub active_deadline_seconds: Option<i64>,
    pub backoff_limit: i32,
    pub backoff_limit_per_index: Option<i32>,
    pub max_failed_indexes: Option<i32>,
    pub pod_failure_policy: Option<Rules<FailureRule>>,
    pub success_policy: Option<Rules<SuccessRule>>,
    pub suspend: bool,
    pub ttl_seconds_after_finished: Option<i64>,
    pub completion_mode: Option<Text>,
    pod_replacement_policy: Option<Text>,
    managed_by: Option<Text>,
    selector: Selector,
    template: PodTemplate,
}

#[derive(Debug, Deserialize)]
pub struct Rules<R> {
    rules: Option<Box<[R]>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct PodTemplate {
    spec: PodTemplateSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodTemplateSpec {
    restart_policy: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobStatus {
    pub conditions: Conditions,
    pub start_time: Option<Timestamp>,
    pub completion_time: Option<Timestamp>,
    pub active: i32,
    pub ready: Option<i32>,
    pub terminating: Option<i32>,
    pub succeeded: i32,
    pub failed: i32,
    pub completed_indexes: String,
    pub failed_indexes: Option<String>,
    pub uncounted_terminated_pods: Option<UncountedTerminatedPods>,
}

/// Pods that have ended, and that the counters do not include yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UncountedTerminatedPods {
    pub succeeded: Vec<Uid>,
    pub failed: Vec<Uid>,
}

impl<R> Rules<R> {
    /// The rules of a policy that may be unset, each with its position.
    pub fn of(policy: &Option<Self>) -> impl Iterator<Item = (usize, &R)> {
        policy.iter().flat_map(|policy| policy.rules.iter().flatten()).enumerate()
    }
}

impl JobSpec {
    /// How many indexes it has, if it is Indexed.
    pub fn indexes(&self) -> Option<i32> {
        self.completions.filter(|_| self.completion_mode.as_deref() == Some("Indexed"))
    }

    /// Whether a deleted pod is replaced and counted only once it has ended. That is the careful way, so an unknown policy
    /// means it too.
    pub fn awaits_termination(&self) -> bool {
        self.pod_replacement_policy.as_deref().is_some_and(|it| it != "TerminatingOrFailed")
            || self.pod_failure_policy.is_some()
    }

    /// Whether containers that fail are restarted in their pod.
    pub fn restarts_in_place(&self) -> bool {
        self.template.spec.restart_policy == "OnFailure"
    }

    /// Whether `managedBy` leaves it to another controller.
    pub fn is_managed_externally(&self) -> bool {
        self.managed_by.as_deref().is_some_and(|name| name != "kubernetes.io/job-controller")
    }

    /// The most pods that may be active once so many have succeeded.
    pub fn max_active(&self, succeeded: i32) -> i32 {
        let left = self.completions.map_or(i32::MAX, |all| all.saturating_sub(succeeded));
        if self.suspend { 0 } else { left.min(self.parallelism).max(0) }
    }
}

impl Job {
    /// Its `Complete` or `Failed` condition, once it has finished.
    pub fn finished_condition(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|it| it.holds() && (it.kind == COMPLETE || it.kind == FAILED))
    }
}

impl Kind for Job {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<batch::Job>()
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.spec.selector)
    }

    fn index(job: &Object<Self>, terms: &mut Terms) {
        if job.finished_condition().is_none() && job.status.active < job.spec.max_active(job.status.succeeded)
        {
            terms.add(&SHORT_OF_PODS, &job.meta.namespace);
        }
    }
}

impl HasStatus for Job {
    type Status = JobStatus;

    fn status(&self) -> &JobStatus {
        &self.status
    }
}
