//! Applies an autoscaler's stabilization windows and scaling policies to a recommendation.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use shoal_actors::{Object, Revision, Uid};

use super::view::{Autoscaler, ScalingPolicy, ScalingRules, Spec, Status};

/// The longest window or period that the API accepts.
const MAX_WINDOW: SignedDuration = SignedDuration::from_hours(1);
/// How long a key may be without an owner after a crash.
const MAX_HANDOVER: Duration = Duration::from_secs(15);

pub const ACTIVE: &str = "ScalingActive";
pub const LIMITED: &str = "ScalingLimited";

/// The reason and message of a condition.
pub type ReasonAndMessage = (&'static str, &'static str);

const READY: ReasonAndMessage = ("ReadyForNewScale", "recommended size matches current size");
const SCALE_DOWN_STABILIZED: ReasonAndMessage = (
    "ScaleDownStabilized",
    "recent recommendations were higher than current one, applying the highest recent recommendation",
);
const SCALE_UP_STABILIZED: ReasonAndMessage = (
    "ScaleUpStabilized",
    "recent recommendations were lower than current one, applying the lowest recent recommendation",
);
const IN_RANGE: ReasonAndMessage = ("DesiredWithinRange", "the desired count is within the acceptable range");
const TOO_MANY: ReasonAndMessage =
    ("TooManyReplicas", "the desired replica count is more than the maximum replica count");
const TOO_FEW: ReasonAndMessage =
    ("TooFewReplicas", "the desired replica count is less than the minimum replica count");
const UP_TOO_FAST: ReasonAndMessage =
    ("ScaleUpLimit", "the desired replica count is increasing faster than the maximum scale rate");
const DOWN_TOO_FAST: ReasonAndMessage =
    ("ScaleDownLimit", "the desired replica count is decreasing faster than the maximum scale rate");

/// One autoscaler's recent recommendations and changes. It moves with the key as a [`SharedHistory`], or else starts
/// again from the status.
#[derive(Clone, Debug)]
pub struct ScaleHistory {
    pub autoscaler: Uid,
    /// The scale as it was last read or written.
    pub scale: i32,
    /// What the metrics asked for. Of consecutive equal values only the last is kept.
    recommendations: Vec<(Timestamp, i32)>,
    /// By how much the scale was changed under a `behavior`.
    changes: Vec<(Timestamp, i64)>,
    /// When the replica that held the key before last changed the scale, by an amount that is not known.
    inherited: Option<Timestamp>,
    /// Whether that replica had used up what the policies for scaling up allow.
    inherited_up_limit: bool,
}

/// A [`ScaleHistory`] for the key's next owner, with ages in milliseconds in place of times.
#[derive(Debug, Deserialize, Serialize)]
pub struct SharedHistory {
    autoscaler: Uid,
    /// The autoscaler's revision after the last reconcile that this covers.
    revision: Revision,
    scale: i32,
    recommendations: Vec<(i64, i32)>,
    changes: Vec<(i64, i64)>,
    inherited: Option<i64>,
    inherited_up_limit: bool,
}

/// The replica count after stabilization and limits, with the reasons for the conditions.
pub struct NormalizedReplicas {
    pub replicas: i32,
    pub stability: ReasonAndMessage,
    pub is_limited: bool,
    pub limit: ReasonAndMessage,
}

impl ScaleHistory {
    /// The current scale stands in for the unknown earlier recommendations, so a full window passes before a
    /// scale-down.
    pub fn new(autoscaler: Uid, current: i32, status: &Status, now: Timestamp) -> Self {
        Self {
            autoscaler,
            scale: current,
            recommendations: vec![(now, current)],
            changes: Vec::new(),
            inherited: status.last_scale_time,
            inherited_up_limit: status.conditions.get(LIMITED).is_some_and(|it| it.has_reason(UP_TOO_FAST.0)),
        }
    }

