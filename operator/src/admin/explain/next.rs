//! What the controllers will do next, from their queues and from a dry run of their next reconcile.

use jiff::{SignedDuration, Timestamp};
use shoal_actors::Verb;
use shoal_actors::inspect::{FieldChange, KeyState, NextReconcile, PlannedWrite};
use shoal_proto::v1::Health;

use crate::diagnosis::{count, human_duration, truncate_line};

const MAX_WRITES: usize = 4;

/// A sentence for each controller that has something to do.
pub fn sentences(controllers: &[NextReconcile], health: Health, now: Timestamp) -> Vec<String> {
    let mut sentences = Vec::new();
    for NextReconcile { report, next } in controllers {
        let (name, writes) = (report.controller, writes(&next.writes));
        let due = report
            .next_run
            .map(|at| human_duration(at.duration_since(now).max(SignedDuration::from_secs(1))));
        let error = report.last.as_ref().and_then(|last| last.error.as_deref());
        let when = match (report.state, error, due) {
            (KeyState::Failing, Some(_), due) => {
                let due = due.map_or("now".into(), |due| format!("in {due}"));
                format!("has failed {} in a row, and tries again {due}", count(report.failures, "time"))
            }
            (KeyState::Failing, None, _) => {
                let length = human_duration(now.duration_since(report.running_since.unwrap_or(now)));
                format!("has been reconciling it for {length}")
            }
            (KeyState::Running, ..) => "is reconciling it now".into(),
            (KeyState::Queued, ..) => "has it in its queue".into(),
            (KeyState::Scheduled, _, Some(due)) => format!("looks at it again in {due}"),
            _ if writes.is_empty() => continue,
            _ => "is idle".into(),
        };
        sentences.push(truncate_line(match (writes.is_empty(), &next.error) {
            (false, _) => format!("{name} {when}. As things stand, it would {}.", writes.join(", then ")),
            (true, Some(why)) if Some(&**why) != error => {
                format!("{name} {when}. What it would do is unknown: {why}.")
            }
            (true, _) => format!("{name} {when}."),
        }));
    }
    if sentences.is_empty() && !controllers.is_empty() && health >= Health::Waiting {
        sentences.push("Nothing, until something changes.".into());
    }
    sentences
}

/// One phrase for each run of like writes.
fn writes(planned: &[PlannedWrite]) -> Vec<String> {
    let alike = |a: &PlannedWrite, b: &PlannedWrite| {
        (a.verb, &a.object.kind, &a.subresource) == (b.verb, &b.object.kind, &b.subresource)
    };
    let mut phrases: Vec<_> = planned.chunk_by(alike).map(phrase).collect();
    if phrases.len() > MAX_WRITES {
        phrases.truncate(MAX_WRITES);
        phrases.push("go on".into());
    }
    phrases
}

fn phrase(run: &[PlannedWrite]) -> String {
    let first = &run[0];
    if run.len() > 1 {
        let part = if first.subresource.is_empty() {
            String::new()
        } else {
            format!("the {} of ", first.subresource)
        };
        return format!("{} {part}{}", first.verb, count(run.len() as i64, &first.object.kind));
    }
    // Any other field may hold what is not for every reader of this API.
    let scales =
        |edit: &&FieldChange| edit.path == "spec.replicas" && edit.new.is_u64() && first.verb != Verb::CREATE;
    match first.edits.iter().find(scales) {
        Some(edit) => format!("scale {} to {}", first.object, edit.new),
        None => first.to_string(),
    }
}
