//! Nodes, and what keeps one from being drained.

use std::collections::{BTreeMap, HashMap};

use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Name};
use shoal_proto::v1::Health::{self, Held, Stuck};

use super::cluster::POD;
use super::finding::some_of;
use super::policy::budget_numbers;
use super::{Cluster, Diagnosis, Examined, LONG_OVERDUE, OVERDUE};

const FAULTS: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];

/// The pods that the API server would refuse to evict: by node, and then by what stands in the way.
pub type BlockedEvictions = HashMap<String, BTreeMap<Blocker, Vec<Name>>>;

/// One budget that allows no eviction, or several that select one pod.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocker {
    budgets: Vec<Key>,
    why: String,
    health: Health,
}

pub fn node(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let key = object.key();
    match object.condition("Ready", "False").or(object.condition("Ready", "Unknown")) {
        Some(unready) => {
            let said = unready.why();
            // A node that joins is not ready until its network is.
            let is_joining = unready.reason == "KubeletNotReady";
            let health =
                if is_joining { cluster.health_after(object.meta().created, LONG_OVERDUE) } else { Stuck };
            diagnosis
                .wait(health, format!("its kubelet to report it ready ({said})"))
                .shared(format!("{key} is not ready ({said})"));
        }
        None if object.is_ready() => diagnosis.note("It is ready."),
        None => {
            _ = diagnosis.wait(cluster.health_after(object.meta().created, OVERDUE), "its kubelet to report")
        }
    }
    // The pods of a node that is not ready wait for it, and must not inherit its lesser troubles.
    if object.is_ready() {
        for fault in FAULTS.iter().filter_map(|kind| object.condition(kind, "True")) {
            diagnosis.wait(Stuck, format!("its condition {} to clear ({})", fault.r#type, fault.why()));
        }
        if object.spec.unschedulable {
            drain(&key, cluster, diagnosis);
        }
    }
    for taint in &object.spec.taints {
        diagnosis.note(format!("It has the taint {}:{}.", taint.key, taint.effect));
    }
}

fn drain(node: &Key, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let Some(blocked) = cluster.blocked_evictions.get_or_init(|| blocked_evictions(cluster)).get(&*node.name)
    else {
        diagnosis.wait(Held, "someone to uncordon it");
        return diagnosis.set_state("is cordoned");
    };
    diagnosis.set_state("is cordoned but cannot be drained now");
    for (Blocker { budgets, why, health }, pods) in blocked {
        let (names, pods) = (some_of(budgets), some_of(pods));
        let cause = format!("{names} blocks a drain: {why}; on {} it keeps {pods}", node.name);
        diagnosis
            .wait(*health, format!("{names} to allow the eviction of {pods}: {why}"))
            .shared_as(names, cause);
        budgets.iter().for_each(|budget| diagnosis.relate(budget.clone()));
    }
}

fn blocked_evictions(cluster: &Cluster) -> BlockedEvictions {
    let budgets = cluster.caches.kind("policy", "PodDisruptionBudget").map(|it| it.all()).unwrap_or_default();
    let budgets = Vec::from_iter(budgets.into_iter().map(Examined::from));
    let mut guarded = BTreeMap::<Key, (InspectedObject, Vec<&Examined>)>::new();
    for budget in &budgets {
        let pods = budget.label_selector().and_then(|it| cluster.select(POD, &budget.meta().namespace, &it));
        for pod in pods.into_iter().flatten() {
            guarded.entry(pod.meta().key()).or_insert((pod, Vec::new())).1.push(budget);
        }
    }
    let mut blocked = BlockedEvictions::new();
    for (pod, budgets) in guarded.into_values() {
        // A drain leaves these pods alone.
        let stays = pod.meta().controller().is_some_and(|it| it.kind == "DaemonSet" || it.kind == "Node");
        let has_room = matches!(&*budgets, [only] if only.status.disruptions_allowed > 0);
        if stays || has_room || pod.meta().is_terminating() {
            continue;
        }
        let pod = Examined::from(pod);
        let (why, health) = match &*budgets {
            _ if pod.status.phase != "Running" => continue,
            [only] if !pod.is_ready() && lets_unready_pods_go(only) => continue,
            [only] => (format!("it {}", budget_numbers(only)), health_of_block(only, cluster)),
            _ => ("a pod with more than one budget cannot be evicted".into(), Stuck),
        };
        let blocker = Blocker { budgets: budgets.iter().map(|it| it.key()).collect(), why, health };
        blocked
            .entry(pod.spec.node_name.clone())
            .or_default()
            .entry(blocker)
            .or_default()
            .push(pod.meta().name.clone());
    }
    blocked
}

/// During any drain, a budget allows nothing until the last evicted pod's replacement is ready.
fn health_of_block(budget: &Examined, cluster: &Cluster) -> Health {
    let since = budget.condition("DisruptionAllowed", "False").and_then(|it| it.last_transition_time);
    let can_recover = budget.status.expected_pods > budget.status.desired_healthy;
    since.filter(|_| can_recover).map_or(Stuck, |since| cluster.health_after(since, LONG_OVERDUE))
}

fn lets_unready_pods_go(budget: &Examined) -> bool {
    let (healthy, needed) = (budget.status.current_healthy, budget.status.desired_healthy);
    budget.spec.unhealthy_pod_eviction_policy == "AlwaysAllow" || healthy >= needed && needed > 0
}
