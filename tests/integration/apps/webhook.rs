//! A mutating admission webhook on loopback that rewrites the image in ReplicaSets' templates.

use anyhow::{Result, ensure};
use axum::serve::Listener;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use serde_json::{Value, json};
use shoal_harness::{Cluster, replica_set, until};
use shoal_sandbox::TlsListener;

pub const IMAGE: &str = "/spec/template/spec/containers/0/image";
pub const MIRROR: &str = "mirror.example/";

/// Serves until the test's runtime ends. Returns once the API server calls it for `namespace`.
pub async fn rewrite_images(cluster: &Cluster, namespace: &str) -> Result<()> {
    let listener = TlsListener::bind().await?;
    let bundle = STANDARD.encode(listener.certificate());
    let url = format!("https://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().fallback(review)).into_future());

    let webhook = json!({
        "name": "images.shoal.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": url, "caBundle": bundle},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{
            "apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["replicasets"],
            "operations": ["CREATE", "UPDATE"],
        }],
    });
    let configuration = json!({"metadata": {"name": namespace}, "webhooks": [webhook]});
    cluster.create::<MutatingWebhookConfiguration>("", &configuration).await?;
    until("the webhook to be called", async || {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/replicasets?dryRun=All");
        let set = cluster.request(http::Method::POST, &path, Some(&replica_set("probe", 0))).await?;
        ensure!(image(&set).starts_with(MIRROR), "{}", image(&set));
        Ok(())
    })
    .await
}

pub fn image(workload: &Value) -> &str {
    workload.pointer(IMAGE).and_then(Value::as_str).unwrap_or_default()
}

async fn review(Json(mut review): Json<Value>) -> Json<Value> {
    let request = review["request"].take();
    let image = format!("{MIRROR}{}", image(&request["object"]).trim_start_matches(MIRROR));
    let patch = STANDARD.encode(json!([{"op": "replace", "path": IMAGE, "value": image}]).to_string());
    review["response"] =
        json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    Json(review)
}
