//! The fields that are volatile by their place in an object, whatever they hold.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Snapshot, items, refers_to, text};

/// A copy of `object` without them. `all` holds the pods that it may refer to.
pub fn without_volatile_fields(object: &Value, all: &[&Value], snapshot: &Snapshot) -> Value {
    let mut copy = object.clone();
    let (kind, meta) = (text(&object["kind"]), &object["metadata"]);
    copy["metadata"]["managedFields"].take();
    copy["metadata"]["resourceVersion"].take();
    // Where a controller writes the spec, the generation counts the steps that it happened to take.
    if matches!(kind, "ReplicaSet" | "EndpointSlice") || meta["ownerReferences"].is_array() {
        copy["metadata"]["generation"].take();
    }
    match kind {
        "Pod" if !is_pinned(object) => {
            for pointer in ["/spec/nodeName", "/status/hostIP", "/status/hostIPs"] {
                mask(&mut copy, pointer, "<any node>");
            }
        }
        "Secret" if object["type"] == "kubernetes.io/service-account-token" => {
            mask(&mut copy, "/data/token", "<token>");
        }
        "CertificateSigningRequest" => mask(&mut copy, "/status/certificate", "<certificate>"),
        _ => {}
    }
    let authority = [snapshot.ca.clone(), BASE64_STANDARD.encode(&snapshot.ca)];
    visit(&mut copy, "", &mut |key, value| match key {
        "observedGeneration" if *value == meta["generation"] => *value = "<current>".into(),
        "resourceVersion" if value.is_string() => *value = "<version>".into(),
        "podCIDR" if kind == "Node" => mask_range(value),
        "podCIDRs" if kind == "Node" => value.as_array_mut().into_iter().flatten().for_each(mask_range),
        "nodePort" | "healthCheckNodePort" if kind == "Service" => *value = "<port>".into(),
        "ca.crt" if authority.iter().any(|ca| value == ca) => *value = "<cluster CA>".into(),
        "ports" if matches!(kind, "Endpoints" | "EndpointSlice") => {
            value.as_array_mut().into_iter().for_each(|ports| ports.sort_by_key(Value::to_string));
        }
        "conditions" => key_by_type(value),
        _ if value["targetRef"].is_object() => follow_pod(value, all, snapshot),
        _ => {}
    });
    copy
}

fn mask(object: &mut Value, pointer: &str, with: &str) {
    if let Some(value) = object.pointer_mut(pointer).filter(|value| !value.is_null() && *value != "") {
        *value = with.into();
    }
}

/// KCM skips ranges when it looks at a new node twice.
fn mask_range(range: &mut Value) {
    if let Some((address, prefix)) = text(range).split_once('/') {
        *range = format!("<IPv{}>/{prefix}", if address.contains(':') { 6 } else { 4 }).into();
    }
}

/// Whether a pod's author chose its node. A binding leaves no trace in `managedFields`.
fn is_pinned(pod: &Value) -> bool {
    let named = |entry: &Value| entry["fieldsV1"]["f:spec"]["f:nodeName"].is_object();
    let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    items(&pod["metadata"]["managedFields"]).iter().any(named)
        || items(&required["nodeSelectorTerms"]).iter().any(|term| term["matchFields"].is_array())
}

/// An endpoint's node and zone depend on scheduling too, so they are masked if they are those of its pod.
fn follow_pod(endpoint: &mut Value, all: &[&Value], snapshot: &Snapshot) {
    let pod = all.iter().find(|pod| refers_to(&endpoint["targetRef"], pod));
    let Some(node) = pod.filter(|pod| !is_pinned(pod)).and_then(|pod| pod["spec"]["nodeName"].as_str())
    else {
        return;
    };
    visit(endpoint, "", &mut |_, value| {
        if value == node {
            *value = "<its pod's node>".into();
        } else if snapshot.zones.get(node).is_some_and(|zone| value == zone) {
            *value = "<its pod's zone>".into();
        }
    });
}

/// Turns a list of conditions into a map, unless a type is missing or repeated.
fn key_by_type(conditions: &mut Value) {
    let entry = |condition: &Value| Some((condition["type"].as_str()?.to_owned(), condition.clone()));
    let map: serde_json::Map<_, _> = items(conditions).iter().filter_map(entry).collect();
    if conditions.as_array().is_some_and(|list| list.len() == map.len()) {
        *conditions = map.into();
    }
}

fn visit(value: &mut Value, key: &str, edit: &mut dyn FnMut(&str, &mut Value)) {
    edit(key, value);
    match value {
        Value::Array(list) => list.iter_mut().for_each(|item| visit(item, "", edit)),
        Value::Object(map) => map.iter_mut().for_each(|(key, value)| visit(value, key, edit)),
        _ => {}
    }
}
