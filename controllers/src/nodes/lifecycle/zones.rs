//! Which unhealthy node gets its `NoExecute` taint next. Many nodes that fail together point to a fault in
//! the network, which evictions would only make worse.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use shoal_actors::{Object, Uid};

use super::taints;
use crate::condition::whole_seconds;
use crate::nodes::{MonotonicNow, NodeRef, NodeSettings};
use crate::views::ConditionStatus;
use crate::views::node::Node;
use crate::views::taint::Taint;

/// A node with this label does not count towards the health of its zone.
const EXCLUDED: &str = "node.kubernetes.io/exclude-disruption";

/// A region, and a zone in it.
type Zone = (String, String);

/// The state of each zone's rate limit. A new one makes every zone wait a full interval, so a handover never speeds
/// evictions up.
#[derive(Clone, Debug)]
pub struct EvictionLimiter {
    began: Instant,
    last_taint: BTreeMap<Zone, Instant>,
    /// Since when each node has waited for its taint.
    waiting: HashMap<Uid, Instant>,
    pauses: BTreeSet<EvictionPause>,
}

impl EvictionLimiter {
    pub fn new(now: MonotonicNow) -> Self {
        Self { began: now.0, last_taint: BTreeMap::new(), waiting: HashMap::new(), pauses: BTreeSet::new() }
    }
}

/// Why a zone's unhealthy nodes get no taint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionPause {
    pub zone: String,
    pub why: &'static str,
}

#[derive(Debug)]
pub struct Plan {
    /// Nodes, each with all its new taints.
    pub taints: Vec<(NodeRef, Vec<Taint>)>,
    pub new_pauses: Vec<EvictionPause>,
    pub requeue: Option<Duration>,
    pub limiter: EvictionLimiter,
}

#[derive(Default)]
struct ZoneState<'a> {
    ready: usize,
    unready: usize,
    untainted: Vec<&'a NodeRef>,
}

impl ZoneState<'_> {
    /// The time between two taints.
    fn taint_interval(&self, settings: &NodeSettings) -> Result<Duration, &'static str> {
        let size = self.ready + self.unready;
        let share = self.unready as f32 / size as f32;
        // A zone without any ready node is taken to be really down and is evicted at the full rate, because other zones
        // still reach the API server.
        let unhealthy = self.ready > 0 && self.unready > 2 && share >= settings.unhealthy_zone_threshold;
        let (rate, why) = match (unhealthy, size > settings.large_zone_threshold) {
            (false, _) => (settings.eviction_rate, "--node-eviction-rate is 0"),
            (true, true) => (settings.secondary_eviction_rate, "--secondary-node-eviction-rate is 0"),
            (true, false) => (0.0, "the zone is small, and past --unhealthy-zone-threshold"),
        };
        Duration::try_from_secs_f32(rate.recip()).map_err(|_| why)
    }
}

/// All that the plan reads of a node. A change of it triggers the zones' key.
pub fn eviction_inputs(node: &Object<Node>) -> ((&str, &str), Option<ConditionStatus>, bool, bool) {
    (zone(node), node.readiness(), is_tainted(node), node.meta.labels.get(EXCLUDED).is_some())
}

fn zone(node: &Object<Node>) -> (&str, &str) {
    let label = |old, new| node.meta.labels.get(old).or(node.meta.labels.get(new)).unwrap_or_default();
    (
        label("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
        label("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    )
}

fn is_tainted(node: &Node) -> bool {
    node.spec.taints.iter().any(Taint::is_health_eviction)
}

pub fn plan(
    settings: &NodeSettings,
    nodes: &[NodeRef],
    before: EvictionLimiter,
    now: MonotonicNow,
    time: Timestamp,
) -> Plan {
    let mut zones = BTreeMap::<_, ZoneState>::new();
    for node in nodes {
        let zone_state = zones.entry(zone(node)).or_default();
        if node.meta.labels.get(EXCLUDED).is_none() {
            *(if node.is_ready() { &mut zone_state.ready } else { &mut zone_state.unready }) += 1;
        }
        if node.readiness().is_some_and(|ready| ready != ConditionStatus::True) && !is_tainted(node) {
            zone_state.untainted.push(node);
        }
    }
    let all_down = zones.values().all(|it| it.ready == 0) && zones.values().any(|it| it.unready > 0);
    let (mut taints, mut requeues) = (Vec::new(), Vec::new());
    let mut limiter = EvictionLimiter { began: before.began, ..EvictionLimiter::new(now) };
    if all_down {
        let without_eviction_taints =
            |node: &Node| node.spec.taints.iter().filter(|it| !it.is_health_eviction()).cloned().collect();
        taints.extend(
            nodes
                .iter()
                .filter(|node| is_tainted(node))
                .map(|node| (node.clone(), without_eviction_taints(node))),
        );
    }
    for ((region, name), zone_state) in zones {
        let zone = (region.to_owned(), name.to_owned());
        let last_taint = before.last_taint.get(&zone).copied().unwrap_or(before.began);
        limiter.last_taint.insert(zone.clone(), last_taint);
        let since = |node: &NodeRef| before.waiting.get(&node.meta.uid).copied().unwrap_or(now.0);
        let Some(&first) = zone_state.untainted.iter().min_by_key(|node| since(node)) else { continue };
        let taint_interval = match if all_down {
            Err("no node in any zone is ready")
        } else {
            zone_state.taint_interval(settings)
        } {
            Ok(taint_interval) => taint_interval,
            Err(why) => {
                limiter.pauses.insert(EvictionPause { zone: name.to_owned(), why });
                continue;
            }
        };
        limiter.waiting.extend(zone_state.untainted.iter().map(|node| (node.meta.uid.clone(), since(node))));
        // The monitor period lets nodes that failed together be counted together.
        let wait = now.left(last_taint, taint_interval).max(now.left(since(first), settings.monitor_period));
        if wait.is_zero() {
            let due = taints::eviction(first, whole_seconds(time));
            taints.push((first.clone(), first.spec.taints.iter().cloned().chain(due).collect()));
            limiter.last_taint.insert(zone, now.0);
            // If the write is refused, the node queues again behind the others.
            limiter.waiting.remove(&first.meta.uid);
        }
        requeues.push(if wait.is_zero() { taint_interval } else { wait });
    }
    let new_pauses = limiter.pauses.difference(&before.pauses).cloned().collect();
    Plan { taints, new_pauses, requeue: requeues.into_iter().min(), limiter }
}
