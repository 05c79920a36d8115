use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use shoal_actors::{FirstSeen, Object};

use super::health::{self, Heartbeats, Inputs, LiveLease, NodeHealth};
use super::taints;
use super::zones::{self, EvictionLimiter, SharedLimiter};
use crate::nodes::testing::{node, pod, tainted};
use crate::nodes::{MonotonicNow, NodeRef, NodeSettings};
use crate::testing::{merged, object, time};
use crate::views::lease::Lease;
use crate::views::taint::Taint;

fn later(start: MonotonicNow, seconds: u64) -> MonotonicNow {
    MonotonicNow(start.0 + Duration::from_secs(seconds))
}

fn spelled(taints: &[Taint]) -> Vec<String> {
    let spell = |it: &Taint| format!("{}:{}", it.key.trim_start_matches("node.kubernetes.io/"), it.effect);
    taints.iter().map(spell).collect()
}

/// One node, watched from second 0, when its Lease was seen too.
struct MonitoredNode {
    lease: Arc<Object<Lease>>,
    start: MonotonicNow,
    node_health: Option<NodeHealth>,
    /// Its clocks stand still unless a test moves them, as when the caches lag.
    heartbeats: Heartbeats,
}

impl MonitoredNode {
    fn new(node: &NodeRef, renewed: i64) -> Self {
        let lease = object(json!({"metadata": {"name": "n"}, "spec": {"renewTime": time(renewed)}}));
        let heartbeats = Heartbeats::default();
        let mut watch = Self { lease, start: MonotonicNow::default(), node_health: None, heartbeats };
        watch.heartbeats.of_leases.update(&watch.lease.meta.uid, || vec![Heartbeats::of_lease(&watch.lease)]);
        watch.heartbeats.of_statuses.update(&node.meta.uid, || vec![Heartbeats::of_status(node)]);
        watch.request(node, 0, LiveLease::NotRead);
        watch
    }

    fn request(&mut self, node: &NodeRef, second: u64, live: LiveLease) -> health::Plan {
        let (settings, now) = (&NodeSettings::default(), later(self.start, second));
        let node_health = NodeHealth::resume(self.node_health.as_ref(), node, now);
        let view = Inputs {
            settings,
            node: node.clone(),
            lease: Some(self.lease.clone()),
            node_health,
            observed: self.heartbeats.grace_left(node, Some(&self.lease), settings),
            now,
            time: time(99),
        };
        let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
        let plan = health::plan(view, live, || vec![pod("ready", json!({})), pod("unready", unready)]);
        self.node_health = Some(plan.node_health.clone());
        plan
    }
}

#[test]
fn a_node_is_marked_unknown_only_when_a_live_read_confirms_it() {
    let (ready, stale) = (node("n", "True", json!({})), LiveLease::Renewed(Some(time(0))));
    let cases = [
        ("within the grace period", 49, stale, false, Some(1)),
        ("past it", 50, stale, true, None),
        ("its Lease is gone", 50, LiveLease::Renewed(None), true, None),
        ("the cache is behind", 50, LiveLease::Renewed(Some(time(45))), false, Some(50)),
        ("the read failed", 50, LiveLease::Failed, false, Some(50)),
        ("it fell due after the chance to read", 50, LiveLease::NotRead, false, Some(0)),
    ];
    for (name, second, live, is_unreachable, requeue) in cases {
        let plan = MonitoredNode::new(&ready, 0).request(&ready, second, live);
        assert_eq!(
            (plan.mark_unknown.is_some(), plan.requeue),
            (is_unreachable, requeue.map(Duration::from_secs)),
            "{name}"
        );
    }
}

#[test]
fn the_grace_period_restarts_at_any_heartbeat_or_failed_read() {
    let (ready, stale) = (node("n", "True", json!({})), LiveLease::Renewed(Some(time(0))));
    let status_heartbeat = json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": time(9)}]}});
    let reborn = json!({"metadata": {"uid": "other"}});
    for changed in [node("n", "True", status_heartbeat), node("n", "True", reborn)] {
        assert!(MonitoredNode::new(&ready, 0).request(&changed, 500, stale).mark_unknown.is_none());
    }
    let mut watch = MonitoredNode::new(&ready, 0);
    watch.node_health = None;
    assert!(watch.request(&ready, 500, stale).mark_unknown.is_none(), "the gate has just reopened");
    let newer = LiveLease::Renewed(Some(time(520)));
    assert!(watch.request(&ready, 550, newer).mark_unknown.is_none());
    assert!(watch.request(&ready, 600, newer).mark_unknown.is_some(), "a stuck cache hides no death");
}

