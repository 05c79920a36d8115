//! What the tests of Deployments have in common.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};

pub const REVISION: &str = "deployment.kubernetes.io/revision";

/// Waits until a Deployment has exactly its pods, all of that revision and available.
pub async fn rolled_out(cluster: &Cluster, namespace: &str, name: &str, revision: u32) -> Result<()> {
    let revision = revision.to_string();
    until(&format!("revision {revision} of {namespace}/{name} to roll out"), async || {
        let deployment = cluster.get::<Deployment>(namespace, name).await?;
        let (metadata, status) = (&deployment["metadata"], &deployment["status"]);
        let has_all = |count: &str| deployment["spec"]["replicas"] == status[count].as_i64().unwrap_or(0);
        ensure!(metadata["annotations"][REVISION] == revision, "{}", metadata["annotations"]);
        ensure!(status["observedGeneration"] == metadata["generation"], "{status}");
        ensure!(["replicas", "updatedReplicas", "availableReplicas"].into_iter().all(has_all), "{status}");
        Ok(())
    })
    .await
}

/// Waits until a Deployment has a condition with that reason.
pub async fn reports(cluster: &Cluster, namespace: &str, name: &str, reason: &str) -> Result<()> {
    until(&format!("{namespace}/{name} to report {reason}"), async || {
        let status = cluster.get::<Deployment>(namespace, name).await?["status"].take();
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        ensure!(conditions.any(|it| it["reason"] == reason), "{status}");
        Ok(())
    })
    .await
}

/// Merges `spec` into a Deployment's.
pub async fn edit(cluster: &Cluster, namespace: &str, name: &str, spec: Value) -> Result<()> {
    cluster.patch::<Deployment>(namespace, name, &json!({"spec": spec})).await.map(drop)
}

/// The part of a spec that sets the image's tag.
pub fn version(tag: u32) -> Value {
    json!({"template": {"spec": {"containers": [{"name": "app", "image": format!("app.example/app:{tag}")}]}}})
}
