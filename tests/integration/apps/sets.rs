//! What the tests of StatefulSets and DaemonSets share.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind, until};

/// Waits until a set has exactly `pods` pods, all available and of its present template.
pub async fn settled<K: Kind>(cluster: &Cluster, namespace: &str, name: &str, pods: usize) -> Result<()> {
    let counts = match &*K::kind(&()) {
        "DaemonSet" => ["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"],
        _ => ["replicas", "updatedReplicas", "availableReplicas"],
    };
    until(&format!("{namespace}/{name} to settle at {pods} pods"), async || {
        let set = cluster.get::<K>(namespace, name).await?;
        let status = &set["status"];
        ensure!(status["observedGeneration"] == set["metadata"]["generation"], "{status}");
        ensure!(counts.iter().all(|it| status[it].as_u64().unwrap_or(0) == pods as u64), "{status}");
        Ok(())
    })
    .await
}

/// Merges annotations into a set's template.
pub async fn annotate<K: Kind>(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    annotations: Value,
) -> Result<()> {
    let patch = json!({"spec": {"template": {"metadata": {"annotations": annotations}}}});
    cluster.patch::<K>(namespace, name, &patch).await.map(drop)
}

/// The UIDs of a namespace's objects of one kind.
pub async fn uids<K: Kind>(cluster: &Cluster, namespace: &str) -> Result<BTreeSet<String>> {
    Ok(cluster.list::<K>(namespace, "").await?.iter().map(|it| it["metadata"]["uid"].to_string()).collect())
}

/// Has the first pod of a namespace exit with `code`, and waits for a ready one in its place.
pub async fn end_a_pod(cluster: &Cluster, namespace: &str, code: u8) -> Result<()> {
    let before = cluster.list::<Pod>(namespace, "").await?;
    let exit = json!({"sandbox.shoal.dev/exit-code": code.to_string(), "sandbox.shoal.dev/exit-after": "0s"});
    cluster
        .patch::<Pod>(namespace, shoal_harness::name(&before[0]), &json!({"metadata": {"annotations": exit}}))
        .await?;
    until("the ended pod to be replaced", async || {
        let pods = cluster.list::<Pod>(namespace, "").await?;
        ensure!(pods.iter().all(|it| it["metadata"]["uid"] != before[0]["metadata"]["uid"]), "it is there");
        ensure!(
            pods.len() == before.len() && pods.iter().all(|it| it["status"]["phase"] == "Running"),
            "not yet"
        );
        Ok(())
    })
    .await
}
