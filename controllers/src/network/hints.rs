//! Topology hints: which zone's or node's traffic each ready endpoint should get.

use std::collections::{BTreeMap, HashMap};

use shoal_actors::{Object, Shared, Text};

use super::objects::{Endpoint, EndpointId, HintTarget, Hints};
use crate::views::node::Node;

const ZONE: &str = "topology.kubernetes.io/zone";
const CONTROL_PLANE: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
/// The most traffic that an endpoint may get, as a multiple of its fair share.
const OVERLOAD: f64 = 1.2;

pub fn zone_of(node: &Object<Node>) -> Option<&str> {
    node.meta.labels.get(ZONE).filter(|zone| !zone.is_empty())
}

/// The zone and the millicores of a node that clients may run on.
pub fn capacity_of(node: &Object<Node>) -> Option<(Option<&str>, i128)> {
    let works = node.is_ready() && CONTROL_PLANE.iter().all(|role| node.meta.labels.get(role).is_none());
    works.then(|| (zone_of(node), node.status.allocatable.cpu.millis()))
}

/// Each zone's share of the cluster's CPU, which stands for its share of the traffic.
#[derive(Debug, Default)]
pub struct ZoneShares(BTreeMap<Text, f64>);

impl ZoneShares {
    /// Empty unless there are two zones, and every node that counts tells its zone and CPU.
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Object<Node>>) -> Self {
        let mut zones: BTreeMap<&str, f64> = BTreeMap::new();
        for capacity in nodes.filter_map(capacity_of) {
            let (Some(zone), cpu @ 1..) = capacity else { return Self::default() };
            *zones.entry(zone).or_default() += cpu as f64;
        }
        let total: f64 = zones.values().sum();
        let shares = zones.iter().map(|(zone, cpu)| (Text::from(*zone), cpu / total));
        Self(shares.filter(|_| zones.len() > 1).collect())
    }
}

/// Why a Service that asks for `Auto` gets no hints, in the words of KCM's Events.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HintsError {
    #[error("Insufficient Node information: allocatable CPU or zone not specified on one or more nodes")]
    UnknownNodes,
    #[error("Insufficient number of endpoints ({0} endpoints, {1} zones)")]
    TooFew(usize, usize),
    #[error(
        "Unable to allocate minimum required endpoints to each zone without exceeding overload threshold \
         ({0} endpoints, {1} zones)"
    )]
    Overload(usize, usize),
    #[error("One or more endpoints do not have a zone specified")]
    Zoneless,
}

/// Hints as `trafficDistribution` asks: each endpoint serves its own zone, and perhaps its own node.
pub fn prefer_same_place(distribution: Option<&str>, ready: &mut [&mut Endpoint]) {
    let by_node = match distribution {
        Some("PreferClose" | "PreferSameZone") => false,
        Some("PreferSameNode") => true,
        _ => return,
    };
    let mut made = HashMap::new();
    for endpoint in ready {
        let place = (endpoint.zone.clone(), endpoint.node_name.clone().filter(|_| by_node));
        endpoint.hints =
            made.entry(place).or_insert_with_key(|(zone, node)| hints(zone.as_ref(), node.as_ref())).clone();
    }
}

