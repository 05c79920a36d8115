//! Picks, among what may be thousands of children, the few that are worth examining.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;
use shoal_actors::{Meta, Monitor};
use shoal_proto::v1::{Health, Key};

use super::read;
use super::reading::{Reading, count, text};
use crate::admin::to_wire;

/// Of children in trouble, and of all children while there are fewer of those.
const MOST: usize = 5;
const ENOUGH: usize = 3;
/// Each kind costs a list.
const MOST_KINDS: usize = 12;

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

#[derive(Default)]
pub struct Chosen {
    pub keys: Vec<Key>,
    pub omitted: usize,
    pub unexamined: usize,
}

pub async fn choose(
    monitor: &Monitor,
    parent: &Key,
    live: Option<&Value>,
    owned: Vec<Meta>,
    reading: &mut Reading,
    now: Timestamp,
) -> Chosen {
    let live = live.unwrap_or(&Value::Null);
    let is_going = !live["metadata"]["deletionTimestamp"].is_null();
    let mut children = match (&*parent.group, &*parent.kind) {
        ("", "Namespace") => monitor.contents(&parent.name, |it| {
            is_going || it.owners.is_empty() && WORKLOADS.contains(&it.resource.kind().as_str())
        }),
        ("", "Service") if !is_going => selected(monitor, parent, &live["spec"]["selector"], reading),
        ("", "Node") if !is_going => Vec::new(),
        _ => owned,
    };
    children.retain(|it| is_going || it.resource.kind() != "ControllerRevision");

    let healths =
        if children.len() > ENOUGH { survey(monitor, &children, now).await } else { HashMap::new() };
    let health = |child: &Meta| healths.get(child.uid.as_str()).copied();
    children.sort_by_cached_key(|it| (Reverse(health(it)), Reverse(it.created), it.key()));
    let troubled = children.iter().filter(|it| health(it) > Some(Health::Healthy)).count();
    let rest = children.split_off(troubled.clamp(ENOUGH, MOST).min(children.len()));
    let omitted = rest.iter().filter(|it| health(it).is_some()).count();
    let related =
        reading.related.iter().map(|it| Key { kind: monitor.served_kind(&it.group, &it.kind), ..it.clone() });
    let keys = children.iter().map(|it| to_wire(&it.key())).chain(related).collect();
    Chosen { keys, omitted, unexamined: rest.len() - omitted }
}

fn selected(monitor: &Monitor, service: &Key, selector: &Value, reading: &mut Reading) -> Vec<Meta> {
    let Some(selector) = selector.as_object().filter(|it| !it.is_empty()) else { return Vec::new() };
    let pods = monitor.contents(&service.namespace, |it| {
        let is_pod = it.resource.group().is_empty() && it.resource.kind() == "Pod";
        is_pod && selector.iter().all(|(label, value)| it.labels.get(label) == value.as_str())
    });
    let labels =
        Vec::from_iter(selector.iter().map(|(label, value)| format!("{label}={}", text(value)))).join(",");
    match pods.len() {
        0 => reading.wait(Health::Waiting, format!("a pod with the labels {labels}; there is none")),
        pods => reading.see(format!("Its selector {labels} matches {}.", count(pods as i64, "pod"))),
    }
    pods
}

/// The children's health by UID, as far as a list of each kind shows it. The caches keep too little for that.
async fn survey(monitor: &Monitor, children: &[Meta], now: Timestamp) -> HashMap<String, Health> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for child in children {
        kinds.entry((child.resource.to_string(), &child.namespace)).or_default().push(child);
    }
    let lists = kinds.into_values().take(MOST_KINDS).map(|alike| async move {
        let shared = alike[0]
            .labels
            .iter()
            .filter(|(label, value)| alike.iter().all(|it| it.labels.get(label) == Some(value)));
        let selector = Vec::from_iter(shared.map(|(label, value)| format!("{label}={value}"))).join(",");
        let key = to_wire(&alike[0].key());
        let objects = monitor.read_alike(alike[0], &selector).await.unwrap_or_default();
        Vec::from_iter(
            objects.iter().map(|it| (text(&it["metadata"]["uid"]).to_owned(), read(&key, it, now).health)),
        )
    });
    join_all(lists).await.into_iter().flatten().collect()
}
