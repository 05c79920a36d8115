//! The 2 tests of upstream's `test/e2e/storage/persistent_volumes.go`.
//!
//! Like those, these do not wait for the claim to be bound, so their writes race with the binder's.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use serde_json::{Value, json};

use crate::support::{Object, Scene, condition, expect, push, scenarios, workload};

scenarios! {
    Parallel: live_through_edits, take_a_foreign_status;
}

/// Creates a volume and a claim that fits only it, and returns the claim first.
async fn pair(scene: &Scene, suffix: &str) -> Result<[Object; 2]> {
    let name = format!("{}-{suffix}", scene.id);
    let spec = json!({"storageClassName": scene.id, "accessModes": ["ReadWriteOnce"]});
    let mut volume = json!({"metadata": {"name": name}, "spec": spec});
    let mut claim = volume.clone();
    volume["spec"]["capacity"] = json!({"storage": "2Gi"});
    volume["spec"]["csi"] = json!({"driver": "absent.example.com", "volumeHandle": name});
    claim["spec"]["resources"] = json!({"requests": {"storage": "2Gi"}});
    let volume = scene.cluster_wide::<PersistentVolume>().within(30).create(volume).await?;
    let pair = [scene.all::<PersistentVolumeClaim>().within(30).create(claim).await?, volume];
    for object in &pair {
        object.collection.expect_listed(1).await?;
    }
    Ok(pair)
}

/// A claim and its volume can be patched and updated, and each goes within 30 s, by name or by label.
async fn live_through_edits(scene: &Scene) -> Result<()> {
    let patched = pair(scene, "patched").await?;
    for object in &patched {
        object.expect(&workload::takes_a_label(object).await?).await?;
    }
    for object in &patched {
        object.delete().await?;
        object.gone().await?;
    }
    let updated = pair(scene, "updated").await?;
    for object in &updated {
        object.update(|it| it["metadata"]["labels"]["updated"] = "yes".into()).await?;
    }
    for object in &updated {
        object.collection.delete_created(Value::Null).await?;
        object.gone().await?;
    }
    Ok(())
}

/// A new claim and volume are in a healthy phase, and a client can patch and update their statuses.
async fn take_a_foreign_status(scene: &Scene) -> Result<()> {
    let [claim, volume] = pair(scene, "status").await?.map(|it| it.part("status"));
    for (object, phases) in
        [(&claim, &["Pending", "Bound"][..]), (&volume, &["Pending", "Available", "Bound"])]
    {
        let phase = object.get().await?["status"]["phase"].take();
        ensure!(phases.iter().any(|it| phase == *it), "the phase is {phase}, and none of {phases:?}");
    }
    for (object, patch) in
        [(&claim, condition("Patched")), (&volume, json!({"status": {"reason": "Patched"}}))]
    {
        expect(&object.merge(&patch).await?, &patch)?;
    }
    let added = json!({"type": "Updated", "status": "True"});
    expect(&claim.update(|it| push(&mut it["status"]["conditions"], &added)).await?, &condition("Updated"))?;
    let updated = volume.update(|it| it["status"]["reason"] = "Updated".into()).await?;
    expect(&updated, &json!({"status": {"reason": "Updated"}}))
}
