//! Reads a scenario's objects, of every resource that discovery finds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use shoal_harness::Cluster;

use super::matches;
use super::normalise::{items, text};

/// The objects that are compared for a scenario.
#[derive(Clone, Default)]
pub struct Scope {
    pub namespaces: Vec<String>,
    pub included: Vec<Included>,
    pub notes: BTreeMap<String, Value>,
}

/// Objects outside a scenario's namespaces.
#[derive(Clone)]
pub struct Included {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Scope {
    /// Where to list a resource. Events about cluster-scoped objects are kept in `default`.
    fn places(&self, resource: &Resource) -> BTreeSet<&str> {
        let events = resource.kind == "Event";
        let included = self.included.iter().filter(|it| events || it.kind == resource.kind);
        let included =
            included.map(|it| if events && it.namespace.is_empty() { "default" } else { &it.namespace });
        self.namespaces.iter().map(String::as_str).filter(|_| resource.namespaced).chain(included).collect()
    }

    fn covers(&self, object: &Value) -> bool {
        let (kind, about) = match text(&object["kind"]) {
            "Event" => (text(&object["involvedObject"]["kind"]), &object["involvedObject"]),
            kind => (kind, &object["metadata"]),
        };
        let (namespace, name) = (text(&about["namespace"]), text(&about["name"]));
        self.namespaces.iter().any(|it| it == text(&object["metadata"]["namespace"]))
            || self
                .included
                .iter()
                .any(|it| it.kind == kind && it.namespace == namespace && matches(&it.name, name))
    }
}

/// One side's objects, as the API server serves them.
#[derive(Default)]
pub struct Snapshot {
    /// Each has its `kind`. Events are among them.
    pub objects: Vec<Value>,
    /// The zone of each node that has one.
    pub zones: BTreeMap<String, String>,
    /// The cluster's CA certificate.
    pub ca: String,
}

/// Which resources to list.
#[derive(Clone, Copy, PartialEq)]
pub enum ListMode {
    Everything,
    /// Those in which an earlier snapshot found something, which is much cheaper.
    InUse,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Resource {
    /// Such as `/apis/apps/v1`.
    root: String,
    plural: String,
    kind: String,
    namespaced: bool,
}

/// Takes snapshots of one cluster, and remembers which resources had objects.
pub struct SnapshotReader<'a> {
    cluster: &'a Cluster,
    in_use: BTreeSet<Resource>,
    zones: BTreeMap<String, String>,
    ca: String,
}

impl<'a> SnapshotReader<'a> {
    pub fn new(cluster: &'a Cluster) -> Result<Self> {
        let ca = std::fs::read_to_string(cluster.ca_file())?;
        Ok(Self { cluster, in_use: BTreeSet::new(), zones: BTreeMap::new(), ca })
    }

    pub async fn take(&mut self, scope: &Scope, mode: ListMode) -> Result<Snapshot> {
        let mut resources = self.in_use.clone();
        if mode == ListMode::Everything || resources.is_empty() {
            resources = discover(self.cluster).await?;
            for node in items(&self.cluster.request(Method::GET, "/api/v1/nodes", None).await?["items"]) {
                if let Some(zone) = node["metadata"]["labels"]["topology.kubernetes.io/zone"].as_str() {
                    self.zones.insert(shoal_harness::name(node).into(), zone.into());
                }
            }
        }
        let cluster = self.cluster;
        let lists =
            resources.iter().flat_map(|it| scope.places(it).into_iter().map(move |place| (it, place)));
        let lists =
            stream::iter(lists).map(async |(it, place)| anyhow::Ok((it, list(cluster, it, place).await?)));
        let mut objects: Vec<_> = scope.notes.values().cloned().collect();
        for (resource, mut found) in lists.buffered(4).try_collect::<Vec<_>>().await? {
            found.retain(|object| scope.covers(object));
            if !found.is_empty() {
                self.in_use.insert(resource.clone());
            }
            objects.append(&mut found);
        }
        Ok(Snapshot { objects, zones: self.zones.clone(), ca: self.ca.clone() })
    }
}

async fn list(cluster: &Cluster, resource: &Resource, namespace: &str) -> Result<Vec<Value>> {
    let Resource { root, plural, kind, .. } = resource;
    let place = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    let mut list = match cluster.request(Method::GET, &format!("{root}{place}/{plural}"), None).await {
        Ok(list) => list,
        Err(error) => match error.downcast_ref() {
            // Its definition was deleted after discovery.
            Some(kube::Error::Api(status)) if status.code == 404 => return Ok(Vec::new()),
            // A scenario may break a resource on purpose. It must then be broken on both sides.
            Some(kube::Error::Api(_)) => {
                return Ok(vec![
                    json!({"kind": "Unlistable", "metadata": {"namespace": namespace, "name": plural}}),
                ]);
            }
            _ => return Err(error),
        },
    };
    let mut objects = list["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
    objects.iter_mut().for_each(|object| object["kind"] = kind.as_str().into());
    Ok(objects)
}

/// Every stored resource, in its preferred version.
async fn discover(cluster: &Cluster) -> Result<BTreeSet<Resource>> {
    let mut resources = BTreeSet::new();
    for root in ["/api", "/apis"] {
        let aggregated = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
        let request = http::Request::get(root).header("accept", aggregated).body(Vec::new())?;
        let groups: Value = cluster.client().request(request).await.context("discovery")?;
        // That group serves the core Events a second time.
        for group in items(&groups["items"]).iter().filter(|it| shoal_harness::name(it) != "events.k8s.io") {
            let mut seen = BTreeSet::new();
            for version in items(&group["versions"]) {
                let root = [root, shoal_harness::name(group), text(&version["version"])]
                    .join("/")
                    .replace("//", "/");
                let stored = |it: &&Value| items(&it["verbs"]).contains(&"watch".into());
                for it in items(&version["resources"]).iter().filter(stored) {
                    if seen.insert(text(&it["resource"])) {
                        resources.insert(Resource {
                            root: root.clone(),
                            plural: text(&it["resource"]).into(),
                            kind: text(&it["responseKind"]["kind"]).into(),
                            namespaced: it["scope"] == "Namespaced",
                        });
                    }
                }
            }
        }
    }
    anyhow::ensure!(resources.iter().any(|it| it.kind == "Pod"), "discovery did not find pods");
    Ok(resources)
}
