//! The canonical form of an Endpoints object's subsets, and their cap.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::objects::{Address, Port, Subset};

/// The most addresses that an Endpoints object lists.
pub const CAPACITY: usize = 1000;

/// Regroups subsets so that each port is in one, with the ports that have the very same addresses.
/// An address that is listed for a port as both ready and not counts as not ready.
pub fn regroup(subsets: Vec<Subset>) -> Vec<Subset> {
    let mut numbers = HashMap::new();
    let mut addresses = Vec::new();
    let mut by_port: BTreeMap<Option<&Port>, Vec<(usize, bool)>> = BTreeMap::new();
    for subset in &subsets {
        let numbered = subset.entries().map(|(address, ready)| {
            let number = numbers.entry(address.identity()).or_insert_with(|| {
                addresses.push(address);
                addresses.len() - 1
            });
            (*number, ready)
        });
        let numbered: Vec<_> = numbered.collect();
        for port in subset.ports.iter().map(Some).chain(subset.ports.is_empty().then_some(None)) {
            by_port.entry(port).or_default().extend(&numbered);
        }
    }
    let mut by_entries: BTreeMap<_, Vec<Port>> = BTreeMap::new();
    for (port, mut entries) in by_port.into_iter().filter(|(_, entries)| !entries.is_empty()) {
        entries.sort_unstable();
        entries.dedup_by_key(|(number, _)| *number);
        by_entries.entry(entries).or_default().extend(port.cloned());
    }
    let regrouped = by_entries.into_iter().map(|(entries, ports)| {
        let mut subset = Subset { ports: ports.into_iter().collect(), ..Subset::default() };
        entries.into_iter().for_each(|(number, ready)| subset.add(addresses[number].clone(), ready));
        subset
    });
    regrouped.collect()
}

/// Cuts `subsets` down to [`CAPACITY`], and says whether it had to.
///
/// Ready addresses come first, and subsets shrink in proportion. Those that are `listed` already stay, so
/// that a change among the others costs no write.
pub fn cap(subsets: &mut Vec<Subset>, listed: &[Subset]) -> bool {
    if subsets.iter().map(|it| it.addresses.len() + it.not_ready_addresses.len()).sum::<usize>() <= CAPACITY {
        return false;
    }
    let listed: HashSet<_> = listed.iter().flat_map(Subset::entries).map(|(it, _)| it.identity()).collect();
    let mut room = CAPACITY;
    let (ready, unready) =
        subsets.iter_mut().map(|it| (&mut it.addresses, &mut it.not_ready_addresses)).unzip();
    for lists in <[Vec<&mut Vec<Address>>; 2]>::from((ready, unready)) {
        let (total, budget) = (lists.iter().map(|list| list.len()).sum::<usize>(), room);
        for list in lists {
            let quota = (list.len() * budget).div_ceil(total.max(1)).min(list.len()).min(room);
            list.sort_by_cached_key(|address| !listed.contains(&address.identity()));
            list.truncate(quota);
            room -= quota;
        }
    }
    subsets.retain(|subset| subset.entries().next().is_some());
    true
}

/// One address behind one port, and whether it is ready.
pub type PortAddress<'a> = (Option<&'a Port>, &'a Address, bool);

/// What subsets mean, however they are grouped and ordered.
pub fn port_addresses(subsets: &[Subset]) -> HashSet<PortAddress<'_>> {
    let mut port_addresses = HashSet::new();
    for subset in subsets {
        for port in subset.ports.iter().map(Some).chain(subset.ports.is_empty().then_some(None)) {
            port_addresses.extend(subset.entries().map(|(address, ready)| (port, address, ready)));
        }
    }
    port_addresses
}

/// Puts addresses in KCM's order, so that it finds less to rewrite when it takes over.
pub fn sort(subsets: &mut [Subset]) {
    for list in subsets.iter_mut().flat_map(|it| [&mut it.addresses, &mut it.not_ready_addresses]) {
        list.sort_by_cached_key(|it| (it.ip.0.map(|ip| ip.to_string()), it.identity().1.cloned()));
    }
}
