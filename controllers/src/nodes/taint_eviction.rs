//! Deletes the pods that do not tolerate a `NoExecute` taint of their node, or no longer do.
//!
//! The counterpart of KCM's `taint-eviction-controller`. Each node is a key. Every replica notes when it first
//! saw each taint, so a move of the key resets no timer. Unlike KCM, it
//! - counts each toleration from its own taint, and follows a change of `tolerationSeconds`;
//! - reads the node live before it evicts;
//! - leaves an API outage out of a toleration, and gives an unhealthy node a moment to report after one;
//! - leaves alone pods that are terminating already.

use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, FirstSeen, Meta, Object, ReconcileRequest,
    RequestError, Uid, Verb, Writer,
};

use super::{ACCOUNT, NodeRef, disruption, node_of};
use crate::parallel::in_parallel;
use crate::pods::PodRef;
use crate::pods::eviction::evict;
use crate::views::node::Node;
use crate::views::pod::{ON_NODE, Pod};
use crate::views::taint::{NO_EXECUTE, NOT_READY, Taint};

/// Long enough for two of a kubelet's attempts to post its status. The node may have recovered during an API outage.
const RECOVERY_GRACE: Duration = Duration::from_secs(20);
const REASON: &str = "DeletionByTaintManager";

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("taint-eviction-controller", |setup| {
        setup.requires::<Node>(&[Verb::GET]);
        setup.requires::<Pod>(&[Verb::DELETE, Verb::PATCH_STATUS]);
        let first_seen = setup.tracks_first_seen::<Node>("taints", |node| timers(node));
        let nodes = setup.watches::<Node>(|change, keys| {
            if change.alters(|node| &node.spec.taints) {
                keys.extend(
                    change.sides().filter(|node| has_no_execute_taint(node)).map(|node| node.meta.key()),
                );
            }
        });
        let known = nodes.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            if change.alters(|pod| (&pod.spec.node_name, &pod.spec.tolerations)) {
                let node = change.new.and_then(|pod| node_of(pod, &known));
                keys.extend(node.filter(|node| has_no_execute_taint(node)).map(|node| node.meta.key()));
            }
        });
        TaintEviction { nodes, pods, first_seen }
    })
    .account(ACCOUNT)
}

fn no_execute_taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.taints.iter().filter(|taint| taint.effect == NO_EXECUTE)
}

fn has_no_execute_taint(node: &Node) -> bool {
    no_execute_taints(node).next().is_some()
}

/// The two health taints share one timer, because a node that flaps between them has been unhealthy all along.
fn timer(taint: &Taint) -> &str {
    if taint.is_health_eviction() { NOT_READY } else { &taint.key }
}

fn timers(node: &Node) -> Vec<String> {
    no_execute_taints(node).map(|taint| timer(taint).into()).collect()
}

struct TaintEviction {
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    /// The table of [`timers`]. `timeAdded` is optional, and comes from another machine's clock.
    first_seen: FirstSeen,
}

#[derive(Debug)]
struct PendingEvictions {
    pods: Vec<Uid>,
}

#[derive(Debug)]
struct Plan {
    node: NodeRef,
    time: Timestamp,
    evict: Vec<PodRef>,
    cancelled: Vec<PodRef>,
    requeue: Option<Duration>,
    pending: Option<PendingEvictions>,
}

/// How long a pod has been on its node at least. The API's times are cut to whole seconds.
fn time_on_node(pod: &Object<Pod>, now: Timestamp) -> Duration {
    let bound = pod.condition("PodScheduled").and_then(|it| it.last_transition_time);
    let time_on_node = now.duration_since(bound.unwrap_or_default().max(pod.meta.created));
    Duration::try_from(time_on_node).unwrap_or_default().saturating_sub(Duration::from_secs(1))
}

