//! What would not come to an end, found by the rules of `shoal status` in the cluster as it would be.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use shoal_actors::Key;
use shoal_actors::inspect::InspectedObject;
use shoal_proto::v1::{self, Health, KeyState, KeyStatus, Outcome};

use super::Forecast;
use super::nodes::{has_ended, required_data};
use super::prediction::has_drawn_name;
use super::remote::{Query, Scope};
use super::server::CRD_CLEANUP;
use super::snapshot::{self, CLAIM, POD, kind_of};
use crate::diagnosis::{Assessment, Cluster, some_of};

/// The finalizers that the controllers or the stand-ins remove.
const KNOWN_FINALIZERS: [&str; 6] = [
    "foregroundDeletion",
    "orphan",
    "kubernetes.io/pvc-protection",
    "kubernetes.io/pv-protection",
    "batch.kubernetes.io/job-tracking",
    CRD_CLEANUP,
];

impl Forecast {
    /// A sentence for each cause.
    pub(super) fn stalls(&self) -> Vec<String> {
        let failures = self.simulation.failures();
        let failing = failures.iter().map(|(task, error)| KeyStatus {
            key: Some(v1::Key::new(&task.key.group, &task.key.kind, &task.key.namespace, &task.key.name)),
            controller: task.controller.into(),
            state: KeyState::Failing.into(),
            last: Some(Outcome { error: error.clone(), ..Outcome::default() }),
            ..KeyStatus::default()
        });
        // What fails for want of the caller's rights would not fail for the real controllers.
        let failing =
            failing.filter(|it| it.last.as_ref().is_some_and(|last| !last.error.ends_with("cannot be read")));
        let cluster = Cluster::new(self.simulation.caches(), failing.collect(), self.simulation.now());
        let keeps_pods = |key: &Key| {
            ["apps", "batch"].contains(&&*key.group) && key.kind != "CronJob"
                || key.kind == "ReplicationController"
        };
        // A pod that is only adopted or orphaned is as well or as ill as it was.
        let is_remade = |old: Option<&InspectedObject>, new: &InspectedObject| {
            old.is_none_or(|old| {
                old.meta().uid != new.meta().uid || old.meta().generation != new.meta().generation
            })
        };
        let changed = self.snapshot.changed().filter_map(|(key, old, new)| Some((key, old, new?)));
        let judged = changed.filter(|(key, old, new)| {
            new.meta().is_terminating()
                || keeps_pods(key)
                || [POD, CLAIM].contains(&kind_of(key)) && is_remade(*old, new)
        });
        let blocked_drain = self.drain.iter().filter(|drain| !drain.pods.is_empty()).map(|drain| &drain.node);
        let failed = failures
            .iter()
            .filter(|(task, _)| task.is_operators || keeps_pods(&task.key))
            .map(|(task, _)| &task.key);
        let subjects =
            BTreeSet::from_iter(judged.map(|(key, ..)| key).chain(failed).chain(blocked_drain.clone()));

        let mut by_cause = BTreeMap::<_, (_, Vec<&Key>)>::new();
        for key in subjects.into_iter().filter(|key| !self.already_stalled.contains(key)) {
            let is_stalled = |it: &Rc<Assessment>| {
                [Health::Waiting, Health::Stuck].contains(&it.health) && !it.is_left_over
            };
            for cause in cluster.assess(key).filter(is_stalled).iter().flat_map(|it| &it.causes) {
                by_cause.entry(cause.id.clone()).or_insert((cause.clone(), Vec::new())).1.push(key);
            }
        }
        let mut sentences = Vec::new();
        for (cause, all) in by_cause.into_values() {
            let has_listed_controller = |key: &Key| {
                cluster.cached(key).is_some_and(|it| {
                    cluster.controllers(it.meta()).any(|owner| owner != *key && all.contains(&&owner))
                })
            };
            let stalled = Vec::from_iter(
                all.iter().filter(|key| !has_listed_controller(key)).map(|key| self.undertaking(key)),
            );
            // The name of a pod that has yet to be made would only mislead.
            let waiter = match &cause.object {
                key if all == [key] => "it".into(),
                key if self.is_new(key) && self.snapshot.get(key).is_some_and(has_drawn_name) => {
                    format!("a new {}", key.kind)
                }
                key => key.to_string(),
            };
            sentences.push(format!("{} would stall: {waiter} waits for {}", some_of(&stalled), cause.what));
        }
        // The rules judge the drain only of a node that is ready.
        for node in blocked_drain
            .filter(|node| !sentences.iter().any(|it| it.contains(&self.undertaking(node))))
            .collect::<Vec<_>>()
        {
            sentences
                .push(format!("{} would stall: a budget refuses to evict its pods", self.undertaking(node)));
        }
        sentences.into_iter().map(|it| it[..1].to_uppercase() + &it[1..]).collect()
    }

    /// A sentence for each Secret or ConfigMap that the user deletes, and that running pods need in order to start again.
    pub(super) async fn pods_without_their_data(&self) -> Vec<String> {
        let named = self.named.iter().filter(|it| matches!(kind_of(it), ("", "Secret" | "ConfigMap")));
        let (mut users, Some(resource)) = (BTreeMap::<_, BTreeSet<_>>::new(), self.resource(POD)) else {
            return Vec::new();
        };
        for namespace in BTreeSet::from_iter(named.map(|it| it.namespace.to_string())) {
            let query = Query { resource: resource.clone(), namespace, scope: Scope::All, is_whole: true };
            let pods = self.remote.read(&query).await.into_iter().flatten();
            for pod in pods.filter_map(|it| InspectedObject::from_text(&resource, it.get()).ok()) {
                let json = snapshot::json(&pod);
                for data in required_data(pod.meta(), &json)
                    .into_iter()
                    .filter(|it| self.named.contains(it) && !has_ended(&json))
                {
                    users.entry(data).or_default().insert(pod.meta().key().to_string());
                }
            }
        }
        let sentence =
            |(data, pods)| format!("{} could not start again without {data}", some_of(&Vec::from_iter(pods)));
        users.into_iter().map(sentence).collect()
    }

    fn undertaking(&self, key: &Key) -> String {
        match self.snapshot.get(key) {
            Some(object) if object.meta().is_terminating() => format!("the deletion of {key}"),
            _ if key.kind == "Node" => format!("the drain of {key}"),
            _ => key.to_string(),
        }
    }

    /// Removes the finalizers that other operators would have to, and says whether there were any.
    pub(super) async fn lift_foreign_finalizers(&mut self) -> bool {
        let before = self.steps;
        let changed = self.snapshot.changed().filter_map(|(_, _, new)| Some(new?.meta().clone()));
        for object in Vec::from_iter(changed.filter(|it| it.is_terminating())) {
            self.keep_finalizers(&object, |it| KNOWN_FINALIZERS.contains(&it)).await;
        }
        self.steps > before
    }
}
