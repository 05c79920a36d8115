//! Mutating admission webhooks on loopback, for Deployments and ReplicaSets.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shoal_harness::{Cluster, replica_set, until};

pub const IMAGE: &str = "/spec/template/spec/containers/0/image";
pub const MIRROR: &str = "mirror.example/";

/// Moves the image in ReplicaSets' templates to a mirror, and takes their resources away.
pub async fn rewrite_images(cluster: &Cluster, namespace: &str) -> Result<()> {
    let rewrite = |set: &Value| {
        let image = format!("{MIRROR}{}", image(set).trim_start_matches(MIRROR));
        json!([
            {"op": "replace", "path": IMAGE, "value": image},
            {"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": {}},
        ])
    };
    install(cluster, namespace, &["replicasets"], rewrite, |set| image(set).starts_with(MIRROR)).await
}

/// Gives Deployments and ReplicaSets their kind as the annotation `kind`.
pub async fn annotate_kinds(cluster: &Cluster, namespace: &str) -> Result<()> {
    let annotate = |object: &Value| {
        let mut annotations = object["metadata"]["annotations"].clone();
        annotations["kind"] = object["kind"].clone();
        json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}])
    };
    let is_patched = |set: &Value| set["metadata"]["annotations"]["kind"] == "ReplicaSet";
    install(cluster, namespace, &["deployments", "replicasets"], annotate, is_patched).await
}

pub fn image(workload: &Value) -> &str {
    workload.pointer(IMAGE).and_then(Value::as_str).unwrap_or_default()
}

/// Serves JSON patches until the test's runtime ends. Returns once the API server asks for them in `namespace`.
async fn install(
    cluster: &Cluster,
    namespace: &str,
    resources: &[&str],
    patch: fn(&Value) -> Value,
    is_patched: fn(&Value) -> bool,
) -> Result<()> {
    let scope = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{
            "apiGroups": ["apps"], "apiVersions": ["v1"], "resources": resources,
            "operations": ["CREATE", "UPDATE"],
        }],
    });
    cluster.install_webhook(namespace, scope, patch).await?;
    until("the webhook to be called", async || {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/replicasets?dryRun=All");
        let set = cluster.request(http::Method::POST, &path, Some(&replica_set("probe", 0))).await?;
        ensure!(is_patched(&set), "{set}");
        Ok(())
    })
    .await
}
