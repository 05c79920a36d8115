//! What a CronJob does next.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};
use serde_json::{Value, json};
use shoal_actors::{Cache, Event, Meta, Name, Object};

use super::schedule::{Schedule, zone};
use super::view::{ConcurrencyPolicy, CronJob, CronJobSpec, CronJobStatus};
use crate::batch::after;
use crate::batch::job::view::{COMPLETE, FAILED, Job};

const SCHEDULED: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";

type JobRef = Arc<Object<Job>>;

/// The writes of one reconcile, in the order in which they are made.
#[derive(Debug)]
pub struct Plan {
    pub cron: Arc<Object<CronJob>>,
    /// Events about what keeps it from starting a Job. Each is emitted once, however many reconciles find its cause.
    pub lasting_events: Vec<Event>,
    /// Whether a start is due, even if the concurrency policy holds it back.
    pub is_start_due: bool,
    pub start: Option<ScheduledJob>,
    /// The status without the Job of `start`.
    pub status: CronJobStatus,
    /// Events to emit once `status` is written.
    pub events: Vec<Event>,
    /// The finished Jobs beyond the history limits. They are deleted after `status`, which records their results, is
    /// written.
    pub expired: Vec<JobRef>,
    pub requeue: Option<Timestamp>,
}

/// A Job to create.
#[derive(Debug)]
pub struct ScheduledJob {
    /// The Jobs to delete first.
    pub replaces: Vec<JobRef>,
    pub time: Timestamp,
    offset: Offset,
}

/// What a plan reads beside the CronJob.
pub struct Inputs<'a> {
    pub jobs: &'a Cache<Job>,
    /// The latest start for which this replica has seen a Job, which may be gone.
    pub seen_start: Option<Timestamp>,
    /// When the schedule was edited, if that was after the last start. It does not apply to earlier times.
    pub edited: Option<Timestamp>,
    /// The zone of a schedule that names none.
    pub local: &'a TimeZone,
    pub now: Timestamp,
}

/// The name follows from the scheduled time, so the API server refuses a second Job for the same start.
fn job_name(cron: &str, start: Timestamp) -> Name {
    format!("{cron}-{}", start.as_second() / 60).into()
}

/// The start that a Job was made for, unless someone made it by hand.
pub fn start_of(job: &Meta) -> Option<Timestamp> {
    let start = job.annotations.get(SCHEDULED)?.parse().ok()?;
    (job.name == job_name(&job.controller()?.name, start)).then_some(start)
}

/// The zone that a CronJob names, if it does.
pub fn named_zone(spec: &CronJobSpec) -> Result<Option<TimeZone>, Event> {
    let Some(name) = &spec.time_zone else { return Ok(None) };
    zone(name)
        .map(Some)
        .map_err(|why| Event::warning("UnknownTimeZone", format!("invalid timeZone: {name:?}: {why}")))
}

/// A CronJob's schedule and its first start after `now`, given that the one before was at `last`.
pub fn next_start(
    spec: &CronJobSpec,
    named: Option<&TimeZone>,
    local: &TimeZone,
    last: Timestamp,
    now: Timestamp,
) -> Result<(Schedule, Timestamp), Event> {
    let text = &spec.schedule;
    let schedule = Schedule::parse(text, named.unwrap_or(local), local).map_err(|why| {
        Event::warning("UnparseableSchedule", format!("unparseable schedule: {text:?} : {why}"))
    })?;
    let next = schedule.next(last, now).ok_or_else(|| {
        Event::warning("InvalidSchedule", format!("invalid schedule: {text} : no such time ever comes"))
    })?;
    Ok((schedule, next))
}

pub fn plan(cron: &Arc<Object<CronJob>>, inputs: &Inputs) -> Plan {
    let mut plan = Plan {
        cron: cron.clone(),
        lasting_events: Vec::new(),
        is_start_due: false,
        start: None,
        status: cron.status.clone(),
        events: Vec::new(),
        expired: Vec::new(),
        requeue: None,
    };
    let owned = inputs.jobs.controlled_by(&cron.meta);
    let running = plan.sync_active_jobs(&owned, inputs);
    if !cron.meta.is_terminating() {
        plan.expire(&owned, COMPLETE, cron.spec.successful_jobs_history_limit);
        plan.expire(&owned, FAILED, cron.spec.failed_jobs_history_limit);
        if let Err(event) = plan.schedule(cron, running, inputs) {
            plan.lasting_events.push(event);
        }
    }
    plan
}

