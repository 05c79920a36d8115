//! A mutating admission webhook on loopback.

use std::sync::Arc;

use anyhow::Result;
use axum::serve::Listener;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use serde_json::{Value, json};
use shoal_sandbox::TlsListener;

use crate::Cluster;

impl Cluster {
    /// Serves the JSON patches that `patch` makes, until the runtime ends. `scope` has the webhook's `rules` and
    /// selectors. The API server takes a moment to begin asking.
    pub async fn install_webhook(
        &self,
        name: &str,
        mut scope: Value,
        patch: impl Fn(&Value) -> Value + Send + Sync + 'static,
    ) -> Result<()> {
        let listener = TlsListener::bind().await?;
        let bundle = BASE64_STANDARD.encode(listener.certificate());
        scope["clientConfig"] =
            json!({"url": format!("https://{}/", listener.local_addr()?), "caBundle": bundle});
        scope["name"] = "webhook.shoal.example".into();
        scope["admissionReviewVersions"] = json!(["v1"]);
        scope["sideEffects"] = "None".into();

        let patch = Arc::new(patch);
        let router = Router::new().fallback(move |Json(mut review): Json<Value>| async move {
            let request = review["request"].take();
            let patch = BASE64_STANDARD.encode(patch(&request["object"]).to_string());
            review["response"] =
                json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
            Json(review)
        });
        tokio::spawn(axum::serve(listener, router).into_future());
        let configuration = json!({"metadata": {"name": name}, "webhooks": [scope]});
        self.create::<MutatingWebhookConfiguration>("", &configuration).await.map(drop)
    }
}
