//! The taints that follow from a node's conditions.

use jiff::Timestamp;
use shoal_actors::Meta;
use tracing::info;

use crate::views::ConditionStatus;
use crate::views::node::Node;
use crate::views::taint::{
    DISK_PRESSURE, MEMORY_PRESSURE, NETWORK_UNAVAILABLE, NO_EXECUTE, NO_SCHEDULE, NOT_READY, PID_PRESSURE,
    Taint, UNREACHABLE, UNSCHEDULABLE,
};

/// How a write changes a node's taints, each as `key:effect`.
#[derive(Debug)]
pub struct TaintChange {
    added: Vec<String>,
    removed: Vec<String>,
}

impl TaintChange {
    pub fn between(old: &[Taint], new: &[Taint]) -> Self {
        let only_in = |these: &[Taint], others: &[Taint]| {
            these
                .iter()
                .filter(|it| !others.contains(it))
                .map(|it| format!("{}:{}", it.key, it.effect))
                .collect()
        };
        Self { added: only_in(new, old), removed: only_in(old, new) }
    }

    pub fn log(&self, node: &Meta) {
        let Self { added, removed } = self;
        if !(added.is_empty() && removed.is_empty()) {
            info!(node = %node.name, ?added, ?removed, "changed a node's taints");
        }
    }
}

/// A `NoSchedule` taint, and the condition that calls for it.
const BY_CONDITION: [(&str, &str, ConditionStatus); 6] = [
    (NOT_READY, "Ready", ConditionStatus::False),
    (UNREACHABLE, "Ready", ConditionStatus::Unknown),
    (MEMORY_PRESSURE, "MemoryPressure", ConditionStatus::True),
    (DISK_PRESSURE, "DiskPressure", ConditionStatus::True),
    (PID_PRESSURE, "PIDPressure", ConditionStatus::True),
    (NETWORK_UNAVAILABLE, "NetworkUnavailable", ConditionStatus::True),
];

/// Whether it is the taint that the API server puts on every new node.
pub fn is_initial(taint: &Taint) -> bool {
    taint.key == NOT_READY && taint.effect == NO_SCHEDULE && taint.time_added.is_none()
}

/// The `NoExecute` taint that an unhealthy node should get.
pub fn eviction(node: &Node, time: Timestamp) -> Option<Taint> {
    match node.readiness()? {
        ConditionStatus::True => None,
        ConditionStatus::False => Some(taint(NOT_READY, NO_EXECUTE, time)),
        ConditionStatus::Unknown => Some(taint(UNREACHABLE, NO_EXECUTE, time)),
    }
}

/// All the taints that a node should have. It never adds a first `NoExecute` taint, which is rate-limited per zone.
pub fn wanted(node: &Node, time: Timestamp) -> Vec<Taint> {
    let holds = |kind, status| node.condition(kind).is_some_and(|it| it.status == status);
    let rules = BY_CONDITION.map(|(key, kind, status)| (key, holds(kind, status)));
    let rules = rules.into_iter().chain([(UNSCHEDULABLE, node.spec.unschedulable)]);
    let mut taints = node.spec.taints.to_vec();
    for (key, due) in rules {
        let is_it = |taint: &Taint| taint.key == key && taint.effect == NO_SCHEDULE;
        if !due {
            taints.retain(|taint| !is_it(taint));
        } else if !taints.iter().any(is_it) {
            taints.push(taint(key, NO_SCHEDULE, time));
        }
    }
    if node.readiness().is_some() && taints.iter().any(Taint::is_health_eviction) {
        let due = eviction(node, time);
        taints.retain(|it| !it.is_health_eviction() || due.as_ref().is_some_and(|due| due.key == it.key));
        if !taints.iter().any(Taint::is_health_eviction) {
            taints.extend(due);
        }
    }
    taints
}

fn taint(key: &str, effect: &str, time: Timestamp) -> Taint {
    Taint { key: key.into(), effect: effect.into(), time_added: Some(time), ..Taint::default() }
}
