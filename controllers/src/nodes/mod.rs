//! The health of nodes, what becomes of their pods, and their pod ranges.

pub mod ipam;
pub mod lifecycle;
pub mod pod_gc;
pub mod taint_eviction;
#[cfg(test)]
mod testing;
pub mod ttl;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use shoal_actors::{Cache, Key, Kind, Meta, Namespace, Object};

pub use self::ipam::ranges::{PodRanges, PodRangesError};
use crate::patch::ConditionPatch;
use crate::pods::eviction;
use crate::views::node::Node;
use crate::views::pod::Pod;

type NodeRef = Arc<Object<Node>>;

/// The account that the lifecycle, taint eviction and IPAM controllers share.
const ACCOUNT: &str = "node-controller";

/// When a node counts as dead, and how fast its pods leave.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeSettings {
    /// How long a node is unhealthy before it may get a `NoExecute` taint.
    pub monitor_period: Duration,
    /// How long a node may go without a heartbeat.
    pub monitor_grace: Duration,
    /// The same for one that has never posted its status.
    pub startup_grace: Duration,
    /// Nodes a second that get a `NoExecute` taint in each zone.
    pub eviction_rate: f32,
    /// The same in a large zone that is unhealthy.
    pub secondary_eviction_rate: f32,
    /// The share of nodes, three at least, whose failure makes a zone unhealthy.
    pub unhealthy_zone_threshold: f32,
    /// A zone with more nodes than this is large.
    pub large_zone_threshold: usize,
    /// How many ended pods may exist; 0 for any number.
    pub ended_pod_threshold: usize,
    /// Where nodes' pod ranges come from. Without it they get none.
    pub pod_ranges: Option<PodRanges>,
}

impl Default for NodeSettings {
    fn default() -> Self {
        Self {
            monitor_period: Duration::from_secs(5),
            monitor_grace: Duration::from_secs(50),
            startup_grace: Duration::from_secs(60),
            eviction_rate: 0.1,
            secondary_eviction_rate: 0.01,
            unhealthy_zone_threshold: 0.55,
            large_zone_threshold: 50,
            ended_pod_threshold: 12_500,
            pod_ranges: None,
        }
    }
}

/// The monotonic time of a reconcile. Waits that end in an eviction use it, because the wall clock can jump.
#[derive(Clone, Copy, Debug)]
struct MonotonicNow(Instant);

impl Default for MonotonicNow {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl MonotonicNow {
    /// What is left of a wait that began at `since`.
    fn left(self, since: Instant, wait: Duration) -> Duration {
        wait.saturating_sub(self.0.saturating_duration_since(since))
    }
}

fn node_key(name: &str) -> Key {
    Key::new(&Node::resource(), &Namespace::default(), &name.into())
}

/// The node that a pod is bound to, if it is bound and the node is known.
fn node_of(pod: &Pod, nodes: &Cache<Node>) -> Option<NodeRef> {
    nodes.get(&Namespace::default(), &pod.spec.node_name.as_deref()?.into())
}

/// [`eviction::disruption`], about the pod's present generation.
fn disruption(pod: &Meta, reason: &'static str, message: &str, now: Timestamp) -> ConditionPatch {
    eviction::disruption(reason, message, now).observed_generation(pod.generation)
}
