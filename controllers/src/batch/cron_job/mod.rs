//! Makes a Job for each start of a CronJob's schedule.
//!
//! The counterpart of KCM's `cronjob-controller`. It differs on purpose in these ways:
//!
//! - A start at a local time that happens twice runs once.
//! - A Job that the status does not show yet is recognised by its name and annotation, so the concurrency
//!   policy covers it, and its start is not run again if it is deleted first.
//! - An edited schedule does not start a Job for a time before the edit, unless a start was waiting or the key moves
//!   first. KCM starts one at its next sync, whatever causes that.
//! - `@every` counts from the last start even when there is a starting deadline.
//! - A start that is past its deadline, or whose name another Job has, gets a Warning Event.
//! - `TooManyMissedTimes` goes by a count and not an estimate, and only if there is no starting deadline.

mod outlook;
mod plan;
mod schedule;
mod seen_starts;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Event, Failure, Meta, Object, Propagation,
    ReconcileRequest, RequestError, Setup, Verb, Writer,
};

use self::plan::{Inputs, Plan, ScheduledJob};
use self::seen_starts::SeenStarts;
use self::view::{CronJob, CronJobStatus};
use super::job::view::Job;
use crate::events::EventDeduplicator;
use crate::parallel::in_parallel;
use crate::pods::claim::controller_key;

/// The longest back-off. A refusal can end without any watch event, and a Job should not start much later than it must.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// Timers do not notice when the wall clock is set, so a long wait is split into parts of this length.
const MAX_REQUEUE_DELAY: Duration = Duration::from_secs(600);

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("cronjob-controller", CronJobs::new)
}

struct CronJobs {
    crons: Cache<CronJob>,
    jobs: Cache<Job>,
    starts_seen: Arc<Mutex<SeenStarts>>,
    local: TimeZone,
    /// How late Jobs are created.
    skew: Histogram,
}

/// What a reconcile hands to the next one.
#[derive(Debug)]
struct PreviousReconcile {
    cron: Arc<Object<CronJob>>,
    events: EventDeduplicator,
    /// See [`Inputs::edited`].
    edited: Option<Timestamp>,
    /// See [`Plan::is_start_due`].
    was_start_due: bool,
}

impl PreviousReconcile {
    fn edited(&self, cron: &CronJob, now: Timestamp) -> Option<Timestamp> {
        let (old, new) = (&self.cron.spec, &cron.spec);
        let is_same = (&old.schedule, &old.time_zone) == (&new.schedule, &new.time_zone);
        // An edit must not cancel a start that only waits for a running Job, or for a quota.
        let edited = if is_same || self.was_start_due { self.edited } else { Some(now) };
        edited.filter(|_| self.cron.status.last_schedule_time == cron.status.last_schedule_time)
    }
}

impl CronJobs {
    fn new(setup: &mut Setup) -> Self {
        setup.requires::<CronJob>(&[Verb::UPDATE_STATUS]);
        setup.requires::<Job>(&[Verb::CREATE, Verb::DELETE]);
        let starts_seen = Arc::<Mutex<SeenStarts>>::default();
        let seen = starts_seen.clone();
        setup.tracks::<CronJob>(move |change| seen.lock().note_cron_job(&change));
        let seen = starts_seen.clone();
        setup.tracks::<Job>(move |change| seen.lock().note_job(&change));

        let crons = setup.reconciles::<CronJob>();
        let owners = crons.clone();
        let jobs = setup.watches::<Job>(move |change, keys| {
            if change.alters(|job| (&job.meta.owners, job.finished_condition().is_some())) {
                keys.extend(change.sides().filter_map(|job| controller_key(&owners, &job.meta)));
            }
        });
        let (skew, help) = (skew_histogram(), "Time from a scheduled start to the creation of its Job");
        setup.metrics().register("cronjob_controller_job_creation_skew_duration_seconds", help, skew.clone());
        let local = local_zone();
        let zone = local.clone();
        setup.explains::<CronJob>(move |cron, now| outlook::outlook(cron, &zone, now));
        Self { crons, jobs, starts_seen, local, skew }
    }
}

/// The buckets are KCM's, as Kubernetes declares the metric stable.
fn skew_histogram() -> Histogram {
    Histogram::new(exponential_buckets(1.0, 2.0, 10))
}