impl Plan {
    /// Brings the status up to date, and returns the Jobs that it lists as active.
    fn sync_active_jobs(&mut self, owned: &[JobRef], inputs: &Inputs) -> Vec<JobRef> {
        let (status, mut running) = (&mut self.status, Vec::new());
        status.active.retain(|entry| {
            let name = &entry.name;
            let job =
                inputs.jobs.get(&self.cron.meta.namespace, name).filter(|job| job.meta.uid == entry.uid);
            let event = match job.as_ref().map(|job| job.finished_condition()) {
                None => Event::normal("MissingJob", format!("Active job went missing: {name}")),
                Some(Some(end)) => Event::normal(
                    "SawCompletedJob",
                    format!("Saw completed job: {name}, condition: {}", end.kind),
                ),
                Some(None) => {
                    running.extend(job);
                    return true;
                }
            };
            self.events.push(event);
            false
        });

        // An earlier reconcile may have created a Job and failed before it wrote the status.
        let recorded = status.last_schedule_time;
        let is_unrecorded = |start: &Timestamp| Some(*start) > recorded && *start <= inputs.now;
        status.last_schedule_time = inputs.seen_start.filter(is_unrecorded).or(recorded);
        for job in owned {
            let unrecorded = start_of(&job.meta).filter(is_unrecorded);
            status.last_schedule_time = status.last_schedule_time.max(unrecorded);
            if job.status.conditions.holds(COMPLETE) {
                status.last_successful_time = status.last_successful_time.max(job.status.completion_time);
            }
            if job.finished_condition().is_some()
                || status.active.iter().any(|entry| entry.uid == job.meta.uid)
            {
                continue;
            }
            if unrecorded.is_some() {
                status.active.push((&job.meta).into());
                running.push(job.clone());
            } else if !job.meta.is_terminating() {
                let message =
                    format!("Saw a job that the controller did not create or forgot: {}", job.meta.name);
                self.lasting_events.push(Event::warning("UnexpectedJob", message));
            }
        }
        running
    }

    fn expire(&mut self, owned: &[JobRef], finished_condition: &str, limit: Option<usize>) {
        let mut ended: Vec<_> =
            owned.iter().filter(|job| job.status.conditions.holds(finished_condition)).collect();
        ended.sort_by_key(|job| job.status.start_time.unwrap_or(Timestamp::MAX));
        ended.truncate(ended.len().saturating_sub(limit.unwrap_or(usize::MAX)));
        self.expired.extend(ended.into_iter().filter(|job| !job.meta.is_terminating()).cloned());
    }

    /// Sets the timer, and the start that is due. The error says why there can be no start now.
    fn schedule(
        &mut self,
        cron: &Object<CronJob>,
        running: Vec<JobRef>,
        inputs: &Inputs,
    ) -> Result<(), Event> {
        let (spec, text, now) = (&cron.spec, &cron.spec.schedule, inputs.now);
        let named = named_zone(spec)?;
        if spec.suspend {
            return Ok(());
        }
        if text.contains("TZ") {
            let message =
                format!("CRON_TZ or TZ used in schedule {text:?} is not officially supported; use timeZone");
            self.lasting_events.push(Event::warning("UnsupportedSchedule", message));
        }
        let last = self.status.last_schedule_time.unwrap_or(cron.meta.created);
        let (schedule, next) = next_start(spec, named.as_ref(), inputs.local, last, now)?;
        self.requeue = Some(next);

        let due = schedule.starts(last, now).filter(|due| Some(due.latest) > inputs.edited);
        let Some(due) = due else { return Ok(()) };
        let time = due.latest;
        let name = job_name(&cron.meta.name, time);
        if let Some(holder) = inputs.jobs.get(&cron.meta.namespace, &name) {
            // Starts within one minute, which `@every` allows, share a Job.
            if holder.meta.is_controlled_by(&cron.meta) {
                return Ok(());
            }
            let message = format!("Error creating job: {name} exists, and does not belong to this CronJob");
            return Err(Event::warning("FailedCreate", message));
        }
        if spec.starting_deadline_seconds.is_some_and(|deadline| after(time, deadline) <= now) {
            let message =
                format!("Missed scheduled time to start a job: {}", time.strftime("%a, %d %b %Y %T +0000"));
            return Err(Event::warning("MissSchedule", message));
        }
        self.is_start_due = true;
        if due.are_many && spec.starting_deadline_seconds.is_none() {
            let message = "too many missed start times. Set or decrease .spec.startingDeadlineSeconds or check clock skew";
            self.lasting_events.push(Event::warning("TooManyMissedTimes", message));
        }
        let replaces = match spec.concurrency_policy {
            ConcurrencyPolicy::Forbid if !running.is_empty() => {
                let message =
                    "Not starting job because prior execution is running and concurrency policy is Forbid";
                return Err(Event::normal("JobAlreadyActive", message));
            }
            ConcurrencyPolicy::Replace => running,
            _ => Vec::new(),
        };
        self.start = Some(ScheduledJob {
            replaces,
            time,
            offset: named.map_or(Offset::UTC, |zone| zone.to_offset(time)),
        });
        Ok(())
    }
}

impl ScheduledJob {
    /// The Job, from the template's own JSON so that no field is lost.
    pub fn body(&self, cron: &Object<CronJob>) -> serde_json::Result<Value> {
        let json = cron.json()?;
        let template = &json["spec"]["jobTemplate"];
        let scheduled = match self.offset {
            Offset::UTC => self.time.to_string(),
            offset => self.time.display_with_offset(offset).to_string(),
        };
        let mut annotations = template["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
        annotations.insert(SCHEDULED.into(), scheduled.into());
        Ok(json!({
            "metadata": {
                "name": job_name(&cron.meta.name, self.time),
                "labels": template["metadata"]["labels"],
                "annotations": annotations,
                "ownerReferences": [cron.meta.as_controller()],
            },
            "spec": template["spec"],
        }))
    }
}
