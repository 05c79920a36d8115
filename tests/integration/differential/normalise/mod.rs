//! Removes from a snapshot the values that are random or depend on the clock, and keeps how its objects refer to each
//! other.

mod aliases;
mod fields;
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use shoal_harness::name;

use self::aliases::Aliases;
use super::compare::NormalisedObjects;
use super::document::Document;
use super::snapshot::Snapshot;

/// Lists whose order means nothing, wherever they occur.
const SETS: &[&str] = &[
    "active",
    "addresses",
    "endpoints",
    "finalizers",
    "notReadyAddresses",
    "ownerReferences",
    "reservedFor",
    "subsets",
    "taints",
    "volumesAttached",
];

/// These run inside kube-apiserver, on both sides. They report a new Service when their own caches are behind.
const API_SERVER_SOURCES: [&str; 2] = ["ipallocator-repair-controller", "portallocator-repair-controller"];

/// A string, or nothing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A list, or nothing.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn normalise(snapshot: Snapshot, document: &Document) -> NormalisedObjects {
    let (events, raw): (Vec<_>, Vec<_>) = snapshot.objects.iter().partition(|it| it["kind"] == "Event");
    let objects: Vec<_> =
        raw.iter().map(|object| fields::without_volatile_fields(object, &raw, &snapshot)).collect();

    // The sources of each type and reason, by the object's index, or by its kind if it is gone.
    let mut event_sources = BTreeMap::<Result<usize, &str>, BTreeMap<String, BTreeSet<&str>>>::new();
    for event in events.into_iter().filter(|event| !document.is_race(event)) {
        let about = &event["involvedObject"];
        let subject = raw.iter().position(|object| refers_to(about, object)).ok_or(text(&about["kind"]));
        let field = format!("events.{}.{}", text(&event["type"]), text(&event["reason"]));
        let source = event["source"]["component"].as_str().unwrap_or(text(&event["reportingComponent"]));
        if !API_SERVER_SOURCES.contains(&source) {
            event_sources.entry(subject).or_default().entry(field).or_default().insert(source);
        }
    }

    let mut aliases = Aliases::new(&raw);
    // Pods come last, since otherwise equal pods differ only in what refers to them.
    for pods in [false, true] {
        if !(0..raw.len()).any(|index| aliases.is_generated(index) && (raw[index]["kind"] == "Pod") == pods) {
            continue;
        }
        let mut referrers = vec![Vec::new(); objects.len()];
        let mut contents = Vec::new();
        for (index, object) in objects.iter().enumerate() {
            let mut mentioned = BTreeSet::new();
            contents.push(rewrite(object, "", &aliases, &mut mentioned).to_string());
            mentioned.into_iter().for_each(|other| referrers[other].push(aliases.title(index)));
        }
        referrers.iter_mut().for_each(|titles| titles.sort());
        let mut order: Vec<_> =
            (0..raw.len()).filter(|index| (raw[*index]["kind"] == "Pod") == pods).collect();
        order.sort_by_key(|&index| (&contents[index], &referrers[index], event_sources.get(&Ok(index))));
        aliases.number(order);
    }

    let mut normalised = NormalisedObjects::new();
    let mut titles = Vec::new();
    for (index, object) in objects.iter().enumerate() {
        let mut fields = BTreeMap::new();
        flatten(String::new(), &rewrite(object, "", &aliases, &mut BTreeSet::new()), &mut fields);
        // Two revisions of one template get one name, and must not hide each other.
        let mut title = aliases.title(index);
        while normalised.contains_key(&title) {
            title.push_str(" again");
        }
        normalised.insert(title.clone(), fields);
        titles.push(title);
    }
    for (subject, events) in event_sources {
        let title = subject.map_or_else(|kind| format!("{kind} (gone)"), |index| titles[index].clone());
        let events = events.into_iter().map(|(field, sources)| (field, Vec::from_iter(sources).join(", ")));
        normalised.entry(title).or_default().extend(events);
    }
    normalised
}

fn refers_to(reference: &Value, object: &Value) -> bool {
    let uid = text(&reference["uid"]);
    reference["kind"] == object["kind"]
        && reference["name"] == name(object)
        && text(&reference["namespace"]) == text(&object["metadata"]["namespace"])
        // Events about a node may carry its name as its UID.
        && ["", name(object), text(&object["metadata"]["uid"])].contains(&uid)
}

/// Puts aliases into every string and key, and sorts the sets.
fn rewrite(value: &Value, key: &str, aliases: &Aliases, mentioned: &mut BTreeSet<usize>) -> Value {
    match value {
        Value::String(text) => aliases.rewrite(text, mentioned).into(),
        Value::Array(list) => {
            let mut list: Vec<_> = list.iter().map(|item| rewrite(item, "", aliases, mentioned)).collect();
            if SETS.contains(&key) {
                list.sort_by_cached_key(Value::to_string);
            }
            list.into()
        }
        Value::Object(map) => {
            let entry = |(key, value): (&String, _)| {
                (aliases.rewrite(key, mentioned), rewrite(value, key, aliases, mentioned))
            };
            Value::Object(map.iter().map(entry).collect::<BTreeMap<_, _>>().into_iter().collect())
        }
        other => other.clone(),
    }
}

fn flatten(path: String, value: &Value, fields: &mut BTreeMap<String, String>) {
    match value {
        Value::Null => {}
        Value::Object(map) if !map.is_empty() => {
            let dot = if path.is_empty() { "" } else { "." };
            map.iter().for_each(|(key, value)| flatten(format!("{path}{dot}{key}"), value, fields));
        }
        Value::Array(list) if !list.is_empty() => {
            list.iter().enumerate().for_each(|(at, item)| flatten(format!("{path}[{at}]"), item, fields));
        }
        leaf => drop(fields.insert(path, leaf.to_string())),
    }
}
