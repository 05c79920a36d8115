//! Stands in for the scheduler and the kubelets. Every pod that has what it names starts, and is ready at once.

use std::net::{Ipv4Addr, Ipv6Addr};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Meta, Namespace};

use super::Forecast;
use super::snapshot::{self, CLAIM, NODE, POD, items, kind_of, text};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const PINNED_NODE: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchFields/0/values/0";
/// A pod that runs, and is not ready after this time, is taken to stay so.
const TIME_TO_START: SignedDuration = SignedDuration::from_mins(2);
/// Where pods go if the caller can see no node.
const UNKNOWN_NODE: &str = "unknown";

pub fn has_ended(pod: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
}

pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

pub fn ready_node(metadata: Value) -> Value {
    json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})
}

/// The claims that a pod mounts.
pub fn claims(meta: &Meta, pod: &Value) -> Vec<Key> {
    let name = |volume: &Value| match volume["ephemeral"].is_object() {
        true => Some(format!("{}-{}", meta.name, text(&volume["name"]))),
        false => volume["persistentVolumeClaim"]["claimName"].as_str().map(str::to_owned),
    };
    items(&pod["spec"]["volumes"])
        .iter()
        .filter_map(name)
        .map(|name| snapshot::key(CLAIM, &meta.namespace, &name))
        .collect()
}

/// The Secrets and ConfigMaps without which a pod cannot start.
pub fn required_data(meta: &Meta, pod: &Value) -> Vec<Key> {
    let containers =
        || ["initContainers", "containers"].into_iter().flat_map(|list| items(&pod["spec"][list]));
    let volumes = items(&pod["spec"]["volumes"]);
    let sources = (volumes.iter().chain(volumes.iter().flat_map(|it| items(&it["projected"]["sources"]))))
        .chain(containers().flat_map(|it| items(&it["envFrom"])))
        .chain(containers().flat_map(|it| items(&it["env"])).map(|it| &it["valueFrom"]));
    let fields = [
        ("Secret", ["secret", "secretRef", "secretKeyRef"]),
        ("ConfigMap", ["configMap", "configMapRef", "configMapKeyRef"]),
    ];
    let references = sources
        .flat_map(|source| fields.iter().flat_map(move |(kind, names)| names.map(|it| (*kind, &source[it]))));
    let required = references.filter(|(_, it)| it["optional"] != true);
    let key = |(kind, it): (_, &Value)| {
        Some(snapshot::key(("", kind), &meta.namespace, it["secretName"].as_str().or(it["name"].as_str())?))
    };
    required.filter_map(key).collect()
}

impl Forecast {
    /// Makes sure that a real pod's node is known, and lets the pod go on if it is starting or stopping.
    pub(super) fn note_existing_pod(&mut self, object: &InspectedObject) {
        let pod = snapshot::json(object);
        self.assume_node(text(&pod["spec"]["nodeName"]));
        if self.is_starting(&pod) || object.meta().is_terminating() {
            self.unsettled.insert(object.meta().key());
        }
    }

    /// Whether a real pod is on its way to being ready.
    fn is_starting(&self, pod: &Value) -> bool {
        let status = &pod["status"];
        let has_fault = |container: &Value| {
            !["", "ContainerCreating", "PodInitializing"]
                .contains(&text(&container["state"]["waiting"]["reason"]))
                || container["restartCount"].as_u64() > Some(0)
        };
        let mut containers =
            ["initContainerStatuses", "containerStatuses"].into_iter().flat_map(|list| items(&status[list]));
        let is_refused = items(&status["conditions"])
            .iter()
            .any(|it| it["type"] == "PodScheduled" && it["status"] == "False");
        let is_young = text(&status["startTime"])
            .parse()
            .is_ok_and(|time| Timestamp::now().duration_since(time) < TIME_TO_START);
        let is_early =
            status["phase"] == "Pending" || status["phase"] == "Running" && is_young && !is_ready(pod);
        is_early && !is_refused && !containers.any(has_fault)
    }

    fn assume_node(&mut self, name: &str) {
        let key = snapshot::key(NODE, "", name);
        if let Some(resource) =
            self.resource(NODE).filter(|_| !name.is_empty() && self.snapshot.get(&key).is_none())
        {
            self.insert(&resource, &ready_node(json!({"name": name})).to_string());
        }
    }

    fn unsettled_pods(&mut self) -> Vec<InspectedObject> {
        self.unsettled.retain(|key| self.snapshot.get(key).is_some());
        self.unsettled
            .iter()
            .filter(|key| kind_of(key) == POD)
            .filter_map(|key| self.snapshot.get(key).cloned())
            .collect()
    }

