//! Status conditions that we write back. Other controllers' conditions and unknown fields are preserved.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use shoal_actors::Text;

const OBSERVED_GENERATION: &str = "observedGeneration";

/// `time` as the API server stores it.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// One entry of `status.conditions`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    /// Its `type`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// `True`, `False`, or whatever else its writer chose.
    pub status: Text,
    /// Why, in UpperCamelCase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text>,
    /// Why, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Box<str>>,
    /// When `status` last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Timestamp>,
    /// When it was last renewed, on Deployments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<Timestamp>,
    /// When it was last checked, on Jobs and pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_probe_time: Option<Timestamp>,
    /// Every other field.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Condition {
    /// A condition that took this state at `now`, cut to the whole seconds that the API server stores.
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str, now: Timestamp) -> Self {
        Self {
            kind: kind.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: (!reason.is_empty()).then(|| reason.into()),
            message: (!message.is_empty()).then(|| message.into()),
            last_transition_time: Some(whole_seconds(now)),
            ..Self::default()
        }
    }

    /// The same, about that generation of its object.
    pub fn of_generation(mut self, generation: i64) -> Self {
        self.other.insert(OBSERVED_GENERATION.into(), generation.into());
        self
    }

    /// The generation of its object that it is about, if it says.
    pub fn observed_generation(&self) -> Option<i64> {
        self.other.get(OBSERVED_GENERATION)?.as_i64()
    }

    /// Whether its status is `True`.
    pub fn holds(&self) -> bool {
        self.status == "True"
    }

    /// Whether it gives that reason.
    pub fn has_reason(&self, reason: &str) -> bool {
        self.reason.as_deref() == Some(reason)
    }
}

/// A `status.conditions` list. It reads JSON's `null` as empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    /// The condition of that type.
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|it| it.kind == kind)
    }

    /// Whether the condition of that type is `True`.
    pub fn holds(&self, kind: &str) -> bool {
        self.get(kind).is_some_and(Condition::holds)
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Every condition, in order.
    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    /// Like [`Conditions::replace_last`], but leaves alone a condition that has this status and reason already.
    pub fn set(&mut self, new: Condition) {
        if self.get(&new.kind).is_none_or(|old| (&old.status, &old.reason) != (&new.status, &new.reason)) {
            self.replace_last(new);
        }
    }

    /// Puts `new` last, in place of any of its type. The transition time moves only with the status.
    pub fn replace_last(&mut self, mut new: Condition) {
        if let Some(old) = self.get(&new.kind).filter(|old| old.status == new.status) {
            new.last_transition_time = old.last_transition_time;
        }
        self.remove(&new.kind);
        self.0.push(new);
    }

    /// Like [`Conditions::replace_last`], but a condition keeps its place in the list.
    pub fn replace_in_place(&mut self, new: Condition) {
        let place = self.0.iter().position(|it| it.kind == new.kind);
        self.replace_last(new);
        if let Some(tail) = place.and_then(|place| self.0.get_mut(place..)) {
            tail.rotate_right(1);
        }
    }

    /// Drops the condition of that type.
    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|it| it.kind != kind);
    }
}

impl<'de> Deserialize<'de> for Conditions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut conditions = Option::<Vec<Condition>>::deserialize(deserializer)?.unwrap_or_default();
        conditions.shrink_to_fit();
        Ok(Self(conditions))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::time;

    #[test]
    fn foreign_conditions_survive_and_times_move_only_with_the_status() {
        let foreign = json!({"type": "Theirs", "status": "Maybe", "severity": {"level": 3}});
        let mut conditions = Conditions::deserialize(json!([foreign])).unwrap();
        for (holds, reason, now, since) in [(true, "A", 1, 1), (true, "B", 2, 1), (false, "B", 3, 3)] {
            conditions.set(Condition::new("Ours", holds, reason, "", time(now)));
            let status = if holds { "True" } else { "False" };
            let ours = json!({"type": "Ours", "status": status, "reason": reason, "lastTransitionTime": time(since)});
            assert_eq!(json!(conditions), json!([foreign, ours]));
        }
    }
}
