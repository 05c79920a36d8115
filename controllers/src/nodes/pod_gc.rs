//! Deletes the pods that no kubelet will remove: those on nodes that are deleted or out of service, those deleted
//! before they were scheduled, and the oldest terminated ones above the threshold.
//!
//! The counterpart of KCM's `pod-garbage-collector-controller`. Unlike KCM, it acts on a change and not every
//! 20 s, and also reads an out-of-service node live before it removes pods from it.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::json;
use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Deletion, Error, FirstSeen, Key, Meta, Name, Namespace,
    Object, Patch, ReconcileRequest, RequestError, Verb, Writer,
};

use super::{MonotonicNow, disruption, node_key, node_of};
use crate::Settings;
use crate::parallel::in_parallel;
use crate::pods::PodRef;
use crate::views::node::Node;
use crate::views::pod::{FINISHED, ON_NODE, Pod};
use crate::views::taint::Taint;

/// How long a missing node gets to register, or to register again.
const QUARANTINE: Duration = Duration::from_secs(40);
/// The fact about a pod that its node does not exist.
const NODE_MISSING: &str = "node missing";
/// The least time between two counts of the ended pods.
const COUNT_PERIOD: Duration = Duration::from_secs(5);
/// The most ended pods that one reconcile deletes.
const BURST: usize = 500;

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let threshold = settings.nodes.ended_pod_threshold;
    ControllerDefinition::new("pod-garbage-collector-controller", move |setup| {
        setup.requires::<Node>(&[Verb::GET]);
        setup.requires::<Pod>(&[Verb::DELETE, Verb::PATCH_STATUS]);
        let orphans = setup.first_seen::<Node>("orphans");
        let collector = PodGc { threshold, nodes: setup.reads(), pods: setup.reads(), orphans };
        let this = collector.clone();
        setup.watches::<Node>(move |change, keys| {
            if let (Some(node), None) | (None, Some(node)) = (change.old, change.new) {
                this.pods.find(&ON_NODE, &node.meta.name).iter().for_each(|pod| this.note(&pod.meta));
            }
            if change.alters(|node| is_out_of_service(node)) {
                keys.extend(change.sides().take(1).map(|node| node.meta.key()));
            }
        });
        let this = collector.clone();
        setup.watches::<Pod>(move |change, keys| {
            if change.alters(|pod| &pod.spec.node_name) {
                change.sides().take(1).for_each(|pod| this.note(&pod.meta));
            }
            let Some(pod) = change.new else { return };
            if threshold > 0 && pod.is_finished() && change.alters(|it| it.is_finished()) {
                keys.push(ended_key());
            }
            if change.alters(|it| (&it.spec.node_name, it.meta.is_terminating())) {
                keys.extend(match &pod.spec.node_name {
                    None => pod.meta.is_terminating().then(|| pod.meta.key()),
                    Some(name) => is_gone_or_out_of_service(node_of(pod, &this.nodes).as_deref())
                        .then(|| node_key(name)),
                });
            }
        });
        collector
    })
    .account("pod-garbage-collector")
}

fn ended_key() -> Key {
    Key::synthetic("PodCollection", "ended")
}

fn is_out_of_service(node: &Node) -> bool {
    !node.is_ready() && node.spec.taints.iter().any(Taint::is_out_of_service)
}

fn is_gone_or_out_of_service(node: Option<&Object<Node>>) -> bool {
    node.is_none_or(|node| is_out_of_service(node))
}

/// Whether only finalizers keep it.
fn is_removed(pod: &Object<Pod>) -> bool {
    pod.is_finished() && pod.meta.is_terminating() && pod.meta.grace_seconds == Some(0)
}

#[derive(Clone)]
struct PodGc {
    threshold: usize,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    /// Since when each pod has been on a missing node. Every replica notes this, so a move restarts no wait.
    orphans: FirstSeen,
}

#[derive(Debug, Default)]
struct Plan {
    remove: Vec<PodRef>,
    /// What a live read of this node must confirm first.
    confirm: Option<(Name, RemovalCause)>,
    /// The pods are removed because too many have ended.
    is_surplus: bool,
    time: Timestamp,
    /// When the ended pods were last counted.
    since: Option<Instant>,
    requeue: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RemovalCause {
    Gone,
    OutOfService,
}

impl RemovalCause {
    fn of(node: Option<&Object<Node>>) -> Option<Self> {
        is_gone_or_out_of_service(node).then_some(if node.is_some() {
            Self::OutOfService
        } else {
            Self::Gone
        })
    }
}

impl PodGc {
    fn note(&self, pod: &Meta) {
        self.orphans.update(&pod.uid, || {
            let cached = self.pods.get(&pod.namespace, &pod.name).filter(|it| it.meta.uid == pod.uid);
            let orphan =
                cached.filter(|it| it.spec.node_name.is_some() && node_of(it, &self.nodes).is_none());
            Vec::from_iter(orphan.map(|_| NODE_MISSING.into()))
        });
    }

