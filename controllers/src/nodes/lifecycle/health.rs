//! The plan for one node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1 as coordination;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shoal_actors::{Kind, Meta, Object, Resource, Slim};

use super::taints;
use crate::condition::whole_seconds;
use crate::nodes::{MonotonicNow, NodeRef, NodeSettings};
use crate::patch::ConditionPatch;
use crate::pods::PodRef;
use crate::views::ConditionStatus;
use crate::views::node::Node;

/// Labels that older software reads, each after the label that it mirrors.
const MIRRORED: [(&str, &str); 2] =
    [("kubernetes.io/os", "beta.kubernetes.io/os"), ("kubernetes.io/arch", "beta.kubernetes.io/arch")];

#[derive(Debug, Deserialize)]
pub struct Lease {
    #[serde(default)]
    pub spec: LeaseSpec,
    /// When this replica first saw this version. A node's own clock may be wrong.
    #[serde(skip, default = "Instant::now")]
    pub seen: Instant,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LeaseSpec {
    pub renew_time: Option<Timestamp>,
}

impl Kind for Lease {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<coordination::Lease>()
    }
}

/// The result of reading a node's Lease live.
#[derive(Clone, Copy, Debug, Default)]
pub enum LiveLease {
    #[default]
    NotRead,
    Renewed(Option<Timestamp>),
    Failed,
}

/// The heartbeats seen from one node. It starts anew when the key moves or the write gate reopens, so time in which the
/// node could not reach the API server never counts against it.
#[derive(Clone, Debug)]
pub struct NodeHealth {
    pub node: Meta,
    /// When the last heartbeat other than a change of the cached Lease was seen.
    last_heartbeat: Instant,
    status_heartbeat: Option<Timestamp>,
    /// The renewal that the last live read found, in case the cache stays behind.
    renewed: Option<Timestamp>,
}

impl NodeHealth {
    pub fn resume(earlier: Option<&Self>, node: &Object<Node>, now: MonotonicNow) -> Self {
        let status_heartbeat = node.condition("Ready").and_then(|ready| ready.last_heartbeat_time);
        let fresh = Self { node: node.meta.clone(), last_heartbeat: now.0, status_heartbeat, renewed: None };
        match earlier.filter(|it| it.node.uid == node.meta.uid && it.status_heartbeat == status_heartbeat) {
            Some(earlier) => {
                Self { last_heartbeat: earlier.last_heartbeat, renewed: earlier.renewed, ..fresh }
            }
            None => fresh,
        }
    }
}

pub struct Inputs<'a> {
    pub settings: &'a NodeSettings,
    pub node: NodeRef,
    pub lease: Option<Arc<Object<Lease>>>,
    pub node_health: NodeHealth,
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
}

impl Inputs<'_> {
    fn grace(&self) -> Duration {
        let started = self.node.readiness().is_some();
        if started { self.settings.monitor_grace } else { self.settings.startup_grace }
    }

    fn grace_left(&self) -> Duration {
        let last_heartbeat = self
            .lease
            .as_ref()
            .map_or(self.node_health.last_heartbeat, |lease| lease.seen.max(self.node_health.last_heartbeat));
        self.now.left(last_heartbeat, self.grace())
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
        lately && self.renewed() > marked
    }
}

pub fn plan(mut view: Inputs, live: LiveLease, pods: impl FnOnce() -> Vec<PodRef>) -> Plan {
    let time = whole_seconds(view.time);
    let mut mark_unknown = None;
    if view.is_overdue() {
        match live {
            LiveLease::NotRead => {}
            LiveLease::Failed => view.node_health.last_heartbeat = view.now.0,
            LiveLease::Renewed(Some(at))
                if ![view.renewed(), view.node_health.renewed].contains(&Some(at)) =>
            {
                (view.node_health.last_heartbeat, view.node_health.renewed) = (view.now.0, Some(at));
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
    (!patch.is_empty()).then(|| NodePatch { patch: patch.into(), registers })
}
