//! What a Job writes on its pods, and reads back from them.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_actors::{Meta, Object};

use super::view::JobSpec;
use crate::views::ConditionStatus;
use crate::views::pod::{COMPLETION_INDEX, INDEX_FAILURES, INDEX_IGNORED_FAILURES, JOB_TRACKING, Phase, Pod};

/// The variable that tells a container its index.
const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
/// What a generated name keeps of its prefix.
const MAX_PREFIX_LEN: usize = 58;

/// A pod to create.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NewPod {
    pub index: Option<i32>,
    /// Set if the Job limits failures per index.
    pub failures: Option<IndexFailures>,
}

/// How often an index failed before a pod was created. Annotations carry it from each pod to its replacement.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IndexFailures {
    pub counted: i32,
    pub ignored: i32,
}

impl IndexFailures {
    pub fn before(pod: &Object<Pod>) -> Self {
        let read = |annotation| number(pod, annotation).unwrap_or(0);
        Self { counted: read(INDEX_FAILURES), ignored: read(INDEX_IGNORED_FAILURES) }
    }

    pub fn and_one(self, ignored: bool) -> Self {
        Self {
            counted: self.counted.saturating_add((!ignored).into()),
            ignored: self.ignored.saturating_add(ignored.into()),
        }
    }

    pub fn total(self) -> u32 {
        self.counted.saturating_add(self.ignored).unsigned_abs()
    }
}

impl NewPod {
    /// Completes `pod`, which comes from the template of `job`.
    pub fn body(self, job: &Meta, mut pod: Value) -> Value {
        append(&mut pod["metadata"]["finalizers"], JOB_TRACKING.into(), |it| it == JOB_TRACKING);
        let Some(index) = self.index else { return pod };

        let metadata = &mut pod["metadata"];
        let suffix = format!("-{index}-");
        let stem: String = job.name.chars().take(MAX_PREFIX_LEN - suffix.len()).collect();
        metadata["generateName"] = (stem + &suffix).into();
        metadata["labels"][COMPLETION_INDEX] = index.to_string().into();
        metadata["annotations"][COMPLETION_INDEX] = index.to_string().into();
        if let Some(IndexFailures { counted, ignored }) = self.failures {
            metadata["annotations"][INDEX_FAILURES] = counted.to_string().into();
            if ignored > 0 {
                metadata["annotations"][INDEX_IGNORED_FAILURES] = ignored.to_string().into();
            }
        }

        pod["spec"]["hostname"] = format!("{}-{index}", job.name).into();
        let source = json!({"fieldRef": {"fieldPath": format!("metadata.labels['{COMPLETION_INDEX}']")}});
        for list in ["initContainers", "containers"] {
            let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut);
            for container in containers.into_iter().flatten().filter(|it| it.is_object()) {
                let variable = json!({"name": INDEX_VARIABLE, "valueFrom": source});
                append(&mut container["env"], variable, |it| it["name"] == INDEX_VARIABLE);
            }
        }
        pod
    }
}

/// Adds `item` to a list that may be absent, unless the list has a matching one.
fn append(list: &mut Value, item: Value, is_like: impl Fn(&Value) -> bool) {
    match list.as_array_mut() {
        Some(items) if items.iter().any(is_like) => {}
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

fn number(pod: &Object<Pod>, annotation: &str) -> Option<i32> {
    pod.meta.annotations.get(annotation)?.parse().ok().filter(|number| *number >= 0)
}

/// Whether it has the tracking finalizer, which keeps it until its Job has counted it.
pub fn is_tracked(pod: &Object<Pod>) -> bool {
    pod.meta.has_finalizer(JOB_TRACKING)
}

/// Its completion index, if that is one of the Job's.
pub fn index(spec: &JobSpec, pod: &Object<Pod>) -> Option<i32> {
    let limit = spec.indexes()?;
    number(pod, COMPLETION_INDEX).filter(|index| *index < limit)
}

pub fn has_succeeded(pod: &Object<Pod>) -> bool {
    pod.status.phase == Phase::Succeeded
}

/// A deleted pod may never reach a final phase, so it counts as failed at once unless the Job waits for that phase.
pub fn has_failed(spec: &JobSpec, pod: &Object<Pod>) -> bool {
    pod.status.phase == Phase::Failed || (is_terminating(pod) && !spec.awaits_termination())
}

/// Whether it was deleted and still runs.
pub fn is_terminating(pod: &Object<Pod>) -> bool {
    pod.meta.is_terminating() && !pod.is_finished()
}

/// When it ended, from the most exact timestamp that it has.
pub fn ended(pod: &Object<Pod>) -> Timestamp {
    let containers = || {
        let ends = pod.container_statuses().filter_map(|it| it.state.terminated.as_ref()?.finished_at);
        let main = &pod.status.container_statuses;
        let all_ended = !main.is_empty() && main.iter().all(|it| it.state.terminated.is_some());
        ends.max().filter(|_| all_ended)
    };
    let unready =
        || pod.condition("Ready").filter(|it| it.status == ConditionStatus::False)?.last_transition_time;
    let grace = SignedDuration::from_secs(pod.meta.grace_seconds.unwrap_or(0));
    let deleted = || pod.meta.deleted?.checked_sub(grace).ok();
    containers().or_else(unready).or_else(deleted).unwrap_or(pod.meta.created)
}
