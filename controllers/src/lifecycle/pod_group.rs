//! Lets a deleted PodGroup go once its pods have ended.
//!
//! The counterpart of KCM's `podgroup-protection-controller`. Admission adds the finalizer, and this only removes it.
//! Unlike KCM, it lists the pods live first. That list is also the only place where it reads which group a pod is in,
//! so the cache of pods need not hold that.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Error, Index, Key, Kind, LiveList, Meta, Name, Object,
    Reader, ReconcileRequest, Resource, Slim, Terms, Verb, Whole, Writer,
};

use super::CONCURRENCY;
use crate::parallel::write_all;
use crate::patch::FinalizerEdit;
use crate::views::pod::{Phase, Pod};

const FINALIZER: &str = "scheduling.k8s.io/podgroup-protection";
/// The deleted groups of a namespace are one key, so that they share a list of its pods.
const DELETED_GROUPS: &str = "DeletedPodGroups";
/// Finds the groups of that namespace which wait for their finalizer to go.
const HELD: Index<str> = Index::new("held");

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("podgroup-protection-controller", |setup| {
        setup.requires::<PodGroup>(&[Verb::UPDATE]);
        let key = |object: &Meta| Key::synthetic(DELETED_GROUPS, &object.namespace);
        let groups = setup.watches::<PodGroup>(move |change, keys| {
            keys.extend(change.new.map(|group| &group.meta).filter(|group| is_held(group)).map(key));
        });
        let held = groups.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            let ended = change.sides().next().filter(|_| change.new.is_none_or(|pod| pod.is_finished()));
            keys.extend(
                ended
                    .map(|pod| &pod.meta)
                    .filter(|pod| !held.find(&HELD, &pod.namespace).is_empty())
                    .map(key),
            );
        });
        PodGroupProtection { groups, pods }
    })
}

#[derive(Debug, Deserialize)]
struct PodGroup {}

impl Kind for PodGroup {
    type Keep = Whole;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::new("scheduling.k8s.io", "v1beta1", "PodGroup", "podgroups", true)
    }

    fn index(group: &Object<Self>, terms: &mut Terms) {
        if is_held(&group.meta) {
            terms.add(&HELD, &group.meta.namespace);
        }
    }
}

fn is_held(group: &Meta) -> bool {
    group.is_terminating() && group.has_finalizer(FINALIZER)
}

