//! Reads what a change can reach, just before a controller would look for it.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use shoal_actors::inspect::{InspectedObject, Task};
use shoal_actors::{Key, Meta, Resource, Verb};

use super::Forecast;
use super::nodes::ready_node;
use super::remote::{Query, Scope};
use super::snapshot::{
    self, BUDGET, CLAIM, CLASS, GroupKind, NODE, POD, SERVICE, SLICE, VOLUME, items, kind_of,
};
use super::traffic::SERVICE_NAME;

const ENDPOINTS: GroupKind = ("", "Endpoints");
const REPLICA_SET: GroupKind = ("apps", "ReplicaSet");
const REVISION: GroupKind = ("apps", "ControllerRevision");
pub const CONCURRENCY: usize = 8;
/// For more objects of one kind and namespace, a list is cheaper than a GET of each.
const MAX_GETS: usize = 16;

impl Forecast {
    /// The version in which the operator reads a kind, or else the preferred one. `None` if the API server lacks the kind.
    pub(super) fn resource(&self, (group, kind): (&str, &str)) -> Option<Resource> {
        Some(
            self.operators_version(
                &self.simulation.discovery().versions(group, &kind.into()).first()?.resource,
            ),
        )
    }

    fn query(&self, resource: Resource, namespace: &str, scope: Scope) -> Query {
        let kind = (resource.group().as_str(), resource.kind().as_str());
        // Their data is no business of a built-in controller.
        let is_data = matches!(kind, ("", "Secret" | "ConfigMap"));
        let is_operators =
            self.simulation.operator().of_kind(kind.0, kind.1).is_some_and(|it| !it.1.is_metadata_only);
        let is_whole = is_operators
            || !is_data
                && (self.simulation.has_view(&resource) || [snapshot::QUOTA, snapshot::CRD].contains(&kind));
        Query {
            namespace: if resource.is_namespaced() { namespace.into() } else { String::new() },
            resource,
            scope,
            is_whole,
        }
    }

    /// Reads some objects, unless they have been read. Returns whether they could be.
    pub(super) async fn load(&mut self, kind: (&str, &str), namespace: &str, scope: Scope) -> bool {
        let Some(resource) = self.resource(kind) else { return true };
        let query = self.query(resource, namespace, scope);
        let found = self.remote.read_once(&query).await;
        self.take_in(&query.resource, found);
        !self.unreadable.contains(&query.resource)
    }

    /// The object of `key`, which is read if need be.
    pub(super) async fn fetch(&mut self, key: &Key) -> Option<InspectedObject> {
        if self.snapshot.get(key).is_none() && !self.snapshot.is_changed(key) && !key.name.is_empty() {
            self.load(kind_of(key), &key.namespace, Scope::Named(key.name.to_string())).await;
        }
        self.snapshot.get(key).cloned()
    }

    /// Reads the names and labels of the nodes, and takes each to be ready. Most of a Node is of no use here.
    pub(super) async fn load_node_names(&mut self) {
        let Some(resource) = self.resource(NODE).filter(|_| self.reached.insert(snapshot::key(NODE, "", "")))
        else {
            return;
        };
        let query = Query { is_whole: false, ..self.query(resource, "", Scope::All) };
        // Only a DaemonSet or a drain is the worse for a caller who cannot see nodes, and those read them again.
        for node in self.remote.try_read(&query).await.into_iter().flatten() {
            let Ok(mut node) = serde_json::from_str::<Value>(node.get()) else { continue };
            let key = snapshot::key(NODE, "", snapshot::text(&node["metadata"]["name"]));
            if self.snapshot.get(&key).is_none() {
                self.insert(&query.resource, &ready_node(node["metadata"].take()).to_string());
            }
        }
    }

    fn take_in(&mut self, resource: &Resource, found: Option<Vec<Box<RawValue>>>) {
        let Some(found) = found else {
            self.unreadable.insert(resource.clone());
            return self.simulation.mark_unreadable(resource);
        };
        found.iter().for_each(|json| self.insert(resource, json.get()));
    }

