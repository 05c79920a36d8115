//! Whether a Job has succeeded or failed. It finishes later, when its last pod has stopped.

use jiff::Timestamp;
use shoal_actors::Event;

use super::counts::PodCounts;
use super::policy::{FailureAction, first_match, met_success_rule};
use super::view::{COMPLETE, FAILED, FAILURE_TARGET, JobSpec, JobStatus, SUCCESS_CRITERIA_MET};
use crate::condition::Condition;
use crate::views::pod::Phase;

const POD_FAILURE_POLICY: &str = "PodFailurePolicy";
const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";
const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
const MAX_FAILED_INDEXES_EXCEEDED: &str = "MaxFailedIndexesExceeded";
const FAILED_INDEXES: &str = "FailedIndexes";
const SUCCESS_POLICY: &str = "SuccessPolicy";
const COMPLETIONS_REACHED: &str = "CompletionsReached";

/// Every reason for which [`evaluate`] lets a Job fail.
pub const FAILURE_REASONS: [&str; 5] = [
    POD_FAILURE_POLICY,
    BACKOFF_LIMIT_EXCEEDED,
    DEADLINE_EXCEEDED,
    MAX_FAILED_INDEXES_EXCEEDED,
    FAILED_INDEXES,
];
/// Every reason for which it lets one succeed.
pub const SUCCESS_REASONS: [&str; 2] = [SUCCESS_POLICY, COMPLETIONS_REACHED];

/// A condition as Jobs have them, with a probe time.
pub fn condition(kind: &str, holds: bool, reason: &str, message: &str, now: Timestamp) -> Condition {
    let condition = Condition::new(kind, holds, reason, message, now);
    Condition { last_probe_time: condition.last_transition_time, ..condition }
}

/// The `SuccessCriteriaMet` or `FailureTarget` condition in `status`, if there is one. It is final.
pub fn recorded(status: &JobStatus) -> Option<&Condition> {
    [SUCCESS_CRITERIA_MET, FAILURE_TARGET]
        .iter()
        .find_map(|kind| status.conditions.get(kind).filter(|it| it.holds()))
}

/// The condition for the Job's outcome, if that is decided now. Failure takes precedence over success.
pub fn evaluate(spec: &JobSpec, counts: &PodCounts, is_overdue: bool, now: Timestamp) -> Option<Condition> {
    let failure = |reason, message: &str| Some(condition(FAILURE_TARGET, true, reason, message, now));
    let success = |reason, message: &str| Some(condition(SUCCESS_CRITERIA_MET, true, reason, message, now));
    let mut matches = counts.newly_failed.iter().filter_map(|pod| first_match(spec, pod));
    let failed_indexes = counts.failed_indexes.count();
    let completions = spec.completions.unwrap_or(1);

    if let Some((_, why)) = matches.find(|(action, _)| *action == FailureAction::FailJob) {
        failure(POD_FAILURE_POLICY, &why)
    } else if counts.failed > spec.backoff_limit || restarts_too_often(spec, counts) {
        failure(BACKOFF_LIMIT_EXCEEDED, "Job has reached the specified backoff limit")
    } else if is_overdue {
        failure(DEADLINE_EXCEEDED, "Job was active longer than specified deadline")
    } else if spec.max_failed_indexes.is_some_and(|most| failed_indexes > most) {
        failure(
            MAX_FAILED_INDEXES_EXCEEDED,
            "Job has exceeded the specified maximal number of failed indexes",
        )
    } else if failed_indexes > 0 && failed_indexes.saturating_add(counts.succeeded) >= completions {
        failure(FAILED_INDEXES, "Job has failed indexes")
    } else if let Some(rule) = met_success_rule(spec, &counts.completed_indexes) {
        success(SUCCESS_POLICY, &format!("Matched rules at index {rule}"))
    } else if has_completions(spec, counts) {
        success(COMPLETIONS_REACHED, "Reached expected number of succeeded pods")
    } else {
        None
    }
}

/// Whether enough pods have succeeded, and no other is active.
pub fn has_completions(spec: &JobSpec, counts: &PodCounts) -> bool {
    counts.succeeded >= spec.completions.unwrap_or(1) && counts.active.is_empty()
}

fn restarts_too_often(spec: &JobSpec, counts: &PodCounts) -> bool {
    let live =
        counts.active.iter().chain(&counts.terminating).filter(|pod| pod.status.phase != Phase::Unknown);
    let restarts = live.flat_map(|pod| pod.container_statuses()).map(|it| i64::from(it.restart_count));
    spec.restarts_in_place() && restarts.sum::<i64>() >= spec.backoff_limit.max(1).into()
}

/// Makes `status` final, and returns the Events that say so.
pub fn finish(spec: &JobSpec, status: &mut JobStatus, outcome: &Condition, now: Timestamp) -> Vec<Event> {
    let reason = outcome.reason.as_deref().unwrap_or_default();
    let message = outcome.message.as_deref().unwrap_or_default();
    let kind = if outcome.kind == FAILURE_TARGET { FAILED } else { COMPLETE };
    let ending = condition(kind, true, reason, message, now);
    // The API server requires a `startTime`, and a `completionTime` that is not before it, even if the replicas' clocks
    // differ.
    status.start_time = status.start_time.or(ending.last_transition_time);
    status.completion_time = ending.last_transition_time.max(status.start_time).filter(|_| kind == COMPLETE);
    status.conditions.replace_last(ending);

    if kind == FAILED {
        let known = [
            POD_FAILURE_POLICY,
            BACKOFF_LIMIT_EXCEEDED,
            DEADLINE_EXCEEDED,
            MAX_FAILED_INDEXES_EXCEEDED,
            FAILED_INDEXES,
        ];
        return vec![Event::warning(known.into_iter().find(|it| *it == reason).unwrap_or(FAILED), message)];
    }
    let excess = spec.completions.is_some_and(|wanted| status.succeeded > wanted).then(|| {
        Event::warning(
            "TooManySucceededPods",
            "Too many succeeded pods running after completion count reached",
        )
    });
    excess.into_iter().chain([Event::normal("Completed", "Job completed")]).collect()
}
