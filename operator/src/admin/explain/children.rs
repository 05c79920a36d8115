//! Picks, among what may be thousands of children, the few that are worth examining.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use futures::future::join_all;
use jiff::Timestamp;
use shoal_actors::{Meta, RuntimeHandle};
use shoal_proto::v1::{Health, Key};

use super::diagnose;
use super::diagnosis::{Diagnosis, count};
use super::fields::LiveObject;
use crate::admin::to_wire;

/// At most `MAX_CHILDREN` unhealthy children are examined. Healthy ones fill the list up to `MIN_CHILDREN`.
const MAX_CHILDREN: usize = 5;
const MIN_CHILDREN: usize = 3;
/// Each kind costs a list.
const MAX_KINDS: usize = 12;

/// What counts as a child of a namespace that is not being deleted.
const WORKLOADS: [&str; 9] = [
    "CronJob",
    "DaemonSet",
    "Deployment",
    "Job",
    "PersistentVolumeClaim",
    "Pod",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
];

/// The children to examine, and how many others are no worse than those or were not looked at.
#[derive(Default)]
pub struct SelectedChildren {
    pub keys: Vec<Key>,
    pub omitted: usize,
    pub unexamined: usize,
}

pub async fn select_children(
    runtime: &RuntimeHandle,
    parent: &Key,
    live: Option<&LiveObject>,
    owned: Vec<Meta>,
    diagnosis: &mut Diagnosis,
    now: Timestamp,
) -> SelectedChildren {
    let is_terminating = live.is_some_and(LiveObject::is_terminating);
    let mut children = match (&*parent.group, &*parent.kind) {
        ("", "Namespace") => runtime.cached_in_namespace(&parent.name, |child| {
            is_terminating || child.owners.is_empty() && WORKLOADS.contains(&child.resource.kind().as_str())
        }),
        ("", "Service") if !is_terminating => {
            selected_pods(runtime, parent, live.and_then(|it| it.spec.selector.as_ref()), diagnosis)
        }
        ("", "Node") if !is_terminating => Vec::new(),
        _ => owned,
    };
    children.retain(|it| is_terminating || it.resource.kind() != "ControllerRevision");

    let healths = if children.len() > MIN_CHILDREN {
        health_by_uid(runtime, &children, now).await
    } else {
        HashMap::new()
    };
    let health = |child: &Meta| healths.get(child.uid.as_str()).copied();
    children.sort_by_cached_key(|it| (Reverse(health(it)), Reverse(it.created), it.key()));
    let troubled = children.iter().filter(|it| health(it) > Some(Health::Healthy)).count();
    let rest = children.split_off(troubled.clamp(MIN_CHILDREN, MAX_CHILDREN).min(children.len()));
    let omitted = rest.iter().filter(|it| health(it).is_some()).count();
    let related = diagnosis
        .related
        .iter()
        .map(|it| Key { kind: runtime.served_kind(&it.group, &it.kind), ..it.clone() });
    let keys = children.iter().map(|it| to_wire(&it.key())).chain(related).collect();
    SelectedChildren { keys, omitted, unexamined: rest.len() - omitted }
}

fn selected_pods(
    runtime: &RuntimeHandle,
    service: &Key,
    selector: Option<&BTreeMap<String, String>>,
    diagnosis: &mut Diagnosis,
) -> Vec<Meta> {
    let Some(selector) = selector.filter(|it| !it.is_empty()) else { return Vec::new() };
    let pods = runtime.cached_in_namespace(&service.namespace, |object| {
        let is_pod = object.resource.group().is_empty() && object.resource.kind() == "Pod";
        is_pod && selector.iter().all(|(label, value)| object.labels.get(label) == Some(value))
    });
    let labels = Vec::from_iter(selector.iter().map(|(label, value)| format!("{label}={value}"))).join(",");
    match pods.len() {
        0 => diagnosis.wait(Health::Waiting, format!("a pod with the labels {labels}; there is none")),
        pods => diagnosis.note(format!("Its selector {labels} matches {}.", count(pods as i64, "pod"))),
    }
    pods
}

/// The children's health by UID, as far as a list of each kind shows it. The caches keep too little for that.
async fn health_by_uid(
    runtime: &RuntimeHandle,
    children: &[Meta],
    now: Timestamp,
) -> HashMap<String, Health> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for child in children {
        kinds.entry((child.resource.to_string(), &child.namespace)).or_default().push(child);
    }
    let lists = kinds.into_values().take(MAX_KINDS).map(|alike| async move {
        let shared = alike[0]
            .labels
            .iter()
            .filter(|(label, value)| alike.iter().all(|it| it.labels.get(label) == Some(value)));
        let selector = Vec::from_iter(shared.map(|(label, value)| format!("{label}={value}"))).join(",");
        let key = to_wire(&alike[0].key());
        let objects: Vec<LiveObject> = runtime.list_like(alike[0], &selector).await.unwrap_or_default();
        Vec::from_iter(objects.iter().map(|it| (it.metadata.uid.clone(), diagnose(&key, it, now).health)))
    });
    join_all(lists).await.into_iter().flatten().collect()
}