    fn plan_terminated(&self, counted: Option<Instant>, now: MonotonicNow) -> Plan {
        if let Some(left) = counted.map(|at| now.left(at, COUNT_PERIOD)).filter(|left| !left.is_zero()) {
            return Plan { since: counted, requeue: Some(left), ..Plan::default() };
        }
        let mut remove = self.pods.find(&FINISHED, &());
        remove.retain(|pod| !is_removed(pod));
        let surplus = remove.len().saturating_sub(self.threshold);
        // Evicted pods go first: no controller has a use for them.
        remove.sort_by_key(|pod| (pod.status.reason.as_deref() != Some("Evicted"), pod.meta.created));
        remove.truncate(surplus.min(BURST));
        let more = surplus > BURST;
        Plan {
            remove,
            is_surplus: true,
            since: (!more).then_some(now.0),
            requeue: more.then_some(Duration::ZERO),
            ..Plan::default()
        }
    }

    fn plan_node(&self, key: &Key) -> Plan {
        let Some(cause) = RemovalCause::of(self.nodes.at(key).as_deref()) else { return Plan::default() };
        let mut remove = self.pods.find(&ON_NODE, &key.name);
        remove.retain(|pod| !is_removed(pod) && (cause == RemovalCause::Gone || pod.meta.is_terminating()));
        let mut waits = Vec::new();
        if cause == RemovalCause::Gone {
            remove.retain(|pod| {
                let left = self.orphans.left(&pod.meta.uid, NODE_MISSING, QUARANTINE, QUARANTINE);
                waits.extend(Some(left).filter(|left| !left.is_zero()));
                left.is_zero()
            });
        }
        Plan {
            remove,
            confirm: Some((key.name.clone(), cause)),
            requeue: waits.into_iter().min(),
            ..Plan::default()
        }
    }
}

impl Controller for PodGc {
    type Facts = MonotonicNow;
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, now: MonotonicNow) -> Result<Plan, Error> {
        let plan = if request.key == ended_key() {
            self.plan_terminated(request.memory().copied(), now)
        } else if request.key.namespace.is_empty() {
            self.plan_node(&request.key)
        } else {
            let unbound = |pod: &PodRef| pod.spec.node_name.is_none() && pod.meta.is_terminating();
            let pod = self.pods.at(&request.key).filter(|pod| unbound(pod) && !is_removed(pod));
            Plan { remove: Vec::from_iter(pod), ..Plan::default() }
        };
        Ok(Plan { time: request.now, ..plan })
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        plan.since.into_iter().for_each(|since| writer.remember(since));
        plan.requeue.into_iter().for_each(|delay| writer.requeue_after(delay));
        let mut absent = None;
        if let Some((node, cause)) = plan.confirm.as_ref().filter(|_| !plan.remove.is_empty()) {
            let live = writer.live().lookup::<Node>(&Namespace::default(), node, None).await?;
            if RemovalCause::of(live.found().map(|node| &**node)) != Some(*cause) {
                writer.requeue_after(COUNT_PERIOD);
                return Ok(());
            }
            absent = live.absent();
        }
        let writer = &writer.because(match (&plan.confirm, &absent) {
            (_, Some(evidence)) => format!("its node is gone: {evidence}"),
            (Some((node, _)), _) => format!("it is terminating on Node {node}, which is out of service"),
            _ if plan.is_surplus => {
                format!("the cluster has more than {} pods that have ended", self.threshold)
            }
            _ => "it is terminating, and has no node whose kubelet would end it".into(),
        });
        Ok(in_parallel(plan.remove.iter().map(|pod| remove(writer, pod, absent.as_ref(), plan.time))).await?)
    }
}

