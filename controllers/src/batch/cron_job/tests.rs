use serde_json::{Value, json};

use super::*;
use crate::testing::{object, time};

/// The time so many minutes into 2030.
fn minute(minute: i64) -> Timestamp {
    time(minute * 60)
}

fn job_name(start: i64) -> String {
    format!("cron-{}", minute(start).as_second() / 60)
}

/// An hourly CronJob, made at minute 0, whose status lists the Jobs of the `active` starts.
fn cron(mut spec: Value, last: Option<i64>, active: &[i64]) -> Value {
    spec.as_object_mut().unwrap().entry("schedule").or_insert("@hourly".into());
    let active: Vec<_> =
        active.iter().map(|at| json!({"name": job_name(*at), "uid": at.to_string()})).collect();
    json!({
        "metadata": {"name": "cron", "uid": "cron", "creationTimestamp": minute(0)},
        "spec": spec,
        "status": {"lastScheduleTime": last.map(minute), "active": active},
    })
}

/// The Job of a start, with a condition of that type.
fn job(start: i64, condition: &str) -> Value {
    json!({
        "metadata": {
            "name": job_name(start), "uid": start.to_string(),
            "annotations": {"batch.kubernetes.io/cronjob-scheduled-timestamp": minute(start)},
            "ownerReferences": [{"name": "cron", "uid": "cron", "controller": true}],
        },
        "status": {
            "startTime": minute(start), "completionTime": minute(start + 1),
            "conditions": [{"type": condition, "status": "True"}],
        },
    })
}

fn planned(cron: Value, jobs: &[Value], starts_seen: Option<i64>, now: Timestamp) -> Plan {
    let jobs = jobs.iter().cloned().map(object).collect();
    plan::plan(
        &object(cron),
        &Inputs {
            jobs: &jobs,
            seen_start: starts_seen.map(minute),
            edited: None,
            local: &TimeZone::UTC,
            now,
        },
    )
}

/// What a plan does, with times in minutes and Jobs by their start.
fn summary(plan: &Plan) -> String {
    let when = |at: Timestamp| at.duration_since(minute(0)).as_mins();
    let (old, new) = (&plan.cron.status, &plan.status);
    let mut words: Vec<_> =
        plan.events.iter().chain(&plan.lasting_events).map(|it| it.reason().to_owned()).collect();
    let last = new.last_schedule_time.filter(|_| new.last_schedule_time != old.last_schedule_time);
    words.extend(last.map(|at| format!("last={}", when(at))));
    words.extend(new.last_successful_time.map(|at| format!("success={}", when(at))));
    words.extend(new.active.iter().map(|job| format!("active={}", job.uid)));
    words
        .extend(plan.start.iter().flat_map(|it| &it.replaces).map(|job| format!("replace={}", job.meta.uid)));
    words.extend(plan.start.iter().map(|start| format!("start={}", when(start.time))));
    words.extend(plan.expired.iter().map(|job| format!("expire={}", job.meta.uid)));
    words.extend(plan.requeue.map(|at| format!("wake={}", when(at))));
    words.join(" ")
}

fn controller(crons: Cache<CronJob>, jobs: Cache<Job>) -> CronJobs {
    CronJobs { crons, jobs, starts_seen: Arc::default(), local: TimeZone::UTC, skew: skew_histogram() }
}