impl Controller for TaintEviction {
    type Facts = ();
    type Plan = Option<Plan>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(node) = self.nodes.at(&request.key) else { return Ok(None) };
        let before = request.memory::<PendingEvictions>();
        let taints: Vec<_> = no_execute_taints(&node).map(|taint| (taint, timer(taint))).collect();
        let time_left = |pod: &PodRef, taint: &Taint, timer: &str| {
            if pod.spec.tolerations.iter().any(|it| it.is_undecided_about(taint)) {
                return None;
            }
            let Some(toleration) = pod.spec.tolerations.iter().find(|it| it.tolerates(taint)) else {
                return Some(Duration::ZERO);
            };
            let tolerated = Duration::from_secs(toleration.toleration_seconds?.try_into().unwrap_or(0));
            let grace = if taint.is_health_eviction() { RECOVERY_GRACE } else { Duration::ZERO };
            let left = self.first_seen.left(&node.meta.uid, timer, tolerated, grace);
            Some(left.max(tolerated.saturating_sub(time_on_node(pod, request.now))))
        };
        let (mut evict, mut cancelled, mut pods, mut waits) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for pod in self.pods.find(&ON_NODE, &node.meta.name) {
            match taints.iter().filter_map(|(taint, timer)| time_left(&pod, taint, timer)).min() {
                _ if pod.meta.is_terminating() => {}
                Some(Duration::ZERO) => evict.push(pod),
                Some(left) => {
                    pods.push(pod.meta.uid.clone());
                    waits.push(left);
                }
                None if before.is_some_and(|it| it.pods.contains(&pod.meta.uid)) => cancelled.push(pod),
                None => {}
            }
        }
        let pending = has_no_execute_taint(&node).then_some(PendingEvictions { pods });
        Ok(Some(Plan {
            node,
            time: request.now,
            evict,
            cancelled,
            requeue: waits.into_iter().min(),
            pending,
        }))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some(Plan { node, time, evict, cancelled, requeue, pending }) = plan else { return Ok(()) };
        pending.into_iter().for_each(|pending| writer.remember(pending));
        requeue.into_iter().for_each(|delay| writer.requeue_after(delay));
        cancelled.iter().for_each(|pod| emit_eviction_event(writer, &pod.meta, "Cancelling deletion of"));
        if evict.is_empty() {
            return Ok(());
        }
        let live = writer.live().get::<Node>(&node.meta.namespace, &node.meta.name).await?;
        if !live.is_some_and(|live| {
            live.meta.uid == node.meta.uid && no_execute_taints(&live).eq(no_execute_taints(&node))
        }) {
            writer.requeue_after(Duration::from_secs(1));
            return Ok(());
        }
        let taints = Vec::from_iter(no_execute_taints(&node).map(|taint| taint.key.as_str())).join(", ");
        let writer = &writer.because(format!(
            "it is evicted from {}, whose taints it tolerates no longer: {taints}",
            node.meta.key()
        ));
        Ok(in_parallel(evict.iter().map(|pod| evict_pod(writer, pod, time))).await?)
    }
}

async fn evict_pod(writer: &Writer, pod: &Object<Pod>, time: Timestamp) -> Result<(), RequestError> {
    let condition = disruption(&pod.meta, REASON, "Taint manager: deleting due to NoExecute taint", time);
    if evict(writer, pod, condition).await? {
        emit_eviction_event(writer, &pod.meta, "Marking for deletion");
    }
    Ok(())
}