    /// Leaves out the recommendations that no window of `autoscaler` holds any more.
    pub fn to_shared(
        &self,
        autoscaler: &Object<Autoscaler>,
        default_window: Duration,
        now: Timestamp,
    ) -> SharedHistory {
        let age = |at: Timestamp| now.as_millisecond() - at.as_millisecond();
        let (up_window, down_window) = windows(&autoscaler.spec, default_window);
        let recent =
            self.recommendations.iter().filter(|it| now.duration_since(it.0) < up_window.max(down_window));
        SharedHistory {
            autoscaler: self.autoscaler.clone(),
            revision: autoscaler.meta.revision,
            scale: self.scale,
            recommendations: recent.map(|&(at, replicas)| (age(at), replicas)).collect(),
            changes: self.changes.iter().map(|&(at, change)| (age(at), change)).collect(),
            inherited: self.inherited.map(age),
            inherited_up_limit: self.inherited_up_limit,
        }
    }

    /// The history that was shared `age` ago; `None` if a later reconcile may have recommended something else.
    ///
    /// A reconcile writes the metrics that it read to the status. So while the autoscaler's revision and the scale
    /// are unchanged, any later one has read the same, or was cut short and had no effect.
    pub fn from_shared(
        shared: SharedHistory,
        age: Duration,
        autoscaler: &Object<Autoscaler>,
        current: i32,
        sync_period: Duration,
        now: Timestamp,
    ) -> Option<Self> {
        let SharedHistory { autoscaler: uid, revision, scale, inherited_up_limit, .. } = shared;
        if (&uid, revision, scale) != (&autoscaler.meta.uid, autoscaler.meta.revision, current) {
            return None;
        }
        let shared_at = now.checked_sub(age).ok()?;
        let time = |millis| shared_at.checked_sub(SignedDuration::from_millis(millis)).unwrap_or(now);
        // A longer pause than a handover is an outage, in which nobody saw the demand stay low.
        let unobserved = age.saturating_sub(sync_period.saturating_add(MAX_HANDOVER));
        let observed_time = |millis| time(millis).checked_add(unobserved).unwrap_or(now);
        let mut recommendations = Vec::from_iter(
            shared.recommendations.into_iter().map(|(millis, replicas)| (observed_time(millis), replicas)),
        );
        // Such later reconciles have repeated the last recommendation, perhaps until just now.
        let is_active = autoscaler.status.conditions.get(ACTIVE).is_some_and(|it| it.status == "True");
        if let Some((at, _)) = recommendations.last_mut().filter(|_| is_active && age >= sync_period) {
            *at = now;
        }
        Some(Self {
            autoscaler: uid,
            scale,
            recommendations,
            changes: shared.changes.into_iter().map(|it| (time(it.0), it.1)).collect(),
            inherited: shared.inherited.map(time),
            inherited_up_limit,
        })
    }

    /// Records a change of scale. A change in one direction adds to the allowance in the other, so this keeps no more
    /// than KCM does: nothing without a `behavior`, and each change replaces one that is older than its direction's
    /// longest period.
    pub fn note_change(&mut self, spec: &Spec, from: i32, to: i32, now: Timestamp) {
        let Some(behavior) = spec.behavior.as_ref().filter(|_| from != to) else { return };
        let change = i64::from(to) - i64::from(from);
        let rules = if change > 0 { &behavior.scale_up } else { &behavior.scale_down };
        let period = seconds(rules.policies.iter().map(|it| it.period_seconds).max().unwrap_or(0));
        self.changes.retain(|(at, _)| now.duration_since(*at) < MAX_WINDOW);
        let outdated = self
            .changes
            .iter_mut()
            .rfind(|(at, earlier)| earlier.signum() == change.signum() && now.duration_since(*at) > period);
        match outdated {
            Some(outdated) => *outdated = (now, change),
            None => self.changes.push((now, change)),
        }
    }

