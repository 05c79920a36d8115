//! Changes single conditions in a status that others write too, such as a pod's or a node's.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use shoal_actors::Patch;

use crate::views::ConditionStatus;

/// The fields to write in the condition of one type. In a patch, the fields that are not set keep their values.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ConditionPatch {
    #[serde(rename = "type")]
    kind: &'static str,
    pub status: ConditionStatus,
    #[serde(flatten)]
    explanation: Option<Explanation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_transition_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_heartbeat_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_update_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    observed_generation: Option<i64>,
}

/// `None` is sent as `null`, which removes the field.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
struct Explanation {
    reason: Option<&'static str>,
    message: Option<String>,
}

impl ConditionPatch {
    pub fn new(kind: &'static str, status: ConditionStatus) -> Self {
        Self { kind, status, ..Self::default() }
    }

    /// Sets the reason and the message.
    pub fn reason(self, reason: &'static str, message: &str) -> Self {
        Self {
            explanation: Some(Explanation { reason: Some(reason), message: Some(message.into()) }),
            ..self
        }
    }

    pub fn given_reason(&self) -> Option<&'static str> {
        self.explanation.as_ref()?.reason
    }

    /// Removes the reason and the message.
    pub fn clear_reason(self) -> Self {
        Self { explanation: Some(Explanation::default()), ..self }
    }

    pub fn last_transition_time(self, time: Timestamp) -> Self {
        Self { last_transition_time: Some(time), ..self }
    }

    pub fn last_heartbeat_time(self, time: Timestamp) -> Self {
        Self { last_heartbeat_time: Some(time), ..self }
    }

    pub fn last_update_time(self, time: Timestamp) -> Self {
        Self { last_update_time: Some(time), ..self }
    }

    pub fn observed_generation(self, generation: i64) -> Self {
        Self { observed_generation: Some(generation), ..self }
    }

    /// A strategic merge patch of the `status` subresource. Conditions of other types stay.
    pub fn status_patch(conditions: &[Self]) -> Patch {
        Patch::strategic(json!({"status": {"conditions": conditions}})).of_status()
    }

    /// Adds this after the conditions in `json`, which is an object for an update or the body of a larger patch.
    pub fn append_to(&self, json: &mut Value) {
        let mut conditions = json["status"]["conditions"].as_array().cloned().unwrap_or_default();
        conditions.push(json!(self));
        json["status"]["conditions"] = conditions.into();
    }
}
