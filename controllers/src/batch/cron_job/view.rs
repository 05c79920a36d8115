//! CronJobs.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1 as batch;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shoal_actors::{HasStatus, Kind, Meta, Name, Resource, Text, Uid, Whole};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CronJob {
    pub spec: CronJobSpec,
    pub status: CronJobStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CronJobSpec {
    pub schedule: Text,
    pub time_zone: Option<Text>,
    pub starting_deadline_seconds: Option<i64>,
    pub concurrency_policy: ConcurrencyPolicy,
    pub suspend: bool,
    pub successful_jobs_history_limit: Option<usize>,
    pub failed_jobs_history_limit: Option<usize>,
}

/// What a start does about Jobs that still run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum ConcurrencyPolicy {
    Forbid,
    Replace,
    #[default]
    #[serde(other)]
    Allow,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CronJobStatus {
    pub active: Vec<ActiveJob>,
    pub last_schedule_time: Option<Timestamp>,
    pub last_successful_time: Option<Timestamp>,
}

/// An entry of `status.active`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ActiveJob {
    pub name: Name,
    pub uid: Uid,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl From<&Meta> for ActiveJob {
    fn from(job: &Meta) -> Self {
        let other = [
            ("apiVersion", job.resource.api_version().to_string()),
            ("kind", job.resource.kind().to_string()),
            ("namespace", job.namespace.to_string()),
            ("resourceVersion", job.revision.0.to_string()),
        ];
        let other = other.into_iter().map(|(field, value)| (field.into(), value.into())).collect();
        Self { name: job.name.clone(), uid: job.uid.clone(), other }
    }
}

impl Kind for CronJob {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<batch::CronJob>()
    }
}

impl HasStatus for CronJob {
    type Status = CronJobStatus;

    fn status(&self) -> &CronJobStatus {
        &self.status
    }
}
