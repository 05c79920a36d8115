//! The plan for one node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use shoal_actors::{FirstSeen, Meta, Object};

use super::taints;
use crate::condition::whole_seconds;
use crate::nodes::{MonotonicNow, NodeRef, NodeSettings};
use crate::patch::ConditionPatch;
use crate::pods::PodRef;
use crate::views::ConditionStatus;
use crate::views::lease::Lease;
use crate::views::node::Node;

/// Labels that older software reads, each after the label that it mirrors.
const MIRRORED: [(&str, &str); 2] =
    [("kubernetes.io/os", "beta.kubernetes.io/os"), ("kubernetes.io/arch", "beta.kubernetes.io/arch")];

/// The result of reading a node's Lease live.
#[derive(Clone, Copy, Debug, Default)]
pub enum LiveLease {
    #[default]
    NotRead,
    Renewed(Option<Timestamp>),
    Failed,
}

/// When each heartbeat was first seen. Every replica notes this, so a move of the key does not hide a dead node.
#[derive(Clone, Default)]
pub struct Heartbeats {
    pub of_leases: FirstSeen,
    pub of_statuses: FirstSeen,
}

impl Heartbeats {
    pub fn of_lease(lease: &Lease) -> String {
        lease.spec.renew_time.unwrap_or_default().to_string()
    }

    pub fn of_status(node: &Node) -> String {
        status_heartbeat(node).unwrap_or_default().to_string()
    }

    /// What is left of the grace periods that began with each of a node's last heartbeats. A node gets up to a whole
    /// new one after an outage, in which it could not report.
    pub fn grace_left(
        &self,
        node: &Object<Node>,
        lease: Option<&Object<Lease>>,
        settings: &NodeSettings,
    ) -> GraceLeft {
        let grace = grace(node, settings);
        let of_lease = |lease: &Object<Lease>| {
            self.of_leases.left(&lease.meta.uid, &Self::of_lease(lease), grace, grace)
        };
        GraceLeft {
            lease: lease.map(of_lease).unwrap_or_default(),
            status: self.of_statuses.left(&node.meta.uid, &Self::of_status(node), grace, grace),
        }
    }
}

/// The answer of [`Heartbeats::grace_left`].
#[derive(Clone, Copy)]
pub struct GraceLeft {
    lease: Duration,
    status: Duration,
}

fn status_heartbeat(node: &Node) -> Option<Timestamp> {
    node.condition("Ready")?.last_heartbeat_time
}

fn grace(node: &Node, settings: &NodeSettings) -> Duration {
    if node.readiness().is_some() { settings.monitor_grace } else { settings.startup_grace }
}

/// The heartbeats seen from one node while this replica has held its key with the write gate open. The API server
/// took writes all that time, so this can show a node to be silent even while the caches lag.
#[derive(Clone, Debug)]
pub struct NodeHealth {
    pub node: Meta,
    /// When the last heartbeat other than a change of the cached Lease was seen.
    last_heartbeat: Instant,
    status_heartbeat: Option<Timestamp>,
    /// The renewal that the last live read found, in case the cache stays behind.
    renewed: Option<Timestamp>,
    /// When a live read last failed, or found a renewal that the cache lacked.
    extended: Option<Instant>,
}

impl NodeHealth {
    pub fn resume(earlier: Option<&Self>, node: &Object<Node>, now: MonotonicNow) -> Self {
        let status_heartbeat = status_heartbeat(node);
        let fresh = Self {
            node: node.meta.clone(),
            last_heartbeat: now.0,
            status_heartbeat,
            renewed: None,
            extended: None,
        };
        match earlier.filter(|it| it.node.uid == node.meta.uid && it.status_heartbeat == status_heartbeat) {
            Some(earlier) => Self { node: fresh.node, ..*earlier },
            None => fresh,
        }
    }
}

pub struct Inputs<'a> {
    pub settings: &'a NodeSettings,
    pub node: NodeRef,
    pub lease: Option<Arc<Object<Lease>>>,
    pub node_health: NodeHealth,
    pub observed: GraceLeft,
    pub now: MonotonicNow,
    pub time: Timestamp,
}

#[derive(Debug)]
pub struct Plan {
    pub node_health: NodeHealth,
    pub time: Timestamp,
    pub requeue: Option<Duration>,
    /// If this is set, nothing else is. The taints and the pods follow from the new conditions in the next reconcile.
    pub mark_unknown: Option<MarkUnknown>,
    pub edit: Option<NodePatch>,
    pub unready: Vec<PodRef>,
}

#[derive(Debug)]
pub struct MarkUnknown {
    pub conditions: Vec<ConditionPatch>,
    pub was_ready: bool,
}

