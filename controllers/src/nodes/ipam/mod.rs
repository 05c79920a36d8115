//! Gives each node its pod ranges, never one that another node has.
//!
//! The counterpart of KCM's `node-ipam-controller`. One key serves all nodes. A node's ranges cannot be changed once
//! set, so they are reserved in a Lease first. A write that lands after a handover then sets the same ranges that the
//! next owner would. Unlike KCM, it also leaves out the ranges of ServiceCIDR objects, and tolerates nodes with ranges
//! outside the cluster's.

pub mod ranges;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Key, LeaseRecord, Meta, Object, Patch, Reader,
    ReconcileRequest, RequestError, Uid, Verb, Writer,
};
use tracing::{info, warn};

use self::ranges::PodRanges;
use super::{ACCOUNT, NodeRef};
use crate::Settings;
use crate::events::EventDeduplicator;
use crate::network::service_cidr::ServiceCidr;
use crate::parallel::in_parallel;
use crate::reservations::{self, DeletedHolders};
use crate::views::address::parse_range;
use crate::views::node::Node;

/// The most reservations at a time, which keeps the Lease small.
const MAX_RESERVATIONS: usize = 1000;

pub fn definition(settings: &Settings) -> Option<ControllerDefinition> {
    let ranges = settings.nodes.pod_ranges.clone()?;
    let definition = ControllerDefinition::new("node-ipam-controller", move |setup| {
        setup.requires::<Node>(&[Verb::PATCH]);
        setup.works_without::<ServiceCidr>();
        let key = || Key::synthetic("PodRanges", "all");
        let nodes =
            setup.watches::<Node>(move |change, keys| keys.extend(change.alters(lacks_ranges).then(key)));
        let services =
            setup.watches::<ServiceCidr>(move |change, keys| keys.extend(change.new.is_none().then(key)));
        NodeIpam { ranges, nodes, services }
    });
    Some(definition.account(ACCOUNT).event_source("cidrAllocator"))
}

fn lacks_ranges(node: &Object<Node>) -> bool {
    node.spec.pod_cidrs.is_empty() && !node.meta.is_terminating()
}

/// The allocator's state, which is stored in a Lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Allocations {
    /// The ranges reserved for nodes that may not show them yet.
    reserved: BTreeMap<Uid, Vec<IpNet>>,
    /// The ranges that were given last.
    last: Vec<IpNet>,
}

struct NodeIpam {
    ranges: PodRanges,
    nodes: Cache<Node>,
    services: Cache<ServiceCidr>,
}

#[derive(Debug)]
struct Plan {
    read: LeaseRecord<Allocations>,
    allocations: Allocations,
    /// Nodes to give their reserved ranges.
    assign: Vec<(NodeRef, Vec<IpNet>)>,
    /// Nodes for which there is no range left.
    unserved: Vec<NodeRef>,
    /// The Events of the previous reconcile.
    previous_events: EventDeduplicator,
}

impl Controller for NodeIpam {
    type Facts = Option<(LeaseRecord<Allocations>, DeletedHolders)>;
    type Plan = Option<Plan>;

    async fn observe(&self, _: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        if !self.nodes.all().iter().any(|node| lacks_ranges(node)) {
            return Ok(None);
        }
        let read: LeaseRecord<Allocations> = live.load_record("pod-ranges").await?;
        let gone = reservations::gone(read.value.reserved.keys(), &self.nodes, live).await;
        Ok(Some((read, gone)))
    }

    fn plan(&self, request: &ReconcileRequest, facts: Self::Facts) -> Result<Self::Plan, Error> {
        let Some((read, gone)) = facts else { return Ok(None) };
        let mut nodes = self.nodes.all();
        let mut allocations = read.value.clone();
        // It is safe to free the reservation of a deleted node, because a late write to it fails on its UID.
        let served: HashSet<_> =
            nodes.iter().filter(|it| !it.spec.pod_cidrs.is_empty()).map(|it| &it.meta.uid).collect();
        allocations.reserved.retain(|node, _| !served.contains(node) && !gone.contains_key(node));
        let mut used = self.ranges.services.clone();
        used.extend(self.services.all().iter().flat_map(|it| it.ranges()));
        used.extend(
            nodes.iter().flat_map(|node| node.spec.pod_cidrs.iter().filter_map(|it| parse_range(it))),
        );
        used.extend(allocations.reserved.values().flatten());
        let pools = self.ranges.pools.iter();
        let mut free: Vec<_> =
            pools.map(|pool| pool.free(&used, read.value.last.iter().find(|it| pool.overlaps(it)))).collect();

        nodes.retain(|node| lacks_ranges(node));
        nodes.sort_by_key(|node| node.meta.created);
        let (mut assign, mut unserved) = (Vec::new(), Vec::new());
        for node in nodes {
            if let Some(ranges) = allocations.reserved.get(&node.meta.uid) {
                assign.push((node, ranges.clone()));
            } else if allocations.reserved.len() < MAX_RESERVATIONS {
                let Some(ranges) = free.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() else {
                    unserved.push(node);
                    continue;
                };
                allocations.last.clone_from(&ranges);
                allocations.reserved.insert(node.meta.uid.clone(), ranges.clone());
                assign.push((node, ranges));
            }
        }
        Ok(Some(Plan {
            read,
            allocations,
            assign,
            unserved,
            previous_events: request.memory().cloned().unwrap_or_default(),
        }))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some(Plan { read, allocations, assign, unserved, previous_events }) = plan else { return Ok(()) };
        let mut events = EventDeduplicator::default();
        for node in &unserved {
            if events.add(Some(&previous_events), &node.meta, status_event(&node.meta, "CIDRNotAvailable")) {
                warn!(node = %node.meta.name, "no pod range is left; widen --cluster-cidr, or delete a node");
            }
        }
        events.emit(writer).remember(writer);
        if allocations != read.value {
            writer.store_record(&read, allocations).await?;
        }
        Ok(in_parallel(assign.iter().map(|(node, ranges)| assign_ranges(writer, &node.meta, ranges))).await?)
    }
}

async fn assign_ranges(writer: &Writer, node: &Meta, ranges: &[IpNet]) -> Result<(), RequestError> {
    let patch = Patch::merge(json!({"spec": {"podCIDR": ranges.first(), "podCIDRs": ranges}}));
    writer.because("it had no pod ranges").patch(node, patch).await.inspect_err(|error| {
        if !error.is_routine() {
            writer.record_event(node, status_event(node, "CIDRAssignmentFailed"));
        }
    })?;
    writer.report(|| info!(node = %node.name, ?ranges, "gave a node its pod ranges"));
    Ok(())
}

fn status_event(node: &Meta, reason: &'static str) -> Event {
    Event::normal(reason, format!("Node {} status is now: {reason}", node.name))
}
