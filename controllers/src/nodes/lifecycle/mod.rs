//! Marks nodes without heartbeats as `Unknown`, keeps their taints and labels in line with their conditions, and limits
//! the rate of evictions.
//!
//! The counterpart of KCM's `node-lifecycle-controller`. Each node is a key, and one more key decides for all
//! zones which unhealthy node gets its `NoExecute` taint next. Unlike KCM, it
//! - leaves an API outage out of a node's grace period, and gives the node time to report after one;
//! - reads a node's Lease live before it marks the node `Unknown`;
//! - marks the pods of every unreachable node unready, also if the node had reported `NotReady` before;
//! - never marks pods of a node that still reports, as its kubelet would undo that;
//! - records `RegisteredNode` once for each node, and not at every start.

mod health;
mod metrics;
mod taints;
#[cfg(test)]
mod tests;
mod zones;

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, FirstSeen, Key, Meta, Namespace, Patch, Reader,
    ReconcileRequest, RequestError, Verb, Writer,
};
use tracing::{info, warn};

use self::health::{Heartbeats, LiveLease, NodeHealth};
use self::metrics::EvictionCounter;
use self::taints::TaintChange;
use self::zones::EvictionLimiter;
use super::{ACCOUNT, MonotonicNow, NodeRef, NodeSettings, node_of};
use crate::Settings;
use crate::parallel::in_parallel;
use crate::patch::ConditionPatch;
use crate::pods::PodRef;
use crate::views::ConditionStatus;
use crate::views::lease::Lease;
use crate::views::node::Node;
use crate::views::pod::{ON_NODE, Pod};
use crate::views::taint::Taint;

const LEASE_NAMESPACE: &str = "kube-node-lease";

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let settings = settings.nodes.clone();
    ControllerDefinition::new("node-lifecycle-controller", move |setup| {
        setup.requires::<Node>(&[Verb::PATCH, Verb::PATCH_STATUS]);
        setup.requires::<Pod>(&[Verb::PATCH_STATUS]);
        let nodes = setup.watches::<Node>(|change, keys| {
            keys.extend(change.sides().take(1).map(|node| node.meta.key()));
            if change.alters(zones::eviction_inputs) {
                keys.push(zones_key());
            }
        });
        let known = nodes.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            let ready = change.new.filter(|pod| pod.is_ready() && change.alters(|it| it.is_ready()));
            let node = ready.and_then(|pod| node_of(pod, &known));
            keys.extend(
                node.filter(|it| it.readiness() == Some(ConditionStatus::Unknown)).map(|it| it.meta.key()),
            );
        });
        // A heartbeat triggers no reconcile. Each node is requeued once per grace period, and reads its Lease then.
        let leases = setup.reads();
        let heartbeats = Heartbeats {
            of_leases: setup.tracks_first_seen::<Lease>("leases", |lease| {
                Vec::from_iter((lease.meta.namespace == LEASE_NAMESPACE).then(|| Heartbeats::of_lease(lease)))
            }),
            of_statuses: setup
                .tracks_first_seen::<Node>("statuses", |node| vec![Heartbeats::of_status(node)]),
        };
        let unhealthy = setup.tracks_first_seen::<Node>("unhealthy", |node| zones::facts(node));
        setup.shares_memory();
        let lease_namespace = LEASE_NAMESPACE.into();
        let evictions = EvictionCounter::new(setup);
        NodeLifecycle { settings, nodes, pods, leases, lease_namespace, heartbeats, unhealthy, evictions }
    })
    .account(ACCOUNT)
    .event_source("node-controller")
}

fn zones_key() -> Key {
    Key::synthetic("Eviction", "zones")
}

struct NodeLifecycle {
    settings: NodeSettings,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    leases: Cache<Lease>,
    lease_namespace: Namespace,
    heartbeats: Heartbeats,
    /// The table of [`zones::facts`].
    unhealthy: FirstSeen,
    evictions: EvictionCounter,
}

#[derive(Debug)]
enum Plan {
    Node(Box<health::Plan>),
    /// The node is deleted. This is its metadata, if this replica knew it.
    Gone(Option<Meta>),
    Zones(zones::Plan),
}

impl NodeLifecycle {
    fn view(&self, request: &ReconcileRequest, now: MonotonicNow) -> Option<health::Inputs<'_>> {
        let node = self.nodes.at(&request.key)?;
        let node_health = NodeHealth::resume(request.memory(), &node, now);
        let lease = self.leases.get(&self.lease_namespace, &node.meta.name);
        let observed = self.heartbeats.grace_left(&node, lease.as_deref(), &self.settings);
        Some(health::Inputs {
            settings: &self.settings,
            node,
            lease,
            node_health,
            observed,
            now,
            time: request.now,
        })
    }
}

