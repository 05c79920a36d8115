//! The starts for which this replica has seen a Job.
//!
//! A short Job with a TTL can be created and deleted after the replica that created it has crashed, and before the key
//! has moved. The next owner would then run that start again. So every replica keeps this record, even one that holds
//! no keys.

use std::collections::HashMap;

use jiff::Timestamp;
use shoal_actors::{Change, Object, Uid};

use super::plan::start_of;
use super::view::CronJob;
use crate::batch::job::view::Job;

/// It has an entry only for each cached CronJob, so a Job that outlives its CronJob leaks no memory.
#[derive(Debug, Default)]
pub struct SeenStarts(HashMap<Uid, Option<Timestamp>>);

impl SeenStarts {
    pub fn note_cron_job(&mut self, change: &Change<'_, Object<CronJob>>) {
        match (change.old, change.new) {
            (None, Some(cron)) => _ = self.0.entry(cron.meta.uid.clone()).or_default(),
            (Some(cron), None) => _ = self.0.remove(&cron.meta.uid),
            _ => {}
        }
    }

    /// A Job is recorded on deletion too, because its first event may have come before its CronJob was cached.
    pub fn note_job(&mut self, change: &Change<'_, Object<Job>>) {
        if !change.alters(|job| &job.meta.owners) {
            return;
        }
        for job in change.sides().map(|job| &job.meta) {
            if let Some(latest) = job.controller().and_then(|owner| self.0.get_mut(&owner.uid)) {
                *latest = start_of(job).max(*latest);
            }
        }
    }

    /// The latest one of a CronJob.
    pub fn latest(&self, cron: &Uid) -> Option<Timestamp> {
        *self.0.get(cron)?
    }
}
