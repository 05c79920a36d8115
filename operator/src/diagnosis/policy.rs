//! Quotas, autoscalers and disruption budgets.

use shoal_proto::v1::Health::{Held, Stuck, Waiting};

use super::cluster::{POD, Presence};
use super::{Cluster, Diagnosis, Examined, OVERDUE, count, network};

pub fn quota(object: &Examined, _: &Cluster, diagnosis: &mut Diagnosis) {
    for (resource, limit) in &object.status.hard {
        let used = object.status.used.get(resource).map_or("an unknown amount", String::as_str);
        diagnosis.note(format!("{resource}: {used} of {limit} in use."));
    }
    if object.status.hard.is_empty() && !object.spec.hard.is_empty() {
        diagnosis.wait(Waiting, "its usage to be counted");
    }
}

pub fn autoscaler(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let reference = &object.spec.scale_target_ref;
    let group = reference.api_version.split_once('/').map_or("", |(group, _)| group);
    let target = object.sibling((group, &reference.kind), &reference.name);
    let (least, most, wanted) =
        (object.spec.min_replicas, object.spec.max_replicas, object.status.desired_replicas);
    diagnosis.note(format!("It keeps {target} between {least} and {most} pods, and now wants {wanted}."));
    diagnosis.relate(target.clone());
    if let Presence::Missing = cluster.get(&target) {
        let hint = cluster.namesake_hint(&target);
        diagnosis.wait(Stuck, format!("its target {target}, which does not exist{hint}"));
        return;
    }
    if let Some(fault) = object.condition("AbleToScale", "False") {
        diagnosis.wait(Stuck, format!("a way to scale its target ({})", fault.why()));
        return;
    }
    match cluster.caches.outlook(object.meta(), cluster.now) {
        Some(outlook) => {
            diagnosis.set_state(outlook.state);
            outlook.obstacle.into_iter().for_each(|what| _ = diagnosis.wait(Stuck, what));
        }
        None => {
            diagnosis.unknown("This ring does not judge its metrics, or has yet to see its latest change.")
        }
    }
    match object.condition("ScalingActive", "False") {
        Some(off) if off.reason == "ScalingDisabled" => {
            diagnosis.wait(Held, "someone to scale its target up from zero");
        }
        Some(fault) => {
            // Each reconcile may name another pod.
            let said = fault.why();
            let said = said.split(" of Pod ").next().unwrap_or_default();
            // The metrics of new pods take a while to appear.
            let is_early =
                ["no metrics returned", "did not receive metrics"].iter().any(|it| said.contains(it));
            let since = fault.last_transition_time.filter(|_| is_early);
            let health = since.map_or(Stuck, |since| cluster.health_after(since, OVERDUE));
            let wait = diagnosis.wait(health, format!("metrics to scale by ({said})"));
            match said.split_once("unable to fetch metrics from ") {
                Some((_, api)) => wait.shared(format!("Autoscalers get nothing from the {api}")),
                None if said.contains("missing request") => wait,
                None => wait.on([target]),
            };
        }
        None if object.condition("ScalingActive", "True").is_none() => {
            diagnosis.wait(Waiting, "its first metrics");
        }
        None => {}
    }
}

pub fn budget(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (healthy, needed) = (object.status.current_healthy, object.status.desired_healthy);
    diagnosis.note(format!("It {}.", budget_numbers(object)));
    let (namespace, selector) = (&object.meta().namespace, object.label_selector());
    if let Some(selector) =
        selector.filter(|it| cluster.select(POD, namespace, it).is_some_and(|it| it.is_empty()))
    {
        let hint = network::selector_hint(&selector, namespace, cluster);
        diagnosis.set_state(format!("selects no pod{hint}"));
    }
    if let Some(fault) = object.condition("DisruptionAllowed", "False").filter(|it| it.reason == "SyncFailed")
    {
        diagnosis.wait(Stuck, format!("its pods to be countable ({})", fault.why()));
    } else if healthy < needed {
        diagnosis.wait(Waiting, format!("{} to be healthy", count(needed - healthy, "more pod")));
    }
}

/// Completes "It".
pub fn budget_numbers(budget: &Examined) -> String {
    let status = &budget.status;
    let (needed, allowed) =
        (count(status.desired_healthy, "healthy pod"), count(status.disruptions_allowed, "eviction"));
    format!("needs {needed}, and has {}, so it allows {allowed}", status.current_healthy)
}
