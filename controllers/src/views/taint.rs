//! The taints of nodes and devices, and their tolerations.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shoal_actors::Text;

/// The node's `Ready` condition is false.
pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
/// The node's `Ready` condition is unknown, because its heartbeats have stopped.
pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
/// The node is cordoned.
pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
/// The node is short of memory.
pub const MEMORY_PRESSURE: &str = "node.kubernetes.io/memory-pressure";
/// The node is short of disk space.
pub const DISK_PRESSURE: &str = "node.kubernetes.io/disk-pressure";
/// The node is short of process IDs.
pub const PID_PRESSURE: &str = "node.kubernetes.io/pid-pressure";
/// The node's pod network is not set up.
pub const NETWORK_UNAVAILABLE: &str = "node.kubernetes.io/network-unavailable";
/// An operator has declared that the node is shut down.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// The effect that keeps new pods off a node.
pub const NO_SCHEDULE: &str = "NoSchedule";
/// The effect that also evicts the pods that are there.
pub const NO_EXECUTE: &str = "NoExecute";

/// One of a node's taints. It holds every field, so a list of them can be written back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    /// Its key.
    pub key: Text,
    /// Its value, often empty.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub value: Text,
    /// What it does to pods that do not tolerate it.
    pub effect: Text,
    /// When it was added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Timestamp>,
}

impl Taint {
    /// Whether it declares the node to be shut down. With an effect that is newer than this code, it may mean less.
    pub fn is_out_of_service(&self) -> bool {
        self.key == OUT_OF_SERVICE
            && matches!(self.effect.as_str(), "" | NO_SCHEDULE | "PreferNoSchedule" | NO_EXECUTE)
    }

    /// Whether it is the `NoExecute` taint of a node that is not ready or unreachable.
    pub fn is_health_eviction(&self) -> bool {
        self.effect == NO_EXECUTE && (self.key == NOT_READY || self.key == UNREACHABLE)
    }
}

/// One of a pod's tolerations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Toleration {
    /// The taint's key; empty for any.
    pub key: Text,
    /// `Exists`, `Lt`, `Gt`, or `Equal`, which is also what empty means.
    pub operator: Text,
    /// The value that the taint's is compared with.
    pub value: Text,
    /// The taint's effect; empty for any.
    pub effect: Text,
    /// How long it holds off eviction; for ever if unset.
    pub toleration_seconds: Option<i64>,
}

/// Whether a toleration covers a taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tolerance {
    /// It does, for however short a time.
    Yes,
    /// It does not.
    No,
    /// That depends on an operator which is newer than this code.
    Unknown,
}

impl Toleration {
    /// Whether it covers `taint`.
    pub fn tolerance_of(&self, taint: &Taint) -> Tolerance {
        let fits = |wanted: &Text, found: &Text| wanted.is_empty() || wanted == found;
        // Only the usual spelling of an integer counts, so not `+1` or `007`.
        let number = |text: &Text| text.parse::<i64>().ok().filter(|it| it.to_string() == **text);
        let numbers = || number(&taint.value).zip(number(&self.value));
        let covers = match self.operator.as_str() {
            _ if !fits(&self.key, &taint.key) || !fits(&self.effect, &taint.effect) => false,
            "" | "Equal" => self.value == taint.value,
            "Exists" => true,
            "Lt" => numbers().is_some_and(|(found, bound)| found < bound),
            "Gt" => numbers().is_some_and(|(found, bound)| found > bound),
            _ => return Tolerance::Unknown,
        };
        if covers { Tolerance::Yes } else { Tolerance::No }
    }

    /// Whether nobody can tell here if it covers `taint`. That must never cost a pod its place.
    pub fn is_undecided_about(&self, taint: &Taint) -> bool {
        self.tolerance_of(taint) == Tolerance::Unknown
    }

    /// Whether it surely covers `taint`, for however short a time.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerance_of(taint) == Tolerance::Yes
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tolerations_match_as_the_api_defines() {
        let taint =
            Taint { key: "gpu".into(), value: "a".into(), effect: NO_EXECUTE.into(), time_added: None };
        let cases = [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "gpu", "operator": "Exists", "effect": NO_EXECUTE}), true),
            (json!({"key": "gpu", "operator": "Exists", "effect": NO_SCHEDULE}), false),
            (json!({"key": "ssd", "operator": "Exists"}), false),
            (json!({"key": "gpu", "value": "a", "tolerationSeconds": 0}), true),
            (json!({"key": "gpu", "operator": "Equal"}), false),
            (json!({"key": "gpu", "operator": "Resembles", "value": "a"}), false),
        ];
        for (toleration, expected) in cases {
            assert_eq!(
                Toleration::deserialize(&toleration).unwrap().tolerates(&taint),
                expected,
                "{toleration}"
            );
        }
    }

    #[test]
    fn lt_and_gt_compare_the_taints_number_with_the_tolerations() {
        let cases = [
            ("950", "Gt", "900", true),
            ("900", "Gt", "900", false),
            ("950", "Lt", "900", false),
            ("-3", "Lt", "0", true),
            ("1000", "Gt", "999", true),
            ("0950", "Gt", "900", false),
            ("950", "Gt", "+900", false),
            ("", "Lt", "1", false),
            ("9223372036854775808", "Gt", "1", false),
        ];
        for (found, operator, bound, expected) in cases {
            let taint = Taint { key: "sla".into(), value: found.into(), ..Taint::default() };
            let toleration =
                Toleration { operator: operator.into(), value: bound.into(), ..Toleration::default() };
            assert_eq!(toleration.tolerates(&taint), expected, "{found} {operator} {bound}");
        }
    }
}
