use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, Pod};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use k8s_openapi::api::storage::v1::{StorageClass, VolumeAttachment, VolumeAttributesClass};
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, pod_template, until};
use shoal_sandbox::CSI_DRIVER;
use shoal_sandbox::Release;
use shoal_sandbox::annotations::EXIT_CODE;

use crate::differential::{PairConfig, Scenario, Side};

const PHASE: &str = "/status/phase";

pub(super) fn config() -> PairConfig {
    let flags: &[_] = if super::is_old() { &[] } else { &["--controllers=*,selinux-warning-controller"] };
    PairConfig { sandbox: Cluster::sandbox().nodes(7).csi(true), flags, ..PairConfig::new("storage") }
}

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        Scenario::new("storage-binding", binding),
        Scenario::new("storage-provisioning", provisioning),
        Scenario::new("storage-attaching", attaching),
        Scenario::new("storage-in-tree", in_tree),
        Scenario::new("storage-inline", inline),
        Scenario::new("storage-recycling", recycling),
        Scenario::new("storage-devices", devices),
    ];
    all.map(|scenario| scenario.on(config())).into()
}

fn with_spec(name: &str, mut spec: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(field, value)| spec[field] = value.clone());
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Creates a volume in the class that is named after the scenario, and waits until it is available.
pub(super) async fn volume(side: &Side<'_>, name: &str, size: &str, more: Value) -> Result<()> {
    let spec = json!({
        "storageClassName": side.ns, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": size},
        "csi": {"driver": CSI_DRIVER, "volumeHandle": name},
    });
    side.include::<Volume>("", name);
    side.create::<Volume>("", &with_spec(name, spec, more)).await?;
    side.wait_for::<Volume>("", name, PHASE, "Available").await.map(drop)
}

fn claim_spec(class: &str) -> Value {
    json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}})
}

pub(super) async fn claim(side: &Side<'_>, name: &str, more: Value) -> Result<()> {
    side.create::<Claim>(side.ns, &with_spec(name, claim_spec(side.ns), more)).await.map(drop)
}

pub(super) async fn pod(side: &Side<'_>, name: &str, more: Value) -> Result<()> {
    side.create::<Pod>(side.ns, &with_spec(name, pod_template(name)["spec"].take(), more)).await.map(drop)
}

