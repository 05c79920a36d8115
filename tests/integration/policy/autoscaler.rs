use anyhow::{Result, ensure};
use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::{Metrics, Signal};

use super::{ScalableCrd, deploy, writes};

#[tokio::test]
async fn autoscalers() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    cluster.start_ring(3, &["--horizontal-pod-autoscaler-sync-period=500ms"]).await?;
    cluster.namespace("early").await?;
    deploy(&cluster, "early", "web", 1).await?;
    cluster.create::<Autoscaler>("early", &autoscaler("web", "web", &[cpu(50)])).await?;
    let message = cluster.wait_for_event("early", "web", "FailedGetResourceMetric").await?;
    ensure!(message.contains("install a metrics server"), "{message}");

    let metrics = Metrics::start(&cluster).await?;
    metrics.set_usage("early", "web", "cpu", "50m");
    wait_for_reason(&cluster, "early", "web", "ValidMetricFound").await?;
    let settled = until("its write to be audited", async || {
        let count = writes(&cluster, "early", "horizontalpodautoscalers")?;
        ensure!(count >= 2, "{count} writes");
        Ok(count)
    })
    .await?;
    tokio::try_join!(
        a_custom_resource_is_scaled(&cluster, &metrics, "herd"),
        a_move_does_not_cut_the_window_short(&cluster, &metrics, "moved"),
    )?;
    // The write that settled it may have reached the log only after the count.
    let now = writes(&cluster, "early", "horizontalpodautoscalers")?;
    ensure!(now <= settled + 1, "a settled autoscaler was written {} times", now - settled);
    Ok(())
}

/// An autoscaler of a Deployment, from 1 to 6 replicas.
pub fn autoscaler(name: &str, target: &str, metrics: &[Value]) -> Value {
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": target});
    json!({"metadata": {"name": name}, "spec": {"scaleTargetRef": target, "maxReplicas": 6, "metrics": metrics}})
}

pub fn cpu(percent: u32) -> Value {
    let target = json!({"type": "Utilization", "averageUtilization": percent});
    json!({"type": "Resource", "resource": {"name": "cpu", "target": target}})
}

/// Asks for one replica for each 10 of the external metric `backlog`, in the series with `queue=jobs`.
pub fn backlog() -> Value {
    let metric = json!({"name": "backlog", "selector": {"matchLabels": {"queue": "jobs"}}});
    json!({"type": "External", "external": {"metric": metric, "target": {"type": "AverageValue", "averageValue": "10"}}})
}

/// Waits until one of an autoscaler's conditions gives that reason.
pub async fn wait_for_reason(cluster: &Cluster, ns: &str, name: &str, reason: &str) -> Result<()> {
    until(reason, async || {
        let conditions = cluster.get::<Autoscaler>(ns, name).await?["status"]["conditions"].take();
        ensure!(conditions.as_array().into_iter().flatten().any(|it| it["reason"] == reason), "{conditions}");
        Ok(())
    })
    .await
}

async fn a_custom_resource_is_scaled(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let flocks = ScalableCrd(cluster, ns);
    let mut scaler = autoscaler("geese", "geese", &[backlog()]);
    scaler["spec"]["scaleTargetRef"] =
        json!({"apiVersion": flocks.api_version(), "kind": "Flock", "name": "geese"});
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    let message = cluster.wait_for_event(ns, "geese", "FailedGetScale").await?;
    ensure!(message.contains("no matches for kind \"Flock\""), "{message}");
    metrics.set_external(ns, "backlog", "queue=jobs", "1e18");
    flocks.define().await?;
    flocks.create("geese", 1).await?;
    wait_for_reason(cluster, ns, "geese", "TooManyReplicas").await?;
    let flock = cluster.request(Method::GET, &format!("{}/geese", flocks.path()), None).await?;
    ensure!(flock["spec"]["size"] == 6, "{flock}");
    Ok(())
}

async fn a_move_does_not_cut_the_window_short(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    deploy(cluster, ns, "web", 1).await?;
    metrics.set_external(ns, "backlog", "queue=jobs", "30");
    let mut scaler = autoscaler("web", "web", &[backlog()]);
    scaler["spec"]["behavior"] = json!({"scaleDown": {"stabilizationWindowSeconds": 6}});
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    cluster.wait_for::<Deployment>(ns, "web", "/status/readyReplicas", 3).await?;

    // The next owner never sees a demand above 1.
    let owner = cluster.owner("autoscaling", "HorizontalPodAutoscaler", ns, "web").await?;
    let moved = Timestamp::now();
    owner.signal(Signal::Kill)?;
    metrics.set_external(ns, "backlog", "queue=jobs", "1");
    wait_for_reason(cluster, ns, "web", "ScaleDownStabilized").await?;
    let scaler = cluster.wait_for::<Autoscaler>(ns, "web", "/status/desiredReplicas", 1).await?;
    let scaled: Timestamp = serde_json::from_value(scaler["status"]["lastScaleTime"].clone())?;
    ensure!(scaled.duration_since(moved).as_secs() >= 5, "moved at {moved}, scaled down at {scaled}");
    Ok(())
}
