//! Tells a target that its autoscaler scaled to 0 from one that a user switched off, by the condition `ScaledToZero`.

use jiff::Timestamp;

use super::behavior::ACTIVE;
use super::view::Autoscaler;
use crate::condition::{Condition, Conditions};
use crate::features::{Features, Gate};

/// The reason of `ScalingActive` for a target that a user has switched off.
pub const DISABLED: &str = "ScalingDisabled";
const SCALED_TO_ZERO: &str = "ScaledToZero";

fn keeps_condition(features: Features) -> bool {
    features.is_at_least(36) && features.has(Gate::HPAScaleToZero)
}

/// The condition, in the versions that have it.
pub fn condition(holds: bool, features: Features, now: Timestamp) -> Option<Condition> {
    let (reason, message) = match holds {
        true => (SCALED_TO_ZERO, "the HPA controller scaled the workload to zero"),
        false => ("NotScaledToZero", "the HPA controller did not scale the workload to zero"),
    };
    keeps_condition(features).then(|| Condition::new(SCALED_TO_ZERO, holds, reason, message, now))
}

/// Whether a target that is at 0 is known to be there by its autoscaler's doing.
pub fn was_scaled_down(autoscaler: &Autoscaler, features: Features) -> bool {
    let status = &autoscaler.status;
    // Before the upgrade that brought the condition, only this showed it: scaling was not disabled, though the metrics
    // may have been failing, and the autoscaler wanted 0.
    let was_enabled = |it: &Condition| it.holds() || !it.has_reason(DISABLED) && status.current_replicas == 0;
    let wanted_zero = status.desired_replicas == 0 && status.conditions.get(ACTIVE).is_some_and(was_enabled);
    keeps_condition(features) && status.conditions.get(SCALED_TO_ZERO).map_or(wanted_zero, Condition::holds)
}

/// Whether metrics may raise a target that is at 0.
pub fn may_wake(autoscaler: &Autoscaler, features: Features) -> bool {
    // Before 1.37 the gate was mostly given to the API server alone, to let it accept a `minReplicas` of 0.
    let wakes_any = !features.is_at_least(37) && !keeps_condition(features);
    autoscaler.spec.min_replicas == Some(0) && (wakes_any || was_scaled_down(autoscaler, features))
}

/// Brings the condition in line with the scale that was found.
pub fn note_scale(
    autoscaler: &Autoscaler,
    conditions: &mut Conditions,
    scale: i32,
    features: Features,
    now: Timestamp,
) {
    if !keeps_condition(features) {
        conditions.remove(SCALED_TO_ZERO);
    } else if was_scaled_down(autoscaler, features) {
        condition(scale == 0, features, now).into_iter().for_each(|it| conditions.replace_in_place(it));
    }
}