#[test]
fn the_latest_start_that_is_due_runs() {
    let cases = [
        // spec, last start, now, expected
        (json!({}), None, 59, "wake=60"),
        (json!({}), None, 60, "start=60 wake=120"),
        (json!({}), Some(60), 61, "wake=120"),
        (json!({}), Some(600), 61, "wake=660"),
        (json!({}), Some(0), 300 * 60 + 5, "TooManyMissedTimes start=18000 wake=18060"),
        (json!({"schedule": "0,1,50 6,17 * * *"}), Some(0), 1440 + 400, "start=1801 wake=1850"),
        (json!({"startingDeadlineSeconds": 301}), None, 65, "start=60 wake=120"),
        (json!({"startingDeadlineSeconds": 300}), None, 65, "MissSchedule wake=120"),
        (json!({"startingDeadlineSeconds": i64::MAX}), None, 65, "start=60 wake=120"),
        (json!({"schedule": "@every 1h", "startingDeadlineSeconds": 90}), Some(7), 68, "start=67 wake=127"),
        (json!({"timeZone": "Asia/Kolkata"}), None, 31, "start=30 wake=90"),
        (
            json!({"schedule": "TZ=UTC @hourly", "timeZone": "Asia/Kolkata"}),
            None,
            31,
            "UnsupportedSchedule wake=60",
        ),
        (json!({"suspend": true}), None, 60, ""),
        (json!({"timeZone": "Mars/Olympus"}), None, 60, "UnknownTimeZone"),
        (json!({"schedule": "soon"}), None, 60, "UnparseableSchedule"),
        (json!({"schedule": "0 0 31 4 *"}), None, 60, "InvalidSchedule"),
    ];
    for (spec, last, now, expected) in cases {
        assert_eq!(
            summary(&planned(cron(spec.clone(), last, &[]), &[], None, minute(now))),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn a_local_time_that_happens_twice_runs_once() {
    let mut cron = cron(json!({"schedule": "30 2 * * *", "timeZone": "Europe/Berlin"}), None, &[]);
    let [first, second] =
        ["2030-10-27T00:30Z", "2030-10-27T01:30Z"].map(|it| it.parse::<Timestamp>().unwrap());
    let plan = planned(cron.clone(), &[], None, first);
    let annotations = plan.start.unwrap().body(&plan.cron).unwrap()["metadata"]["annotations"].take();
    assert_eq!(
        annotations,
        json!({"batch.kubernetes.io/cronjob-scheduled-timestamp": "2030-10-27T02:30:00+02:00"})
    );
    cron["status"]["lastScheduleTime"] = json!(first);
    assert!(planned(cron, &[], None, second).start.is_none());
}

#[test]
fn earlier_jobs_meet_the_concurrency_policy() {
    let cases = [
        ("Allow", Some("Running"), "active=60 start=120"),
        ("Forbid", Some("Running"), "JobAlreadyActive active=60"),
        ("Forbid", Some("FailureTarget"), "JobAlreadyActive active=60"),
        ("Forbid", Some("Failed"), "SawCompletedJob start=120"),
        ("Forbid", None, "MissingJob start=120"),
        ("Replace", Some("Running"), "active=60 replace=60 start=120"),
        ("Replace", Some("Complete"), "SawCompletedJob success=61 start=120"),
    ];
    for (policy, state, expected) in cases {
        let jobs = Vec::from_iter(state.map(|state| job(60, state)));
        let plan =
            planned(cron(json!({"concurrencyPolicy": policy}), Some(60), &[60]), &jobs, None, minute(120));
        assert_eq!(summary(&plan), format!("{expected} wake=180"), "{policy} {state:?}");
    }
}

#[test]
fn a_start_that_the_status_lacks_is_not_repeated() {
    let mut manual = job(60, "Running");
    manual["metadata"]["name"] = "by-hand".into();
    let mut foreign = job(60, "Running");
    foreign["metadata"]["ownerReferences"].take();
    let cases = [
        (vec![job(60, "Running")], None, 61, "last=60 active=60 wake=120"),
        (vec![job(60, "Running")], None, 121, "JobAlreadyActive last=60 active=60 wake=180"),
        (vec![job(60, "Complete")], None, 61, "last=60 success=61 wake=120"),
        (vec![], Some(60), 61, "last=60 wake=120"),
        (vec![manual], None, 61, "UnexpectedJob start=60 wake=120"),
        (vec![foreign], None, 61, "FailedCreate wake=120"),
    ];
    for (jobs, starts_seen, now, expected) in cases {
        let cron = cron(json!({"concurrencyPolicy": "Forbid"}), None, &[]);
        assert_eq!(summary(&planned(cron, &jobs, starts_seen, minute(now))), expected);
    }
}

#[test]
fn the_oldest_finished_jobs_expire() {
    let jobs =
        [job(1, "Complete"), job(2, "Failed"), job(3, "Complete"), job(4, "Complete"), job(5, "Running")];
    let limits =
        |good: i32, bad: i32| json!({"successfulJobsHistoryLimit": good, "failedJobsHistoryLimit": bad});
    let cases = [(json!({}), ""), (limits(3, 1), ""), (limits(1, 0), "expire=1 expire=3 expire=2 ")];
    for (spec, expected) in cases {
        let plan = planned(cron(spec, Some(5), &[5]), &jobs, None, minute(9));
        assert_eq!(summary(&plan), format!("success=5 active=5 {expected}wake=60"));
    }
    let mut deleted = cron(limits(0, 0), Some(5), &[5]);
    deleted["metadata"]["deletionTimestamp"] = json!(minute(8));
    assert_eq!(summary(&planned(deleted, &jobs, None, minute(90))), "success=5 active=5");
}

#[test]
fn an_edit_starts_no_past_job_and_an_event_is_emitted_once() {
    let reconciles = [
        // schedule, now, expected
        ("0 0 31 4 *", 40, "InvalidSchedule"),
        ("0 0 31 4 *", 41, ""),
        ("30 * * * *", 42, "wake=90"),
        ("30 * * * *", 52, "wake=90"),
        ("30 * * * *", 90, "start=90 wake=150"),
    ];
    let mut memory: Option<PreviousReconcile> = None;
    for (schedule, now, expected) in reconciles {
        let cron = object::<CronJob>(cron(json!({"schedule": schedule}), None, &[]));
        let request = memory
            .into_iter()
            .fold(ReconcileRequest::new(cron.meta.key(), minute(now)), ReconcileRequest::remembering);
        let (crons, jobs) = (Cache::from_iter([cron]), Cache::default());
        let (plan, next) = controller(crons, jobs).plan(&request, ()).unwrap().unwrap();
        assert_eq!(summary(&plan), expected, "at {now}");
        memory = Some(next);
    }
}

#[test]
fn an_edit_keeps_a_start_that_waits_for_a_running_job() {
    let reconciles = [
        ("0 * * * *", "Running", 121, "JobAlreadyActive active=60 wake=180"),
        ("0 0-22 * * *", "Running", 122, "active=60 wake=180"),
        ("0 0-22 * * *", "Failed", 123, "SawCompletedJob start=120 wake=180"),
    ];
    let mut memory: Option<PreviousReconcile> = None;
    for (schedule, state, now, expected) in reconciles {
        let spec = json!({"schedule": schedule, "concurrencyPolicy": "Forbid"});
        let cron = object::<CronJob>(cron(spec, Some(60), &[60]));
        let request = memory
            .into_iter()
            .fold(ReconcileRequest::new(cron.meta.key(), minute(now)), ReconcileRequest::remembering);
        let (crons, jobs) = (Cache::from_iter([cron]), Cache::from_iter([object(job(60, state))]));
        let (plan, next) = controller(crons, jobs).plan(&request, ()).unwrap().unwrap();
        assert_eq!(summary(&plan), expected, "at {now}");
        memory = Some(next);
    }
}