fn emit_eviction_event(writer: &Writer, pod: &Meta, what: &str) {
    let message = format!("{what} Pod {}/{}", pod.namespace, pod.name);
    writer.record_event(pod, Event::normal("TaintManagerEviction", message));
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::nodes::testing::{node, pod, tainted};
    use crate::testing::{merged, time};

    const SECOND: Duration = Duration::from_secs(1);

    /// The plan 100 s after the first of the node's versions, which came 40 s apart.
    fn plan(versions: &[&[&str]], pod: PodRef, after_outage: bool) -> Plan {
        let (first_seen, mut nodes) = (FirstSeen::default(), Cache::default());
        for (index, taints) in versions.iter().enumerate() {
            first_seen.simulate(Duration::ZERO, SECOND * 40 * u32::from(index > 0));
            let node = node("n", "Unknown", tainted(taints));
            first_seen.update(&node.meta.uid, || timers(&node));
            nodes = Cache::from_iter([node]);
        }
        first_seen.simulate(Duration::ZERO, SECOND * (140 - 40 * versions.len() as u32));
        first_seen.simulate(SECOND * 600 * u32::from(after_outage), Duration::ZERO);
        let request = ReconcileRequest::new(crate::nodes::node_key("n"), time(100))
            .remembering(PendingEvictions { pods: vec![pod.meta.uid.clone()] });
        TaintEviction { nodes, pods: Cache::from_iter([pod]), first_seen }
            .plan(&request, ())
            .unwrap()
            .unwrap()
    }

    fn outcome(plan: &Plan) -> String {
        match plan.requeue {
            _ if !plan.evict.is_empty() => "evicted".into(),
            _ if !plan.cancelled.is_empty() => "stays".into(),
            Some(left) => format!("{} s", left.as_secs()),
            None => "ignored".into(),
        }
    }

    fn tolerating(seconds: impl Into<Value>) -> Value {
        json!({"spec": {"tolerations": [{"operator": "Exists", "tolerationSeconds": seconds.into()}]}})
    }

    #[test]
    fn a_pod_stays_as_long_as_it_tolerates() {
        let bound =
            json!({"status": {"conditions": [{"type": "PodScheduled", "lastTransitionTime": time(89)}]}});
        let cases = [
            (json!({}), "evicted"),
            (json!({"metadata": {"deletionTimestamp": time(0)}}), "ignored"),
            (tolerating(Value::Null), "stays"),
            (tolerating(-5), "evicted"),
            (json!({"spec": {"tolerations": [{"operator": "Resembles", "tolerationSeconds": 1}]}}), "stays"),
            (json!({"spec": {"tolerations": [{"key": "other", "operator": "Resembles"}]}}), "evicted"),
            (tolerating(100), "evicted"),
            (tolerating(300), "200 s"),
            (tolerating(i64::MAX), "9223372036854775707 s"),
            (merged(tolerating(60), bound), "50 s"),
            (merged(tolerating(60), json!({"metadata": {"creationTimestamp": time(500)}})), "60 s"),
        ];
        for (more, expected) in cases {
            assert_eq!(
                outcome(&plan(&[&["mine:NoExecute"]], pod("p", more.clone()), false)),
                expected,
                "{more}"
            );
        }
    }

    #[test]
    fn toleration_seconds_count_from_when_each_taint_was_first_seen() {
        let (mine, unready, silent) = ("mine:NoExecute", "not-ready:NoExecute", "unreachable:NoExecute");
        let cases: [(&[&[&str]], _, _, _); _] = [
            (&[&[mine], &["mine:NoSchedule"]], 300, false, "stays"),
            (&[&["mine:Quarantine"]], 0, false, "stays"),
            (&[&[mine], &[], &[mine]], 300, false, "280 s"),
            (&[&[mine], &[mine, silent], &[silent]], 300, false, "240 s"),
            (&[&[unready], &[silent], &[unready]], 300, false, "200 s"),
            (&[&[silent]], 300, true, "200 s"),
            (&[&[silent]], 60, false, "evicted"),
            (&[&[silent]], 60, true, "20 s"),
            (&[&[mine]], 60, true, "evicted"),
        ];
        for (versions, seconds, after_outage, expected) in cases {
            let plan = plan(versions, pod("p", tolerating(seconds)), after_outage);
            assert_eq!(outcome(&plan), expected, "{versions:?} {seconds} {after_outage}");
        }
    }
}
