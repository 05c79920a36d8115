//! Publishes the next hops to each node's pod ranges, which `shoal routes` programs on the other nodes.
//!
//! The counterpart of `node-route-controller`. The routes are an annotation of the node, so they go with it. A
//! node whose machine the provider does not know keeps those that it has.

use std::net::IpAddr;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_actors::{
    Controller, ControllerDefinition, Error, Event, Object, Patch, Reader, ReconcileRequest, Verb, Writer,
};

use super::{Address, CloudContext, Machine, MachineState, NEXT_HOPS, NodeAndMachine, NodeMachines, NodeRef};
use crate::patch::ConditionPatch;
use crate::views::ConditionStatus;
use crate::views::address::parse_range;
use crate::views::node::Node;

const UNAVAILABLE: &str = "NetworkUnavailable";

pub(super) fn definition(cloud: CloudContext) -> ControllerDefinition {
    let definition = ControllerDefinition::new("node-route-controller", |setup| {
        setup.requires::<Node>(&[Verb::PATCH_STATUS]);
        NodeRoutes(NodeMachines::new(cloud, setup))
    });
    definition.account("route-controller").event_source("route_controller")
}

struct NodeRoutes(NodeMachines);

#[derive(Debug)]
pub(super) struct RouteUpdate {
    pub patch: Value,
    /// The ranges for which the machine has no address.
    pub unrouted: Vec<String>,
}

pub(super) fn update(node: &Object<Node>, machine: &Machine, now: Timestamp) -> Option<RouteUpdate> {
    if machine.state == MachineState::Removed {
        return None;
    }
    let (mut hops, mut unrouted) = (Vec::new(), Vec::new());
    for range in node.spec.pod_cidrs.iter().filter_map(|range| parse_range(range)) {
        let internal = machine.addresses.iter().filter(|it| matches!(it, Address::InternalIp(_)));
        match internal.filter_map(Address::ip).find(|ip: &IpAddr| ip.is_ipv4() == range.addr().is_ipv4()) {
            Some(hop) => hops.push(hop.to_string()),
            None => unrouted.push(range.to_string()),
        }
    }
    let hops = Some(hops.join(",")).filter(|hops| !hops.is_empty());
    let (status, reason, message) = if unrouted.is_empty() {
        (ConditionStatus::False, "RouteCreated", "RouteController created a route")
    } else {
        (ConditionStatus::True, "NoRouteCreated", "RouteController failed to create a route")
    };
    let mut patch = json!({"metadata": {"annotations": {NEXT_HOPS: hops}}});
    if node.condition(UNAVAILABLE).map(|condition| condition.status) != Some(status) {
        ConditionPatch::new(UNAVAILABLE, status)
            .reason(reason, message)
            .last_transition_time(now)
            .last_heartbeat_time(now)
            .append_to(&mut patch);
    } else if node.meta.annotations.get(NEXT_HOPS) == hops.as_deref() {
        return None;
    }
    Some(RouteUpdate { patch, unrouted })
}

impl Controller for NodeRoutes {
    type Facts = NodeAndMachine;
    type Plan = Option<(RouteUpdate, NodeRef)>;

    async fn observe(&self, request: &ReconcileRequest, _: &Reader) -> Result<NodeAndMachine, Error> {
        self.0.look_up(request, |node| !node.spec.pod_cidrs.is_empty()).await
    }

    fn plan(&self, request: &ReconcileRequest, seen: NodeAndMachine) -> Result<Self::Plan, Error> {
        Ok(seen.and_then(|(node, machine)| Some((update(&node, &machine?, request.now)?, node))))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((RouteUpdate { patch, unrouted }, node)) = plan else { return Ok(()) };
        writer.patch(&node.meta, Patch::strategic(patch).of_status()).await?;
        for range in unrouted {
            let message = format!(
                "Could not create route {range} for node {}: its machine has no InternalIP of that family",
                node.meta.name
            );
            writer.record_event(&node.meta, Event::warning("FailedToCreateRoute", message));
        }
        Ok(())
    }
}
