//! Makes a Job for each start of a CronJob's schedule.
//!
//! The counterpart of KCM's `cronjob-controller`. It differs on purpose in these ways:
//!
//! - A start at a local time that happens twice runs once.
//! - A Job that the status does not show yet is recognised by its name and annotation, so the concurrency
//!   policy covers it, and its start is not run again if it is deleted first.
//! - `@every` counts from the last start even when there is a starting deadline.
//! - A start that is past its deadline, or whose name another Job has, is told in a Warning Event.
//! - `TooManyMissedTimes` goes by a count and not an estimate, and only if there is no starting deadline.

mod plan;
mod schedule;
#[cfg(test)]
mod tests;
mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use shoal_actors::{
    Cache, Controller, Definition, Deletion, Error, Event, Failure, Meta, Object, Pass, Propagation,
    RequestError, Setup, Uid, Writer,
};

use self::plan::{Plan, Start, World, start_of};
use self::view::{CronJob, CronJobStatus};
use super::job::view::Job;
use crate::pods::control::in_parallel;

/// No watch shows the end of a refusal, and a start should not be much later than it must.
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Timers do not follow the wall clock when that is set, so a long wait is taken in parts.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub fn definition() -> Definition {
    Definition::new("cronjob-controller", CronJobs::new)
}

struct CronJobs {
    crons: Cache<CronJob>,
    jobs: Cache<Job>,
    /// The latest start of each CronJob that a Job was seen for. Every replica keeps this, as a short Job
    /// with a TTL can come and go between its maker's death and the key's move.
    witnessed: Arc<Mutex<HashMap<Uid, Timestamp>>>,
    local: TimeZone,
}

/// The notices that the last pass found.
struct Told(Uid, Vec<Event>);

impl CronJobs {
    fn new(setup: &mut Setup) -> Self {
        setup.needs::<CronJob>(&["update status"]);
        setup.needs::<Job>(&["create", "delete"]);
        let witnessed = Arc::<Mutex<HashMap<Uid, Timestamp>>>::default();

        let seen = witnessed.clone();
        let crons = setup.watches::<CronJob>(move |change, keys| {
            keys.extend(change.sides().take(1).map(|cron| cron.meta.key()));
            if let (Some(gone), None) = (change.old, change.new) {
                seen.lock().remove(&gone.meta.uid);
            }
        });
        let (seen, owners) = (witnessed.clone(), crons.clone());
        let jobs = setup.watches::<Job>(move |change, keys| {
            if !change.alters(|job| (&job.meta.owners, job.ending().is_some())) {
                return;
            }
            for job in change.sides().map(|job| &job.meta) {
                let Some(key) = job.controller_key(owners.resource()) else { continue };
                let owner = owners.at(&key).filter(|cron| job.is_controlled_by(&cron.meta));
                if let Some((cron, start)) = owner.zip(start_of(job)) {
                    let mut seen = seen.lock();
                    let latest = seen.entry(cron.meta.uid.clone()).or_insert(start);
                    *latest = start.max(*latest);
                }
                keys.push(key);
            }
        });
        Self { crons, jobs, witnessed, local: local_zone() }
    }
}

/// The process's zone. `TZ` works even where the system has no zone data.
fn local_zone() -> TimeZone {
    let named = std::env::var("TZ").ok().and_then(|name| schedule::zone(&name).ok());
    named.or_else(|| TimeZone::try_system().ok()).unwrap_or(TimeZone::UTC)
}

impl Controller for CronJobs {
    type Facts = ();
    /// With the notices that have not been told yet.
    type Plan = Option<(Plan, Vec<Event>)>;

    fn plan(&self, pass: &Pass, (): ()) -> Result<Self::Plan, Error> {
        Ok(self.crons.at(&pass.key).map(|cron| {
            let witnessed = self.witnessed.lock().get(&cron.meta.uid).copied();
            let plan =
                plan::plan(&cron, &World { jobs: &self.jobs, witnessed, local: &self.local, now: pass.now });
            let told = pass.memory::<Told>().filter(|told| told.0 == cron.meta.uid);
            let news = plan.notices.iter().filter(|it| told.is_none_or(|told| !told.1.contains(it)));
            let news = news.cloned().collect();
            (plan, news)
        }))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((plan, news)) = plan else { return Ok(()) };
        let Plan { cron, notices, start, mut status, events, expired, wake } = plan;
        if let Some(time) = wake {
            writer.requeue_at(time);
            writer.requeue_after(LONGEST_WAIT);
        }
        news.into_iter().for_each(|notice| writer.record(&cron.meta, notice));
        if !notices.is_empty() {
            writer.remember(Told(cron.meta.uid.clone(), notices));
        }

        // Old Jobs are cleared even if the new one is refused: they may be what fills the quota.
        let started = match start {
            Some(start) => run(&cron, &start, &mut status, writer).await,
            None => Ok(()),
        };
        writer.update_status(&cron, &status).await?;
        events.into_iter().for_each(|event| writer.record(&cron.meta, event));
        in_parallel(expired.iter().map(|job| delete(&cron.meta, &job.meta, writer))).await?;
        started.map_err(|error| error.retry_within(LONGEST_RETRY))
    }
}

/// Carries out a start, and notes in `status` as much as was done.
async fn run(
    cron: &Object<CronJob>,
    start: &Start,
    status: &mut CronJobStatus,
    writer: &Writer,
) -> Result<(), Error> {
    let body = start.body(cron)?;
    for job in &start.replaces {
        delete(&cron.meta, &job.meta, writer).await?;
        status.active.retain(|entry| entry.uid != job.meta.uid);
    }
    let job = match writer.create::<Job>(&cron.meta.namespace, body).await {
        Ok(job) => job,
        Err(error) if error.is(Failure::NamespaceTerminating) => return Ok(()),
        Err(error) => {
            if !error.is_routine() {
                let message = format!("Error creating job: {}", error.message());
                writer.record(&cron.meta, Event::warning("FailedCreate", message));
            }
            return Err(error.into());
        }
    };
    writer.record(&cron.meta, Event::normal("SuccessfulCreate", format!("Created job {}", job.meta.name)));
    status.active.push((&job.meta).into());
    status.last_schedule_time = Some(start.time);
    Ok(())
}

async fn delete(cron: &Meta, job: &Meta, writer: &Writer) -> Result<(), RequestError> {
    let outcome = writer.delete(job, Deletion::default().propagate(Propagation::Background)).await;
    match &outcome {
        Ok(true) => {
            writer.record(cron, Event::normal("SuccessfulDelete", format!("Deleted job {}", job.name)))
        }
        Err(error) if !error.is_routine() => {
            writer.record(cron, Event::warning("FailedDelete", format!("Deleted job: {}", error.message())));
        }
        _ => {}
    }
    outcome.map(drop)
}