    /// Records a recommendation, and returns how far to follow it. `current` is within the spec's bounds.
    pub fn normalize(
        &mut self,
        spec: &Spec,
        current: i32,
        recommendation: i32,
        default_window: Duration,
        now: Timestamp,
    ) -> NormalizedReplicas {
        let (up, down) = spec.behavior.as_ref().map(|it| (&it.scale_up, &it.scale_down)).unzip();
        let (up_window, down_window) = windows(spec, default_window);
        let recent = |window| {
            self.recommendations.iter().filter(move |it| now.duration_since(it.0) < window).map(|it| it.1)
        };
        let (lowest, highest) = (
            recent(up_window).fold(recommendation, i32::min),
            recent(down_window).fold(recommendation, i32::max),
        );
        let stable = if spec.behavior.is_some() { current.clamp(lowest, highest) } else { highest };

        self.recommendations.retain(|(at, _)| now.duration_since(*at) < MAX_WINDOW.max(down_window));
        self.recommendations.pop_if(|(_, last)| *last == recommendation);
        self.recommendations.push((now, recommendation));

        let (current, wanted) = (i64::from(current), i64::from(stable));
        let fastest_up =
            up.map_or((2 * current).max(4), |rules| current + self.allowance(rules, 1, current, now));
        let fastest_down = down.map_or(0, |rules| current - self.allowance(rules, -1, current, now));
        let (least, most) = (i64::from(spec.min_replicas.unwrap_or(1)), i64::from(spec.max_replicas));
        let ceiling = if fastest_up < most { (fastest_up, UP_TOO_FAST) } else { (most, TOO_MANY) };
        let floor = if fastest_down > least { (fastest_down, DOWN_TOO_FAST) } else { (least, TOO_FEW) };
        let (replicas, limit) = match wanted {
            _ if wanted > ceiling.0 => ceiling,
            _ if wanted < floor.0 => floor,
            _ => (wanted, IN_RANGE),
        };
        let stability = match stable.cmp(&recommendation) {
            std::cmp::Ordering::Equal => READY,
            std::cmp::Ordering::Greater => SCALE_DOWN_STABILIZED,
            std::cmp::Ordering::Less => SCALE_UP_STABILIZED,
        };
        NormalizedReplicas {
            replicas: replicas.try_into().unwrap_or(stable),
            stability,
            is_limited: replicas != wanted,
            limit,
        }
    }

    /// How many replicas the rules let it add (`sign` 1) or remove (`sign` -1) now.
    fn allowance(&self, rules: &ScalingRules, sign: i64, current: i64, now: Timestamp) -> i64 {
        let of_policy = |policy: &ScalingPolicy| {
            let is_recent = |at: Timestamp| now.duration_since(at) < seconds(policy.period_seconds);
            // After a handover we do not know how much was used. Waiting needlessly costs only money when scaling down,
            // but fails requests when scaling up.
            if self.inherited.is_some_and(is_recent) && (sign < 0 || self.inherited_up_limit) {
                return 0;
            }
            let moved: i64 = self.changes.iter().filter(|it| is_recent(it.0)).map(|it| it.1).sum();
            let (start, value) = ((current - moved).max(0), i64::from(policy.value));
            let step = if policy.unit == "Percent" {
                start.saturating_mul(value).saturating_add(99) / 100
            } else {
                value
            };
            (step - sign * moved).max(0)
        };
        let is_understood = matches!(rules.select_policy.as_str(), "" | "Max" | "Min")
            && rules.policies.iter().all(|it| matches!(it.unit.as_str(), "Pods" | "Percent"));
        let allowances = rules.policies.iter().map(of_policy);
        match rules.select_policy.as_str() {
            "Disabled" => None,
            // A rule that is newer than this code may forbid a scale-down.
            _ if sign < 0 && !is_understood => None,
            "Min" => allowances.min(),
            _ => allowances.max(),
        }
        .unwrap_or(0)
    }
}

/// The stabilization windows for scaling up and down.
fn windows(spec: &Spec, default_down: Duration) -> (SignedDuration, SignedDuration) {
    let window = |rules: Option<&ScalingRules>| Some(seconds(rules?.stabilization_window_seconds?));
    let (up, down) = spec.behavior.as_ref().map(|it| (&it.scale_up, &it.scale_down)).unzip();
    let default_down = default_down.try_into().unwrap_or(SignedDuration::MAX);
    (window(up).unwrap_or_default(), window(down).unwrap_or(default_down))
}

fn seconds(count: i32) -> SignedDuration {
    SignedDuration::from_secs(count.into())
}
