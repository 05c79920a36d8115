//! The Job metrics that Kubernetes declares stable, with KCM's names, labels and buckets.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::indexes::Indexes;
use super::outcome::{FAILURE_REASONS, SUCCESS_REASONS};
use super::plan::JobPlan;
use super::view::{COMPLETE, FAILED, Job, JobStatus};

type Labels<const N: usize> = [(&'static str, &'static str); N];

const MODES: [&str; 2] = ["NonIndexed", "Indexed"];
const ACTIONS: [&str; 3] = ["pods_created", "pods_deleted", "tracking"];
/// A finished Job's condition, its `result` label, and the reasons that this controller gives it.
const OUTCOMES: [(&str, &str, &[&str]); 2] =
    [(COMPLETE, "succeeded", &SUCCESS_REASONS), (FAILED, "failed", &FAILURE_REASONS)];

pub struct JobMetrics {
    syncs: Family<Labels<3>, Counter>,
    sync_time: Family<Labels<3>, Histogram>,
    jobs_finished: Family<Labels<3>, Counter>,
    pods_finished: Family<Labels<2>, Counter>,
}

/// What a reconcile is counted as.
pub struct SyncKind {
    action: &'static str,
    mode: &'static str,
}

impl SyncKind {
    pub fn of(plan: &JobPlan) -> Self {
        let [created, deleted, tracking] = ACTIONS;
        let action = match (plan.create.is_empty(), plan.stop.is_empty()) {
            (_, false) => deleted,
            (false, true) => created,
            (true, true) => tracking,
        };
        Self { action, mode: mode(&plan.job) }
    }

    fn labels(&self, is_success: bool) -> Labels<3> {
        let result = if is_success { "success" } else { "error" };
        [("action", self.action), ("completion_mode", self.mode), ("result", result)]
    }
}

impl JobMetrics {
    /// Every series starts at zero, so that a rate sees its first step.
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self {
            syncs: Family::default(),
            sync_time: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.004, 2.0, 15))),
            jobs_finished: Family::default(),
            pods_finished: Family::default(),
        };
        let registry = registry.sub_registry_with_prefix("job_controller");
        registry.register("job_syncs", "Reconciles of unfinished Jobs", metrics.syncs.clone());
        registry.register("job_sync_duration_seconds", "Length of those", metrics.sync_time.clone());
        registry.register("jobs_finished", "Jobs that completed or failed", metrics.jobs_finished.clone());
        registry.register("job_pods_finished", "Pods counted in a status", metrics.pods_finished.clone());
        for mode in MODES {
            for (action, is_success) in ACTIONS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
                let labels = SyncKind { action, mode }.labels(is_success);
                metrics.syncs.get_or_create_owned(&labels);
                metrics.sync_time.get_or_create_owned(&labels);
            }
            for (_, result, reasons) in OUTCOMES {
                metrics.finished_pods(mode, result);
                reasons.iter().for_each(|reason| _ = metrics.finished_jobs(mode, reason, result));
            }
        }
        metrics
    }

    pub fn count_sync(&self, kind: &SyncKind, is_success: bool, took: Duration) {
        let labels = kind.labels(is_success);
        self.syncs.get_or_create(&labels).inc();
        self.sync_time.get_or_create(&labels).observe(took.as_secs_f64());
    }

    /// Counts what a stored `status` adds to that of the unfinished `job`.
    pub fn count_status(&self, job: &Job, status: &JobStatus) {
        // An Indexed Job that was scaled down loses the successes of the indexes that it no longer has.
        let kept =
            job.spec.indexes().map(|limit| Indexes::parse(&job.status.completed_indexes, limit).count());
        let counts =
            [(kept.unwrap_or(job.status.succeeded), status.succeeded), (job.status.failed, status.failed)];
        for ((kind, result, reasons), (before, after)) in OUTCOMES.into_iter().zip(counts) {
            self.finished_pods(mode(job), result)
                .inc_by(after.saturating_sub(before).try_into().unwrap_or(0));
            if let Some(condition) = status.conditions.get(kind).filter(|it| it.holds()) {
                // Whoever may write the status can choose the reason, so only known ones become labels.
                let reason = reasons.iter().find(|it| condition.reason.as_deref() == Some(**it));
                self.finished_jobs(mode(job), reason.unwrap_or(&""), result).inc();
            }
        }
    }

    fn finished_pods(&self, mode: &'static str, result: &'static str) -> Counter {
        self.pods_finished.get_or_create_owned(&[("completion_mode", mode), ("result", result)])
    }

    fn finished_jobs(&self, mode: &'static str, reason: &'static str, result: &'static str) -> Counter {
        let labels = [("completion_mode", mode), ("reason", reason), ("result", result)];
        self.jobs_finished.get_or_create_owned(&labels)
    }
}

fn mode(job: &Job) -> &'static str {
    MODES[usize::from(job.spec.indexes().is_some())]
}
