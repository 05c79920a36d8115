//! Which unhealthy node gets its `NoExecute` taint next. Many nodes that fail together point to a fault in
//! the network, which evictions would only make worse.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use shoal_actors::{Object, Uid};

use super::taints;
use crate::condition::whole_seconds;
use crate::nodes::{NodeRef, NodeSettings, Now};
use crate::views::Truth;
use crate::views::node::Node;
use crate::views::taint::Taint;

/// A node with this label does not count towards the health of its zone.
const EXCLUDED: &str = "node.kubernetes.io/exclude-disruption";

/// A region, and a zone in it.
type Zone = (String, String);

/// What the key remembers. Without it every zone waits a full turn, so a move never speeds evictions up.
#[derive(Clone, Debug)]
pub struct Pace {
    began: Instant,
    last_turn: BTreeMap<Zone, Instant>,
    /// Since when each node has waited for its taint.
    waiting: HashMap<Uid, Instant>,
    holds: BTreeSet<Hold>,
}

impl Pace {
    pub fn new(now: Now) -> Self {
        Self { began: now.0, last_turn: BTreeMap::new(), waiting: HashMap::new(), holds: BTreeSet::new() }
    }
}

/// Why a zone's unhealthy nodes get no taint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hold {
    pub zone: String,
    pub why: &'static str,
}

#[derive(Debug)]
pub struct Plan {
    /// Nodes, each with all its new taints.
    pub taints: Vec<(NodeRef, Vec<Taint>)>,
    pub new_holds: Vec<Hold>,
    pub wake: Option<Duration>,
    pub pace: Pace,
}

#[derive(Default)]
struct Census<'a> {
    ready: usize,
    unready: usize,
    untainted: Vec<&'a NodeRef>,
}

impl Census<'_> {
    /// The time between two taints.
    fn turn(&self, settings: &NodeSettings) -> Result<Duration, &'static str> {
        let size = self.ready + self.unready;
        let share = self.unready as f32 / size as f32;
        // A zone that is wholly down is taken to be really down, as others still answer.
        let unhealthy = self.ready > 0 && self.unready > 2 && share >= settings.unhealthy_zone_threshold;
        let (rate, why) = match (unhealthy, size > settings.large_zone_threshold) {
            (false, _) => (settings.eviction_rate, "--node-eviction-rate is 0"),
            (true, true) => (settings.secondary_eviction_rate, "--secondary-node-eviction-rate is 0"),
            (true, false) => (0.0, "the zone is small, and past --unhealthy-zone-threshold"),
        };
        Duration::try_from_secs_f32(rate.recip()).map_err(|_| why)
    }
}

/// All that the plan reads of a node.
pub fn bearing(node: &Object<Node>) -> ((&str, &str), Option<Truth>, bool, bool) {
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
    node.spec.taints.iter().any(Taint::evicts_for_health)
}

pub fn plan(settings: &NodeSettings, nodes: &[NodeRef], before: Pace, now: Now, time: Timestamp) -> Plan {
    let mut zones = BTreeMap::<_, Census>::new();
    for node in nodes {
        let census = zones.entry(zone(node)).or_default();
        if node.meta.labels.get(EXCLUDED).is_none() {
            *(if node.is_ready() { &mut census.ready } else { &mut census.unready }) += 1;
        }
        if node.readiness().is_some_and(|ready| ready != Truth::True) && !is_tainted(node) {
            census.untainted.push(node);
        }
    }
    let all_down = zones.values().all(|it| it.ready == 0) && zones.values().any(|it| it.unready > 0);
    let (mut taints, mut wakes) = (Vec::new(), Vec::new());
    let mut pace = Pace { began: before.began, ..Pace::new(now) };
    if all_down {
        let spared =
            |node: &Node| node.spec.taints.iter().filter(|it| !it.evicts_for_health()).cloned().collect();
        taints.extend(nodes.iter().filter(|node| is_tainted(node)).map(|node| (node.clone(), spared(node))));
    }
    for ((region, name), census) in zones {
        let zone = (region.to_owned(), name.to_owned());
        let last_turn = before.last_turn.get(&zone).copied().unwrap_or(before.began);
        pace.last_turn.insert(zone.clone(), last_turn);
        let since = |node: &NodeRef| before.waiting.get(&node.meta.uid).copied().unwrap_or(now.0);
        let Some(&first) = census.untainted.iter().min_by_key(|node| since(node)) else { continue };
        let turn = match if all_down { Err("no node in any zone is ready") } else { census.turn(settings) } {
            Ok(turn) => turn,
            Err(why) => {
                pace.holds.insert(Hold { zone: name.to_owned(), why });
                continue;
            }
        };
        pace.waiting.extend(census.untainted.iter().map(|node| (node.meta.uid.clone(), since(node))));
        // The monitor period lets nodes that failed together be counted together.
        let wait = now.left(last_turn, turn).max(now.left(since(first), settings.monitor_period));
        if wait.is_zero() {
            let due = taints::eviction(first, whole_seconds(time));
            taints.push((first.clone(), first.spec.taints.iter().cloned().chain(due).collect()));
            pace.last_turn.insert(zone, now.0);
            // If the write is refused, the node queues again behind the others.
            pace.waiting.remove(&first.meta.uid);
        }
        wakes.push(if wait.is_zero() { turn } else { wait });
    }
    let new_holds = pace.holds.difference(&before.holds).cloned().collect();
    Plan { taints, new_holds, wake: wakes.into_iter().min(), pace }
}