#[test]
fn a_new_owner_goes_on_with_the_grace_period_but_leaves_outages_out() {
    let (ready, stale) = (node("n", "True", json!({})), LiveLease::Renewed(Some(time(0))));
    // Seconds of a gap and then of observation, the live read, and the seconds left; `None` if the node is marked.
    let cases: [(&[(u64, u64)], _, _); 8] = [
        (&[(0, 30)], stale, Some(20)),
        (&[(0, 50)], stale, None),
        (&[(0, 50)], LiveLease::Failed, Some(50)),
        (&[(0, 50)], LiveLease::Renewed(Some(time(45))), Some(50)),
        (&[(0, 20), (3, 10)], stale, Some(20)),
        (&[(0, 49), (3, 2)], stale, Some(10)),
        (&[(0, 49), (3600, 2)], stale, Some(48)),
        (&[(0, 49), (3600, 50)], stale, None),
    ];
    for (times, live, left) in cases {
        let mut watch = MonitoredNode::new(&ready, 0);
        for table in [&watch.heartbeats.of_leases, &watch.heartbeats.of_statuses] {
            for &(gap, observed) in times {
                table.simulate(Duration::from_secs(gap), Duration::from_secs(observed));
            }
        }
        watch.node_health = None;
        let plan = watch.request(&ready, times.iter().map(|it| it.0 + it.1).sum(), live);
        let expected = (left.is_none(), left.map(Duration::from_secs));
        assert_eq!((plan.mark_unknown.is_some(), plan.requeue), expected, "{times:?} {live:?}");
    }
}

#[test]
fn a_node_that_never_posted_gets_the_startup_grace() {
    let blank = node("n", "", json!({"status": {"conditions": []}}));
    let mut watch = MonitoredNode::new(&blank, 0);
    assert!(watch.request(&blank, 59, LiveLease::Renewed(None)).mark_unknown.is_none());
    let mark_unknown = watch.request(&blank, 60, LiveLease::Renewed(None)).mark_unknown.unwrap();
    assert_eq!(
        mark_unknown.conditions.iter().filter(|it| json!(it)["reason"] == "NodeStatusNeverUpdated").count(),
        4
    );
    assert!(!mark_unknown.was_ready);
}

#[test]
fn pods_are_marked_unready_only_while_their_node_is_unreachable() {
    let cases = [
        // The node's readiness since second 0, its Lease's renewal, the second of the reconcile, and the result.
        ("True", -60, 1, vec![]),
        ("False", -60, 1, vec![]),
        ("Unknown", -60, 1, vec!["ready"]),
        ("Unknown", 5, 1, vec![]),
        ("Unknown", 5, 50, vec!["ready"]),
    ];
    for (ready, renewed, second, expected) in cases {
        let node = node("n", ready, json!({}));
        let plan = MonitoredNode::new(&node, renewed).request(&node, second, LiveLease::NotRead);
        let names: Vec<_> = plan.unready.iter().map(|pod| pod.meta.name.as_str()).collect();
        assert_eq!(names, expected, "{ready} {renewed} {second}");
    }
}

#[test]
fn taints_follow_conditions() {
    let pressed = json!({"spec": {"unschedulable": true}, "status": {"conditions": [
        {"type": "DiskPressure", "status": "True"}, {"type": "PIDPressure", "status": "Unknown"},
    ]}});
    let cases: [(&str, Value, &[&str]); 7] = [
        ("True", tainted(&["not-ready:NoSchedule", "mine:NoSchedule"]), &["mine:NoSchedule"]),
        (
            "True",
            tainted(&["unreachable:NoExecute", "disk-pressure:NoExecute"]),
            &["disk-pressure:NoExecute"],
        ),
        ("False", json!({}), &["not-ready:NoSchedule"]),
        ("Unknown", tainted(&["not-ready:NoSchedule"]), &["unreachable:NoSchedule"]),
        ("Unknown", tainted(&["not-ready:NoExecute"]), &["unreachable:NoSchedule", "unreachable:NoExecute"]),
        (
            "False",
            tainted(&["not-ready:NoExecute", "unreachable:NoExecute"]),
            &["not-ready:NoExecute", "not-ready:NoSchedule"],
        ),
        ("", pressed, &["disk-pressure:NoSchedule", "unschedulable:NoSchedule"]),
    ];
    for (ready, more, expected) in cases {
        let wanted = taints::wanted(&node("n", ready, more.clone()), time(0));
        assert_eq!(spelled(&wanted), expected, "{ready} {more}");
        let settled = node("n", ready, merged(more, json!({"spec": {"taints": wanted}})));
        assert_eq!(taints::wanted(&settled, time(1)), wanted);
    }
}

#[test]
fn a_new_node_is_labelled_and_untainted_in_one_write() {
    let labels =
        json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64", "beta.kubernetes.io/arch": "arm"});
    let new = node(
        "n",
        "True",
        merged(tainted(&["not-ready:NoSchedule"]), json!({"metadata": {"labels": labels}})),
    );
    let edit = MonitoredNode::new(&new, 0).request(&new, 0, LiveLease::NotRead).edit.unwrap();
    let labels = json!({"beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "arm64"});
    assert_eq!(edit.patch, json!({"metadata": {"labels": labels}, "spec": {"taints": []}}));
    assert!(edit.registers);
    let settled = node("n", "True", json!({}));
    assert!(MonitoredNode::new(&settled, 0).request(&settled, 0, LiveLease::NotRead).edit.is_none());
}

/// Zones, each given as its ready and its unreachable nodes.
fn zones_of(zones: &[(usize, usize)]) -> Vec<NodeRef> {
    let mut nodes = Vec::new();
    for (zone, &(ready, is_unreachable)) in zones.iter().enumerate() {
        let labels = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone.to_string()}}});
        let state = |index| if index < ready { "True" } else { "Unknown" };
        nodes.extend(
            (0..ready + is_unreachable).map(|it| node(&format!("{zone}-{it}"), state(it), labels.clone())),
        );
    }
    nodes
}

