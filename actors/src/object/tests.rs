use k8s_openapi::api::{apps::v1 as apps, core::v1 as core};
use serde::Deserialize;
use serde_json::json;

use super::*;
use super::{HasStatus, Index, Kind, Labels, Name, Object, Resource, Selector, Slim, Terms, Whole};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub spec: PodSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Name,
}

pub const BY_NODE: Index<Name> = Index::new("node");

impl Kind for Pod {
    type Keep = Slim;
    const ANNOTATIONS: &[&str] = &["wanted"];

    fn resource() -> Resource {
        Resource::of::<core::Pod>()
    }

    fn index(pod: &Object<Self>, terms: &mut Terms) {
        terms.add(&BY_NODE, &pod.spec.node_name);
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Set {
    spec: SetSpec,
    status: SetStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SetSpec {
    selector: Selector,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SetStatus {
    replicas: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    phase: Option<String>,
}

impl Kind for Set {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<apps::ReplicaSet>()
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.spec.selector)
    }
}

impl HasStatus for Set {
    type Status = SetStatus;

    fn status(&self) -> &SetStatus {
        &self.status
    }
}

#[test]
fn a_slim_object_keeps_only_the_annotations_it_names() {
    let pod = Object::<Pod>::from_json(&json!({
        "metadata": {
            "name": "a", "resourceVersion": "41", "creationTimestamp": null, "finalizers": null,
            "annotations": {"wanted": "é \"x\"", "other": "y"},
        },
        "spec": {"nodeName": "n1", "fieldOfTheFuture": [1]},
    }))
    .unwrap();
    assert_eq!(pod.meta.annotations, Labels::from_iter([("wanted", "é \"x\"")]));
    assert_eq!((pod.meta.revision.0, pod.spec.node_name.as_str()), (41, "n1"));
}

#[test]
fn a_status_write_loses_only_managed_fields() {
    let set = Object::<Set>::from_json(&json!({
        "metadata": {
            "name": "a", "generateName": "ä-", "finalizers": ["f"], "annotations": {"k": "v"},
            "managedFields": [{"manager": "kubectl"}],
        },
        "spec": {"fieldOfTheFuture": {"big": 9_007_199_254_740_993_u64}},
        "status": {"replicas": 1, "note": "old", "phase": "old", "statusOfTheFuture": true},
    }))
    .unwrap();
    let mut json = set.json().unwrap();
    set.write_status(&mut json, &SetStatus { replicas: 2, note: None, phase: None }).unwrap();
    let expected = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet",
        "metadata": {"name": "a", "generateName": "ä-", "finalizers": ["f"], "annotations": {"k": "v"}},
        "spec": {"fieldOfTheFuture": {"big": 9_007_199_254_740_993_u64}},
        "status": {"replicas": 2, "statusOfTheFuture": true},
    });
    assert_eq!(json, expected);
}

#[test]
fn debug_output_holds_no_annotation() {
    let metadata = json!({"namespace": "a", "name": "s", "annotations": {"last-applied": "hunter2"}});
    let set = Object::<Set>::from_json(&json!({"metadata": metadata})).unwrap();
    assert_eq!(format!("{set:?} {:?}", set.meta), "ReplicaSet a/s ReplicaSet a/s");
}

#[test]
fn malformed_objects_are_errors() {
    let cases =
        [json!([]), json!({}), json!({"metadata": {}}), json!({"metadata": {"name": "a"}, "spec": 3})];
    for json in cases {
        assert!(Object::<Pod>::from_json(&json).is_err(), "{json}");
    }
}

#[test]
fn a_controller_reference_does_not_cross_namespaces() {
    let set =
        Object::<Set>::from_json(&json!({"metadata": {"name": "s", "namespace": "a", "uid": "u"}})).unwrap();
    for (namespace, expected) in [("a", true), ("b", false)] {
        let metadata =
            json!({"name": "p", "namespace": namespace, "ownerReferences": [set.meta.as_controller()]});
        let pod = Object::<Pod>::from_json(&json!({"metadata": metadata})).unwrap();
        assert_eq!(pod.meta.is_controlled_by(&set.meta), expected);
    }
}