/// Sets hints for `Auto`. Each zone gets endpoints in proportion to its share, its own ones first.
///
/// `before` has the zone that each ready endpoint has served so far. As few endpoints as possible change their zone.
pub fn distribute_by_cpu(
    shares: &ZoneShares,
    before: &HashMap<EndpointId, &Text>,
    ready: &mut [&mut Endpoint],
) -> Result<(), HintsError> {
    let (count, zones) = (ready.len(), shares.0.len());
    if zones == 0 {
        return Err(HintsError::UnknownNodes);
    } else if count < zones {
        return Err(HintsError::TooFew(count, zones));
    }
    let fair = |share: f64| share * count as f64;
    let least = |share: f64| (fair(share) * (1.0 / OVERLOAD)).ceil();
    if shares.0.values().map(|share| least(*share)).sum::<f64>() > count as f64 {
        return Err(HintsError::Overload(count, zones));
    }
    let own_zones: Vec<Text> =
        ready.iter().map(|it| it.zone.clone()).collect::<Option<_>>().ok_or(HintsError::Zoneless)?;
    let earlier: Vec<Option<&Text>> = ready.iter().map(|it| before.get(&it.identity()).copied()).collect();

    let served = tally(earlier.iter().flatten().copied());
    let stands = before.len() == count
        && earlier.iter().all(|zone| zone.is_some_and(|zone| shares.0.contains_key(zone)))
        && shares.0.iter().all(|(zone, share)| served.get(zone).is_some_and(|it| *it >= least(*share)));
    let assigned = if stands {
        earlier.iter().flatten().copied().collect()
    } else {
        let native = tally(own_zones.iter());
        let surplus = shares
            .0
            .iter()
            .map(|(zone, share)| (zone, native.get(zone).unwrap_or(&0.0) - fair(*share).max(least(*share))));
        assign_zones(transfers(surplus.collect()), &own_zones, &earlier)
    };
    let mut made = HashMap::new();
    for (endpoint, zone) in ready.iter_mut().zip(assigned) {
        endpoint.hints = made.entry(zone).or_insert_with(|| hints(Some(zone), None)).clone();
    }
    Ok(())
}

fn tally<'a>(zones: impl Iterator<Item = &'a Text>) -> HashMap<&'a Text, f64> {
    zones.fold(HashMap::new(), |mut counts, zone| {
        *counts.entry(zone).or_default() += 1.0;
        counts
    })
}

/// How many endpoints each zone gives to others, or receives if negative, given its surplus over what it needs.
fn transfers(mut surplus: Vec<(&Text, f64)>) -> BTreeMap<&Text, isize> {
    let mut transfers = BTreeMap::new();
    loop {
        surplus.sort_by(|a, b| a.1.total_cmp(&b.1));
        let [(neediest, lack), .., (richest, excess)] = &mut surplus[..] else { return transfers };
        // A transfer is made only if one zone is off by a whole endpoint, and the other by half of one.
        if excess.min(-*lack) < 0.5 || excess.max(-*lack) < 1.0 {
            return transfers;
        }
        (*excess, *lack) = (*excess - 1.0, *lack + 1.0);
        *transfers.entry(*richest).or_default() += 1;
        *transfers.entry(*neediest).or_default() -= 1;
    }
}

/// Chooses the endpoints to transfer, and returns the zone that each endpoint serves.
fn assign_zones<'a>(
    mut transfers: BTreeMap<&'a Text, isize>,
    own_zones: &'a [Text],
    earlier: &[Option<&'a Text>],
) -> Vec<&'a Text> {
    let mut assigned: Vec<_> = own_zones.iter().collect();
    let receives =
        |transfers: &BTreeMap<&Text, isize>, zone: &Text| transfers.get(zone).is_some_and(|it| *it < 0);
    // To save writes, prefer endpoints that already serve a receiving zone, and then those whose slice is written
    // anyway.
    let mut order: Vec<_> = own_zones.iter().zip(earlier).zip(&mut assigned).collect();
    order.sort_by_cached_key(|((own_zone, earlier), _)| {
        (!earlier.is_some_and(|zone| receives(&transfers, zone)), **earlier == Some(*own_zone))
    });
    for ((own_zone, earlier), serves) in order {
        if transfers.get(own_zone).is_none_or(|left| *left <= 0) {
            continue;
        }
        let Some(receiver) =
            earlier.iter().chain(transfers.keys()).copied().find(|zone| receives(&transfers, zone))
        else {
            break;
        };
        *transfers.entry(own_zone).or_default() -= 1;
        *transfers.entry(receiver).or_default() += 1;
        *serves = receiver;
    }
    assigned
}

fn hints(zone: Option<&Text>, node: Option<&Text>) -> Option<Shared<Hints>> {
    let places =
        |name: Option<&Text>| name.map(|name| HintTarget { name: name.clone() }).into_iter().collect();
    zone.or(node).map(|_| Hints { for_zones: places(zone), for_nodes: places(node) }.into())
}