/// A pod, as far as it can hold a group.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Member {
    spec: MemberSpec,
    status: MemberStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MemberSpec {
    scheduling_group: SchedulingGroup,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SchedulingGroup {
    pod_group_name: Name,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct MemberStatus {
    phase: Phase,
}

impl Member {
    fn holds(&self, group: &Meta) -> bool {
        self.spec.scheduling_group.pod_group_name == group.name
            && !matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }
}

impl Kind for Member {
    type Keep = Slim;

    fn resource() -> Resource {
        Pod::resource()
    }
}

struct PodGroupProtection {
    groups: Cache<PodGroup>,
    pods: Cache<Pod>,
}

/// For each group, by its name, the pods that held it at the last list. While one of them runs, no list is needed.
type Holders = HashMap<Name, Vec<Meta>>;

#[derive(Debug, Default)]
struct Plan {
    release: Vec<(Arc<Object<PodGroup>>, Absent)>,
    holders: Holders,
}

impl PodGroupProtection {
    /// The key's groups, unless each is known to be held still.
    fn in_doubt(&self, request: &ReconcileRequest) -> Vec<Arc<Object<PodGroup>>> {
        let runs = |pod: &Meta| {
            self.pods
                .get(&pod.namespace, &pod.name)
                .is_some_and(|it| it.meta.uid == pod.uid && !it.is_finished())
        };
        let is_known = |group: &Arc<Object<PodGroup>>| {
            request
                .memory::<Holders>()
                .and_then(|it| it.get(&group.meta.name))
                .is_some_and(|it| it.iter().any(runs))
        };
        let groups = self.groups.find(&HELD, &request.key.name);
        if groups.iter().all(is_known) { Vec::new() } else { groups }
    }
}

impl Controller for PodGroupProtection {
    /// The groups, and the pods of their namespace as they were after that.
    type Facts = Option<(Vec<Arc<Object<PodGroup>>>, LiveList<Member>)>;
    type Plan = Plan;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let groups = self.in_doubt(request);
        if groups.is_empty() {
            return Ok(None);
        }
        Ok(Some((groups, live.list_uncached(&request.key.name.as_str().into()).await?)))
    }

    fn plan(&self, request: &ReconcileRequest, facts: Self::Facts) -> Result<Plan, Error> {
        let mut plan = Plan::default();
        let Some((groups, pods)) = facts else {
            let is_waiting = !self.groups.find(&HELD, &request.key.name).is_empty();
            plan.holders = request.memory::<Holders>().filter(|_| is_waiting).cloned().unwrap_or_default();
            return Ok(plan);
        };
        for group in groups {
            if let Some(evidence) = pods.none(|pod| pod.holds(&group.meta)) {
                plan.release.push((group, evidence));
            } else {
                let holders = pods.iter().filter(|pod| pod.holds(&group.meta)).map(|pod| pod.meta.clone());
                plan.holders.insert(group.meta.name.clone(), holders.collect());
            }
        }
        Ok(plan)
    }

    async fn execute(&self, Plan { release, holders }: Plan, writer: &Writer) -> Result<(), Error> {
        if !holders.is_empty() {
            writer.remember(holders);
        }
        let writes = release.iter().map(async |(group, evidence)| {
            let writer = writer.destroying_because(format!(
                "nothing uses it, so its finalizer {FINALIZER} goes: {evidence}"
            ));
            writer.update(group, |json| FinalizerEdit::Remove(FINALIZER).apply_to(json, &group.meta)).await
        });
        Ok(write_all(CONCURRENCY, writes).await.first_error()?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{object, time};

    fn pod(group: &str, phase: &str) -> Value {
        json!({
            "metadata": {"namespace": "shop", "name": "p", "uid": "p"},
            "spec": {"schedulingGroup": {"podGroupName": group}}, "status": {"phase": phase},
        })
    }

    fn controller(cached: Option<Value>) -> PodGroupProtection {
        let deleted = json!({"namespace": "shop", "name": "g", "deletionTimestamp": time(0), "finalizers": [FINALIZER]});
        let living = json!({"namespace": "shop", "name": "h", "finalizers": [FINALIZER]});
        PodGroupProtection {
            groups: [deleted, living].map(|meta| object(json!({"metadata": meta}))).into_iter().collect(),
            pods: cached.into_iter().map(object).collect(),
        }
    }

    #[test]
    fn a_deleted_group_goes_once_a_live_list_shows_that_its_pods_have_ended() {
        let request = ReconcileRequest::new(Key::synthetic(DELETED_GROUPS, "shop"), time(0));
        let plan = |live| {
            let controller = controller(None);
            controller
                .plan(&request, Some((controller.in_doubt(&request), LiveList::assumed([object(live)]))))
                .unwrap()
        };
        for (group, phase, released) in [
            ("g", "Pending", 0),
            ("g", "Hibernating", 0),
            ("g", "Failed", 1),
            ("g", "Succeeded", 1),
            ("h", "Running", 1),
        ] {
            assert_eq!(plan(pod(group, phase)).release.len(), released, "{group} {phase}");
        }
        let request = request.clone().remembering(plan(pod("g", "Running")).holders);
        for (cached, lists) in [(Some(pod("g", "Running")), 0), (Some(pod("g", "Failed")), 1), (None, 1)] {
            assert_eq!(controller(cached).in_doubt(&request).len(), lists);
        }
    }
}
