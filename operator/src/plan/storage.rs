//! Stands in for provisioners and load balancers, and for the API server's own cleanup after a CRD.

use serde_json::{Value, json};
use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Meta, Namespace};

use super::Forecast;
use super::server::CRD_CLEANUP;
use super::snapshot::{self, CLAIM, CLASS, CRD, POD, SERVICE, VOLUME, kind_of, text};

const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
const VOLUME_PROTECTION: &str = "kubernetes.io/pv-protection";
const BALANCER_CLEANUP: &str = "service.kubernetes.io/load-balancer-cleanup";

/// The group and the kind that a CRD defines.
pub fn defined_by(crd: &Value) -> (&str, &str) {
    (text(&crd["spec"]["group"]), text(&crd["spec"]["names"]["kind"]))
}

impl Forecast {
    /// Does what is due, and says whether anything was.
    pub(super) async fn tend_storage(&mut self) -> bool {
        let before = self.steps;
        for key in Vec::from_iter(self.unsettled.extract_if(.., |key| kind_of(key) != POD)) {
            let Some(object) = self.snapshot.get(&key).cloned() else { continue };
            let (meta, json) = (object.meta(), snapshot::json(&object));
            match kind_of(&key) {
                CLAIM if json["status"]["phase"] == "Pending" && !meta.is_terminating() => {
                    self.provision(meta, &json).await
                }
                VOLUME
                    if json["status"]["phase"] == "Released"
                        && json["spec"]["persistentVolumeReclaimPolicy"] == "Delete" =>
                {
                    self.keep_finalizers(meta, |it| it == VOLUME_PROTECTION).await;
                    self.delete(&key, &json!({})).await;
                }
                SERVICE if meta.is_terminating() => {
                    self.keep_finalizers(meta, |it| it != BALANCER_CLEANUP).await
                }
                CRD if meta.is_terminating() => self.clean_up_after(&object).await,
                _ => {}
            }
        }
        self.steps > before
    }

    pub(super) async fn keep_finalizers(&mut self, object: &Meta, is_kept: impl Fn(&str) -> bool) {
        let kept = Vec::from_iter(object.finalizers.iter().filter(|it| is_kept(it)));
        if kept.len() < object.finalizers.len() {
            self.edit(&object.key(), json!({"metadata": {"finalizers": kept}})).await;
        }
    }

    /// Makes a volume for a claim that the binder has handed to a provisioner.
    async fn provision(&mut self, claim: &Meta, json: &Value) {
        if !self.load_storage().await {
            // The answer says that it is partial, and must not invent a stall.
            return self.edit(&claim.key(), json!({"status": {"phase": "Bound"}})).await;
        }
        let (spec, provisioner) = (&json["spec"], text(&json["metadata"]["annotations"][PROVISIONER]));
        let class =
            self.snapshot.get(&snapshot::key(CLASS, "", text(&spec["storageClassName"]))).map(snapshot::json);
        let (Some(class), Some(volumes)) = (class, self.resource(VOLUME)) else { return };
        let name = format!("pvc-{}", claim.uid);
        if ["", "kubernetes.io/no-provisioner"].contains(&provisioner)
            || self.snapshot.is_changed(&snapshot::key(VOLUME, "", &name))
        {
            return;
        }
        let volume = json!({
            "metadata": {
                "name": name, "generateName": "pvc-", "finalizers": [VOLUME_PROTECTION],
                "annotations": {"pv.kubernetes.io/provisioned-by": provisioner},
            },
            "spec": {
                "capacity": spec["resources"]["requests"], "accessModes": spec["accessModes"],
                "volumeMode": spec["volumeMode"], "storageClassName": spec["storageClassName"],
                "volumeAttributesClassName": spec["volumeAttributesClassName"],
                "persistentVolumeReclaimPolicy": class["reclaimPolicy"].as_str().unwrap_or("Delete"),
                "csi": {"driver": provisioner, "volumeHandle": name},
                "claimRef": {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid},
            },
            "status": {"phase": "Pending"},
        });
        // No quota counts volumes.
        let _ = self.add(&volumes, volume).await;
    }

    /// Deletes the objects of a CRD that is being deleted, and lets it go after the last.
    async fn clean_up_after(&mut self, crd: &InspectedObject) {
        let (json, everywhere) = (snapshot::json(crd), Namespace::default());
        let remaining =
            Vec::from_iter(self.snapshot.list(defined_by(&json), &everywhere).map(|it| it.meta().clone()));
        if remaining.is_empty() {
            return self.keep_finalizers(crd.meta(), |it| it != CRD_CLEANUP).await;
        }
        for key in Vec::<Key>::from_iter(remaining.iter().filter(|it| !it.is_terminating()).map(Meta::key)) {
            self.delete(&key, &json!({})).await;
        }
        self.unsettled.insert(crd.meta().key());
    }
}
