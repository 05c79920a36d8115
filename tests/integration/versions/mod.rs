//! Kubernetes 1.35 to 1.37, as far as an API server of 1.34 can stand in for them: with its gates on, and behind a proxy
//! that reports another version.

mod emulated;
mod following;

use anyhow::{Context, Result};
use http::Method;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::{Builder, Release};

/// The gates behind which 1.34 has what later releases do by default. Its KCM takes them too.
pub const GATES: &str = "--feature-gates=MaxUnavailableStatefulSet=true,DeploymentReplicaSetTerminatingReplicas=true,\
    HPAConfigurableTolerance=true,HPAScaleToZero=true,DRADeviceTaints=true,DRAExtendedResource=true,\
    ClusterTrustBundle=true,PodCertificateRequest=true,StorageVersionMigrator=true,InformerResourceVersion=true";

/// A sandbox with those gates on, and with their APIs.
pub fn gated_sandbox() -> Builder {
    Cluster::sandbox()
        .release(Release::default())
        .api_server_arg(GATES)
        .api_server_arg("--runtime-config=api/all=true")
}

/// The path of a cluster-scoped resource, in the most stable version that serves it.
pub async fn served(cluster: &Cluster, group: &str, plural: &str) -> Result<String> {
    let versions = cluster.request(Method::GET, &format!("/apis/{group}"), None).await?["versions"].take();
    for version in versions.as_array().into_iter().flatten().filter_map(|it| it["groupVersion"].as_str()) {
        let path = format!("/apis/{version}/{plural}");
        if cluster.request(Method::GET, &path, None).await.is_ok() {
            return Ok(path);
        }
    }
    None.with_context(|| format!("{plural}.{group} is not served"))
}

/// Defines `flocks.GROUP`, stores one in `v1`, and makes `v2` the version to store. Returns that object's path.
pub async fn store_outdated_flock(cluster: &Cluster, group: &str) -> Result<String> {
    const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let stored_in = |stored| {
        ["v1", "v2"].map(|it| json!({"name": it, "served": true, "storage": it == stored, "schema": schema}))
    };
    let names = json!({"kind": "Flock", "plural": "flocks"});
    let spec = json!({"group": group, "scope": "Cluster", "names": names, "versions": stored_in("v1")});
    cluster
        .request(
            Method::POST,
            CRDS,
            Some(&json!({"metadata": {"name": format!("flocks.{group}")}, "spec": spec})),
        )
        .await?;
    let flocks = format!("/apis/{group}/v1/flocks");
    let create = async |name: &str| {
        let flock = json!({"apiVersion": format!("{group}/v1"), "kind": "Flock", "metadata": {"name": name}});
        until("a Flock to be taken", async || cluster.request(Method::POST, &flocks, Some(&flock)).await)
            .await
    };
    create("old").await?;
    let probe = create("probe").await?;
    let patch = json!({"spec": {"versions": stored_in("v2")}});
    cluster.request(Method::PATCH, &format!("{CRDS}/flocks.{group}"), Some(&patch)).await?;
    until("the API server to store the new version", async || {
        let rewritten = cluster.request(Method::PATCH, &format!("{flocks}/probe"), Some(&json!({}))).await?;
        anyhow::ensure!(rewritten["metadata"]["resourceVersion"] != probe["metadata"]["resourceVersion"]);
        Ok(())
    })
    .await?;
    Ok(format!("{flocks}/old"))
}

/// Migrates `flocks.GROUP`, and returns the migration's conditions once it has succeeded.
pub async fn migrate_flocks(cluster: &Cluster, group: &str) -> Result<Vec<Value>> {
    let path = served(cluster, "storagemigration.k8s.io", "storageversionmigrations").await?;
    // Only the alpha API names a version, and the others drop the field.
    let resource = json!({"group": group, "version": "v2", "resource": "flocks"});
    cluster
        .request(
            Method::POST,
            &path,
            Some(&json!({"metadata": {"name": group}, "spec": {"resource": resource}})),
        )
        .await?;
    until("the migration to end", async || {
        // KCM waits for its cache of flocks to reach a revision, which without a change it may never report.
        let touch = json!({"touched": jiff::Timestamp::now()});
        cluster.request(Method::PATCH, &format!("/apis/{group}/v2/flocks/probe"), Some(&touch)).await?;
        let mut migration = cluster.request(Method::GET, &format!("{path}/{group}"), None).await?;
        let conditions: Vec<Value> = serde_json::from_value(migration["status"]["conditions"].take())?;
        let holding =
            Vec::from_iter(conditions.iter().filter(|it| it["status"] == "True").map(|it| &it["type"]));
        anyhow::ensure!(holding == ["Succeeded"], "{conditions:?}");
        Ok(conditions)
    })
    .await
}

/// The ClusterTrustBundles, once there are that many.
pub async fn trust_bundles(cluster: &Cluster, count: usize) -> Result<Vec<Value>> {
    let path = served(cluster, "certificates.k8s.io", "clustertrustbundles").await?;
    until("the trust bundles", async || {
        let bundles: Vec<Value> =
            serde_json::from_value(cluster.request(Method::GET, &path, None).await?["items"].take())?;
        anyhow::ensure!(bundles.len() == count, "there are {}", bundles.len());
        Ok(bundles)
    })
    .await
}
