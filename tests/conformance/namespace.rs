//! The 3 tests of upstream's `test/e2e/apimachinery/namespace.go`, and the 1 of `test/e2e/auth/service_accounts.go`.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use serde_json::json;

use crate::support::{Object, Scene, pod, ready, refused, scenarios, service};

scenarios! {
    Parallel: loses_its_pods_first, keeps_the_root_certificate;
    Serial: takes_its_pods_along, takes_its_services_along;
}

/// Deletes the namespace, which must go in time, and opens another of its name, which must not have `object`.
async fn forgets(annex: &Scene, namespace: Object, object: &Object, seconds: u64) -> Result<()> {
    namespace.delete().await?;
    namespace.within(seconds).gone().await?;
    annex.open().await?;
    refused(object.get().await, 404, "not found")
}

/// A namespace with a running pod goes within a minute and the pod's grace period, and so does the pod.
async fn takes_its_pods_along(scene: &Scene) -> Result<()> {
    let annex = scene.annex();
    let (namespace, pod) = (annex.open().await?, annex.pods().create(pod("web")).await?);
    pod.wait(&ready()).await?;
    forgets(&annex, namespace, &pod, 90).await
}

/// A namespace with a Service goes within a minute, and so does the Service.
async fn takes_its_services_along(scene: &Scene) -> Result<()> {
    let annex = scene.annex();
    let (namespace, service) = (annex.open().await?, annex.create::<Service>(service("web")).await?);
    forgets(&annex, namespace, &service, 60).await
}

/// While a finalizer holds a pod, its namespace reports on the deletion and keeps its ConfigMap.
async fn loses_its_pods_first(scene: &Scene) -> Result<()> {
    let (annex, mut held) = (scene.annex(), pod("web"));
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    let (namespace, held) = (annex.open().await?, annex.pods().create(held).await?);
    held.wait(&ready()).await?;
    let settings = annex.create::<ConfigMap>(json!({"metadata": {"name": "settings"}})).await?;
    namespace.delete().await?;
    let conditions = json!([{"type": "NamespaceDeletionContentFailure"}]);
    namespace.wait(&json!({"status": {"phase": "Terminating", "conditions": conditions}})).await?;
    let deleted = async || {
        ensure!(held.get().await?["metadata"]["deletionTimestamp"].is_string(), "the pod is not deleted");
        Ok(())
    };
    held.collection.until(deleted).await?;
    settings.get().await?;
    held.update(|it| it["metadata"]["finalizers"] = json!([])).await?;
    held.gone().await?;
    namespace.gone().await
}

/// The ConfigMap with the root certificate is back within 30 s of being deleted or emptied.
async fn keeps_the_root_certificate(scene: &Scene) -> Result<()> {
    let map = scene.all::<ConfigMap>().within(30).named("kube-root-ca.crt");
    let data = map.get().await?["data"].take();
    ensure!(data["ca.crt"].as_str().is_some_and(|it| it.contains("BEGIN CERTIFICATE")), "{data}");
    map.delete().await?;
    map.wait(&json!({"data": data})).await?;
    map.put(&json!({"metadata": {"name": map.name}, "data": {"ca.crt": ""}})).await?;
    map.wait(&json!({"data": data})).await.map(drop)
}
