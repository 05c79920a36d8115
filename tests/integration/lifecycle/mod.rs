//! Garbage collection and namespace deletion.

mod cascade_crash;
mod garbage;
mod missing_apis;
mod namespace;
mod orphaning;

use anyhow::Result;
use http::Method;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, until};

pub const HOLD: &str = "test.example/hold";

/// A reference that blocks a foreground deletion of `owner`.
fn reference(owner: &Value) -> Value {
    let (version, kind, uid) = (&owner["apiVersion"], &owner["kind"], &owner["metadata"]["uid"]);
    json!({"apiVersion": version, "kind": kind, "name": name(owner), "uid": uid, "blockOwnerDeletion": true})
}

pub fn owned(name: &str, owners: &[&Value]) -> Value {
    json!({"metadata": {"name": name, "ownerReferences": owners.iter().map(|it| reference(it)).collect::<Value>()}})
}

pub async fn config_map(cluster: &Cluster, namespace: &str, name: &str, owners: &[&Value]) -> Result<Value> {
    cluster.create::<ConfigMap>(namespace, &owned(name, owners)).await
}

pub async fn cascade(cluster: &Cluster, namespace: &str, name: &str, policy: &str) -> Result<()> {
    let path = format!("/api/v1/namespaces/{namespace}/configmaps/{name}?propagationPolicy={policy}");
    cluster.request(Method::DELETE, &path, None).await.map(drop)
}

pub async fn set_finalizers(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    finalizers: &[&str],
) -> Result<()> {
    cluster
        .patch::<ConfigMap>(namespace, name, &json!({"metadata": {"finalizers": finalizers}}))
        .await
        .map(drop)
}

/// A namespaced kind `Widget`, served as `v1` only.
fn crd(group: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    json!({
        "metadata": {"name": format!("widgets.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// Creates the group's CRD, and one Widget as soon as the API server takes it.
async fn first_widget(cluster: &Cluster, group: &str, namespace: &str, mut widget: Value) -> Result<Value> {
    cluster.create::<CustomResourceDefinition>("", &crd(group)).await?;
    (widget["apiVersion"], widget["kind"]) = (format!("{group}/v1").into(), "Widget".into());
    let path = format!("/apis/{group}/v1/namespaces/{namespace}/widgets");
    until("the CRD to be served", async || cluster.request(Method::POST, &path, Some(&widget)).await).await
}

/// Waits until a condition of the namespace holds, with a message that contains `text`.
pub async fn blocked_by(cluster: &Cluster, ns: &str, condition: &str, text: &str) -> Result<()> {
    until(condition, async || {
        let conditions = cluster.get::<Namespace>("", ns).await?["status"]["conditions"].take();
        let found = conditions.as_array().into_iter().flatten().find(|it| it["type"] == condition);
        let holds =
            found.is_some_and(|it| it["status"] == "True" && it["message"].to_string().contains(text));
        anyhow::ensure!(holds, "{conditions}");
        Ok(())
    })
    .await
}
