//! Which unhealthy node gets its `NoExecute` taint next. Many nodes that fail together point to a fault in
//! the network, which evictions would only make worse.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shoal_actors::{FirstSeen, Object, Uid};

use super::taints;
use crate::condition::whole_seconds;
use crate::nodes::{MonotonicNow, NodeRef, NodeSettings};
use crate::views::ConditionStatus;
use crate::views::node::Node;
use crate::views::taint::Taint;

/// A node with this label does not count towards the health of its zone.
const EXCLUDED: &str = "node.kubernetes.io/exclude-disruption";

/// The facts about a node: it has its `NoExecute` taint, or is unhealthy and lacks that.
const TAINTED: &str = "tainted";
const WAITING: &str = "waiting";

/// A region, and a zone in it.
type Zone = (String, String);

/// The state of each zone's rate limit.
#[derive(Clone, Debug)]
pub struct EvictionLimiter {
    began: Instant,
    last_taint: BTreeMap<Zone, Instant>,
    /// Since when each node has waited for its taint.
    waiting: HashMap<Uid, Instant>,
    pauses: BTreeSet<EvictionPause>,
}

/// What the next owner of the key needs of an [`EvictionLimiter`].
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct SharedLimiter {
    /// How long ago each zone's interval began.
    last_taint: Vec<(Zone, Duration)>,
    /// The node that is next in each zone, and how long it has waited.
    next: Vec<(Uid, Duration)>,
}

impl EvictionLimiter {
    /// Makes every zone wait a full interval, so that a handover never speeds evictions up.
    pub fn new(now: MonotonicNow) -> Self {
        Self { began: now.0, last_taint: BTreeMap::new(), waiting: HashMap::new(), pauses: BTreeSet::new() }
    }

    /// Goes on from what an earlier owner shared. That may be outdated, so no wait counts from earlier than the
    /// nodes themselves allow.
    pub fn resume(
        shared: Option<(SharedLimiter, Duration)>,
        nodes: &[NodeRef],
        seen: &FirstSeen,
        now: MonotonicNow,
    ) -> Self {
        let (mut limiter, (shared, age)) = (Self::new(now), shared.unwrap_or_default());
        let ago = |time: Duration| now.0.checked_sub(time).unwrap_or(now.0);
        let last_taints = shared.last_taint.into_iter();
        limiter.last_taint.extend(last_taints.map(|(zone, time)| (zone, ago(time.saturating_add(age)))));
        for node in nodes.iter().filter(|node| is_tainted(node)) {
            let ((region, name), tainted) = (zone(node), ago(seen.age(&node.meta.uid, TAINTED)));
            limiter
                .last_taint
                .entry((region.into(), name.into()))
                .and_modify(|last| *last = tainted.max(*last));
        }
        for (uid, waited) in shared.next {
            let since = ago(waited.saturating_add(age).min(seen.age(&uid, WAITING)));
            limiter.waiting.insert(uid, since);
        }
        limiter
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
    pub shared: SharedLimiter,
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

/// The names of a node's region and zone.
pub fn zone(node: &Object<Node>) -> (&str, &str) {
    let label = |old, new| node.meta.labels.get(old).or(node.meta.labels.get(new)).unwrap_or_default();
    (
        label("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
        label("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    )
}

fn is_tainted(node: &Node) -> bool {
    node.spec.taints.iter().any(Taint::is_health_eviction)
}

fn needs_taint(node: &Node) -> bool {
    node.readiness().is_some_and(|ready| ready != ConditionStatus::True) && !is_tainted(node)
}

/// What every replica notes about a node, for [`EvictionLimiter::resume`].
pub fn facts(node: &Node) -> Vec<String> {
    let facts = [(TAINTED, is_tainted(node)), (WAITING, needs_taint(node))];
    facts.into_iter().filter(|(_, holds)| *holds).map(|(fact, _)| fact.into()).collect()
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
        if needs_taint(node) {
            zone_state.untainted.push(node);
        }
    }
    let all_down = zones.values().all(|it| it.ready == 0) && zones.values().any(|it| it.unready > 0);
    let (mut taints, mut requeues, mut next) = (Vec::new(), Vec::new(), Vec::new());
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
        } else {
            next.push((first.meta.uid.clone(), now.0 - since(first)));
        }
        requeues.push(if wait.is_zero() { taint_interval } else { wait });
    }
    let new_pauses = limiter.pauses.difference(&before.pauses).cloned().collect();
    let last_taint = limiter.last_taint.iter().map(|(zone, at)| (zone.clone(), now.0 - *at)).collect();
    let shared = SharedLimiter { last_taint, next };
    Plan { taints, new_pauses, requeue: requeues.into_iter().min(), limiter, shared }
}
