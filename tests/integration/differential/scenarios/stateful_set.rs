use anyhow::Result;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use serde_json::{Value, json};
use shoal_harness::stateful_set;
use shoal_sandbox::annotations::READY;

use crate::apps::sets::{annotate, end_a_pod, settled};
use crate::differential::{Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("stateful-set-rollout", rollout),
        Scenario::new("stateful-set-parallel", parallel),
        Scenario::new("stateful-set-claims", claims),
    ]
}

async fn edit(side: &Side<'_>, spec: Value) -> Result<()> {
    side.patch::<StatefulSet>(side.ns, "db", &json!({"spec": spec})).await.map(drop)
}

async fn shows(side: &Side<'_>, field: &str, count: u32) -> Result<()> {
    side.wait_for::<StatefulSet>(side.ns, "db", &format!("/status/{field}"), count).await.map(drop)
}

async fn rollout(side: &Side<'_>) -> Result<()> {
    let (ns, mut set) = (side.ns, stateful_set("db", 3));
    set["metadata"]["annotations"] = json!({"team": "a & b"});
    set["spec"]["ordinals"] = json!({"start": 5});
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"partition": 2}});
    side.create::<StatefulSet>(ns, &set).await?;
    settled::<StatefulSet>(side, ns, "db", 3).await?;
    annotate::<StatefulSet>(side, ns, "db", json!({"version": "2"})).await?;
    shows(side, "updatedReplicas", 1).await?;
    shows(side, "readyReplicas", 3).await?;
    side.checkpoint("a canary").await?;
    end_a_pod(side, ns, 0).await?;
    side.checkpoint("a pod below the partition keeps its revision").await?;

    edit(side, json!({"updateStrategy": {"rollingUpdate": {"partition": 0}}})).await?;
    settled::<StatefulSet>(side, ns, "db", 3).await?;
    annotate::<StatefulSet>(side, ns, "db", json!({READY: "false"})).await?;
    shows(side, "updatedReplicas", 1).await?;
    side.checkpoint("stuck on a bad revision").await?;
    annotate::<StatefulSet>(side, ns, "db", json!({READY: null})).await?;
    shows(side, "updatedReplicas", 2).await?;
    side.checkpoint("still stuck after the revert").await?;
    side.delete::<Pod>(ns, "db-7").await?;
    // In 1.31 the limit cannot change.
    let limit = if super::is_old() { 10 } else { 1 };
    edit(side, json!({"revisionHistoryLimit": limit, "replicas": 2})).await?;
    settled::<StatefulSet>(side, ns, "db", 2).await
}

async fn parallel(side: &Side<'_>) -> Result<()> {
    let (ns, mut set) = (side.ns, stateful_set("db", 4));
    set["spec"]["podManagementPolicy"] = "Parallel".into();
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    set["spec"]["template"]["metadata"]["annotations"] = json!({READY: "false"});
    side.create::<StatefulSet>(ns, &set).await?;
    shows(side, "replicas", 4).await?;
    side.checkpoint("no pod waits for another").await?;
    annotate::<StatefulSet>(side, ns, "db", json!(null)).await?;
    edit(side, json!({"replicas": 2, "minReadySeconds": 2})).await?;
    shows(side, "replicas", 2).await?;
    side.delete::<Pod>(ns, "db-0").await?;
    shows(side, "availableReplicas", 1).await
}

async fn claims(side: &Side<'_>) -> Result<()> {
    let (ns, mut set) = (side.ns, stateful_set("db", 3));
    set["spec"]["volumeClaimTemplates"] = json!([{
        "metadata": {"name": "data", "labels": {"tier": "hot"}, "annotations": {"backup": "daily"}},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }]);
    side.create::<StatefulSet>(ns, &set).await?;
    settled::<StatefulSet>(side, ns, "db", 3).await?;
    edit(side, json!({"replicas": 2})).await?;
    settled::<StatefulSet>(side, ns, "db", 2).await?;
    side.checkpoint("claims are retained").await?;

    let policy = json!({"whenDeleted": "Delete", "whenScaled": "Delete"});
    edit(side, json!({"persistentVolumeClaimRetentionPolicy": policy})).await?;
    side.wait_for::<PersistentVolumeClaim>(ns, "data-db-1", "/metadata/ownerReferences/0/name", "db").await?;
    side.checkpoint("the set owns the claims of its pods").await?;
    edit(side, json!({"replicas": 1})).await?;
    settled::<StatefulSet>(side, ns, "db", 1).await
}
