//! Picks, among what may be thousands of children, the few that are worth examining.

use std::cmp::Reverse;

use shoal_actors::Key;
use shoal_actors::inspect::InspectedObject;
use shoal_proto::v1::Health;

use crate::diagnosis::{Cluster, Diagnosis, Examined, count};

/// At most `MAX_CHILDREN` unhealthy children are examined. Healthy ones fill the list up to `MIN_CHILDREN`.
const MAX_CHILDREN: usize = 5;
const MIN_CHILDREN: usize = 3;
/// The objects of a namespace have less in common than the pods of a workload.
const MAX_IN_NAMESPACE: usize = 15;

/// What counts as a child of a namespace even if it is healthy.
const WORKLOADS: [&str; 12] = [
    "CronJob",
    "DaemonSet",
    "Deployment",
    "HorizontalPodAutoscaler",
    "Ingress",
    "Job",
    "PersistentVolumeClaim",
    "Pod",
    "ReplicaSet",
    "ReplicationController",
    "Service",
    "StatefulSet",
];

/// The children to examine, and how many others are no worse than those or could not be judged.
#[derive(Default)]
pub struct SelectedChildren {
    pub keys: Vec<Key>,
    pub omitted: usize,
    pub unexamined: usize,
}

pub fn select(parent: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) -> SelectedChildren {
    let (meta, is_terminating) = (parent.meta(), parent.is_terminating());
    let (kind, mut left_over) = ((meta.resource.group().as_str(), meta.resource.kind().as_str()), 0);
    let is_namespace = kind == ("", "Namespace");
    let candidates = match kind {
        _ if is_namespace => cluster.contents(&meta.name),
        ("", "Service") if !is_terminating => {
            let pods =
                parent.plain_selector().and_then(|it| cluster.select(("", "Pod"), &meta.namespace, &it));
            pods.unwrap_or_default()
        }
        ("", "Node") if !is_terminating => Vec::new(),
        _ => cluster.dependents(meta),
    };
    let judge = |child: &InspectedObject| {
        let (child, key) = (child.meta(), child.meta().key());
        let assessment = cluster.assess(&key);
        let health = assessment.as_ref().map_or(Health::Unknown, |it| it.health);
        let is_shown = match &*key.kind {
            _ if is_terminating => true,
            "ControllerRevision" | "Endpoints" | "EndpointSlice" => false,
            _ if assessment.is_some_and(|it| it.is_left_over) && !diagnosis.waits_on(&key) => {
                left_over += 1;
                false
            }
            kind if is_namespace => {
                let is_listed_above = cluster.controllers(child).any(|owner| {
                    WORKLOADS.contains(&&*owner.kind)
                        && cluster.assess(&owner).is_some_and(|it| it.health >= health)
                });
                !is_listed_above && (health >= Health::Waiting || WORKLOADS.contains(&kind))
            }
            _ => true,
        };
        is_shown.then_some((Reverse(health), Reverse(child.created), key))
    };
    let mut children = Vec::from_iter(candidates.iter().filter_map(judge));
    children.sort();
    if left_over > 0 {
        diagnosis
            .note(format!("Not shown: {} that failed and no longer matter.", count(left_over, "object")));
    }
    let troubled = children.iter().filter(|(health, ..)| health.0 > Health::Healthy).count();
    let most = if is_namespace { MAX_IN_NAMESPACE } else { MAX_CHILDREN };
    let rest = children.split_off(troubled.clamp(MIN_CHILDREN, most).min(children.len()));
    let unexamined = rest.iter().filter(|(health, ..)| health.0 == Health::Unknown).count();
    let keys = children.into_iter().map(|(.., key)| key).collect();
    SelectedChildren { keys, omitted: rest.len() - unexamined, unexamined }
}
