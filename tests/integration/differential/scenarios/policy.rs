use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, ResourceQuota, Secret, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget as Budget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, json};
use shoal_sandbox::Metrics;
use shoal_sandbox::Release;
use shoal_sandbox::annotations::EXIT_CODE;

use crate::differential::{PairConfig, Scenario, Side};
use crate::policy::autoscaler::{autoscaler, backlog, cpu, wait_for_reason};
use crate::policy::disruption::{allows, evict, job_pod, protect};
use crate::policy::quota::limit;
use crate::policy::{deploy, pod};

pub fn scenarios() -> Vec<Scenario> {
    let flags = &[
        "--horizontal-pod-autoscaler-sync-period=1s",
        "--horizontal-pod-autoscaler-downscale-stabilization=2s",
    ];
    vec![
        Scenario::new("policy-quota", quota),
        Scenario::new("policy-budget", budget),
        Scenario::new("policy-autoscaler", autoscaling)
            .on(PairConfig { flags, ..PairConfig::new("metrics") }),
    ]
}

async fn quota(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let mut busy = pod("busy", "web");
    let asks = |cpu| json!({"requests": {"cpu": cpu, "example.com/gpu": "1"}, "limits": {"cpu": "2", "example.com/gpu": "1"}});
    busy["spec"]["initContainers"] = json!([
        {"name": "side", "image": "side:1", "restartPolicy": "Always", "resources": asks("250m")},
        {"name": "init", "image": "init:1", "resources": asks("1")},
    ]);
    let mut whole = pod("whole", "web");
    whole["spec"]["resources"] = json!({"requests": {"cpu": "3", "memory": "1Gi"}});
    whole["spec"]["activeDeadlineSeconds"] = 9000.into();
    let mut idle = pod("idle", "web");
    idle["spec"]["containers"][0]["resources"] = json!({});
    for pod in [pod("plain", "web"), busy, whole, idle] {
        side.create::<Pod>(ns, &pod).await?;
    }
    let claim = json!({"storageClassName": "gold", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1536Mi"}}});
    side.create::<PersistentVolumeClaim>(ns, &json!({"metadata": {"name": "data"}, "spec": claim})).await?;
    let service =
        json!({"type": "LoadBalancer", "ports": [{"name": "a", "port": 1}, {"name": "b", "port": 2}]});
    side.create::<Service>(ns, &json!({"metadata": {"name": "front"}, "spec": service})).await?;
    side.create::<Secret>(ns, &json!({"metadata": {"name": "key"}})).await?;
    let request = json!({"name": "r", "exactly": {"deviceClassName": "gpu", "count": 2}});
    let has_devices = side.release() > Release::V1_31;
    if has_devices {
        let claim = json!({"metadata": {"name": "gpus"}, "spec": {"devices": {"requests": [request]}}});
        side.create::<ResourceClaim>(ns, &claim).await?;
    }
    side.checkpoint("the objects exist").await?;

    let names = "pods count/pods cpu requests.memory limits.cpu requests.example.com/gpu secrets resourcequotas \
        services services.nodeports services.loadbalancers requests.storage count/deployments.apps \
        gold.storageclass.storage.k8s.io/persistentvolumeclaims gpu.deviceclass.resource.k8s.io/devices";
    for scope in ["BestEffort", "Terminating"] {
        limit(side, ns, &scope.to_lowercase(), json!({"hard": {"pods": "9"}, "scopes": [scope]})).await?;
    }
    limit(side, ns, "all", json!({"hard": Value::from_iter(names.split_whitespace().map(|it| (it, "1T")))}))
        .await?;
    side.checkpoint("what exists is counted").await?;

    side.patch::<Pod>(ns, "plain", &json!({"metadata": {"annotations": {EXIT_CODE: "0"}}})).await?;
    side.delete::<Pod>(ns, "whole").await?;
    side.delete::<Secret>(ns, "key").await?;
    if has_devices {
        side.delete::<ResourceClaim>(ns, "gpus").await?;
    }
    side.patch::<Service>(ns, "front", &json!({"spec": {"type": "NodePort"}})).await?;
    side.patch::<ResourceQuota>(ns, "all", &json!({"spec": {"hard": {"limits.cpu": null, "memory": "1Ti"}}}))
        .await?;
    side.wait_for::<ResourceQuota>(ns, "all", "/status/used/pods", "2").await.map(drop)
}

async fn budget(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    deploy(side, ns, "web", 4).await?;
    for (name, app) in [("a", "bare"), ("b", "bare"), ("stray", "unmanaged"), ("marked", "marked")] {
        side.create::<Pod>(ns, &pod(name, app)).await?;
        side.wait_for::<Pod>(ns, name, "/status/phase", "Running").await?;
    }
    side.checkpoint("the pods run").await?;
    protect(side, ns, "web", json!({"maxUnavailable": "30%"})).await?;
    for name in ["bare", "nothing"] {
        protect(side, ns, name, json!({"minAvailable": 1})).await?;
    }
    protect(side, ns, "unmanaged", json!({"maxUnavailable": 1})).await?;
    allows(side, ns, "web", 2).await?;
    allows(side, ns, "bare", 1).await?;
    side.checkpoint("the budgets are worked out").await?;

    side.note("granted", json!([evict(side, ns, "a").await?, evict(side, ns, "b").await?]));
    side.wait_for::<Budget>(ns, "bare", "/status/expectedPods", 1).await?;
    let mut marked = side.get::<Pod>(ns, "marked").await?;
    let mark = json!({"type": "DisruptionTarget", "status": "True", "reason": "Test", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    marked["status"]["conditions"].as_array_mut().into_iter().for_each(|it| it.insert(0, mark.clone()));
    side.patch::<Pod>(ns, "marked/status", &json!({"status": marked["status"]})).await?;
    side.wait_for::<Pod>(ns, "marked", "/status/conditions/0/status", "False").await?;
    job_pod(side, ns, "web").await?;
    side.wait_for::<Budget>(ns, "web", "/status/conditions/0/reason", "SyncFailed").await.map(drop)
}

async fn autoscaling(side: &Side<'_>) -> Result<()> {
    let (ns, metrics) = (side.ns, Metrics::start(side).await?);
    metrics.set_usage(ns, "busy", "cpu", "100m");
    metrics.set_usage(ns, "mixed", "cpu", "1m");
    metrics.set_usage(ns, "mixed", "memory", "1Mi");
    metrics.set_custom(ns, "pods", "mixed", "hits", "100m");
    metrics.set_custom(ns, "services", "front", "hits", "100m");
    metrics.set_custom(ns, "namespaces", ns, "hits", "100m");
    for (labels, value) in [("queue=jobs,zone=a", "10"), ("queue=jobs,zone=b", "20"), ("queue=mail", "900")] {
        metrics.set_external(ns, "backlog", labels, value);
    }
    for name in ["busy", "mixed", "blind", "shared"] {
        deploy(side, ns, name, 1).await?;
    }
    let (average, total) =
        (json!({"type": "AverageValue", "averageValue": "1Gi"}), json!({"type": "Value", "value": "9k"}));
    let of_object = |kind, target: &Value| {
        let object = json!({"apiVersion": "v1", "kind": kind, "name": "front"});
        json!({"type": "Object", "object": {"metric": {"name": "hits"}, "describedObject": object, "target": target}})
    };
    let container = json!({"name": "memory", "container": "app", "target": cpu(50)["resource"]["target"]});
    let every_type = [
        json!({"type": "Resource", "resource": {"name": "memory", "target": average}}),
        json!({"type": "ContainerResource", "containerResource": container}),
        json!({"type": "Pods", "pods": {"metric": {"name": "hits"}, "target": average}}),
        of_object("Service", &total),
        of_object("Namespace", &average),
        json!({"type": "External", "external": {"metric": {"name": "backlog"}, "target": total}}),
        backlog(),
    ];
    let mut mixed = autoscaler("mixed", "mixed", &every_type);
    mixed["spec"]["behavior"] =
        json!({"scaleUp": {"policies": [{"type": "Pods", "value": 1, "periodSeconds": 1}]}});
    let unknown = json!({"type": "Pods", "pods": {"metric": {"name": "unknown"}, "target": average}});
    let others = [("busy", vec![cpu(50)]), ("blind", vec![cpu(50), unknown]), ("absent", vec![cpu(50)])];
    for scaler in others.map(|(name, metrics)| autoscaler(name, name, &metrics)).iter().chain([&mixed]) {
        side.create::<Autoscaler>(ns, scaler).await?;
    }
    side.create::<Autoscaler>(ns, &autoscaler("first", "shared", &[cpu(50)])).await?;
    side.wait_for_event(ns, "first", "FailedGetResourceMetric").await?;
    side.create::<Autoscaler>(ns, &autoscaler("second", "shared", &[cpu(50)])).await?;
    // KCM lists the two in a new order at every reconcile, so this state never stops changing.
    for name in ["first", "second"] {
        side.wait_for_event(ns, name, "AmbiguousSelector").await?;
    }
    side.delete::<Autoscaler>(ns, "second").await?;
    wait_for_reason(side, ns, "first", "FailedGetResourceMetric").await?;
    side.wait_for::<Deployment>(ns, "busy", "/status/readyReplicas", 6).await?;
    side.wait_for::<Autoscaler>(ns, "mixed", "/status/currentReplicas", 3).await?;
    side.checkpoint("scaled up").await?;

    metrics.set_usage(ns, "busy", "cpu", "1m");
    // A reconcile may read the old scale and then find no pods, so take an autoscaler whose metric fails already.
    side.patch::<Deployment>(ns, "shared", &json!({"spec": {"replicas": 0}})).await?;
    wait_for_reason(side, ns, "first", "ScalingDisabled").await?;
    side.wait_for::<Autoscaler>(ns, "busy", "/status/currentReplicas", 1).await?;
    side.checkpoint("scaled down").await?;
    // The metrics server stops with this function, before the last checkpoint.
    for name in ["busy", "blind", "absent", "mixed", "first"] {
        side.delete::<Autoscaler>(ns, name).await?;
    }
    for api in ["v1beta1.metrics", "v1beta2.custom.metrics", "v1beta1.external.metrics"] {
        let path = format!("/apis/apiregistration.k8s.io/v1/apiservices/{api}.k8s.io");
        side.request(http::Method::DELETE, &path, None).await?;
    }
    Ok(())
}
