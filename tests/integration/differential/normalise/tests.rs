//! Two clusters that differ only by chance must agree, and any other change must show.

use serde_json::{Value, json};

use super::super::compare::{differences, report};
use super::*;

/// What chance decides in one cluster.
struct Luck {
    hashes: [&'static str; 2],
    suffixes: [&'static str; 4],
    serial: usize,
}

const ONE: Luck =
    Luck { hashes: ["5d4f8", "77c9b"], suffixes: ["bbbbb", "ccccc", "ddddd", "fffff"], serial: 1 };
const OTHER: Luck =
    Luck { hashes: ["9zz", "6b7"], suffixes: ["zzzzz", "xxxxx", "22222", "qqqqq"], serial: 8 };

const POD: usize = 2;
const SLICE: usize = 5;
const EVENT: usize = 6;

/// Two ReplicaSets, two twin pods of the first and one of the second, a slice of all pods, and an Event.
fn cluster(luck: &Luck) -> Vec<Value> {
    let uid = |index: usize| format!("{:08}-0000-4000-8000-00000000000{index}", luck.serial);
    let time = format!("2025-01-0{}T00:00:00Z", luck.serial);
    let meta = |index: usize, name: String| {
        json!({"namespace": "a", "name": name, "uid": uid(index), "creationTimestamp": time,
            "resourceVersion": luck.serial.to_string(), "generation": luck.serial})
    };
    let (mut objects, mut endpoints) = (Vec::new(), Vec::new());
    for (index, hash) in luck.hashes.into_iter().enumerate() {
        let labels = json!({"pod-template-hash": hash});
        let mut set = json!({"kind": "ReplicaSet", "metadata": meta(index, format!("web-{hash}")),
            "spec": {"template": {"metadata": {"labels": labels}, "image": index}},
            "status": {"observedGeneration": luck.serial, "conditions": [
                {"type": "Fine", "status": "True", "message": format!("\"web-{hash}\" is fine since {time}.")}]}});
        set["metadata"]["labels"] = labels;
        objects.push(set);
    }
    for (index, set) in [0, 0, 1].into_iter().enumerate() {
        let (owner, node) =
            (format!("web-{}", luck.hashes[set]), format!("node-{}", (index + luck.serial) % 3));
        let (name, ip) =
            (format!("{owner}-{}", luck.suffixes[index]), format!("10.0.0.{}", index + luck.serial));
        endpoints.push(json!({"addresses": [ip], "nodeName": node,
            "targetRef": {"kind": "Pod", "namespace": "a", "name": name, "uid": uid(POD + index)}}));
        let mut pod = json!({"kind": "Pod", "metadata": meta(POD + index, name),
            "spec": {"nodeName": node}, "status": {"podIPs": [{"ip": ip}]}});
        pod["metadata"]["generateName"] = format!("{owner}-").into();
        pod["metadata"]["ownerReferences"] = json!([{"name": owner, "uid": uid(set)}]);
        objects.push(pod);
    }
    endpoints.rotate_left(luck.serial % 3);
    let mut slice = json!({"kind": "EndpointSlice", "endpoints": endpoints,
        "metadata": meta(SLICE, format!("web-{}", luck.suffixes[3]))});
    slice["metadata"]["generateName"] = "web-".into();
    let event = json!({"kind": "Event", "type": "Normal", "reason": "SuccessfulCreate", "message": luck.suffixes[0],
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
fn chance_makes_no_difference() {
    let mut other = cluster(&OTHER);
    add_event(&mut other, "SuccessfulCreate", "once more");
    add_event(&mut other, "FailedUpdate", "the object has been modified");
    assert_eq!(compare(cluster(&ONE), other), None);
}

#[test]
fn twins_are_matched_by_what_refers_to_them() {
    let without = |luck, pod: usize| {
        let mut objects = cluster(luck);
        let pod = objects[pod]["metadata"]["name"].clone();
        objects[SLICE]["endpoints"].as_array_mut().unwrap().retain(|it| it["targetRef"]["name"] != pod);
        objects
    };
    assert_eq!(compare(without(&ONE, POD), without(&OTHER, POD)), None);
    assert_eq!(compare(without(&ONE, POD), without(&OTHER, POD + 1)), None);
    assert!(compare(without(&ONE, POD), without(&OTHER, POD + 2)).is_some(), "that one is no twin");
}

#[test]
fn anything_else_does() {
    type Fault = fn(&mut Vec<Value>);
    let cases: [(&str, Fault); _] = [
        ("(object)", |it| drop(it.remove(POD))),
        ("metadata.labels.extra", |it| it[0]["metadata"]["labels"]["extra"] = "1".into()),
        ("metadata.finalizers[0]", |it| it[POD]["metadata"]["finalizers"] = json!(["a/b"])),
        ("metadata.deletionTimestamp", |it| {
            it[0]["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z".into()
        }),
        ("ownerReferences[0].uid", |it| {
            it[POD]["metadata"]["ownerReferences"][0]["uid"] = it[1]["metadata"]["uid"].clone();
        }),
        ("status.observedGeneration", |it| it[0]["status"]["observedGeneration"] = 7.into()),
        ("status.conditions.Fine.message", |it| {
            it[0]["status"]["conditions"][0]["message"] = it[1]["status"]["conditions"][0]["message"].clone();
        }),
        ("ReplicaSet a/web-<template", |it| it[0]["spec"]["template"]["image"] = "other".into()),
        ("spec.nodeName", |it| it[POD + 2]["spec"]["nodeName"] = Value::Null),
        ("spec.nodeName", |it| {
            it[POD + 2]["metadata"]["managedFields"] = json!([{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]);
        }),
        ("].nodeName", |it| {
            it[SLICE]["endpoints"][0]["nodeName"] = it[SLICE]["endpoints"][1]["nodeName"].clone()
        }),
        // The twins swap addresses.
        ("].targetRef.name", |it| {
            let endpoints = &mut it[SLICE]["endpoints"];
            let first = endpoints[1]["addresses"].take();
            endpoints[1]["addresses"] = std::mem::replace(&mut endpoints[2]["addresses"], first);
        }),
        ("events.Normal.SuccessfulCreate", |it| drop(it.remove(EVENT))),
        ("events.Warning.SuccessfulCreate", |it| it[EVENT]["type"] = "Warning".into()),
        ("shoal: other", |it| it[EVENT]["source"]["component"] = "other".into()),
        ("ReplicaSet (gone)", |it| it[EVENT]["involvedObject"]["uid"] = "an earlier one".into()),
        ("events.Normal.FailedUpdate", |it| add_event(it, "FailedUpdate", "forbidden")),
    ];
    for (expected, fault) in cases {
        let mut other = cluster(&OTHER);
        fault(&mut other);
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
