use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use http::Method;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget as Budget;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, name, until};
use shoal_sandbox::annotations::{HOLD_TERMINATION, READY_AFTER};

use super::{ScalableCrd, deploy, pod};
use crate::apps::rollouts::{edit, rolled_out};
use crate::batch::{job, reaches};

#[tokio::test]
async fn budgets() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        a_rush_of_evictions_gets_only_the_allowance(&cluster, "rush"),
        a_jobs_pod_makes_the_total_unknown(&cluster, "job"),
        any_owner_with_a_scale_counts(&cluster, "scaled"),
        a_pod_of_a_pruned_replica_set_blocks_no_eviction(&cluster, "pruned"),
    )?;
    a_drain_keeps_within_the_budget(&cluster, "drain").await
}

/// Creates a budget for the pods with the label `app=NAME`.
pub async fn protect(cluster: &Cluster, ns: &str, name: &str, mut spec: Value) -> Result<()> {
    spec["selector"] = json!({"matchLabels": {"app": name}});
    cluster.create::<Budget>(ns, &json!({"metadata": {"name": name}, "spec": spec})).await.map(drop)
}

pub async fn allows(cluster: &Cluster, ns: &str, name: &str, count: u32) -> Result<Value> {
    cluster.wait_for::<Budget>(ns, name, "/status/disruptionsAllowed", count).await
}

/// Whether the eviction was granted.
pub async fn evict(cluster: &Cluster, ns: &str, name: &str) -> Result<bool> {
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    let path = format!("/api/v1/namespaces/{ns}/pods/{name}/eviction");
    let request = http::Request::post(path).header("content-type", "application/json");
    // The usual client would wait out a refusal and ask again.
    let mut config = cluster.admin().config();
    config.default_retry = false;
    let answer =
        kube::Client::try_from(config)?.send(request.body(eviction.to_string().into_bytes().into())?).await?;
    ensure!(matches!(answer.status().as_u16(), 201 | 429), "{}", answer.status());
    Ok(answer.status().is_success())
}

/// A pod that `owner` manages.
pub fn pod_of(owner: &Value, pod_name: &str, app: &str) -> Value {
    let mut pod = pod(pod_name, app);
    pod["metadata"]["ownerReferences"] = json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name(owner),
        "uid": owner["metadata"]["uid"], "controller": true,
    }]);
    pod
}

/// Creates a pod of a Job, which has finished and so leaves it alone.
pub async fn job_pod(cluster: &Cluster, ns: &str, app: &str) -> Result<()> {
    let job = cluster.create::<Job>(ns, &job("migrate", json!({"completions": 0}), &[])).await?;
    reaches(cluster, ns, "migrate", "Complete", "CompletionsReached").await?;
    cluster.create::<Pod>(ns, &pod_of(&job, "migrate-1", app)).await.map(drop)
}

async fn a_rush_of_evictions_gets_only_the_allowance(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let names = ["a", "b", "c", "d", "e", "f"];
    for (index, name) in names.iter().enumerate() {
        let mut pod = pod(name, "web");
        pod["metadata"]["annotations"] = json!({HOLD_TERMINATION: (index % 2 == 0).to_string()});
        cluster.create::<Pod>(ns, &pod).await?;
    }
    protect(cluster, ns, "web", json!({"minAvailable": 3})).await?;
    allows(cluster, ns, "web", 3).await?;
    let insist = names.map(async |name| {
        for _ in 0..8 {
            if evict(cluster, ns, name).await? {
                return Ok(true);
            }
        }
        anyhow::Ok(false)
    });
    let granted = join_all(insist).await.into_iter().collect::<Result<Vec<_>>>()?;
    ensure!(granted.iter().filter(|it| **it).count() == 3, "{granted:?}");
    let budget = cluster.wait_for::<Budget>(ns, "web", "/status/disruptedPods", Value::Null).await?;
    ensure!(
        budget["status"]["currentHealthy"] == 3 && budget["status"]["disruptionsAllowed"] == 0,
        "{budget}"
    );
    // A grant for a pod that no cache ever saw goes once the cache has caught up, long before it expires.
    let grant = json!({"status": {"disruptedPods": {"unseen": "2999-01-01T00:00:00Z"}}});
    cluster.patch::<Budget>(ns, "web/status", &grant).await?;
    cluster.wait_for::<Budget>(ns, "web", "/status/disruptedPods", Value::Null).await.map(drop)
}

