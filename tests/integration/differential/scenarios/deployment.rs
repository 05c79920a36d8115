use anyhow::Result;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use serde_json::{Value, json};
use shoal_harness::{deployment, replica_set};
use shoal_sandbox::annotations::READY;

use crate::apps::rollouts::{edit, reports, rolled_out, version};
use crate::differential::{Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("deployment-rolling", async |side| revisions(side, "RollingUpdate").await),
        Scenario::new("deployment-recreate", async |side| revisions(side, "Recreate").await),
        Scenario::new("deployment-stuck", stuck),
        Scenario::new("deployment-adopting", adopting),
    ]
}

async fn annotate(side: &Side<'_>, annotations: Value) -> Result<()> {
    side.patch::<Deployment>(side.ns, "web", &json!({"metadata": {"annotations": annotations}}))
        .await
        .map(drop)
}

async fn revisions(side: &Side<'_>, strategy: &str) -> Result<()> {
    let mut web = deployment("web", 2);
    web["metadata"]["annotations"] = json!({"team": "first"});
    web["spec"]["strategy"] = json!({"type": strategy});
    side.create::<Deployment>(side.ns, &web).await?;
    rolled_out(side, side.ns, "web", 1).await?;
    edit(side, side.ns, "web", version(2)).await?;
    rolled_out(side, side.ns, "web", 2).await?;
    annotate(side, json!({"team": "second"})).await?;
    rolled_out(side, side.ns, "web", 2).await?;
    side.checkpoint("two revisions").await?;

    annotate(side, json!({"deprecated.deployment.rollback.to": "0"})).await?;
    rolled_out(side, side.ns, "web", 3).await?;
    annotate(side, json!({"deprecated.deployment.rollback.to": "9"})).await?;
    side.wait_for_event(side.ns, "web", "DeploymentRollbackRevisionNotFound").await?;
    side.checkpoint("rolled back").await?;

    edit(side, side.ns, "web", json!({"revisionHistoryLimit": 0, "minReadySeconds": 1, "replicas": 3}))
        .await?;
    rolled_out(side, side.ns, "web", 3).await
}

async fn stuck(side: &Side<'_>) -> Result<()> {
    side.create::<Deployment>(side.ns, &deployment("web", 4)).await?;
    rolled_out(side, side.ns, "web", 1).await?;
    edit(side, side.ns, "web", json!({"template": {"metadata": {"annotations": {READY: "false"}}}})).await?;
    side.wait_for::<Deployment>(side.ns, "web", "/status/updatedReplicas", 2).await?;
    side.checkpoint("stuck").await?;

    edit(side, side.ns, "web", json!({"replicas": 8, "paused": true})).await?;
    side.wait_for::<Deployment>(side.ns, "web", "/status/replicas", 10).await?;
    side.checkpoint("paused, and scaled in proportion").await?;

    edit(side, side.ns, "web", json!({"paused": false, "progressDeadlineSeconds": 1})).await?;
    reports(side, side.ns, "web", "ProgressDeadlineExceeded").await
}

async fn adopting(side: &Side<'_>) -> Result<()> {
    let mut set = replica_set("by-hand", 2);
    set["metadata"]["labels"] = json!({"app": "web"});
    set["spec"] = deployment("web", 2)["spec"].take();
    side.create::<ReplicaSet>(side.ns, &set).await?;
    side.checkpoint("a set alone").await?;
    side.create::<Deployment>(side.ns, &deployment("web", 3)).await?;
    rolled_out(side, side.ns, "web", 1).await
}