    /// Adds an object as the cluster really has it.
    pub(super) fn insert(&mut self, resource: &Resource, json: &str) {
        let Ok(object) = InspectedObject::from_text(resource, json) else { return };
        let key = object.meta().key();
        if !self.snapshot.load(object.clone()) {
            return;
        }
        if let Err(error) = self.simulation.put(resource, json, false) {
            self.remote.note_gap(format!("cannot make sense of {key}: {error}"));
        }
        if kind_of(&key) == POD {
            self.note_existing_pod(&object);
        }
    }

    /// Reads what the plan of `task` looks up in its caches.
    pub(super) async fn reach(&mut self, Task { controller, key, .. }: &Task) {
        if controller.contains("volume-binder") {
            self.load_storage().await;
        }
        self.reach_from(key).await;
    }

    /// Says whether all could be read that it takes to bind a claim.
    pub(super) async fn load_storage(&mut self) -> bool {
        self.load(CLASS, "", Scope::All).await & self.load(VOLUME, "", Scope::All).await
    }

    pub(super) async fn reach_from(&mut self, key: &Key) {
        if !self.reached.insert(key.clone()) {
            return;
        }
        let (object, namespace) = (self.fetch(key).await, key.namespace.as_str());
        if [SERVICE, ENDPOINTS].contains(&kind_of(key)) {
            self.load(SLICE, namespace, Scope::Labels(format!("{SERVICE_NAME}={}", key.name))).await;
            for kind in [SERVICE, ENDPOINTS] {
                self.fetch(&snapshot::key(kind, namespace, &key.name)).await;
            }
            self.load_node_names().await;
            self.traffic.follow(snapshot::key(SERVICE, namespace, &key.name));
        }
        let Some(object) = object else { return };
        let spec = snapshot::json(&object)["spec"].take();
        let children: &[GroupKind] = match kind_of(key) {
            ("apps", "Deployment") => &[REPLICA_SET, POD],
            ("apps", "StatefulSet" | "DaemonSet") => &[REVISION, POD],
            REPLICA_SET | ("", "ReplicationController") | ("batch", "Job") | SERVICE | BUDGET => &[POD],
            _ => &[],
        };
        let owner = self
            .controller_key(object.meta())
            .filter(|it| it.kind == "Deployment" && kind_of(key) == REPLICA_SET);
        if let Some(owner) = &owner {
            Box::pin(self.reach_from(owner)).await;
        }
        let is_covered = owner.is_some_and(|owner| self.snapshot.get(&owner).is_some());
        let is_plain = key.group.is_empty();
        if let Some(labels) = selector(&spec["selector"], is_plain).filter(|_| !is_covered) {
            for kind in children {
                self.load(*kind, namespace, Scope::Labels(labels.clone())).await;
            }
        }
        match kind_of(key) {
            ("apps", "DaemonSet") => _ = self.load(NODE, "", Scope::All).await,
            ("apps", "StatefulSet") if !items(&spec["volumeClaimTemplates"]).is_empty() => {
                _ = self.load(CLAIM, namespace, Scope::All).await
            }
            BUDGET => self.load_workloads_of_pods(key, &spec["selector"]).await,
            NODE => _ = self.load(POD, "", Scope::Fields(format!("spec.nodeName={}", key.name))).await,
            POD => self.load_claims(&object).await,
            _ => {}
        }
    }

    pub(super) async fn load_claims(&mut self, pod: &InspectedObject) {
        for claim in super::nodes::claims(pod.meta(), &snapshot::json(pod)) {
            self.fetch(&claim).await;
        }
    }

    fn controller_key(&self, object: &Meta) -> Option<Key> {
        let owner = object.controller()?;
        Some(Key::new(&self.resource((owner.serving_group(), &owner.kind))?, &object.namespace, &owner.name))
    }