impl Controller for NodeLifecycle {
    type Facts = (MonotonicNow, LiveLease);
    type Plan = Plan;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let now = MonotonicNow::default();
        if request.key == zones_key() || !self.view(request, now).is_some_and(|view| view.is_overdue()) {
            return Ok((now, LiveLease::NotRead));
        }
        match live.get_as_replica::<Lease>(&self.lease_namespace, &request.key.name).await {
            Ok(lease) => Ok((now, LiveLease::Renewed(lease.and_then(|lease| lease.spec.renew_time)))),
            Err(error) => {
                warn!(%error, "cannot tell whether the node is silent; it gets another grace period");
                Ok((MonotonicNow::default(), LiveLease::Failed))
            }
        }
    }

    fn plan(&self, request: &ReconcileRequest, (now, live): Self::Facts) -> Result<Plan, Error> {
        if request.key == zones_key() {
            let nodes = self.nodes.all();
            let limiter = request
                .memory()
                .cloned()
                .unwrap_or_else(|| EvictionLimiter::resume(request.shared(), &nodes, &self.unhealthy, now));
            return Ok(Plan::Zones(zones::plan(&self.settings, &nodes, limiter, now, request.now)));
        }
        Ok(match self.view(request, now) {
            Some(view) => {
                Plan::Node(Box::new(health::plan(view, live, || self.pods.find(&ON_NODE, &request.key.name))))
            }
            None => Plan::Gone(request.memory::<NodeHealth>().map(|node_health| node_health.node.clone())),
        })
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Plan::Node(plan) => Ok(update_node(*plan, writer).await?),
            Plan::Zones(plan) => Ok(evict(plan, &self.evictions, writer).await?),
            Plan::Gone(node) => {
                if let Some(node) = node {
                    let message = format!("Node {0} event: Removing Node {0} from Controller", node.name);
                    writer.record_event(&node, Event::normal("RemovingNode", message));
                }
                Ok(())
            }
        }
    }
}

async fn update_node(plan: health::Plan, writer: &Writer) -> Result<(), RequestError> {
    let node = plan.node_health.node.clone();
    writer.remember(plan.node_health);
    plan.requeue.into_iter().for_each(|delay| writer.requeue_after(delay));
    if let Some(mark_unknown) = plan.mark_unknown {
        writer
            .because("its kubelet has fallen silent")
            .patch(&node, ConditionPatch::status_patch(&mark_unknown.conditions).if_unchanged())
            .await?;
        writer.report(|| info!(node = %node.name, "the node has fallen silent"));
        if mark_unknown.was_ready {
            let message = format!("Node {} status is now: NodeNotReady", node.name);
            writer.record_event(&node, Event::normal("NodeNotReady", message));
        }
        return Ok(());
    }
    let edit = async {
        let Some(edit) = plan.edit else { return Ok(()) };
        writer
            .because("its labels and taints must follow its conditions")
            .patch(&node, Patch::merge(edit.patch).if_unchanged())
            .await?;
        writer.report(|| edit.taints.log(&node));
        if edit.registers {
            let message = format!("Node {0} event: Registered Node {0} in Controller", node.name);
            writer.record_event(&node, Event::normal("RegisteredNode", message));
        }
        Ok(())
    };
    let unready = [ConditionPatch::new("Ready", ConditionStatus::False).last_transition_time(plan.time)];
    let mark = async |pod: &PodRef| -> Result<(), RequestError> {
        writer
            .because(format!("{} is not ready", node.key()))
            .patch(&pod.meta, ConditionPatch::status_patch(&unready).if_unchanged())
            .await?;
        writer.record_event(&pod.meta, Event::warning("NodeNotReady", "Node is not ready"));
        Ok(())
    };
    let (edited, marked) = futures::join!(edit, in_parallel(plan.unready.iter().map(mark)));
    marked.and(edited)
}

async fn evict(plan: zones::Plan, evictions: &EvictionCounter, writer: &Writer) -> Result<(), RequestError> {
    // Count the taint against the rate limit even if the write fails, because it may have landed.
    writer.remember(plan.limiter);
    writer.share(&plan.shared);
    plan.requeue.into_iter().for_each(|delay| writer.requeue_after(delay));
    for pause in plan.new_pauses {
        warn!(zone = ?pause.zone, why = pause.why, "holding back evictions from unhealthy nodes");
    }
    let write = async |(node, taints): &(NodeRef, Vec<Taint>)| {
        let patch = Patch::merge(json!({"spec": {"taints": taints}}));
        writer
            .because("its NoExecute taints must follow its readiness, at the rate that its zone allows")
            .patch(&node.meta, patch.if_unchanged())
            .await?;
        writer.report(|| {
            TaintChange::between(&node.spec.taints, taints).log(&node.meta);
            evictions.in_zone_of(node).inc_by(taints.iter().any(Taint::is_health_eviction).into());
        });
        Ok(())
    };
    in_parallel(plan.taints.iter().map(write)).await
}
