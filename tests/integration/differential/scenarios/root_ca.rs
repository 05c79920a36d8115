use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use crate::differential::{Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::new("root-ca", published)]
}

async fn published(side: &Side<'_>) -> Result<()> {
    const MAP: &str = "kube-root-ca.crt";
    let data = json!({"ca.crt": std::fs::read_to_string(side.ca_file())?});
    let right = async || side.wait_for::<ConfigMap>(side.ns, MAP, "/data", data.clone()).await.map(drop);
    right().await?;
    let meta = json!({"labels": {"mine": "yes"}, "annotations": null});
    side.patch::<ConfigMap>(side.ns, MAP, &json!({"metadata": meta, "data": {"more": "x"}})).await?;
    right().await?;
    side.checkpoint("an edit is undone").await?;
    side.delete::<ConfigMap>(side.ns, MAP).await?;
    right().await
}