    /// A budget counts the pods that the workloads of its own pods want.
    async fn load_workloads_of_pods(&mut self, budget: &Key, selector: &Value) {
        let Ok(selector) = shoal_actors::Selector::deserialize(selector) else { return };
        let pods =
            self.snapshot.list(POD, &budget.namespace).filter(|pod| selector.matches(&pod.meta().labels));
        for owner in BTreeSet::from_iter(pods.filter_map(|pod| self.controller_key(pod.meta()))) {
            if let Some(above) = self.fetch(&owner).await.and_then(|it| self.controller_key(it.meta())) {
                self.fetch(&above).await;
            }
        }
    }

    /// Reads all that `roots` own, of whatever kind and through however many owners.
    pub(super) async fn load_dependents(&mut self, roots: &[Meta]) {
        let mut namespaces = BTreeSet::from_iter(roots.iter().map(|root| root.namespace.to_string()));
        // What is in no namespace can own objects in any.
        if namespaces.contains("") || namespaces.len() > MAX_GETS {
            namespaces = [String::new()].into();
        }
        let discovery = self.simulation.discovery();
        let listable = discovery
            .resources()
            .filter(|it| it.has_verbs(&[Verb::LIST, Verb::DELETE]) && it.resource.kind() != "Event");
        let queries = listable.flat_map(|served| {
            let within =
                namespaces.iter().filter(|namespace| served.resource.is_namespaced() || namespace.is_empty());
            within.map(|namespace| Query {
                is_whole: false,
                ..self.query(served.resource.clone(), namespace, Scope::All)
            })
        });
        let lists = stream::iter(queries).map(async |query| (self.remote.read(&query).await, query.resource));
        let mut by_owner = HashMap::<_, Vec<_>>::new();
        for (found, resource) in lists.buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await {
            for object in found
                .iter()
                .flatten()
                .filter_map(|json| InspectedObject::from_text(&resource, json.get()).ok())
            {
                object
                    .meta()
                    .owners
                    .iter()
                    .for_each(|owner| by_owner.entry(owner.uid.clone()).or_default().push(object.clone()));
            }
        }
        let (mut open, mut seen) =
            (Vec::from_iter(roots.iter().map(|root| root.uid.clone())), HashSet::new());
        let mut groups = HashMap::<_, Vec<InspectedObject>>::new();
        while let Some(owner) = open.pop() {
            for dependent in
                by_owner.remove(&owner).into_iter().flatten().filter(|it| seen.insert(it.meta().uid.clone()))
            {
                open.push(dependent.meta().uid.clone());
                groups
                    .entry((dependent.meta().resource.clone(), dependent.meta().namespace.clone()))
                    .or_default()
                    .push(dependent);
            }
        }
        for ((resource, namespace), dependents) in groups {
            if !self.query(resource.clone(), &namespace, Scope::All).is_whole {
                dependents
                    .iter()
                    .filter_map(InspectedObject::json)
                    .for_each(|json| self.insert(&resource, &json));
                continue;
            }
            if dependents.len() > MAX_GETS {
                let shared = dependents[0].meta().labels.iter().filter(|(label, value)| {
                    dependents.iter().all(|it| it.meta().labels.get(label) == Some(value))
                });
                let labels =
                    Vec::from_iter(shared.map(|(label, value)| format!("{label}={value}"))).join(",");
                self.load((resource.group(), resource.kind()), &namespace, Scope::Labels(labels)).await;
            }
            for dependent in &dependents {
                self.fetch(&dependent.meta().key()).await;
            }
        }
    }
}

/// A selector as a query has it. `None` if it selects nothing. One that `is_plain` is a map of labels.
fn selector(selector: &Value, is_plain: bool) -> Option<String> {
    let json = match selector.as_object()? {
        labels if is_plain && labels.is_empty() => return None,
        labels if is_plain => json!({"matchLabels": labels}),
        _ => selector.clone(),
    };
    Some(kube::core::Selector::try_from(LabelSelector::deserialize(json).ok()?).ok()?.to_string())
}
