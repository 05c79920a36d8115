//! What upstream requires of several kinds of workload in the same way.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Object, condition, expect, push};

/// Takes a workload with one pod to two by an update of its scale, and to four by a patch.
pub async fn scales(workload: &Object) -> Result<()> {
    let part = workload.part("scale");
    let mut scale = part.expect(&json!({"spec": {"replicas": 1}, "status": {"replicas": 1}})).await?;
    (scale["metadata"]["resourceVersion"], scale["spec"]["replicas"]) = (Value::Null, 2.into());
    part.put(&scale).await?;
    workload.expect(&json!({"spec": {"replicas": 2}})).await?;
    part.patch(&json!({"spec": {"replicas": 4}})).await?;
    workload.reports(json!({"replicas": 4})).await.map(drop)
}

/// Writes conditions into the status while the controller writes it too, and finds them in a watch.
pub async fn takes_foreign_conditions(workload: &Object) -> Result<()> {
    let (status, mut watch) = (workload.part("status"), workload.collection.watch().await?);
    let added = json!({"type": "Updated", "status": "True", "reason": "Test", "message": "by a client"});
    status.update(|it| push(&mut it["status"]["conditions"], &added)).await?;
    watch.sees("MODIFIED", &json!({"status": {"conditions": [added]}})).await?;
    status.merge(&condition("Patched")).await?;
    watch.sees("MODIFIED", &condition("Patched")).await.map(drop)
}

/// Finds the object in a list of all namespaces, deletes it by its label, and at once finds it no more.
pub async fn goes_with_its_collection(object: &Object) -> Result<()> {
    object.collection.expect_listed(1).await?;
    object.collection.delete_created(json!({"gracePeriodSeconds": 1})).await?;
    object.collection.expect_listed(0).await
}

/// Labels the object by a patch, and returns the pattern of that label.
pub async fn takes_a_label(object: &Object) -> Result<Value> {
    let label = json!({"metadata": {"labels": {"patched": "yes"}}});
    expect(&object.patch(&label).await?, &label)?;
    Ok(label)
}

/// Removes a pod's labels, and waits for its owner to let it go.
pub async fn releases(pod: &Object) -> Result<()> {
    pod.merge(&json!({"metadata": {"labels": null}})).await?;
    pod.wait(&json!({"metadata": {"ownerReferences": []}})).await.map(drop)
}