#[derive(Debug)]
pub struct NodePatch {
    pub patch: Value,
    /// Whether it removes the taint that the API server gives to every new node.
    pub registers: bool,
    pub taints: taints::TaintChange,
}

impl Inputs<'_> {
    fn grace(&self) -> Duration {
        grace(&self.node, self.settings)
    }

    fn grace_left(&self) -> Duration {
        let last_heartbeat = self
            .lease
            .as_ref()
            .map_or(self.node_health.last_heartbeat, |lease| lease.seen.max(self.node_health.last_heartbeat));
        let left = |since| self.now.left(since, self.grace());
        let observed = self.observed.lease.max(self.observed.status);
        left(last_heartbeat).min(observed).max(self.node_health.extended.map(left).unwrap_or_default())
    }

    fn renewed(&self) -> Option<Timestamp> {
        self.lease.as_ref()?.spec.renew_time
    }

    /// Whether the caches show no heartbeat for a whole grace period, and the node is not marked `Unknown` yet.
    pub fn is_overdue(&self) -> bool {
        self.node.readiness() != Some(ConditionStatus::Unknown) && self.grace_left().is_zero()
    }

    /// Whether a node that was marked `Unknown` has renewed its Lease since, and has yet to post its status.
    fn is_recovering(&self) -> bool {
        let marked = self.node.condition("Ready").and_then(|ready| ready.last_transition_time);
        let lately = self.lease.as_ref().is_some_and(|it| !self.now.left(it.seen, self.grace()).is_zero());
        lately && !self.observed.lease.is_zero() && self.renewed() > marked
    }
}

pub fn plan(mut view: Inputs, live: LiveLease, pods: impl FnOnce() -> Vec<PodRef>) -> Plan {
    let time = whole_seconds(view.time);
    let mut mark_unknown = None;
    if view.is_overdue() {
        match live {
            LiveLease::NotRead => {}
            LiveLease::Failed => view.node_health.extended = Some(view.now.0),
            LiveLease::Renewed(Some(at))
                if ![view.renewed(), view.node_health.renewed].contains(&Some(at)) =>
            {
                (view.node_health.extended, view.node_health.renewed) = (Some(view.now.0), Some(at));
            }
            LiveLease::Renewed(_) => mark_unknown = Some(unknown_conditions(&view.node, time)),
        }
    }
    if mark_unknown.is_some() {
        return Plan {
            node_health: view.node_health,
            time,
            requeue: None,
            mark_unknown,
            edit: None,
            unready: Vec::new(),
        };
    }
    let is_unreachable = view.node.readiness() == Some(ConditionStatus::Unknown) && !view.is_recovering();
    let mut unready = if is_unreachable { pods() } else { Vec::new() };
    unready.retain(|pod| pod.condition("Ready").is_some_and(|ready| ready.status != ConditionStatus::False));
    let requeue = (!is_unreachable).then(|| view.grace_left());
    Plan { edit: edit(&view.node, time), node_health: view.node_health, time, requeue, mark_unknown, unready }
}

fn unknown_conditions(node: &Object<Node>, time: Timestamp) -> MarkUnknown {
    let unknown = |kind| {
        let patch = ConditionPatch::new(kind, ConditionStatus::Unknown).last_transition_time(time);
        match node.condition(kind) {
            Some(condition) if condition.status == ConditionStatus::Unknown => None,
            Some(_) => Some(patch.reason("NodeStatusUnknown", "Kubelet stopped posting node status.")),
            None => Some(
                patch
                    .reason("NodeStatusNeverUpdated", "Kubelet never posted node status.")
                    .last_heartbeat_time(node.meta.created),
            ),
        }
    };
    let kinds = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"];
    MarkUnknown { conditions: kinds.into_iter().filter_map(unknown).collect(), was_ready: node.is_ready() }
}

fn edit(node: &Object<Node>, time: Timestamp) -> Option<NodePatch> {
    let mirror = |(source, copy): (&str, &str)| {
        let value = node.meta.labels.get(source).filter(|value| node.meta.labels.get(copy) != Some(value))?;
        Some((copy.to_owned(), Value::from(value)))
    };
    let labels: Map<_, _> = MIRRORED.into_iter().filter_map(mirror).collect();
    let wanted = taints::wanted(node, time);
    let registers = node.spec.taints.iter().any(|it| taints::is_initial(it) && !wanted.contains(it));
    let mut patch = Map::new();
    if !labels.is_empty() {
        patch.insert("metadata".into(), json!({"labels": labels}));
    }
    if wanted != *node.spec.taints {
        patch.insert("spec".into(), json!({"taints": wanted}));
    }
    let taints = taints::TaintChange::between(&node.spec.taints, &wanted);
    (!patch.is_empty()).then(|| NodePatch { patch: patch.into(), registers, taints })
}
