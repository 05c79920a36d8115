//! The objects of one seed, and whether their controllers have anything left to do. It knows nothing of `shoal plan`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::Value;
use shoal_harness::{Cluster, name};

use super::manifests::path;
use super::model::ObjectKind;
use crate::differential::normalise::{items, text};

/// What controllers make, besides pods, ReplicaSets, claims and volumes.
const MADE: [(&str, &str); 3] =
    [("apps/v1", "ControllerRevision"), ("v1", "Endpoints"), ("discovery.k8s.io/v1", "EndpointSlice")];

/// By UID. Each has its `kind`.
#[derive(Default)]
pub struct Inventory(BTreeMap<String, Value>);

impl Inventory {
    /// Fails unless all is at rest.
    pub async fn at_rest(cluster: &Cluster, namespace: &str) -> Result<Self> {
        let mut inventory = Self::default();
        // This list alone turns most looks away.
        inventory.add(cluster, &path("v1", namespace, "Pod"), "Pod").await?;
        inventory.0.values().try_for_each(check_pod)?;
        for kind in ObjectKind::ALL.into_iter().filter(|kind| *kind != ObjectKind::Node) {
            let (api_version, kind) = (kind.api_version(), format!("{kind:?}"));
            inventory.add(cluster, &path(api_version, namespace, &kind), &kind).await?;
        }
        for (api_version, kind) in MADE {
            inventory.add(cluster, &path(api_version, namespace, kind), kind).await?;
        }
        inventory.add(cluster, "/api/v1/persistentvolumes", "PersistentVolume").await?;
        inventory.0.retain(|_, it| {
            it["kind"] != "PersistentVolume" || it["spec"]["claimRef"]["namespace"] == namespace
        });
        inventory.0.values().try_for_each(|object| inventory.check(object))?;
        Ok(inventory)
    }

    async fn add(&mut self, cluster: &Cluster, path: &str, kind: &str) -> Result<()> {
        let mut list = cluster.request(Method::GET, path, None).await?;
        for mut object in list["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
            object["kind"] = kind.into();
            self.0.insert(text(&object["metadata"]["uid"]).into(), object);
        }
        Ok(())
    }

    pub fn of<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.values().filter(move |object| object["kind"] == kind)
    }

    /// The objects that `other` lacks.
    pub fn without<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(|(uid, _)| !other.0.contains_key(*uid)).map(|(_, object)| object)
    }

    /// How many pods run and match `labels`.
    pub fn running(&self, labels: &Value) -> usize {
        let matches = |pod: &&Value| {
            labels
                .as_object()
                .into_iter()
                .flatten()
                .all(|(key, value)| pod["metadata"]["labels"][key] == *value)
        };
        self.of("Pod").filter(|pod| pod["status"]["phase"] == "Running").filter(matches).count()
    }

    /// Whether a workload lacks pods, or has old ones.
    pub fn has_stalled_workload(&self) -> bool {
        self.0.values().any(|object| object["spec"]["template"].is_object() && !self.is_whole(object))
    }

    fn is_whole(&self, workload: &Value) -> bool {
        let (spec, status) = (&workload["spec"], &workload["status"]);
        let counts: &[_] = match text(&workload["kind"]) {
            "DaemonSet" => &["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"],
            "Deployment" | "StatefulSet" => &["replicas", "updatedReplicas", "availableReplicas"],
            _ => &["replicas", "availableReplicas"],
        };
        let wanted = spec["replicas"].as_u64().unwrap_or(2);
        let labels = spec["selector"].get("matchLabels").unwrap_or(&spec["selector"]);
        counts.iter().all(|count| status[count].as_u64().unwrap_or(0) == wanted)
            && self.running(labels) as u64 == wanted
    }

    fn check(&self, object: &Value) -> Result<()> {
        let (metadata, spec, status) = (&object["metadata"], &object["spec"], &object["status"]);
        let has_owners =
            items(&metadata["ownerReferences"]).iter().all(|it| self.0.contains_key(text(&it["uid"])));
        let is_observed = status["observedGeneration"] == metadata["generation"];
        let pods = self.running(&Value::Null).to_string();
        let is_at_rest = match text(&object["kind"]) {
            "PersistentVolumeClaim" => status["phase"] == "Bound",
            "PersistentVolume" => self.0.contains_key(text(&spec["claimRef"]["uid"])),
            "ResourceQuota" => status["hard"] == spec["hard"] && status["used"]["pods"] == pods,
            "PodDisruptionBudget" => {
                is_observed && status["currentHealthy"] == self.running(&spec["selector"]["matchLabels"])
            }
            "Service" => self.has_endpoints(object),
            "Endpoints" => self.of("Service").any(|service| name(service) == name(object)),
            _ if spec["template"].is_object() => {
                let is_full = self.of("ResourceQuota").any(|quota| quota["spec"]["hard"]["pods"] == pods);
                is_observed && (is_full || self.is_whole(object))
            }
            _ => true,
        };
        let (kind, name) = (&object["kind"], name(object));
        ensure!(has_owners && metadata["deletionTimestamp"].is_null(), "{kind} {name} has yet to go");
        ensure!(is_at_rest, "{kind} {name} has the status {status}");
        Ok(())
    }

    fn has_endpoints(&self, service: &Value) -> bool {
        let (wanted, port) =
            (self.running(&service["spec"]["selector"]), &service["spec"]["ports"][0]["port"]);
        let is_own = |it: &&Value| it["metadata"]["labels"]["kubernetes.io/service-name"] == name(service);
        let slices = Vec::from_iter(self.of("EndpointSlice").filter(is_own));
        let is_current = |slice: &&Value| {
            items(&slice["endpoints"]).iter().all(|it| self.0.contains_key(text(&it["targetRef"]["uid"])))
                && (wanted == 0 || slice["ports"][0]["port"] == *port)
        };
        self.of("Endpoints")
            .any(|it| name(it) == name(service) && items(&it["subsets"][0]["addresses"]).len() == wanted)
            && !slices.is_empty()
            && slices.iter().all(is_current)
            && slices.iter().map(|slice| items(&slice["endpoints"]).len()).sum::<usize>() == wanted
    }
}

fn check_pod(pod: &Value) -> Result<()> {
    let phase = text(&pod["status"]["phase"]);
    let is_at_rest = ["Running", "Failed"].contains(&phase) && pod["metadata"]["deletionTimestamp"].is_null();
    ensure!(is_at_rest, "pod {} is {phase}, or terminating", name(pod));
    Ok(())
}
