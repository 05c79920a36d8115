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
use crate::nodes::{NodeRef, NodeSettings, Now};
use crate::patch::ConditionPatch;
use crate::pods::PodRef;
use crate::views::Truth;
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

/// What the API server says of a node's Lease.
#[derive(Clone, Copy, Debug, Default)]
pub enum Live {
    #[default]
    NotRead,
    Renewed(Option<Timestamp>),
    Failed,
}

/// The watch over one node. It starts anew when the key moves or the gate reopens, so time in which the node
/// could not reach the API server never counts against it.
#[derive(Clone, Debug)]
pub struct Vigil {
    pub node: Meta,
    /// The last sign of life other than the cached Lease.
    heard: Instant,
    posted: Option<Timestamp>,
    /// The renewal that the last live read found, in case the cache stays behind.
    renewed: Option<Timestamp>,
}

impl Vigil {
    pub fn resume(earlier: Option<&Self>, node: &Object<Node>, now: Now) -> Self {
        let posted = node.condition("Ready").and_then(|ready| ready.last_heartbeat_time);
        let fresh = Self { node: node.meta.clone(), heard: now.0, posted, renewed: None };
        match earlier.filter(|it| it.node.uid == node.meta.uid && it.posted == posted) {
            Some(earlier) => Self { heard: earlier.heard, renewed: earlier.renewed, ..fresh },
            None => fresh,
        }
    }
}

pub struct View<'a> {
    pub settings: &'a NodeSettings,
    pub node: NodeRef,
    pub lease: Option<Arc<Object<Lease>>>,
    pub vigil: Vigil,
    pub now: Now,
    pub time: Timestamp,
}

#[derive(Debug)]
pub struct Plan {
    pub vigil: Vigil,
    pub time: Timestamp,
    pub wake: Option<Duration>,
    /// If set, nothing else is: the rest follows from the new conditions.
    pub silence: Option<Silence>,
    pub edit: Option<Edit>,
    pub unready: Vec<PodRef>,
}

#[derive(Debug)]
pub struct Silence {
    pub conditions: Vec<ConditionPatch>,
    pub was_ready: bool,
}

#[derive(Debug)]
pub struct Edit {
    pub patch: Value,
    /// It lifts the taint that the API server gives to every new node.
    pub registers: bool,
}

impl View<'_> {
    fn grace(&self) -> Duration {
        let started = self.node.readiness().is_some();
        if started { self.settings.monitor_grace } else { self.settings.startup_grace }
    }

    fn grace_left(&self) -> Duration {
        let heard = self.lease.as_ref().map_or(self.vigil.heard, |lease| lease.seen.max(self.vigil.heard));
        self.now.left(heard, self.grace())
    }

    fn renewed(&self) -> Option<Timestamp> {
        self.lease.as_ref()?.spec.renew_time
    }

    /// Whether the caches say that the node has fallen silent, and its status does not say so yet.
    pub fn is_overdue(&self) -> bool {
        self.node.readiness() != Some(Truth::Unknown) && self.grace_left().is_zero()
    }

    /// Whether a node that was marked silent has renewed its Lease since, and has yet to post its status.
    fn is_reviving(&self) -> bool {
        let marked = self.node.condition("Ready").and_then(|ready| ready.last_transition_time);
        let lately = self.lease.as_ref().is_some_and(|it| !self.now.left(it.seen, self.grace()).is_zero());
        lately && self.renewed() > marked
    }
}

pub fn plan(mut view: View, live: Live, pods: impl FnOnce() -> Vec<PodRef>) -> Plan {
    let time = whole_seconds(view.time);
    let mut silence = None;
    if view.is_overdue() {
        match live {
            Live::NotRead => {}
            Live::Failed => view.vigil.heard = view.now.0,
            Live::Renewed(Some(at)) if ![view.renewed(), view.vigil.renewed].contains(&Some(at)) => {
                (view.vigil.heard, view.vigil.renewed) = (view.now.0, Some(at));
            }
            Live::Renewed(_) => silence = Some(silenced(&view.node, time)),
        }
    }
    if silence.is_some() {
        return Plan { vigil: view.vigil, time, wake: None, silence, edit: None, unready: Vec::new() };
    }
    let silent = view.node.readiness() == Some(Truth::Unknown) && !view.is_reviving();
    let mut unready = if silent { pods() } else { Vec::new() };
    unready.retain(|pod| pod.condition("Ready").is_some_and(|ready| ready.status != Truth::False));
    let wake = (!silent).then(|| view.grace_left());
    Plan { edit: edit(&view.node, time), vigil: view.vigil, time, wake, silence, unready }
}

fn silenced(node: &Object<Node>, time: Timestamp) -> Silence {
    let unknown = |kind| {
        let patch = ConditionPatch::new(kind, Truth::Unknown).last_transition_time(time);
        match node.condition(kind) {
            Some(condition) if condition.status == Truth::Unknown => None,
            Some(_) => Some(patch.reason("NodeStatusUnknown", "Kubelet stopped posting node status.")),
            None => Some(
                patch
                    .reason("NodeStatusNeverUpdated", "Kubelet never posted node status.")
                    .last_heartbeat_time(node.meta.created),
            ),
        }
    };
    let kinds = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"];
    Silence { conditions: kinds.into_iter().filter_map(unknown).collect(), was_ready: node.is_ready() }
}

fn edit(node: &Object<Node>, time: Timestamp) -> Option<Edit> {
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
    (!patch.is_empty()).then(|| Edit { patch: patch.into(), registers })
}
