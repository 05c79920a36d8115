//! Two clusters that differ only by chance must agree, and any other change must show.

use serde_json::{Value, json};

use super::super::compare::{differences, report};
use super::*;

/// The hashes, name suffixes and serial numbers that are random in a real cluster.
struct RandomParts {
    hashes: [&'static str; 2],
    suffixes: [&'static str; 4],
    serial: usize,
}

const ONE: RandomParts =
    RandomParts { hashes: ["5d4f8", "77c9b"], suffixes: ["bbbbb", "ccccc", "ddddd", "fffff"], serial: 1 };
const OTHER: RandomParts =
    RandomParts { hashes: ["9zz", "6b7"], suffixes: ["zzzzz", "xxxxx", "22222", "qqqqq"], serial: 8 };

const POD: usize = 2;
const SLICE: usize = 5;
const EVENT: usize = 6;

/// Two ReplicaSets, two twin pods of the first and one of the second, a slice of all pods, and an Event.
fn cluster(random: &RandomParts) -> Vec<Value> {
    let uid = |index: usize| format!("{:08}-0000-4000-8000-00000000000{index}", random.serial);
    let time = format!("2025-01-0{}T00:00:00Z", random.serial);
    let meta = |index: usize, name: String| {
        json!({"namespace": "a", "name": name, "uid": uid(index), "creationTimestamp": time,
            "resourceVersion": random.serial.to_string(), "generation": random.serial})
    };
    let (mut objects, mut endpoints) = (Vec::new(), Vec::new());
    for (index, hash) in random.hashes.into_iter().enumerate() {
        let labels = json!({"pod-template-hash": hash});
        let mut set = json!({"kind": "ReplicaSet", "metadata": meta(index, format!("web-{hash}")),
            "spec": {"template": {"metadata": {"labels": labels}, "image": index}},
            "status": {"observedGeneration": random.serial, "conditions": [
                {"type": "Fine", "status": "True", "message": format!("\"web-{hash}\" is fine since {time}.")}]}});
        set["metadata"]["labels"] = labels;
        objects.push(set);
    }
    for (index, set) in [0, 0, 1].into_iter().enumerate() {
        let (owner, node) =
            (format!("web-{}", random.hashes[set]), format!("node-{}", (index + random.serial) % 3));
        let (name, ip) =
            (format!("{owner}-{}", random.suffixes[index]), format!("10.0.0.{}", index + random.serial));
        endpoints.push(json!({"addresses": [ip], "nodeName": node,
            "targetRef": {"kind": "Pod", "namespace": "a", "name": name, "uid": uid(POD + index)}}));
        let mut pod = json!({"kind": "Pod", "metadata": meta(POD + index, name),
            "spec": {"nodeName": node}, "status": {"podIPs": [{"ip": ip}]}});
        pod["metadata"]["generateName"] = format!("{owner}-").into();
        pod["metadata"]["ownerReferences"] = json!([{"name": owner, "uid": uid(set)}]);
        objects.push(pod);
    }
    endpoints.rotate_left(random.serial % 3);
    let mut slice = json!({"kind": "EndpointSlice", "endpoints": endpoints,
        "metadata": meta(SLICE, format!("web-{}", random.suffixes[3]))});
    slice["metadata"]["generateName"] = "web-".into();
    let event = json!({"kind": "Event", "type": "Normal", "reason": "SuccessfulCreate", "message": random.suffixes[0],
        "source": {"component": "replicaset-controller"},
        "involvedObject": {"kind": "ReplicaSet", "namespace": "a", "name": name(&objects[0]), "uid": uid(0)}});
    objects.extend([slice, event]);
    objects
}

fn compare(kcm: Vec<Value>, mut shoal: Vec<Value>) -> Option<String> {
    let races = "| Object | Event | Message | Race |\n| ReplicaSet | Failed* | *modified* | A conflict. |";
    let document = Document::parse(races).unwrap();
    shoal.reverse();
    let [kcm, shoal] =
        [kcm, shoal].map(|objects| normalise(Snapshot { objects, ..Snapshot::default() }, &document));
    let found = differences(&kcm, &shoal);
    (!found.is_empty()).then(|| report(&found))
}

fn add_event(objects: &mut Vec<Value>, reason: &str, message: &str) {
    let mut event = objects[EVENT].clone();
    (event["reason"], event["message"]) = (reason.into(), message.into());
    objects.push(event);
}

#[test]
fn random_values_make_no_difference() {
    let mut other = cluster(&OTHER);
    add_event(&mut other, "SuccessfulCreate", "once more");
    add_event(&mut other, "FailedUpdate", "the object has been modified");
    assert_eq!(compare(cluster(&ONE), other), None);
}

#[test]
fn the_events_of_the_api_server_make_no_difference() {
    for source in ["ipallocator-repair-controller", "portallocator-repair-controller"] {
        let mut other = cluster(&OTHER);
        let mut event = other[EVENT].clone();
        (event["reason"], event["source"], event["reportingComponent"]) =
            ("ClusterIPNotAllocated".into(), json!({}), source.into());
        other.push(event);
        assert_eq!(compare(cluster(&ONE), other), None, "{source}");
    }
}

#[test]
fn twins_are_matched_by_what_refers_to_them() {
    let without = |random, pod: usize| {
        let mut objects = cluster(random);
        let pod = objects[pod]["metadata"]["name"].clone();
        objects[SLICE]["endpoints"].as_array_mut().unwrap().retain(|it| it["targetRef"]["name"] != pod);
        objects
    };
    assert_eq!(compare(without(&ONE, POD), without(&OTHER, POD)), None);
    assert_eq!(compare(without(&ONE, POD), without(&OTHER, POD + 1)), None);
    assert!(compare(without(&ONE, POD), without(&OTHER, POD + 2)).is_some(), "that one is no twin");
}

#[test]
fn any_other_change_is_a_difference() {
    type Mutation = fn(&mut Vec<Value>);
    let cases: [(&str, Mutation); _] = [
        ("(object)", |objects| drop(objects.remove(POD))),
        ("metadata.labels.extra", |objects| objects[0]["metadata"]["labels"]["extra"] = "1".into()),
        ("metadata.finalizers[0]", |objects| objects[POD]["metadata"]["finalizers"] = json!(["a/b"])),
        ("metadata.deletionTimestamp", |objects| {
            objects[0]["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z".into()
        }),
        ("ownerReferences[0].uid", |objects| {
            objects[POD]["metadata"]["ownerReferences"][0]["uid"] = objects[1]["metadata"]["uid"].clone();
        }),
        ("status.observedGeneration", |objects| objects[0]["status"]["observedGeneration"] = 7.into()),
        ("status.conditions.Fine.message", |objects| {
            objects[0]["status"]["conditions"][0]["message"] =
                objects[1]["status"]["conditions"][0]["message"].clone();
        }),
        ("ReplicaSet a/web-<template", |objects| objects[0]["spec"]["template"]["image"] = "other".into()),
        ("spec.nodeName", |objects| objects[POD + 2]["spec"]["nodeName"] = Value::Null),
        ("spec.nodeName", |objects| {
            objects[POD + 2]["metadata"]["managedFields"] =
                json!([{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]);
        }),
        ("].nodeName", |objects| {
            objects[SLICE]["endpoints"][0]["nodeName"] = objects[SLICE]["endpoints"][1]["nodeName"].clone()
        }),
        // The twins swap addresses.
        ("].targetRef.name", |objects| {
            let endpoints = &mut objects[SLICE]["endpoints"];
            let first = endpoints[1]["addresses"].take();
            endpoints[1]["addresses"] = std::mem::replace(&mut endpoints[2]["addresses"], first);
        }),
        ("events.Normal.SuccessfulCreate", |objects| drop(objects.remove(EVENT))),
        ("events.Warning.SuccessfulCreate", |objects| objects[EVENT]["type"] = "Warning".into()),
        ("shoal: other", |objects| objects[EVENT]["source"]["component"] = "other".into()),
        ("ReplicaSet (gone)", |objects| objects[EVENT]["involvedObject"]["uid"] = "an earlier one".into()),
        ("events.Normal.FailedUpdate", |objects| add_event(objects, "FailedUpdate", "forbidden")),
    ];
    for (expected, mutate) in cases {
        let mut other = cluster(&OTHER);
        mutate(&mut other);
        let report = compare(cluster(&ONE), other).unwrap_or_default();
        assert!(report.contains(expected), "{expected} is not in: {report}");
    }
}

#[test]
fn chosen_names_are_kept() {
    let pod = |name| vec![json!({"kind": "Pod", "metadata": {"name": name, "generateName": "db-"}})];
    assert!(compare(pod("db-0"), pod("db-1")).is_some());
    assert!(compare(pod("db-bbbbb"), pod("db-bbbbbb")).is_some());
    assert_eq!(compare(pod("db-bbbbb"), pod("db-ccccc")), None);
}
