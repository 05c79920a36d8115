//! What the simulated driver and kubelets write next. No I/O.

use std::collections::BTreeSet;

use http::Method;
use serde_json::{Value, json};

use super::{ATTACHMENTS, CSI_DRIVER, NODES, VOLUMES};

const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const ATTACHER_FINALIZER: &str = "external-attacher/csi-sandbox-shoal-dev";

/// All the objects that one round of the simulated storage reads.
pub(super) struct StorageState {
    pub(super) claims: Vec<Value>,
    pub(super) volumes: Vec<Value>,
    pub(super) attachments: Vec<Value>,
    pub(super) pods: Vec<Value>,
    /// Only those whose kubelet runs.
    pub(super) nodes: Vec<Value>,
    pub(super) classes: Vec<Value>,
    pub(super) drivers: Vec<Value>,
}

pub(super) struct Write {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) body: Value,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn named<'a>(objects: &'a [Value], wanted: &str) -> Option<&'a Value> {
    objects.iter().find(|object| name(object) == wanted)
}

fn is_deleted(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// A patch that applies only to the version that was read.
fn patch(root: &str, object: &Value, subresource: &str, mut body: Value) -> Write {
    body["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
    Write { method: Method::PATCH, path: format!("{root}/{}{subresource}", name(object)), body }
}

impl StorageState {
    /// The writes, and the UIDs of the pods whose claims are all mounted.
    pub(super) fn plan(&self) -> (Vec<Write>, BTreeSet<String>) {
        let mut mounted = BTreeSet::new();
        let mut writes = Vec::from_iter(self.claims.iter().filter_map(|claim| self.provision(claim)));
        writes.extend(self.volumes.iter().filter_map(|volume| self.reclaim(volume)));
        writes.extend(self.attachments.iter().filter_map(attach));
        writes.extend(self.nodes.iter().filter_map(|node| self.mount(node, &mut mounted)));
        (writes, mounted)
    }

    /// Serves every provisioner's name, so that manifests written for real clusters work as they are.
    fn provision(&self, claim: &Value) -> Option<Write> {
        let (meta, spec) = (&claim["metadata"], &claim["spec"]);
        let provisioner = meta["annotations"]["volume.kubernetes.io/storage-provisioner"].as_str()?;
        let volume = format!("pvc-{}", text(&meta["uid"]));
        if spec["volumeName"].is_string() || is_deleted(claim) || named(&self.volumes, &volume).is_some() {
            return None;
        }
        let annotated = meta["annotations"]["volume.beta.kubernetes.io/storage-class"].as_str();
        let class = named(&self.classes, annotated.or(spec["storageClassName"].as_str())?)?;
        let body = json!({
            "metadata": {"name": volume, "annotations": {PROVISIONED_BY: provisioner}},
            "spec": {
                "capacity": {"storage": spec["resources"]["requests"]["storage"]},
                "accessModes": spec["accessModes"],
                "volumeMode": spec["volumeMode"],
                "volumeAttributesClassName": spec["volumeAttributesClassName"],
                "storageClassName": name(class),
                "persistentVolumeReclaimPolicy": class["reclaimPolicy"],
                "csi": {"driver": CSI_DRIVER, "volumeHandle": volume},
                "claimRef": {
                    "apiVersion": "v1", "kind": "PersistentVolumeClaim",
                    "namespace": meta["namespace"], "name": meta["name"], "uid": meta["uid"],
                },
            },
        });
        Some(Write { method: Method::POST, path: VOLUMES.into(), body })
    }

    fn reclaim(&self, volume: &Value) -> Option<Write> {
        let (meta, spec) = (&volume["metadata"], &volume["spec"]);
        let ours = spec["csi"]["driver"] == CSI_DRIVER && meta["annotations"][PROVISIONED_BY].is_string();
        let spent =
            volume["status"]["phase"] == "Released" && spec["persistentVolumeReclaimPolicy"] == "Delete";
        let attached =
            || self.attachments.iter().any(|it| it["spec"]["source"]["persistentVolumeName"] == name(volume));
        (ours && spent && !is_deleted(volume) && !attached()).then(|| Write {
            method: Method::DELETE,
            path: format!("{VOLUMES}/{}", name(volume)),
            body: json!({"preconditions": {"resourceVersion": meta["resourceVersion"]}}),
        })
    }

    /// Like a kubelet, reports a disk in use first, and mounts it once the node's status also has it attached.
    fn mount(&self, node: &Value, mounted: &mut BTreeSet<String>) -> Option<Write> {
        let reported =
            BTreeSet::from_iter(items(&node["status"]["volumesInUse"]).iter().map(|it| text(it).to_owned()));
        let attached =
            |disk: &str| items(&node["status"]["volumesAttached"]).iter().any(|it| it["name"] == disk);
        let mut in_use = BTreeSet::new();
        for pod in self.pods.iter().filter(|pod| pod["spec"]["nodeName"] == name(node)) {
            if matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed") {
                continue;
            }
            let mut ready = true;
            for claim in items(&pod["spec"]["volumes"]).iter().filter_map(|volume| claim_name(pod, volume)) {
                let volume = self.volume_of(&pod["metadata"]["namespace"], &claim);
                let disk = volume.and_then(|volume| self.disk(volume));
                ready &=
                    volume.is_some() && disk.iter().all(|disk| reported.contains(disk) && attached(disk));
                in_use.extend(disk);
            }
            mounted.extend(ready.then(|| text(&pod["metadata"]["uid"]).to_owned()));
        }
        (in_use != reported)
            .then(|| patch(NODES, node, "/status", json!({"status": {"volumesInUse": in_use}})))
    }

    fn volume_of(&self, namespace: &Value, claim: &str) -> Option<&Value> {
        let claim =
            self.claims.iter().find(|it| it["metadata"]["namespace"] == *namespace && name(it) == claim)?;
        named(&self.volumes, text(&claim["spec"]["volumeName"]))
            .filter(|_| claim["status"]["phase"] == "Bound")
    }

    /// A volume's name in a node's status, if it has to be attached.
    fn disk(&self, volume: &Value) -> Option<String> {
        let csi = &volume["spec"]["csi"];
        let driver = csi["driver"].as_str()?;
        let required = named(&self.drivers, driver).is_none_or(|it| it["spec"]["attachRequired"] != false);
        required.then(|| format!("kubernetes.io/csi/{driver}^{}", text(&csi["volumeHandle"])))
    }
}

fn claim_name(pod: &Value, volume: &Value) -> Option<String> {
    let ephemeral =
        || volume["ephemeral"].is_object().then(|| format!("{}-{}", name(pod), text(&volume["name"])));
    volume["persistentVolumeClaim"]["claimName"].as_str().map(str::to_owned).or_else(ephemeral)
}

/// Attaches whatever it is asked to, even an exclusive volume twice, so that a test sees a manager's mistake.
fn attach(attachment: &Value) -> Option<Write> {
    let mut finalizers = items(&attachment["metadata"]["finalizers"]).to_vec();
    let ours = finalizers.iter().position(|it| it == ATTACHER_FINALIZER);
    match (ours, is_deleted(attachment)) {
        _ if attachment["spec"]["attacher"] != CSI_DRIVER => return None,
        (None, true) => return None,
        (None, false) => finalizers.push(ATTACHER_FINALIZER.into()),
        (Some(at), true) => drop(finalizers.remove(at)),
        (Some(_), false) => {
            let report = || patch(ATTACHMENTS, attachment, "/status", json!({"status": {"attached": true}}));
            return (attachment["status"]["attached"] != true).then(report);
        }
    }
    Some(patch(ATTACHMENTS, attachment, "", json!({"metadata": {"finalizers": finalizers}})))
}
