//! An admission webhook that makes each new pod wait.

use std::time::Duration;

use anyhow::Result;
use axum::serve::Listener;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Webhooks;
use serde_json::{Value, json};
use shoal_harness::Cluster;
use shoal_sandbox::TlsListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::round::{put, remove};

/// Runs `work` while every new pod in a namespace, or in all of them, waits for `delay`.
pub async fn with_slow_webhook<T>(
    cluster: &Cluster,
    namespace: Option<&str>,
    delay: Duration,
    work: impl Future<Output = T>,
) -> Result<T> {
    let listener = TlsListener::bind().await?;
    let (url, bundle) =
        (format!("https://{}/", listener.local_addr()?), BASE64_STANDARD.encode(listener.certificate()));
    let review = async move |Json(mut review): Json<Value>| {
        sleep(delay).await;
        review["response"] = json!({"uid": review["request"].take()["uid"], "allowed": true});
        Json(review)
    };
    let mut server = JoinSet::new();
    server.spawn(axum::serve(listener, Router::new().fallback(review)).into_future());
    let selector = namespace.map(|name| json!({"matchLabels": {"kubernetes.io/metadata.name": name}}));
    let webhook = json!({
        "name": "slow.shoal.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "failurePolicy": "Ignore", "timeoutSeconds": 15, "clientConfig": {"url": url, "caBundle": bundle},
        "namespaceSelector": selector,
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    });
    put::<Webhooks>(cluster, "", json!({"metadata": {"name": "slow"}, "webhooks": [webhook]})).await?;
    let outcome = work.await;
    remove::<Webhooks>(cluster, "", "slow", "Background").await.map(|()| outcome)
}