    /// Ends the pods that have been deleted, and says whether there were any.
    pub(super) async fn stop_pods(&mut self) -> bool {
        let mut terminating = self.unsettled_pods();
        terminating.retain(|pod| pod.meta().grace_seconds > Some(0));
        for pod in &terminating {
            let status = json!({"phase": "Failed", "conditions": [{"type": "Ready", "status": "False"}]});
            self.edit(
                &pod.meta().key(),
                json!({"metadata": {"deletionGracePeriodSeconds": 0}, "status": status}),
            )
            .await;
        }
        !terminating.is_empty()
    }

    /// Takes each new pod one step further, and says whether any got further.
    pub(super) async fn start_pods(&mut self) -> bool {
        let before = self.steps;
        for object in self.unsettled_pods() {
            let (meta, key, pod) = (object.meta(), object.meta().key(), snapshot::json(&object));
            let is_new = self.snapshot.original(&key).is_none_or(|old| old.meta().uid != meta.uid);
            let is_hopeful = is_new
                || self.snapshot.original(&key).is_some_and(|it| self.is_starting(&snapshot::json(it)));
            if is_hopeful && !is_ready(&pod) && !has_ended(&pod) && !meta.is_terminating() {
                self.start(meta, &pod).await;
            } else if is_new
                && pod["status"]["phase"] == "Running"
                && ["Never", "OnFailure"].contains(&text(&pod["spec"]["restartPolicy"]))
            {
                self.edit(&key, json!({"status": {"phase": "Succeeded", "conditions": []}})).await;
            } else {
                self.unsettled.remove(&key);
            }
        }
        self.steps > before
    }

    async fn start(&mut self, meta: &Meta, pod: &Value) {
        let (key, now) = (meta.key(), format!("{:.0}", self.simulation.now()));
        let unschedulable = |message: &str| json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]}});
        if !items(&pod["spec"]["schedulingGates"]).is_empty() {
            return;
        }
        let Some(node) = self.choose_node(pod).await else {
            return self.edit(&key, unschedulable("every node is cordoned or not ready")).await;
        };
        for claim in claims(meta, pod) {
            let found = self.fetch(&claim).await.map(|it| (it.meta().is_terminating(), snapshot::json(&it)));
            match found {
                Some((false, json)) if json["status"]["phase"] == "Bound" => continue,
                None if self.resource(CLAIM).is_some_and(|it| self.unreadable.contains(&it)) => continue,
                Some((false, json)) if json["metadata"]["annotations"][SELECTED_NODE].is_null() => {
                    self.edit(&claim, json!({"metadata": {"annotations": {SELECTED_NODE: node}}})).await;
                }
                _ => {}
            }
            return self
                .edit(&key, unschedulable("one of its claims has no volume, or is being deleted"))
                .await;
        }
        for data in required_data(meta, pod) {
            let is_missing = self.fetch(&data).await.is_none();
            if is_missing && self.resource(kind_of(&data)).is_some_and(|it| !self.unreadable.contains(&it)) {
                let message = format!("{} {:?} not found", data.kind.to_lowercase(), data.name);
                let state = json!({"waiting": {"reason": "CreateContainerConfigError", "message": message}});
                let status = json!({"conditions": [], "containerStatuses": [{"name": pod["spec"]["containers"][0]["name"], "state": state}]});
                return self.edit(&key, json!({"spec": {"nodeName": node}, "status": status})).await;
            }
        }
        // These ranges are set aside for benchmarks, so no real pod has one.
        let number = self.steps as u32;
        let (v4, v6) = (
            Ipv4Addr::from_bits(0xc612_0000 + number),
            Ipv6Addr::from_bits((0x2001_0002 << 96) + u128::from(number)),
        );
        let status = json!({
            "phase": "Running", "startTime": now, "podIP": v4, "podIPs": [{"ip": v4}, {"ip": v6}], "containerStatuses": null,
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now}],
        });
        self.edit(&key, json!({"spec": {"nodeName": node}, "status": status})).await;
    }

    /// The node that a pod names, or else any that takes pods. Whether it fits is the real scheduler's to say.
    async fn choose_node(&mut self, pod: &Value) -> Option<String> {
        let named = pod["spec"]["nodeName"].as_str().or(pod.pointer(PINNED_NODE).and_then(Value::as_str));
        if let Some(name) = named {
            self.assume_node(name);
            return Some(name.into());
        }
        self.load_node_names().await;
        let everywhere = Namespace::default();
        if self.snapshot.list(NODE, &everywhere).next().is_none() {
            self.assume_node(UNKNOWN_NODE);
        }
        let takes_pods = |node: &Value| is_ready(node) && node["spec"]["unschedulable"] != true;
        self.snapshot
            .list(NODE, &everywhere)
            .find(|node| takes_pods(&snapshot::json(node)))
            .map(|node| node.meta().name.to_string())
    }
}