/// Marks the pod as failed and deletes it. Without a final phase, a Job whose finalizer holds the pod would wait for
/// ever.
async fn remove(
    writer: &Writer,
    pod: &Object<Pod>,
    absent_node: Option<&Absent>,
    time: Timestamp,
) -> Result<(), RequestError> {
    if !pod.is_finished() {
        let mut body = json!({"status": {"phase": "Failed", "observedGeneration": pod.meta.generation}});
        if absent_node.is_some() {
            let message = "PodGC: node no longer exists";
            disruption(&pod.meta, "DeletionByPodGC", message, time).append_to(&mut body);
        }
        writer.patch(&pod.meta, Patch::strategic(body).of_status().if_unchanged()).await?;
    }
    writer.delete(&pod.meta, Deletion::default().at_once()).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::NodeRef;
    use crate::nodes::testing::{node, pod, tainted};
    use crate::testing::{merged, time};

    /// What goes in a reconcile of `key` that comes `waited` seconds after the objects were first seen and counted.
    fn removed(key: Key, node: Option<NodeRef>, pods: &[PodRef], waited: u64) -> String {
        let (start, pods) = (Instant::now(), pods.iter().cloned().collect());
        let controller =
            PodGc { threshold: 1, nodes: Cache::from_iter(node), pods, orphans: FirstSeen::default() };
        controller.pods.all().iter().for_each(|pod| controller.note(&pod.meta));
        controller.orphans.simulate(Duration::ZERO, Duration::from_secs(waited));
        let request = ReconcileRequest::new(key, time(0)).remembering(start);
        let plan = controller.plan(&request, MonotonicNow(start + Duration::from_secs(waited))).unwrap();
        Vec::from_iter(plan.remove.iter().map(|pod| pod.meta.name.as_str())).join(" ")
    }

    #[test]
    fn pods_go_only_from_nodes_that_cannot_run_them() {
        let deleted = json!({"metadata": {"deletionTimestamp": time(0), "deletionGracePeriodSeconds": 0}});
        let unbound = json!({"spec": {"nodeName": null}});
        let pods = [
            pod("held", merged(deleted.clone(), json!({"status": {"phase": "Failed"}}))),
            pod("running", json!({})),
            pod("terminating", deleted.clone()),
            pod("cancelled", merged(unbound.clone(), deleted)),
            pod("pending", unbound),
        ];
        let retired = || tainted(&["out-of-service:NoExecute"]);
        let cases = [
            (None, 39, ""),
            (None, 40, "running terminating"),
            (Some(node("n", "Unknown", json!({}))), 99, ""),
            (Some(node("n", "True", retired())), 99, ""),
            (Some(node("n", "Unknown", retired())), 0, "terminating"),
        ];
        for (index, (node, waited, expected)) in cases.into_iter().enumerate() {
            assert_eq!(removed(node_key("n"), node, &pods, waited), expected, "case {index}");
        }
        let alone = Vec::from_iter(pods.iter().map(|pod| removed(pod.meta.key(), None, &pods, 0)));
        assert_eq!(alone, ["", "", "", "cancelled", ""]);
    }

    #[test]
    fn each_pod_waits_for_its_node_whoever_holds_the_key_and_again_after_an_outage() {
        let (second, pods) = (Duration::from_secs(1), ["early", "late"].map(|name| pod(name, json!({}))));
        let orphans = FirstSeen::default();
        let controller =
            PodGc { threshold: 0, nodes: Cache::default(), pods: Cache::from_iter(pods.clone()), orphans };
        for pod in pods {
            controller.note(&pod.meta);
            controller.orphans.simulate(Duration::ZERO, second * 25);
        }
        let outcome = || {
            let request = ReconcileRequest::new(node_key("n"), time(0));
            let plan = controller.plan(&request, MonotonicNow::default()).unwrap();
            (plan.remove.len(), plan.requeue)
        };
        assert_eq!(outcome(), (1, Some(second * 15)));
        controller.orphans.simulate(second * 600, second);
        assert_eq!(outcome(), (0, Some(second * 39)));
    }

    #[test]
    fn of_too_many_ended_pods_the_evicted_go_first_and_then_the_oldest() {
        let plan_terminated = |name, created, reason| {
            let status = json!({"phase": "Failed", "reason": reason});
            pod(name, json!({"metadata": {"creationTimestamp": time(created)}, "status": status}))
        };
        let pods = [
            plan_terminated("a", 2, ""),
            plan_terminated("b", 1, ""),
            plan_terminated("c", 3, "Evicted"),
            pod("d", json!({})),
        ];
        assert_eq!(removed(ended_key(), None, &pods, 5), "c b");
        assert_eq!(removed(ended_key(), None, &pods, 4), "");
    }
}