pub(super) fn using(claim: &str, node: &str) -> Value {
    json!({"nodeName": node, "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]})
}

async fn binding(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let nfs = json!({"csi": null, "nfs": {"server": "nfs.example", "path": "/"}, "persistentVolumeReclaimPolicy": "Delete"});
    volume(side, "small", "1Gi", json!({})).await?;
    volume(side, "snug", "3Gi", nfs).await?;
    volume(side, "large", "9Gi", json!({})).await?;
    volume(side, "kept", "8Gi", json!({"claimRef": {"namespace": ns, "name": "expected"}})).await?;
    for (name, more) in
        [("best", json!({})), ("expected", json!({})), ("picky", json!({"volumeName": "large"}))]
    {
        claim(side, name, more).await?;
        side.wait_for::<Claim>(ns, name, PHASE, "Bound").await?;
    }
    for (name, more, reason) in [
        ("greedy", json!({"volumeName": "small"}), "VolumeMismatch"),
        ("late", json!({"volumeName": "large"}), "FailedBinding"),
        ("classless", json!({"storageClassName": ""}), "FailedBinding"),
        ("unserved", json!({}), "ProvisioningFailed"),
    ] {
        claim(side, name, more).await?;
        side.wait_for_event(ns, name, reason).await?;
    }
    side.delete::<Volume>("", "kept").await?;
    side.checkpoint("bound").await?;

    side.delete::<Claim>(ns, "best").await?;
    side.delete::<Claim>(ns, "picky").await?;
    side.patch::<Volume>("", "kept", &json!({"metadata": {"finalizers": null}})).await?;
    side.wait_for::<Volume>("", "snug", PHASE, "Failed").await?;
    side.wait_for::<Volume>("", "large", PHASE, "Released").await?;
    side.wait_for::<Claim>(ns, "expected", PHASE, "Lost").await.map(drop)
}

async fn provisioning(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    side.include::<Volume>("", "pvc-*");
    // 1.31 has no such classes, and drops the claim's reference to one.
    let has_classes = side.release() > Release::V1_31;
    if has_classes {
        side.include::<VolumeAttributesClass>("", "gold");
        let gold =
            json!({"metadata": {"name": "gold"}, "driverName": CSI_DRIVER, "parameters": {"iops": "9"}});
        side.create::<VolumeAttributesClass>("", &gold).await?;
    }
    claim(side, "data", json!({"storageClassName": null, "volumeAttributesClassName": "gold"})).await?;
    side.wait_for_event(ns, "data", "FailedBinding").await?;
    let late = json!({"metadata": {"name": "late"}, "provisioner": CSI_DRIVER, "volumeBindingMode": "WaitForFirstConsumer"});
    side.create::<StorageClass>("", &late).await?;
    let default = json!({"storageclass.kubernetes.io/is-default-class": "true"});
    let class = json!({
        "metadata": {"name": ns, "annotations": default},
        "provisioner": "kubernetes.io/aws-ebs", "allowVolumeExpansion": true,
    });
    side.create::<StorageClass>("", &class).await?;
    side.wait_for::<Claim>(ns, "data", PHASE, "Bound").await?;
    claim(side, "patient", json!({"storageClassName": "late"})).await?;
    side.wait_for_event(ns, "patient", "WaitForFirstConsumer").await?;

    let mut spec = using("data", "node-2");
    let template = json!({"metadata": {"labels": {"use": "scratch"}}, "spec": claim_spec(ns)});
    spec["volumes"] =
        json!([spec["volumes"][0], {"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]);
    pod(side, "app", spec).await?;
    side.wait_for::<Pod>(ns, "app", PHASE, "Running").await?;
    side.patch::<Claim>(ns, "data", &json!({"spec": {"resources": {"requests": {"storage": "4Gi"}}}}))
        .await?;
    side.wait_for_event(ns, "data", "ExternalExpanding").await?;
    side.delete::<Claim>(ns, "data").await?;
    if has_classes {
        side.delete::<VolumeAttributesClass>("", "gold").await?;
    }
    side.checkpoint("held by a pod").await?;

    side.delete::<Pod>(ns, "app").await?;
    side.wait_gone::<VolumeAttributesClass>("", "gold").await?;
    side.wait_gone::<Claim>(ns, "data").await?;
    side.wait_gone::<Claim>(ns, "app-scratch").await
}

async fn attaching(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    volume(side, "disk", "2Gi", json!({})).await?;
    let iscsi = json!({"targetPortal": "san.example:3260", "iqn": "iqn.2030-01.example:a", "lun": 1});
    let in_tree = [
        ("lun", json!({"csi": null, "iscsi": iscsi})),
        ("ebs", json!({"csi": null, "awsElasticBlockStore": {"volumeID": "aws://zone-a/vol-1"}})),
    ];
    for (name, source) in in_tree {
        volume(side, name, "2Gi", source).await?;
    }
    for name in ["disk", "lun", "ebs"] {
        claim(side, name, json!({"volumeName": name})).await?;
        side.wait_for::<Claim>(ns, name, PHASE, "Bound").await?;
        pod(side, name, using(name, "node-0")).await?;
    }
    side.wait_for::<Pod>(ns, "disk", PHASE, "Running").await?;
    pod(side, "rival", using("disk", "node-1")).await?;
    side.note("refusal", side.wait_for_event(ns, "rival", "FailedAttachVolume").await?);
    note_attachments(side, 2, [2, 0]).await?;
    side.checkpoint("attached").await?;

    side.delete::<Pod>(ns, "disk").await?;
    side.delete::<Pod>(ns, "lun").await?;
    side.wait_for::<Pod>(ns, "rival", PHASE, "Running").await?;
    note_attachments(side, 2, [0, 1]).await
}

/// Waits for that many attachments to the first two nodes, and entries in each one's status, and notes them.
async fn note_attachments(side: &Side<'_>, attachments: usize, entries: [usize; 2]) -> Result<()> {
    until("the attachments to settle", async || {
        let mut found = side.list::<VolumeAttachment>("", "").await?;
        found.retain(|it| ["node-0", "node-1"].map(Value::from).contains(&it["spec"]["nodeName"]));
        ensure!(found.len() == attachments, "{found:?}");
        side.note("attachments", Value::from_iter(found.iter().map(|it| json!([name(it), it["spec"]]))));
        for (node, count) in ["node-0", "node-1"].into_iter().zip(entries) {
            let attached = side.get::<Node>("", node).await?["status"]["volumesAttached"].take();
            ensure!(attached.as_array().map_or(0, Vec::len) == count, "{node} has {attached}");
            side.note(node, json!({"volumesAttached": attached}));
        }
        Ok(())
    })
    .await
}

/// No driver serves these, so the scenario writes what a driver would.
async fn in_tree(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let gce = |name| json!({"gcePersistentDisk": {"pdName": name}, "accessModes": ["ReadWriteMany"]});
    let uri = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d";
    let sources = [
        ("gce", "", gce("anywhere")),
        ("gce-zonal", "us-east1-b", gce("zonal")),
        ("gce-regional", "us-east1-b__us-east1-c", gce("regional")),
        ("azure", "", json!({"azureDisk": {"diskName": "d", "diskURI": uri, "kind": "Managed"}})),
        ("cinder", "", json!({"cinder": {"volumeID": "c-1"}})),
        ("vsphere", "", json!({"vsphereVolume": {"volumePath": "[store] disks/v.vmdk"}})),
        ("fc-lun", "", json!({"fc": {"targetWWNs": ["500a0982991b8dc5", "500a0982891b8dc5"], "lun": 2}})),
        ("fc-id", "", json!({"fc": {"wwids": ["3600508b4", "3600508b5"]}})),
    ];
    let uses = sources.into_iter().map(async |(name, zones, mut source)| {
        source["csi"] = Value::Null;
        let modes = source.get("accessModes").cloned().unwrap_or(json!(["ReadWriteOnce"]));
        volume(side, name, "2Gi", source).await?;
        let labels = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zones}}});
        side.patch::<Volume>("", name, &labels).await?;
        claim(side, name, json!({"volumeName": name, "accessModes": modes})).await?;
        side.wait_for::<Claim>(ns, name, PHASE, "Bound").await?;
        pod(side, name, using(name, "node-3")).await
    });
    try_join_all(uses).await?;
    let asked = until("the disks to be asked for", async || {
        let mut found = side.list::<VolumeAttachment>("", "").await?;
        found.retain(|it| it["spec"]["nodeName"] == "node-3");
        let listed = side.get::<Node>("", "node-3").await?["status"]["volumesAttached"].take();
        let listed = BTreeSet::from_iter(listed.as_array().into_iter().flatten().map(Value::to_string));
        ensure!((found.len(), listed.len()) == (6, 2), "{found:?} and {listed:?}");
        side.note("in-tree", Value::from_iter(found.iter().map(|it| json!([name(it), it["spec"]]))));
        side.note("listed", json!(listed));
        Ok(found)
    })
    .await?;
    // KCM reports no competing pod while an attachment is under way.
    for attachment in &asked {
        let status = format!("{}/status", name(attachment));
        side.patch::<VolumeAttachment>("", &status, &json!({"status": {"attached": true}})).await?;
    }
    side.wait_for_event(ns, "gce", "SuccessfulAttachVolume").await?;
    // Whatever its access modes say, a GCE disk has one writer.
    pod(side, "rival", using("gce", "node-4")).await?;
    side.note("refusal", side.wait_for_event(ns, "rival", "FailedAttachVolume").await?);
    Ok(())
}

/// No driver serves these either.
async fn inline(side: &Side<'_>) -> Result<()> {
    let uri = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/inline";
    let ebs = json!({"name": "ebs", "awsElasticBlockStore": {"volumeID": "aws://zone-a/vol-2"}});
    let shared = json!({"name": "shared", "gcePersistentDisk": {"pdName": "shared", "readOnly": true}});
    let volumes = json!([
        ebs,
        shared,
        {"name": "part", "awsElasticBlockStore": {"volumeID": "vol-3", "partition": 2, "fsType": "xfs", "readOnly": true}},
        {"name": "gce", "gcePersistentDisk": {"pdName": "own", "partition": 1, "fsType": "ext4"}},
        {"name": "azure", "azureDisk": {"diskName": "inline", "diskURI": uri, "kind": "Managed", "readOnly": true}},
        {"name": "cinder", "cinder": {"volumeID": "c-2", "fsType": "xfs", "readOnly": true}},
        {"name": "vsphere", "vsphereVolume": {"volumePath": "[store] disks/inline.vmdk", "fsType": "ext4"}},
    ]);
    let attachments = async |node: &str, count: usize| {
        until(&format!("{count} attachments to {node}"), async || {
            let mut found = side.list::<VolumeAttachment>("", "").await?;
            found.retain(|it| it["spec"]["nodeName"] == node);
            ensure!(found.len() == count, "{found:?}");
            side.note(node, Value::from_iter(found.iter().map(|it| json!([name(it), it["spec"]]))));
            Ok(found)
        })
        .await
    };
    pod(side, "app", json!({"nodeName": "node-5", "volumes": volumes})).await?;
    for attachment in attachments("node-5", 7).await? {
        let status = format!("{}/status", name(&attachment));
        side.patch::<VolumeAttachment>("", &status, &json!({"status": {"attached": true}})).await?;
    }
    until("the node to be told of all", async || {
        let listed = side.get::<Node>("", "node-5").await?["status"]["volumesAttached"].take();
        let listed = BTreeSet::from_iter(listed.as_array().into_iter().flatten().map(Value::to_string));
        ensure!(listed.len() == 7, "{listed:?}");
        side.note("listed", json!(listed));
        Ok(())
    })
    .await?;
    pod(side, "rival", json!({"nodeName": "node-6", "volumes": [ebs, shared]})).await?;
    side.note("refusal", side.wait_for_event(side.ns, "rival", "FailedAttachVolume").await?);
    attachments("node-6", 1).await?;
    side.checkpoint("attached").await?;

    side.delete::<Pod>(side.ns, "app").await?;
    attachments("node-5", 0).await?;
    attachments("node-6", 2).await.map(drop)
}

async fn recycling(side: &Side<'_>) -> Result<()> {
    let sources = [
        ("export", "nfs", json!({"server": "nfs.example", "path": "/export"}), Value::Null),
        (
            "folder",
            "hostPath",
            json!({"path": "/srv/folder"}),
            json!({"namespace": side.ns, "name": "folder"}),
        ),
    ];
    let uses = sources.into_iter().map(async |(name, kind, source, kept_for)| {
        let spec = json!({"csi": null, kind: source, "claimRef": kept_for, "persistentVolumeReclaimPolicy": "Recycle"});
        volume(side, name, "2Gi", spec).await?;
        claim(side, name, json!({"volumeName": name})).await?;
        side.wait_for::<Claim>(side.ns, name, PHASE, "Bound").await?;
        side.delete::<Claim>(side.ns, name).await?;
        side.wait_gone::<Claim>(side.ns, name).await?;
        side.wait_for::<Volume>("", name, PHASE, "Available").await?;
        side.wait_gone::<Pod>("default", &format!("recycler-for-{name}")).await?;
        side.wait_for_event("default", name, "VolumeRecycled").await
    });
    try_join_all(uses).await.map(drop)
}

async fn devices(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}});
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": spec});
    side.create::<ResourceClaimTemplate>(ns, &json!({"metadata": {"name": "gpu"}, "spec": template})).await?;
    let metadata = json!({"name": "shared", "finalizers": ["resource.kubernetes.io/delete-protection"]});
    side.create::<ResourceClaim>(ns, &json!({"metadata": metadata, "spec": spec})).await?;
    let results = json!([{"request": "gpu", "driver": "gpu.example", "pool": "p", "device": "d"}]);
    let allocated = json!({"status": {"allocation": {"devices": {"results": results}}}});
    side.patch::<ResourceClaim>(ns, "shared/status", &allocated).await?;
    let entries = json!([{"name": "own", "resourceClaimTemplateName": "gpu"}, {"name": "common", "resourceClaimName": "shared"}]);
    pod(side, "app", json!({"nodeName": "node-0", "resourceClaims": entries})).await?;
    side.wait_for::<ResourceClaim>(ns, "shared", "/status/reservedFor/0/name", "app").await?;
    side.wait_for::<Pod>(ns, "app", "/status/resourceClaimStatuses/0/name", "own").await?;
    side.checkpoint("reserved").await?;

    side.patch::<Pod>(ns, "app", &json!({"metadata": {"annotations": {EXIT_CODE: "0"}}})).await?;
    side.wait_for::<ResourceClaim>(ns, "shared", "/metadata/finalizers", Value::Null).await?;
    until("the pod's own claim to go", async || {
        ensure!(side.list::<ResourceClaim>(ns, "").await?.len() == 1);
        Ok(())
    })
    .await?;
    // Its status keeps a generated name that nothing explains any more.
    side.delete::<Pod>(ns, "app").await?;
    side.wait_gone::<Pod>(ns, "app").await
}
