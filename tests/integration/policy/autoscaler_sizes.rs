//! Which size an autoscaler picks, when its target, its metric or its past is unusual.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, pod_template, stateful_set, until};
use shoal_sandbox::Metrics;

use super::autoscaler::{autoscaler, backlog, cpu, wait_for_reason};
use super::deploy;

const FLAGS: [&str; 2] = [
    "--horizontal-pod-autoscaler-sync-period=500ms",
    "--horizontal-pod-autoscaler-downscale-stabilization=0s",
];

/// Each case runs to its end, so that one run names all that fail.
#[tokio::test]
async fn autoscalers_pick_the_right_size() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox()).await?;
    cluster.start_ring(1, &FLAGS).await?;
    let metrics = &Metrics::start(cluster).await?;
    let mut outcomes = Vec::from(<[_; 7]>::from(tokio::join!(
        kinds_may_be_in_lower_case(cluster, metrics, "kinds"),
        an_external_metric_is_found(cluster, metrics, "lower-case", "queue_depth"),
        an_external_metric_is_found(cluster, metrics, "as-written", "Queue_Depth"),
        a_target_at_zero_shares_no_pods(cluster, metrics, "zero"),
        a_new_policy_counts_from_the_present_size(cluster, metrics, "policy"),
        a_surge_pod_adds_no_replica(cluster, metrics, "surge"),
        a_completed_pod_is_left_out(cluster, metrics, "completed"),
    )));
    outcomes.push(a_restart_does_not_delay_a_scale_up(cluster, metrics, "restart").await);
    let failures = Vec::from_iter(outcomes.into_iter().filter_map(Result::err).map(|it| format!("{it:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

async fn wants(cluster: &Cluster, ns: &str, replicas: u32) -> Result<()> {
    cluster.wait_for::<Deployment>(ns, "web", "/spec/replicas", replicas).await.map(drop)
}

/// A namespace with the Deployment `web`.
async fn with_web(cluster: &Cluster, ns: &str, replicas: u32) -> Result<()> {
    cluster.namespace(ns).await?;
    deploy(cluster, ns, "web", replicas).await
}

fn one_pod_in_ten_minutes() -> Value {
    json!({"policies": [{"type": "Pods", "value": 1, "periodSeconds": 600}]})
}

async fn kinds_may_be_in_lower_case(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 1)).await?;
    metrics.set_custom(ns, "services", "front", "hits", "20");
    let source = json!({
        "metric": {"name": "hits"}, "describedObject": {"apiVersion": "v1", "kind": "service", "name": "front"},
        "target": {"type": "AverageValue", "averageValue": "10"},
    });
    let mut scaler = autoscaler("db", "db", &[json!({"type": "Object", "object": source})]);
    scaler["spec"]["scaleTargetRef"]["kind"] = "statefulset".into();
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    cluster.wait_for::<StatefulSet>(ns, "db", "/spec/replicas", 2).await.map(drop)
}

async fn an_external_metric_is_found(
    cluster: &Cluster,
    metrics: &Metrics,
    ns: &str,
    known: &str,
) -> Result<()> {
    with_web(cluster, ns, 1).await?;
    metrics.set_external(ns, known, "queue=jobs", "20");
    let mut metric = backlog();
    metric["external"]["metric"]["name"] = "Queue_Depth".into();
    cluster.create::<Autoscaler>(ns, &autoscaler("web", "web", &[metric])).await?;
    wants(cluster, ns, 2).await
}

async fn a_target_at_zero_shares_no_pods(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    with_web(cluster, ns, 1).await?;
    let mut idle = deployment("web", 0);
    idle["metadata"]["name"] = "idle".into();
    cluster.create::<Deployment>(ns, &idle).await?;
    cluster.wait_for::<Deployment>(ns, "idle", "/status/observedGeneration", 1).await?;
    cluster.create::<Autoscaler>(ns, &autoscaler("idle", "idle", &[backlog()])).await?;
    wait_for_reason(cluster, ns, "idle", "ScalingDisabled").await?;
    metrics.set_external(ns, "backlog", "queue=jobs", "20");
    cluster.create::<Autoscaler>(ns, &autoscaler("web", "web", &[backlog()])).await?;
    wants(cluster, ns, 2).await
}

async fn a_new_policy_counts_from_the_present_size(
    cluster: &Cluster,
    metrics: &Metrics,
    ns: &str,
) -> Result<()> {
    with_web(cluster, ns, 2).await?;
    metrics.set_external(ns, "backlog", "queue=jobs", "60");
    let mut scaler = autoscaler("web", "web", &[backlog()]);
    scaler["spec"]["minReplicas"] = 2.into();
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    cluster.wait_for::<Autoscaler>(ns, "web", "/status/currentReplicas", 6).await?;
    let behavior = json!({"spec": {"behavior": {"scaleDown": one_pod_in_ten_minutes()}}});
    cluster.patch::<Autoscaler>(ns, "web", &behavior).await?;
    metrics.set_external(ns, "backlog", "queue=jobs", "0");
    // This is the reconcile after the scale-down, and it must not go further.
    cluster.wait_for::<Autoscaler>(ns, "web", "/status/currentReplicas", 5).await?;
    wait_for_reason(cluster, ns, "web", "ScaleDownLimit").await?;
    wants(cluster, ns, 5).await
}

async fn a_surge_pod_adds_no_replica(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    with_web(cluster, ns, 2).await?;
    metrics.set_usage(ns, "web", "cpu", "62m");
    cluster.create::<Autoscaler>(ns, &autoscaler("web", "web", &[cpu(80)])).await?;
    wait_for_reason(cluster, ns, "web", "ValidMetricFound").await?;
    // The new pod is ready at once and not available for an hour, so the rollout rests with its surge.
    let rollout = json!({"spec": {
        "minReadySeconds": 3600, "progressDeadlineSeconds": 7200,
        "template": {"metadata": {"annotations": {"release": "2"}}},
    }});
    cluster.patch::<Deployment>(ns, "web", &rollout).await?;
    let newest = until("a third ready pod", async || {
        let pods = cluster.list::<Pod>(ns, "").await?;
        let is_surge = |pod: &&Value| pod["metadata"]["annotations"]["release"] == "2";
        let surge = pods.iter().filter(|pod| pod["status"]["phase"] == "Running").find(is_surge);
        surge
            .map(|pod| shoal_harness::name(pod).to_owned())
            .ok_or_else(|| anyhow::anyhow!("{} pods", pods.len()))
    })
    .await?;
    // The mean rises to 63% only in a reconcile that measures all three.
    metrics.set_usage(ns, &newest, "cpu", "65m");
    let mean = "/status/currentMetrics/0/resource/current/averageUtilization";
    let status = cluster.wait_for::<Autoscaler>(ns, "web", mean, 63).await?["status"].take();
    ensure!(status["desiredReplicas"] == 2 && status["lastScaleTime"].is_null(), "{ns}: {status}");
    Ok(())
}

async fn a_completed_pod_is_left_out(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    with_web(cluster, ns, 1).await?;
    let mut migration = pod_template("web");
    migration["metadata"]["name"] = "migration".into();
    migration["spec"]["restartPolicy"] = "Never".into();
    cluster.create::<Pod>(ns, &migration).await?;
    cluster.wait_for::<Pod>(ns, "migration", "/status/phase", "Succeeded").await?;
    metrics.set_usage(ns, "web", "cpu", "100m");
    let mut scaler = autoscaler("web", "web", &[cpu(50)]);
    scaler["spec"]["maxReplicas"] = 2.into();
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    wants(cluster, ns, 2).await
}

async fn a_restart_does_not_delay_a_scale_up(cluster: &Cluster, metrics: &Metrics, ns: &str) -> Result<()> {
    with_web(cluster, ns, 2).await?;
    metrics.set_external(ns, "backlog", "queue=jobs", "10");
    let mut scaler = autoscaler("web", "web", &[backlog()]);
    scaler["spec"]["behavior"] = json!({"scaleUp": one_pod_in_ten_minutes()});
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    cluster.wait_for::<Autoscaler>(ns, "web", "/status/currentReplicas", 1).await?;
    cluster.stop_ring().await?;
    cluster.start_ring(1, &FLAGS).await?;
    metrics.set_external(ns, "backlog", "queue=jobs", "20");
    wants(cluster, ns, 2).await
}
