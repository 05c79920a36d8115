//! Publishes the next hops to each node's pod ranges, which `shoal routes` programs on the other nodes.
//!
//! The counterpart of `node-route-controller`. The routes are an annotation of the node, so they go with it. A
//! node whose machine the provider does not know keeps those that it has.

use std::net::IpAddr;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_actors::{Controller, Definition, Error, Event, Object, Pass, Patch, Reader, Writer};

use super::{Address, Cloud, Fleet, Machine, MachineState, NEXT_HOPS, NodeRef, Sighting};
use crate::patch::ConditionPatch;
use crate::views::Truth;
use crate::views::address::parse_range;
use crate::views::node::Node;

const UNAVAILABLE: &str = "NetworkUnavailable";

pub(super) fn definition(cloud: Cloud) -> Definition {
    let definition = Definition::new("node-route-controller", |setup| {
        setup.needs::<Node>(&["patch status"]);
        Router(Fleet::new(cloud, setup))
    });
    definition.account("route-controller").event_source("route_controller")
}

struct Router(Fleet);

#[derive(Debug)]
pub(super) struct Update {
    pub patch: Value,
    /// The ranges for which the machine has no address.
    pub unrouted: Vec<String>,
}

pub(super) fn update(node: &Object<Node>, machine: &Machine, now: Timestamp) -> Option<Update> {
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
        (Truth::False, "RouteCreated", "RouteController created a route")
    } else {
        (Truth::True, "NoRouteCreated", "RouteController failed to create a route")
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
    Some(Update { patch, unrouted })
}

impl Controller for Router {
    type Facts = Sighting;
    type Plan = Option<(Update, NodeRef)>;

    async fn observe(&self, pass: &Pass, _: &Reader) -> Result<Sighting, Error> {
        self.0.sight(pass, |node| !node.spec.pod_cidrs.is_empty()).await
    }

    fn plan(&self, pass: &Pass, seen: Sighting) -> Result<Self::Plan, Error> {
        Ok(seen.and_then(|(node, machine)| Some((update(&node, &machine?, pass.now)?, node))))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((Update { patch, unrouted }, node)) = plan else { return Ok(()) };
        writer.patch(&node.meta, Patch::strategic(patch).of_status()).await?;
        for range in unrouted {
            let message = format!(
                "Could not create route {range} for node {}: its machine has no InternalIP of that family",
                node.meta.name
            );
            writer.record(&node.meta, Event::warning("FailedToCreateRoute", message));
        }
        Ok(())
    }
}