/// The process's zone. `TZ` works even where the system has no zone data.
fn local_zone() -> TimeZone {
    let named = std::env::var("TZ").ok().and_then(|name| schedule::zone(&name).ok());
    named.or_else(|| TimeZone::try_system().ok()).unwrap_or(TimeZone::UTC)
}

impl Controller for CronJobs {
    type Facts = ();
    type Plan = Option<(Plan, PreviousReconcile)>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(cron) = self.crons.at(&request.key) else { return Ok(None) };
        let memory =
            request.memory::<PreviousReconcile>().filter(|memory| memory.cron.meta.uid == cron.meta.uid);
        let edited = memory.and_then(|memory| memory.edited(&cron, request.now));
        let seen_start = self.starts_seen.lock().latest(&cron.meta.uid);
        let inputs = Inputs { jobs: &self.jobs, seen_start, edited, local: &self.local, now: request.now };
        let mut plan = plan::plan(&cron, &inputs);
        let mut events = EventDeduplicator::default();
        for event in plan.lasting_events {
            events.add(memory.map(|memory| &memory.events), &cron.meta, event);
        }
        plan.lasting_events = events.take_unsent().into_iter().map(|(_, event)| event).collect();
        let memory = PreviousReconcile { cron, events, edited, was_start_due: plan.is_start_due };
        Ok(Some((plan, memory)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((plan, memory)) = plan else { return Ok(()) };
        let Plan { cron, lasting_events, start, mut status, events, expired, requeue, .. } = plan;
        if let Some(time) = requeue {
            writer.requeue_at(time);
            writer.requeue_after(MAX_REQUEUE_DELAY);
        }
        lasting_events.into_iter().for_each(|notice| writer.record_event(&cron.meta, notice));
        writer.remember(memory);

        // Old Jobs are cleared even if the new one is refused: they may be what fills the quota.
        let started = match start {
            Some(start) => run(&cron, &start, &mut status, &self.skew, writer).await,
            None => Ok(()),
        };
        writer.update_status(&cron, &status).await?;
        events.into_iter().for_each(|event| writer.record_event(&cron.meta, event));
        let pruning =
            writer.because(format!("{} has more finished Jobs than its history limit", cron.meta.key()));
        in_parallel(expired.iter().map(|job| delete(&cron.meta, &job.meta, &pruning))).await?;
        started.map_err(|error| error.retry_within(MAX_RETRY_DELAY))
    }
}

/// Carries out a start, and notes in `status` as much as was done.
async fn run(
    cron: &Object<CronJob>,
    start: &ScheduledJob,
    status: &mut CronJobStatus,
    skew: &Histogram,
    writer: &Writer,
) -> Result<(), Error> {
    let body = start.body(cron)?;
    for job in &start.replaces {
        let reason = format!("{} has its next start, and the concurrencyPolicy Replace", cron.meta.key());
        delete(&cron.meta, &job.meta, &writer.because(reason)).await?;
        status.active.retain(|entry| entry.uid != job.meta.uid);
    }
    let job = match writer
        .because(format!("{} was due at {}", cron.meta.key(), start.time))
        .create::<Job>(&cron.meta.namespace, body)
        .await
    {
        Ok(job) => job,
        Err(error) if error.is(Failure::NamespaceTerminating) => return Ok(()),
        Err(error) => {
            if !error.is_routine() {
                let message = format!("Error creating job: {}", error.message());
                writer.record_event(&cron.meta, Event::warning("FailedCreate", message));
            }
            return Err(error.into());
        }
    };
    writer.record_event(
        &cron.meta,
        Event::normal("SuccessfulCreate", format!("Created job {}", job.meta.name)),
    );
    writer.report(|| skew.observe(job.meta.created.duration_since(start.time).as_secs_f64()));
    status.active.push((&job.meta).into());
    status.last_schedule_time = Some(start.time);
    Ok(())
}

async fn delete(cron: &Meta, job: &Meta, writer: &Writer) -> Result<(), RequestError> {
    let outcome = writer.delete(job, Deletion::default().propagate(Propagation::Background)).await;
    match &outcome {
        Ok(true) => {
            writer.record_event(cron, Event::normal("SuccessfulDelete", format!("Deleted job {}", job.name)))
        }
        Err(error) if !error.is_routine() => {
            writer.record_event(
                cron,
                Event::warning("FailedDelete", format!("Deleted job: {}", error.message())),
            );
        }
        _ => {}
    }
    outcome.map(drop)
}
