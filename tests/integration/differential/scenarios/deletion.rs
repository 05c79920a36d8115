use anyhow::Result;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret};
use k8s_openapi::api::rbac::v1::ClusterRole;
use serde_json::json;
use shoal_harness::{name, replica_set, until};

use crate::differential::{Scenario, Side};
use crate::lifecycle::{HOLD, blocked_by, cascade, config_map, owned, set_finalizers};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("deletion-cascades", cascades),
        Scenario::new("deletion-held", held),
        Scenario::new("deletion-misplaced-owners", misplaced_owners),
        Scenario::new("deletion-of-a-namespace", of_a_namespace),
    ]
}

async fn cascades(side: &Side<'_>) -> Result<()> {
    for mode in ["background", "foreground", "orphan"] {
        side.create::<ReplicaSet>(side.ns, &replica_set(mode, 2)).await?;
        side.wait_for::<ReplicaSet>(side.ns, mode, "/status/availableReplicas", 2).await?;
    }
    side.checkpoint("three sets").await?;
    for mode in ["background", "foreground", "orphan"] {
        side.kubectl(&["-n", side.ns, "delete", "replicaset", mode, &format!("--cascade={mode}")]).await?;
    }
    until("only the orphans to be left", async || {
        let pods = side.list::<Pod>(side.ns, "").await?;
        anyhow::ensure!(pods.len() == 2 && pods.iter().all(|pod| name(pod).starts_with("orphan-")));
        Ok(())
    })
    .await
}

async fn held(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let (top, other) = (config_map(side, ns, "top", &[]).await?, config_map(side, ns, "other", &[]).await?);
    let middle = config_map(side, ns, "middle", &[&top]).await?;
    config_map(side, ns, "shared", &[&top, &other]).await?;
    config_map(side, ns, "bottom", &[&middle]).await?;
    set_finalizers(side, ns, "bottom", &[HOLD]).await?;
    side.checkpoint("a tree").await?;
    cascade(side, ns, "top", "Foreground").await?;
    side.wait_for::<ConfigMap>(ns, "bottom", "/metadata/deletionGracePeriodSeconds", 0).await?;
    side.checkpoint("held at the bottom").await?;
    set_finalizers(side, ns, "bottom", &[]).await?;
    side.wait_gone::<ConfigMap>(ns, "top").await
}

async fn misplaced_owners(side: &Side<'_>) -> Result<()> {
    let away = "deletion-misplaced-away";
    side.namespace(away).await?;
    let owner = config_map(side, side.ns, "owner", &[]).await?;
    config_map(side, side.ns, "dependent", &[&owner]).await?;
    side.checkpoint("the owner is known").await?;
    side.include::<ClusterRole>("", "deletion-stray");
    side.create::<ClusterRole>("", &owned("deletion-stray", &[&owner])).await?;
    side.create::<Secret>(away, &owned("stray", &[&owner])).await?;
    side.wait_gone::<Secret>(away, "stray").await
}

async fn of_a_namespace(side: &Side<'_>) -> Result<()> {
    let ns = "deletion-doomed";
    side.namespace(ns).await?;
    side.include::<Namespace>("", ns);
    side.create::<ReplicaSet>(ns, &replica_set("web", 2)).await?;
    side.create::<ConfigMap>(ns, &json!({"metadata": {"name": "held", "finalizers": [HOLD]}})).await?;
    side.wait_for::<ReplicaSet>(ns, "web", "/status/availableReplicas", 2).await?;
    side.delete::<Namespace>("", ns).await?;
    blocked_by(side, ns, "NamespaceFinalizersRemaining", HOLD).await?;
    side.checkpoint("held by a finalizer").await?;
    set_finalizers(side, ns, "held", &[]).await?;
    side.wait_gone::<Namespace>("", ns).await
}