async fn a_jobs_pod_makes_the_total_unknown(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    deploy(cluster, ns, "web", 3).await?;
    protect(cluster, ns, "web", json!({"maxUnavailable": 1})).await?;
    allows(cluster, ns, "web", 1).await?;
    job_pod(cluster, ns, "web").await?;
    let budget = cluster.wait_for::<Budget>(ns, "web", "/status/conditions/0/reason", "SyncFailed").await?;
    let message = budget["status"]["conditions"][0]["message"].to_string();
    ensure!(message.contains("migrate-1") && message.contains("minAvailable"), "{message}");
    let victim = cluster.list::<Pod>(ns, "pod-template-hash").await?.remove(0);
    ensure!(!evict(cluster, ns, name(&victim)).await?, "a pod was evicted");
    cluster.delete::<Pod>(ns, "migrate-1").await?;
    allows(cluster, ns, "web", 1).await.map(drop)
}

async fn any_owner_with_a_scale_counts(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let flocks = ScalableCrd(cluster, ns);
    flocks.define().await?;
    let flock = flocks.create("geese", 4).await?;
    for name in ["a", "b", "c"] {
        cluster.create::<Pod>(ns, &pod_of(&flock, name, "geese")).await?;
    }
    protect(cluster, ns, "geese", json!({"minAvailable": "50%"})).await?;
    ensure!(allows(cluster, ns, "geese", 1).await?["status"]["expectedPods"] == 4);
    cluster
        .request(Method::PATCH, &format!("{}/geese", flocks.path()), Some(&json!({"spec": {"size": 2}})))
        .await?;
    cluster.patch::<Budget>(ns, "geese", &json!({"spec": {"minAvailable": "49%"}})).await?;
    allows(cluster, ns, "geese", 2).await.map(drop)
}

async fn a_pod_of_a_pruned_replica_set_blocks_no_eviction(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let mut web = deployment("web", 2);
    web["spec"]["revisionHistoryLimit"] = 0.into();
    cluster.create::<Deployment>(ns, &web).await?;
    rolled_out(cluster, ns, "web", 1).await?;
    let slow = cluster.list::<Pod>(ns, "").await?.remove(0);
    cluster
        .patch::<Pod>(ns, name(&slow), &json!({"metadata": {"annotations": {HOLD_TERMINATION: "true"}}}))
        .await?;
    edit(cluster, ns, "web", json!({"template": {"metadata": {"labels": {"version": "2"}}}})).await?;
    rolled_out(cluster, ns, "web", 2).await?;
    let old_set = slow["metadata"]["ownerReferences"][0]["name"].as_str().context("no owner")?;
    cluster.wait_gone::<ReplicaSet>(ns, old_set).await?;

    protect(cluster, ns, "web", json!({"maxUnavailable": 1})).await?;
    ensure!(allows(cluster, ns, "web", 1).await?["status"]["expectedPods"] == 2);
    let victim = cluster.list::<Pod>(ns, "version=2").await?.remove(0);
    ensure!(evict(cluster, ns, name(&victim)).await?, "the eviction was refused");
    ensure!(cluster.exists::<Pod>(ns, name(&slow)).await?, "the old pod was to stay");
    Ok(())
}

async fn a_drain_keeps_within_the_budget(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let mut web = deployment("web", 2);
    web["spec"]["template"]["spec"]["nodeName"] = "node-0".into();
    web["spec"]["template"]["metadata"]["annotations"] = json!({READY_AFTER: "1s"});
    cluster.create::<Deployment>(ns, &web).await?;
    protect(cluster, ns, "web", json!({"maxUnavailable": 1})).await?;
    allows(cluster, ns, "web", 1).await?;
    let before = cluster.list::<Pod>(ns, "").await?;
    let drain = ["drain", "node-0", "--pod-selector=drained=yes", "--timeout=120s"];
    for pod in &before {
        cluster.patch::<Pod>(ns, name(pod), &json!({"metadata": {"labels": {"drained": "yes"}}})).await?;
    }
    cluster.kubectl(&drain).await?;
    for pod in &before {
        cluster.wait_gone::<Pod>(ns, name(pod)).await?;
    }
    let evictions = until("both evictions to be audited", async || {
        let mut events = cluster.audit()?;
        events
            .retain(|it| it.object.namespace == ns && it.object.subresource == "eviction" && it.succeeded());
        ensure!(events.len() == 2, "{} of them", events.len());
        Ok(events)
    })
    .await?;
    let pods = cluster.list::<Pod>(ns, "").await?;
    let conditions = pods.iter().flat_map(|pod| pod["status"]["conditions"].as_array()).flatten();
    let ready = conditions.filter(|it| it["type"] == "Ready" && it["status"] == "True");
    let first = ready.filter_map(|it| it["lastTransitionTime"].as_str()).min().context("no pod is ready")?;
    ensure!(first.parse::<jiff::Timestamp>()? <= evictions[1].completed, "the second eviction did not wait");
    Ok(())
}
