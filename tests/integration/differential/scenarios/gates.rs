//! What later releases do by default, and 1.34 behind feature gates.

use anyhow::Result;
use http::Method;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceSlice};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use shoal_harness::{deployment, name, stateful_set};
use shoal_sandbox::Metrics;
use shoal_sandbox::annotations::{HOLD_TERMINATION, READY};

use crate::apps::sets::{annotate, settled};
use crate::differential::{PairConfig, Scenario, Side};
use crate::policy::autoscaler::{autoscaler, backlog, wait_for_reason};
use crate::policy::quota::limit;
use crate::policy::{deploy, pod};
use crate::versions::{GATES, gated_sandbox, migrate_flocks, served, store_outdated_flock, trust_bundles};

pub fn scenarios() -> Vec<Scenario> {
    let flags = &[
        GATES,
        "--horizontal-pod-autoscaler-sync-period=1s",
        "--horizontal-pod-autoscaler-downscale-stabilization=1s",
    ];
    let scenarios = [
        Scenario::new("gates-terminating-replicas", terminating_replicas),
        Scenario::new("gates-max-unavailable-ordered", async |side: &Side| {
            max_unavailable(side, "OrderedReady").await
        }),
        Scenario::new("gates-max-unavailable-parallel", async |side: &Side| {
            max_unavailable(side, "Parallel").await
        }),
        Scenario::new("gates-autoscaler", tolerance_and_zero),
        Scenario::new("gates-device-taints", device_taints),
        Scenario::new("gates-extended-resource", extended_resource),
        Scenario::new("gates-trust-bundle", trust_bundle),
        Scenario::new("gates-migration", migration),
    ];
    let config = PairConfig { name: "gates", sandbox: gated_sandbox(), flags };
    scenarios.into_iter().filter(|_| !super::is_old()).map(|it| it.on(config.clone())).collect()
}

async fn terminating_replicas(side: &Side<'_>) -> Result<()> {
    let (ns, mut web) = (side.ns, deployment("web", 3));
    let shows = async |field: &str, count| {
        side.wait_for::<Deployment>(ns, "web", &format!("/status/{field}"), count).await
    };
    web["spec"]["template"]["metadata"]["annotations"] = json!({HOLD_TERMINATION: "true"});
    side.create::<Deployment>(ns, &web).await?;
    shows("readyReplicas", 3).await?;
    side.checkpoint("none terminates").await?;
    side.patch::<Deployment>(ns, "web", &json!({"spec": {"replicas": 1}})).await?;
    shows("terminatingReplicas", 2).await?;
    side.checkpoint("two terminate").await?;
    for pod in side.list::<Pod>(ns, "").await? {
        side.patch::<Pod>(ns, name(&pod), &json!({"metadata": {"annotations": {HOLD_TERMINATION: null}}}))
            .await?;
    }
    shows("terminatingReplicas", 0).await.map(drop)
}

async fn max_unavailable(side: &Side<'_>, policy: &str) -> Result<()> {
    let (ns, mut set) = (side.ns, stateful_set("db", 5));
    set["spec"]["podManagementPolicy"] = policy.into();
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxUnavailable": "50%", "partition": 1}});
    side.create::<StatefulSet>(ns, &set).await?;
    settled::<StatefulSet>(side, ns, "db", 5).await?;
    annotate::<StatefulSet>(side, ns, "db", json!({"version": "2"})).await?;
    side.wait_for::<StatefulSet>(ns, "db", "/status/updatedReplicas", 4).await?;
    side.wait_for::<StatefulSet>(ns, "db", "/status/readyReplicas", 5).await?;
    side.checkpoint("rolled out to the partition").await?;
    annotate::<StatefulSet>(side, ns, "db", json!({READY: "false"})).await?;
    side.wait_for::<StatefulSet>(ns, "db", "/status/readyReplicas", 3).await.map(drop)
}

async fn tolerance_and_zero(side: &Side<'_>) -> Result<()> {
    let (ns, metrics) = (side.ns, Metrics::start(side).await?);
    let queue = |length| metrics.set_external(ns, "backlog", "queue=jobs", length);
    queue("26");
    deploy(side, ns, "web", 2).await?;
    let mut scaler = autoscaler("web", "web", &[backlog()]);
    (scaler["spec"]["minReplicas"], scaler["spec"]["behavior"]) =
        (json!(0), json!({"scaleUp": {"tolerance": "0.5"}}));
    side.create::<Autoscaler>(ns, &scaler).await?;
    wait_for_reason(side, ns, "web", "ValidMetricFound").await?;
    side.checkpoint("within its own tolerance").await?;
    for (length, replicas) in [("0", Value::Null), ("10", json!(1))] {
        queue(length);
        side.wait_for::<Autoscaler>(ns, "web", "/status/currentReplicas", replicas).await?;
        side.checkpoint(&format!("a queue of {length}")).await?;
    }
    // The metrics server stops with this function, before the last checkpoint.
    side.delete::<Autoscaler>(ns, "web").await?;
    for api in ["v1beta1.metrics", "v1beta2.custom.metrics", "v1beta1.external.metrics"] {
        side.request(
            Method::DELETE,
            &format!("/apis/apiregistration.k8s.io/v1/apiservices/{api}.k8s.io"),
            None,
        )
        .await?;
    }
    Ok(())
}