/// The seconds, up to 250, at which nodes are tainted, when the key moves every `move_every` seconds. What is shared
/// reaches the next owner only in the first `connected` seconds.
fn evictions(mut nodes: Vec<NodeRef>, move_every: u64, connected: u64) -> Vec<u64> {
    let (start, mut seconds) = (MonotonicNow::default(), Vec::new());
    let (mut limiter, seen, mut shared) = (EvictionLimiter::new(start), FirstSeen::default(), None);
    for second in 0..=250 {
        let now = later(start, second);
        if second % move_every == 0 {
            let copy = |(json, at): (Value, u64)| {
                (serde_json::from_value::<SharedLimiter>(json).unwrap(), Duration::from_secs(second - at))
            };
            limiter = EvictionLimiter::resume(shared.clone().map(copy), &nodes, &seen, now);
        }
        let plan = zones::plan(&NodeSettings::default(), &nodes, limiter, now, time(0));
        shared = (second < connected).then(|| (json!(plan.shared), second)).or(shared);
        for (old, taints) in plan.taints {
            assert_eq!(spelled(&taints), ["unreachable:NoExecute"]);
            let more = json!({"metadata": {"labels": old.meta.labels}, "spec": {"taints": taints}});
            nodes.retain(|it| it.meta.uid != old.meta.uid);
            nodes.push(node(&old.meta.name, "Unknown", more));
            seconds.push(second);
        }
        limiter = plan.limiter;
        nodes.iter().for_each(|node| seen.update(&node.meta.uid, || zones::facts(node)));
        seen.simulate(Duration::ZERO, Duration::from_secs(1));
    }
    seconds
}

#[test]
fn each_zone_evicts_at_the_rate_that_its_health_allows() {
    let cases = [
        ("healthy", vec![(5, 3)], vec![10, 20, 30]),
        ("two nodes never make it unhealthy", vec![(1, 2)], vec![10, 20]),
        ("unhealthy and small", vec![(22, 28)], vec![]),
        ("unhealthy and large", vec![(22, 29)], vec![100, 200]),
        ("one zone is down", vec![(0, 3), (1, 1)], vec![10, 10, 20, 30]),
        ("all zones are down", vec![(0, 3), (0, 1)], vec![]),
    ];
    for (name, zones, expected) in cases {
        assert_eq!(evictions(zones_of(&zones), 1000, 0), expected, "{name}");
        assert_eq!(evictions(zones_of(&zones), 3, 1000), expected, "{name}, with a key that keeps moving");
    }
    assert_eq!(evictions(zones_of(&[(5, 3)]), 15, 0), [10, 25, 40], "a move never shortens a turn");
    assert_eq!(evictions(zones_of(&[(22, 29)]), 30, 1), [100, 200], "nor does an outdated copy");
}

#[test]
fn when_all_zones_are_down_evictions_are_cancelled_and_the_cause_is_logged_once() {
    let excluded = json!({"metadata": {"labels": {"node.kubernetes.io/exclude-disruption": ""}}});
    let nodes = [
        node("a", "Unknown", tainted(&["unreachable:NoExecute", "mine:NoExecute"])),
        node("b", "False", json!({})),
        node("c", "True", excluded),
    ];
    let (settings, now) = (NodeSettings::default(), MonotonicNow::default());
    let plan = zones::plan(&settings, &nodes, EvictionLimiter::new(now), later(now, 99), time(0));
    assert_eq!(Vec::from_iter(plan.taints.iter().map(|(_, taints)| spelled(taints))), [["mine:NoExecute"]]);
    assert_eq!(plan.new_pauses.len(), 1);
    assert!(zones::plan(&settings, &nodes, plan.limiter, later(now, 999), time(0)).new_pauses.is_empty());
}

#[test]
fn a_node_whose_taint_is_refused_holds_up_no_other() {
    let (nodes, start) = (zones_of(&[(5, 2)]), MonotonicNow::default());
    let (mut limiter, mut tried) = (EvictionLimiter::new(start), Vec::new());
    for second in [0, 10, 20] {
        let plan = zones::plan(&NodeSettings::default(), &nodes, limiter, later(start, second), time(0));
        tried.extend(plan.taints.iter().map(|(node, _)| node.meta.name.to_string()));
        limiter = plan.limiter;
    }
    assert_eq!(tried, ["0-5", "0-6"]);
}
