//! Follows whether each Service that a change reaches has a ready endpoint, as its EndpointSlices say.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Meta};

use super::snapshot::{self, SERVICE, SLICE, Snapshot, items, kind_of, text};

pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

#[derive(Default)]
pub struct Traffic {
    /// For each Service whose slices have been read, the ports that have been seen without an endpoint.
    was_down: BTreeMap<Key, BTreeSet<String>>,
    changed: BTreeSet<Key>,
}

impl Traffic {
    pub fn follow(&mut self, service: Key) {
        self.was_down.entry(service).or_default();
    }

    pub fn note_change(&mut self, object: &Meta) {
        let key = object.key();
        match (kind_of(&key), object.labels.get(SERVICE_NAME)) {
            (SLICE, Some(name)) => _ = self.changed.insert(snapshot::key(SERVICE, &key.namespace, name)),
            (SERVICE, _) => _ = self.changed.insert(key),
            _ => {}
        }
    }

    /// Call it when the controllers have caught up.
    pub fn observe(&mut self, snapshot: &Snapshot) {
        for service in std::mem::take(&mut self.changed) {
            if let Some(was_down) = self.was_down.get_mut(&service) {
                was_down
                    .extend(unserved_ports(snapshot.get(&service), snapshot.list(SLICE, &service.namespace)));
            }
        }
    }

    /// A sentence for each Service that would be worse off.
    pub fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        let warning = |(key, was_down): (&Key, &BTreeSet<String>)| {
            let (old, new) = (snapshot.original(key), snapshot.get(key));
            let changed =
                snapshot.changed().filter(|(it, ..)| kind_of(it) == SLICE).filter_map(|(_, old, _)| old);
            let unchanged =
                snapshot.list(SLICE, &key.namespace).filter(|it| !snapshot.is_changed(&it.meta().key()));
            let never_served = unserved_ports(old, changed.chain(unchanged));
            let served = old.is_some_and(|it| has_endpoints(it) && never_served.len() < port_count(it));
            let Some(new) = new else {
                return served.then(|| format!("{key} would be deleted, while it has ready endpoints"));
            };
            let mut lost = unserved_ports(Some(new), snapshot.list(SLICE, &key.namespace));
            let is_partly = lost.len() < port_count(new);
            lost.retain(|port| !never_served.contains(port));
            let ports = if is_partly { format!(" on port {}", lost.join(", ")) } else { String::new() };
            match (served, lost.is_empty()) {
                (true, false) => {
                    Some(format!("{key} would be left without a ready endpoint{ports}, for good"))
                }
                (true, true) if was_down.iter().any(|port| !never_served.contains(port)) => {
                    Some(format!("{key} would be without a ready endpoint for a while"))
                }
                (false, false) if snapshot::json(new)["spec"]["selector"].is_object() => {
                    Some(format!("{key} would have no ready endpoint{ports}"))
                }
                _ => None,
            }
        };
        self.was_down.iter().filter_map(warning).collect()
    }
}

fn port_count(service: &InspectedObject) -> usize {
    items(&snapshot::json(service)["spec"]["ports"]).len().max(1)
}

fn has_endpoints(service: &InspectedObject) -> bool {
    snapshot::json(service)["spec"]["type"] != "ExternalName"
}

/// The numbers of the ports for which none of `slices` has a ready endpoint. A Service without ports counts as having one.
fn unserved_ports<'a>(
    service: Option<&InspectedObject>,
    slices: impl Iterator<Item = &'a InspectedObject>,
) -> Vec<String> {
    let Some(service) = service.filter(|it| has_endpoints(it)) else { return Vec::new() };
    let (meta, spec) = (service.meta(), snapshot::json(service)["spec"].take());
    let is_own = |it: &&InspectedObject| {
        it.meta().namespace == meta.namespace && it.meta().labels.get(SERVICE_NAME) == Some(&meta.name)
    };
    let is_serving =
        |slice: &Value| items(&slice["endpoints"]).iter().any(|it| it["conditions"]["ready"] != false);
    let serving = Vec::from_iter(slices.filter(is_own).map(snapshot::json).filter(is_serving));
    let has = |port: &Value| {
        serving.iter().flat_map(|it| items(&it["ports"])).any(|it| text(&it["name"]) == text(&port["name"]))
    };
    match items(&spec["ports"]) {
        [] => Vec::from_iter(serving.is_empty().then(String::new)),
        ports => ports.iter().filter(|port| !has(port)).map(|port| port["port"].to_string()).collect(),
    }
}