async fn device_taints(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let tolerating =
        |seconds: Value| json!([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}]);
    let users = [
        ("plain", json!([])),
        ("brief", tolerating(json!(2))),
        ("patient", tolerating(json!(3600))),
        ("immune", tolerating(Value::Null)),
        ("unscheduling", json!([])),
        ("ruled", json!([])),
    ];
    let devices = |taint: &dyn Fn(&str) -> Option<&'static str>| {
        let taints = |name| {
            Vec::from_iter(taint(name).map(|effect| json!({"key": "example.com/hot", "effect": effect})))
        };
        Vec::from_iter(users.iter().map(|(name, _)| json!({"name": name, "taints": taints(name)})))
    };
    let pool = json!({"name": "p", "generation": 1, "resourceSliceCount": 1});
    let spec =
        json!({"driver": "gpu.example", "allNodes": true, "pool": pool, "devices": devices(&|_| None)});
    side.create::<ResourceSlice>("", &json!({"metadata": {"name": ns}, "spec": spec})).await?;
    for (name, tolerations) in &users {
        let requests =
            json!([{"name": "gpu", "exactly": {"deviceClassName": "gpu", "tolerations": tolerations}}]);
        let metadata = json!({"name": name, "finalizers": ["resource.kubernetes.io/delete-protection"]});
        side.create::<ResourceClaim>(
            ns,
            &json!({"metadata": metadata, "spec": {"devices": {"requests": requests}}}),
        )
        .await?;
        let results = json!([{"request": "gpu", "driver": "gpu.example", "pool": "p", "device": name, "tolerations": tolerations}]);
        let allocated = json!({"status": {"allocation": {"devices": {"results": results}}}});
        side.patch::<ResourceClaim>(ns, &format!("{name}/status"), &allocated).await?;
        let mut user = pod(name, name);
        user["metadata"]["annotations"] = json!({HOLD_TERMINATION: "true"});
        user["spec"]["nodeName"] = "node-0".into();
        user["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
        side.create::<Pod>(ns, &user).await?;
        side.wait_for::<ResourceClaim>(ns, name, "/status/reservedFor/0/name", *name).await?;
        side.wait_for::<Pod>(ns, name, "/status/phase", "Running").await?;
    }
    let evicted =
        async |name| side.wait_for::<Pod>(ns, name, "/metadata/deletionGracePeriodSeconds", 30).await;
    let tainted = devices(&|name| match name {
        "ruled" => None,
        "unscheduling" => Some("NoSchedule"),
        _ => Some("NoExecute"),
    });
    side.patch::<ResourceSlice>("", ns, &json!({"spec": {"devices": tainted}})).await?;
    tokio::try_join!(evicted("plain"), evicted("brief"))?;
    side.checkpoint("a slice's taints evict").await?;

    let taint = json!({"key": "example.com/repair", "effect": "NoExecute"});
    let rule =
        json!({"metadata": {"name": ns}, "spec": {"deviceSelector": {"device": "ruled"}, "taint": taint}});
    side.request(Method::POST, &served(side, "resource.k8s.io", "devicetaintrules").await?, Some(&rule))
        .await?;
    evicted("ruled").await?;
    side.patch::<ResourceSlice>("", ns, &json!({"spec": {"devices": devices(&|_| None)}})).await?;
    side.note("cancelled", side.wait_for_event(ns, "patient", "DeviceTaintManagerEviction").await?);
    Ok(())
}

async fn extended_resource(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let class = json!({"metadata": {"name": ns}, "spec": {"extendedResourceName": "example.com/gpu"}});
    side.create::<DeviceClass>("", &class).await?;
    let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": ns, "count": 3}}]);
    side.create::<ResourceClaim>(
        ns,
        &json!({"metadata": {"name": "three"}, "spec": {"devices": {"requests": requests}}}),
    )
    .await?;
    let mut user = pod("user", "user");
    user["spec"]["containers"][0]["resources"] = json!({"limits": {"example.com/gpu": "2"}});
    side.create::<Pod>(ns, &user).await?;
    side.checkpoint("the users exist").await?;
    let devices = format!("{ns}.deviceclass.resource.k8s.io/devices");
    limit(side, ns, "gpus", json!({"hard": {"requests.example.com/gpu": "9", &devices: "9"}})).await?;
    side.wait_for::<ResourceQuota>(ns, "gpus", &format!("/status/used/{}", devices.replace('/', "~1")), "3")
        .await
        .map(drop)
}

async fn trust_bundle(side: &Side<'_>) -> Result<()> {
    let (path, ca) = (
        served(side, "certificates.k8s.io", "clustertrustbundles").await?,
        std::fs::read_to_string(side.ca_file())?,
    );
    // The two clusters have CAs of their own.
    let note = async |label| {
        let bundle = trust_bundles(side, 1).await?.remove(0);
        let name = name(&bundle).replace(&hex::encode(&Sha256::digest(&ca)[..12]), "DIGEST");
        side.note(label, json!([name, bundle["spec"]["signerName"], bundle["spec"]["trustBundle"] == *ca]));
        anyhow::Ok(bundle)
    };
    let bundle = note("published").await?;
    let stale =
        json!({"metadata": {"name": "kubernetes.io:kube-apiserver-serving:stale"}, "spec": bundle["spec"]});
    side.request(Method::POST, &path, Some(&stale)).await?;
    note("the other is deleted").await?;
    side.request(Method::DELETE, &format!("{path}/{}", name(&bundle)), None).await?;
    note("published again").await.map(drop)
}

async fn migration(side: &Side<'_>) -> Result<()> {
    let path = store_outdated_flock(side, "gates.example").await?;
    let version = async || {
        anyhow::Ok(side.request(Method::GET, &path, None).await?["metadata"]["resourceVersion"].take())
    };
    let before = version().await?;
    let conditions = migrate_flocks(side, "gates.example").await?;
    side.note(
        "conditions",
        Value::from_iter(
            conditions.iter().map(|it| json!([it["type"], it["status"], it["reason"], it["message"]])),
        ),
    );
    anyhow::ensure!(version().await? != before, "the object was not rewritten");
    Ok(())
}
