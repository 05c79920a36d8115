//! Deletes a pod for a reason of the cluster's, and not of its own.

use jiff::Timestamp;
use shoal_actors::{Deletion, Object, RequestError, Writer};

use crate::condition::whole_seconds;
use crate::patch::ConditionPatch;
use crate::views::ConditionStatus;
use crate::views::pod::{DISRUPTION_TARGET, Pod};

/// The `DisruptionTarget` condition, which tells a pod's owner that the cluster ended the pod and that it did not fail.
pub fn disruption(reason: &'static str, message: &str, now: Timestamp) -> ConditionPatch {
    ConditionPatch::new(DISRUPTION_TARGET, ConditionStatus::True)
        .reason(reason, message)
        .last_transition_time(whole_seconds(now))
}

/// Gives a pod its [`disruption`] condition, and deletes it. Returns `false` if it was gone already.
///
/// Both writes fail if the pod has changed, as it may have gained a toleration.
pub async fn evict(
    writer: &Writer,
    pod: &Object<Pod>,
    condition: ConditionPatch,
) -> Result<bool, RequestError> {
    let (mut meta, reason) = (pod.meta.clone(), condition.given_reason());
    let marked = pod.condition(DISRUPTION_TARGET).filter(|it| it.status == ConditionStatus::True);
    if marked.is_none_or(|it| it.reason.as_deref() != reason) {
        meta = writer.patch(&meta, ConditionPatch::status_patch(&[condition]).if_unchanged()).await?;
    }
    writer.delete(&meta, Deletion::default().if_unchanged()).await
}
