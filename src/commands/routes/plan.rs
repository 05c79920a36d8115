//! Which routes to add and delete.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use shoal_controllers::{NEXT_HOPS, parse_range};

use super::kernel::Route;

/// The nodes by name, this one among them.
pub type Peers = BTreeMap<String, Peer>;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    ranges: Vec<IpNet>,
    hops: Vec<IpAddr>,
}

impl Peer {
    pub fn of(node: &Node) -> Self {
        let ranges = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
        let hops = node.annotations().get(NEXT_HOPS).into_iter().flat_map(|hops| hops.split(','));
        Self {
            ranges: ranges.filter_map(|range| parse_range(range)).collect(),
            hops: hops.filter_map(|hop| hop.parse().ok()).collect(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Delete(IpNet, Option<IpAddr>),
    Add(IpNet, IpAddr),
    Skip(IpNet, &'static str),
}

pub fn plan(peers: &Peers, node: &str, cluster: &[IpNet], table: &[Route]) -> Vec<Step> {
    let own = peers.get(node).map(|own| own.ranges.as_slice()).unwrap_or_default();
    let foreign: HashSet<_> = table.iter().filter(|route| !route.ours).map(|route| route.range).collect();
    let (mut wanted, mut skipped) = (BTreeMap::new(), Vec::new());
    for (_, peer) in peers.iter().filter(|(name, _)| *name != node) {
        for &range in &peer.ranges {
            let Some(&hop) = peer.hops.iter().find(|hop| hop.is_ipv4() == range.addr().is_ipv4()) else {
                continue;
            };
            let why = if !cluster.iter().any(|cluster| cluster.contains(&range)) {
                "is outside --cluster-cidr"
            } else if own.iter().any(|own| own.contains(&range) || range.contains(own)) {
                "overlaps this node's own range"
            } else if foreign.contains(&range) {
                "has a route that shoal did not make"
            } else if *wanted.entry(range).or_insert(hop) != hop {
                "belongs to two nodes"
            } else {
                continue;
            };
            skipped.push(Step::Skip(range, why));
        }
    }
    let mut steps = Vec::new();
    for route in table.iter().filter(|route| route.ours) {
        if route.via.is_some() && wanted.get(&route.range) == route.via.as_ref() {
            wanted.remove(&route.range);
        } else {
            steps.push(Step::Delete(route.range, route.via));
        }
    }
    steps.extend(wanted.into_iter().map(|(range, via)| Step::Add(range, via)).chain(skipped));
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_routes_are_touched() {
        let net = |text: &str| text.parse::<IpNet>().unwrap();
        let hop = |host| IpAddr::from([192, 0, 2, host]);
        let peer = |range, host| Peer { ranges: vec![net(range)], hops: vec![hop(host)] };
        let route = |range, host, ours| Route { range: net(range), via: Some(hop(host)), ours };
        let peers = [
            ("here", peer("10.0.0.0/24", 1)),
            ("kept", peer("10.0.1.0/24", 2)),
            ("moved", peer("10.0.2.0/24", 3)),
            ("outside", peer("0.0.0.0/0", 4)),
            ("overlaps", peer("10.0.0.0/25", 5)),
            ("taken", peer("10.0.3.0/24", 6)),
        ];
        let table = [
            route("10.0.1.0/24", 2, true),
            route("10.0.2.0/24", 9, true),
            route("10.0.3.0/24", 9, false),
            route("10.0.4.0/24", 9, true),
            route("10.0.5.0/24", 9, false),
        ];
        let expected = [
            Step::Delete(net("10.0.2.0/24"), Some(hop(9))),
            Step::Delete(net("10.0.4.0/24"), Some(hop(9))),
            Step::Add(net("10.0.2.0/24"), hop(3)),
            Step::Skip(net("0.0.0.0/0"), "is outside --cluster-cidr"),
            Step::Skip(net("10.0.0.0/25"), "overlaps this node's own range"),
            Step::Skip(net("10.0.3.0/24"), "has a route that shoal did not make"),
        ];
        let peers = peers.map(|(name, peer)| (name.to_owned(), peer)).into();
        assert_eq!(plan(&peers, "here", &[net("10.0.0.0/16")], &table), expected);
    }
}
